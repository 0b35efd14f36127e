"""Traces from rows that hold a `value`, its 95% interval `low` to `high`, and a count `n`."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool
from numpy.typing import ArrayLike

from anchorlens.drawing.canvas import Spec, values
from anchorlens.drawing.style import DIVERGING, Stroke, translucent


def hover(rows: pd.DataFrame, heading: str, value: str, digits: str, *more: str) -> Spec:
    """The label of each point. Columns named in `more` follow as `%{customdata[3]}` and so on."""
    interval = f"95%: %{{customdata[0]:{digits}}} to %{{customdata[1]:{digits}}}, "
    bare, full = (
        f"{heading}<br><b>%{{{value}:{digits}}}</b> ({part}n = %{{customdata[2]:,}})<extra></extra>"
        for part in ("", interval)
    )
    known = _has_interval(rows)
    template: str | list[str] = full if known.any() else bare
    if known.any() and not known[rows["value"].notna()].all():
        template = [full if has else bare for has in known]
    return {
        "customdata": values(np.column_stack([rows[c] for c in ("low", "high", "n", *more)])),
        "hovertemplate": template,
    }


def _has_interval(rows: pd.DataFrame) -> Bool[np.ndarray, " point"]:
    """A single row has no spread, whatever a formula makes of it."""
    ends = rows[["low", "high"]].to_numpy(float)
    return np.isfinite(ends).all(1) & (rows["n"].to_numpy() != 1)


def line(x: ArrayLike, y: ArrayLike, colour: str, stroke: Stroke, marker: float = 4) -> Spec:
    """A line with a gap wherever `y` is NaN. Its markers keep a point between two gaps visible."""
    return {
        "type": "scatter",
        "mode": "lines+markers" if marker else "lines",
        "x": values(x),
        "y": values(y),
        "connectgaps": False,
        "line": {"color": colour, "dash": stroke.dash, "width": 1.4 if stroke.ink else 1.9},
        "marker": {"symbol": stroke.symbol, "size": marker, "opacity": 1, "line": {"width": 0}},
    }


def band(x: ArrayLike, rows: pd.DataFrame, colour: str) -> Spec:
    """The shaded interval around a line: one closed shape for each stretch without a gap."""
    x, low, high = np.asarray(x, float), rows["low"].to_numpy(float), rows["high"].to_numpy(float)
    known = np.flatnonzero(_has_interval(rows))
    runs = np.split(known, np.flatnonzero(np.diff(known) > 1) + 1)
    return {
        "type": "scatter",
        "mode": "lines",
        "x": values(np.concatenate([[*x[run], *x[run[::-1]], np.nan] for run in runs])[:-1]),
        "y": values(np.concatenate([[*high[run], *low[run[::-1]], np.nan] for run in runs])[:-1]),
        "fill": "toself",
        "fillcolor": translucent(colour, 0.11),
        "line": {"width": 0},
        "hoverinfo": "skip",
    }


def bars(x: ArrayLike, y: ArrayLike, colour: str, stroke: Stroke) -> Spec:
    """Bars that are filled where a line would be solid, and hatched where it would be dashed."""
    hatching = {"shape": "/", "fgcolor": colour, "bgcolor": "white", "size": 5, "solidity": 0.25}
    marker: Spec = {"color": colour, "line": {"color": colour, "width": 1}}
    if stroke.dash != "solid":
        marker["pattern"] = hatching
    return {"type": "bar", "x": values(x), "y": values(y), "marker": marker}


def whiskers(y: ArrayLike, rows: pd.DataFrame, colour: str) -> Spec:
    """A dot for each row, on a horizontal line that spans its interval."""
    return {
        "type": "scatter",
        "mode": "markers",
        "x": values(rows["value"]),
        "y": values(y),
        "marker": {"color": colour, "size": 7},
        "error_x": {
            "array": values(rows["high"] - rows["value"]),
            "arrayminus": values(rows["value"] - rows["low"]),
            "color": translucent(colour, 0.55),
            "thickness": 1.5,
            "width": 0,
        },
    }


def dots(x: ArrayLike, rows: pd.DataFrame, colour: str) -> Spec:
    """As `whiskers`, on vertical lines."""
    trace = whiskers(x, rows, colour)
    trace["error_y"] = trace.pop("error_x")
    return trace | {"x": trace["y"], "y": trace["x"]}


def heatmap(x: ArrayLike, y: ArrayLike, rows: pd.DataFrame, label: Spec) -> Spec:
    """One cell for each row, on the figure's colour axis. `label` comes from `hover`."""
    (xs, across), (ys, down) = (np.unique(np.asarray(v), return_inverse=True) for v in (x, y))

    def grid(cells: ArrayLike) -> list[Any]:
        cells = np.asarray(cells, object)
        full = np.full((len(ys), len(xs), *cells.shape[1:]), None)
        full[down, across] = cells
        return values(full)

    template = label["hovertemplate"]
    return {
        "type": "heatmap",
        "x": values(xs),
        "y": values(ys),
        "z": grid(rows["value"]),
        "coloraxis": "coloraxis",
        "xgap": 1,
        "ygap": 1,
        "hoverongaps": False,
        "hovertemplate": template if isinstance(template, str) else grid(template),
        "customdata": grid(label["customdata"]),
    }


def colour_bar(title: str) -> Spec:
    """A slim scale beside the heat maps."""
    label = {"text": title, "side": "right", "font": {"size": 12}}
    return {"title": label, "thickness": 10, "outlinewidth": 0}


def diverging(title: str) -> Spec:
    """A colour axis that is neutral at zero and reaches equally far on both sides."""
    return {"colorscale": DIVERGING, "cmid": 0, "colorbar": colour_bar(title)}
