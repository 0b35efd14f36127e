"""Tokens coloured by anchor, as HTML for Jupyter."""

from html import escape
from itertools import cycle
from typing import Any

#: As many rows as fit on a screen.
MAX_ROWS = 12
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#0072b2", "#d55e00", "#f0e442")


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
