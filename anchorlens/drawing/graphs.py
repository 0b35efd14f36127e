"""The figures of a circuit: its graph, and its faithfulness against its size."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from anchorlens.drawing import marks
from anchorlens.drawing.canvas import Panel, Spec, axis, compose, named_ticks, to_figure, values
from anchorlens.drawing.style import (
    DASHES,
    GREY,
    GRID,
    INK,
    PALETTE,
    RULE,
    Stroke,
    plain,
    translucent,
)

_COLOURS = {"query": PALETTE[1], "key": PALETTE[2], "value": PALETTE[0], "other": GREY}
_LEVEL_HEIGHT, _NODE_WIDTH, _WIDEST_LINK = 36, 62, 7  # pixels
# A link bows to one side, by this many node widths for each level that it passes.
_BOW = {"query": -0.05, "key": 0.1, "value": 0.05, "other": 0.075}
_ALONG = np.linspace(0, 1, 17)
# Nodes move towards their neighbours this many times, which is enough for them to settle.
_ROUNDS = 12


def draw_graph(
    table: pd.DataFrame, nodes: pd.DataFrame, links: pd.DataFrame, title: str
) -> go.Figure:
    """A graph whose links lead upward.

    Args:
        table: The data that the figure keeps.
        nodes: The `id`, `name`, `level` and `column` of each. Columns are drawn in this order.
        links: The `source` and `target` ids of each, and its `kind`, `score` and `label`.
        title: The figure's title, as typed.
    """
    index = {node: i for i, node in enumerate(nodes["id"])}
    source, target = (
        np.array([index[node] for node in links[end]]) for end in ("source", "target")
    )
    y = np.unique(nodes["level"], return_inverse=True)[1]
    x, borders = _spread(nodes, source, target, links["score"].abs().to_numpy())
    strongest = links["score"].abs().max() or 1.0
    traces = [
        _link(link, x[[start, end]], y[[start, end]], strongest)
        for link, start, end in zip(links.to_dict("records"), source, target, strict=True)
    ]
    traces = [*reversed(traces), *_legend(links), *_nodes(nodes["name"], x, y)]
    hidden = {"showgrid": False, "showline": False, "ticks": ""}
    names = named_ticks(nodes["column"].unique()) | {
        "tickvals": values((borders[1:] + borders[:-1]) / 2)
    }
    spec = compose(
        [Panel((), traces)],
        table,
        title=title,
        x=hidden
        | names
        | {"range": [borders[0] - 0.3, borders[-1] + 0.3], "tickfont": {"size": 13}},
        y=hidden | {"showticklabels": False, "range": [-0.6, y.max() + 0.6]},
        height=_LEVEL_HEIGHT * (int(y.max()) + 1),
        width=max(760, int(_NODE_WIDTH * (borders[-1] + 1))),
    )
    rule = {"type": "line", "layer": "below", "yref": "y domain", "y0": 0, "y1": 1}
    spec["layout"]["shapes"] = [
        rule | {"x0": at, "x1": at, "line": {"color": GRID}} for at in borders[1:-1]
    ]
    return to_figure(spec)


def _spread(
    nodes: pd.DataFrame, source: np.ndarray, target: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's x, and the borders of the columns. A level's nodes lie near their neighbours."""
    column = pd.factorize(nodes["column"])[0]
    cells = nodes.groupby([column, "level"]).indices
    widths = [
        max(len(members) for (c, _), members in cells.items() if c == i) + 1
        for i in np.unique(column)
    ]
    borders = np.cumsum([0.0, *widths])
    pull = np.eye(len(nodes)) * (weight.mean() or 1.0)
    np.add.at(pull, (source, target), weight)
    pull = (pull + pull.T) / (pull + pull.T).sum(1, keepdims=True)
    x = np.zeros(len(nodes))
    for _ in range(_ROUNDS):
        wanted = pull @ x
        for (c, level), members in cells.items():
            # A lone head stands aside, so that the links between MLPs do not run through it.
            n_places = len(members) + (
                len(members) % 2 and level % 2 and not nodes["name"][members[0]].isalpha()
            )
            places = borders[c] + widths[c] / 2 + np.arange(n_places) - (n_places - 1) / 2
            to_right = wanted[members].mean() > places.mean()
            places = places[-len(members) :] if to_right else places[: len(members)]
            x[members[np.argsort(wanted[members], kind="stable")]] = places
    return x, borders


def _link(link: dict[Any, Any], x: np.ndarray, y: np.ndarray, strongest: float) -> Spec:
    strength = float(np.sqrt(abs(link["score"]) / strongest))
    bow = _BOW[link["kind"]] * (y[1] - y[0]) * np.sin(np.pi * _ALONG)
    return {
        "type": "scatter",
        "mode": "lines",
        "x": values((x[0] + (x[1] - x[0]) * _ALONG + bow).round(3)),
        "y": values((y[0] + (y[1] - y[0]) * _ALONG).round(3)),
        "line": {
            "color": translucent(_COLOURS[link["kind"]], round(0.3 + 0.55 * strength, 2)),
            "width": max(0.7, _WIDEST_LINK * strength),
            "dash": DASHES if link["score"] > 0 else "solid",
        },
        "legendgroup": link["kind"],
        "hovertemplate": f"{plain(link['label'])}<br><b>{link['score']:+.3g}</b><extra></extra>",
    }


def _legend(links: pd.DataFrame) -> list[Spec]:
    """An entry for each kind of link, which hides those links, and two that explain the dashes."""
    empty = {"type": "scatter", "mode": "lines", "x": [None], "y": [None]}
    kinds = [
        empty
        | {"name": f"to a {kind}" if kind != "other" else "to an MLP or the readout"}
        | {"legendgroup": kind, "line": {"color": colour, "width": 3}}
        for kind, colour in _COLOURS.items()
        if (links["kind"] == kind).any()
    ]
    signs = {"raises the readout": "solid", "lowers it": DASHES}
    return kinds + [
        empty
        | {"name": name, "legendgroup": name, "line": {"color": INK, "dash": dash, "width": 1.5}}
        for name, dash in signs.items()
    ]


def _nodes(names: pd.Series, x: np.ndarray, y: np.ndarray) -> list[Spec]:
    return [
        {
            "type": "scatter",
            "mode": "markers+text",
            "x": values(x),
            "y": values(y),
            "text": [plain(name) for name in names],
            "textfont": {"size": 9.5},
            "marker": {
                "symbol": "circle",
                "size": 33,
                "color": "white",
                "line": {"color": RULE, "width": 1},
            },
            "hoverinfo": "text",
        }
    ]


def draw_faithfulness(table: pd.DataFrame, title: str, ablation: str) -> go.Figure:
    """Faithfulness against the number of `edges`, under a line that names the ablation."""
    line = marks.line(table["edges"], table["value"], PALETTE[0], Stroke(""), marker=6)
    traces = [
        marks.band(table["edges"], table, PALETTE[0]),
        line | marks.hover(table, "%{x:,} edges", "y", ".2f"),
    ]
    panel = Panel([ablation], traces, guide={"y0": 1, "y1": 1})
    x = axis("Edges in the circuit", type="log", tickvals=values(table["edges"]), tickformat=",")
    y = axis("Faithfulness (0: donor, 1: whole model)", rangemode="tozero")
    return to_figure(compose([panel], table, title=title, x=x, y=y, height=300))
