"""The report's figures, drawn once for each setting of the controls that changes them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from anchorlens.drawing.chart import Chart, View
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.plots.catalog import SECTIONS
from anchorlens.plots.figures import by_position
from anchorlens.study.report.runs import Runs

DECIMALS = 4


@dataclass(frozen=True)
class Card:
    """One figure on the page.

    Attributes:
        name: Its name among `plots.CHARTS`.
        chart: Its definition.
        variants: Each has a `position`, a `dataset` and the `figure`. An empty position or data
            set stands for any.
    """

    name: str
    chart: Chart
    variants: list[dict[str, Any]]


def draw_cards(runs: Runs, view: View) -> dict[str, list[Card]]:
    """The figures that the runs hold the data for, by section."""
    sources = {chart.source for charts in SECTIONS.values() for chart in charts.values()}
    tables = {source: _rounded(runs.table(source)) for source in sources}
    sections = {title: [*_cards(charts, tables, view)] for title, charts in SECTIONS.items()}
    return {title: cards for title, cards in sections.items() if cards}


def _cards(
    charts: Mapping[str, Chart], tables: Mapping[str, pd.DataFrame], view: View
) -> Iterator[Card]:
    for name, chart in charts.items():
        variants = [
            {"position": position, "dataset": dataset, "figure": chart.draw(part, view)}
            for position, rows in _positions(chart.rows(tables[chart.source]))
            for dataset, part in _datasets(rows, view)
        ]
        if variants:
            yield Card(name, chart, variants)


def _positions(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """The positions at which a figure has all the lines that it has at the default one."""
    if not by_position(rows):
        yield from [("", rows)] if len(rows) else []
        return
    parts = dict(iter(rows.groupby("position", sort=False)))
    lines = rows.groupby(["position", "measure", "series"]).size().groupby("position").size()
    yield from (
        (name, part) for name, part in parts.items() if lines[name] >= lines[DEFAULT_POSITION]
    )


def _datasets(rows: pd.DataFrame, view: View) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "", rows
    if "dataset" in rows and len(view.colours) > 1:
        yield from rows.groupby("dataset", sort=False)


def _rounded(table: pd.DataFrame) -> pd.DataFrame:
    """Digits that no band could tell apart would be most of the page's size."""
    floats = table.select_dtypes("floating").columns
    return table.astype(dict.fromkeys(floats, float)).round(DECIMALS)
