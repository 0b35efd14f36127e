"""The docs' recipe for a sparse autoencoder. Where SAELens is installed, it is checked too."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import anchorlens as al
from tests.core import oracle
from tests.core.oracle import close, ragged_batch
from tests.core.test_edits import by_hand
from tests.docs.test_pages import BLOCK
from tests.tiny import HOOKED, tiny_model

ANSWER, BATCH, FEATURE = al.LogProb("answer"), ragged_batch("left")[:3], 5


@pytest.fixture(scope="module")
def set_feature():
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
    names = {"al": al}
    exec(next(code for code in BLOCK.findall(page) if "def set_feature" in code), names)
    return names["set_feature"]


@pytest.mark.parametrize(("value", "centred"), [(0.0, False), (3.0, True)])
def test_the_recipe_equals_a_hand_written_hook(model, set_feature, value, centred):
    encoder, decoder = torch.randn(2, 16, 32, generator=torch.Generator().manual_seed(0)) / 4
    sae = SimpleNamespace(
        cfg=SimpleNamespace(metadata=SimpleNamespace(hook_name="blocks.1.hook_resid_post")),
        W_dec=decoder,
        encode=lambda x: (x @ encoder.T + 1).relu(),
        decode=lambda features: features @ decoder + 1,
    )

    def truth(row, layer, x):
        found = sae.encode(x - centred * x.mean(-1, keepdim=True))[:, FEATURE, None]
        return x + (value - found) * decoder[FEATURE]

    found = al.read(model, BATCH, ANSWER, edit=set_feature(sae, FEATURE, value, "span", centred))
    close(found, by_hand(model, BATCH, "resid_post", truth, [1]))
    assert (found - al.read(model, BATCH, ANSWER)).abs().max() > 1e-3


def with_saes(processed):
    """The tiny GPT-2 as SAELens's own model class."""
    model = tiny_model("gpt2")
    if HOOKED:
        from sae_lens import HookedSAETransformer

        weights, model = model.state_dict(), HookedSAETransformer(model.cfg)
        model.load_state_dict(weights)
        if processed:
            model.process_weights_()
        return model
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    if processed:
        model.enable_compatibility_mode()
    return SAETransformerBridge._from_bridge(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("site", "normalize", "processed"),
    [
        ("resid_pre", "none", False),
        ("resid_pre", "none", True),
        ("mlp_out", "layer_norm", True),
        ("mlp_post", "constant_norm_rescale", False),
        ("z", "none", False),
    ],
)
def test_the_recipe_equals_sae_lens(set_feature, site, normalize, processed):
    sae_lens = pytest.importorskip("sae_lens")
    model, theirs, name = tiny_model("gpt2"), with_saes(processed), f"blocks.1.{oracle.NAMES[site]}"
    config = sae_lens.StandardSAEConfig(
        d_in=al.models.adapt(model).width(site),
        d_sae=64,
        normalize_activations=normalize,
        reshape_activations="hook_z" if site == "z" else "none",
    )
    config.metadata.hook_name = name
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sae = sae_lens.StandardSAE(config)
    sae.b_enc.data += 2
    inner = f"{name}.hook_sae_acts_post" if HOOKED else theirs.get_sae_hook_name(sae)
    for value in (0.0, 10.0):
        found = al.read(
            model, BATCH, ANSWER, edit=set_feature(sae, FEATURE, value, "span", processed)
        )
        assert al.route(model).name == "engine"
        assert (found - al.read(model, BATCH, ANSWER)).abs().max() > 1e-3
        for row, (tokens, at) in enumerate(oracle.rows_of(BATCH)):

            def change(features, hook, span=at["span"], value=value):
                features[0, span, FEATURE] = value
                return features

            with torch.no_grad(), theirs.saes([sae], use_error_term=True):
                logits = theirs.run_with_hooks(tokens, fwd_hooks=[(inner, change)])[0]
            close(found[row], oracle.log_prob(logits, tokens, at["answer"]))
