"""Panels laid out on a grid, with shared axes and one legend.

Figures are put together as plain dictionaries in Plotly's schema, because a report holds hundreds
and Plotly's objects take a hundred times as long to build. `to_figure` validates one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from anchorlens.drawing.style import RULE, TEMPLATE, plain

Spec = dict[str, Any]

CELLS = {"showgrid": False, "showline": False, "ticks": ""}  # the axes of a heat map
MOST_COLUMNS = 4  # More panels in a row would each be too narrow to read on a laptop.
_TITLE_ROOM, _AXIS_ROOM, _TITLE_LINE, _LEGEND_LINE = 40, 62, 18, 21  # pixels
_GAP = 0.09  # between panels, as a share of a column
_LABELLED_GAP, _LABELLED_COLUMNS = 0.5, 2  # where each panel has its own labels on the left


@dataclass(frozen=True)
class Panel:
    """One pair of axes: the lines of its title, its traces, and a reference line, if any.

    `x` and `y` are settings of its own axes, which add to those of the figure.
    """

    title: Sequence[str]
    traces: Sequence[Spec]
    guide: Spec | None = None
    x: Spec = field(default_factory=dict)
    y: Spec = field(default_factory=dict)


def compose(
    panels: Sequence[Panel],
    table: pd.DataFrame,
    *,
    title: str,
    x: Spec,
    y: Spec,
    columns: int = MOST_COLUMNS,
    height: int = 250,
    shared: bool = True,
    **layout: Any,
) -> Spec:
    """Arrange panels in rows.

    Args:
        panels: In reading order.
        table: The data behind them, which the figure keeps for `to_frame`.
        title: The figure's title, as typed.
        x: The settings of every x axis.
        y: The settings of every y axis.
        columns: The most panels in a row.
        height: The height of one panel's plotting area, in pixels.
        shared: Whether all panels have the same y range.
        **layout: Further entries of Plotly's layout.
    """
    # Panels whose rows have other labels cannot share them, and each needs room for its own.
    alike = all(panel.y == panels[0].y for panel in panels)
    columns = min(columns if alike else _LABELLED_COLUMNS, len(panels))
    data = [trace for i, panel in enumerate(panels) for trace in _placed(panel, i)]
    entries = _name_once(data)
    for i, panel in enumerate(panels):
        follows = shared and alike and i > 0
        layout[f"xaxis{_suffix(i)}"] = x | panel.x
        layout[f"yaxis{_suffix(i)}"] = _y_axis(y | panel.y, follows, leftmost=i % columns == 0)
    layout |= _frame(panels, columns, height, entries, _GAP if alike else _LABELLED_GAP) | {
        "title": {"text": plain(title), "y": 1, "yanchor": "top", "pad": {"t": 16}},
        "annotations": [_heading(panel, i) for i, panel in enumerate(panels) if panel.title],
        "shapes": [_guide(panel.guide, i) for i, panel in enumerate(panels) if panel.guide],
        "meta": {
            "table": {name: values(column) for name, column in table.items()},
            "title_room": _TITLE_ROOM,  # A page that has its own heading takes this away.
        },
    }
    return {"data": data, "layout": layout}


def add_subtitle(spec: Spec, text: str) -> None:
    """Put a smaller line under the title of a figure from `compose`, and make room for it."""
    layout = spec["layout"]
    layout["title"]["subtitle"] = {"text": plain(text)}
    layout["height"] += _TITLE_LINE
    layout["margin"]["t"] += _TITLE_LINE
    layout["meta"]["title_room"] += _TITLE_LINE


def to_figure(spec: Spec) -> go.Figure:
    """Returns an ordinary Plotly figure in the project's style, from the `spec` of one.

    Example:
        >>> figure = al.plots.to_figure({"data": [{"y": [1, 3, 2]}], "layout": {}})
        >>> figure.layout.template.layout.plot_bgcolor
        'white'
    """
    return go.Figure(spec["data"], {**spec["layout"], "template": TEMPLATE})


def axis(title: str, **settings: Any) -> Spec:
    """The settings of an axis with this title."""
    return {"title": {"text": plain(title)}, **settings}


def named_ticks(names: Sequence[object]) -> Spec:
    """Axis settings that write names at 0, 1, 2..., so that "1984" is not taken for a number."""
    return {"tickvals": list(range(len(names))), "ticktext": [plain(name) for name in names]}


def whole_ticks(numbers: pd.Series) -> Spec:
    """Axis settings for layers or heads, which keep a short axis from being labelled in halves."""
    return {"dtick": 1} if numbers.max() - numbers.min() <= 12 else {}


def values(array: ArrayLike) -> list[Any]:
    """Nested lists with None for NaN, which is how both JSON and Plotly mark a gap."""
    array = np.asarray(array)
    return np.where(pd.isna(array), np.array(None), array).tolist()


def _suffix(index: int) -> str:
    return str(index + 1) if index else ""


def _placed(panel: Panel, index: int) -> list[Spec]:
    axes = {"xaxis": f"x{_suffix(index)}", "yaxis": f"y{_suffix(index)}"}
    bands_first = sorted(panel.traces, key=lambda trace: "fill" not in trace)
    return [trace | axes for trace in bands_first]


def _name_once(traces: list[Spec]) -> int:
    """Give each name one entry in the legend, however many panels hold it, and count them."""
    first = {trace["name"]: trace for trace in reversed(traces) if "name" in trace}
    for trace in traces:
        trace["showlegend"] = first.get(trace.get("name")) is trace
    return len(first)


def _y_axis(settings: Spec, follows: bool, leftmost: bool) -> Spec:
    settings = settings | ({"matches": "y"} if follows else {})
    return settings if leftmost else settings | {"title": None, "showticklabels": not follows}


def _frame(panels: Sequence[Panel], columns: int, height: int, entries: int, xgap: float) -> Spec:
    rows = ceil(len(panels) / columns)
    heading = _TITLE_LINE * max(len(panel.title) for panel in panels) + 8
    gap = _AXIS_ROOM + heading
    legend = _LEGEND_LINE * ceil(entries / 4) + 10 * bool(entries)
    grid = {"rows": rows, "columns": columns, "xgap": xgap, "ygap": gap / (gap + height)}
    return {
        "grid": {**grid, "pattern": "independent"},
        "height": _TITLE_ROOM + rows * (gap + height) + legend,
        "margin": {"l": 10, "r": 12, "t": _TITLE_ROOM + 4 + heading, "b": 10},
        "showlegend": entries > 0,
        "legend": {
            "orientation": "h",
            "x": 0.5,
            "xanchor": "center",
            "y": 0,
            "yanchor": "bottom",
            "xref": "container",
            "yref": "container",
            "itemwidth": 36,
            "tracegroupgap": 4,
        },
    }


def _heading(panel: Panel, index: int) -> Spec:
    return {
        "text": "<br>".join(plain(line) for line in panel.title),
        "x": 0.5,
        "y": 1,
        "xref": f"x{_suffix(index)} domain",
        "yref": f"y{_suffix(index)} domain",
        "yanchor": "bottom",
        "yshift": 3,
        "showarrow": False,
        "font": {"size": 12.5},
    }


def _guide(ends: Spec, index: int) -> Spec:
    """A reference line. Along an axis for which it names no ends, it spans the panel."""
    line: Spec = {"type": "line", "layer": "below", "line": {"color": RULE, "width": 1}}
    for side in "xy":
        whole = f"{side}0" not in ends
        line |= {f"{side}ref": side + _suffix(index) + (" domain" if whole else "")}
        line |= {f"{side}0": 0, f"{side}1": 1}
    return line | ends
