"""Queries, patterns, MLP inputs, neurons and self-edges, against hooks written by hand."""

from functools import partial

import pytest
import torch

import anchorlens as al
from tests import tiny
from tests.core import oracle
from tests.core.oracle import close, ragged_batch
from tests.core.test_edits import by_hand, edit_and_truth, through_hooks
from tests.tiny import slow, tiny_model

ANSWER, BATCH = al.LogProb("answer"), ragged_batch("left")[:3]
ROUTES = ["auto", "plain"]


def scores(model, batch, hooks_for):
    """The answer's log-probability in each row, under `hooks_for(row, anchors)`."""
    found = []
    for row, (tokens, at) in enumerate(oracle.rows_of(batch)):
        logits = oracle.run(model, tokens, hooks_for(row, at))[0]
        found.append(oracle.log_prob(logits, tokens, at["answer"]))
    return torch.stack(found)


def check(model, batch, edit, expected, layers=None):
    assert (expected - al.read(model, batch, ANSWER)).abs().max() > 1e-3
    for route in ROUTES:
        with al.options(route=route):
            close(al.read(model, batch, ANSWER, edit=edit, layers=layers), expected)
    close(through_hooks(model, batch, edit.hooks(model, batch, layers)), expected)


@pytest.mark.parametrize("family", slow("gpt2", "qwen3", "gemma2", "gpt_neox", "phi3"))
def test_the_sites_are_those_of_transformer_lens(family):
    model = tiny_model(family)
    for site in ("q", "mlp_in", "mlp_post"):
        edit, truth = edit_and_truth("patch", model, ragged_batch(), site)
        check(model, ragged_batch(), edit, by_hand(model, ragged_batch(), site, truth, [1]), 1)
        found = al.read(model, BATCH[2], al.Activations(site, "all.last"))[0]
        close(found, oracle.run(model, BATCH[2].tokens, site=site)[1][:, -1].flatten(1))


def test_an_edit_to_mlp_in_reaches_only_the_mlp_and_needs_no_flag(model):
    sites = ("resid_mid", "mlp_in", "mlp_out", "resid_post")
    readouts = {site: al.Activations(site, "span", [1]) for site in sites}
    double = al.Transform("span", lambda x, _: 2 * x, "mlp_in")
    before = al.read(model, BATCH, readouts)
    after = al.read(
        model,
        BATCH,
        readouts,
        edit=double + al.Add("span", torch.ones(32), "mlp_in").at(1),
        layers=1,
    )
    close(after["mlp_in"], 2 * before["resid_mid"] + 1)
    close(after["resid_post"], before["resid_mid"] + after["mlp_out"])
    through_hooks(model, BATCH, (double + double).hooks(model, BATCH))
    with pytest.raises(ZeroDivisionError):
        al.read(
            model, BATCH, ANSWER, edit=double + al.Transform("span", lambda *_: 1 / 0, "resid_mid")
        )
    assert not model.cfg.use_hook_mlp_in


@pytest.mark.parametrize("name", ["patch", *slow("mean", "noise", "transform")])
def test_only_the_named_neurons_change(model, name):
    batch, chosen = ragged_batch(), {0: [3, 40], 1: [47]}
    edit, truth = edit_and_truth(name, model, batch, "mlp_post")

    def some(row, layer, x):
        return torch.where(
            torch.isin(torch.arange(48), torch.tensor(chosen[layer])), truth(row, layer, x), x
        )

    pairs = zip([0, 0, -2], [3, 40, 47], strict=True)
    edit = type(edit)(**vars(edit) | {"neurons": pairs})
    check(model, batch, edit, by_hand(model, batch, "mlp_post", some, [0, 1]))


def test_a_list_of_neurons_applies_at_every_layer(model):
    edit = al.Ablate("span", "mlp_post", neurons=torch.tensor([3, 40]))
    expected = by_hand(model, BATCH, "mlp_post", lambda r, k, x: 0 * x, [1], [3, 40])
    close(al.sweep(model, BATCH, edit, ANSWER).intervened[:, 1], expected)


@pytest.mark.slow
def test_sites_that_a_family_lacks_are_refused_with_the_reason(monkeypatch):
    with pytest.raises(al.AnchorlensError, match=r"'mlp_post'.*mixture of experts"):
        al.read(tiny_model("mixtral"), BATCH, ANSWER, edit=al.Ablate("span", "mlp_post"))
    monkeypatch.setitem(tiny.FAMILIES, "cohere", tiny.GROUPED)
    with pytest.raises(al.AnchorlensError, match=r"'mlp_in'.*shares its input with attention"):
        al.read(tiny.tiny_bridge("cohere"), BATCH, al.Activations("mlp_in", "span"))


def pattern_hooks(model, donor, layers, head, row, at):
    tokens, _ = list(oracle.rows_of(donor))[row]
    patterns, width = oracle.run(model, tokens, site="pattern")[1], at["span"][-1] + 1

    def patch(x, hook, layer):
        x = x.clone()
        for query in at["span"]:
            x[0, head, query, :width] = patterns[layer, head, query, :width]
        return x

    return [(f"blocks.{k}.attn.hook_pattern", partial(patch, layer=k)) for k in layers]


@pytest.mark.parametrize("family", ["llama", *slow("gpt2", "gemma2")])
def test_a_pattern_is_patched_whatever_the_padding_and_the_rest_of_the_row(model, family):
    model = model if family == "llama" else tiny_model(family)
    donor = ragged_batch(seed=1)[:3].keep("answer.before")
    edit = al.Patch("span", donor, "pattern")
    expected = scores(model, BATCH, partial(pattern_hooks, model, donor, [0, 1], slice(None)))
    check(model, BATCH, edit, expected, [0, 1])
    close(al.read(model, BATCH.keep("all"), ANSWER, edit=edit, layers=[0, 1]), expected)
    curve = al.sweep(model, BATCH, edit, ANSWER, al.each_head())
    expected = scores(model, BATCH, partial(pattern_hooks, model, donor, [1], 3))
    close(curve.intervened[:, 1, 3], expected)
    padded = al.Patch("span", oracle.pad_left(donor), "pattern", heads=[(1, 3)])
    check(model, BATCH, padded, expected)


