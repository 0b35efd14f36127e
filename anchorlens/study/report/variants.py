"""The report's figures, drawn once for each setting of the controls that changes them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from anchorlens.drawing.canvas import Spec
from anchorlens.drawing.chart import ChartOptions
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.plots.catalog import CHARTS, by_position, chart_options, draw
from anchorlens.study.report.runs import Runs

#: Further digits, which no band could tell apart, would be most of the page's size.
DECIMALS = 4


class Variant(NamedTuple):
    """A figure at one position and for one data set. An empty one stands for any."""

    position: str
    dataset: str
    figure: Spec

    def outline(self) -> dict[str, Any]:
        """What the page needs to choose a variant and make room for it, before it unpacks any."""
        layout = self.figure["layout"]
        return {
            "position": self.position,
            "dataset": self.dataset,
            "height": layout["height"] - layout["meta"]["title_room"],
            "rows": layout["grid"]["rows"],
            "columns": layout["grid"]["columns"],
            "panels": sum(name.startswith("yaxis") for name in layout),
            "entries": sum(trace["showlegend"] for trace in self.figure["data"]),
        }


def draw_variants(runs: Runs, depth: bool) -> dict[str, list[Variant]]:
    """The variants of each figure that the runs hold the data for, by the figure's name."""
    tables = {
        source: _rounded(runs.table(source)) for source in {c.source for c in CHARTS.values()}
    }
    options = chart_options(tables["summary"], depth, runs.colours)
    variants = {
        name: [
            Variant(position, dataset, draw(chart, part, options))
            for position, rows in _positions(chart.rows(tables[chart.source]))
            for dataset, part in _datasets(rows, options)
        ]
        for name, chart in CHARTS.items()
    }
    return {name: drawn for name, drawn in variants.items() if drawn}


def drawn_series(variants: Mapping[str, list[Variant]]) -> set[tuple[str, str]]:
    """The measure and the series of every line that some figure draws."""
    traces = (trace for drawn in variants.values() for v in drawn for trace in v.figure["data"])
    origins = (trace.get("meta", {}) for trace in traces)
    return {(origin["measure"], origin["series"]) for origin in origins if "series" in origin}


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
