"""What every figure of a study has in common: its words, its rows and its panels."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from math import ceil
from typing import ClassVar, NamedTuple

import pandas as pd

from anchorlens.drawing.canvas import Spec
from anchorlens.drawing.style import dataset_colours

_MOST_COLUMNS = 4
_PROBE = ["model", "dataset", "position"]


@dataclass(frozen=True)
class View:
    """Choices that hold for a set of figures.

    Attributes:
        colours: The colour of each data set, in the order of the legend.
        depth: Put relative depth on the x axis instead of the layer.
        chosen: The layer that was chosen inside train, by model, data set and position.
    """

    colours: Mapping[str, str]
    depth: bool = False
    chosen: Mapping[tuple[str, ...], int] = field(default_factory=dict)

    @classmethod
    def of(cls, table: pd.DataFrame, depth: bool, colours: Mapping[str, str] | None) -> "View":
        """The view of a whole table, so that a data set keeps its colour when shown alone."""
        usual = dataset_colours(table["dataset"].unique() if "dataset" in table else ())
        colours = {**usual, **(colours or {})}
        if "measure" not in table:
            return cls(colours, depth)
        rows = table[table["measure"] == "chosen_layer"]
        probes = rows.filter(items=_PROBE).itertuples(index=False, name=None)
        return cls(colours, depth, dict(zip(probes, rows["layer"], strict=True)))

    def chosen_layer(self, rows: pd.DataFrame) -> int | None:
        """The chosen layer of the probe that one line's rows come from."""
        return self.chosen.get(tuple(rows[name].iat[0] for name in _PROBE if name in rows))


@dataclass(frozen=True)
class Chart(ABC):
    """The definition of one figure.

    Attributes:
        title: What it shows.
        caption: How to read it.
        source: The table of a study that it is drawn from.
        keys: The columns of that table that name a point.
        value: The column that holds the point's value.
    """

    title: str
    caption: str
    source: ClassVar[str] = "summary"
    keys: ClassVar[tuple[str, ...]] = ("dataset", "measure", "series", "layer", "x")
    value: ClassVar[str] = "value"

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """The rows of its source table that it draws; none if they were not measured."""
        return self._select(table) if len(table) else table

    @abstractmethod
    def _select(self, table: pd.DataFrame) -> pd.DataFrame: ...

    @abstractmethod
    def draw(self, rows: pd.DataFrame, view: View) -> Spec:
        """The figure of the selected rows."""


class Facets(NamedTuple):
    """Rows divided among panels: the lines of each panel's title with its rows, and the grid."""

    cells: list[tuple[list[str], pd.DataFrame]]
    columns: int


def facet(rows: pd.DataFrame, kinds: Mapping[str, Mapping[str, str]]) -> Facets:
    """A panel for each model and kind. `kinds` maps a column to the title of each of its values."""
    rows = rows if "model" in rows else rows.assign(model="")
    found = dict(iter(rows.groupby(["model", *kinds], sort=False)))
    models = list(dict.fromkeys(key[0] for key in found))
    sorts = [sort for sort in product(*kinds.values()) if any(key[1:] == sort for key in found)]
    keys = [(model, *sort) for model in models for sort in sorts]
    if len(models) >= len(sorts):
        keys.sort(key=lambda key: sorts.index(key[1:]))
    cells = [(_title(key, kinds, sorts, len(models)), found[key]) for key in keys if key in found]
    across = max(len(models), len(sorts))
    return Facets(cells, ceil(across / ceil(across / _MOST_COLUMNS)))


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
