"""Samples have the right distribution, and depend on nothing but their prompt, number and seed."""

import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import anchorlens as al
from anchorlens.engine.generation import decoders, loop
from anchorlens.engine.generation.decoders import CachedDecoder
from anchorlens.engine.generation.sampling import Sampler
from tests.core import oracle
from tests.core.oracle import close, ragged_batch
from tests.core.test_speculative import guessing
from tests.tiny import slow, tiny_model

SAMPLED = {"max_new_tokens": 6, "temperature": 0.9, "top_p": 0.9, "n": 3, "seed": 5}


@pytest.fixture(autouse=True)
def _always_draft(monkeypatch):
    """A random model is never sure of a token, so its samples would otherwise get no drafts."""
    monkeypatch.setattr(loop, "_LEAST_LOG_PROB_TO_DRAFT", -torch.inf)


def warped(logits, temperature, top_p=None, top_k=None):
    """The probabilities from which transformers samples."""
    logits = TemperatureLogitsWarper(temperature)(None, logits[None])
    logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    logits = TopPLogitsWarper(top_p)(None, logits) if top_p is not None else logits
    return logits[0].double().softmax(-1)


def fits(tokens, probabilities):
    """Whether draws pass a chi-squared test. Rare tokens are counted with the likeliest."""
    counts = torch.as_tensor(tokens).bincount(minlength=len(probabilities))
    if counts[probabilities == 0].any():
        return False
    expected = probabilities * len(tokens)
    group = torch.where(expected < 5, expected.argmax(), torch.arange(len(expected)))
    counts, expected = (group.bincount(x.double())[group.unique()] for x in (counts, expected))
    return len(counts) == 1 or chisquare(counts, expected).pvalue > 1e-3


def draws(logits, count, temperature, top_p=None, top_k=None):
    sampler, places = Sampler.of(temperature, top_p, top_k, 1, 0), [(7, i) for i in range(count)]
    return [token for token, _, _ in sampler.choose(logits.expand(count, -1), places)]


@pytest.mark.parametrize(
    "settings",
    [(1.0,), (0.6,), (1.7, 0.8), (1.0, 0.3), (1.0, None, 7), (2.0, 0.7, 30), (1.0, 0.999, 9000)],
)
def test_the_distribution_is_that_of_transformers(settings):
    logits = 2 * torch.randn(700, generator=torch.Generator().manual_seed(0))
    tokens, (temperature, *rest) = draws(logits, 5000, *settings), settings
    assert fits(tokens, expected := warped(logits, *settings))
    assert set(tokens) >= set((expected > 0.003).nonzero().flatten().tolist())
    assert not fits(tokens, warped(logits, 1.5 * temperature, *rest))


@pytest.mark.parametrize("settings", [(1e-60,), (1.0, 0.0), (1.0, 1e-60), (5.0, None, 1), (0, 0.5)])
def test_the_limits_are_greedy(settings):
    logits = torch.tensor([0.5, -torch.inf, 1.0, 0.9])
    assert set(draws(logits, 50, *settings)) == {2}


def test_rounding_does_not_change_a_draw_from_a_large_flat_vocabulary():
    generator = torch.Generator().manual_seed(0)
    logits, error = torch.randn(2, 50257, generator=generator)
    assert draws(logits, 100, 1.0, 0.9) == draws(logits + 1e-4 * error, 100, 1.0, 0.9)


def test_each_token_is_drawn_from_the_model_given_those_before(model):
    tokens, settings = torch.tensor([[5, 80, 33]]), {"temperature": 0.7, "top_p": 0.8, "top_k": 6}
    written = al.generate(model, al.Batch(tokens, {}), max_new_tokens=2, n=1000, **settings).tokens
    first = warped(oracle.run(model, tokens)[0][-1], **settings)
    joint = torch.zeros(len(first), len(first), dtype=torch.double)
    for token in first.nonzero().flatten():
        longer = torch.cat([tokens, token.view(1, 1)], 1)
        joint[token] = first[token] * warped(oracle.run(model, longer)[0][-1], **settings)
    assert fits([a * len(first) + b for a, b in written], joint.flatten())


@pytest.mark.parametrize("edit", [None, al.Knockout("span")], ids=["untouched", "edited"])
def test_a_sample_depends_on_no_other_row(model, edit):
    def sample(batch, **changed):
        return al.generate(model, batch, edit=edit, **SAMPLED | changed).tokens

    batch = ragged_batch()
    expected = sample(batch)
    assert len(set(map(tuple, expected[:12]))) == 12
    assert sample(batch[2]) == expected[6:9]
    assert sample(batch[[3, 1]]) == expected[9:12] + expected[3:6]
    assert sample(batch, n=1) == expected[::3]
    assert sample(batch, max_new_tokens=2) == [row[:2] for row in expected]
    assert sample(ragged_batch("left")) == expected
    with al.options(route="plain"):
        assert sample(ragged_batch("left")) == expected
    assert all(a != b for a, b in zip(sample(batch, seed=6), expected, strict=True))
    assert (expected[12:] == expected[:3]) == (edit is None)  # Only their spans differ.


