"""Integrated gradients estimate a sweep, and a checked estimate knows how wrong it is."""

import pytest
import torch

import anchorlens as al
from anchorlens.sweeps.checking import choose_cells
from tests.core.oracle import close, log_prob, ragged_batch, random_probes, rows_of
from tests.tiny import tiny_model


def other_span(batch):
    tokens = batch.tokens + 7 * batch.mask("span")
    return al.Batch(tokens, batch.anchors, batch.attention_mask)


ANSWER = al.LogProb("answer")
BATCH = ragged_batch()
DONOR = other_span(BATCH)
METHODS = ["gradient", "integrated"]
slow = pytest.mark.slow


def distance(found, exact):
    assert found.axes == exact.axes
    assert torch.equal(found.effect.isnan(), exact.effect.isnan())
    close(found.baseline, exact.baseline)
    return (found.effect - exact.effect).nan_to_num().norm() / exact.effect.nan_to_num().norm()


def nudge(anchor, site):
    return al.Transform(anchor, lambda x, _: x + 0.005 * x.roll(1, -1), site)


def saturated(logits, batch):
    return (3 * logits[batch.mask("all.last")][:, 5]).tanh()


def by_hand(model, tokens, anchors, layers):
    """The slope at each layer when the span's MLP outputs are all held at half their values."""
    names, untouched = [f"blocks.{layer}.hook_mlp_out" for layer in layers], {}
    span, shares = anchors["span"], torch.full([len(layers)], 0.5, requires_grad=True)

    def keep(name):
        return lambda x, hook: untouched.update({name: x[0, span].detach()})

    def move(name, share):
        def hook(x, hook):
            x = x.clone()
            x[0, span] = x[0, span] - x[0, span].detach() + (1 - share) * untouched[name]
            return x

        return hook

    model.run_with_hooks(tokens, fwd_hooks=[(name, keep(name)) for name in names])
    hooks = [(name, move(name, share)) for name, share in zip(names, shares, strict=True)]
    logits = model.run_with_hooks(tokens, fwd_hooks=hooks)[0]
    return torch.autograd.grad(log_prob(logits, tokens, anchors["answer"]), shares)[0]


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_it_equals_hand_written_hooks(model, route):
    expected = [
        torch.cat([by_hand(model, *row, layers) for layers in ([0], [1, 2])])
        for row in rows_of(BATCH)
    ]
    work = model, ragged_batch("left"), al.Ablate("span", "mlp_out"), ANSWER
    with al.options(route=route, batch_tokens=4):
        close(al.attribute(*work, method="integrated").effect, torch.stack(expected))


@pytest.mark.parametrize(
    "edit",
    [
        al.Patch("span", DONOR, "mlp_out") + al.Ablate("span.after.first", "z", heads=[1]),
        pytest.param(al.Knockout("span"), marks=slow),
        pytest.param(al.Patch("all", DONOR, "pattern"), marks=slow),
        pytest.param(al.Patch("span", DONOR).at(1) + al.Knockout("span").at(2), marks=slow),
        pytest.param(
            al.Project("span", torch.eye(32)[:8], "attn_out")
            + al.Add("span", torch.full([32], 0.05), "attn_out"),
            marks=slow,
        ),
    ],
    ids=lambda edit: edit.label,
)
def test_one_cell_on_a_path_converges_to_the_sweep(model, edit):
    work = model, BATCH, edit, ANSWER, al.all_layers()
    exact = al.sweep(*work)
    assert distance(al.attribute(*work, method="integrated", steps=16), exact) < 0.01
    assert distance(al.attribute(*work), exact) > 0.03


SMALL = {
    "positions": (nudge("span", "resid_pre"), ANSWER, al.each_position()),
    "edges by position": (al.Rescale("span", None, 1.01), ANSWER, al.each_position()),
    "q": (nudge("span.after", "q"), ANSWER, al.each_head()),
    "v": (nudge("span", "v"), ANSWER, al.each_head()),
    "mlp_in": (nudge("span", "mlp_in"), ANSWER, al.window(2)),
    "mlp_post": (nudge("all", "mlp_post"), ANSWER, al.cumulative()),
    "resid_mid": (nudge("span", "resid_mid"), al.LogitDiff(5, 9), None),
    "at": (nudge("span", "attn_out").at(0) + nudge("all", "mlp_out").at(2), ANSWER, None),
    "strengths": ({s: al.Add("span", torch.eye(32)[0] * s) for s in (-1e-3, 2e-3)}, ANSWER, None),
}
QUICK = ("positions", "strengths")


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[] if name in QUICK else slow) for name in SMALL]
)
def test_every_kind_of_sweep_is_estimated_and_checked(model, case):
    work = model, ragged_batch("left"), *SMALL[case]
    under = {"under": al.Ablate("span.first", mode="noise", scale=0.3), "under_layers": 0}
    exact = al.sweep(*work, **under)
    for method in METHODS:
        found = al.attribute(*work, method=method, check=1, **under)
        assert distance(found.unchecked, exact) < 0.05
        assert found.checked.sum() == 2
        close(*(c.intervened[:, found.checked].nan_to_num() for c in (found, exact)))
        assert found.error < 0.1 * exact.effect.square().nanmean().sqrt()


