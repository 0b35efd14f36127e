"""A user's own function of the logits, as a readout."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anchorlens.arguments import instance, takes
from anchorlens.errors import AnchorlensError
from anchorlens.readouts.base import Reading, Readout, spread_over
from anchorlens.readouts.lazy import LazyLogits
from anchorlens.tokens.anchors import AnchorLike
from anchorlens.tokens.batch import Batch

ReadoutLike: TypeAlias = Readout | Callable[..., Tensor]

# Logits that are not computed are filled with noise of this size, to see if the result changes.
_NOISE_SCALE = 10


@dataclass(frozen=True)
class Metric(Readout):
    """Any function of the logits. A bare function is also accepted wherever a readout is.

    Args:
        function: Takes `[row, pos, vocab]` logits and the `Batch` of just those rows, and returns
            a value for each row. It is called on a few rows at a time, and `batch.rows` says which.
            The batch is on the device of the logits. If it first picks out some tokens, as in
            `logits[mask]` or `logits[rows, positions]`, only their logits take time and memory.
        at: The tokens whose logits it needs. The others are not computed, nor are those of
            padding, so a result that depends on them is an error. To find that out, the
            function may be called again on each row's first reading.

    Raises:
        AnchorlensError: If the function does not take two arguments. When it is read, if the
            function does not return a value for each row, or uses logits outside `at`.

    Example:
        >>> def top_probability(logits, batch):
        ...     return logits[batch.mask("all.last")].softmax(-1).amax(-1)
        >>> al.read(model, batch, al.Metric(top_probability, at="all.last")).shape
        torch.Size([3])
    """

    function: Callable[[Float[Tensor, "row pos vocab"], Batch], Float[Tensor, "row ..."]]
    at: AnchorLike = "all"

    unpacks = True

    def __post_init__(self) -> None:
        takes(self.function, "A metric", "logits, batch")

    @property
    def picks(self) -> bool:  # type: ignore[override]
        return isinstance(self.at, str) and self.at == "all"

    @property
    def label(self) -> str:
        return getattr(self.function, "__name__", "metric").strip("<>")

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return batch.mask(self.at)

    def measure(self, reading: Reading) -> Float[Tensor, "row ..."]:
        checked, rows = reading.memo.setdefault("checked", set()), set(reading.rows.tolist())
        result, saw_missing = self._call(reading, 0.0)
        if saw_missing and not rows <= checked:
            self._check(reading, result)
            checked |= rows
        return result

    def _check(self, reading: Reading, result: Float[Tensor, "row ..."]) -> None:
        """Raise an error if the function's result depends on the logits that are missing."""
        vocab = reading.values.shape[-1]
        noise = _NOISE_SCALE * torch.randn(vocab, generator=torch.Generator().manual_seed(0))
        # A count or a comparison can come out the same by chance, so it gets more checks.
        integral = bool((result == result.round()).all())
        with torch.no_grad():
            fills = (noise, -noise) if integral else (noise,)
            differs = any(not _same(self._call(reading, fill)[0], result) for fill in fills)
            # A function that draws random numbers differs from itself, and cannot be checked.
            if differs and _same(self._call(reading, 0.0)[0], result):
                raise self._reads_too_much()
            if integral and self._chooses_among_missing(reading):
                raise self._reads_too_much()

    def _chooses_among_missing(self, reading: Reading) -> bool:
        """Catches `logits[:, -1].argmax(-1) == label`, which is false whatever fills the gaps."""
        with (
            _NanDetector(reading.mask.shape[1] * reading.values.shape[-1]) as detector,
            suppress(Exception),
        ):
            self._apply(reading, reading.spread(reading.values, torch.nan))
        return detector.seen

    def _call(
        self, reading: Reading, fill: float | Tensor
    ) -> tuple[Float[Tensor, "row ..."], bool]:
        """The result with `fill` for the missing logits, and whether it was given any of them."""
        values, saw_missing = reading.values, False
        numbers = reading.mask.flatten().cumsum(0).view_as(reading.mask) * reading.mask - 1

        def fetch(wanted: Tensor) -> Float[Tensor, "token vocab"]:
            nonlocal saw_missing
            known = wanted >= 0
            saw_missing |= not known.all()
            found = values if torch.equal(wanted, numbers.flatten()) else values[wanted[known]]
            return spread_over(known, found, fill)

        logits = LazyLogits(numbers, fetch, values)
        result = self._apply(reading, logits)
        if logits.may_have_differed():
            result = self._apply(reading, LazyLogits(numbers, fetch, values).whole())
        return result, saw_missing

    def _apply(self, reading: Reading, logits: Tensor) -> Float[Tensor, "row ..."]:
        result = self.function(logits, reading.batch[reading.rows].to(logits.device))
        if not isinstance(result, Tensor) or result.shape[:1] != reading.rows.shape:
            raise AnchorlensError(
                f"{self.label}(logits, batch) must return a tensor with one value for each of the "
                f"{len(reading.rows)} rows that it was given."
            )
        return (result.whole() if isinstance(result, LazyLogits) else result).float()

    def _reads_too_much(self) -> AnchorlensError:
        return AnchorlensError(
            f"{self.label}(logits, batch) reads logits outside at={str(self.at)!r}, or those of "
            "padding, which are not computed. Widen at=, and pick tokens by anchor, as in "
            "logits[batch.mask('all.last')]: logits[:, -1] is padding in the shorter rows."
        )


class _NanDetector(TorchFunctionMode):
    """Notices a row of nothing but NaN going into an operation such as `argmax` or `>`."""

    def __init__(self, row_stride: int) -> None:
        super().__init__()
        # A slice of the logits whose first axis is still the rows has this stride.
        self.row_stride, self.seen = row_stride, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        outputs = result if isinstance(result, tuple) else [result]
        if any(isinstance(x, Tensor) and not x.is_floating_point() for x in outputs):
            for x in args:
                if isinstance(x, Tensor) and x.stride()[:1] == (self.row_stride,):
                    self.seen |= bool(x.isnan().reshape(len(x), -1).all(-1).any())
        return result


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=1e-5, atol=1e-6, equal_nan=True)


def as_readout(readout: ReadoutLike) -> Readout:
    """Accept a readout or a function of `(logits, batch)`."""
    if callable(readout) and not isinstance(readout, Readout | type):
        return Metric(readout)
    return instance(readout, "The readout", Readout, "Give one such as LogProb('answer').")  # type: ignore[type-abstract]
