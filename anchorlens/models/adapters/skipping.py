"""Runs a part of a model on only some tokens, where it treats each token on its own."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from anchorlens.models.adapters.base import Adapter
from anchorlens.models.adapters.foreign_hooks import foreign_hooks
from anchorlens.models.adapters.hook_calls import in_the_pass_only
from anchorlens.models.modules import WRAPPED, all_submodules
from anchorlens.transfers import sent

#: Takes a part of a model, as a function of its input, and that input. Returns the part's output.
Wrapper: TypeAlias = Callable[[Callable[[Tensor], Any], Tensor], Any]

# The parts of a model that run once, before or after all its blocks.
_OUTSIDE_BLOCKS = {
    **dict.fromkeys(["embed", "hook_embed", "pos_embed", "hook_pos_embed"], "embedding"),
    "ln_final": "norm",
    "unembed": "logits",
    "hook_unembed": "logits",
}


def mlp_of(model: Adapter, layer: int) -> list[nn.Module]:
    """A layer's MLP if it has one, inside the hook points on its input and output."""
    mlp = model.model.blocks[layer]._modules.get("mlp")
    return [] if mlp is None else [mlp._modules.get(WRAPPED, mlp)]


def projections_of(model: Adapter, layer: int) -> list[nn.Module]:
    """The linear layers of a layer's attention. In a `HookedTransformer` they are not modules."""
    parts = model.model.blocks[layer].attn._modules
    inner = (parts[name]._modules.get(WRAPPED) for name in "qkvo" if parts.get(name) is not None)
    return [m for m in inner if m is not None and type(m).__name__ in ("Linear", "Conv1D")]


def around(part: nn.Module, wrapper: Wrapper) -> dict[nn.Module, dict[str, Any]]:
    """For `overridden`: call a part through a wrapper, unless a hook is inside it or calls it."""
    forward = part.forward

    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or args[0].ndim != 3 or has_hooks(part):
            return forward(*args, **kwargs)
        return wrapper(forward, args[0])

    return in_the_pass_only(part, call)


def on_tokens(
    tokens: Bool[Tensor, "sequence query"],
    others: Float[Tensor, "sequence query d_out"] | None,
    forward: Callable[[Tensor], Any],
    x: Float[Tensor, "sequence query d_in"],
) -> Any:
    """A part's output at some tokens. The rest get that of `others`, or else zeros."""
    if others is not None and not tokens.any():
        return others.clone()
    index = tokens.flatten().nonzero()[:, 0]
    # One token runs in any case, to show what kind of output the part has.
    index = sent(index if len(index) else torch.zeros(1, dtype=torch.long), x.device)
    output = forward(x.flatten(0, 1).index_select(0, index)[None])
    if not isinstance(output, Tensor):  # Some mixtures of experts return their routing too.
        return forward(x)
    rest = output.new_zeros(*x.shape[:2], output.shape[-1]) if others is None else others
    return rest.flatten(0, 1).index_copy(0, index.to(output.device), output[0]).view(rest.shape)


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook of ours or of the user's is on a module, or inside it."""
    return any(foreign_hooks(all_submodules(module)))


def hooked_places(model: Adapter) -> set[int | str]:
    """Where the model has hooks now: at some layers, or `embedding`, `norm`, `logits` or `other`.

    The last kind may be on the whole model, or on what every block is given, such as rotary angles.
    """
    left = {id(hooks) for hooks, _ in foreign_hooks(model.all_modules)}
    parts: list[tuple[int | str, Any]] = [*enumerate(model.model.blocks)] if left else []
    parts += [(place, model.model._modules.get(name)) for name, place in _OUTSIDE_BLOCKS.items()]
    parts = [(place, module) for place, module in parts if module is not None]
    found = [(place, {id(h) for h, _ in foreign_hooks(all_submodules(m))}) for place, m in parts]
    left = left.difference(*(hooks for _, hooks in found))
    return {place for place, hooks in found if hooks} | ({"other"} if left else set())
