"""Every edit equals a hand-written hook, on the engine and through `.hooks`."""

from dataclasses import dataclass

import pytest
import torch

import anchorlens as al
from tests.core import oracle
from tests.core.oracle import SITES, STEPS, close, pad_left, ragged_batch
from tests.tiny import HOOKED, tiny_model

ANSWER = al.LogProb("answer")
EDITS = ["patch", "zero", "mean", "resample", "noise", "transform"]


def span_activations(model, batch, site):
    """For each row, `[layer, span token, ...]`."""
    return [oracle.run(model, t, site=site)[1][:, at["span"]] for t, at in oracle.rows_of(batch)]


def edit_and_truth(name, model, batch, site):
    """An edit, and the function `(row, layer, old values) -> new values` that it stands for."""
    donor = ragged_batch("left", seed=1)
    donated = span_activations(model, donor, site)
    if name == "zero":
        return al.Ablate("span", site), lambda row, layer, x: 0 * x
    if name == "mean":
        mean = torch.cat(donated, dim=1).mean(1)
        return al.Ablate("span", site, mode="mean", reference=donor), lambda r, layer, x: mean[
            layer
        ]
    if name == "resample":
        edit = al.Ablate("span", site, mode="resample", reference=donor[1])
        return edit, lambda row, layer, x: donated[1][layer, [0, 1, 0][: len(x)]]
    if name == "noise":

        def noisy(row, layer, x):
            generator = torch.Generator().manual_seed(batch.seeds(0)[row] + layer)
            size = x.square().mean(-1, keepdim=True).sqrt()
            return x + 0.5 * size * torch.randn(x.shape, generator=generator)

        return al.Ablate("span", site, mode="noise", scale=0.5), noisy
    if name == "transform":
        return al.Transform("span", lambda x, at: x + at.layer + 1, site), lambda r, k, x: x + k + 1
    return al.Patch("span", donor, site), lambda row, layer, x: donated[row][layer]


def by_hand(model, batch, site, truth, layers, head=slice(None)):
    values = []
    for row, (tokens, at) in enumerate(oracle.rows_of(batch)):
        hooks = []
        for layer in layers:

            def change(x, layer=layer, row=row, span=at["span"]):
                new = x.clone()
                new[0, span] = truth(row, layer, x[0, span])
                x[:, :, head] = new[:, :, head]
                return x

            hooks += oracle.site_hooks(model, site, layer, change)
        values.append(oracle.log_prob(oracle.run(model, tokens, hooks)[0], tokens, at["answer"]))
    return torch.stack(values)


@torch.no_grad()
def through_hooks(model, batch, hooks):
    logits = model.run_with_hooks(
        batch.tokens, attention_mask=batch.attention_mask, fwd_hooks=hooks
    )
    picked = logits[:, :-1].log_softmax(-1).gather(-1, batch.tokens[:, 1:, None])[..., 0]
    return picked.where(batch.anchors["answer"][:, 1:], 0).sum(-1)


@pytest.mark.parametrize(("name", "site"), oracle.pairs(EDITS, SITES))
def test_every_edit_site_and_schedule_equals_a_hand_written_hook(model, name, site):
    batch = ragged_batch()[:3] if name != "patch" else ragged_batch()
    edit, truth = edit_and_truth(name, model, batch, site)
    for schedule, steps in STEPS.values():
        expected = torch.stack([by_hand(model, batch, site, truth, layers) for layers in steps], 1)
        curve = al.sweep(model, batch, edit, ANSWER, schedule)
        close(curve.intervened, expected)
        assert curve.effect.abs().max() > 1e-2
    close(through_hooks(model, batch, edit.hooks(model, batch, steps[1])), expected[:, 1])


