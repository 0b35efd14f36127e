"""`generate` takes texts and chats, edits the tokens that it adds, and returns a batch."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import anchorlens as al
from tests.core import oracle
from tests.core.oracle import close, ragged_batch
from tests.tiny import CHAT, slow, tiny_model, tiny_tokenizer

CHATTY = tiny_model(chat=True)
TEXTS = ["What is the capital of Peru?", "Rome"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))
SAMPLED = {"max_new_tokens": 4, "temperature": 1.0, "n": 2}


def steer(anchor="generated"):
    return al.Add(anchor, VECTOR)


def prompt_tokens(given):
    return al.generate(CHATTY, given, max_new_tokens=1).prompts.to_rows()[0]


def test_texts_chats_and_examples_get_the_usual_tokens():
    texts = al.encode_text(CHATTY, TEXTS).to_rows()[0]
    chats = CHATTY.tokenizer.apply_chat_template(CHATS, add_generation_prompt=True)["input_ids"]
    for given in (TEXTS, np.array(TEXTS), pd.Series(TEXTS, index=[4, 2]), iter(TEXTS)):
        assert prompt_tokens(given) == texts
    assert prompt_tokens(CHATS) == prompt_tokens(list(map(al.Example, TEXTS))) == chats
    assert prompt_tokens([TEXTS[0], CHATS[1]]) == [texts[0], chats[1]]
    assert prompt_tokens(TEXTS[1]) == texts[1:]
    assert prompt_tokens(CHATS[1]) == prompt_tokens(al.Example(TEXTS[1])) == chats[1:]


def test_an_answered_chat_is_refused_with_a_remedy_that_works():
    chat = [*CHATS[0], {"role": "assistant", "content": "It is"}]
    with pytest.raises(al.AnchorlensError, match=r"row 1 .*continue_final_message"):
        al.generate(CHATTY, [CHATS[0], chat])
    batch = al.encode_text(CHATTY, [chat], template_arguments={"continue_final_message": True})
    assert CHATTY.tokenizer.decode(prompt_tokens(batch)[0]).endswith("assistant\nIt is")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "no rows"),
        (None, "a list with an entry for each row"),
        (torch.ones(2, 3, dtype=torch.long), "make a batch"),
        (["Rome", 3], "row 1: 3 is neither text nor a chat"),
        ([[al.Turn(0)]], "A chat is a list of turns"),
        ([al.Example("Rome?"), "Rome"], "Expected an Example"),
    ],
)
def test_other_prompts_are_refused(given, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.generate(CHATTY, given)


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_batch_has_the_prompts_anchors_and_numbers(model, side):
    prompts = ragged_batch(side)[[3, 1]]
    written = al.generate(model, prompts, **SAMPLED)
    (before, spans), (tokens, anchors) = prompts.to_rows(), written.batch.to_rows()
    assert written.batch.rows.tolist() == [3, 3, 1, 1]
    for row, new in enumerate(written.tokens):
        prompt = before[row // 2]
        assert tokens[row] == prompt + new
        assert anchors["span"][row] == spans["span"][row // 2]
        assert anchors["prompt"][row] == list(range(len(prompt)))
        assert anchors["answer"][row] == list(range(len(prompt), len(tokens[row])))
    assert anchors["generated"] == anchors["answer"]
    assert written.batch.tokenizer is model.tokenizer
    assert "thought" not in anchors
    assert "prompt" not in prompts.anchors


def test_the_batch_can_be_swept_like_one_from_encode():
    written = al.generate(CHATTY, [al.Example(TEXTS[0], subject="Peru")], **SAMPLED)
    curve = al.sweep(CHATTY, written.batch, al.Knockout("subject"), al.LogProb("exact_answer"))
    close(curve.baseline[:, 0], torch.stack([scores.sum() for scores in written.log_probs]))


def test_a_row_that_ends_at_once_has_an_empty_answer(model, monkeypatch):
    prompts = ragged_batch()[:3]
    end = al.generate(model, prompts[1], max_new_tokens=1).tokens[0][0]
    monkeypatch.setattr(type(al.models.adapt(model)), "end_tokens", lambda _: {end})
    written = al.generate(model, prompts, max_new_tokens=2)
    assert (written.batch.lengths - prompts.lengths).tolist() == [2, 0, 2]
    with pytest.raises(al.AnchorlensError, match="'answer' is empty in row 1"):
        al.read(model, written.batch, al.LogProb("answer"))
    assert written.batch[[bool(tokens) for tokens in written.tokens]].rows.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("opening", "text", "thought"),
    [
        ("", "<think>Łódź? Paris.</think>Paris", "<think>Łódź? Paris.</think>"),
        ("<think>", "Lyon? Paris.</think>Paris", "Lyon? Paris.</think>"),
        ("<think>", "Lyon? Or", "Lyon? Or"),
        ("<think></think>", "Use the <think> tag", None),
    ],
)
def test_a_thought_is_part_of_the_answer_and_has_an_anchor(opening, text, thought):
    tokenizer = tiny_tokenizer(CHAT + "{# <think> #}")
    prompt, new = (tokenizer.encode(t, add_special_tokens=False) for t in (f"Q{opening}", text))
    written = al.generate(CHATTY, "Q", max_new_tokens=1)
    batch = replace(written, tokens=[new], prompts=al.Batch([prompt], {}, None, tokenizer)).batch
    found = {name: tokenizer.decode(batch.tokens[mask]) for name, mask in batch.anchors.items()}
    assert (found["answer"], found.get("thought")) == (text, thought)


@pytest.mark.parametrize("family", ["llama", *slow("gpt2", "gemma2")])
@pytest.mark.parametrize(("route", "side"), [("auto", "right"), ("plain", "left")])
def test_steering_the_generated_tokens_equals_a_hook(model, family, route, side):
    model, prompts = model if family == "llama" else tiny_model(family), ragged_batch(side)[:3]
    with al.options(route=route):
        written = al.generate(model, prompts, edit=steer(), layers=1, **SAMPLED)
    for row, (tokens, at) in enumerate(oracle.rows_of(written.batch)):
        start = int(prompts.lengths[row // 2])
        added = (torch.arange(tokens.shape[1]) >= start)[:, None] * VECTOR
        logits, _ = oracle.run(model, tokens, oracle.site_hooks(model, "resid_pre", 1, added.add))
        close(written.log_probs[row].sum(), oracle.log_prob(logits, tokens, at["answer"]))
    untouched = al.generate(model, prompts, **SAMPLED).tokens
    assert [row[0] for row in untouched] == [row[0] for row in written.tokens]
    assert untouched != written.tokens


@pytest.mark.parametrize(
    "edit",
    [
        steer(),
        steer(al.Anchor("generated") | "prompt.last"),
        steer("generated.before.last") + steer(~al.Anchor("generated")),
        al.Knockout("span", "generated"),
        al.Knockout("generated", "generated"),
        al.Transform("all", lambda x, where: x + where.row[:, None] * VECTOR / 4),
    ],
    ids=lambda edit: edit.label,
)
def test_the_same_edit_on_the_batch_gives_the_same_scores(model, edit):
    written = al.generate(model, ragged_batch()[[4, 0, 1]], edit=edit, layers=[0, 1], **SAMPLED)
    batch, readout = written.batch, al.TokenScores("answer")
    edited = al.read(model, batch, readout, edit=edit, layers=[0, 1])[batch.mask("answer")]
    close(edited[:, 1], torch.cat(written.log_probs))
    assert not torch.allclose(edited, al.read(model, batch, readout)[batch.mask("answer")])


def test_each_sample_is_patched_from_its_prompts_donor(model):
    prompts, donor, rows = ragged_batch(), ragged_batch(seed=1), torch.arange(10) // 2
    written = al.generate(model, prompts, edit=al.Patch("span", donor), layers=1, **SAMPLED)
    edit = al.Patch("span", donor[rows])
    found = al.read(model, written.batch, al.LogProb("answer"), edit=edit, layers=1)
    close(found, torch.stack([scores.sum() for scores in written.log_probs]))


def test_a_generation_can_be_continued_under_the_same_edit(model):
    def more(prompts, count):
        return al.generate(model, prompts, max_new_tokens=count, edit=steer(), layers=1).batch

    whole, twice = more(ragged_batch(), 5), more(more(ragged_batch(), 2), 3)
    assert torch.equal(whole.tokens, twice.tokens)
    assert torch.equal(whole.mask("generated"), twice.mask("generated"))
    assert twice.mask("answer").sum(-1).tolist() == [3] * 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, b: al.generate(m, b, edit=steer(), max_new_tokens=1), "cannot change the first"),
        (lambda m, b: al.generate(m, b, edit=steer("generated.first")), "known only once"),
        (lambda m, b: al.generate(m, b, edit=al.Patch("generated", b)), "'generated' is empty"),
        (lambda m, b: al.read(m, b, al.KL(), edit=steer()), "'generated' is empty"),
    ],
)
def test_an_edit_of_generated_tokens_that_would_do_nothing_is_refused(model, call, message):
    with pytest.raises(al.AnchorlensError, match=message):
        call(model, ragged_batch())
