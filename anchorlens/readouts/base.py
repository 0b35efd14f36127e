"""The base class of readouts. A readout names some tokens and a site, and reduces their values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens import ops
from anchorlens.models import Adapter
from anchorlens.tokens.batch import Batch
from anchorlens.transfers import as_index, sent

LOGITS = "logits"


class UntouchedRunNeeded(BaseException):
    """Asks the engine to run the rows again, with the untouched run beside the edited one.

    It passes through a user's readout, so `except Exception` there must not catch it.
    """


def _no_untouched_run() -> NoReturn:
    raise UntouchedRunNeeded


@dataclass(frozen=True)
class Reading:
    """What a readout's `measure` is given: the values at its tokens, row after row.

    It holds some whole rows of the batch.

    Attributes:
        values: One entry for each true element of `mask`, in fp32.
        batch: The whole batch.
        rows: Indices into that batch, whose `batch.rows[rows]` are the rows' own numbers. A row
            appears once for each step of a sweep.
        mask: The tokens that were read in those rows.
        layer: The layer that was read. The model's own logits are those of the last layer.
        untouched: Computes the same values without the edit.
        memo: A place for what a readout wants to keep between the readings of one call.
        earlier: By site and layer, the same tokens' activations that the readout asked to keep.
        model: The model that was read.
        site: The site that was read.

    Example:
        >>> mask = batch.mask("subject")
        >>> reading = al.Reading(torch.ones(int(mask.sum())), batch, torch.arange(3), mask)
        >>> reading.sum(reading.values)  # "New Zealand" is two tokens.
        tensor([1., 1., 2.])
    """

    values: Float[Tensor, "token ..."]
    batch: Batch
    rows: Int[Tensor, " row"]
    mask: Bool[Tensor, "row pos"]
    layer: int = -1
    untouched: Callable[[], Float[Tensor, "token ..."]] = _no_untouched_run
    memo: dict[Any, Any] = field(default_factory=dict)
    earlier: Mapping[tuple[str, int], Float[Tensor, "token ..."]] = field(default_factory=dict)
    model: Adapter | None = None
    site: str = LOGITS

    def take(self, table: Tensor) -> Tensor:
        """Returns each token's entry in a `[batch, pos]` table."""
        return sent(table[self.rows][self.mask], self.values.device)

    def sum(self, values: Float[Tensor, "token *feature"]) -> Float[Tensor, "row *feature"]:
        """Returns the sum of `values` over each row's tokens."""
        return ops.sum_rows(values, self.mask.nonzero()[:, 0], len(self.rows))

    def mean(self, values: Float[Tensor, "token *feature"]) -> Float[Tensor, "row *feature"]:
        """Returns the mean of `values` over each row's tokens."""
        counts = sent(self.mask.sum(-1), values.device)
        return self.sum(values) / counts.reshape(-1, *[1] * (values.ndim - 1))

    def spread(
        self, values: Float[Tensor, "token *feature"], fill: float | Tensor = 0.0
    ) -> Float[Tensor, "row pos *feature"]:
        """Returns `values` at their tokens' positions, with `fill` everywhere else."""
        return spread_over(self.mask, values, fill)


def spread_over(
    mask: Bool[Tensor, " *shape"], values: Float[Tensor, "token ..."], fill: float | Tensor
) -> Float[Tensor, "..."]:
    """A table with `values` where `mask` is true, and `fill` everywhere else."""
    # In place, as this may be the logits of whole rows.
    table = values.new_empty(*mask.shape, *values.shape[1:])
    if isinstance(fill, Tensor):
        table.copy_(fill)
    else:
        table.fill_(fill)
    table[as_index(mask, table.device)] = values
    return table


class Readout(ABC):
    """Something measured for each example.

    For a readout of your own, subclass this and define `tokens` and `measure`. It reads the logits
    unless you define `source` too.

    Attributes:
        compares: Whether it is a distance from `reading.untouched()`, and so zero without an edit.
            Any readout may call that; saying so here saves running some rows twice.
        unpacks: Whether it spreads its values over whole rows, so that fewer fit in memory.
        picks: Whether it may use few of its tokens' logits. Then each is computed only when it is
            picked out of `reading.values`.
        probabilistic: Whether it may give probabilities or their logarithms, as `relative` needs.

    Example:
        >>> class LargestLogit(al.Readout):
        ...     def tokens(self, batch):
        ...         return batch.mask("all.last")
        ...     def measure(self, reading):
        ...         return reading.mean(reading.values.amax(-1))
        >>> al.read(model, batch, LargestLogit()).shape
        torch.Size([3])
    """

    compares = False
    unpacks = False
    picks = False
    probabilistic = True

    @property
    def label(self) -> str:
        """The quantity's name in figures."""
        return type(self).__name__

    @property
    def per_layer(self) -> bool:
        """Whether the result has a layer axis. If so, step k of a sweep reads layer k."""
        return False

    @property
    def axes(self) -> tuple[str, ...]:
        """Names for the axes that follow the example and the layer, for tables and figures."""
        return ()

    def source(self, model: Adapter) -> tuple[str, tuple[int, ...]]:
        """Returns the site and the layers that it reads in `model`.

        The logits of a layer before the last are its `resid_post`, unembedded.
        """
        return LOGITS, (model.n_layers - 1,)

    def earlier(self, model: Adapter) -> Sequence[tuple[str, int]]:
        """Returns the sites and layers of `model` to keep for `reading.earlier`.

        They must not come after its source, which must be a single layer.
        """
        return ()

    def attended(self, batch: Batch) -> Bool[Tensor, "batch pos"] | None:
        """Returns a mask of keys in `batch`, if it reads how much attention each head pays them."""
        return None

    @abstractmethod
    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        """Returns a mask of the tokens that it reads in `batch`."""

    @abstractmethod
    def measure(self, reading: Reading) -> Float[Tensor, "row ..."]:
        """Returns the result for each row of `reading`."""