@pytest.mark.parametrize(("site", "n_heads"), [("z", 4), ("k", 2), ("v", 2)])
@pytest.mark.parametrize("name", ["zero", "mean", "patch"])
def test_head_sweeps_know_grouped_heads(model, name, site, n_heads):
    batch = ragged_batch("left")
    edit, truth = edit_and_truth(name, model, batch, site)
    curve = al.sweep(model, batch, edit, ANSWER, al.each_head())
    assert curve.effect.shape == (5, 3, n_heads)
    for layer, head in [(0, 1), (1, n_heads - 1), (2, 0)]:
        close(curve.intervened[:, layer, head], by_hand(model, batch, site, truth, [layer], head))


@pytest.mark.parametrize("renormalize", [True, False])
def test_knockout_by_head_and_query(model, renormalize):
    batch = ragged_batch()
    queries = al.Anchor("span").after
    edit = al.Knockout("span", queries, renormalize=renormalize)
    curve = al.sweep(model, batch, edit, ANSWER, al.each_head())
    one = al.Knockout("span", queries, heads=[2], renormalize=renormalize)
    close(through_hooks(model, batch, one.hooks(model, batch, 1)), curve.intervened[:, 1, 2])
    for row, (tokens, at) in enumerate(oracle.rows_of(batch)):
        later = range(at["span"][-1] + 1, 99)
        hooks = oracle.knockout_hooks(at["span"], [1], 2, later, renormalize)
        expected = oracle.log_prob(oracle.run(model, tokens, hooks)[0], tokens, at["answer"])
        close(curve.intervened[row, 1, 2], expected)


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_rescale_and_its_gradient_equal_a_hand_written_hook(model, route):
    batch = ragged_batch("left")
    factor = (1 + torch.arange(15.0).view(5, 3) / 10).requires_grad_()
    with al.options(route=route, batch_tokens=8):
        edit = al.Rescale("span", al.Anchor("span").after, factor * 1)
        found = al.backward(model, batch, edit, ANSWER, lambda values, rows: values.sum())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())

    for row, (tokens, at) in enumerate(oracle.rows_of(batch)):

        def scale(pattern, hook, layer, row=row, span=at["span"]):
            edges = torch.zeros(pattern.shape[-2:])
            edges[span[-1] + 1 :, span] = 1
            return pattern * (1 + edges * (factor[row, layer] - 1))

        hooks = [
            (f"blocks.{k}.attn.hook_pattern", lambda x, hook, k=k: scale(x, hook, k))
            for k in range(3)
        ]
        value = oracle.log_prob(
            model.run_with_hooks(tokens, fwd_hooks=hooks)[0], tokens, at["answer"]
        )
        close(found[row], value.detach())
        close(factor.grad[row], torch.autograd.grad(value, factor)[0][row])


def test_several_edits_combine_whatever_their_order(model):
    batch = ragged_batch()
    mid, pre = al.Ablate("span.last", "resid_mid"), al.Ablate("span.first", "resid_pre")
    both = al.read(model, batch, ANSWER, edit=mid + pre + al.Knockout("span.first"), layers=1)
    hooks = [h for e in (al.Knockout("span.first"), mid, pre) for h in e.hooks(model, batch, 1)]
    close(through_hooks(model, batch, hooks), both)
    assert (both - al.read(model, batch, ANSWER, edit=mid, layers=1)).abs().max() > 1e-2


def test_named_edits_add_an_anchor_axis(model):
    batch, edits = ragged_batch(), {name: al.Ablate(name) for name in ("span.first", "span.last")}
    for readout in (ANSWER, oracle.random_probes(model)):
        curve = al.sweep(model, batch, edits, readout, al.cumulative())
        for index, edit in enumerate(edits.values()):
            close(
                curve.effect[:, index],
                al.sweep(model, batch, edit, readout, al.cumulative()).effect,
            )
    frame = curve.to_frame()
    assert list(frame.columns) == ["example", "anchor", "layer", "baseline", "intervened", "effect"]
    assert (
        frame.set_index(["example", "anchor", "layer"]).effect[3, "span.last", 2]
        == curve.effect[3, 1, 2]
    )


