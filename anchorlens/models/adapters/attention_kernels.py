"""Calls PyTorch's fused attention in the form that each device is fastest on.

Queries are `[sequence, head, query, d_head]`. Keys and values may have fewer heads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from anchorlens.models.adapters.precision import widened

# A CPU's causal kernel skips no score in a block of 512 keys, so it gets fewer queries at a time.
# From 768 queries on it works in larger blocks of them, which gains more, above all backwards.
_CPU_QUERIES, _MANY_QUERIES = 256, 768


def masked(
    queries: Float[Tensor, "sequence head query d_head"],
    keys: Float[Tensor, "sequence kv_head key d_head"],
    values: Float[Tensor, "sequence kv_head key d_value"],
    mask: Shaped[Tensor, "#sequence #head query key"] | None,
    scale: float,
) -> Float[Tensor, "sequence head query d_value"]:
    """Attention under a mask. Without one, each query is causal, or is alone and sees all keys."""
    _, n_heads, n_queries, _ = queries.shape
    options: dict[str, Any] = {"scale": scale, "is_causal": mask is None and n_queries > 1}
    if queries.is_cpu:
        # Few processors are fast in half precision, and the kernel adds up in fp32 in any case.
        queries, keys, values, mask = map(widened, (queries, keys, values, mask))
        return scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True, **options)
    # GPT-J has its queries in fp32, whatever its keys are in.
    keys, values = keys.to(queries.dtype), values.to(queries.dtype)
    # CUDA's fused kernels take a mask only in the usual layout, and without shared heads.
    n_groups = keys.shape[1]
    if mask is None or n_groups == n_heads or not keys.stride(0):
        grouped, (keys, values) = queries, repeated(n_heads, keys, values)
    else:
        # The heads that share keys count as further queries, so those keys are read only once.
        grouped = queries.unflatten(1, (n_groups, -1)).flatten(2, 3)
        mask = mask.expand(-1, max(mask.shape[1], n_heads // n_groups), -1, -1)
        mask = mask.unflatten(1, (-1, n_heads // n_groups)).flatten(2, 3)
    mask = None if mask is None else mask.contiguous()
    with _without_cudnn():
        z = scaled_dot_product_attention(grouped, keys, values, mask, **options)
    return z.unflatten(2, (-1, n_queries)).flatten(1, 2)


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN plans its attention anew for each shape, and few of our calls share one."""
    if enabled := torch.backends.cuda.cudnn_sdp_enabled():
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if enabled:
            torch.backends.cuda.enable_cudnn_sdp(True)


def causal(
    queries: Float[Tensor, "1 head query d_head"],
    keys: Float[Tensor, "1 kv_head key d_head"],
    values: Float[Tensor, "1 kv_head key d_value"],
    scale: float,
) -> Float[Tensor, "1 head query d_value"] | None:
    """Attention for the last tokens of a row, whose keys are given from its end backwards.

    That needs no mask. It returns `None` where a mask would be faster all the same.
    """
    n_queries, n_earlier = queries.shape[2], keys.shape[2] - queries.shape[2]
    if queries.is_cpu and keys.shape == values.shape:
        return _causal_in_parts(widened(queries), widened(keys), widened(values), scale)
    if n_earlier > n_queries:
        return None
    # The kernel lines the first query up with the first key.
    queries = pad(queries, (0, 0, n_earlier, 0)) if n_earlier else queries
    return masked(queries, keys.flip(2), values.flip(2), None, scale)[:, :, n_earlier:]


def _causal_in_parts(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    stop, parts = queries.shape[2], []
    for some in queries.split(_CPU_QUERIES if stop < _MANY_QUERIES else stop, 2):
        own = slice(stop - some.shape[2], stop)
        near = keys[:, :, own].flip(2), values[:, :, own].flip(2)
        far = keys[:, :, stop:], values[:, :, stop:]
        parts.append(_NearAndFar.apply(scale, some, *near, *far).transpose(1, 2))
        stop = own.start
    return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).transpose(1, 2)


class _NearAndFar(torch.autograd.Function):
    """On a CPU, some queries attend causally to one another, and in a second call to earlier keys.

    The two results are weighted by their softmaxes' denominators. Given the whole result and the
    whole denominator, the kernel's backward pass gives each call's exact share of the gradient.
    """

    @staticmethod
    def forward(ctx: Any, scale: float, queries: Tensor, *near_and_far: Tensor) -> Tensor:
        forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        kernel = partial(forward, queries, scale=scale)
        z, log_total = kernel(*near_and_far[:2], is_causal=True)
        if near_and_far[2].numel():
            far, log_far = kernel(*near_and_far[2:])
            z.lerp_(far, (log_far - log_total).sigmoid_()[..., None])
            torch.logaddexp(log_total, log_far, out=log_total)
        ctx.scale = scale
        ctx.save_for_backward(queries, *near_and_far, z, log_total)
        return z

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        queries, *near_and_far, z, log_total = ctx.saved_tensors
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        kernel = partial(backward, grads[0], queries, scale=ctx.scale)
        of_queries, *of_near = kernel(*near_and_far[:2], z, log_total, 0.0, True)
        if not near_and_far[2].numel():
            return None, of_queries, *of_near, None, None
        more, *of_far = kernel(*near_and_far[2:], z, log_total, 0.0, False)
        return None, of_queries + more, *of_near, *of_far


def repeated(n_heads: int, *tensors: Float[Tensor, "sequence kv_head key _"]) -> list[Tensor]:
    """Keys or values with a copy for each query head. Sequences that shared them still do."""

    def copies(x: Tensor) -> Tensor:
        distinct = x if x.stride(0) else x[:1]
        return distinct.repeat_interleave(n_heads // x.shape[1], 1).expand(len(x), -1, -1, -1)

    return [x if x.shape[1] == n_heads else copies(x) for x in tensors]