def test_the_samples_of_a_prompt_may_be_split_between_micro_batches(model, monkeypatch):
    batch, sizes, first = ragged_batch()[:2], [], CachedDecoder.first
    expected = al.generate(model, batch, **SAMPLED).tokens
    monkeypatch.setattr(decoders, "_CACHE_BYTES", 16)
    monkeypatch.setattr(CachedDecoder, "first", lambda d: sizes.append(len(d.rows)) or first(d))
    assert al.generate(model, batch, **SAMPLED).tokens == expected
    assert max(sizes) < 3


@pytest.mark.parametrize("wrong", [(), (2, 3, 7)])
def test_draft_tokens_do_not_change_a_sample(model, wrong, monkeypatch):
    batch, settings = ragged_batch()[:1], SAMPLED | {"n": 1, "max_new_tokens": 12}
    with al.options(route="plain"):
        expected = al.generate(model, batch, **settings)
    passes = guessing(monkeypatch, batch, expected.tokens, wrong)
    assert al.generate(model, batch, **settings).tokens == expected.tokens
    assert len(passes) < 7 < len(expected.tokens[0])


def test_samples_share_the_pass_over_their_prompt_even_under_an_edit(model, monkeypatch):
    batch, seen, run = ragged_batch()[:2], [], CachedDecoder._run
    monkeypatch.setattr(CachedDecoder, "_run", lambda d, *x: seen.append(len(x[0])) or run(d, *x))
    al.generate(model, batch, max_new_tokens=1, n=8, edit=al.Ablate("all", "z", heads=[0]))
    assert seen == [batch.lengths.sum()]


@pytest.mark.parametrize("cheap_tokens", [0, 16], ids=["no drafts", "drafts"])
def test_samples_share_their_new_tokens_while_those_agree(model, cheap_tokens, monkeypatch):
    batch, seen, run = ragged_batch()[[0, 4]], [], CachedDecoder._run
    edit = al.Transform("generated", lambda x, where: x + where.row[:, None])
    settings = {"max_new_tokens": 8, "temperature": 0.4, "top_k": 2, "n": 4, "edit": edit}
    with al.options(route="plain"):
        expected = al.generate(model, batch, **settings)
    monkeypatch.setattr(decoders, "cheap_tokens", lambda _: cheap_tokens)
    monkeypatch.setattr(CachedDecoder, "_run", lambda d, *x: seen.append(len(x[0])) or run(d, *x))
    found = al.generate(model, batch, **settings)
    assert found.tokens == expected.tokens
    close(torch.cat(found.log_probs), torch.cat(expected.log_probs))
    starts = {(at // 4, *row[:n]) for at, row in enumerate(found.tokens) for n in range(1, 8)}
    assert cheap_tokens or sum(seen[1:]) == len(starts) < 8 * 7


def test_the_scores_are_the_models_own(model):
    batch = ragged_batch()[:2]
    written = al.generate(model, batch, **SAMPLED | {"temperature": 2.0, "top_k": 4})
    for row, (tokens, at) in enumerate(oracle.rows_of(written.batch)):
        logits = oracle.run(model, tokens)[0][[p - 1 for p in at["answer"]]]
        chosen = torch.arange(len(logits)), torch.tensor(written.tokens[row])
        close(written.logits[row], logits[chosen])
        close(written.log_probs[row], logits.log_softmax(-1)[chosen])


def test_it_is_greedy_unless_an_argument_asks_for_samples(model):
    def written(**settings):
        return al.generate(model, ragged_batch()[:1], max_new_tokens=4, **settings).tokens

    state, greedy = torch.get_rng_state(), written()
    assert written(seed=3) == greedy
    assert written(temperature=0, top_p=0.9, n=2) == 2 * greedy
    for settings in ({"n": 2}, {"top_p": 0.99}, {"top_k": 99}):
        assert written(**settings) == written(temperature=1, **settings)
        assert written(**settings)[0] != greedy[0]
    assert torch.equal(state, torch.get_rng_state())


def test_samples_leave_the_right_keys_and_values_for_later_reads(model):
    readout = al.Activations("resid_post", "answer.last")
    with al.reuse(model):
        batch = al.generate(model, ragged_batch(), top_k=2, **SAMPLED).batch
        found = al.read(model, batch, readout)
    close(found, al.read(model, batch, readout))


@pytest.mark.parametrize("dtype", [torch.bfloat16, *slow(torch.float16)])
def test_half_precision_samples_have_the_models_scores(dtype):
    model = tiny_model(dtype=dtype)
    written = al.generate(model, ragged_batch()[:2], **SAMPLED)
    scores = al.read(model, written.batch, al.TokenScores("answer"))[written.batch.mask("answer")]
    close(torch.cat(written.log_probs), scores[:, 1], 0.2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": -1}, "temperature must be at least 0"),
        ({"temperature": True}, "temperature must be a finite number"),
        ({"top_p": 90}, "top_p must be between 0 and 1"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"top_k": 0.9}, "top_k must be an integer"),
        ({"n": 0}, "n must be at least 1"),
        ({"seed": None}, "seed must be an integer"),
    ],
)
def test_bad_settings_are_refused(model, settings, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.generate(model, ragged_batch(), **settings)
