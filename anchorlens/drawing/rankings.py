"""Figures of tables of AUROCs: methods ranked, and a matrix of transfer between data sets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from anchorlens.drawing import marks
from anchorlens.drawing.canvas import CELLS, Panel, Spec, axis, compose, named_ticks
from anchorlens.drawing.chart import Chart, ChartOptions, facet
from anchorlens.drawing.lines import origin
from anchorlens.drawing.style import GRID, SEQUENTIAL, plain


@dataclass(frozen=True)
class RankingChart(Chart):
    """The AUROC of each method with its interval, the best on average at the top.

    Attributes:
        name: Gives the label of a method from its name in the table.
    """

    name: Callable[[str], str] = str
    source: ClassVar[str] = "detectors"
    keys: ClassVar[tuple[str, ...]] = ("dataset", "method")
    value: ClassVar[str] = "auroc"

    def _select(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.dropna(subset="auroc")

    def draw(self, rows: pd.DataFrame, options: ChartOptions) -> Spec:
        methods = list(rows.groupby("method")["auroc"].mean().sort_values(kind="stable").index)
        names = {method: self.name(method) for method in methods}
        cells, columns = facet(rows.rename(columns={"auroc": "value"}), {})
        chance = {"x0": 0.5, "x1": 0.5}
        between = {"tickvals": [i + 0.5 for i in range(len(methods))], "gridcolor": GRID}
        rules = {"showgrid": False, "minor": {**between, "showgrid": True, "ticks": ""}}
        ends = np.nanmin([0.5, *rows["low"], *rows["auroc"]]) - 0.02, 1.005
        return compose(
            [Panel(title, [*_dots(part, names, options)], chance) for title, part in cells],
            rows,
            title=self.title,
            x=axis("AUROC on test", showgrid=True, range=ends),
            y={**named_ticks([*names.values()]), "range": [-0.6, len(methods) - 0.4], **rules},
            columns=columns,
            height=max(250, len(methods) * (14 + 6 * rows["dataset"].nunique())),
        )


@dataclass(frozen=True)
class TransferMatrix(Chart):
    """The AUROC of a detector fitted on one data set and tested on another, as a matrix."""

    source: ClassVar[str] = "transfer"
    keys: ClassVar[tuple[str, ...]] = ("fitted_on", "tested_on")
    value: ClassVar[str] = "auroc"

    def _select(self, table: pd.DataFrame) -> pd.DataFrame:
        return table if table["tested_on"].nunique() > 1 else table.iloc[:0]

    def draw(self, rows: pd.DataFrame, options: ChartOptions) -> Spec:
        names = pd.Index(pd.concat([rows["fitted_on"], rows["tested_on"]]).unique())
        cells, columns = facet(rows.rename(columns={"auroc": "value"}), {})
        ticks = {**named_ticks(list(names)), **CELLS}
        scale = {"colorscale": SEQUENTIAL, "cmin": 0.5, "cmax": 1}
        return compose(
            [Panel(title, [_matrix(part, names)]) for title, part in cells],
            rows,
            title=self.title,
            x=axis("Tested on", **ticks),
            y=axis("Fitted on", **ticks, autorange="reversed"),
            columns=columns,
            height=max(250, 40 * len(names)),
            coloraxis={**scale, "colorbar": marks.colour_bar("AUROC")},
        )


def _dots(panel: pd.DataFrame, names: Mapping[str, str], options: ChartOptions) -> Iterator[Spec]:
    groups = dict(iter(panel.groupby("dataset", sort=False)))
    for i, dataset in enumerate(name for name in options.colours if name in groups):
        rows = groups[dataset]
        aside = 0.7 * (0.5 - (i + 0.5) / len(groups))
        places = pd.Index([*names]).get_indexer(rows["method"]) + aside
        name = plain(dataset)
        hover = marks.hover(rows, f"{name} · %{{text}}", "x", ".3f")
        labels = [names[method] for method in rows["method"]]
        words: Spec = {"name": name, "legendgroup": name, "text": [*map(plain, labels)]}
        words["legendrank"] = list(options.colours).index(dataset)
        words |= origin(rows, measure=RankingChart.source, methods=[*rows["method"]], labels=labels)
        yield marks.whiskers(places, rows, options.colours[dataset]) | hover | words


def _matrix(rows: pd.DataFrame, names: pd.Index) -> Spec:
    hover = marks.hover(rows, "fitted on %{y}, tested on %{x}", "z", ".3f")
    across, down = (names.get_indexer(rows[column]) for column in ("tested_on", "fitted_on"))
    cells = marks.heatmap(across, down, rows, hover) | {"texttemplate": "%{z:.2f}"}
    return cells | origin(rows, measure=TransferMatrix.source, datasets=[*names])
