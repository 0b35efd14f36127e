"""Going past a bridge's idle wrappers changes no number, misses no hook and leaves no trace."""

import pytest
import torch

from anchorlens.models import adapt
from tests.core.oracle import close, ragged_batch
from tests.tiny import slow, tiny_bridge

TOKENS = ragged_batch().tokens


def shortcuts(model):
    adapter = adapt(model)
    adapter.fused = True
    return adapter.shortcuts()


def calls_of_hook_points(model, monkeypatch):
    calls, kind = [], type(model.blocks[0].hook_in)
    monkeypatch.setattr(kind, "forward", lambda point, x: calls.append(point.name) or x)
    return calls


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_only_attention_that_is_not_fused_keeps_its_idle_hook_points(family, monkeypatch):
    model = tiny_bridge(family)
    expected, calls = model(TOKENS), calls_of_hook_points(model, monkeypatch)
    with shortcuts(model):
        close(model(TOKENS), expected)
    inside = {name.removeprefix("blocks.1.") for name in calls if "blocks.1." in (name or "")}
    assert bool(inside) == (family == "gpt2")
    assert all(name.startswith("attn.hook_") for name in inside)
    assert ("attn.hook_pattern" in inside) == (family == "gpt2")


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen3", *slow("gpt2")])
def test_a_hook_that_is_added_later_acts_as_it_always_does(family):
    model = tiny_bridge(family)
    model(TOKENS)
    points = {point for name, point in model.hook_dict.items() if name.startswith("blocks.1.")}

    def logits(register):
        with register():
            return model(TOKENS[:1, :4])

    def change(_, __, x):
        # A hook that depends on the axes shows if it is given them in another order.
        return (
            x / 2 + torch.arange(x.shape[1]).view(-1, *[1] * (x.ndim - 2)) / 9
            if torch.is_tensor(x)
            else None
        )

    modules = points | set(model.blocks[1].modules())
    for module in sorted(modules, key=lambda m: str(vars(m).get("name"))):
        register = lambda m=module: m.register_forward_hook(change)  # noqa: E731
        expected = logits(register)
        with shortcuts(model):
            close(logits(register), expected)


@torch.no_grad()
def test_a_hook_fires_after_a_pass_that_did_not_have_it():
    model, calls = tiny_bridge(), []
    with shortcuts(model):
        model(TOKENS)
        with model.blocks[1].mlp.hook_out.register_forward_hook(lambda *_: calls.append(1)):
            model(TOKENS)
            with adapt(model).without_foreign_hooks():
                model(TOKENS)
            model(TOKENS)
    assert len(calls) == 2


@torch.no_grad()
def test_a_pass_still_stops_at_a_layer_and_calls_may_nest():
    model = tiny_bridge()
    expected = model(TOKENS, stop_at_layer=1)
    with shortcuts(model):
        with shortcuts(model):
            model(TOKENS)
        close(model(TOKENS, stop_at_layer=1), expected)


def test_an_interrupt_leaves_every_module_as_it_was():
    model = tiny_bridge()

    def state():
        modules = adapt(model).all_modules
        return {(m, type(m), id(vars(m).get("config")), *vars(m)) for m in modules}

    before = state()
    with pytest.raises(KeyboardInterrupt), shortcuts(model):
        raise KeyboardInterrupt
    assert state() == before
