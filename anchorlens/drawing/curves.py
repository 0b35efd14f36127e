"""The figure of a sweep."""

import pandas as pd
import plotly.graph_objects as go

from anchorlens.drawing import marks
from anchorlens.drawing.canvas import (
    CELLS,
    Panel,
    Spec,
    axis,
    compose,
    named_ticks,
    to_figure,
    whole_ticks,
)
from anchorlens.drawing.style import PALETTE, Stroke, plain

_DIGITS = ".3~g"


def draw_effects(table: pd.DataFrame, title: str, label: str, lines: bool = False) -> go.Figure:
    """A figure of mean effects by `layer`, and by `anchor` or `head` if the table has them.

    With `lines`, each anchor is a line and not a row of a heat map.
    """
    if "head" in table:
        return to_figure(_by_head(table, title, label))
    if "anchor" in table and not lines:
        return to_figure(_by_anchor(table, title, label))
    return to_figure(_by_layer(table, title, label))


def _by_layer(table: pd.DataFrame, title: str, label: str) -> Spec:
    traces = []
    groups = table.groupby("anchor", sort=False) if "anchor" in table else [("", table)]
    for i, (anchor, rows) in enumerate(groups):
        colour, group = PALETTE[i % len(PALETTE)], {"legendgroup": str(i)}
        name = {"name": plain(anchor)} if anchor else {}
        line = marks.line(rows["layer"], rows["value"], colour, Stroke(""), marker=5)
        hover = marks.hover(rows, f"{plain(anchor)} layer %{{x}}".strip(), "y", _DIGITS)
        traces += [marks.band(rows["layer"], rows, colour) | group, line | hover | name | group]
    panel = Panel((), traces, guide={"y0": 0, "y1": 0})
    x = axis("Layer", **whole_ticks(table["layer"]))
    return compose([panel], table, title=title, x=x, y=axis(label), height=300)


def _by_anchor(table: pd.DataFrame, title: str, label: str) -> Spec:
    places, anchors = pd.factorize(table["anchor"])
    hover = marks.hover(table, "%{y}, layer %{x}", "z", _DIGITS)
    return compose(
        [Panel((), [marks.heatmap(table["layer"], places, table, hover)])],
        table,
        title=title,
        x=axis("Layer", **whole_ticks(table["layer"]), **CELLS),
        y={**named_ticks(list(anchors)), **CELLS, "autorange": "reversed"},
        height=max(200, 36 * len(anchors)),
        coloraxis=marks.diverging(plain(label)),
    )


def _by_head(table: pd.DataFrame, title: str, label: str) -> Spec:
    """Layers run down the page. A sweep over several anchors has a panel for each."""
    panels = []
    groups = table.groupby("anchor", sort=False) if "anchor" in table else [("", table)]
    for anchor, rows in groups:
        hover = marks.hover(rows, "layer %{y}, head %{x}", "z", _DIGITS)
        cells = marks.heatmap(rows["head"], rows["layer"], rows, hover)
        panels.append(Panel([str(anchor)] if anchor else [], [cells]))
    return compose(
        panels,
        table,
        title=title,
        x=axis("Head", **whole_ticks(table["head"]), **CELLS),
        y=axis("Layer", **whole_ticks(table["layer"]), **CELLS, autorange="reversed"),
        height=min(640, max(300, 14 * table["layer"].nunique())),
        coloraxis=marks.diverging(plain(label)),
    )
