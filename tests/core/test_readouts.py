"""`Attention` and `LogitLens`, against hand-written hooks on single unpadded rows."""

from functools import cache

import pytest
import torch

import anchorlens as al
from tests.core import oracle
from tests.core.oracle import close, knockout_hooks, ragged_batch, rows_of
from tests.tiny import HOOKED, slow, tiny_model

ATTENTION, LENS = al.Attention("answer", "span"), al.LogitLens("answer")
on_both_routes = pytest.mark.parametrize(
    ("route", "side"), [("auto", "left"), ("plain", "left"), ("auto", "right")]
)
family_model = cache(tiny_model)


def attention(model, tokens, at, hooks=(), queries="answer", keys="span"):
    patterns = oracle.run(model, tokens, hooks, "pattern")[1]
    return patterns[:, :, at[queries]][..., at[keys]].sum(-1).mean(-1)


@torch.no_grad()
def lens_logits(model, tokens, hooks=(), cap=None):
    """`[layer, pos, vocab]`"""
    logits = model.unembed(model.ln_final(oracle.run(model, tokens, hooks, "resid_post")[1]))
    return cap * (logits / cap).tanh() if cap else logits


def lens(model, tokens, at, hooks=(), cap=None):
    by_layer = lens_logits(model, tokens, hooks, cap)
    return torch.stack([oracle.log_prob(logits, tokens, at["answer"]) for logits in by_layer])


def by_row(batch, function):
    return torch.stack([function(tokens, at) for tokens, at in rows_of(batch)])


@on_both_routes
def test_both_equal_hand_written_hooks(model, route, side):
    """The first and last rows have the same tokens, and so share them, but have different keys."""
    batch = ragged_batch(side)
    readouts = {"attention": ATTENTION, "lens": LENS, "own": al.Attention("span", "span")}
    with al.options(route=route):
        found = al.read(model, batch, readouts | {"answer": al.LogProb("answer")})
    assert found["attention"].shape == (5, 3, 4)
    close(found["attention"], by_row(batch, lambda t, at: attention(model, t, at)))
    close(found["own"], by_row(batch, lambda t, at: attention(model, t, at, queries="span")))
    close(found["lens"], by_row(batch, lambda t, at: lens(model, t, at)))
    close(found["lens"][:, -1], found["answer"], 1e-5)


@pytest.mark.parametrize("family", ["gemma2", *slow("gpt2", "mistral", "gpt_neox", "mixtral")])
@pytest.mark.parametrize("route", ["auto", "plain"])
def test_windows_and_soft_caps(family, route):
    model, batch, cap = family_model(family), ragged_batch(), 3.0 if family == "gemma2" else None
    with al.options(route=route, batch_tokens=16):
        found = al.read(model, batch, {"attention": ATTENTION, "lens": LENS})
    close(found["attention"], by_row(batch, lambda t, at: attention(model, t, at)))
    close(found["lens"], by_row(batch, lambda t, at: lens(model, t, at, cap=cap)))


@pytest.mark.parametrize("route", ["auto", "plain"])
@pytest.mark.parametrize("renormalize", [True, False])
def test_edits_to_scores_and_patterns_show(model, route, renormalize):
    batch, edit = ragged_batch("left"), al.Knockout("span", heads=[1], renormalize=renormalize)
    readouts = {"span": ATTENTION, "all": al.Attention("answer", "all"), "lens": LENS}
    with al.options(route=route):
        found = al.read(model, batch, readouts, edit=edit, layers=[1])

    def hooks(at):
        return knockout_hooks(at["span"], [1], head=1, renormalize=renormalize)

    close(found["span"], by_row(batch, lambda t, at: attention(model, t, at, hooks(at))))
    close(found["lens"], by_row(batch, lambda t, at: lens(model, t, at, hooks(at))))
    assert (found["span"][:, 1, 1] == 0).all()
    assert ((found["all"][:, 1, 1] - 1).abs() < 1e-5).all() == renormalize


@pytest.mark.parametrize(("route", "schedule"), oracle.pairs(["auto", "plain"], oracle.STEPS))
def test_step_k_of_a_sweep_reads_layer_k(model, route, schedule):
    batch, (schedule, steps) = ragged_batch()[[0, 1, 4]], oracle.STEPS[schedule]
    for readout, by_hand in ((ATTENTION, attention), (LENS, lens)):

        def swept(tokens, at, by_hand=by_hand):
            hooks = (knockout_hooks(at["span"][:1], layers) for layers in steps)
            return torch.stack([by_hand(model, tokens, at, h)[k] for k, h in enumerate(hooks)])

        with al.options(route=route):
            curve = al.sweep(model, batch, al.Knockout("span.first"), readout, schedule)
        close(curve.intervened, by_row(batch, swept))
        close(curve.baseline, al.read(model, batch, readout))