def test_a_pattern_is_patched_where_unequal_spans_are_aligned(model):
    donor = ragged_batch(seed=1)[:3]
    first = al.Patch("span.first", donor, "pattern")
    aligned = al.Patch("span", donor, "pattern", donor_anchor="span.first", align="start")
    close(*(al.read(model, BATCH, ANSWER, edit=edit) for edit in (aligned, first)))


def test_a_head_without_a_pattern_has_no_output(model):
    edits = {site: al.Ablate("span.after", site) for site in ("pattern", "z")}
    curve = al.sweep(model, BATCH, edits, ANSWER, al.each_head())
    close(curve.effect[:, 0], curve.effect[:, 1])
    assert curve.effect.abs().max() > 1e-2
    written = [al.generate(model, BATCH, max_new_tokens=3, edit=edit) for edit in edits.values()]
    close(*(torch.cat(one.logits) for one in written))


@pytest.mark.parametrize("name", ["q_all_pos", "pattern_by_pos", *slow("pattern_all_pos")])
def test_head_patching_equals_that_of_transformer_lens(model, name):
    from transformer_lens import patching

    clean, corrupted = torch.randint(3, 200, (2, 1, 2), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        cache, metric = model.run_with_cache(clean)[1], lambda x: x[0, -1, 5] - x[0, -1, 9]
        expected = getattr(patching, f"get_act_patch_attn_head_{name}")(
            model, corrupted, cache, metric
        )
    by_position = name.endswith("by_pos")
    edit = al.Patch("all.last" if by_position else "all", al.Batch(clean, {}), name.split("_")[0])
    curve = al.sweep(model, al.Batch(corrupted, {}), edit, al.LogitDiff(5, 9), al.each_head())
    close(curve.intervened[0], expected[..., -1] if by_position else expected)
    assert curve.effect.abs().max() > 1e-2


@pytest.mark.parametrize("renormalize", [True, False])
def test_self_edges_are_cut(model, renormalize):
    def hooks(row, at):
        def cut(x, hook):
            return x.index_fill(3, torch.tensor(at["span"]), -torch.inf if renormalize else 0)

        return [(f"blocks.1.{oracle.NAMES['attn_scores' if renormalize else 'pattern']}", cut)]

    edit = al.Knockout("span", self_edge=True, renormalize=renormalize)
    check(model, BATCH, edit, scores(model, BATCH, hooks), 1)


def test_the_last_token_can_be_hidden_from_itself(model):
    def hooks(row, at):
        def cut(x, hook):
            x, last = x.clone(), at["answer"][0] - 1
            x[0, 2, last, last] = -torch.inf
            return x

        return [("blocks.2.attn.hook_attn_scores", cut)]

    edit = al.Knockout("answer.before.last", "answer.before.last", self_edge=True)
    curve = al.sweep(model, BATCH, edit, ANSWER, al.each_head())
    close(curve.intervened[:, 2, 2], scores(model, BATCH, hooks))
    assert curve.effect[:, 2, 2].abs().max() > 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, *slow(torch.float16, torch.bfloat16)])
def test_a_query_keeps_its_own_edge_if_it_has_no_other(dtype):
    model, readout = tiny_model("mistral", dtype=dtype), al.Activations("z", "span.last")
    own = al.Knockout("span.last", "span.last", self_edge=True)
    others = al.Knockout("span.last.before", "span.last")
    # The window of four tokens hides the first token of rows 0 and 2.
    window = al.Knockout("all.first.after", "span.last", self_edge=True)
    for route in ROUTES:
        with al.options(route=route):
            expected = al.read(model, BATCH[[0, 2]], readout, edit=others)
            for edit in (own + others, others + own, window):
                found = al.read(model, BATCH[[0, 2]], readout, edit=edit)
                close(found, expected, 1e-4 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: al.Knockout("all.first", self_edge=True), "nothing left to attend to in rows 0"),
        (lambda: al.Knockout("span", self_edge="no"), "True or False"),
        (lambda: al.Patch("span.last", BATCH[[0, 2, 1]], "pattern"), "positions.*rows 1, 2.*'q'"),
        (lambda: al.Patch("span", BATCH, "pattern", align="mean"), "key for key"),
        (lambda: al.Patch("span", BATCH, "pattern", neurons=1), "no neurons"),
        (lambda: al.Ablate("span", "pattern", mode="noise"), "mode='zero'"),
        (lambda: al.Transform("span", lambda x, _: x, "pattern"), "Knockout or Rescale"),
        (lambda: al.Ablate("span", "mlp_out", neurons=[1]), "'mlp_post'"),
        (lambda: al.Ablate("span", "mlp_post", neurons=[48]), "No neuron 48.*48 neurons"),
        (lambda: al.Ablate("span", "mlp_post", neurons=[]), "No neurons"),
        (lambda: al.Ablate("span", "mlp_post", neurons=torch.ones(48) > 0), "list of integers"),
        (lambda: al.Ablate("span", "mlp_post", heads=[1]), "no heads"),
        (lambda: al.Ablate("span", "q", heads=[4]), "No head 4"),
    ],
)
def test_bad_edits_are_refused(model, make, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.read(model, BATCH, ANSWER, edit=make())
