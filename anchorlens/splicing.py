"""Token patching: edits to a batch's input rather than to its activations."""

import re
from itertools import groupby, islice
from typing import Any

from anchorlens.anchors import AnchorLike
from anchorlens.batch import Batch, ragged, require_same_rows
from anchorlens.tokenizing import Tokenizer, decode


def splice(
    batch: Batch, anchor: AnchorLike, donor: Batch, donor_anchor: AnchorLike | None = None
) -> Batch:
    """Token patching: swap an anchor's tokens for the donor's, row for row.

    Rows may grow or shrink, and every anchor moves with its tokens. Where both sides have the
    same number of tokens, or of separate pieces, those are swapped one for one. Otherwise the
    donor's tokens all go where the first piece was. New tokens belong to each anchor that covered
    the piece that they replace, or that covers them in the donor.

    The first token of a question may hold a character of the template too, usually a space. That
    character stays in its own row.

    Args:
        batch: The rows to change.
        anchor: The tokens to take out.
        donor: As many rows as `batch`.
        donor_anchor: The donor's tokens to put in; by default `anchor`.
    """
    require_same_rows(batch, donor)
    targets = _pieces(batch, anchor)
    sources = _pieces(donor, anchor if donor_anchor is None else donor_anchor)
    sides = zip(_tagged(batch), targets, _tagged(donor), sources, strict=True)
    rows = [_splice_row(*side) for side in sides]
    for row, (start, lead) in enumerate(template_leads(batch)):
        if lead and targets[row][0][0] == start:
            rows[row] = _with_lead(rows[row], start, lead, batch.tokenizer)
    anchors = {
        name: [[i for i, (_, names) in enumerate(row) if name in names] for row in rows]
        for name in batch.anchors
    }
    tokens = [[token for token, _ in row] for row in rows]
    spliced = Batch.from_rows(tokens, anchors, batch.tokenizer)
    return spliced.numbered(batch.rows).to(batch.tokens.device)


def template_leads(batch: Batch) -> list[tuple[int, str]]:
    """The position of each question's first token, and the template's character in it, if any.

    That is the space in " What", or the colon in Llama 3's ":The".
    """
    if "question" not in batch.anchors or batch.tokenizer is None:
        return [(0, "")] * len(batch)
    leads = []
    for tokens, positions in zip(*_question_rows(batch), strict=True):
        start = positions[0] if positions else 0
        found = _LEAD.match(_text_at(tokens, start, start + 1, batch.tokenizer)) if start else None
        leads.append((start, found[0] if found else ""))
    return leads


_LEAD = re.compile(r" |[^\w\s\ufffd](?=\w)")
_Tagged = list[tuple[int, set[str]]]


def _question_rows(batch: Batch) -> tuple[list[list[int]], list[list[int]]]:
    question = batch.mask("question", allow_empty=True)
    return ragged(batch.tokens.cpu(), batch.real), ragged(batch.real.cumsum(-1) - 1, question)


def _text_at(tokens: list[int], start: int, end: int, tokenizer: Any) -> str:
    # After the token before, since SentencePiece drops a space at the start of a text.
    before = decode(tokenizer, tokens[start - 1 : start])
    return decode(tokenizer, tokens[start - 1 : end])[len(before) :]


def _with_lead(row: _Tagged, start: int, lead: str, tokenizer: Any) -> _Tagged:
    """The row with the template's character put back before its question, if it has gone."""
    tokens = [token for token, _ in row]
    text = _text_at(tokens, start, start + 1, tokenizer)
    if text.startswith(lead):
        return row
    # A token that is part of a character cannot be read and tokenised again.
    whole = "\ufffd" not in text
    new = Tokenizer(tokenizer).inside(lead + text * whole).ids
    return [*row[:start], *((token, row[start][1]) for token in new), *row[start + whole :]]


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
