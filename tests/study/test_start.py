"""What a study checks and shows before it does the bulk of its work."""

import pandas as pd
import pytest
import torch

import anchorlens as al
from anchorlens import qa
from anchorlens.cli import main
from anchorlens.pathways import random_tokens
from anchorlens.pathways.experiments.token_patching import ANCHORS, swap_tokens
from anchorlens.qa.spans import reader
from tests.families import family_module
from tests.study import toy
from tests.tiny import HOOKED, save_tiny, tiny_module, tiny_tokenizer
from tests.vocabularies import llama_3, trl_templates


def run(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return status, "".join(capsys.readouterr())


@pytest.fixture
def no_weights(monkeypatch):
    fail = lambda *_, **__: pytest.fail("It loaded the weights.")  # noqa: E731
    monkeypatch.setattr("anchorlens.models.loading.read_module", fail)
    monkeypatch.setattr("anchorlens.models.checkpoints.weights.read_module", fail)


@pytest.mark.skipif(HOOKED, reason="TransformerLens 3.9 does not load all of these.")
@pytest.mark.parametrize("start", [al.dry_run, al.run_study])
@pytest.mark.parametrize(
    ("family", "cause"),
    [
        ("Qwen3_5ForCausalLM", "3 of this model's 4 layers.*linear-attention"),
        ("Qwen3NextForCausalLM", "linear-attention"),
        ("Lfm2ForCausalLM", "convolution"),
        ("FalconH1ForCausalLM", "state-space"),
        ("MambaForCausalLM", "4 of this model's 4 layers"),
        ("Gemma4ForCausalLM", "leaves this model's attention to transformers"),
        ("GPTNeoForCausalLM", "leaves this model's attention to transformers"),
    ],
)
def test_a_family_that_cannot_run_the_study_is_refused_before_its_weights_load(
    no_weights, questions, tmp_path, family, cause, start
):
    family_module(family).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(al.AnchorlensError, match=f"architecture.*cannot run the study.*{cause}"):
        start(tmp_path, questions, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_dry_run_judges_the_tokenizer_and_the_template(capsys, no_weights, questions, tmp_path):
    def dry_run(name, *flags, **model):
        folder = save_tiny(tmp_path / name, **model)
        return run(capsys, "study", "--dry-run", "--data", questions, "--model", folder, *flags)

    status, said = dry_run("good", chat=True)
    assert status == 0
    assert "tokenizer and template can run the study" in said
    assert "short (chosen for this model)" in said
    status, said = dry_run("refusing", chat="{{ raise_exception('Only images') }}")
    assert (status, "Only images" in said) == (1, True)
    status, said = dry_run("small", vocab_size=100)
    assert (status, "only 100 embeddings" in said) == (1, True)
    tiny_module().save_pretrained(tmp_path / "bare")
    flags = ["study", "--dry-run", "--data", questions, "--model", tmp_path / "bare"]
    assert "has no tokenizer files" in run(capsys, *flags)[1]

    switch = "{{ messages|map(attribute='content')|join }}"
    switch += "{% if enable_thinking is false %}</think>{% endif %}"
    flags = ["--prompt", "chat", "--template-arguments", "enable_thinking=false"]
    assert "?</think>" in dry_run("thinking", *flags, chat=switch)[1]


@pytest.mark.parametrize("start", [al.dry_run, al.run_study])
def test_a_span_model_out_of_reach_is_found_at_the_start(
    no_weights, monkeypatch, speaker_folder, questions, tmp_path, start
):
    monkeypatch.setattr(reader, "has_file", lambda *_, **__: False)
    with pytest.raises(al.AnchorlensError, match="not in the cache and cannot be fetched"):
        start(speaker_folder, questions, out=tmp_path / "run")


def with_passages(count):
    rows = toy.with_responses(count).rename(columns={"answer": "gold"})
    return rows.assign(passage=[f"Passage {n // 2} is about Rome." for n in range(count)], notes="")


ALL_BUT_DETECTORS = [name for name in toy.BARE["skip"] if name != "detectors"]


@pytest.mark.parametrize("skip", [ALL_BUT_DETECTORS, pytest.param([], marks=pytest.mark.slow)])
def test_a_study_shows_its_columns_and_one_whole_prompt(capsys, speaker, tmp_path, skip):
    rows = with_passages(40).to_dict("records")
    study = al.run_study(speaker, rows, out=tmp_path, skip=skip, **toy.SETTINGS)
    shown = capsys.readouterr().err
    for part in ("answer=gold", "context=passage", "unused=notes", "Gold     Lima"):
        assert part in shown
    assert (
        "| Passage 0 is about Rome.\n    | \n    | Q: What is the capital of Ban0?\n    | A:"
        in shown
    )
    assert (study.examples.groupby("context")["split"].nunique() == 1).all()
    assert (
        study.detector().score(speaker, pd.DataFrame(study.examples[:2]))["p_correct"].notna().all()
    )


@pytest.mark.parametrize("template", [toy.PROMPT, "Read: {context}\nQ: {question}\nA:"])
def test_every_prompt_about_a_row_shows_its_passage(speaker, monkeypatch, template):
    table = qa.load(with_passages(2)).to_pandas().drop(columns="response")
    prompt, batches = qa.choose_prompt(speaker, template), []
    for module in (qa.responses, qa.followups):
        encode = lambda *a, **k: batches.append(al.encode(*a, **k)) or batches[-1]  # noqa: E731
        monkeypatch.setattr(module, "encode", encode)
    answers = qa.answer(speaker, table, qa.Prompt(prompt.template, 2))
    qa.abstains(speaker, table, prompt)
    qa.p_true(speaker, answers.table, prompt)
    assert len(batches) == 3
    for batch in [*batches, answers.batch]:
        passage = speaker.tokenizer.decode(batch.tokens[0, batch.mask("context")[0]])
        assert passage.strip() == "Passage 0 is about Rome."
        assert "{context}" not in speaker.tokenizer.decode(batch.tokens[0])


def test_a_prompt_with_a_place_for_a_passage_needs_one(speaker, speaker_folder):
    prompt = qa.choose_prompt(speaker, "{context}\nQ: {question}\nA:")
    table = qa.load(with_passages(2).assign(passage=["In Rome.", ""])).to_pandas()
    assert qa.answer(speaker, table, prompt).table["excluded"].tolist() == [None, "no passage"]
    with pytest.raises(al.AnchorlensError, match="no row has a passage"):
        qa.answer(speaker, table.drop(columns="context"), prompt)
    with pytest.raises(al.AnchorlensError, match="no row has a passage"):
        al.dry_run(speaker_folder, "atlas", prompt=prompt)


def test_a_study_stops_after_the_first_shard_if_nothing_is_right(speaker, tmp_path):
    rows, settings = toy.with_responses(64), {"out": tmp_path, **toy.BARE}
    rows.loc[:15, "answer"] = "Oslo"
    shown = r"(?s)0 of the first 16.*response  Lima\n +gold  Oslo.*--min-accuracy 0"
    with pytest.raises(al.AnchorlensError, match=shown):
        al.run_study(speaker, rows, **settings)
    assert len(list(tmp_path.glob("shards/*/"))) == 1
    assert len(al.run_study(speaker, rows, min_accuracy=0, **settings).examples) == 64
    assert len(al.run_study(speaker, rows, **settings).examples) == 64


@pytest.mark.slow
@pytest.mark.parametrize(("style", "limit"), [("short", 300), ("few-shot", 60)])
def test_a_study_on_llama_3s_vocabulary_and_template_leaves_the_template_whole(
    tmp_path, style, limit
):
    tokenizer = llama_3()
    assert tokenizer.chat_template == trl_templates()["llama3"]
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    module = tiny_module(vocab_size=len(tokenizer), rope_parameters=rope)
    module.save_pretrained(folder := tmp_path / "llama-3-instruct")
    tokenizer.save_pretrained(folder)
    rows = qa.load("atlas", limit=limit).to_pandas().drop(columns="excluded")
    rows["response"] = [
        names[0] if n % 2 else "Atlantis" for n, names in enumerate(rows["aliases"])
    ]
    study = al.run_study(folder, rows, out=tmp_path / "run", prompt=style, progress=False)
    assert study.report.exists()
    assert {"random_knockout", "patch_random", "patch_both"} <= set(study.effects["experiment"])

    model = al.load_model(folder)
    prompt = qa.choose_prompt(model, style)
    batch = qa.encode_answers(model, study.examples, prompt)
    before, after = prompt.template.around(model.tokenizer)
    changed = [
        swap_tokens(batch, batch[torch.arange(limit).roll(1)], p) for p in [*ANCHORS, "random"]
    ]
    hidden = batch.with_anchors(hidden=random_tokens(batch) | batch.mask("exact_question"))
    for rows, opening in [
        *((b, before) for b in changed),
        (hidden.keep(~al.Anchor("hidden")), before[:-1]),
    ]:
        for tokens in rows.to_rows("prompt")[0]:
            text = tokenizer.decode(tokens)
            assert opening in text
            assert text.endswith(after)
