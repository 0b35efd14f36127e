"""What every readout is: some tokens, a site, and a function of the values found there."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens import ops
from anchorlens.batch import Batch
from anchorlens.models import Adapter

LOGITS = "logits"


@dataclass(frozen=True)
class Reading:
    """The values at a readout's tokens, for some whole rows of a batch, packed row after row.

    Attributes:
        values: One entry for each true element of `mask`, in fp32.
        batch: The whole batch.
        rows: Which of its rows these are. A row comes again for each step of a sweep.
        mask: The tokens that were read in those rows.
        layer: The layer that was read, unless the values are logits.
        untouched: Computes the same logits without the edit.
    """

    values: Float[Tensor, "token ..."]
    batch: Batch
    rows: Int[Tensor, " row"]
    mask: Bool[Tensor, "row pos"]
    layer: int = -1
    untouched: Callable[[], Float[Tensor, "token vocab"]] | None = None

    def take(self, table: Tensor) -> Tensor:
        """Look up each token in a `[batch, pos]` table."""
        return table[self.rows][self.mask]

    def sum(self, values: Float[Tensor, "token *feature"]) -> Float[Tensor, "row *feature"]:
        """Add up values over each row's tokens."""
        return ops.sum_rows(values, self.mask.nonzero()[:, 0], len(self.rows))

    def mean(self, values: Float[Tensor, "token *feature"]) -> Float[Tensor, "row *feature"]:
        """Average values over each row's tokens."""
        counts = self.mask.sum(-1).to(values.device)
        return self.sum(values) / counts.reshape(-1, *[1] * (values.ndim - 1))

    def spread(
        self, values: Float[Tensor, "token *feature"], fill: float = 0.0
    ) -> Float[Tensor, "row pos *feature"]:
        """Put values back at their tokens' positions."""
        # In place, as this may be the logits of whole rows.
        table = values.new_full((*self.mask.shape, *values.shape[1:]), fill)
        table[self.mask] = values
        return table


class Readout(ABC):
    """Something measured for each example."""

    @property
    def label(self) -> str:
        """Names the quantity in figures."""
        return type(self).__name__

    @property
    def per_layer(self) -> bool:
        """Whether the result has a layer axis, of which step k of a sweep reads entry k."""
        return False

    def source(self, model: Adapter) -> tuple[str, tuple[int, ...]]:
        """The site and the layers that it reads."""
        return LOGITS, (model.n_layers - 1,)

    @abstractmethod
    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        """The tokens that it reads."""

    @abstractmethod
    def measure(self, reading: Reading) -> Float[Tensor, "row ..."]:
        """The result for each row of a reading."""
