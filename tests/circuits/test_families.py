"""Each family's blocks are either split exactly or refused with the reason."""

import subprocess
import sys

import pytest
import torch

import anchorlens as al
from tests.circuits.cases import ANSWER, paired
from tests.core.oracle import close
from tests.tiny import HOOKED, slow, tiny_module, tiny_tokenizer

only_bridges = pytest.mark.skipif(HOOKED, reason="these families need TransformerLens 4")


def check_split(model):
    """The edges out of the embedding together are the whole patch, to first order and exactly."""
    batch, donor = paired()
    work = model, batch, donor, ANSWER
    edges = al.attribute_edges(*work)
    table = edges.to_frame()
    slope = al.attribute(model, batch, al.Patch("all", donor), ANSWER).effect[:, 0].mean()
    assert table.score[table.sender == "input"].sum() == pytest.approx(float(slope), rel=1e-3)
    without_input = edges.select(table[table.sender != "input"])
    close(without_input.evaluate(*work), al.read(model, donor, ANSWER))


@only_bridges
@pytest.mark.parametrize(
    "name", ["Olmo2ForCausalLM", *slow("GraniteForCausalLM", "Phi3ForCausalLM")]
)
def test_a_family_is_split(name):
    from tests.families import family_bridge

    check_split(family_bridge(name, num_hidden_layers=2))


@only_bridges
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "reason"),
    [("PhiForCausalLM", "shares its input with attention"), ("Lfm2ForCausalLM", "convolution")],
)
def test_a_family_is_refused(name, reason):
    from tests.families import family_bridge

    with pytest.raises(al.AnchorlensError, match=f"cannot be split into edges.*{reason}"):
        al.attribute_edges(family_bridge(name), *paired(), ANSWER)


@pytest.mark.slow
@only_bridges
def test_a_lora_is_part_of_its_projection():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj", "o_proj"], init_lora_weights=False)
    module = get_peft_model(tiny_module(num_hidden_layers=2), config)
    check_split(al.load_model(module, tokenizer=tiny_tokenizer()))


@pytest.mark.skipif(not HOOKED, reason="needs a HookedTransformer")
def test_toy_models():
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    def toy(**features):
        shape = {"n_layers": 2, "d_model": 15, "d_head": 5, "n_ctx": 32, "d_vocab": 400, "seed": 0}
        config = HookedTransformerConfig(**shape, attn_only=True, device="cpu", **features)
        return HookedTransformer(config)

    check_split(toy())
    check_split(toy(normalization_type=None))


def on_the_accelerator(folder):
    from tests import accelerator
    from tests.tiny import save_tiny

    def everything(model):
        batch, donor = (side.to(al.models.adapt(model).device) for side in paired("left"))
        work = model, batch, donor, ANSWER
        edges = al.attribute_edges(*work, steps=2, by="span", align="end")
        path = al.PathPatch("span", donor, to=[(2, 1)], to_site=["q", "v"])
        path += al.PathPatch("span", donor, to="logits")
        curve = al.sweep(model, batch, path, ANSWER, al.each_head())
        return edges.scores, edges.top(60).evaluate(*work), curve.effect

    expected = everything(al.load_model(save_tiny(folder, "gemma2")))
    accelerator.load_models_here()
    model = al.load_model(folder)
    assert al.models.adapt(model).device == accelerator.DEVICE
    for found, wanted in zip(everything(model), expected, strict=True):
        assert found.device == torch.device("cpu")
        close(found, wanted)


@pytest.mark.slow
def test_on_the_simulated_accelerator(tmp_path):
    """It registers a device with torch for good, so it gets a process of its own."""
    code = f"from tests.circuits import test_families as t; t.on_the_accelerator({str(tmp_path)!r})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
