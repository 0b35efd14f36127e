"""Makes a bridge's own attention code hand its queries, keys and values to a fused kernel.

The KV cache returns stand-ins for the keys and the values. The block then takes its usual steps on
them: it repeats their heads, multiplies by the queries, scales, adds a mask, takes the softmax and
multiplies by the values. Each step is only noted, and the last one calls the kernel.

A stand-in is not a tensor, so any other step raises an error, such as a soft cap or an attention
sink. The self-check then finds that the model cannot be fused.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anchorlens.models.adapters import attention_kernels
from anchorlens.models.adapters.base import Attend

_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_SOFTMAXES = (functional.softmax, torch.softmax)
_ONE_NUMBER = torch.zeros(())


def stand_ins(keys: Tensor, values: Tensor, attend: Attend) -> tuple[Any, Any]:
    """Stand-ins for keys and values of the shape `[sequence, head, key, d_head]`."""
    with_kernel = _Cached(keys.shape, keys.dtype, keys, attend)
    return with_kernel, _Cached(values.shape, values.dtype, values)


@cache
def fused_implementation() -> str:
    """The name under which a transformers config asks for `_attend`."""
    from transformers import AttentionInterface

    AttentionInterface.register(name := "anchorlens_fused", _attend)
    return name


def _attend(
    _: Any, queries: Tensor, keys: Any, values: Any, mask: Any, scaling: Any = None, **others: Any
) -> tuple[Tensor, None]:
    """Fused attention for a transformers module, whose cache may have returned stand-ins."""
    if any(others.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("the scores are more than a product and a mask")
    scale = queries.shape[-1] ** -0.5 if scaling is None else scaling
    if isinstance(keys, _Cached) and keys.attend:
        z = keys.attend(queries, keys.tensor, values.tensor, mask, scale)
    else:
        z = attention_kernels.masked(queries, keys, values, mask, scale=scale)
    return z.to(queries.dtype).transpose(1, 2).contiguous(), None


@dataclass(slots=True)
class _StandIn:
    shape: torch.Size
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        dtypes = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype))
        return (
            self
            if (dtype := next(dtypes, self.dtype)) == self.dtype
            else replace(self, dtype=dtype)
        )

    type = to

    def float(self) -> Any:
        return self.to(torch.float32)

    def contiguous(self) -> Any:
        return self

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        match args:
            case Tensor() as queries, _Cached(attend=attend) as keys if func in _MATMULS and attend:
                shape = torch.Size([*queries.shape[:3], keys.tensor.shape[2]])
                return _Scores(shape, queries.dtype, queries, keys.tensor, attend)
            case _Scores() as scores, *_ if func in _SOFTMAXES and not scores.normalized:
                return replace(scores, normalized=True).to(**kwargs or {})
            case _Scores() as pattern, *_ if func is functional.dropout and not kwargs["training"]:
                return pattern
            case _Scores() as pattern, _Cached() as values if func in _MATMULS:
                return pattern @ values
        return NotImplemented


@dataclass(slots=True)
class _Cached(_StandIn):
    """Keys, which come with the kernel, or values. The kernel repeats their heads itself."""

    tensor: Tensor
    attend: Attend | None = None

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    def _viewed(self, method: str, *args: Any) -> "_Cached":
        return replace(self, shape=getattr(_ONE_NUMBER.expand(self.shape), method)(*args).shape)

    def __getitem__(self, index: Any) -> "_Cached":
        if (viewed := self._viewed("__getitem__", index)).shape.numel() != self.shape.numel():
            raise NotImplementedError("some keys or values are dropped")
        return viewed

    def expand(self, *shape: int) -> "_Cached":
        return self._viewed("expand", *shape)

    def reshape(self, *shape: int) -> "_Cached":
        return self._viewed("reshape", *shape)

    def transpose(self, *dims: int) -> "_Cached":
        return self._viewed("transpose", *dims)

    def repeat_interleave(self, repeats: int, dim: int) -> "_Cached":
        sizes = [n * repeats if axis == dim else n for axis, n in enumerate(self.shape)]
        return replace(self, shape=torch.Size(sizes))


@dataclass(slots=True)
class _Scores(_StandIn):
    """`queries @ keys * scale + mask`, and its softmax once it is `normalized`."""

    queries: Tensor
    keys: Tensor
    attend: Attend
    scale: float = 1.0
    mask: Tensor | None = None
    normalized: bool = False

    @property
    def device(self) -> torch.device:
        return self.queries.device

    def __mul__(self, factor: Any) -> Any:
        if self.mask is not None or self.normalized:
            return NotImplemented
        return replace(self, scale=self.scale * float(factor))

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / float(divisor))

    def __add__(self, mask: Any) -> Any:
        if self.mask is not None or self.normalized or not isinstance(mask, Tensor):
            return NotImplemented
        return replace(self, mask=mask)

    def __matmul__(self, values: Any) -> Any:
        if self.mask is None or not self.normalized or not isinstance(values, _Cached):
            return NotImplemented
        z = self.attend(self.queries, self.keys, values.tensor, self.mask, self.scale)
        return z.to(self.dtype)
