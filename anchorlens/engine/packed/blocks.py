"""Calls the model's own embedding, blocks and unembedding on packed tokens."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.engine.hooks import SiteHook, layer_hooks, must_fire
from anchorlens.engine.packed.attention import kernel_for
from anchorlens.engine.packed.kv_cache import LayerCache
from anchorlens.engine.packed.packing import BlockCall
from anchorlens.models import Adapter, BlockRunner
from anchorlens.models.adapters.sites import EDGE_SITES
from anchorlens.models.adapters.skipping import around, mlp_of, on_tokens
from anchorlens.models.modules import overridden


def embed(
    model: Adapter, tokens: Int[Tensor, "sequence query"], position: Int[Tensor, "sequence query"]
) -> Float[Tensor, "sequence query d_model"]:
    """The input of the first block."""
    return model.embed(tokens.flatten(), position.flatten()).unflatten(0, tokens.shape)


def run_layer(
    model: Adapter,
    run_block: BlockRunner,
    layer: int,
    hidden: Float[Tensor, "sequence query d_model"],
    calls: Sequence[BlockCall],
    cache: LayerCache,
    hooks_for: Callable[[BlockCall], Iterable[SiteHook]],
    needed: Callable[[BlockCall], Bool[Tensor, "sequence query"] | None] = lambda _: None,
) -> Float[Tensor, "sequence query d_model"]:
    """Put packed sequences through one block, a call at a time.

    `needed` may say that only some of a call's tokens have more to give than a key and a value.
    """
    outputs = []
    sizes = [call.sequences.stop - call.sequences.start for call in calls]
    for call, part in zip(calls, hidden.split_with_sizes(sizes), strict=True):
        hooks, attention, tokens = list(hooks_for(call)), call.attention, needed(call)
        on_edges = [hook for hook in hooks if hook[0] in EDGE_SITES]
        if model.fused and (attend := kernel_for(attention, on_edges, tokens)):
            hooks = [hook for hook in hooks if hook[0] not in EDGE_SITES]
            attention = replace(attention, attend=attend)
        with ExitStack() as stack:
            if hooks:
                stack.enter_context(must_fire(model, layer_hooks(model, layer, hooks)))
            if tokens is not None and (mlps := mlp_of(model, layer)):
                stack.enter_context(overridden(around(mlps[0], partial(on_tokens, tokens, None))))
            outputs.append(run_block(layer, part, attention, partial(cache.update, call)))
    if not cache.tensors:
        raise NotImplementedError(f"block {layer} keeps no keys and values")
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def unembed(model: Adapter, hidden: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
    """The logits for some outputs of the last block, in fp32."""
    with model.head_in_float32():
        return model.unembed(hidden).float()
