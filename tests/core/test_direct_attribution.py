"""Direct attribution, against hand-written hooks and TransformerLens's `logit_attrs`."""

from functools import cache

import pytest
import torch

import anchorlens as al
from tests.core import oracle
from tests.core.oracle import close, knockout_hooks, ragged_batch, rows_of
from tests.tiny import HOOKED, slow, tiny_model

CORRECT, WRONG = [5, 6, 7, 8, 9], 11
DIFFERENCE = al.LogitDiff(CORRECT, WRONG)
bridge_only = pytest.mark.skipif(HOOKED, reason="needs the families of TransformerLens 4")


def with_biases(model):
    """A new model's biases are 0 and its gains 1, which would hide a mistake in either."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in getattr(model, "original_model", model).named_parameters():
        if weight.ndim == 1 or ".b_" in name:
            weight.data += 0.3 * torch.randn(weight.shape, generator=generator).to(weight)
    return model


@cache
def biased(family, **settings):
    return with_biases(tiny_model(family, **settings))


def parts(shares):
    return shares.heads.sum((1, 2)) + shares.mlps.sum(1) + shares.embedding + shares.biases


@torch.no_grad()
def by_hand(model, tokens, correct, hooks=(), positions=(-1,)):
    """The heads' and MLPs' shares in a Llama, from its weights."""
    z, mlp, resid = (oracle.run(model, tokens, hooks, s)[1] for s in ("z", "mlp_out", "resid_post"))
    gain = model.ln_final.w if HOOKED else model.ln_final.weight
    scale = (resid[-1].square().mean(-1, keepdim=True) + 1e-6).sqrt()
    direction = gain * (model.W_U[:, correct] - model.W_U[:, WRONG]) / scale
    heads = torch.einsum("lphd,lhdm,pm->plh", z, model.W_O, direction)
    return heads[list(positions)].mean(0), (mlp * direction).sum(-1)[:, list(positions)].mean(1)


@pytest.mark.parametrize(
    ("route", "side"), [("auto", "left"), ("plain", "left"), ("auto", "right")]
)
def test_shares_equal_hand_written_ones_under_an_edit(route, side):
    model, batch = biased("llama"), ragged_batch(side)
    readout, edit = al.LogitDiff(CORRECT, WRONG, at="answer"), al.Knockout("span")
    with al.options(route=route, batch_tokens=32):
        shares = al.direct_attribution(model, batch, readout, edit=edit, layers=[1, 2])
    for row, (tokens, at) in enumerate(rows_of(batch)):
        hooks = knockout_hooks(at["span"], [1, 2])
        heads, mlps = by_hand(model, tokens, CORRECT[row], hooks, at["answer"])
        close(shares.heads[row], heads)
        close(shares.mlps[row], mlps)
    close(parts(shares), al.read(model, batch, readout, edit=edit, layers=[1, 2]))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", *slow("gpt_neox", "qwen3", "mixtral")])
def test_shares_add_up_to_the_logit_difference(family):
    model, batch = biased(family), ragged_batch()
    shares = al.direct_attribution(model, batch, DIFFERENCE)
    close(parts(shares) + shares.soft_cap, al.read(model, batch, DIFFERENCE))
    close(shares.total, shares.to_frame().groupby("example").share.sum().tolist())
    assert shares.soft_cap.any() == (family == "gemma2")
    assert shares.biases.any() or family not in ("gpt2", "gpt_neox")


@pytest.mark.slow
@bridge_only
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Olmo2ForCausalLM", {}),
        ("GraniteForCausalLM", {"residual_multiplier": 0.3, "logits_scaling": 4.0}),
        ("CohereForCausalLM", {}),
    ],
)
def test_post_norms_and_multipliers_add_up(name, settings):
    from tests.families import family_bridge

    model, batch = with_biases(family_bridge(name, **settings)), ragged_batch()
    shares = al.direct_attribution(model, batch, DIFFERENCE)
    close(parts(shares), al.read(model, batch, DIFFERENCE))


@pytest.mark.skipif(not HOOKED, reason="needs HookedTransformer")
@pytest.mark.parametrize(
    "settings",
    [
        {"attn_only": True, "normalization_type": None},
        {"original_architecture": "Olmo2ForCausalLM", "normalization_type": "RMS"},
    ],
)
def test_toy_models_and_post_norms_add_up_in_a_hooked_transformer(settings):
    from transformer_lens import HookedTransformer

    shape = {"n_layers": 2, "d_model": 32, "d_head": 8, "n_ctx": 32, "d_vocab": 200}
    config = shape | settings | {"act_fn": "silu", "device": "cpu", "seed": 0}
    model, batch = with_biases(HookedTransformer(config)), ragged_batch()
    shares = al.direct_attribution(model, batch, DIFFERENCE)
    close(parts(shares), al.read(model, batch, DIFFERENCE))
    assert shares.mlps.any() != model.cfg.attn_only


@pytest.mark.parametrize("family", ["llama", *slow("gpt2", "gemma3_text")])
def test_shares_equal_logit_attrs(family):
    """`logit_attrs` leaves the final norm's gain out, which is 1 in a new model."""
    if HOOKED and family == "gemma3_text":
        pytest.skip("TransformerLens 3.9 leaves the norm after attention out of a head's result")
    model, batch = tiny_model(family), ragged_batch()[0].keep("all")
    shares = al.direct_attribution(model, batch, al.LogitDiff(5, WRONG))
    with torch.no_grad():
        cache = model.run_with_cache(batch.tokens)[1]
        stacks = (
            cache.stack_head_results(pos_slice=-1),
            cache.decompose_resid(mode="mlp", incl_embeds=False, pos_slice=-1),
        )
        heads, mlps = (cache.logit_attrs(x, 5, WRONG, pos_slice=-1)[:, 0] for x in stacks)
    close(shares.heads[0].flatten(), heads)
    close(shares.mlps[0], mlps)


