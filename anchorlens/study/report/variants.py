"""The report's figures, drawn once for each setting of the controls that changes them."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from anchorlens.drawing.chart import ChartOptions
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.plots.catalog import CHARTS, by_position, chart_options
from anchorlens.study.report.runs import Runs

#: Further digits, which no band could tell apart, would be most of the page's size.
DECIMALS = 4


def draw_variants(runs: Runs, depth: bool) -> dict[str, list[dict[str, Any]]]:
    """The variants of each figure that the runs hold the data for, by the figure's name.

    A variant has a `position`, a `dataset` and the `figure`. An empty position or data set stands
    for any.
    """
    tables = {
        source: _rounded(runs.table(source)) for source in {c.source for c in CHARTS.values()}
    }
    options = chart_options(runs.table("summary"), depth, runs.colours)
    variants = {
        name: [
            {"position": position, "dataset": dataset, "figure": chart.draw(part, options)}
            for position, rows in _positions(chart.rows(tables[chart.source]))
            for dataset, part in _datasets(rows, options)
        ]
        for name, chart in CHARTS.items()
    }
    return {name: drawn for name, drawn in variants.items() if drawn}


def _positions(rows: pd.DataFrame) -> list[tuple[str, pd.DataFrame]]:
    """The positions at which a figure has all the lines that it has at the default one."""
    if not by_position(rows):
        return [("", rows)] if len(rows) else []
    lines = rows.groupby(["position", "measure", "series"]).size().groupby("position").size()
    parts = rows.groupby("position", sort=False)
    return [(name, part) for name, part in parts if lines[name] >= lines[DEFAULT_POSITION]]


def _datasets(rows: pd.DataFrame, options: ChartOptions) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "", rows
    if "dataset" in rows and len(options.colours) > 1:
        yield from rows.groupby("dataset", sort=False)


def _rounded(table: pd.DataFrame) -> pd.DataFrame:
    floats = table.select_dtypes("floating").columns
    return table.astype(dict.fromkeys(floats, float)).round(DECIMALS)
