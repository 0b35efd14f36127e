"""The figure of a sweep, from a table with a column for each axis.

The last axes make a line or a heat map, and each value of the others gets a panel.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import sample_colorscale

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
from anchorlens.drawing.style import DASHES, DOTS, ORDERED, PALETTE, Stroke, plain
from anchorlens.errors import AnchorlensError
from anchorlens.tokens.display import escaped

_DIGITS = ".3~g"
# The axes that count the model's parts. Any other comes from a dict, or is the position.
_PARTS = ("layer", "head", "read_head", "feature")
# More panels than a deep model has layers are neither readable nor quick to draw.
_MOST_PANELS = 96
# The bands of more lines than this would hide each other. Their hover labels still give them.
_MOST_BANDS = len(PALETTE)
# Positive strengths that span this ratio or more would crowd at one end of a linear axis.
_LOG_RATIO = 30
# Dots at one tick are set side by side, over this share of the way to the next.
_SPREAD = 0.5
_LONGEST_TOKEN = 24  # characters


def draw_effects(
    table: pd.DataFrame,
    axes: Sequence[str],
    title: str,
    label: str,
    lines: bool = False,
    x: str | None = None,
) -> go.Figure:
    """A figure of mean effects along `axes`, and by `group` if the table has that column.

    With `lines` or `x`, it has lines along `x` in place of a heat map.
    """
    groups = ["group"] if "group" in table else []
    # Groups are easiest to compare as lines, which suit a few edits but not positions or heads.
    by_edit = len(axes) == 2 and axes[0] not in ("position", *_PARTS) and axes[1] == "layer"
    if lines or x or len(axes) == 1 or (groups and by_edit):
        x = x or ("layer" if "layer" in axes else axes[-1])
        others = [*(name for name in axes if name != x), *groups]
        return to_figure(_lines(table, title, label, others[:-1], others[-1:], x))
    return to_figure(_maps(table, title, label, [*axes[:-2], *groups], *axes[-2:]))


def _lines(
    table: pd.DataFrame, title: str, label: str, panels: list[str], series: list[str], x: str
) -> Spec:
    """`series` is the column that has a line for each of its values, if there is one."""
    styles, drawn = _styles(table, series), []
    for heading, part in _panels(table, panels):
        places, settings = _axis(part, x)
        traces = []
        for key, rows in _split(part.assign(_x=places).sort_values("_x", kind="stable"), series):
            rank, colour, stroke = styles[key]
            name = plain(_name(rows, series[0])) if series else ""
            group = {"legendgroup": str(rank), "legendrank": rank}
            hover = marks.hover(rows, f"{name} {_pointer(part, x, 'x')}".strip(), "y", _DIGITS)
            line = marks.line(rows["_x"], rows["value"], colour, stroke, marker=5)
            if _is_text(part[x]) or x in _PARTS[1:]:  # Neighbours have nothing in common.
                shift = _SPREAD * (rank - (len(styles) - 1) / 2) / len(styles)
                line = marks.dots(rows["_x"] + shift, rows, colour)
                hover = marks.hover(rows, f"{name} %{{text}}".strip(), "y", _DIGITS)
                hover["text"] = [plain(_name(one, x)) for _, one in _split(rows, [x])]
            elif len(styles) <= _MOST_BANDS:
                traces.append(marks.band(rows["_x"], rows, colour) | group)
            traces.append(line | hover | group | ({"name": name} if series else {}))
        drawn.append(Panel(heading, traces, guide={"y0": 0, "y1": 0}, x=settings))
    return compose(drawn, table, title=title, x={}, y=axis(label), height=300)


def _maps(table: pd.DataFrame, title: str, label: str, panels: list[str], y: str, x: str) -> Spec:
    """The axis `y` runs down the page, unless it holds strengths."""
    drawn, quantity = [], y not in ("position", *_PARTS) and not _is_text(table[y])
    for heading, rows in _panels(table, panels):
        (across, x_axis), (down, y_axis) = _axis(rows, x), _axis(rows, y)
        place = f"{_pointer(rows, y, 'y')}, {_pointer(rows, x, 'x')}"
        cells = marks.heatmap(across, down, rows, marks.hover(rows, place, "z", _DIGITS))
        y_axis |= {} if quantity else {"autorange": "reversed"}
        drawn.append(Panel(heading, [cells], x=x_axis | CELLS, y=y_axis | CELLS))
    count = table[y].nunique()
    if y == "position" or _is_text(table[y]):  # Every row has a label.
        height = max(200, (18 if y == "position" else 36) * count)
    else:
        height = min(640, max(300, 14 * count))
    colours = marks.diverging(plain(label))
    return compose(drawn, table, title=title, x={}, y={}, height=height, coloraxis=colours)


def _panels(table: pd.DataFrame, columns: list[str]) -> Iterator[tuple[list[str], pd.DataFrame]]:
    """The title and the rows of each panel."""
    if len(parts := _split(table, columns)) > _MOST_PANELS:
        raise AnchorlensError(
            f"This figure would have {len(parts)} panels, one for each {' and '.join(columns)}. "
            "Choose a step first, as in curve.at(layer=3), or use fewer groups."
        )
    for _, rows in parts:
        yield [" · ".join(_name(rows, column) for column in columns)] if columns else [], rows


def _split(table: pd.DataFrame, columns: list[str]) -> list[tuple[object, pd.DataFrame]]:
    return list(table.groupby(columns, sort=False)) if columns else [((), table)]


def _styles(table: pd.DataFrame, series: list[str]) -> dict[object, tuple[int, str, Stroke]]:
    """The place in the legend, the colour and the dash of each line. Numbers get a colour scale."""
    keys = [key for key, _ in _split(table, series)]
    if series and series != ["group"] and not _is_text(table[series[0]]):
        scale = sample_colorscale(ORDERED, np.linspace(0, 1, len(keys)), colortype="tuple")
        colours = ["#" + bytes(round(255 * part) for part in rgb).hex() for rgb in scale]
        return {key: (i, colours[i], Stroke("")) for i, key in enumerate(sorted(keys))}  # type: ignore[type-var]
    dashes, n = ("solid", DASHES, DOTS), len(PALETTE)
    return {
        key: (i, PALETTE[i % n], Stroke("", dashes[i // n % len(dashes)]))
        for i, key in enumerate(keys)
    }


def _axis(rows: pd.DataFrame, name: str) -> tuple[pd.Series, Spec]:
    """Where each row is along an axis, and the axis's settings."""
    values, title = rows[name], (name[0].upper() + name[1:]).replace("_", " ")
    if _is_text(values):
        places, names = pd.factorize(values)
        return pd.Series(places, rows.index), named_ticks(list(names))
    if name == "position" and "token" in rows:
        names = [_position(part) for _, part in rows.groupby(name)]
        return values, axis(title, **named_ticks(names))
    if name in _PARTS:
        return values, axis(title, **whole_ticks(values))
    if values.min() > 0 and values.max() >= _LOG_RATIO * values.min():
        ticks = {"tickvals": sorted(set(values.tolist())), "tickformat": _DIGITS}
        return values, axis(title, type="log", **ticks)
    return values, axis(title, type="linear")


def _name(rows: pd.DataFrame, column: str) -> str:
    """What these rows are called in a legend or a title, if they share a value of the column."""
    value = rows[column].iat[0]
    if column == "position" and "token" in rows:
        return _position(rows)
    if column == "group" or _is_text(rows[column]):
        return str(value)
    return f"{column.replace('_', ' ')} {value:g}"


def _position(rows: pd.DataFrame) -> str:
    """A position's number, and its token if the rows agree on that."""
    tokens = set(rows["token"]) - {""}
    text = escaped(tokens.pop()).replace(" ", "␣") if len(tokens) == 1 else ""
    text = text if len(text) <= _LONGEST_TOKEN else f"{text[: _LONGEST_TOKEN - 1]}…"
    return f"{text} ({rows['position'].iat[0]})" if text else f"({rows['position'].iat[0]})"


def _pointer(rows: pd.DataFrame, name: str, side: str) -> str:
    """The part of a hover label that says where along an axis the pointer is."""
    labelled = _is_text(rows[name]) or (name == "position" and "token" in rows)
    return f"%{{{side}}}" if labelled else f"{plain(name.replace('_', ' '))} %{{{side}}}"


def _is_text(values: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(values)