def test_a_sweep_of_attention_is_summarised_and_drawn_by_layer_and_head(model):
    batch = ragged_batch()
    curve = al.sweep(model, batch, al.Knockout("span.first"), ATTENTION)
    assert curve.axes == ("layer", "head")
    close(curve.effect.mean(0).flatten(), curve.summary()["value"].tolist())
    assert curve.plot().data[0].type == "heatmap"

    edit, readouts = al.Ablate("span", "z"), {"attention": ATTENTION, "lens": LENS}
    curves = al.sweep(model, batch, edit, readouts, al.each_head(), read_layer=2)
    assert curves["attention"].axes == ("layer", "head", "read_head")
    assert curves["attention"].at(read_head=1).plot().data[0].type == "heatmap"
    expected = al.read(model, batch, readouts, edit=al.Ablate("span", "z", heads=[(1, 3)]))
    for name, curve in curves.items():
        close(curve.intervened[:, 1, 3], expected[name][:, 2])


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_a_sweep_under_another_edit_with_readouts_of_all_kinds(model, route):
    batch, under = ragged_batch("left"), al.Ablate("span.first", "mlp_out")
    edit = al.Patch("answer", ragged_batch(seed=1), "pattern")
    readouts = {"attention": ATTENTION, "lens": al.LogitLens(al.LogitDiff(5, 9))}
    readouts |= {"p": al.LogProb("answer"), "share": al.DirectShare(al.LogitDiff(5, 9), heads=0)}
    with al.options(route=route):
        curves = al.sweep(model, batch, edit, readouts, under=under)
    expected = al.read(model, batch, readouts, edit=under + edit.at(1))
    for name, curve in curves.items():
        close(
            curve.intervened[:, 1],
            expected[name][:, 1] if name in ("attention", "lens") else expected[name],
        )


def test_one_head_is_a_number_that_any_sweep_and_attribute_take(model):
    batch, head = ragged_batch(), al.Attention("answer", "span", head=(-1, 3))
    close(al.read(model, batch, head), al.read(model, batch, ATTENTION)[:, 2, 3])
    curve = al.sweep(model, batch, al.Ablate("span", "z"), head, al.each_head())
    edit = al.Ablate("span", "z", heads=[(1, 2)])
    close(curve.intervened[:, 1, 2], al.read(model, batch, ATTENTION, edit=edit)[:, 2, 3])

    nudge = al.Transform("span", lambda x, where: 1.01 * x, "mlp_out")
    exact, estimate = (way(model, batch, nudge, head).effect for way in (al.sweep, al.attribute))
    assert (exact - estimate).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_ranks_other_positions_and_other_readouts(model, route):
    batch, edit = ragged_batch("left"), al.Knockout("span.first")
    readouts = {
        "rank": al.LogitLens("answer", rank=True),
        "rank at": al.LogitLens("answer", at="span.last", rank=True),
        "mean at": al.LogitLens("answer", at="span", layers=[0, 1]),
        "difference": al.LogitLens(al.LogitDiff(5, 9)),
        "metric": al.LogitLens(lambda logits, batch: logits[batch.mask("all.last")].amax(-1)),
        "kl": al.LogitLens(al.KL()),
    }
    with al.options(route=route):
        found = al.read(model, batch, readouts, edit=edit)
    for row, (tokens, at) in enumerate(rows_of(batch)):
        logits = lens_logits(model, tokens, knockout_hooks(at["span"][:1], range(3)))
        first = tokens[0, at["answer"][0]]
        ranks = 1.0 + logits.argsort(-1, descending=True).argsort(-1)[..., first]
        close(found["rank"][row], ranks[:, at["answer"][0] - 1])
        close(found["rank at"][row], ranks[:, at["span"][-1]])
        close(found["mean at"][row], logits.log_softmax(-1)[:2, at["span"], first].mean(-1))
        close(found["difference"][row], logits[:, -1, 5] - logits[:, -1, 9])
        close(found["metric"][row], logits[:, -1].amax(-1))
        p, q = lens_logits(model, tokens)[:, -1].log_softmax(-1), logits[:, -1].log_softmax(-1)
        close(found["kl"][row], (p.exp() * (p - q)).sum(-1))


def test_both_equal_the_cache_of_transformer_lens(model):
    batch = ragged_batch()[2]
    ((tokens, at),) = rows_of(batch)
    with torch.no_grad():
        cache = model.run_with_cache(tokens)[1]
        stack = cache.accumulated_resid(apply_ln=True)[1:, 0]
        expected = [oracle.log_prob(model.unembed(x[None])[0], tokens, at["answer"]) for x in stack]
    close(al.read(model, batch, LENS)[0], torch.stack(expected))
    pattern = cache["pattern", 1][0, :, -1, at["span"]].sum(-1)
    close(al.read(model, batch, al.Attention("all.last", "span", layers=[1]))[0, 0], pattern)


