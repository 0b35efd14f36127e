"""Attribution is exact in the limit of small edits, and is refused where it has no meaning."""

from types import SimpleNamespace

import pytest
import torch

import anchorlens as al
from anchorlens.engine.batching import budget_with_gradients
from tests.core.oracle import SITES, close, ragged_batch, random_probes

ANSWER = al.LogProb("answer")


def assert_first_order(found, exact):
    assert found.estimate
    assert not exact.estimate
    close(found.baseline, exact.baseline)
    assert (found.effect - exact.effect).norm() < 0.05 * exact.effect.norm()


@pytest.mark.parametrize("site", SITES)
def test_small_edits_are_estimated_closely(model, site):
    edits = {
        a: al.Transform(a, lambda x, _: x + 0.005 * x.roll(1, -1), site)
        for a in ("span", "span.after")
    }
    schedule = al.each_head() if site in "zkv" else al.each_layer()
    work = [model, ragged_batch("left"), edits, ANSWER, schedule]
    assert_first_order(al.attribute(*work), al.sweep(*work))


def test_windows_of_edges_add_up(model):
    work = [
        model,
        ragged_batch(),
        al.Rescale("span", None, 1.01),
        random_probes(model).at(2),
        al.window(2),
    ]
    assert_first_order(al.attribute(*work), al.sweep(*work))


def test_a_knockout_is_estimated_from_the_pattern_that_it_would_give(model):
    batch = ragged_batch()
    found = al.attribute(model, batch, al.Knockout("span"), ANSWER, al.each_head()).effect
    exact = al.sweep(model, batch, al.Knockout("span"), ANSWER, al.each_head()).effect
    assert torch.corrcoef(torch.stack([found[:, -1].flatten(), exact[:, -1].flatten()]))[0, 1] > 0.8


def test_what_has_no_first_order_estimate_is_refused(model):
    for readout, schedule in [
        (al.KL(), None),
        (random_probes(model), None),
        (ANSWER, al.window(2)),
    ]:
        with pytest.raises(al.AnchorlensError):
            al.attribute(model, ragged_batch(), al.Ablate("span"), readout, schedule)


def test_ops_are_out_of_place_and_differentiable():
    x = torch.rand(1, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    edges, kept = torch.ones(3, 3).tril(-1).bool()[None, None], x.detach().clone()
    mask = torch.tensor([[True, False]])
    assert torch.autograd.gradcheck(lambda s: al.ops.knock_out(s, edges).softmax(-1), x)
    assert torch.autograd.gradcheck(lambda p: al.ops.rescale(p, edges, p[:, :1, :1, :1]), x)
    assert torch.autograd.gradcheck(lambda a: al.ops.replace(a, mask, a[:, 1] * 2), x)
    assert torch.equal(x, kept)


def test_padding_on_the_left_has_no_part_in_a_knockouts_estimate(model):
    work = [al.Knockout("span"), ANSWER]
    with al.options(route="plain"):
        found = al.attribute(model, ragged_batch("left"), *work)
    close(found.effect, al.attribute(model, ragged_batch(), *work).effect)


@pytest.mark.parametrize("batch_tokens", [1, 16])
def test_each_row_keeps_its_own_estimate_in_any_micro_batch(model, batch_tokens):
    batch, rest = ragged_batch()[[3, 0, 4, 1, 2]], (al.Ablate("span", "z"), ANSWER, al.each_head())
    alone = [al.attribute(model, batch[[row]], *rest).effect for row in range(len(batch))]
    with al.options(batch_tokens=batch_tokens):
        close(al.attribute(model, batch, *rest).effect, torch.cat(alone))


def test_only_a_small_model_takes_more_tokens_through_a_backward_pass():
    def budget(n_layers, d_model, d_vocab):
        cfg = SimpleNamespace(d_model=d_model, d_vocab=d_vocab)
        return budget_with_gradients(SimpleNamespace(n_layers=n_layers, cfg=cfg))

    large = budget(32, 4096, 128256)
    assert budget(24, 2048, 49152) == budget(2, 64, 256000) == large
    assert large < budget(12, 768, 50257) < budget(4, 128, 4096) == 4 * large
