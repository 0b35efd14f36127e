"""Activations that an edit takes from another batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Literal, TypeAlias, get_args

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.arguments import one_of
from anchorlens.edits.base import Context
from anchorlens.readouts import Activations, Reading
from anchorlens.tokens.batch import Batch, ragged, require

Align: TypeAlias = Literal["strict", "start", "end", "mean"]

# How many numbers of a reference are held at once while its mean is taken.
_HELD_VALUES = 2**25


def align(
    target: Bool[Tensor, "batch pos"], source: Bool[Tensor, "batch donor_pos"], how: Align
) -> Int[Tensor, "batch index"]:
    """For each token of the target span, its index in the source span, or -1 if it has none."""
    one_of(how, "align", get_args(Align))
    wanted, given = target.sum(-1, keepdim=True), source.sum(-1, keepdim=True)
    if how == "strict":
        row = int((wanted != given).int().argmax())
        require(
            (wanted == given)[:, 0],
            f"The anchor and the donor's differ in length ({int(wanted[row])} tokens "
            f"and {int(given[row])})",
            "Choose align='start', 'end' or 'mean'.",
        )
    index = torch.arange(int(wanted.max())) + (given - wanted) * (how == "end")
    return index * 0 if how == "mean" else index.masked_fill((index < 0) | (index >= given), -1)


def draw_other_rows(batch: Batch, lender: "Lender", seed: int) -> Int[Tensor, " batch"]:
    """For each row, a random reference row with other tokens, whatever the order of either."""
    reference = lender.batch
    spans = ragged(reference.real.cumsum(-1), lender.mask)
    ranked = sorted(zip(reference.seeds(seed), spans, range(len(reference)), strict=True))
    keys, order = (torch.tensor([entry[part] for entry in ranked]) for part in (0, 2))
    own = torch.tensor(batch.seeds(seed))
    # Rows equal to this one lie together among the sorted keys: draw from those around them.
    start = torch.searchsorted(keys, own)
    equal = torch.searchsorted(keys, own, right=True) - start
    require(equal < len(keys), "The reference has no other row to resample from")
    draw = own % (len(keys) - equal)
    return order[draw + equal * (draw >= start)]


@dataclass(frozen=True)
class _Span(Activations):
    """Each token of a span on its own, from the left, padded with zeros to `width`."""

    width: int = 1

    def measure(self, reading: Reading) -> Float[Tensor, "row index ..."]:
        filled = torch.arange(self.width) < reading.mask.sum(-1, keepdim=True)
        return replace(reading, mask=filled).spread(reading.values)


@dataclass(frozen=True)
class Lender:
    """Reads the activations of some tokens of a batch, a few rows at a time.

    With `mean`, each row lends one activation: the mean of its tokens'.
    """

    context: Context
    site: str
    batch: Batch
    mask: Bool[Tensor, "batch pos"]
    mean: bool = False

    def fetch(self, rows: Int[Tensor, " row"]) -> Callable[[int, Tensor, Tensor], Tensor]:
        """Run some rows, and give a function from `(layer, row, index)` to their activations."""
        rows = rows.unique()
        values = self._read(rows)
        if self.mean:
            counts = self.mask[rows].sum(-1).view(-1, *[1] * (values.ndim - 1))
            values = values.sum(2, keepdim=True) / counts
        depth = self.context.layers.index
        return lambda layer, row, index: values[torch.searchsorted(rows, row), depth(layer), index]

    def own_values(
        self, target: Bool[Tensor, "batch pos"], index: Int[Tensor, "batch index"]
    ) -> Bool[Tensor, "batch pos"]:
        """The targets that would be lent their own activations, as the rows agree up to there."""
        batch, same = self.context.batch, torch.zeros_like(target)
        sides = [(batch, target), (self.batch, self.mask)]
        tokens = [ragged(side.tokens.cpu(), side.real) for side, _ in sides]
        counts = [ragged(side.real.cumsum(-1), mask) for side, mask in sides]
        for row, (own, lent, paired) in enumerate(zip(*counts, index.tolist(), strict=True)):
            agreed = 0 if self.mean else len(commonprefix([tokens[0][row], tokens[1][row]]))
            pairs = zip(own, paired, strict=False)
            same[row, target[row]] = torch.tensor(
                [i >= 0 and n == lent[i] <= agreed for n, i in pairs]
            )
        return same

    def moments(self) -> tuple[dict[int, Float[Tensor, "..."]], dict[int, float]]:
        """For each layer, the mean over all the tokens, and their standard deviation about it."""
        layers, model = self.context.layers, self.context.model
        per_row = int(self.mask.sum(-1).max()) * len(layers) * model.width(self.site)
        total = squares = torch.zeros((), dtype=torch.float64)
        for rows in torch.arange(len(self.batch)).split(max(1, _HELD_VALUES // per_row)):
            values = self._read(rows).double()
            total, squares = total + values.sum((0, 2)), squares + values.square().sum((0, 2))
        mean = total / self.mask.sum()
        spread = (squares / self.mask.sum() - mean.square()).flatten(1).mean(1).clamp(min=0).sqrt()
        return dict(zip(layers, mean.float(), strict=True)), dict(
            zip(layers, spread.tolist(), strict=True)
        )

    def _read(self, rows: Int[Tensor, " row"]) -> Float[Tensor, "row layer index ..."]:
        mask = self.mask[rows]
        span = _Span(self.site, "lent", self.context.layers, int(mask.sum(-1).max()))
        return self.context.read(self.batch[rows].with_anchors(lent=mask), span)
