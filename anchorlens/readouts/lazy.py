"""Logits that are computed only for the tokens that are picked out of them."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils._pytree import tree_map_only

#: Takes the numbers of some tokens, and returns their logits: `[token, vocab]`.
Fetch = Callable[[Int[Tensor, " token"]], Float[Tensor, "token vocab"]]

# What a tensor can say of itself without its values.
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.__len__, Tensor.is_floating_point),
}


class LazyLogits(Tensor):
    """An fp32 tensor whose last axis is the vocabulary, and whose other axes lay out tokens.

    Indexing it by tokens, as in `logits[mask]` or `logits[:, -1]`, fetches only those. Any other
    use fetches them all, once.

    Args:
        numbers: The number by which `fetch` knows each token.
        fetch: Computes logits.
        like: Any logits, for the size of the vocabulary and the device.
    """

    _numbers: Tensor
    _fetch: Fetch
    _whole: Tensor | None
    _parts: list[tuple[Tensor, int]]
    _needs_graph: bool
    _used_without_graph: bool

    def __new__(cls, numbers: Tensor, fetch: Fetch, like: Tensor) -> "LazyLogits":
        shape = (*numbers.shape, like.shape[-1])
        made = cls._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=like.device)
        made._numbers, made._fetch, made._whole, made._parts = numbers, fetch, None, []
        made._needs_graph, made._used_without_graph = torch.is_grad_enabled(), False
        return made

    def whole(self) -> Tensor:
        """All the logits, as an ordinary tensor."""
        if self._whole is None:
            self._whole = self._of(self._numbers)
        return self._whole

    def may_have_differed(self) -> bool:
        """Whether an ordinary tensor might have given another result, or another gradient.

        It would show a write to one part in another. It would also get the gradient of an
        `autograd.Function`, which fetches these logits while no graph is being recorded.
        """
        # A tensor that was made in inference mode does not count its writes.
        written = (x.is_inference() or x._version != first for x, first in self._parts)
        return self._used_without_graph or (len(self._parts) > 1 and any(written))

    def _of(self, numbers: Tensor) -> Tensor:
        suspended = self._needs_graph and not torch.is_grad_enabled()
        self._used_without_graph |= suspended
        # What is fetched is kept, and a later use may need its gradient. This turns those on.
        with torch.inference_mode(False) if suspended else nullcontext():
            logits = self._fetch(numbers.flatten()).view(*numbers.shape, -1)
        self._parts.append((logits, 0 if logits.is_inference() else logits._version))
        return logits

    def _indexed(self, index: Any) -> Tensor:
        parts = index if isinstance(index, tuple) else (index,)
        if parts[:1] and parts[0] is ... and all(type(part) in (int, slice) for part in parts[1:]):
            parts = (*[slice(None)] * (self.ndim + 1 - len(parts)), *parts[1:])
        n_axes = 0
        by_token: list[Any] = []
        for part in parts:
            if n_axes < self._numbers.ndim:
                by_token.append(part.cpu() if isinstance(part, Tensor) else part)
                n_axes += part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1
        rest = parts[len(by_token) :]
        known = all(type(part) in (int, slice, list, range, Tensor) for part in parts)
        if self._whole is not None or not known or n_axes > self._numbers.ndim or len(rest) > 1:
            return self.whole()[index]
        numbers = self._numbers[tuple(by_token)]
        kinds = {type(part) for part in by_token}
        # A list of token ids is paired with a list of tokens, as in `logits[rows, positions, ids]`.
        paired = bool(rest and not isinstance(rest[0], int | slice) and kinds - {int, slice})
        if not numbers.numel() or (paired and slice in kinds):
            return self.whole()[index]
        logits = self._of(numbers)
        if paired:
            each = torch.arange(numbers.numel()).view_as(numbers)
            return logits.flatten(0, -2)[each, rest[0]] if numbers.ndim else logits[rest[0]]
        return logits[(..., *rest)]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if func is Tensor.__getitem__ and isinstance(args[0], cls):
            return args[0]._indexed(args[1])
        if func is Tensor.float:
            return args[0]
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)