def test_what_an_edit_or_a_hook_writes_to_the_stream_is_the_remainder():
    model, batch, vector = biased("llama"), ragged_batch(), torch.linspace(-1, 1, 32)
    edit = al.Transform("all.last", lambda x, where: x + vector, "resid_post")
    shares = al.direct_attribution(model, batch, DIFFERENCE, edit=edit, layers=2)
    # An addition at the end rescales all other shares alike.
    before = al.direct_attribution(model, batch, DIFFERENCE)
    close(shares.heads, before.heads * (shares.embedding / before.embedding)[:, None, None])
    close(parts(shares) + shares.remainder, al.read(model, batch, DIFFERENCE, edit=edit, layers=2))
    assert shares.remainder.abs().min() > 1e-2
    with al.intervene(model, batch, edit, layers=2):
        close(al.direct_attribution(model, batch, DIFFERENCE).remainder, shares.remainder)


@pytest.mark.parametrize("route", ["auto", "plain"])
def test_a_direct_share_can_be_swept(route):
    model, batch, edit = biased("llama"), ragged_batch("left"), al.Knockout("span")
    share = al.DirectShare(DIFFERENCE, heads=iter([(0, 1), (2, 0), (2, 3)]), mlps=1)
    with al.options(route=route):
        curve = al.sweep(model, batch, edit, share)
    for layer in range(3):
        shares = al.direct_attribution(model, batch, DIFFERENCE, edit=edit, layers=layer)
        expected = shares.heads[:, [0, 2, 2], [1, 0, 3]].sum(1) + shares.mlps[:, 1]
        close(curve.intervened[:, layer], expected)


def test_a_direct_share_has_gradients():
    model, batch = biased("gemma2"), ragged_batch()
    share = al.DirectShare(DIFFERENCE, heads={2: [0, 1]})
    nudge = al.Transform("all", lambda x, where: 1.01 * x, "mlp_out")
    exact, estimate = (way(model, batch, nudge, share).effect for way in (al.sweep, al.attribute))
    assert (exact - estimate).norm() < 0.05 * exact.norm()


def test_half_precision():
    model, batch = biased("gpt2", dtype=torch.bfloat16), ragged_batch()
    shares = al.direct_attribution(model, batch, DIFFERENCE)
    close(parts(shares), al.read(model, batch, DIFFERENCE), 0.1)


def test_shares_that_do_not_add_up_are_refused():
    model, batch = tiny_model(), ragged_batch()
    al.direct_attribution(model, batch, DIFFERENCE)
    # After the first call, so that only the check of each call's own sum can see it.
    original = model.blocks[1].forward
    vars(model.blocks[1])["forward"] = lambda *args, **kwargs: 2 * original(*args, **kwargs)
    with pytest.raises(al.AnchorlensError, match="miss the logit difference"):
        al.direct_attribution(model, batch, DIFFERENCE)


@pytest.mark.slow
@bridge_only
def test_a_model_with_another_path_in_its_blocks_is_refused():
    from tests.families import family_bridge

    model = family_bridge("FalconH1ForCausalLM")  # A state-space mixer runs beside attention.
    with pytest.raises(al.AnchorlensError, match="does not simply add attention and the MLP"):
        al.direct_attribution(model, ragged_batch(), DIFFERENCE)


@pytest.mark.slow
@bridge_only
def test_a_lora_on_the_output_projection_counts():
    import peft

    from tests.tiny import tiny_module, tiny_tokenizer

    def adapted():
        config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return peft.get_peft_model(tiny_module(), config)

    held, merged = (
        al.direct_attribution(
            al.load_model(m, tokenizer=tiny_tokenizer()), ragged_batch(), DIFFERENCE
        )
        for m in (adapted(), adapted().merge_and_unload())
    )
    close(held.heads, merged.heads)


def test_figures(model):
    shares = al.direct_attribution(model, ragged_batch(), DIFFERENCE)
    close(
        torch.tensor(shares.plot().data[0].z).flatten().float(),
        shares.heads.mean(0).flatten(),
        1e-3,
    )
    assert [line.name for line in shares.plot("layers").data if line.name] == ["attention", "MLP"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *both: al.direct_attribution(*both, al.LogProb("answer")), "Give LogitDiff"),
        (lambda *both: al.direct_attribution(*both, al.LogitDiff(1, 10**6)), "none for token"),
        (lambda *both: al.direct_attribution(*both, DIFFERENCE, layers=1), "there is no edit"),
        (lambda *both: al.DirectShare(DIFFERENCE), "Name some components"),
        (lambda *both: al.read(*both, al.DirectShare(DIFFERENCE, heads=[(0, 4)])), "No head 4"),
        (lambda *both: al.read(*both, al.DirectShare(DIFFERENCE, mlps=3)), "No layer 3"),
    ],
)
def test_bad_arguments_say_what_to_write(model, call, message):
    with pytest.raises(al.AnchorlensError, match=message):
        call(model, ragged_batch())
