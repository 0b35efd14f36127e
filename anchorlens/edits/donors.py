"""Activations that an edit takes from another batch."""

from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Literal, TypeAlias, get_args

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.arguments import one_of
from anchorlens.edits.tokens import PrepareTokens, TokenFunction, Where
from anchorlens.engine.batching import free_memory
from anchorlens.engine.changes import Context
from anchorlens.engine.running import run
from anchorlens.engine.workload import Workload
from anchorlens.readouts import Activations, Reading
from anchorlens.tokens.batch import Batch, ragged, require
from anchorlens.transfers import sent, sent_to

Alignment: TypeAlias = Literal["strict", "start", "end", "mean"]

# How many numbers of a reference are held at once while its mean is taken: 256 MB in float64.
_HELD_VALUES = 2**25
# The share of a GPU's free memory that a donor's activations may take, in each of three copies.
_DEVICE_SHARE = 1 / 16


def align_spans(
    target: Bool[Tensor, "batch pos"], source: Bool[Tensor, "batch donor_pos"], how: Alignment
) -> Int[Tensor, "batch index"]:
    """For each token of the target span, its index in the source span, or -1 if it has none."""
    one_of(how, "align", get_args(Alignment))
    wanted, given = target.sum(-1, keepdim=True), source.sum(-1, keepdim=True)
    index = torch.arange(int(wanted.max())).expand(len(target), -1)
    if how == "mean":
        return torch.zeros_like(index)
    if how == "end":
        index = index + given - wanted
    if how == "strict":
        row = int((wanted != given).int().argmax())
        require(
            (wanted == given)[:, 0],
            f"The anchor and the donor's differ in length ({int(wanted[row])} tokens "
            f"and {int(given[row])})",
            "Choose align='start', 'end' or 'mean'.",
        )
    return index.masked_fill((index < 0) | (index >= given), -1)


@dataclass(frozen=True)
class _EachToken(Activations):
    """Each token of a span on its own, from the left, padded with zeros to `width`."""

    width: int = 1

    def measure(self, reading: Reading) -> Float[Tensor, "row index ..."]:
        filled = torch.arange(self.width) < reading.mask.sum(-1, keepdim=True)
        return replace(reading, mask=filled).spread(reading.values)


@dataclass(frozen=True)
class DonorActivations:
    """The activations at `mask` in a donor batch. They are computed a few rows at a time.

    With `mean`, each row has just one activation: the mean over its tokens.
    """

    context: Context
    site: str
    batch: Batch
    mask: Bool[Tensor, "batch pos"]
    mean: bool = False

    def fetch(self, rows: Int[Tensor, " row"]) -> Float[Tensor, "row layer index ..."]:
        """Run some of the donor's rows on the untouched model. A small result stays on its GPU."""
        mask = self.mask[rows]
        counts = mask.sum(-1)
        readout = _EachToken(self.site, "span", self.context.layers, int(counts.max()))
        batch = self.batch[rows].with_anchors(span=mask)
        workload = Workload.of(model := self.context.model, batch, {"": readout})
        numbers = len(rows) * len(self.context.layers) * readout.width * model.width(self.site)
        small = model.device.type == "cuda" and 4 * numbers <= _DEVICE_SHARE * free_memory(
            model.device
        )
        values = run(replace(workload, is_donor=True, on_device=small))[0]["", None]
        if self.mean:
            counts = sent(counts, values.device).view(-1, *[1] * (values.ndim - 1))
            return values.sum(2, keepdim=True) / counts
        return values

    def copier(
        self, donor_row: Int[Tensor, " batch"], donor_index: Int[Tensor, "batch index"]
    ) -> PrepareTokens:
        """Give each token a donor token's activation. One whose index is negative keeps its own."""

        def prepare(rows: Int[Tensor, " row"]) -> TokenFunction:
            fetched = donor_row[rows].unique()
            values = self.fetch(fetched)

            def copy(x: Tensor, where: Where) -> Tensor:
                row = torch.searchsorted(fetched, donor_row[where.row])
                index = donor_index[where.row, where.index]
                place = sent(torch.stack([row, index.clamp(min=0)]), values.device)
                new = sent_to(values[place[0], self.context.layers.index(where.layer), place[1]], x)
                paired = sent(index >= 0, x.device).view(-1, *[1] * (x.ndim - 1))
                return torch.where(paired, new, x)

            return copy

        return prepare

    def draw_rows(self, seed: int) -> Int[Tensor, " batch"]:
        """For each edited row, a random donor row with other tokens, whatever their order."""
        spans = ragged(self.batch.real.cumsum(-1), self.mask)
        ranked = sorted(zip(self.batch.seeds(seed), spans, range(len(self.batch)), strict=True))
        keys, order = (torch.tensor([entry[part] for entry in ranked]) for part in (0, 2))
        own = torch.tensor(self.context.batch.seeds(seed))
        # Rows equal to this one lie together among the sorted keys, and the draw skips them.
        start = torch.searchsorted(keys, own)
        equal = torch.searchsorted(keys, own, right=True) - start
        require(equal < len(keys), "The reference has no other row to resample from")
        draw = own % (len(keys) - equal)
        return order[torch.where(draw < start, draw, draw + equal)]

    def redundant(
        self, target: Bool[Tensor, "batch pos"], index: Int[Tensor, "batch index"]
    ) -> Bool[Tensor, "batch pos"]:
        """The targets that would get their own activations, because the rows agree up to there."""
        batch, same = self.context.batch, torch.zeros_like(target)
        if self.mean:
            return same
        tokens = [ragged(side.tokens.cpu(), side.real) for side in (batch, self.batch)]
        # How many tokens of its row come up to each target, and up to each source.
        targets = ragged(batch.real.cumsum(-1), target)
        sources = ragged(self.batch.real.cumsum(-1), self.mask)
        for row, paired in enumerate(index.tolist()):
            shared = len(commonprefix([tokens[0][row], tokens[1][row]]))
            pairs = zip(targets[row], paired, strict=False)
            same[row, target[row]] = torch.tensor(
                [i >= 0 and n == sources[row][i] <= shared for n, i in pairs]
            )
        return same

    def moments(self) -> tuple[dict[int, Float[Tensor, "..."]], dict[int, float]]:
        """For each layer, the mean over all the tokens, and their standard deviation about it."""
        layers, model = self.context.layers, self.context.model
        per_row = int(self.mask.sum(-1).max()) * len(layers) * model.width(self.site)
        total = squares = torch.zeros((), dtype=torch.float64)
        for rows in torch.arange(len(self.batch)).split(max(1, _HELD_VALUES // per_row)):
            values = self.fetch(rows).cpu().double()
            total, squares = total + values.sum((0, 2)), squares + values.square().sum((0, 2))
        mean = total / self.mask.sum()
        variance = (squares / self.mask.sum() - mean.square()).flatten(1).mean(1).clamp(min=0)
        means = dict(zip(layers, mean.float(), strict=True))
        return means, dict(zip(layers, variance.sqrt().tolist(), strict=True))
