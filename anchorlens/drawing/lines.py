"""Figures of a summary table: lines with bands, distributions and the map of heads."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from anchorlens.drawing import marks
from anchorlens.drawing.canvas import CELLS, Panel, Spec, axis, compose, values, whole_ticks
from anchorlens.drawing.chart import Chart, ChartOptions, facet
from anchorlens.drawing.style import GREY, INK, RULE, Stroke, plain, translucent

MARKED_SIZE = 9  # pixels
_RANGE_ROOM = 0.04  # beyond the outermost band, as a share of the range
_FAINT = 0.3  # opacity
_NAMES = ("model", "dataset", "position", "measure", "series")


@dataclass(frozen=True)
class Scale:
    """An axis and the numbers on it.

    Attributes:
        title: The axis title.
        digits: The d3 format of a value on hover.
        guide: Where a reference line crosses it, if anywhere.
        settings: Further settings of the Plotly axis.
    """

    title: str
    digits: str = ".1f"
    guide: float | None = None
    settings: Spec = field(default_factory=dict)

    def axis(self) -> Spec:
        """The Plotly axis."""
        return axis(self.title, **self.settings)


@dataclass(frozen=True)
class LineChart(Chart):
    """One line with a band for each data set and series.

    Attributes:
        measures: The summary's measures, each with the title of its panel.
        y: The vertical axis.
        series: The series drawn, and how. If some are references in neutral ink, which cannot
            show their data set, each data set gets a panel of its own.
        x: The horizontal axis, if it is the summary's `x` column instead of the layer.
        diagonal: Draw y = x, the line of chance or of perfect calibration.
        marker: The size of the points, or 0 for a curve so dense that it needs none.
        same_scale: Measures that the vertical axis makes room for, so that the figures of all of
            them have one scale.
        fewest_rows: A point with fewer rows is drawn faintly, so that the swings of a tiny group
            do not catch the eye.
    """

    measures: Mapping[str, str]
    y: Scale
    series: Mapping[str, Stroke]
    x: Scale | None = None
    diagonal: bool = False
    marker: float = 4
    same_scale: tuple[str, ...] = ()
    fewest_rows: int = 0

    def _select(self, table: pd.DataFrame) -> pd.DataFrame:
        rows = table[table["measure"].isin(list(self.measures))]
        return rows[rows["series"].isin(list(self.series))]

    def draw(self, rows: pd.DataFrame, options: ChartOptions) -> Spec:
        datasets = {"dataset": {name: name for name in options.colours}} if self._by_dataset else {}
        cells, columns = facet(rows, {"measure": self.measures, **datasets})
        several = rows["dataset"].nunique() > 1
        panels = [
            Panel(title, [*self._traces(part, options, several)], self._guide())
            for title, part in cells
        ]
        x = self.x.axis() if self.x else layer_axis(rows, options)
        y = self.y.axis() | (_log_range(rows) if self.y.settings.get("type") == "log" else {})
        y |= self._shared_range(rows, options)
        return compose(panels, rows, title=self.title, x=x, y=y, columns=columns)

    def _shared_range(self, rows: pd.DataFrame, options: ChartOptions) -> Spec:
        if not self.same_scale or (extents := options.extents) is None:
            return {}
        extents = extents[extents["measure"].isin(self.same_scale)]
        for column in rows.columns.intersection(["dataset", "position"]):
            extents = extents[extents[column].isin(rows[column].unique())]
        low, high = extents["low"].min(), extents["high"].max()
        room = _RANGE_ROOM * (high - low)
        return {"range": [low - room, high + room]} if room > 0 else {}

    @property
    def _by_dataset(self) -> bool:
        return any(stroke.ink for stroke in self.series.values())

    def _guide(self) -> Spec | None:
        if self.diagonal:
            return {"x0": 0, "y0": 0, "x1": 1, "y1": 1}
        return None if self.y.guide is None else {"y0": self.y.guide, "y1": self.y.guide}

    def _traces(self, panel: pd.DataFrame, options: ChartOptions, columns: bool) -> Iterator[Spec]:
        """With `columns`, the legend has a column for each data set."""
        for (dataset, series), rows in panel.groupby(["dataset", "series"], sort=False):
            stroke = self.series[series]
            full = " · ".join(plain(part) for part in (dataset, stroke.label) if part)
            name = plain(stroke.label) if stroke.ink else full
            group = {"legendgroup": plain(dataset) if columns and not stroke.ink else name}
            place = len(options.colours) if stroke.ink else list(options.colours).index(dataset)
            rank = place * len(self.series) + list(self.series).index(series)
            *others, main = self._marks(rows, *options.look(dataset, stroke), options)
            for mark in others:
                yield (
                    mark | group | {"legendrank": rank} | ({} if "fill" in mark else {"name": name})
                )
            labels = {"name": name, "legendrank": rank} | self._hover(rows, full)
            title = self.measures[rows["measure"].iat[0]]
            label = " · ".join(filter(None, (title, stroke.label)))
            yield main | group | labels | origin(rows, label=label, along=self.x and self.x.title)

    def _marks(
        self, rows: pd.DataFrame, colour: str, stroke: Stroke, options: ChartOptions
    ) -> list[Spec]:
        x = rows["x"] if self.x else layer_values(rows, options)
        line = marks.line(x, rows["value"], colour, stroke, self.marker)
        if self.x is None:
            marked = rows["layer"].to_numpy() == options.marked_layer(rows)
            line["marker"]["size"] = np.where(marked, MARKED_SIZE, self.marker).tolist()
        few = (rows["n"] < self.fewest_rows) & rows["value"].notna()
        shade = RULE if colour in (INK, GREY) else colour
        band = marks.band(x, rows, shade)
        drawn = [band, line] if band["x"] else [line]
        if few.any():
            # The faint line has every point and its label. The full one is in the legend.
            faint = {"line": line["line"] | {"color": translucent(colour, _FAINT), "width": 1}}
            drawn.append(line | faint)
            line |= {"y": values(rows["value"].mask(few)), "hoverinfo": "skip"}
        return drawn

    def _hover(self, rows: pd.DataFrame, name: str) -> Spec:
        place = ["layer %{customdata[3]}"] if rows["layer"].notna().any() else []
        place += [f"{plain(self.x.title)}: %{{x:{self.x.digits}}}"] if self.x else []
        return marks.hover(rows, f"{name}<br>{', '.join(place)}", "y", self.y.digits, "layer")


@dataclass(frozen=True)
class Histogram(LineChart):
    """The series as stacked bars, so that their outline is the distribution of all rows."""

    def draw(self, rows: pd.DataFrame, options: ChartOptions) -> Spec:
        spec = super().draw(rows, options)
        spec["layout"] |= {"barmode": "stack", "bargap": 0.15}
        spec["layout"]["legend"]["traceorder"] = "grouped"  # stacking would reverse it
        return spec

    @property
    def _by_dataset(self) -> bool:
        return True

    def _marks(
        self, rows: pd.DataFrame, colour: str, stroke: Stroke, options: ChartOptions
    ) -> list[Spec]:
        return [marks.bars(rows["x"], rows["value"], colour, stroke)]


@dataclass(frozen=True)
class HeadMap(Chart):
    """A measure whose `x` is a head, as a heat map of layers by heads for each data set."""

    measure: str
    unit: str

    def _select(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[table["measure"] == self.measure]

    def draw(self, rows: pd.DataFrame, options: ChartOptions) -> Spec:
        cells, columns = facet(rows, {"dataset": {name: name for name in options.colours}})
        return compose(
            [Panel(title, [self._cells(part, options)]) for title, part in cells],
            rows,
            title=self.title,
            x=layer_axis(rows, options) | CELLS,
            y=axis("Head", **whole_ticks(rows["x"]), **CELLS),
            columns=columns,
            shared=False,
            coloraxis=marks.diverging(self.unit),
        )

    def _cells(self, rows: pd.DataFrame, options: ChartOptions) -> Spec:
        hover = marks.hover(rows, "layer %{customdata[3]}, head %{y}", "z", ".2f", "layer")
        return marks.heatmap(layer_values(rows, options), rows["x"], rows, hover) | origin(rows)


def layer_axis(rows: pd.DataFrame, options: ChartOptions) -> Spec:
    """The horizontal axis of a figure by layer."""
    if options.depth:
        return axis("Relative depth", tickvals=[0, 0.25, 0.5, 0.75, 1])
    return axis("Layer", **whole_ticks(rows["layer"]))


def layer_values(rows: pd.DataFrame, options: ChartOptions) -> pd.Series:
    """The layers of one model, or their depth from 0 (first) to 1 (last)."""
    if not options.depth:
        return rows["layer"]
    last = rows["n_layers"].max() - 1 if "n_layers" in rows else rows["layer"].max()
    return rows["layer"] / max(last, 1)


def _log_range(rows: pd.DataFrame) -> Spec:
    """Room for every value, but not for a tiny group's band, which can span many decades."""
    large = rows[rows["n"] >= rows["n"].max() / 20]
    shown = np.concatenate([rows["value"], large["low"], large["high"]])
    logs = np.log10(shown[shown > 0])
    if not len(logs):
        return {}
    ticks = {"dtick": "D2"} if 0.8 < np.ptp(logs) < 3 else {}  # 1, 2, 5: every digit would collide
    return {"range": [logs.min() - 0.1, logs.max() + 0.1], **ticks}


def origin(rows: pd.DataFrame, **more: object) -> Spec:
    """Names the rows of a trace, so that a click on it can be traced back to its examples."""
    names = {name: rows[name].iat[0] for name in _NAMES if name in rows}
    return {"meta": {name: text for name, text in names.items() if isinstance(text, str)} | more}
