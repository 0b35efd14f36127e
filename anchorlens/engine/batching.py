"""Splits rows into micro-batches that fit, and into smaller ones when memory runs out."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import TypeVar

import psutil
import torch
from jaxtyping import Int, Real
from torch import Tensor

from anchorlens.engine import settings
from anchorlens.engine.workload import PlainRouteNeeded
from anchorlens.errors import AnchorlensError, out_of_memory
from anchorlens.models import Adapter

T = TypeVar("T")

# After this many micro-batches of a reduced size, twice the size is tried. Memory may have been
# short only for a while, or only for some long rows.
_RETRY_AFTER = 32
# The share of the free memory that a KV cache may take. The rest is for activations.
_CACHE_SHARE = 1 / 2
# The tokens that may keep every layer's activations, as a multiple of `batch_tokens`. They may be
# more for a model that is smaller than about SmolLM2-135M, whose size this is in the units below.
_LEAST_WITH_GRADIENTS, _MOST_WITH_GRADIENTS = 3 / 8, 3 / 2
_SMALL_MODEL = 24_000


@dataclass
class _Limit:
    """The `batch_tokens` that fit in memory when the usual number last did not."""

    batch_tokens: int | None = None
    successes: int = 0

    def after_success(self, batch_tokens: int, usual: int) -> int:
        """Note a size that fitted, and return the next to use."""
        if batch_tokens < usual:
            self.successes = self.successes + 1 if batch_tokens == self.batch_tokens else 0
            if self.successes == _RETRY_AFTER:
                batch_tokens, self.successes = min(2 * batch_tokens, usual), 0
            self.batch_tokens = batch_tokens if batch_tokens < usual else None
        return batch_tokens


@dataclass(frozen=True)
class MicroBatches:
    """How to split the rows of a batch.

    Attributes:
        order: The rows to run, in order.
        cost: The memory that each row of the batch needs, in any unit.
        budget: What a micro-batch may cost, for each of `batch_tokens`. With 0, rows run alone.
        even: Give micro-batches equal shares, so that the last is not a few rows with the overhead
            of many. If false, each is as full as it can be.
    """

    order: Int[Tensor, " row"]
    cost: Real[Tensor, " batch"]
    budget: float
    even: bool = True

    def of(self, rows: Int[Tensor, " row"]) -> "MicroBatches":
        """The same split of only some rows, in ascending order."""
        return replace(self, order=rows.sort().values)

    def run(
        self, work: Callable[[Int[Tensor, " row"], int], T], model: Adapter
    ) -> Iterator[tuple[Int[Tensor, " row"], T]]:
        """Call `work(rows, batch_tokens)` on each micro-batch, and yield its rows and result."""
        left, usual = self.order, settings.batch_tokens(model.device)
        # What running out of memory has taught is kept with the model, for its later calls too.
        limit = model.findings.setdefault("batch limit", _Limit())
        batch_tokens = min(usual, limit.batch_tokens or usual)
        while len(left):
            rows = left[: self._next_size(left, batch_tokens)]
            try:
                result = work(rows, batch_tokens)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                if batch_tokens == 1:
                    raise AnchorlensError(
                        "Out of memory on a single row. Load the model in bfloat16, or spread it "
                        "with device_map."
                    ) from error
            else:
                batch_tokens = limit.after_success(batch_tokens, usual)
                yield rows, result
                left = left[len(rows) :]
                continue
            # Outside the handler, whose traceback would keep the failed tensors alive.
            gc.collect()
            torch.cuda.empty_cache()
            batch_tokens //= 2

    def run_or_defer(
        self, work: Callable[[Int[Tensor, " row"], int], T], model: Adapter, deferred: list[Tensor]
    ) -> Iterator[tuple[Int[Tensor, " row"], T]]:
        """As `run`, but rows that turn out to need the plain route are added to `deferred`."""

        def attempt(rows: Int[Tensor, " row"], batch_tokens: int) -> list[T]:
            try:
                return [work(rows, batch_tokens)]
            except PlainRouteNeeded:
                deferred.append(rows)
                return []

        return ((rows, result) for rows, found in self.run(attempt, model) for result in found)

    def _next_size(self, left: Int[Tensor, " row"], batch_tokens: int) -> int:
        if not self.budget:
            return 1
        cost, most = self.cost[left].double(), self.budget * batch_tokens
        share = cost.sum() / max(1, ceil(cost.sum() / most)) if self.even else most
        return max(1, int((cost.cumsum(0) - cost / 2 <= share).sum()))


def budget_with_gradients(model: Adapter) -> float:
    """The tokens in a packed backward pass, as a multiple of `batch_tokens`."""
    # A block keeps about 16 vectors for a token. One that is read keeps two rows of logits too.
    size = model.n_layers * model.cfg.d_model + model.cfg.d_vocab / 8
    return min(_MOST_WITH_GRADIENTS, _LEAST_WITH_GRADIENTS * max(1, _SMALL_MODEL / size))


def free_memory(device: torch.device) -> int:
    """The bytes that can still be allocated on a device."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    # PyTorch keeps what its tensors have freed, and the driver counts that as used.
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def within_free_memory(budget: float, model: Adapter) -> float:
    """A budget in bytes for each of `batch_tokens`, lowered if a GPU has too little left for it."""
    if model.device.type != "cuda":
        return budget
    free = _CACHE_SHARE * free_memory(model.device)
    return min(budget, free / settings.batch_tokens(model.device))
