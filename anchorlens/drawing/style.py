"""The look that all figures share: colours, dashes, type and the escaping of users' text."""

import html
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import cycle

from plotly.colors import hex_to_rgb

INK, GREY, RULE, GRID = "#22282f", "#7b8591", "#aeb6bf", "#edf0f3"
# Okabe and Ito's hues, which stay apart under every common colour blindness. Their yellow is
# too pale for a line on white, so Tol's indigo and wine follow instead.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255")
DIVERGING = [[0, "#1d5c99"], [0.25, "#85b8da"], [0.5, "#f7f7f7"], [0.75, "#f0a67d"], [1, "#b03a12"]]
SEQUENTIAL = [[0, "#f4f8fb"], [1, "#5aa7d6"]]
_USUAL_COLOURS = dict(zip(("popqa", "triviaqa", "hotpotqa", "nq"), PALETTE, strict=False))

_AXIS = {
    "automargin": True,
    "gridcolor": GRID,
    "linecolor": RULE,
    "tickcolor": RULE,
    "zeroline": False,
    "tickfont": {"size": 11.5, "color": "#58626d"},
    "title": {"standoff": 8, "font": {"size": 12.5}},
}
TEMPLATE = {
    "layout": {
        "font": {"family": "Helvetica Neue, Helvetica, Arial, sans-serif", "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "colorway": list(PALETTE),
        "hovermode": "closest",
        "hoverlabel": {
            "align": "left",
            "bgcolor": "white",
            "bordercolor": RULE,
            "font": {"color": INK},
        },
        "title": {"x": 0.5, "xref": "paper", "font": {"size": 16}},
        "xaxis": {**_AXIS, "showgrid": False, "showline": True, "ticks": "outside", "ticklen": 4},
        "yaxis": {**_AXIS, "ticklabelstandoff": 4},
    }
}


@dataclass(frozen=True)
class Stroke:
    """How one series is told from the others without the help of colour.

    Attributes:
        label: Its name in the legend.
        dash: A Plotly dash pattern.
        symbol: A Plotly marker symbol.
        ink: The neutral colour of a reference line. Other lines take their data set's colour.
    """

    label: str
    dash: str = "solid"
    symbol: str = "circle"
    ink: str | None = None


PATHWAYS = {
    "Q-Anchored": Stroke("Q-Anchored"),
    "A-Anchored": Stroke("A-Anchored", "6px,4px", "circle-open"),
}


def plain(text: object) -> str:
    """Text that Plotly shows as typed, and reads neither as tags, TeX nor a `%{template}`."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%", "&#37;")


def dataset_colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each data set, whatever their order. The paper's four always keep theirs."""
    colours: dict[str, str] = {}
    for name in sorted(set(names)):
        usual = _USUAL_COLOURS.get(name.lower().split("_")[0], "")
        colours[name] = "" if usual in colours.values() else usual
    free = cycle([colour for colour in PALETTE if colour not in colours.values()])
    colours = {name: colour or next(free) for name, colour in colours.items()}
    return dict(sorted(colours.items(), key=lambda item: PALETTE.index(item[1])))


def translucent(colour: str, opacity: float) -> str:
    """A hex colour with an alpha channel."""
    return "rgba({},{},{},{})".format(*hex_to_rgb(colour), opacity)
