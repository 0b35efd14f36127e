"""Tokens with their anchors: coloured, as HTML for Jupyter, and underlined, for a terminal."""

from collections.abc import Iterator
from html import escape
from itertools import cycle, groupby
from shutil import get_terminal_size
from typing import Any, TypeAlias
from unicodedata import category, east_asian_width

from anchorlens.tokens.tokenizing import decode

#: A token's text, and the names of its anchors.
_Cell: TypeAlias = tuple[str, list[str]]

#: As many rows as fit on a screen.
MAX_ROWS = 12
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#0072b2", "#d55e00", "#f0e442")
# A terminal is given no more rows once it has this many lines, and a longer row than this loses
# the middle of its longest stretches in which no anchor starts or ends.
_MAX_LINES, _MAX_TOKENS = 40, 60
# The tokens that are kept on each side of such a cut.
_KEPT = 4
# Narrower terminals wrap the lines themselves.
_NARROWEST = 30


def token_text(tokenizer: Any, token: int) -> str:
    """A token's text, with the space that it starts with. Without a tokenizer, its id."""
    if tokenizer is None:
        return str(token)
    text = decode(tokenizer, [token])
    # SentencePiece drops the space at the start of a text.
    spaced = str(tokenizer.convert_ids_to_tokens(token)).startswith("▁")
    return f" {text}" if spaced and not text.startswith(" ") else text


def escaped(text: str) -> str:
    """Text with its control characters and invisible ones written out, as Python writes them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def batch_text(
    tokens: list[list[int]],
    anchors: dict[str, list[list[int]]],
    tokenizer: Any,
    numbers: list[int],
    n_rows: int,
) -> str:
    """Each row's tokens between bars, over a line for each anchor that marks its own with ^."""
    lines, shown = list[str](), 0
    while shown < len(tokens) and len(lines) < _MAX_LINES:
        names = [
            [escaped(name) for name, at in anchors.items() if position in at[shown]]
            for position in range(len(tokens[shown]))
        ]
        texts = [escaped(token_text(tokenizer, token)) for token in tokens[shown]]
        cells = _shortened(list(zip(texts, names, strict=True)))
        lines += _row_lines(f"row {numbers[shown]}", cells, list(map(escaped, anchors)))
        shown += 1
    if left := n_rows - shown:
        lines += ["", f"… and {left} more {'row' if left == 1 else 'rows'}"]
    return "\n".join(lines)


def _shortened(cells: list[_Cell]) -> list[_Cell]:
    stretches = [list(stretch) for _, stretch in groupby(cells, key=lambda cell: cell[1])]
    for stretch in sorted(stretches, key=len, reverse=True):
        if sum(map(len, stretches)) > _MAX_TOKENS and len(stretch) > 3 * _KEPT:
            stretch[_KEPT:-_KEPT] = [(f" … {len(stretch) - 2 * _KEPT} tokens … ", stretch[0][1])]
    cells = [cell for stretch in stretches for cell in stretch]
    # Anchors of many scattered tokens leave no long stretch to cut.
    return cells if len(cells) <= 4 * _MAX_TOKENS else [*cells[: 4 * _MAX_TOKENS], (" … ", [])]


def _row_lines(heading: str, cells: list[_Cell], anchors: list[str]) -> Iterator[str]:
    margin = max(map(_width, [heading, *anchors])) + 1
    room = max(get_terminal_size().columns - margin - 1, _NARROWEST)
    parts, used = list[list[_Cell]]([[]]), 0
    for text, names in cells:
        if used and used + _width(text) + 1 > room:
            parts.append([])
            used = 0
        parts[-1].append((text, names))
        used += _width(text) + 1
    yield ""
    for part in parts:
        yield f"{heading if part is parts[0] else '':{margin}}|{'|'.join(t for t, _ in part)}|"
        for name in anchors:
            marks = [("^" if name in names else " ") * _width(text) for text, names in part]
            if line := " ".join(marks).rstrip():
                yield f"{name}{' ' * (margin - _width(name))} {line}"


def _width(text: str) -> int:
    """The columns that text takes: two for a Chinese character, and none for an accent."""
    spacing = (letter for letter in text if category(letter) not in ("Mn", "Me"))
    return sum(2 if east_asian_width(letter) in "WF" else 1 for letter in spacing)


def batch_html(
    tokens: list[list[int]], anchors: dict[str, list[list[int]]], tokenizer: Any, n_rows: int
) -> str:
    """A legend, then a paragraph for each row. Hovering over a token names all its anchors."""
    colours = dict(zip(anchors, cycle(_COLOURS)))
    # Where anchors overlap, the one with the fewest tokens gives the colour.
    narrowest = sorted(anchors, key=lambda name: sum(map(len, anchors[name])))
    lines = [" ".join(_highlighted(name, colours[name], name) for name in anchors)]
    for row, ids in enumerate(tokens):
        pieces = []
        for position, token in enumerate(ids):
            names = [name for name in narrowest if position in anchors[name][row]]
            text = tokenizer.decode([token]) if tokenizer is not None else f" {token}"
            colour = colours[names[0]] if names else None
            pieces.append(
                _highlighted(text.replace("\n", "↵"), colour, f"{position}: {', '.join(names)}")
            )
        lines.append("".join(pieces))
    if n_rows > len(tokens):
        lines.append(f"… and {n_rows - len(tokens)} more rows")
    body = "".join(f'<p style="margin:.5em 0">{line}</p>' for line in lines)
    style = "font-family:monospace;white-space:pre-wrap;line-height:1.7"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{body}</div>'


def _highlighted(text: str, colour: str | None, title: str) -> str:
    style = f"background:{colour}55;border-bottom:2px solid {colour}" if colour else "opacity:.6"
    return f'<span title="{escape(title)}" style="margin-right:1px;{style}">{escape(text)}</span>'
