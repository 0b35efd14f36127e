"""Fused attention for one call of a block. It never holds a score for each query and key."""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from anchorlens.engine.changes import EdgeMask
from anchorlens.engine.hooks import SiteHook
from anchorlens.engine.packed.packing import MANY_KEYS
from anchorlens.models import Attention
from anchorlens.models.adapters.base import Attend
from anchorlens.models.adapters.masks import key_spans
from anchorlens.models.adapters.precision import widened
from anchorlens.models.adapters.sites import EDGE_SITES

# A call of the kernel costs about as much as this many pairs of a query and a key.
_CALL_COST = 4096


def kernel_for(attention: Attention, edge_hooks: Sequence[SiteHook]) -> Attend | None:
    """A kernel that also applies the hooks on scores and patterns, or `None` if the block must."""
    if all(isinstance(hook, EdgeMask) for _, hook in edge_hooks):
        return partial(_fused, attention, edge_hooks)
    if torch.is_grad_enabled() and attention.key_position.shape[1] > MANY_KEYS:
        # The patterns of all calls and layers would wait for the backward pass. It computes each
        # of them again instead.
        return partial(checkpoint, partial(_stepwise, edge_hooks), use_reentrant=False)
    return None


def _fused(
    attention: Attention,
    edge_masks: Sequence[SiteHook],
    queries: Float[Tensor, "sequence head query d_head"],
    keys: Float[Tensor, "sequence kv_head key d_head"],
    values: Float[Tensor, "sequence kv_head key d_value"],
    mask: Float[Tensor, "#sequence #head query key"],
    scale: float,
) -> Float[Tensor, "sequence head query d_value"]:
    n_sequences, n_heads, n_queries, _ = queries.shape
    all_pairs = n_queries * keys.shape[2]
    spans = key_spans(attention, mask) if n_sequences > 1 and all_pairs > _CALL_COST else None
    for _, hide in edge_masks:
        mask = hide(mask)  # type: ignore[assignment]
    if queries.is_cpu:
        # Few processors are fast in half precision, and the kernel adds up in fp32 in any case.
        queries, keys, values = map(widened, (queries, keys, values))
    else:
        # CUDA's fused kernels take a mask only in the usual layout, and without shared heads.
        mask, keys, values = mask.contiguous(), *_repeated(n_heads, keys, values)
    if mask.dtype != queries.dtype:
        mask = mask.to(queries.dtype)
    kernel = partial(scaled_dot_product_attention, scale=scale, enable_gqa=queries.is_cpu)
    pairs = spans and sum(n_queries * (span.stop - span.start) + _CALL_COST for span in spans)
    if not spans or not pairs or pairs >= n_sequences * all_pairs:
        return kernel(queries, keys, values, mask)
    # Each sequence on its own, without the keys that come after it or before its window.
    each = zip(*(x.split(1) for x in (queries, keys, values, mask)), spans, strict=True)
    z = [kernel(q, k[:, :, s], v[:, :, s], m[..., s]).transpose(1, 2) for q, k, v, m, s in each]
    return torch.cat(z).transpose(1, 2)


def _stepwise(
    edge_hooks: Sequence[SiteHook],
    queries: Float[Tensor, "sequence head query d_head"],
    keys: Float[Tensor, "sequence kv_head key d_head"],
    values: Float[Tensor, "sequence kv_head key d_value"],
    mask: Float[Tensor, "#sequence #head query key"],
    scale: float,
) -> Float[Tensor, "sequence head query d_value"]:
    """The same result as the fused kernel's, with hooks before and after the softmax."""
    keys, values = _repeated(queries.shape[1], keys.float(), values.float())
    x = (queries.float() * scale) @ keys.mT + mask
    for site in EDGE_SITES:
        x = x.softmax(-1) if site == "pattern" else x
        for hook in (hook for its_site, hook in edge_hooks if its_site == site):
            x = x if (new := hook(x)) is None else new
    return x @ values


def _repeated(n_heads: int, *tensors: Float[Tensor, "sequence kv_head key _"]) -> list[Tensor]:
    """Keys or values with a copy for each query head."""
    return [x.repeat_interleave(n_heads // x.shape[1], 1) for x in tensors]