def test_patching_a_run_with_itself_changes_nothing(model):
    batch = ragged_batch()
    for site in SITES:
        curve = al.sweep(model, batch, al.Patch("span", pad_left(batch), site), ANSWER)
        close(curve.intervened, curve.baseline)


def test_patching_the_whole_stream_gives_the_donor_in_both_directions(model):
    clean, corrupted, readout = ragged_batch(), ragged_batch(seed=1), al.LogitDiff(5, 9)
    for batch, donor in [(clean, corrupted), (corrupted, clean)]:
        curve = al.sweep(model, batch, al.Patch("all", donor), readout, normalize=True)
        close(curve.intervened[:, 1], al.read(model, donor, readout))
        close(curve.effect, torch.ones(5, 3), 1e-3)
    with pytest.raises(al.AnchorlensError, match="no gap"):
        al.sweep(model, clean, al.Patch("all", clean), readout, normalize=True)


def test_restoring_under_noise_undoes_it(model):
    batch, noise = ragged_batch(), al.Ablate("span", mode="noise")
    curve = al.sweep(model, batch, al.Patch("span", batch), ANSWER, under=noise, under_layers=0)
    close(curve.baseline[:, 0], al.read(model, batch, ANSWER, edit=noise, layers=0))
    close(curve.intervened[:, 0], al.read(model, batch, ANSWER))


def test_unequal_spans_need_an_alignment(model):
    def cities(*names):
        return al.encode(model, [al.Example(f"Where is {n}?", "Here", subject=n) for n in names])

    batch, donor = cities("Rome", "Rome"), cities("Lima", "Rio de Janeiro")
    with pytest.raises(al.AnchorlensError, match=r"in row 1\..*'start', 'end' or 'mean'"):
        al.sweep(model, batch, al.Patch("subject", donor), ANSWER)
    subject = al.Anchor("subject")
    for align, part in {"start": subject.first, "end": subject.last, "mean": subject}.items():
        edit = al.Patch("subject", donor, align=align)
        found = al.read(model, batch, al.Activations("resid_pre", "subject"), edit=edit)
        close(found, al.read(model, donor, al.Activations("resid_pre", part)))
    kept = al.Activations("resid_pre", subject.first, [0])
    shorter = al.Patch("subject", batch, align="end")
    close(al.read(model, donor[1], kept), al.read(model, donor, kept, edit=shorter)[1:])


@pytest.mark.parametrize("mode", ["mean", "resample", "noise"])
def test_a_row_gives_the_same_numbers_in_any_company(model, mode):
    long = al.Batch.from_rows([list(range(3, 43))], {"span": [[5, 6]], "answer": [[39]]})
    reference = ragged_batch(seed=2)
    short, edit = ragged_batch()[1].keep("all"), al.Ablate("span", mode=mode, reference=reference)
    alone = al.sweep(model, short, edit, ANSWER).effect[0]
    beside = al.Batch.concat([long, short])
    for batch in (beside, pad_left(beside)):
        close(al.sweep(model, batch, edit, ANSWER).effect[1], alone)
    shuffled = al.Ablate("span", mode=mode, reference=reference[[3, 1, 4, 0, 2]])
    with al.options(batch_tokens=1):
        close(al.sweep(model, beside[[1, 0]], shuffled, ANSWER).effect[0], alone)


def test_resampling_never_draws_the_row_itself(model):
    batch = ragged_batch()[[0, 3]]
    for seed in range(4):
        edit = al.Ablate("span", mode="resample", reference=batch, seed=seed)
        assert (al.sweep(model, batch, edit, ANSWER).effect[:, 0].abs() > 1e-3).all()


def test_a_full_knockout_hides_what_the_span_says(model):
    batch = ragged_batch()
    swapped = al.splice(batch, "span", ragged_batch(seed=1))
    outside = al.Activations("resid_post", ~al.Anchor("span"))
    hidden = [al.read(model, b, outside, edit=al.Knockout("span")) for b in (batch, swapped)]
    close(*hidden, 1e-5)
    assert (al.read(model, batch, outside) - al.read(model, swapped, outside)).abs().max() > 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("route", ["auto", "plain"])
