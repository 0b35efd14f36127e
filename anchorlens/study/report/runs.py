"""Several studies side by side: a name for each, their tables joined, and their figures."""

import re
from collections.abc import Iterable
from functools import cached_property

import pandas as pd
import plotly.graph_objects as go

from anchorlens.arguments import flag
from anchorlens.detect.figures import SCORE_CURVES, score_curves
from anchorlens.drawing.canvas import to_figure
from anchorlens.errors import AnchorlensError
from anchorlens.plots import catalog
from anchorlens.study.saved import SavedRun


class Runs:
    """Studies of one model share a panel, unless they also share a data set.

    Attributes:
        named: Each study after the title of its panel. A folder that is given twice counts once.
        colours: The colour of each data set, whichever of the tables hold it.
    """

    def __init__(self, studies: SavedRun | Iterable[SavedRun]) -> None:
        given = studies if isinstance(studies, Iterable) else [studies]
        unique = list({study.folder.resolve(): study for study in given}.values())
        if not unique:
            raise AnchorlensError("A report needs at least one study.")
        self.named = [(_label(study, unique), study) for study in unique]
        self.colours = catalog.dataset_colours(n for run in unique for n in run.info["datasets"])

    def table(self, name: str, scores: bool = True) -> pd.DataFrame:
        """A table of all the runs, with a `model` column. `scores` adds to the summary."""
        parts = [_read(study, name).assign(model=model) for model, study in self.named]
        if scores and name == "summary":
            parts += self._score_curves
        found = [table for table in parts if len(table)]
        return pd.concat(found, ignore_index=True) if found else pd.DataFrame()

    @cached_property
    def _score_curves(self) -> list[pd.DataFrame]:
        """The detectors' ROC, calibration and risk, as further lines of the summary."""
        return [
            curve.table().assign(dataset=rows["dataset"].iat[0], model=model)
            for model, study in self.named
            for rows, curve in score_curves(study.scores)
        ]


def figure(
    studies: SavedRun | Iterable[SavedRun],
    name: str,
    *,
    dataset: str | None = None,
    position: str | None = None,
    depth: bool = False,
) -> go.Figure:
    """Draw one figure of the report, with a panel for each model.

    Args:
        studies: One study or several.
        name: One of `figure_names`.
        dataset: Draw this data set alone.
        position: The probe position, as in `attn_out/final`. The default is `mlp_out/answer`.
        depth: Put relative depth on the x axis instead of the layer.

    Returns:
        The figure.

    Raises:
        AnchorlensError: If there is no such figure, or if the studies lack its data.

    Example:
        >>> from anchorlens.study import report
        >>> report.figure([al.load_study("runs/example")], "roc").layout.title.text
        'ROC'
    """
    runs = Runs(studies)
    table = runs.table(catalog.find_chart(name).source, scores=name in SCORE_CURVES)
    rows = catalog.select(name, table, dataset, position)
    options = catalog.chart_options(table, flag(depth, "depth"), runs.colours)
    return to_figure(catalog.draw(catalog.CHARTS[name], rows, options))


def figure_names(studies: SavedRun | Iterable[SavedRun]) -> list[str]:
    """Returns the figures that one or several `studies` hold the data for, in the report's order.

    Example:
        >>> from anchorlens.study import report
        >>> "knockout" in report.figure_names(al.load_study("runs/example"))
        True
    """
    runs, charts = Runs(studies), catalog.CHARTS
    tables = {source: runs.table(source) for source in {chart.source for chart in charts.values()}}
    return [name for name, chart in charts.items() if len(chart.rows(tables[chart.source]))]


def _read(study: SavedRun, name: str) -> pd.DataFrame:
    """In format 1 the `n` of a histogram's bar counted its whole pathway, not the bar's rows."""
    table = study.tables[name]
    if name != "summary" or study.info.get("format") != 1 or table.empty:
        return table
    test_rows = {dataset: facts["test"] for dataset, facts in study.info["datasets"].items()}
    in_bar = (table["value"].fillna(0) / 100 * table["dataset"].map(test_rows)).round()
    bars = table["measure"] == "knockout_distribution"
    return table.assign(n=table["n"].mask(bars, in_bar).astype(int))


def _label(study: SavedRun, studies: list[SavedRun]) -> str:
    """The model's name, and the run's folder too if the name alone would mix two runs."""
    name = _short_name(study)
    namesakes = [other for other in studies if _short_name(other) == name]
    datasets = [dataset for other in namesakes for dataset in other.info["datasets"]]
    one_model = len({other.info["model"]["name"] for other in namesakes}) == 1
    if one_model and len(set(datasets)) == len(datasets):
        return name
    folders = [other.folder.resolve().name for other in namesakes]
    apart = len(set(folders)) == len(folders)
    return f"{name} ({study.folder.resolve().name if apart else study.folder})"


def _short_name(study: SavedRun) -> str:
    """A hub id without its owner, or a path without its parents. Any other name stays whole."""
    name = study.info["model"]["name"]
    path = re.fullmatch(r"[\w./-]*/([\w.-]+)/?", name)
    return path[1] if path else name
