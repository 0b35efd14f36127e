"""`Add`, `Project` and subspace patches equal hand-written hooks, and can be trained."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import anchorlens as al
from tests.core import oracle
from tests.core.oracle import close, ragged_batch
from tests.core.test_edits import by_hand, span_activations, through_hooks
from tests.tiny import tiny_model

ANSWER, BATCH, DONOR = al.LogProb("answer"), ragged_batch("left")[:3], ragged_batch(seed=1)[:3]
WIDTHS = {"resid_pre": 32, "resid_mid": 32, "mlp_in": 32, "mlp_post": 48, "v": 16}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def within(x, directions):
    """The least-squares fit of independent directions to each token."""
    fit = x.flatten(1) @ directions.T @ (directions @ directions.T).inverse() @ directions
    return fit.view_as(x)


def check(model, edit, site, truth, head=slice(None)):
    expected = by_hand(model, BATCH, site, truth, [0, 1], head)
    assert (expected - al.read(model, BATCH, ANSWER)).abs().max() > 1e-2
    for route in ("auto", "plain"):
        with al.options(route=route):
            close(al.read(model, BATCH, ANSWER, edit=edit, layers=[0, 1]), expected)
    close(through_hooks(model, BATCH, edit.hooks(model, BATCH, [0, 1])), expected)


@pytest.mark.parametrize(("name", "site"), oracle.pairs(["add", "project", "patch"], WIDTHS))
def test_each_edit_equals_a_hand_written_hook(model, name, site):
    own = randn(3, 2, WIDTHS[site])
    # Long, short, dependent and zero directions, which span just what the first two do.
    first, second = own.unbind(1)
    given = torch.stack([1e4 * first, 1e-4 * second, first - 2 * second, 0 * first], 1)
    if name == "add":
        strength = torch.tensor([1.0, -0.5, 2.0])
        edit = al.Add("span", first, site, strength)
        check(model, edit, site, lambda row, k, x: x + strength[row] * first[k].view_as(x[0]))
    elif name == "project":
        check(model, al.Project("span", given, site), site, lambda _, k, x: x - within(x, own[k]))
    else:
        donated = span_activations(model, DONOR, site)
        edit = al.Patch("span", DONOR, site, directions=given)
        check(model, edit, site, lambda row, k, x: x + within(donated[row][k] - x, own[k]))


def test_one_vector_serves_every_layer_in_any_form(model):
    vector = randn(32)
    expected = by_hand(model, BATCH, "resid_pre", lambda row, k, x: x + 2 * vector, [1])
    for given in (vector.double().numpy(), vector[None], [vector] * 3, vector.tolist()):
        edit = replace(al.Add("span", given), strength=np.float32(2))
        close(al.read(model, BATCH, ANSWER, edit=edit, layers=1), expected)
    expected = by_hand(model, BATCH, "resid_pre", lambda r, k, x: x - within(x, vector[None]), [1])
    for given in (vector, [vector, -vector], vector[None, None]):
        close(al.read(model, BATCH, ANSWER, edit=al.Project("span", given), layers=1), expected)


def test_directions_of_a_heads_width_apply_within_each_head(model):
    directions = randn(2, 8)

    def truth(row, layer, x):
        return x - within(x.flatten(0, 1), directions).view_as(x)

    curve = al.sweep(model, BATCH, al.Project("span", directions, "z"), ANSWER, al.each_head())
    close(curve.intervened[:, 1, 2], by_hand(model, BATCH, "z", truth, [1], 2))
    check(model, al.Project("span", directions, "z", heads=[2]), "z", truth, 2)
    with pytest.raises(al.AnchorlensError, match="each_head"):
        al.sweep(model, BATCH, al.Project("span", randn(32), "z"), ANSWER, al.each_head())


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_gradients_equal_those_of_a_hand_written_hook(model, route):
    # Orthonormal directions are the usual start of training, and an SVD has no gradient there.
    tensors = randn(3, 32), torch.tensor(0.5), torch.linalg.qr(randn(32, 2)).Q.T
    vector, strength, directions = tensors = [x.clone().requires_grad_() for x in tensors]
    edit = al.Add("span", vector, strength=strength) + al.Project("span", directions)
    with al.options(route=route, batch_tokens=16):
        al.backward(model, BATCH, edit, ANSWER, lambda values, rows: values.sum(), layers=1)

    def steer(x, hook):
        steered = (x + strength * vector[1]).flatten(0, 1)
        new = (steered - within(steered, directions)).view_as(x)
        return torch.where(BATCH.mask("span")[:, :, None], new, x)

    total = through_hooks.__wrapped__(model, BATCH, [("blocks.1.hook_resid_pre", steer)]).sum()
    for tensor, expected in zip(tensors, torch.autograd.grad(total, tensors), strict=True):
        assert expected.abs().max() > 1e-2
        close(tensor.grad, expected, 1e-3)


def test_hooks_follow_directions_as_they_are_trained(model):
    direction = randn(32).requires_grad_()
    hooks = al.Project("span", direction).hooks(model, BATCH, 1)
    through_hooks(model, BATCH, hooks)
    direction.data = randn(32, seed=1)
    expected = al.read(model, BATCH, ANSWER, edit=al.Project("span", randn(32, seed=1)), layers=1)
    close(through_hooks(model, BATCH, hooks), expected)


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_steering_reaches_generated_tokens(model, route):
    vector, direction = randn(32), randn(1, 32, seed=1)
    edit = al.Add("span.after", vector, strength=2).at(0) + al.Project("all", direction).at(2)
    with al.options(route=route):
        found = al.generate(model, BATCH, max_new_tokens=3, edit=edit)
    for (tokens, at), new, logits in zip(
        oracle.rows_of(BATCH), found.tokens, found.logits, strict=True
    ):
        whole = torch.cat([tokens, torch.tensor([new])], 1)
        after = (torch.arange(whole.shape[1]) > at["span"][-1])[:, None]
        hooks = [
            ("blocks.0.hook_resid_pre", lambda x, hook, after=after: x + 2 * after * vector),
            ("blocks.2.hook_resid_pre", lambda x, hook: x - within(x[0], direction)),
        ]
        close(logits, oracle.run(model, whole, hooks)[0][tokens.shape[1] - 1 : -1].amax(-1))


def test_half_precision_directions_that_were_dependent_stay_so():
    model, (one, other) = tiny_model(dtype=torch.bfloat16), randn(2, 32)
    given = torch.stack([one, other, one + other, one - other]).bfloat16()
    assert len(al.ops.orthonormal_basis(given)) == 2
    edit, seen = (
        al.Add("span", 5 * one) + al.Project("span", given),
        al.Activations("resid_pre", "span"),
    )
    with al.options(route="plain"):
        left = al.read(model, BATCH, seen, edit=edit)
    assert torch.cosine_similarity(left, one, dim=-1).abs().max() < 0.02


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: al.Add("span", randn(2, 32)), r"\[32\], or \[3, 32\]"),
        (lambda: al.Add("span", randn(32), "mlp_post"), r"must be \[48\]"),
        (lambda: al.Add("span", "happy"), "vector must be a tensor"),
        (lambda: al.Add("span", randn(32) / 0), "finite"),
        (lambda: al.Add("span", randn(32), strength=[1, 2]), "strength"),
        (lambda: al.Add("span", randn(32), strength=randn(2)), r"\[batch\], here \[3\]"),
        (lambda: al.Add("span", randn(32), 4.0), "Unknown site 4.0"),
        (lambda: al.Project("span", randn(3, 32)), r"directions\[:, None\]"),
        (lambda: al.Project("span", randn(32, 2)), "where d is 32"),
        (lambda: al.Project("span", randn(2, 1, 32)), "3 layers"),
        (lambda: al.Project("span", torch.zeros(32)), "are zero"),
        (lambda: al.Project("span", randn(32) / 0), "finite"),
        (lambda: al.Project("span", randn(32), "z", heads=1), "8 wide"),
        (lambda: al.Patch("span", DONOR, "mlp_post", neurons=1, directions=randn(48)), "not both"),
    ],
)
def test_bad_vectors_are_refused(model, make, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.read(model, BATCH, ANSWER, edit=make())