def test_knocking_out_the_first_token_shows_no_token_a_later_one(dtype, route):
    model, first = tiny_model(dtype=dtype), al.Anchor("all").first
    batch = al.Batch(torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]]), {})
    readout = al.Activations("resid_post", al.Anchor("all").last.before)
    with al.options(route=route):
        rows = [al.sweep(model, batch[r], al.Knockout(first, "all"), readout) for r in (0, 1)]
    assert rows[0].route == ("engine" if route == "auto" else "plain")
    assert rows[0].effect.dtype == torch.float32
    assert rows[0].intervened.isfinite().all()
    assert torch.equal(rows[0].intervened, rows[1].intervened)


def test_edits_take_the_dtype_of_the_activation():
    model, batch = tiny_model(dtype=torch.bfloat16), ragged_batch()
    model.register_parameter("packed", torch.nn.Parameter(torch.zeros(2, dtype=torch.uint8), False))
    edit = al.Ablate("span", mode="mean", reference=batch) + al.Rescale(
        "span", None, torch.tensor(2.0).double()
    )
    curve = al.sweep(model, batch, edit + al.Patch("span", batch, "v"), ANSWER)
    assert curve.route == "engine"
    assert curve.effect.isfinite().all()


def test_an_edit_and_a_readout_of_the_users_own(model):
    @dataclass(frozen=True)
    class Negate(al.Edit):
        anchor: str

        def changes(self, context):
            return al.Transform(self.anchor, lambda x, _: -x, "mlp_out").changes(context)

    def last_logit(logits, batch):
        return logits[batch.mask("all.last")][:, 7]

    batch = ragged_batch("left")
    with al.options(batch_tokens=64):
        curve = al.sweep(model, batch, Negate("span"), last_logit)
    with al.intervene(model, batch, Negate("span"), 1), torch.no_grad():
        close(
            curve.intervened[:, 1],
            model(batch.tokens, attention_mask=batch.attention_mask)[:, -1, 7],
        )


@pytest.mark.parametrize("site", ["resid_pre", "attn_out", "mlp_out", "z"])
def test_patch_equals_transformer_lens_patching(site):
    from transformer_lens import patching

    model = tiny_model("gpt2")
    clean, corrupted = torch.randint(3, 200, (2, 1, 4), generator=torch.Generator().manual_seed(0))
    positions = {str(p): (torch.arange(4) == p)[None] for p in range(4)}
    batch, donor = al.Batch(corrupted, positions), al.Batch(clean, positions)
    with torch.no_grad():
        work = [
            model,
            corrupted,
            model.run_with_cache(clean)[1],
            lambda x: x[0, -1, 5] - x[0, -1, 9],
        ]
        name = "attn_head_out_all_pos" if site == "z" else site
        expected = getattr(patching, f"get_act_patch_{name}")(*work)
    if site == "z":
        curve = al.sweep(
            model, batch, al.Patch("all", donor, site), al.LogitDiff(5, 9), al.each_head()
        )
        close(curve.intervened[0], expected)
    else:
        edits = {p: al.Patch(p, donor, site) for p in positions}
        close(al.sweep(model, batch, edits, al.LogitDiff(5, 9)).intervened[0].T, expected)


@pytest.mark.skipif(HOOKED, reason="HookedTransformer computes all attention itself")
def test_attention_that_is_left_to_transformers_is_refused(monkeypatch):
    model = tiny_model()
    monkeypatch.setattr(type(model.blocks[0].attn), "computes_attention_itself", False)
    with pytest.raises(al.AnchorlensError, match="would not take effect"):
        al.sweep(model, ragged_batch(), al.Knockout("span"), ANSWER)
