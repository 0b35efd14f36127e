"""`score(pathway=False)`: the scores of `one_pass`, from the answer's own forward passes."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import anchorlens as al
from anchorlens import AnchorlensError, detect, qa
from anchorlens.detect import one_pass
from tests.tiny import slow, tiny_module, tiny_tokenizer

QUESTIONS = [
    "What is the capital of Peru?",
    "In what country is Łódź?",
    "",
    "Who was the producer of Rio de Janeiro and Paris?",
    "What is the capital of Peru?",
    "Where is Rome?",
]


def expected(model, detector, questions, responses=None):
    """`one_pass` on activations that the model's ordinary forward pass gives afresh."""
    rows = detect.answering.question_table(questions, responses)
    with al.options(route="plain"):
        answers = qa.answer(model, rows, detector.prompt)
        arrays = detect.collect(model, answers.batch)
    usable = answers.table[answers.table.excluded.isna()]
    assert len(usable) > 2
    return detector.scorer.one_pass.p_correct(usable, arrays)


def held(detector, family="llama"):
    """A transformers model, its bridge, and the detector passed off as one for that model."""
    module, tokenizer = tiny_module(family, tie_word_embeddings=False), tiny_tokenizer()
    # It writes only whole words, since a response of random bytes would be excluded.
    texts = map(tokenizer.decode, range(len(tokenizer)))
    words = [bool(re.fullmatch(" [A-Za-z]{3,}", text)) for text in texts]
    module.get_output_embeddings().weight.data[~torch.tensor(words)] = 0
    bridge = al.load_model(module, tokenizer=tokenizer)
    provenance = detect.Provenance.of(bridge, detector.prompt)
    return module, bridge, replace(detector, provenance=provenance)


@pytest.fixture
def reads(monkeypatch):
    """The number of rows in each pass that the recorder makes."""
    sizes = []

    def read(model, batch, readouts):
        sizes.append(len(batch))
        return al.read(model, batch, readouts)

    monkeypatch.setattr(one_pass, "read", read)
    return sizes


@pytest.mark.parametrize("route", ["auto", "plain"])
@pytest.mark.parametrize("responses", [None, ["Lima", "It is Paris.", "Rome", "", "Delhi", "Rio"]])
def test_it_gives_the_scores_of_activations_read_afresh(detector, route, responses):
    _, model, detector = held(detector)
    with al.options(route=route):
        scores = detector.score(model, QUESTIONS, responses, pathway=False)
    wanted = expected(model, detector, QUESTIONS, responses)
    np.testing.assert_allclose(scores.raw_score.dropna(), wanted, atol=1e-4)
    assert scores.pathway.isna().all()
    assert scores.excluded.iloc[2] == "empty question"


def test_given_responses_take_one_pass(model, detector, reads):
    detector.score(model, QUESTIONS[:2], ["Lima", "Paris"], pathway=False)
    assert reads == [2]


def test_a_response_that_the_model_ends_takes_no_further_pass(detector, reads):
    module, bridge, detector = held(detector)
    prompt = al.encode(bridge, [al.Example(QUESTIONS[0])], template=detector.prompt.template)
    module.generation_config.eos_token_id = al.generate(bridge, prompt).tokens[0][3]
    ours = detector.score(bridge, QUESTIONS[0], pathway=False)
    own = detector.score(bridge, QUESTIONS[0], pathway=False, generate=module.generate)
    assert reads == []
    assert own.raw_score.item() == pytest.approx(ours.raw_score.item(), abs=1e-4)


@pytest.mark.parametrize("family", ["llama", *slow("gemma2", "gpt2", "gpt_neox", "mixtral")])
def test_the_models_own_generate_gives_the_same_table(detector, family):
    module, bridge, detector = held(detector, family)
    own = detector.score(bridge, QUESTIONS, pathway=False, generate=module.generate)
    assert own.response.tolist() == detector.score(bridge, QUESTIONS).response.tolist()
    wanted = expected(bridge, detector, QUESTIONS)
    np.testing.assert_allclose(own.raw_score.dropna(), wanted, atol=1e-4)
    assert not any(part._forward_hooks for part in module.modules())


def test_generate_may_sample_but_not_search(detector):
    module, bridge, detector = held(detector)
    score = partial(detector.score, bridge, QUESTIONS, pathway=False)
    torch.manual_seed(0)
    sampled = score(generate=partial(module.generate, do_sample=True))
    assert sampled.response[0] != sampled.response[4]
    for options in ({"num_beams": 2}, {"use_cache": False}):
        with pytest.raises(AnchorlensError, match="one token to each row"):
            score(generate=partial(module.generate, **options))
    with pytest.raises(AnchorlensError, match="must run this model"):
        score(generate=tiny_module().generate)
    with pytest.raises(AnchorlensError, match="with pathway=False"):
        score(generate=module.generate, pathway=True)


def test_generate_needs_a_transformers_model(model, detector):
    with pytest.raises(AnchorlensError, match="model that you hold"):
        detector.score(model, QUESTIONS, pathway=False, generate=model.generate)


@pytest.mark.parametrize("case", ["batch", "one row", "samples", "a user's hook"])
def test_generate_projects_every_token_that_it_runs(model, case):
    weight = torch.randn(3, 32, 2, generator=torch.Generator().manual_seed(0))
    prompts = ["Lima Rome Lima Rome Lima", "Lima Rome", "What is the capital of Peru?"]
    options = {"n": 3, "top_k": 2} if case == "samples" else {}
    hooks = [("blocks.0.hook_resid_post", lambda x, hook: x)] if case == "a user's hook" else []
    with model.hooks(fwd_hooks=hooks):
        written = al.generate(
            model,
            prompts[:1] if case == "one row" else prompts,
            max_new_tokens=9,
            project=one_pass.Projection("mlp_out", weight),
            **options,
        )
    for tokens, projected in zip(written.batch.to_rows()[0], written.projected, strict=True):
        _, cache = model.run_with_cache(torch.tensor([tokens]))
        wanted = sum(cache[f"blocks.{at}.hook_mlp_out"][0] @ weight[at] for at in range(3))
        assert len(projected) >= len(tokens) - 1
        torch.testing.assert_close(projected, wanted[: len(projected)], atol=1e-3, rtol=1e-3)
