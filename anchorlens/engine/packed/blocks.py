"""Calls the model's own embedding, blocks and unembedding on packed tokens."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.engine.hooks import SiteHook, layer_hooks, must_fire
from anchorlens.engine.packed.kv_cache import LayerCache
from anchorlens.engine.packed.packing import BlockCall
from anchorlens.models import Adapter, BlockRunner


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
) -> Float[Tensor, "sequence query d_model"]:
    """Put packed sequences through one block, a call at a time."""
    outputs = []
    sizes = [call.sequences.stop - call.sequences.start for call in calls]
    for call, part in zip(calls, hidden.split(sizes), strict=True):
        # Going past idle hook points would save a tenth of the time for one row, but it would tie
        # us to the internals of each TransformerLens release.
        with must_fire(model, layer_hooks(model, layer, hooks_for(call))):
            outputs.append(run_block(layer, part, call.attention, partial(cache.update, call)))
    if not cache.tensors:
        raise NotImplementedError(f"block {layer} keeps no keys and values")
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def unembed(model: Adapter, hidden: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
    """The logits for some outputs of the last block, in fp32."""
    with model.head_in_float32():
        return model.unembed(hidden).float()