def test_a_cached_prefix_changes_nothing(model):
    batch, readouts = ragged_batch(), {"attention": al.Attention("span", "all.first"), "lens": LENS}
    expected = al.read(model, batch, readouts, edit=al.Knockout("span.last"), layers=1)
    with al.reuse(model):
        al.remember(model, batch)
        found = al.read(model, batch, readouts, edit=al.Knockout("span.last"), layers=1)
    for name in readouts:
        close(found[name], expected[name])


def test_a_users_hook_on_the_final_norm_fires_once_for_the_pass(model):
    seen, batch = [], ragged_batch()
    with model.hooks([("ln_final.hook_normalized", lambda x, hook: seen.append(x.shape[:2]))]):
        found = al.read(model, batch, LENS)
    assert seen == [batch.tokens.shape]
    close(found, al.read(model, batch, LENS))


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_half_precision(model, route):
    half, batch = family_model("llama", dtype=torch.bfloat16), ragged_batch("left")
    with al.options(route=route):
        found = al.read(half, batch, {"a": ATTENTION, "lens": LENS, "p": al.LogProb("answer")})
    assert found["a"].dtype == found["lens"].dtype == torch.float32
    close(found["a"], by_row(batch, lambda t, at: attention(half, t, at).float()), 0.05)
    close(found["lens"][:, -1], found["p"])


@pytest.mark.parametrize(
    ("edit", "readout"),
    [
        (al.Ablate("span", "mlp_out"), LENS),
        (al.Ablate("span", "v"), ATTENTION),
        (al.Ablate("answer", "z"), ATTENTION),
        (al.Knockout("span.first", "span"), ATTENTION),
    ],
)
def test_a_sweep_that_is_zero_by_construction_is_refused(model, edit, readout):
    with pytest.raises(al.AnchorlensError, match="cannot reach"):
        al.sweep(model, ragged_batch(), edit, readout)
    assert al.sweep(model, ragged_batch(), edit, readout, al.cumulative()).effect.abs().max() > 1e-3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: al.Attention("span", "answer"), r"Attention\(queries, keys\)"),
        (lambda: al.Attention("answer", "spam"), "Unknown anchor"),
        (lambda: al.Attention("answer", "span", head=2), "pair"),
        (lambda: al.Attention("answer", "span", head=(0, 4)), "No head 4"),
        (lambda: al.Attention("answer", "span", head=(3, 0)), "No layer 3"),
        (lambda: al.Attention("answer", "span", head=(0, 0), layers=[0]), "leave layers"),
        (lambda: al.LogitLens(["span", "answer"]), "An anchor is a name"),
        (lambda: al.LogitLens("all"), "first token"),
        (lambda: al.LogitLens("answer", rank="no"), "True or False"),
        (lambda: al.LogitLens(al.LogitDiff(1, 2), rank=True), "go with an anchor"),
        (lambda: al.LogitLens(ATTENTION), "reads the model's layers"),
        (lambda: al.LogitLens(LENS), "reads the model's layers"),
    ],
)
def test_bad_arguments_say_what_to_write(model, make, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.read(model, ragged_batch(), make())


@pytest.mark.slow
@pytest.mark.skipif(HOOKED, reason="needs the families of TransformerLens 4")
@pytest.mark.parametrize("name", ["GraniteForCausalLM", "CohereForCausalLM"])
def test_the_lens_scales_the_logits_as_the_model_does(name):
    from tests.families import family_bridge

    model, batch = family_bridge(name, logits_scaling=4.0), ragged_batch()
    scale = 1 / 4 if "Granite" in name else model.original_model.config.logit_scale
    found = al.read(model, batch, al.LogitLens(al.LogitDiff(5, 9)))
    logits = by_row(batch, lambda tokens, at: oracle.run(model, tokens)[0][-1])
    close(found[:, -1], logits[:, 5] - logits[:, 9])
    raw = by_row(batch, lambda tokens, at: lens_logits(model, tokens)[:, -1])
    close(found, scale * (raw[..., 5] - raw[..., 9]))


@pytest.mark.parametrize("n_tokens", [1, 21, 50])
def test_log_probabilities_are_the_same_when_taken_in_parts(n_tokens):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(n_tokens, 49152, generator=generator)
    ids = torch.randint(49152, [n_tokens], generator=generator)
    assert torch.equal(al.ops.log_prob(logits, ids), logits.log_softmax(-1)[range(n_tokens), ids])
