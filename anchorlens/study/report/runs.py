"""Several studies side by side: a name for each, their tables joined, and their figures."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import pandas as pd
import plotly.graph_objects as go

from anchorlens import plots
from anchorlens.drawing.style import dataset_colours
from anchorlens.errors import AnchorlensError
from anchorlens.plots.figures import find_chart
from anchorlens.study.report.scores import SCORE_CURVES, score_curves

if TYPE_CHECKING:
    from anchorlens.study.results import Study


@dataclass(frozen=True)
class Run:
    """A study, and the title of its panel."""

    study: "Study"
    model: str

    @cached_property
    def score_curves(self) -> pd.DataFrame:
        """The detectors' ROC, calibration and risk, as further lines of the summary."""
        return score_curves(self.study.tables["scores"])


@dataclass(frozen=True)
class Runs:
    """Studies of one model share a panel, unless they also share a data set."""

    runs: list[Run]

    @classmethod
    def of(cls, studies: "Study | Iterable[Study]") -> Self:
        """Name the panel of each study. A folder that is given twice counts once."""
        given = studies if isinstance(studies, Iterable) else [studies]
        unique = list({study.folder.resolve(): study for study in given}.values())
        if not unique:
            raise AnchorlensError("A report needs at least one study.")
        return cls([Run(study, _label(study, unique)) for study in unique])

    @property
    def colours(self) -> dict[str, str]:
        """The colour of each data set, whichever of the tables hold it."""
        return dataset_colours(name for run in self.runs for name in run.study.info["datasets"])

    def table(self, name: str, scores: bool = True) -> pd.DataFrame:
        """A table of all the runs, with a `model` column. `scores` adds to the summary."""
        parts = [(run.study.tables[name], run) for run in self.runs]
        parts += [(run.score_curves, run) for run in self.runs if scores and name == "summary"]
        found = [table.assign(model=run.model) for table, run in parts if len(table)]
        return pd.concat(found, ignore_index=True) if found else pd.DataFrame()


def figure(
    studies: "Study | Iterable[Study]",
    name: str,
    *,
    dataset: str | None = None,
    position: str | None = None,
    depth: bool = False,
) -> go.Figure:
    """One figure of the report, with a panel for each model.

    Args:
        studies: One study or several.
        name: One of `figure_names`.
        dataset: Draw this data set alone.
        position: The probe position, as in `attn_out/final`. The default is `mlp_out/answer`.
        depth: Put relative depth on the x axis instead of the layer.
    """
    runs = Runs.of(studies)
    table = runs.table(find_chart(name).source, scores=name in SCORE_CURVES)
    return plots.figure(
        name, table, dataset=dataset, position=position, depth=depth, colours=runs.colours
    )


def figure_names(studies: "Study | Iterable[Study]") -> list[str]:
    """The figures that the studies hold the data for, in the report's order."""
    runs = Runs.of(studies)
    tables = {source: runs.table(source) for source in {c.source for c in plots.CHARTS.values()}}
    return [name for name, chart in plots.CHARTS.items() if len(chart.rows(tables[chart.source]))]


def _label(study: "Study", studies: list["Study"]) -> str:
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


def _short_name(study: "Study") -> str:
    """A hub id without its owner, or a path without its parents. Any other name stays whole."""
    name = study.info["model"]["name"]
    path = re.fullmatch(r"[\w./-]*/([\w.-]+)/?", name)
    return path[1] if path else name
