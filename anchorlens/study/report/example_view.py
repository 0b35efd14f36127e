"""One example, opened: in Jupyter the same view as in the report."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from anchorlens.arguments import one_of
from anchorlens.errors import AnchorlensError
from anchorlens.pathways import DEFAULT_POSITION, POSITIONS, flipped
from anchorlens.pathways.held_out import held_out_rows
from anchorlens.pathways.measures import A_ANCHORED, Q_ANCHORED
from anchorlens.pathways.summary import all_curves
from anchorlens.pathways.tables import where
from anchorlens.plots.catalog import position_name
from anchorlens.qa.printing import printable
from anchorlens.study.report.examples import describe_rows, readings_of_test, readings_of_train
from anchorlens.study.report.markup import assets, render
from anchorlens.study.report.packing import percent
from anchorlens.study.report.runs import Runs
from anchorlens.study.saved import SavedRun

UNTOUCHED = "untouched"


@dataclass(frozen=True, eq=False, repr=False)
class ExampleView:
    """One row of a study, which Jupyter shows with its anchors coloured and its probes' curves.

    Attributes:
        row: Its line of `study.examples`.
        probabilities: The probe's P(correct), with a row for each layer. The first column is
            `untouched`, and the others are the experiments that the example took part in. The
            table is empty if no probe read the example at this position.
        baselines: For each of those experiments, the P(correct) that it is set against. That is
            `untouched`, unless the experiment fits probes of its own.
        position: Where the probes read.
        layer: The layer chosen inside train, or None if `probabilities` is empty.

    Example:
        >>> study = al.load_study("runs/example")
        >>> name = study.examples.query("split == 'test' and excluded.isna()")["id"].iloc[0]
        >>> study.example(name).probabilities.columns[:2].tolist()
        ['untouched', 'knockout']
    """

    row: pd.Series
    probabilities: pd.DataFrame
    baselines: pd.DataFrame
    position: str
    layer: int | None
    _study: SavedRun

    @property
    def pathway(self) -> str | None:
        """`Q-Anchored` or `A-Anchored` at the chosen layer, or None if no probe read it."""
        if self.layer is None:
            return None
        untouched, knocked_out = self.probabilities.to_numpy().T[:2]
        return Q_ANCHORED if flipped(untouched, knocked_out)[self.layer] else A_ANCHORED

    def __repr__(self) -> str:
        named = self.row.reindex(["id", "question", "response", "correct", "excluded"]).dropna()
        lines = [printable(f"{name}: {value}") for name, value in named.items()]
        if self.layer is not None:
            lines += [f"{self.pathway} at layer {self.layer}, where the probe's P(correct) is:"]
            before, after = self.baselines.loc[self.layer], self.probabilities.loc[self.layer]
            lines += [
                f"  {before[name]:4.0%} → {after[name]:4.0%}  {name}" for name in before.index
            ]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        [row] = describe_rows(self._study, self.row.to_frame().T)
        tables = self.baselines, self.probabilities
        return render(
            "example.html",
            row=row,
            dataset=self.row["dataset"],
            model=Runs(self._study).named[0][0],
            pathway=self.pathway,
            experiments={
                name: [percent(table[name].to_numpy()).tolist() for table in tables]
                for name in self.baselines
            },
            layer=self.layer,
            position=position_name(self.position),
            style=assets("shared.css", "example.css"),
        )


def open_example(
    study: SavedRun, id: str | int, dataset: str | None, position: str | None
) -> ExampleView:
    """See `Study.example`."""
    found = _find(study.examples, id, dataset)
    row, position = found.iloc[0], one_of(position or DEFAULT_POSITION, "position", POSITIONS)
    own = where(study.examples, dataset=row["dataset"])
    probed = {rows.position: rows for _, rows in held_out_rows({**study.tables, "examples": own})}
    if probed:
        one_of(position, "position", probed)
    train = row["split"] == "train"
    if not probed or pd.notna(row["excluded"]) or (train and position != DEFAULT_POSITION):
        return ExampleView(row, pd.DataFrame(), pd.DataFrame(), position, None, study)
    test = probed[position]
    if train:
        readings, place = readings_of_train(study, found, test), 0
    else:
        readings = readings_of_test(test, all_curves(test))
        place = pd.Index(test.examples["id"]).get_loc(row["id"])
    taken = [each for each in readings.experiments if not np.isnan(each.after[place]).any()]
    before = {each.label: each.before[place] for each in taken}
    after = {UNTOUCHED: taken[0].before[place]} | {each.label: each.after[place] for each in taken}
    probabilities, baselines = (pd.DataFrame(c).rename_axis("layer") for c in (after, before))
    return ExampleView(row, probabilities, baselines, position, readings.layer, study)


def _find(examples: pd.DataFrame, id: str | int, dataset: str | None) -> pd.DataFrame:
    if dataset is not None:
        examples = where(examples, dataset=one_of(dataset, "dataset", examples["dataset"].unique()))
    found = examples[examples["id"].astype(str) == str(id)]
    if found.empty:
        raise AnchorlensError(
            f"There is no example {id!r:.80}. The ids are in study.examples, such as "
            f"{examples['id'].iat[0]!r}."
        )
    if len(found) > 1:
        raise AnchorlensError(
            f"The id {id!r} is in several data sets: {', '.join(found['dataset'])}. "
            "Choose one with dataset=."
        )
    return found
