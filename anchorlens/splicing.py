"""Token patching: edits to a batch's input rather than to its activations."""

from itertools import groupby, islice

from anchorlens.anchors import AnchorLike
from anchorlens.batch import Batch, ragged, require_same_rows


def splice(
    batch: Batch, anchor: AnchorLike, donor: Batch, donor_anchor: AnchorLike | None = None
) -> Batch:
    """Token patching: swap an anchor's tokens for the donor's, row for row.

    Rows may grow or shrink, and every anchor moves with its tokens. Where both sides have the
    same number of tokens, or of separate pieces, those are swapped one for one. Otherwise the
    donor's tokens all go where the first piece was. New tokens belong to each anchor that covered
    the piece that they replace, or that covers them in the donor.

    Args:
        batch: The rows to change.
        anchor: The tokens to take out.
        donor: As many rows as `batch`.
        donor_anchor: The donor's tokens to put in; by default `anchor`.
    """
    require_same_rows(batch, donor)
    targets, sources = _pieces(batch, anchor), _pieces(donor, donor_anchor or anchor)
    rows = [
        _splice_row(*sides)
        for sides in zip(_tagged(batch), targets, _tagged(donor), sources, strict=True)
    ]
    anchors = {
        name: [[i for i, (_, names) in enumerate(row) if name in names] for row in rows]
        for name in batch.anchors
    }
    return Batch.from_rows([[token for token, _ in row] for row in rows], anchors, batch.tokenizer)


_Tagged = list[tuple[int, set[str]]]


def _tagged(batch: Batch) -> list[_Tagged]:
    tokens, anchors = batch.to_rows()
    rows: list[_Tagged] = [[(token, set()) for token in row] for row in tokens]
    for name, positions in anchors.items():
        for row, chosen in zip(rows, positions, strict=True):
            for position in chosen:
                row[position][1].add(name)
    return rows


def _pieces(batch: Batch, anchor: AnchorLike) -> list[list[list[int]]]:
    """The anchor's runs of consecutive positions, for each row."""
    rows = ragged(batch.real.cumsum(-1) - 1, batch.mask(anchor))
    return [
        [[p for _, p in run] for _, run in groupby(enumerate(row), lambda pair: pair[1] - pair[0])]
        for row in rows
    ]


def _splice_row(
    row: _Tagged, targets: list[list[int]], donor: _Tagged, sources: list[list[int]]
) -> _Tagged:
    if len(sources) != len(targets):
        pool = [position for piece in sources for position in piece]
        fits = len(pool) == sum(map(len, targets))
        sizes = [len(piece) for piece in targets] if fits else [len(pool), *[0] * len(targets)]
        remaining = iter(pool)
        sources = [list(islice(remaining, size)) for size in sizes[: len(targets)]]
    row = list(row)
    for target, source in reversed(list(zip(targets, sources, strict=True))):
        shared = set.intersection(*(row[position][1] for position in target))
        row[target[0] : target[-1] + 1] = [(donor[p][0], donor[p][1] | shared) for p in source]
    return row
