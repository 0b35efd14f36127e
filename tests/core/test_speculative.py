"""Speculative decoding saves passes, and never changes what is generated."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorlens as al
from anchorlens.engine.generation import decoders
from anchorlens.engine.generation.decoders import CachedDecoder
from anchorlens.engine.generation.speculative import draft
from tests.core.oracle import close, ragged_batch
from tests.tiny import tiny_model

MODEL = tiny_model()
NEW = 12


@pytest.mark.parametrize(
    ("prompt", "written", "length", "expected"),
    [
        ([1, 2, 3, 4, 5], [2], 2, [3, 4]),
        ([2, 9, 2, 3], [7, 2], 5, [3, 7]),
        ([7, 2, 9, 8, 2, 3], [7, 2], 5, [9, 8, 2, 3, 7]),
        ([1, 7, 2, 9, 7, 2, 3], [1, 7, 2], 1, [9]),
        ([5], [5, 5], 4, [5]),
        ([1, 2, 3], [4], 3, []),
        ([1, 2, 3], [2], 0, []),
    ],
)
def test_a_draft_is_what_followed_the_longest_match(prompt, written, length, expected):
    assert draft(prompt, written, length) == expected


def guessing(patch, batch, truth, wrong=()):
    """Make the guesses right, except at the indices in `wrong`. Returns each pass's tokens."""
    prompts = [row[real].tolist() for row, real in zip(batch.tokens, batch.real, strict=True)]
    passes, run = [], CachedDecoder.next

    def guess(prompt, written, length):
        ahead = [t ^ (i in wrong) for i, t in enumerate(truth[prompts.index(prompt)])]
        return ahead[len(written) :][: max(length, 0)]

    patch.setattr(decoders, "cheap_tokens", lambda _: 8)
    patch.setattr(decoders, "draft", guess)
    patch.setattr(CachedDecoder, "next", lambda *args: passes.append(len(args[1])) or run(*args))
    return passes


def plainly(batch, **options):
    with al.options(route="plain"):
        return al.generate(MODEL, batch, max_new_tokens=NEW, **options)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 3), st.sets(st.integers(0, NEW)), st.booleans(), st.integers(1, 60))
def test_any_mix_of_right_and_wrong_guesses_gives_the_same_text(rows, wrong, edited, longest):
    batch = ragged_batch()[:rows]
    edit = {"edit": al.Knockout("span")} if edited else {}
    options = edit | {"stop": lambda text: len(text) > longest}
    expected = plainly(batch, **options)
    with pytest.MonkeyPatch.context() as patch:
        guessing(patch, batch, plainly(batch, **edit).tokens, wrong)
        found = al.generate(MODEL, batch, max_new_tokens=NEW, **options)
    assert (found.tokens, found.finished) == (expected.tokens, expected.finished)
    close(torch.cat(found.log_probs), torch.cat(expected.log_probs))


def test_right_guesses_save_passes(monkeypatch):
    batch = ragged_batch()[:1]
    truth = plainly(batch).tokens
    passes = guessing(monkeypatch, batch, truth)
    assert al.generate(MODEL, batch, max_new_tokens=NEW).tokens == truth
    assert (len(truth[0]), len(passes)) == (NEW, 2)


def test_wrong_guesses_leave_nothing_for_later_reads(monkeypatch):
    batch = ragged_batch()[:1]
    truth = plainly(batch).tokens
    guessing(monkeypatch, batch, truth, wrong={3, 4, 9})
    row = batch.tokens[0, batch.real[0]].tolist() + truth[0]
    whole = al.Batch.from_rows([row], {"answer": [[len(row) - 1]]})
    readout = al.Activations("resid_post", "answer")
    with al.reuse(MODEL):
        al.generate(MODEL, batch, max_new_tokens=NEW)
        found = al.read(MODEL, whole, readout)
    close(found, al.read(MODEL, whole, readout))
