"""The figure of a sweep."""

import pandas as pd
import plotly.graph_objects as go

from anchorlens.arguments import flag, instance
from anchorlens.curves import EffectCurve
from anchorlens.errors import AnchorlensError
from anchorlens.plots import marks
from anchorlens.plots.canvas import (
    CELLS,
    Panel,
    Spec,
    axis,
    compose,
    named_ticks,
    to_figure,
    whole_ticks,
)
from anchorlens.plots.style import PALETTE, Stroke, plain

_DIGITS = ".3~g"


def plot_curve(curve: EffectCurve, *, lines: bool = False) -> go.Figure:
    """The mean effect of a sweep.

    Args:
        curve: A sweep by layer gives a line with its 95% band. One by anchor and layer, or by
            layer and head, gives a heat map on a scale that is centred on zero.
        lines: Draw a sweep over anchors as one line for each anchor instead.
    """
    instance(curve, "curve", EffectCurve, "Pass one result of sweep or attribute.")
    if flag(lines, "lines") and "head" in curve.axes:
        raise AnchorlensError("A sweep by head is drawn as a heat map. Leave out lines=True.")
    table = curve.summary()
    title = f"{curve.title} (estimate)" if curve.estimate else curve.title
    if "head" in curve.axes:
        return to_figure(_by_head(table, title, curve.label))
    if "anchor" in curve.axes and not lines:
        return to_figure(_by_anchor(table, title, curve.label))
    return to_figure(_by_layer(table, title, curve.label))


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
