"""Token patching: edits to a batch's input rather than to its activations."""

import re
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from anchorlens.tokens.anchors import AnchorLike
from anchorlens.tokens.batch import Batch, ragged, require_same_rows
from anchorlens.tokens.tokenizing import Tokenizer, decode

# The anchors of `encode` whose text comes directly after text of the template.
_USER_TEXTS = ("context", "question", "answer")
# A token that holds only some bytes of a character is decoded as this.
_PARTIAL_CHARACTER = "\ufffd"
_SPACE_OR_PUNCTUATION = re.compile(rf" |[^\w\s{_PARTIAL_CHARACTER}](?=\w)")

#: A token, with the names of the anchors that cover it.
_TaggedToken: TypeAlias = tuple[int, set[str]]


def splice(
    batch: Batch, anchor: AnchorLike, donor: Batch, donor_anchor: AnchorLike | None = None
) -> Batch:
    """Token patching: swap an anchor's tokens for the donor's, row for row.

    Rows may grow or shrink, and every anchor moves with its tokens. Where both sides have the
    same number of tokens, or of separate pieces, those are swapped one for one. Otherwise the
    donor's tokens all go where the first piece was. New tokens belong to each anchor that covered
    the piece that they replace, or that covers them in the donor.

    A word's first token holds the space before it. At the start of a question it may hold a
    punctuation mark of the template instead. Each row keeps its own space or mark, so where the
    two rows differ in this, the donor's word is tokenised again.

    Args:
        batch: The rows to change.
        anchor: The tokens to take out.
        donor: As many rows as `batch`.
        donor_anchor: The donor's tokens to put in; by default `anchor`.

    Returns:
        A new batch, padded on the right.

    Raises:
        AnchorlensError: If the numbers of rows differ, or an anchor is empty in some row.

    Example:
        >>> swapped = al.splice(batch[0], "subject", batch[2])
        >>> model.tokenizer.decode(swapped.tokens[0, 1:])
        'The capital of New Zealand is Lima'
    """
    require_same_rows(batch, donor)
    targets = _runs(batch, anchor)
    sources = _runs(donor, anchor if donor_anchor is None else donor_anchor)
    rows = list(map(_splice_row, _tagged_rows(batch), targets, _tagged_rows(donor), sources))
    anchors = {
        name: [[i for i, (_, names) in enumerate(row) if name in names] for row in rows]
        for name in batch.anchors
    }
    tokens = [[token for token, _ in row] for row in rows]
    spliced = Batch.from_rows(tokens, anchors, batch.tokenizer)
    return spliced.numbered(batch.rows).to(batch.tokens.device)


def starts_with_a_mark(batch: Batch, anchor: str) -> list[bool]:
    """Whether an anchor's first token holds a mark of the template, as Llama 3's ":The" does."""
    rows = zip(_tagged_rows(batch), _runs(batch, anchor), strict=True)
    return [bool(row.prefix(runs[0][0]).strip()) for row, runs in rows]


@dataclass(frozen=True)
class _TaggedRow:
    tokens: list[_TaggedToken]
    tokenizer: Any

    def names(self, at: int) -> set[str]:
        """The anchors that cover a token."""
        return self.tokens[at][1]

    def text(self, start: int, end: int) -> str:
        """The text of some tokens; empty without a tokenizer."""
        if self.tokenizer is None:
            return ""
        # The token before is decoded too, since SentencePiece drops a space at the start of a text.
        before = [self.tokens[start - 1][0]] if start else []
        ids = before + [token for token, _ in self.tokens[start:end]]
        return decode(self.tokenizer, ids)[len(decode(self.tokenizer, before)) :]

    def follows_template(self, at: int) -> bool:
        """Whether a token is the first of a question, a passage or an answer."""
        return at > 0 and not (self.names(at) - self.names(at - 1)).isdisjoint(_USER_TEXTS)

    def prefix(self, at: int) -> str:
        """The space, or the template's punctuation mark, that a token has before its word."""
        found = _SPACE_OR_PUNCTUATION.match(self.text(at, at + 1))
        return found[0] if found and (found[0] == " " or self.follows_template(at)) else ""

    def starts_word(self, at: int) -> bool:
        """Whether a token is the first of a word."""
        if at == 0 or self.follows_template(at) or self.prefix(at):
            return True
        before, own = self.text(at - 1, at)[-1:], self.text(at, at + 1)[:1]
        return own.isalnum() and not before.isalnum() and before != _PARTIAL_CHARACTER


