"""Token patching: edits to a batch's input rather than to its activations."""

import re
from dataclasses import dataclass
from itertools import groupby, islice, takewhile
from typing import Any, TypeAlias

from anchorlens.tokens.anchors import AnchorLike
from anchorlens.tokens.batch import Batch, ragged, require_same_rows
from anchorlens.tokens.tokenizing import Tokenizer, decode

# The anchors of `encode` whose text follows directly on the template's.
_TEXTS = ("context", "question", "answer")
_SPACE_OR_MARK = re.compile(r" |[^\w\s\ufffd](?=\w)")
# A token that holds part of a character reads as this.
_PART_OF_A_CHARACTER = "\ufffd"

#: A token, with the names of the anchors that cover it.
_Tagged: TypeAlias = tuple[int, set[str]]


def splice(
    batch: Batch, anchor: AnchorLike, donor: Batch, donor_anchor: AnchorLike | None = None
) -> Batch:
    """Token patching: swap an anchor's tokens for the donor's, row for row.

    Rows may grow or shrink, and every anchor moves with its tokens. Where both sides have the
    same number of tokens, or of separate pieces, those are swapped one for one. Otherwise the
    donor's tokens all go where the first piece was. New tokens belong to each anchor that covered
    the piece that they replace, or that covers them in the donor.

    A word's first token holds the space before it, and at the start of a question it may hold a
    mark of the template. Those stay in their own row: where they differ, the donor's word is
    tokenised again.

    Args:
        batch: The rows to change.
        anchor: The tokens to take out.
        donor: As many rows as `batch`.
        donor_anchor: The donor's tokens to put in; by default `anchor`.
    """
    require_same_rows(batch, donor)
    targets = _pieces(batch, anchor)
    sources = _pieces(donor, anchor if donor_anchor is None else donor_anchor)
    sides = zip(_rows(batch), targets, _rows(donor), sources, strict=True)
    rows = [_splice_row(*side) for side in sides]
    anchors = {
        name: [[i for i, (_, names) in enumerate(row) if name in names] for row in rows]
        for name in batch.anchors
    }
    tokens = [[token for token, _ in row] for row in rows]
    spliced = Batch.from_rows(tokens, anchors, batch.tokenizer)
    return spliced.numbered(batch.rows).to(batch.tokens.device)


def starts_with_a_mark(batch: Batch, anchor: str) -> list[bool]:
    """Whether an anchor's first token holds a mark of the template, as Llama 3's ":The" does."""
    starts = zip(_rows(batch), _pieces(batch, anchor), strict=True)
    return [bool(row.lead(pieces[0][0]).strip()) for row, pieces in starts]


@dataclass(frozen=True)
class _Row:
    tokens: list[_Tagged]
    tokenizer: Any

    def text(self, start: int, end: int) -> str:
        if self.tokenizer is None:
            return ""
        # After the token before, since SentencePiece drops a space at the start of a text.
        ids = [token for token, _ in self.tokens[max(start - 1, 0) : end]]
        return decode(self.tokenizer, ids)[len(decode(self.tokenizer, ids[: bool(start)])) :]

    def follows_template(self, at: int) -> bool:
        """Whether a token is the first of a question, a passage or an answer."""
        return at > 0 and not (self.tokens[at][1] - self.tokens[at - 1][1]).isdisjoint(_TEXTS)

    def lead(self, at: int) -> str:
        """The character at the start of a token that belongs to its place, not to its word."""
        found = _SPACE_OR_MARK.match(self.text(at, at + 1))
        return found[0] if found and (found[0] == " " or self.follows_template(at)) else ""

    def starts_word(self, at: int) -> bool:
        if at == 0 or self.follows_template(at) or self.lead(at):
            return True
        before, own = self.text(at - 1, at)[-1:], self.text(at, at + 1)[:1]
        return own.isalnum() and not before.isalnum() and before != _PART_OF_A_CHARACTER


def _rows(batch: Batch) -> list[_Row]:
    tokens, anchors = batch.to_rows()
    rows: list[list[_Tagged]] = [[(token, set()) for token in row] for row in tokens]
    for name, positions in anchors.items():
        for row, chosen in zip(rows, positions, strict=True):
            for position in chosen:
                row[position][1].add(name)
    return [_Row(row, batch.tokenizer) for row in rows]


def _pieces(batch: Batch, anchor: AnchorLike) -> list[list[list[int]]]:
    """The anchor's runs of consecutive positions, for each row."""
    rows = ragged(batch.real.cumsum(-1) - 1, batch.mask(anchor))
    return [
        [[p for _, p in run] for _, run in groupby(enumerate(row), lambda pair: pair[1] - pair[0])]
        for row in rows
    ]


def _splice_row(
    row: _Row, targets: list[list[int]], donor: _Row, sources: list[list[int]]
) -> list[_Tagged]:
    if len(sources) != len(targets):
        pool = [position for piece in sources for position in piece]
        fits = len(pool) == sum(map(len, targets))
        sizes = [len(piece) for piece in targets] if fits else [len(pool), *[0] * len(targets)]
        remaining = iter(pool)
        sources = [list(islice(remaining, size)) for size in sizes[: len(targets)]]
    tokens = list(row.tokens)
    for target, source in reversed(list(zip(targets, sources, strict=True))):
        shared = set.intersection(*(row.tokens[position][1] for position in target))
        start, new = _fitted(row, target[0], donor, source) if source else (target[0], [])
        tokens[start : target[-1] + 1] = [
            # A space that stands alone is in no word's anchor, as in a row from `encode`.
            (token, names | shared if names is not None else shared & row.tokens[start - 1][1])
            for token, names in new
        ]
    return tokens


def _fitted(
    row: _Row, at: int, donor: _Row, source: list[int]
) -> tuple[int, list[tuple[int, set[str] | None]]]:
    """Where a donor's piece goes, and its tokens with the leading character of that place."""
    piece: list[tuple[int, set[str] | None]] = [donor.tokens[position] for position in source]
    wanted, brought = row.lead(at), donor.lead(source[0])
    at_an_edge = row.follows_template(at) or donor.follows_template(source[0])
    if wanted == brought or not (
        at_an_edge or (row.starts_word(at) and donor.starts_word(source[0]))
    ):
        return at, piece
    if brought == " " and not wanted and at > 0 and row.text(at - 1, at) == " ":
        return at - 1, piece
    names = piece[0][1]
    alike = takewhile(
        lambda p: p[1] - p[0] == source[0] and donor.tokens[p[1]][1] == names, enumerate(source)
    )
    length = len(list(alike))
    text = donor.text(source[0], source[0] + length)[len(brought) :]
    if _PART_OF_A_CHARACTER in text:
        length, text = 0, ""
    found = Tokenizer(row.tokenizer).inside(wanted + text)
    alone = [end <= len(wanted) for _, end in found.spans]
    new = [(token, None if lone else names) for token, lone in zip(found.ids, alone, strict=True)]
    return at, new + piece[length:]
