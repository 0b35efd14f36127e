"""Sweeps by position, with several readouts, and over strengths, against hand-written hooks."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch

import anchorlens as al
from anchorlens.edits.donors import DonorActivations
from anchorlens.engine.changes import Change
from tests.core import oracle
from tests.core.oracle import close, pad_left, pairs, ragged_batch
from tests.tiny import tiny_model

BATCH, DONOR, ANSWER = ragged_batch(), ragged_batch(seed=1), al.LogProb("answer")
KNOCKOUT, PATCH = al.Knockout("span"), al.Patch("span", DONOR)
EACH, WINDOW = [[0], [1], [2]], [[0, 1], [0, 1, 2], [1, 2]]


@pytest.fixture(params=["auto", pytest.param("plain", marks=pytest.mark.slow)])
def route(request):
    with al.options(route=request.param):
        yield request.param


def same(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, equal_nan=True)


def by_hand(model, hooks, steps=EACH, places=lambda anchors: anchors["span"]):
    """`[example, position, layer]`, from `hooks(row, anchors, token's position, layers)`."""
    rows = list(oracle.rows_of(BATCH))
    found = torch.full((len(rows), max(len(places(a)) for _, a in rows), len(steps)), torch.nan)
    for row, (tokens, anchors) in enumerate(rows):
        for p, at in enumerate(places(anchors)):
            for k, layers in enumerate(steps):
                logits, _ = oracle.run(model, tokens, hooks(row, anchors, at, layers))
                found[row, p, k] = oracle.log_prob(logits, tokens, anchors["answer"])
    return found


def writing(model, site, new):
    """Hooks that write `new(old, row, layer, position)` at one token."""

    def hooks(row, _, at, layers):
        def write(layer, x):
            x[0, at] = new(x[0, at], row, layer, at)
            return x

        return [h for k in layers for h in oracle.site_hooks(model, site, k, partial(write, k))]

    return hooks


def from_donor(model, site):
    donors = [oracle.run(model, tokens, site=site)[1] for tokens, _ in oracle.rows_of(DONOR)]
    return writing(model, site, lambda _, row, layer, at: donors[row][layer, at])


@pytest.mark.parametrize(("site", "side"), pairs(["resid_pre", "v"], ["right", "left"]))
def test_a_patch_by_position_equals_hooks_and_leaves_gaps(model, route, site, side):
    edit = al.Patch("span", DONOR, site)
    curve = al.sweep(model, ragged_batch(side), edit, ANSWER, al.each_position())
    same(curve.intervened, by_hand(model, from_donor(model, site)))
    assert curve.axes == ("position", "layer")
    assert curve.effect.isnan().all(-1).tolist() == [[False, False, n < 3] for n in (3, 2, 3, 2, 2)]
    assert curve.summary().groupby("position")["n"].max().tolist() == [5, 5, 2]
    assert curve.tokens[1].tolist() == [*map(str, BATCH.tokens[1, [1, 3]].tolist()), None]


def test_causal_tracing_with_a_window(model, route):
    zero = writing(model, "resid_pre", lambda x, *_: x * 0.5)
    restore = from_donor(model, "mlp_out")

    def hooks(row, anchors, at, layers):
        damage = [hook for p in anchors["span"] for hook in zero(row, anchors, p, [0])]
        return damage + restore(row, anchors, at, layers)

    under = {"under": al.Transform("span", lambda x, _: x * 0.5), "under_layers": 0}
    edit, schedule = al.Patch("span", DONOR, "mlp_out"), al.each_position(al.window(3))
    curve = al.sweep(model, BATCH, edit, ANSWER, schedule, **under)
    same(curve.intervened, by_hand(model, hooks, WINDOW))


@pytest.mark.parametrize("renormalize", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_knockout_takes_its_keys_one_at_a_time(model, route, renormalize):
    def hooks(_, anchors, at, layers):
        queries = set(range(20)) - set(anchors["span"])
        return oracle.knockout_hooks([at], layers, queries=queries, renormalize=renormalize)

    edit = al.Knockout("span", renormalize=renormalize)
    curve = al.sweep(model, pad_left(BATCH), edit, ANSWER, al.each_position())
    same(curve.intervened, by_hand(model, hooks))


def test_a_key_without_an_edge_is_a_gap(model):
    def final_key(**options):
        edit = al.Knockout("answer", "all.last", **options)
        return al.sweep(model, BATCH[2], edit, al.KL(), al.each_position()).effect[0, -1]

    assert final_key().isnan().all()
    own = al.Knockout("all.last", "all.last", self_edge=True)
    close(final_key(self_edge=True), al.sweep(model, BATCH[2], own, al.KL()).effect[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        lambda at: al.Patch(at, DONOR, "pattern"),
        lambda at: al.Patch(at, DONOR, "q") + al.Ablate(at, "mlp_post", neurons=[1, 5]),
        lambda at: al.Add(at, torch.ones(32)).at([0, 1]) + al.Project(at, torch.eye(32)[:8]),
    ],
)
def test_a_position_is_the_edit_of_that_token(model, route, edit):
    readouts = {"answer": ANSWER, "lens": al.LogitLens("answer")}
    schedule = al.window(3)
    curves = al.sweep(model, BATCH, edit("span"), readouts, al.each_position(schedule))
    second = al.Anchor("span") & ~al.Anchor("span.first")
    for name, alone in al.sweep(model, BATCH, edit(second.first), readouts, schedule).items():
        same(curves[name].at(position=1).effect, alone.effect)


def test_a_knockout_can_take_its_queries_instead(model, route):
    def hooks(_, anchors, at, layers):
        return oracle.knockout_hooks(anchors["span"], layers, queries=[at])

    edit, schedule = al.Knockout("span", "answer"), al.each_position(queries=True)
    expected = by_hand(model, hooks, places=lambda anchors: anchors["answer"])
    same(al.sweep(model, BATCH, edit, ANSWER, schedule).intervened, expected)


@dataclass
class Negate(al.Edit):
    """It is built on no edit of ours."""

    anchor: str

    def changes(self, context):
        mask = context.mask(self.anchor)

        def negate(x, at):
            return torch.where(at.tokens(mask)[:, :, None], -x, x)

        return [Change("mlp_out", context.layers, mask, lambda _: negate)]


def test_a_sum_with_a_users_edit_takes_the_tokens_of_either(model, route):
    negate = writing(model, "mlp_out", lambda x, *_: -x)
    zero = writing(model, "attn_out", lambda x, *_: x * 0)

    def hooks(row, anchors, at, layers):
        return (negate if at in anchors["span"] else zero)(row, anchors, at, layers)

    edit = Negate("span") + al.Ablate("answer.first", "attn_out")
    expected = by_hand(model, hooks, places=lambda a: sorted({*a["span"], a["answer"][0]}))
    curve = al.sweep(model, BATCH[:4], edit, ANSWER, al.each_position())
    same(curve.intervened, expected[:4])


def test_each_edit_of_a_dict_has_its_own_positions(model):
    noise = al.Ablate("span", mode="noise")
    edits = {"noise": noise, "first": al.Ablate("span.first", mode="noise")}
    curve = al.sweep(model, BATCH, edits, ANSWER, al.each_position())
    assert curve.axes == ("anchor", "position", "layer")
    assert curve.effect[:, 1, 1:].isnan().all()
    close(curve.effect[:, 0, 0], al.sweep(model, BATCH, edits["first"], ANSWER).effect, 1e-3)
    with al.options(batch_tokens=1):
        alone = al.sweep(model, BATCH[:2], noise, ANSWER, al.each_position())
    same(curve.at(anchor="noise")[:2].effect, alone.effect)


def test_donors_run_once(model, route, monkeypatch):
    fetch, fetched = DonorActivations.fetch, []
    monkeypatch.setattr(
        DonorActivations, "fetch", lambda self, rows: fetched.extend(rows) or fetch(self, rows)
    )
    for run in (al.sweep, al.attribute):
        fetched.clear()
        run(model, BATCH, PATCH, ANSWER, al.each_position())
        assert sorted(fetched) == list(range(len(BATCH)))


def test_it_equals_transformer_lens(model):
    from transformer_lens.patching import get_act_patch_resid_pre

    clean, corrupted = DONOR[[0, 4]].tokens[:, :6], BATCH[[0, 2]].tokens[:, 1:7].clone()
    corrupted[:, :2] = clean[:, :2]
    with torch.no_grad():
        cache = model.run_with_cache(clean)[1]
        expected = get_act_patch_resid_pre(
            model, corrupted, cache, lambda logits: (logits[:, -1, 5] - logits[:, -1, 9]).mean()
        )
    edit = al.Patch("all", al.Batch(clean, {}))
    curve = al.sweep(model, al.Batch(corrupted, {}), edit, al.LogitDiff(5, 9), al.each_position())
    close(curve.intervened.mean(0).T, expected)


@pytest.mark.parametrize("edit", [al.Patch("span", DONOR, "z"), al.Rescale("span", None, 0.5)])
def test_estimates_by_position_add_up_to_that_of_the_whole_anchor(model, edit):
    parts = al.attribute(model, BATCH, edit, ANSWER, al.each_position(al.each_head()))
    assert parts.axes == ("position", "layer", "head")
    assert parts.effect[1, 2].isnan().all()
    close(parts.effect.nansum(1), al.attribute(model, BATCH, edit, ANSWER, al.each_head()).effect)


def test_a_small_edit_is_estimated_well_at_each_position(model):
    work = model, BATCH, al.Transform("span", lambda x, _: x * 1.01, "mlp_out"), ANSWER
    exact = al.sweep(*work, al.each_position()).effect
    assert exact.nan_to_num().abs().max() > 5e-3
    same(al.attribute(*work, al.each_position()).effect, exact, 5e-4)


def test_heads_and_probes_by_position(model):
    probes, first = oracle.random_probes(model), al.Ablate("span.first", "z")
    for schedule in (al.each_head(), al.cumulative()):
        curve = al.sweep(model, BATCH, al.Ablate("span", "z"), probes, al.each_position(schedule))
        close(curve.at(position=0).effect, al.sweep(model, BATCH, first, probes, schedule).effect)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2"])
def test_other_families_and_half_precision(family):
    model = tiny_model(family)
    curve = al.sweep(model, BATCH, PATCH, ANSWER, al.each_position())
    same(curve.intervened, by_hand(model, from_donor(model, "resid_pre")))
    half = tiny_model(family, dtype=torch.bfloat16)
    work = half, BATCH, PATCH + KNOCKOUT, ANSWER, al.each_position()
    with al.options(route="plain"):
        expected = al.sweep(*work).effect
    same(al.sweep(*work).effect, expected, 0.3)


@pytest.mark.parametrize("schedule", [al.cumulative(), al.all_layers()], ids=lambda s: s.name)
def test_a_dict_of_readouts_gives_each_ones_own_curve(model, route, schedule):
    probes = oracle.random_probes(model)
    readouts = {"answer": ANSWER, "kl": al.KL(), "probes": probes, "one": probes.at(1)}
    readouts |= {"z": al.Activations("z", "answer", layers=[1])}
    curves = al.sweep(model, BATCH, KNOCKOUT, readouts, schedule)
    assert list(curves) == list(readouts)
    for name, readout in readouts.items():
        alone = al.sweep(model, BATCH, KNOCKOUT, readout, schedule)
        close(curves[name].effect, alone.effect)
        assert (curves[name].axes, curves[name].label) == (alone.axes, alone.label)


def test_a_dict_of_readouts_costs_one_set_of_runs(model):
    seen = []
    edit = al.Transform("span", lambda x, _: seen.append(len(x)) or x)
    al.sweep(model, BATCH, edit, ANSWER)
    alone = sum(seen)
    al.sweep(model, BATCH, edit, {"answer": ANSWER, "kl": al.KL()})
    assert sum(seen) == 2 * alone


def test_one_chosen_layer_is_read_at_every_step(model, route):
    probes = oracle.random_probes(model)
    options = {"normalize": "mean", "read_layer": -2}
    curves = al.sweep(model, BATCH, PATCH, {"probes": probes, "answer": ANSWER}, **options)
    for name, readout in {"probes": probes.at(1), "answer": ANSWER}.items():
        expected = al.sweep(model, BATCH, PATCH, readout, normalize="mean")
        close(curves[name].intervened, expected.intervened)
        close(curves[name].gap, expected.gap)
    assert curves["probes"].label.endswith("at layer 1")

    curve = al.sweep(model, BATCH[:1], KNOCKOUT, al.Activations("mlp_out", "answer"), read_layer=1)
    tokens, anchors = next(oracle.rows_of(BATCH))
    for k in range(3):
        _, outputs = oracle.run(model, tokens, oracle.knockout_hooks(anchors["span"], [k]))
        close(curve.intervened[0, k], outputs[1, anchors["answer"]].mean(0))


def test_a_readouts_own_axes_are_named(model):
    attention = al.Attention("answer", "span")
    curve = al.sweep(model, BATCH, PATCH, attention)
    assert list(curve.summary()) == ["layer", "head", "value", "low", "high", "n"]
    close(torch.tensor(curve.plot().data[0].z).float(), curve.effect.mean(0))
    curve = al.sweep(model, BATCH, KNOCKOUT, attention, al.each_head(), read_layer=2)
    assert curve.axes == ("layer", "head", "read_head")
    assert len(curve.plot().data) == 3
    assert al.sweep(model, BATCH, KNOCKOUT, al.Activations("z", "answer")).axes[1] == "feature"


def test_numbers_as_keys_give_a_numeric_axis(model, route):
    edits = {s: al.Rescale("span", None, s) for s in torch.tensor([2, 0.1, 1])}
    curve = al.sweep(model, BATCH, edits, ANSWER, al.all_layers(), axis="factor")
    assert curve.axes == ("factor",)
    for place, edit in enumerate(edits.values()):
        close(curve.intervened[:, place], al.read(model, BATCH, ANSWER, edit=edit))
    assert curve.plot().data[1].x == pytest.approx([0.1, 1, 2])
    assert torch.equal(curve.at(factor=0.1).effect, curve.effect[:, 1])
    assert al.attribute(model, BATCH, edits, ANSWER).axes == ("strength", "layer")
    assert al.attribute(model, BATCH, edits, ANSWER, al.all_layers()).effect.shape == (5, 3)


def test_an_edit_that_is_held_to_a_layer_leaves_gaps_at_the_others(model, route):
    edits = {s: al.Add("span", torch.ones(32), strength=s).at(1) for s in (-1, 2)}
    alone = al.sweep(model, BATCH, edits, ANSWER, al.all_layers())
    close(alone.intervened[:, 1], al.read(model, BATCH, ANSWER, edit=edits[2]))
    assert alone.title == "Addition to resid_pre at span in layer 1"
    by_layer = al.sweep(model, BATCH, edits, ANSWER)
    close(by_layer.at(layer=1).effect, alone.effect)
    assert by_layer.effect[:, :, [0, 2]].isnan().all()
    held = al.sweep(model, BATCH, PATCH.at(0), ANSWER, al.all_layers(), normalize="mean")
    close(held.effect, al.sweep(model, BATCH, PATCH, ANSWER, normalize="mean").effect[:, 0])


def test_relative_change_needs_probabilities(model):
    curves = al.sweep(model, BATCH, KNOCKOUT, {"p": ANSWER, "diff": al.LogitDiff(5, 9)})
    close(curves["p"].relative().effect, curves["p"].effect.exp() - 1)
    below_zero = curves["diff"][curves["diff"].baseline[:, 0] < 0]
    with pytest.raises(al.AnchorlensError, match="holds change in logit difference"):
        below_zero.relative()


EARLY, SOME = al.Activations("mlp_out", "all.first"), al.Activations("z", "answer", layers=[0, 2])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((KNOCKOUT, {}), {}, "no readouts"),
        ((KNOCKOUT.at(1), ANSWER, al.Schedule("first", lambda *_: [0])), {}, "none of the layers"),
        ((KNOCKOUT, {"a": ANSWER, "early": EARLY}), {}, "readout 'early': The edit cannot reach"),
        ((KNOCKOUT, ANSWER), {"read_layer": 1}, "layer axis"),
        ((KNOCKOUT, SOME), {}, "pass read_layer="),
        ((KNOCKOUT, SOME), {"read_layer": 1}, r"has layers \[0, 2\]"),
        ((KNOCKOUT, SOME), {"read_layer": 3}, "No layer 3"),
        ((KNOCKOUT, SOME), {"read_layer": [0, 2]}, "must be an integer"),
        ((KNOCKOUT, ANSWER), {"axis": "factor"}, "there is one edit"),
        (({1: KNOCKOUT}, ANSWER), {"axis": "layer"}, "cannot be named 'layer'"),
        (({float("nan"): KNOCKOUT}, ANSWER), {}, "finite"),
        (({1: KNOCKOUT, "1": KNOCKOUT}, ANSWER), {}, "read the same"),
        ((PATCH, {"a": ANSWER, "kl": al.KL()}), {"normalize": True}, "no gap"),
    ],
)
def test_a_slip_is_refused(model, arguments, options, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.sweep(model, BATCH, *arguments, **options)


def test_slips_in_the_other_calls_are_refused(model):
    for given in (5, "span"):
        with pytest.raises(al.AnchorlensError, match=r"each_position\(window\(5\)\)"):
            al.each_position(given)
    with pytest.raises(al.AnchorlensError, match="dict of readouts"):
        al.attribute(model, BATCH, KNOCKOUT, {"answer": ANSWER})
