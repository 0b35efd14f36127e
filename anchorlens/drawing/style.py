"""The look that all figures share: colours, dashes, type and the escaping of users' text."""

import html
from dataclasses import dataclass

from plotly.colors import hex_to_rgb

INK, GREY, RULE, GRID = "#22282f", "#7b8591", "#aeb6bf", "#edf0f3"
# Okabe and Ito's hues, which stay apart under every common colour blindness. Their yellow is
# too pale for a line on white, so Tol's indigo and wine follow instead.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255")
# Two families for two groups of lines. A data set has the same place in both: middle, light, dark,
# and a neighbouring hue. Its marker tells it apart where the shades do not.
WARM = ("#d6481c", "#f0a018", "#8a1232", "#e072ac")
COOL = ("#1272c0", "#56bdee", "#1a2668", "#10a391")
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star")
DIVERGING = [[0, "#1d5c99"], [0.25, "#85b8da"], [0.5, "#f7f7f7"], [0.75, "#f0a67d"], [1, "#b03a12"]]
SEQUENTIAL = [[0, "#f4f8fb"], [1, "#5aa7d6"]]
# For lines that have an order: viridis, without the yellow end that is too pale on white.
ORDERED = [
    [0, "rgb(68,1,84)"],
    [0.35, "rgb(53,95,141)"],
    [0.7, "rgb(34,168,132)"],
    [1, "rgb(170,200,40)"],
]
DASHES, DOTS, DASH_DOT, LONG_DASHES = "6px,4px", "2px,3px", "8px,3px,2px,3px", "12px,4px"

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
        "title": {
            "x": 0.5,
            "xref": "paper",
            "font": {"size": 16},
            "subtitle": {"font": {"size": 11.5, "color": "#58626d"}},
        },
        "xaxis": {**_AXIS, "showgrid": False, "showline": True, "ticks": "outside", "ticklen": 4},
        "yaxis": {**_AXIS, "ticklabelstandoff": 4},
    }
}


@dataclass(frozen=True)
class Stroke:
    """How one series is told from the others.

    Attributes:
        label: Its name in the legend.
        dash: A Plotly dash pattern.
        symbol: A Plotly marker symbol.
        ink: The neutral colour of a reference line.
        shades: A family of colours, such as `WARM`, in which each data set has a shade and a
            marker. A line with neither ink nor shades takes its data set's colour.
    """

    label: str
    dash: str = "solid"
    symbol: str = "circle"
    ink: str | None = None
    shades: tuple[str, ...] = ()


def plain(text: object) -> str:
    """Text that Plotly shows as typed, and reads neither as tags, TeX nor a `%{template}`."""
    return html.escape(str(text), quote=False).replace("$", "&#36;").replace("%", "&#37;")


def translucent(colour: str, opacity: float) -> str:
    """A hex colour with an alpha channel."""
    return "rgba({},{},{},{})".format(*hex_to_rgb(colour), opacity)