@slow
def test_neurons_are_estimated_as_by_hand(model):
    def zero(x, _):
        return x.index_fill(-1, torch.tensor([3, 9]), 0)

    edits = al.Ablate("all", "mlp_post", neurons=[3, 9]), al.Transform("all", zero, "mlp_post")
    for method in METHODS:
        found, expected = (al.attribute(model, BATCH, e, ANSWER, method=method) for e in edits)
        assert distance(found, expected) < 1e-3


@slow
@pytest.mark.parametrize("method", METHODS)
def test_one_layer_of_a_readout_can_be_read(model, method):
    for readout in (random_probes(model), al.LogitLens("answer")):
        work = model, BATCH, nudge("span", "resid_pre"), readout
        found = al.attribute(*work, method=method, read_layer=1, check=1)
        assert distance(found, al.sweep(*work, read_layer=1)) < 0.05


@slow
def test_routes_and_padding_agree_on_knockouts_and_shared_prefixes(model):
    def estimate(batch):
        edits = {"cut": al.Knockout("span"), "patch": al.Patch("all", other_span(batch), "z")}
        return al.attribute(model, batch, edits, ANSWER, al.each_head(), method="integrated").effect

    with al.options(route="plain"):
        plain = estimate(ragged_batch("left"))
    with torch.inference_mode():
        close(estimate(BATCH), plain)


@slow
def test_half_precision_is_close():
    work = BATCH, al.Patch("span", DONOR, "mlp_out"), ANSWER, al.window(2)
    half, full = (
        al.attribute(tiny_model(dtype=dtype), *work, method="integrated").effect
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert (half - full).norm() < 0.15 * full.norm()


def test_the_reported_error_is_large_when_the_estimate_is_bad(model):
    work = model, BATCH, al.Ablate("all", "z"), saturated, al.each_head()
    bad, exact = al.attribute(*work, check=4), al.sweep(*work)
    missed = (bad.effect - exact.effect).mean(0)[~bad.checked]
    assert bad.relative_error > 0.3
    assert 1 / 3 < bad.error / missed.square().mean().sqrt() < 3
    assert bad.checked.flatten()[bad.unchecked.effect.mean(0).abs().flatten().topk(4).indices].all()
    good = al.attribute(model, BATCH, nudge("all", "z"), ANSWER, al.each_head(), check=4)
    assert good.relative_error < 0.02
    assert "8 cells exact, error of the others" in repr(good)


def test_the_error_is_unbiased_even_where_nothing_was_estimated():
    effect = torch.tensor([[9.0, 8, 7, 5, 0.3, 0.2, 0.1, 0, 0, 0, 0, torch.nan]])
    squared_error = torch.tensor([0.0, 0, 1, 1, 0, 0, 0, 0, 4, 4, 0, 0])
    chances = torch.stack([choose_cells(effect, 2, seed) for seed in range(500)])
    assert (chances[:, :2] == 1).all()
    assert chances[:, -1].isnan().all()
    assert ((~chances.isnan()).sum(1) == 4).all()
    reported = (squared_error * (1 / chances - 1)).nansum(1).mean()
    assert reported == pytest.approx((squared_error * chances.isnan()).sum(1).mean(), rel=0.25)


def test_a_checked_curve_is_an_ordinary_curve(model, tmp_path):
    work = model, BATCH, {a: al.Patch(a, DONOR) for a in ("span", "span.after")}, ANSWER
    curve = al.attribute(*work, check=1, normalize="mean")
    assert curve.estimate
    assert curve[[0, 1, 2, 3, 4]].error == curve.error != curve[:2].error
    assert curve.relative().error != curve.error
    assert type(curve.at(layer=1)) is al.EffectCurve
    assert torch.equal(al.load_curve(curve.save(tmp_path / "curve")).effect, curve.effect)
    assert torch.equal(curve.unchecked.effect, al.attribute(*work, normalize="mean").effect)
    whole = al.attribute(*work, check=99)
    assert (whole.estimate, whole.error, whole.relative_error) == (False, 0, 0)
    close(whole.effect, al.sweep(*work).effect)


@pytest.mark.parametrize(
    ("readout", "options", "message"),
    [
        (ANSWER, {"method": "relevance"}, "Choose from"),
        (ANSWER, {"steps": 4}, "method='integrated'"),
        (ANSWER, {"method": "integrated", "steps": 0}, "at least 1"),
        (ANSWER, {"check": True}, "number of cells"),
        ({"a": ANSWER}, {}, "dict of readouts"),
        (al.LogitLens("answer"), {}, "read_layer"),
        (al.Attention("answer", "span"), {"read_layer": 2}, "one number"),
        (al.Attention("answer", "span"), {"read_layer": 2, "method": "integrated"}, "one number"),
        (lambda x, b: x[b.mask("all.last")].argmax(-1), {"method": "integrated"}, "No gradient"),
    ],
)
def test_bad_arguments_are_refused(model, readout, options, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.attribute(model, BATCH, al.Ablate("span"), readout, **options)


@slow
def test_edits_of_the_residual_stream_do_not_disturb_each_other(model):
    def estimate(edit):
        return al.attribute(model, BATCH, edit, ANSWER, method="integrated").effect

    edits = {anchor: al.Patch(anchor, DONOR) for anchor in ("span.first", "span.last")}
    close(estimate(edits), torch.stack(list(map(estimate, edits.values())), dim=1))
