"""A figure that is defined once and drawn from a table: its words, its rows and its panels."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from math import ceil
from typing import ClassVar

import pandas as pd

from anchorlens.drawing.canvas import MOST_COLUMNS, Spec
from anchorlens.drawing.style import SYMBOLS, Stroke

#: The columns that together name one set of probes, which has one chosen layer.
PROBE_COLUMNS = ["model", "dataset", "position"]


@dataclass(frozen=True)
class ChartOptions:
    """Choices that hold for a set of figures.

    Attributes:
        colours: The colour of each data set, in the order of the legend.
        depth: Put relative depth on the x axis instead of the layer.
        marked_layers: The layer to draw with a larger dot, by the values of `PROBE_COLUMNS`.
        recoloured: The data sets whose colour the user chose, which no stroke's shades replace.
        extents: The lowest and highest value and band of each measure, data set and position, for
            figures that share a scale.
    """

    colours: Mapping[str, str]
    depth: bool = False
    marked_layers: Mapping[tuple[str, ...], int] = field(default_factory=dict)
    recoloured: Collection[str] = ()
    extents: pd.DataFrame | None = None

    def look(self, dataset: str, stroke: Stroke) -> tuple[str, Stroke]:
        """The colour and the stroke of one data set's line."""
        if not stroke.shades or dataset in self.recoloured:
            return stroke.ink or self.colours[dataset], stroke
        place = list(self.colours).index(dataset)
        symbol = SYMBOLS[place % len(SYMBOLS)] + "-open" * stroke.symbol.endswith("-open")
        return stroke.shades[place % len(stroke.shades)], replace(stroke, symbol=symbol)

    def marked_layer(self, rows: pd.DataFrame) -> int | None:
        """The layer to mark on the line that these rows make."""
        return self.marked_layers.get(tuple(rows[c].iat[0] for c in PROBE_COLUMNS if c in rows))


@dataclass(frozen=True)
class Chart(ABC):
    """The definition of one figure.

    Attributes:
        title: What it shows.
        caption: How to read it.
        section: The heading that it stands under in a report.
        source: The table of a study that it is drawn from.
        keys: The columns of that table that name a point.
        value: The column that holds the point's value.
    """

    title: str
    caption: str
    section: str
    source: ClassVar[str] = "summary"
    keys: ClassVar[tuple[str, ...]] = ("dataset", "measure", "series", "layer", "x")
    value: ClassVar[str] = "value"

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """The rows of its source table that it draws; none if they were not measured."""
        return self._select(table) if len(table) else table

    @abstractmethod
    def _select(self, table: pd.DataFrame) -> pd.DataFrame: ...

    @abstractmethod
    def draw(self, rows: pd.DataFrame, options: ChartOptions) -> Spec:
        """The figure of the selected rows."""


def facet(
    rows: pd.DataFrame, kinds: Mapping[str, Mapping[str, str]]
) -> tuple[list[tuple[list[str], pd.DataFrame]], int]:
    """Divide rows among panels, one for each model and kind.

    `kinds` maps a column to the title of each of its values. Returns each panel's title lines with
    its rows, and the number of panels in a row of the grid.
    """
    rows = rows if "model" in rows else rows.assign(model="")
    found = dict(iter(rows.groupby(["model", *kinds], sort=False)))
    models = list(dict.fromkeys(key[0] for key in found))
    sorts = [sort for sort in product(*kinds.values()) if any(key[1:] == sort for key in found)]
    keys = [(model, *sort) for model in models for sort in sorts]
    if len(models) >= len(sorts):
        keys.sort(key=lambda key: sorts.index(key[1:]))
    cells = [(_title(key, kinds, sorts, len(models)), found[key]) for key in keys if key in found]
    across = max(len(models), len(sorts))
    return cells, ceil(across / ceil(across / MOST_COLUMNS))


def _title(
    key: tuple[str, ...],
    kinds: Mapping[str, Mapping[str, str]],
    sorts: list[tuple[str, ...]],
    models: int,
) -> list[str]:
    """What tells a panel from the others, or else its model. The legend names a lone data set."""
    model, *sort = key
    names = [
        titles[sort[i]]
        for i, (column, titles) in enumerate(kinds.items())
        if column != "dataset" or len({other[i] for other in sorts}) > 1
    ]
    kind = " · ".join(filter(None, names))
    return list(filter(None, (model if models > 1 or not kind else "", kind)))
