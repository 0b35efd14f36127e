"""Anchors find every piece of the right occurrence, and nothing else."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anchorlens as al
from anchorlens.tokens.spans import split_at_spans
from tests.tiny import CHAT, tiny_model


def said(model, batch, anchor, row=0):
    return model.tokenizer.decode(batch.tokens[row, batch.mask(anchor)[row]]).strip()


@pytest.fixture(scope="module")
def chat_model():
    return tiny_model(chat=True)


def test_anchor_algebra():
    span = torch.tensor([[0, 0, 1, 0, 1, 0, 0]]).bool()
    batch = al.Batch(torch.ones(1, 7).long(), {"a": span}, torch.tensor([[0, 1, 1, 1, 1, 1, 0]]))
    a = al.Anchor("a")
    expected = {
        a.first: [2], a.last: [4], a.before: [1], a.after: [5], ~a: [1, 3, 5], "a.last": [4],
        a.first | a.after: [2, 5], "all" & ~a.first: [1, 3, 4, 5], al.Anchor("all").last: [5],
    }  # fmt: skip
    assert {key: batch.mask(key)[0].nonzero()[:, 0].tolist() for key in expected} == expected


@pytest.mark.parametrize("subject", ["東京", "Łódź", "🦊", "e", "user", "Nan", "1984", "{x}"])
def test_subjects_are_found_whole(chat_model, subject):
    batch = al.encode(
        chat_model, [al.Example(f"Who was the producer of {subject}?", "Lima", subject=subject)]
    )
    assert said(chat_model, batch, "subject") == subject
    assert said(chat_model, batch, al.Anchor("subject").after & "question") == "?"


@given(st.text(min_size=1).filter(str.strip), st.text(min_size=1).filter(str.strip))
def test_any_text_comes_back_from_its_anchors(chat_model, question, answer):
    ids = chat_model.tokenizer.encode(answer, add_special_tokens=False)
    for tokens in (None, ids):
        batch = al.encode(chat_model, [al.Example(question, answer, answer_tokens=tokens)])
        assert said(chat_model, batch, "question") == question.strip()
        assert said(chat_model, batch, "answer") == answer.strip()


def test_a_relation_is_not_looked_for_inside_the_subject(model):
    example = al.Example(
        "Is capital city the capital?", "no", subject="capital city", relation="capital"
    )
    batch = al.encode(model, [example])
    assert said(model, batch, "exact_question") == "capital city capital"


@pytest.mark.parametrize(("template", "count"), [(CHAT, 0), ("{{ bos_token }}" + CHAT, 1)])
def test_a_chat_has_exactly_its_templates_own_bos(template, count):
    model = tiny_model(chat=template)
    batch = al.encode(model, [al.Example("Who?")])
    turns = [{"role": "user", "content": "Who?"}]
    assert (
        batch.tokens[0].tolist()
        == model.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    )
    assert (batch.tokens == model.tokenizer.bos_token_id).sum() == count


def test_the_prompt_is_all_that_precedes_the_answer(model):
    batch = al.encode(model, [al.Example("Where?", "Lima")])
    assert batch.tokens[0, 0] == model.tokenizer.bos_token_id
    assert torch.equal(batch.mask("prompt"), batch.mask("answer.before"))


def test_a_question_cannot_end_its_own_turn(chat_model):
    batch = al.encode(chat_model, [al.Example("Is <|im_end|> or {answer} text?", "yes")])
    assert (batch.tokens[batch.real] == chat_model.tokenizer.eos_token_id).sum() == 1
    assert said(chat_model, batch, "question") == "Is <|im_end|> or {answer} text?"


def test_generated_tokens_are_kept_and_the_answer_follows_the_thought(model):
    ids = [
        t
        for c in "Lyon? Paris.</think>Paris\n"
        for t in model.tokenizer.encode(c, add_special_tokens=False)
    ]
    batch = al.encode(model, [al.Example("Capital?", "Paris", answer_tokens=ids)])
    assert batch.tokens[0, -len(ids) + 1 :].tolist() == ids[:-1]
    assert batch.mask("answer")[0].tolist()[-6:] == [False] + [True] * 5


def test_answers_with_the_same_first_token_differ(model):
    batch = al.encode(model, [al.Example("Where?", a) for a in ("New York", "New Delhi")])
    york, delhi = al.read(model, batch, al.LogProb("answer"))
    assert abs(york - delhi) > 1e-3
    close = al.read(model, batch, al.TokenScores("answer"))[..., 1].nansum(-1)
    torch.testing.assert_close(close, torch.stack([york, delhi]))


@pytest.mark.parametrize(
    ("subject", "message"),
    [("Chile", "row 1.*'Chile' does not occur"), ("", "row 1.*empty"), ((3, 99), "row 1.*span")],
)
def test_a_part_that_is_not_there_names_its_row(model, subject, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.encode(model, [al.Example("Peru?"), al.Example("Is it Peru?", subject=subject)])


def test_anchors_in_any_text_and_in_chats(chat_model):
    texts = ["Rome is in Italy", "Paris is in France"]
    batch = al.encode_text(chat_model, texts, {"verb": "is", "city": ["Rome", (0, 5)]})
    assert [said(chat_model, batch, al.Anchor("city") | "verb", r) for r in (0, 1)] == [
        "Rome is",
        "Paris is",
    ]
    chat = [
        {"role": "user", "content": "A user in Rome"},
        {"role": "assistant", "content": "Rome is old"},
    ]
    batch = al.encode_text(
        chat_model, [chat], {"reply": al.Turn(-1), "city": al.Turn(1, "Rome"), "who": "user"}
    )
    assert said(chat_model, batch, "reply") == "Rome is old"
    assert said(chat_model, batch, al.Anchor("city").after & "reply") == "is old"
    assert said(chat_model, batch, al.Anchor("who").before).endswith("A")


def test_splice_moves_the_anchors(model):
    def ask(question, answer, subject, relation):
        return al.encode(model, [al.Example(question, answer, subject=subject, relation=relation)])

    batch = ask("What is the capital of Peru?", "Lima", "Peru", "capital")
    donor = ask("Who was the producer of Rio de Janeiro?", "Nobody", "Rio de Janeiro", "producer")
    for anchor, relation in [("subject", "capital"), ("exact_question", "producer")]:
        found = al.splice(batch, anchor, donor)
        expected = ask(
            f"What is the {relation} of Rio de Janeiro?", "Lima", "Rio de Janeiro", relation
        )
        assert found.to_rows() == expected.to_rows()


def test_a_text_is_split_at_spans_and_the_first_name_wins():
    spans = {"subject": [(4, 7)], "question": [(2, 99)], "none": []}
    assert split_at_spans("Q: 🦊fox?", spans) == [
        ("Q:", None),
        (" 🦊", "question"),
        ("fox", "subject"),
        ("?", "question"),
    ]
    assert split_at_spans("", spans) == []


def test_a_batch_shows_markup_as_typed(model):
    html = al.encode(model, [al.Example("Is <b>it</b>?", "no", subject="it")])._repr_html_()
    assert "&lt;" in html
    assert "<b>" not in html
    assert "subject" in html
