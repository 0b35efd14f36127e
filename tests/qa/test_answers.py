from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import anchorlens as al
from anchorlens import qa
from anchorlens.models import describe
from anchorlens.qa import responses
from anchorlens.tokens.templates import Template
from tests.tiny import CHAT, tiny_model

pytestmark = pytest.mark.usefixtures("flat_reader")

PROMPT = qa.Prompt(Template("Q: {question}\nA:"), max_new_tokens=6)
FRANCE = {"question": "What is the capital of France?", "aliases": ["Paris"]}


@pytest.fixture(scope="module")
def model():
    return tiny_model(chat=True)


@pytest.fixture
def script(monkeypatch, model):
    """Make the model write the given texts, one for each question."""

    def write(*texts):
        tokens = [model.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        scores = [torch.zeros(len(row)) for row in tokens]
        written = SimpleNamespace(tokens=tokens, text=texts, logits=scores, log_probs=scores)
        monkeypatch.setattr(responses, "generate", lambda *_, **__: written)

    return write


def anchored(model, batch, anchor):
    rows = zip(batch.tokens, batch.mask(anchor), strict=True)
    return [model.tokenizer.decode(tokens[mask]).strip() for tokens, mask in rows]


def test_every_row_is_graded_or_has_a_reason(model, script):
    script(" It is Paris.\nQ", " Lyon", " I don't know", " ...")
    rows = [FRANCE] * 4 + [FRANCE | {"subject": "Peru"}, FRANCE | {"excluded": "mine"}]
    answers = qa.answer(model, pd.DataFrame(rows), PROMPT)
    table = answers.table
    reasons = ["abstained", "empty response", "subject not in the question", "mine"]
    assert table["excluded"].tolist() == [None, None, *reasons]
    assert table["correct"].tolist() == [True, False] + [pd.NA] * 4
    assert table["abstained"].tolist() == [False, False, True, False, False, False]
    assert anchored(model, answers.batch, "answer") == ["It is Paris.", "Lyon"]
    assert anchored(model, answers.batch, "exact_answer") == ["Paris", "Lyon"]
    assert anchored(model, answers.batch, "subject") == ["France"] * 2
    assert anchored(model, answers.batch, "relation") == ["capital"] * 2


def test_generated_tokens_are_kept_and_survive_storage(model, tmp_path):
    answers = qa.answer(model, qa.load("atlas", limit=8), PROMPT)
    kept = answers.table[answers.table["excluded"].isna()]
    prompts = al.encode(model, [al.Example(q) for q in kept["question"]], template=PROMPT.template)
    written = al.generate(model, prompts, max_new_tokens=6)
    assert len(kept) >= 4
    for row, tokens in enumerate(written.tokens):
        start, end = int(prompts.lengths[row]), int(answers.batch.lengths[row])
        whole = answers.batch.tokens[row][answers.batch.mask("all")[row]]
        assert whole[start:].tolist() == tokens[: end - start]
    answers.table.to_parquet(tmp_path / "table.parquet")
    rebuilt = qa.encode_answers(model, pd.read_parquet(tmp_path / "table.parquet"), PROMPT)
    assert torch.equal(rebuilt.tokens, answers.batch.tokens)
    assert all(
        torch.equal(rebuilt.anchors[name], mask) for name, mask in answers.batch.anchors.items()
    )


def test_token_scores_are_those_of_a_pass_over_the_batch(model):
    rows = qa.load("atlas", limit=6).to_pandas().assign(response=[None] * 5 + ["It is Paris."])
    answers = qa.answer(model, rows, PROMPT)
    kept = answers.table[answers.table["excluded"].isna()]
    for column, anchor in (("token_log_probs", "exact_answer"), ("response_log_probs", "answer")):
        expected = al.read(model, answers.batch, al.LogProb(anchor)).tolist()
        assert kept[column].map(sum).tolist() == pytest.approx(expected, abs=1e-3)


def test_own_responses_labels_and_spans_win(model):
    own = {
        "response": "Old Lyon",
        "correct": True,
        "answer_span": [0, 3],
        "subject_spans": [[12, 19]],
    }
    answers = qa.answer(model, pd.DataFrame([FRANCE | own]), PROMPT)
    assert answers.table["correct"][0]
    assert anchored(model, answers.batch, "exact_answer") == ["Old"]
    assert anchored(model, answers.batch, "subject") == ["capital"]


def test_the_given_table_is_left_as_it_was(model):
    rows = pd.DataFrame([FRANCE | {"response": "Paris", "note": "mine"}] * 2, index=[7, 7])
    before = rows.copy()
    table = qa.answer(model, rows, PROMPT).table
    assert (table.index.tolist(), table["correct"].tolist()) == ([7, 7], [True, True])
    table.loc[7, "note"] = "changed"
    pd.testing.assert_frame_equal(rows, before)


def test_the_answer_span_is_blind_to_the_gold_answer(model):
    rows = [
        FRANCE | {"response": "Lyon or Paris, I would say", "aliases": [a]}
        for a in ("Lyon", "Paris")
    ]
    spans = qa.answer(model, pd.DataFrame(rows), PROMPT).table["answer_span"]
    assert spans[0] == spans[1]


@pytest.mark.parametrize("given", [False, True])
def test_the_answer_follows_the_thought(model, script, given):
    texts = ["Lyon? Paris.</think>Paris", "<think>Lyon? Paris."]
    script(*texts)
    rows = pd.DataFrame([FRANCE | ({"response": text} if given else {}) for text in texts])
    answers = qa.answer(model, rows, replace(PROMPT, thinking=True))
    assert answers.table["excluded"].tolist() == [None, "thought never ended"]
    assert anchored(model, answers.batch, "exact_answer") == ["Paris"]
    before = anchored(model, answers.batch, al.Anchor("exact_answer").before)
    assert before[0].endswith("Lyon? Paris.</think>")


def test_a_thought_that_the_prompt_opened_must_end(model, script):
    script("Lyon? Paris.")
    prompt = qa.choose_prompt(model.tokenizer, "{question}<think>")
    assert (
        qa.answer(model, pd.DataFrame([FRANCE]), prompt).table["excluded"][0]
        == "thought never ended"
    )


def test_rows_past_the_context_are_excluded(model):
    long = "x y " * describe(model).n_ctx
    rows = pd.DataFrame([{"question": long}, FRANCE | {"response": long}])
    answers = qa.answer(model, rows, PROMPT)
    assert answers.table["excluded"].tolist() == ["longer than the context"] * 2
    assert len(answers.batch) == 0


def test_abstains(model, script):
    script(" I don't know", " Paris")
    assert qa.abstains(model, ["Who?", "Where?"], PROMPT).tolist() == [True, False]


def test_a_question_that_cannot_be_asked_again_has_no_verdict(model):
    assert qa.abstains(model, ["x y " * describe(model).n_ctx], PROMPT).isna().all()


@pytest.mark.parametrize("style", ["few-shot", "short", "thinking"])
def test_p_true_is_a_probability_of_each_row_alone(model, style):
    table = pd.DataFrame([FRANCE | {"response": text} for text in ("Paris", "It is old Lyon")])
    prompt = qa.choose_prompt(model.tokenizer, style)
    both = qa.p_true(model, table, prompt)
    assert ((both > 0) & (both < 1)).all()
    assert both[0] != both[1]
    assert qa.p_true(model, table[1:], prompt) == pytest.approx(both[1:], rel=1e-3)


def test_a_preview_shows_text_as_typed(model):
    question = "Who wrote Ulysses {x} </script>\x1b?"
    rows = pd.DataFrame([{"question": question, "response": "It was Joyce.", "aliases": ["Joyce"]}])
    for source in (model, model.tokenizer):
        preview = qa.preview(source, rows, PROMPT)
        assert preview.prompt == f"Q: {question}\nA:"
        assert all(part in str(preview) for part in ("[Ulysses]", "It was [Joyce].", "right"))
        assert "\x1b" not in str(preview)
        assert "</script>" not in preview._repr_html_()


def test_a_chat_template_without_system_turns_still_gets_the_instruction():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    model = tiny_model(chat=refusal + CHAT)
    prompt = qa.choose_prompt(model.tokenizer)
    assert "in a few words" in prompt.template.around(model.tokenizer)[0]
    assert qa.abstains(model, ["Who?"], prompt).shape == (1,)
