"""Fused attention for one call of a block. It never holds a score for each query and key."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from anchorlens.engine.changes import EdgeMask
from anchorlens.engine.hooks import SiteHook
from anchorlens.engine.packed.packing import MANY_KEYS
from anchorlens.models import Attention
from anchorlens.models.adapters import attention_kernels as kernels
from anchorlens.models.adapters.base import Attend
from anchorlens.models.adapters.masks import is_causal, key_spans
from anchorlens.models.adapters.sites import EDGE_SITES

# On a CPU, a call of the kernel costs about as much as this many pairs of a query and a key.
_CALL_COST = 4096


def kernel_for(
    attention: Attention,
    edge_hooks: Sequence[SiteHook],
    needed: Bool[Tensor, "sequence query"] | None = None,
) -> Attend | None:
    """A kernel that also applies the hooks on scores and patterns, or `None` if the block must.

    If only some tokens' results are `needed`, the others may get zeros.
    """
    if all(isinstance(hook, EdgeMask) for _, hook in edge_hooks):
        return partial(_fused, attention, edge_hooks, needed)
    if torch.is_grad_enabled() and attention.key_position.shape[1] > MANY_KEYS:
        # The patterns of all calls and layers would wait for the backward pass. It computes each
        # of them again instead.
        stepwise = partial(_stepwise, edge_hooks)
        return partial(checkpoint, stepwise, use_reentrant=False, preserve_rng_state=False)
    return None


def _fused(
    attention: Attention,
    edge_masks: Sequence[SiteHook],
    needed: Bool[Tensor, "sequence query"] | None,
    queries: Float[Tensor, "sequence head query d_head"],
    keys: Float[Tensor, "sequence kv_head key d_head"],
    values: Float[Tensor, "sequence kv_head key d_value"],
    mask: Float[Tensor, "#sequence #head query key"],
    scale: float,
) -> Float[Tensor, "sequence head query d_value"]:
    if needed is not None and not needed.any():
        return queries.new_zeros(*queries.shape[:3], values.shape[-1])
    if not edge_masks and is_causal(attention, mask):
        joined = _along_one_row(attention, needed, queries, keys, values, scale)
        if joined is not None:
            return joined
    n_sequences, _, n_queries, _ = queries.shape
    all_pairs = n_queries * keys.shape[2]
    may_split = queries.is_cpu and n_sequences > 1 and all_pairs > _CALL_COST
    spans = key_spans(attention, mask) if may_split else None
    for _, hide in edge_masks:
        mask = hide(mask)  # type: ignore[assignment]
    if mask.dtype != queries.dtype:
        mask = mask.to(queries.dtype)
    kernel = partial(kernels.masked, scale=scale)
    pairs = spans and sum(n_queries * (span.stop - span.start) + _CALL_COST for span in spans)
    if not spans or not pairs or pairs >= n_sequences * all_pairs:
        return kernel(queries, keys, values, mask)
    # Each sequence on its own, without the keys that come after it or before its window.
    each = zip(*(x.split(1) for x in (queries, keys, values, mask)), spans, strict=True)
    z = [kernel(q, k[:, :, s], v[:, :, s], m[..., s]).transpose(1, 2) for q, k, v, m, s in each]
    return torch.cat(z).transpose(1, 2)


def _along_one_row(
    attention: Attention,
    needed: Bool[Tensor, "sequence query"] | None,
    queries: Float[Tensor, "sequence head query d_head"],
    keys: Float[Tensor, "sequence kv_head key d_head"],
    values: Float[Tensor, "sequence kv_head key d_value"],
    scale: float,
) -> Float[Tensor, "sequence head query d_value"] | None:
    """Joins sequences whose tokens follow each other, without the copies that fill the last."""
    position = attention.position
    stop = keys.shape[2] - int(position[0, 0])
    start = 0 if needed is None else min(int(needed.flatten().byte().argmax()), stop - 1)
    joined = queries.transpose(1, 2).flatten(0, 1)[None, start:stop].transpose(1, 2)
    if (z := kernels.causal(joined, keys[:1], values[:1], scale=scale)) is None:
        return None
    z, n_copies = z[0].transpose(0, 1), position.numel() - stop
    if start or n_copies:
        z = torch.cat([z.new_zeros(start, *z.shape[1:]), z, z[-1:].expand(n_copies, -1, -1)])
    return z.unflatten(0, position.shape).transpose(1, 2)


def _stepwise(
    edge_hooks: Sequence[SiteHook],
    queries: Float[Tensor, "sequence head query d_head"],
    keys: Float[Tensor, "sequence kv_head key d_head"],
    values: Float[Tensor, "sequence kv_head key d_value"],
    mask: Float[Tensor, "#sequence #head query key"],
    scale: float,
) -> Float[Tensor, "sequence head query d_value"]:
    """The same result as the fused kernel's, with hooks before and after the softmax."""
    keys, values = kernels.repeated(queries.shape[1], keys.float(), values.float())
    x = (queries.float() * scale) @ keys.mT + mask
    for site in EDGE_SITES:
        x = x.softmax(-1) if site == "pattern" else x
        for hook in (hook for its_site, hook in edge_hooks if its_site == site):
            x = x if (new := hook(x)) is None else new
    return x @ values
