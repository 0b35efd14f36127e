"""Splits rows into micro-batches that fit, and into smaller ones when memory runs out."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import ceil
from typing import TypeVar

import torch
from jaxtyping import Int, Real
from torch import Tensor

from anchorlens.engine import settings
from anchorlens.errors import AnchorlensError, out_of_memory

T = TypeVar("T")


@dataclass(frozen=True)
class MicroBatches:
    """How to split the rows of a batch.

    Attributes:
        order: The rows, in the order in which to run them.
        cost: The memory that each row needs, in any unit.
        budget: What a micro-batch may cost, for each of `batch_tokens`. With 0, rows run alone.
        even: Give micro-batches equal shares, so that the last is not a few rows with the overhead
            of many. If false, each is as full as it can be.
    """

    order: Int[Tensor, " row"]
    cost: Real[Tensor, " row"]
    budget: float
    even: bool = True

    def run(
        self, work: Callable[[Int[Tensor, " row"], int], T], device: torch.device
    ) -> Iterator[tuple[Int[Tensor, " row"], T]]:
        """Call `work(rows, batch_tokens)` on each micro-batch, and yield its rows and result."""
        left, batch_tokens = self.order, settings.batch_tokens(device)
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
                yield rows, result
                left = left[len(rows) :]
                continue
            # Outside the handler, whose traceback would keep the failed tensors alive.
            gc.collect()
            torch.cuda.empty_cache()
            batch_tokens //= 2

    def _next_size(self, left: Int[Tensor, " row"], batch_tokens: int) -> int:
        if not self.budget:
            return 1
        cost, most = self.cost[left].double(), self.budget * batch_tokens
        share = cost.sum() / max(1, ceil(cost.sum() / most)) if self.even else most
        return max(1, int((cost.cumsum(0) - cost / 2 <= share).sum()))
