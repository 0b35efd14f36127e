"""What every figure of a study has in common: its words, its rows and its panels."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import pandas as pd

from anchorlens.plots.canvas import Spec
from anchorlens.plots.style import dataset_colours

_MOST_COLUMNS = 4


@dataclass(frozen=True)
class View:
    """Choices that hold for a set of figures.

    Attributes:
        colours: The colour of each data set, in the order of the legend.
        depth: Put relative depth on the x axis instead of the layer.
    """

    colours: Mapping[str, str]
    depth: bool = False

    @classmethod
    def of(cls, table: pd.DataFrame, depth: bool = False) -> "View":
        """The view of a whole table, so that a data set keeps its colour when shown alone."""
        return cls(dataset_colours(table["dataset"].unique() if "dataset" in table else ()), depth)


@dataclass(frozen=True)
class Chart(ABC):
    """The definition of one figure.

    Attributes:
        title: What it shows.
        caption: How to read it.
    """

    title: str
    caption: str
    source: ClassVar[str] = "summary"
    columns: ClassVar[tuple[str, ...]] = (
        *("dataset", "measure", "series", "layer", "x"),
        *("value", "low", "high", "n"),
    )

    @abstractmethod
    def select(self, table: pd.DataFrame) -> pd.DataFrame:
        """The rows of its source table that it draws; none if they were not measured."""

    @abstractmethod
    def draw(self, rows: pd.DataFrame, view: View) -> Spec:
        """The figure of the selected rows."""


@dataclass(frozen=True)
class Facets:
    """Rows divided among panels: one column for each model, and one row for each other kind.

    Attributes:
        cells: Each panel's title and rows. Where a model lacks a kind, its panel is left out.
        columns: The panels in a row.
    """

    cells: list[tuple[list[str], pd.DataFrame]]
    columns: int

    @classmethod
    def of(cls, rows: pd.DataFrame, kinds: Mapping[str, Mapping[str, str]]) -> "Facets":
        """Divide `rows`. `kinds` maps a column to the panel title of each of its values."""
        models = {model: model for model in rows["model"].unique()} if "model" in rows else {}
        axes = {**kinds, "model": models} if models else kinds
        named = {
            c for c in kinds if rows[c].nunique() > 1 or (c == "measure" and len(kinds[c]) > 1)
        }
        cells = []
        for key, part in _groups(rows, axes):
            model = [key["model"]] if len(models) > 1 or (models and not named) else []
            kind = " · ".join(kinds[column][key[column]] for column in kinds if column in named)
            cells.append(([line for line in (*model, kind) if line], part))
        across = len(models) if len(models) > 1 and len(cells) > len(models) else len(cells)
        rows_needed = -(-across // _MOST_COLUMNS)
        return cls(cells, -(-across // rows_needed))

    def __iter__(self) -> Iterator[tuple[list[str], pd.DataFrame]]:
        return iter(self.cells)


def _groups(
    rows: pd.DataFrame, axes: Mapping[str, Mapping[str, str]]
) -> Iterator[tuple[dict[str, str], pd.DataFrame]]:
    """The rows for each combination of values that occurs, in the order that `axes` gives."""
    found = dict(iter(rows.groupby(list(axes), sort=False))) if axes else {(): rows}
    for key in product(*axes.values()):
        if key in found:
            yield dict(zip(axes, key, strict=True)), found[key]
