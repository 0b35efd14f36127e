"""Pairs each token of a batch with one of its donor, and finds those that the donor can change."""

from itertools import groupby
from os.path import commonprefix
from typing import Literal, TypeAlias, get_args

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.arguments import one_of
from anchorlens.engine.workload import first_column
from anchorlens.tokens.batch import Batch, ragged, require

RowAlignment: TypeAlias = Literal["strict", "start", "end"]


def pair_tokens(batch: Batch, donor: Batch, align: RowAlignment) -> Int[Tensor, "batch pos"]:
    """For each token, the column of the donor's token that stands in for it."""
    if one_of(align, "align", get_args(RowAlignment)) == "strict":
        row = int((batch.lengths != donor.lengths).int().argmax())
        require(
            batch.lengths == donor.lengths,
            f"The batch and the donor differ in length ({int(batch.lengths[row])} tokens and "
            f"{int(donor.lengths[row])})",
            "Choose align='end' or 'start'.",
        )
        position = batch.real.cumsum(-1) - 1
    else:
        names = sorted(batch.anchors.keys() & donor.anchors.keys())
        rows = zip(_spans(batch, names), _spans(donor, names), strict=True)
        paired = [position for row in rows for position in _pair_row(*row, align)]
        position = torch.zeros_like(batch.tokens).masked_scatter(batch.real, torch.tensor(paired))
    return position.clamp(min=0) + first_column(donor)[:, None]


def differing(
    batch: Batch, donor: Batch, source: Int[Tensor, "batch pos"]
) -> Bool[Tensor, "batch pos"]:
    """Each row's tokens from the first that differs from its pair, in id or in position."""
    moved = source - first_column(donor)[:, None] != batch.real.cumsum(-1) - 1
    differs = (moved | (batch.tokens != donor.tokens.gather(1, source))) & batch.real
    return (differs.cumsum(-1) > 0) & batch.real


#: A row cut wherever an anchor starts or ends: each piece's anchors, and its token ids.
_Spans: TypeAlias = list[tuple[tuple[int, ...], list[int]]]


def _spans(batch: Batch, names: list[str]) -> list[_Spans]:
    tables = [batch.tokens, *(batch.anchors[name].long() for name in names)]
    rows = zip(*(ragged(table, batch.real) for table in tables), strict=True)
    return [
        [
            (anchors, [token[0] for token in tokens])
            for anchors, tokens in groupby(zip(*row, strict=True), key=lambda token: token[1:])
        ]
        for row in rows
    ]


def _pair_row(own: _Spans, other: _Spans, align: RowAlignment) -> list[int]:
    """Pair span with span. If the rows have different spans, each row counts as one."""
    pieces = [[tokens for _, tokens in spans] for spans in (own, other)]
    if [anchors for anchors, _ in own] != [anchors for anchors, _ in other]:
        pieces = [[[token for tokens in side for token in tokens]] for side in pieces]
    paired, start = [], 0
    for wanted, given in zip(*pieces, strict=True):
        last = len(given) - 1
        if align == "start":
            paired += [start + min(i, last) for i in range(len(wanted))]
        else:
            # A beginning that the spans share stays in place, unless it holds the end of either.
            shared = len(commonprefix([wanted[:-1], given[:-1]]))  # type: ignore[list-item]
            shift = len(given) - len(wanted)
            paired += [
                start + (i if i < shared else max(shared, i + shift)) for i in range(len(wanted))
            ]
        start += len(given)
    return paired
