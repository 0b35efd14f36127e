"""A hook may call parts of the model, run another model, add hooks or write to shared tensors."""

import copy

import pytest
import torch

import anchorlens as al
from tests.core.oracle import close, ragged_batch
from tests.core.test_resuming import assert_as_on_the_plain_route, knockouts
from tests.tiny import HOOKED, tiny_model

ROUTES = pytest.mark.parametrize("route", ["auto", "plain"])


@pytest.mark.skipif(HOOKED, reason="Each of its layers has rotary angles of its own.")
@pytest.mark.parametrize("name", ["hook_cos", "hook_sin"])
def test_a_hook_that_writes_to_the_rotary_angles_alters_the_later_layers(name):
    model = tiny_model()
    with model.hooks([(f"blocks.0.attn.{name}", lambda x, hook: x.zero_())]):
        found = assert_as_on_the_plain_route(lambda: knockouts(model))
    with model.hooks([(f"blocks.0.attn.{name}", lambda x, hook: torch.zeros_like(x))]):
        assert (found - knockouts(model)).abs().max() > 0.01


@pytest.mark.skipif(HOOKED, reason="Its blocks are given no mask over pairs of tokens.")
def test_a_hook_that_writes_to_a_positional_mask_alters_the_later_layers():
    model = tiny_model("gpt2")

    def masking(_, arguments):
        (mask,) = (x for x in arguments if torch.is_tensor(x) and x.ndim == 4)
        mask[..., 2:, 1] = torch.finfo(torch.float32).min

    with model.blocks[0].register_forward_pre_hook(masking):
        assert_as_on_the_plain_route(lambda: knockouts(model))


def test_a_hook_may_add_another_for_one_pass():
    model = tiny_model()

    def adding(x, hook):
        def once(_, __, output):
            handle.remove()
            return 2 * output

        handle = model.blocks[2].mlp.register_forward_hook(once)

    with model.hooks([("blocks.0.hook_resid_post", adding)]):
        found = knockouts(model)
    with model.blocks[2].mlp.register_forward_hook(lambda _, __, output: 2 * output):
        close(found, knockouts(model))


@ROUTES
def test_a_hook_may_sweep_another_model(route):
    outer, inner, found = tiny_model(), tiny_model(seed=1), []
    batch, last = ragged_batch(), al.Activations("resid_post", "answer")

    def work():
        return knockouts(inner), al.read(inner, batch, last)

    with inner.hooks([("blocks.0.hook_resid_post", lambda x, hook: x + 1)]):
        hook = "hook_embed", lambda x, hook: found.extend(work())
        with outer.hooks([hook]), al.options(route=route):
            al.read(outer, batch, last)
        for one, expected in zip(found, work(), strict=True):
            close(one, expected)


@ROUTES
@pytest.mark.parametrize("layer", [0, 2])
def test_the_calls_that_a_hook_makes_are_neither_edited_nor_read(route, layer):
    model, batch = tiny_model(), ragged_batch()
    ablate, neurons = al.Ablate("span", "mlp_post"), al.Activations("mlp_post", "answer")

    def work(mlp):
        def calling(x, hook):
            return x + mlp(x[:1, :2]).mean(1, keepdim=True)

        with model.hooks([("blocks.1.hook_resid_post", calling)]), al.options(route=route):
            swept = al.sweep(model, batch, ablate, al.LogProb("answer"))
            return swept.intervened, al.read(model, batch, neurons)

    expected = work(copy.deepcopy(model).blocks[layer].mlp)
    for one, other in zip(work(model.blocks[layer].mlp), expected, strict=True):
        close(one, other)


@ROUTES
def test_a_transform_may_call_parts_of_the_model(route):
    model, batch = tiny_model(), ragged_batch()

    def work(parts):
        def by_confidence(x, where):
            logits = parts.unembed(parts.ln_final(x[None]))[0]
            return x * logits.softmax(-1).amax(-1, keepdim=True)

        with al.options(route=route):
            return al.sweep(model, batch, al.Transform("span", by_confidence), al.LogProb("answer"))

    close(work(model).intervened, work(copy.deepcopy(model)).intervened)