def _tagged_rows(batch: Batch) -> list[_TaggedRow]:
    tokens, anchors = batch.to_rows()
    rows = [_TaggedRow([(token, set()) for token in row], batch.tokenizer) for row in tokens]
    for name, positions in anchors.items():
        for row, chosen in zip(rows, positions, strict=True):
            for position in chosen:
                row.names(position).add(name)
    return rows


def _runs(batch: Batch, anchor: AnchorLike) -> list[list[list[int]]]:
    """The anchor's runs of consecutive positions, for each row."""
    rows = ragged(batch.real.cumsum(-1) - 1, batch.mask(anchor))
    runs: list[list[list[int]]] = [[] for _ in rows]
    for positions, found in zip(rows, runs, strict=True):
        for position in positions:
            if not found or found[-1][-1] != position - 1:
                found.append([])
            found[-1].append(position)
    return runs


def _splice_row(
    row: _TaggedRow, targets: list[list[int]], donor: _TaggedRow, sources: list[list[int]]
) -> list[_TaggedToken]:
    tokens = list(row.tokens)
    # From the right, so that the positions that are still to come stay valid.
    for target, source in reversed(
        list(zip(targets, _one_for_each(targets, sources), strict=True))
    ):
        start, new = _replacement(row, target, donor, source) if source else (target[0], [])
        tokens[start : target[-1] + 1] = new
    return tokens


def _one_for_each(targets: list[list[int]], sources: list[list[int]]) -> list[list[int]]:
    """The donor's positions, grouped into one list for each run that they replace."""
    if len(sources) == len(targets):
        return sources
    positions = [position for run in sources for position in run]
    if len(positions) != sum(map(len, targets)):
        return [positions, *([] for _ in targets[1:])]
    remaining = iter(positions)
    return [list(islice(remaining, len(run))) for run in targets]


def _replacement(
    row: _TaggedRow, target: list[int], donor: _TaggedRow, source: list[int]
) -> tuple[int, list[_TaggedToken]]:
    """Where the donor's tokens start in the row, and those tokens with the row's own prefix."""
    at, first = target[0], source[0]
    inherited = set.intersection(*map(row.names, target))
    tokens = [(donor.tokens[p][0], donor.names(p) | inherited) for p in source]
    wanted, found = row.prefix(at), donor.prefix(first)
    if wanted == found:
        return at, tokens
    at_template = row.follows_template(at) or donor.follows_template(first)
    if not at_template and not (row.starts_word(at) and donor.starts_word(first)):
        return at, tokens
    # The row's space is a token of its own, and the donor's first token has one built in.
    if found == " " and not wanted and at > 0 and row.text(at - 1, at) == " ":
        return at - 1, tokens

    # Tokenise again, for as long as the donor's tokens are adjacent and have the same anchors.
    length = 0
    for position in source:
        if position != first + length or donor.names(position) != donor.names(first):
            break
        length += 1
    text = donor.text(first, first + length)[len(found) :]
    if _PARTIAL_CHARACTER in text:
        length, text = 0, ""
    again = Tokenizer(row.tokenizer).inside(wanted + text)
    # A prefix that becomes a token of its own is in no word's anchor, as in a row from `encode`.
    prefix_names, word_names = inherited & row.names(at - 1), tokens[0][1]
    new = [
        (token, prefix_names if end <= len(wanted) else word_names)
        for token, (_, end) in zip(again.ids, again.spans, strict=True)
    ]
    return at, new + tokens[length:]
