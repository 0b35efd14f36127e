"""The test rows of one data set at one position, and the estimates that can be taken over them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from anchorlens import stats
from anchorlens.pathways.measures import A_ANCHORED, ALL, Q_ANCHORED, delta_p, flipped, verdict
from anchorlens.pathways.positions import DEFAULT_POSITION
from anchorlens.pathways.tables import (
    TABLES,
    Grid,
    Tables,
    best_layer,
    merge_tables,
    to_array,
    usable,
    where,
)

Groups = Mapping[str, Bool[np.ndarray, "example #layer"]]
Lines = Iterator[pd.DataFrame]

STRATUM_ROWS, MOST_STRATA = 10, 50
DELTA_BINS = np.arange(-100, 51, 10)


@dataclass(frozen=True)
class Rows:
    """Arrays are `[example, layer]`, with NaN for a row that an experiment left out.

    Each estimate yields lines of the summary, or nothing if no row has a value.
    """

    examples: pd.DataFrame
    tables: Tables
    position: str
    seed: int

    @cached_property
    def layer(self) -> int:
        """The layer chosen inside train."""
        return best_layer(self.tables["layers"], self.position)

    @cached_property
    def knockout(self) -> tuple[Grid, Grid]:
        """P(correct) before and after the knockout."""
        return self.effect("knockout")

    @cached_property
    def q_anchored(self) -> Bool[np.ndarray, "example layer"]:
        """Each row's pathway at each layer."""
        return flipped(*self.knockout)

    @cached_property
    def subjects(self) -> Int[np.ndarray, " example"]:
        """The unit of resampling."""
        return pd.factorize(self.examples["group"], sort=True)[0]

    @cached_property
    def layers(self) -> int:
        """The model's depth."""
        return len(where(self.tables["layers"], position=self.position))

    def array(self, table: str, column: str, **values: object) -> Grid:
        """One column of the matching lines of a table."""
        lines = where(self.tables[table], **values)
        return to_array(lines, column, self.examples["id"], self.layers)

    def effect(
        self, experiment: str, table: str = "effects", **values: object
    ) -> tuple[Grid, Grid]:
        """P(correct) before and after an experiment."""
        if self.position != DEFAULT_POSITION:
            table, values = "positions", {"position": self.position}
        lines = where(self.tables[table], experiment=experiment, **values)
        ids = self.examples["id"]
        before, after = (to_array(lines, name, ids, self.layers) for name in ("before", "after"))
        return before, after

    def check(self, name: str) -> Grid:
        """The values that `analyse` stored for a check."""
        return self.array("checks", "value", check=name)

    def column(self, name: str) -> Grid:
        """A column of the examples, repeated for each layer."""
        values = self.examples.reindex(columns=[name])[name].astype("Float64")
        return np.repeat(values.to_numpy(float, na_value=np.nan)[:, None], self.layers, 1)

    def pathways(self, q_anchored: Bool[np.ndarray, "example #layer"] | None = None) -> Groups:
        """The two pathways and their union; by default the paper's, found anew at each layer."""
        inside = self.q_anchored if q_anchored is None else q_anchored
        return {Q_ANCHORED: inside, A_ANCHORED: ~inside, ALL: np.ones_like(inside)}

    def chosen_pathways(self) -> Groups:
        """`pathways` as they are at the chosen layer."""
        return self.pathways(self.q_anchored[:, [self.layer]])

    def delta_bins(self) -> Bool[np.ndarray, "example bin"]:
        """Which of `DELTA_BINS` is nearest to each row's ΔP at the chosen layer."""
        change = delta_p(*self.knockout)[:, [self.layer]]
        return np.eye(len(DELTA_BINS), dtype=bool)[np.abs(change - DELTA_BINS).argmin(1)]

    def verdicts(self) -> Groups:
        """The rows by the untouched probe's verdict."""
        judged = verdict(self.knockout[0])
        return {"judged correct": judged, "judged wrong": ~judged, ALL: np.ones_like(judged)}

    def means(
        self,
        measure: str,
        values: Grid,
        groups: Groups,
        estimate: Callable[..., stats.Interval] = stats.bootstrap_mean,
        scale: float = 1,
    ) -> Lines:
        """The mean of `values` in each group."""
        for series, inside in groups.items() if has_values(values) else ():
            interval = estimate(np.where(inside, values, np.nan), self.subjects, self.seed)
            yield lines_of(measure, series, interval.scaled(scale))

    def percents(self, measure: str, values: np.ndarray, groups: Groups) -> Lines:
        """The percentage of ones in each group."""
        return self.means(measure, values, groups, stats.bootstrap_share, 100)

    def auroc(
        self, measure: str, series: str, scores: Grid, labels: Grid, baseline: Grid | None = None
    ) -> Lines:
        """How well `scores` rank `labels`, or how much better than `baseline` does."""
        if has_values(scores) and (baseline is None or has_values(baseline)):
            band = stats.bootstrap_auroc(
                scores, labels, self.subjects, self.seed, baseline=baseline
            )
            yield lines_of(measure, series, band)

    def gaps(self, measure: str, values: Grid) -> Lines:
        """Q-Anchored minus A-Anchored: over all rows, and among rows of like probe score."""
        if not has_values(values):
            return
        matched = _strata(np.where(np.isnan(values), np.nan, self.knockout[0]))
        for series, strata in {"raw": None, "matched": matched}.items():
            gap = stats.bootstrap_gap(
                values, self.q_anchored, self.subjects, self.seed, strata=strata
            )
            yield lines_of(f"matched_{measure}", series, gap)


def each_rows(tables: Mapping[str, pd.DataFrame], seed: int = 0) -> Iterator[tuple[str, Rows]]:
    """Each analysed data set's name with its test rows, once for each position."""
    test = where(tables["examples"], split="test")
    test = usable(test) if "excluded" in test else test
    filled = [name for name in TABLES if len(tables.get(name, ()))]
    for dataset, examples in test.groupby("dataset", sort=False):
        own = merge_tables([{name: where(tables[name], dataset=dataset) for name in filled}])
        for position in own["layers"]["position"].unique():
            yield str(dataset), Rows(examples, own, position, seed)


def has_values(values: np.ndarray) -> bool:
    """Whether any row took part."""
    return not np.isnan(values).all()


def lines_of(measure: str, series: str, interval: stats.Interval) -> pd.DataFrame:
    """An estimate for each layer as lines of the summary."""
    names = {"measure": measure, "series": series, "layer": range(len(interval.n)), "x": np.nan}
    return pd.DataFrame({**names, **interval._asdict()})


def _strata(p_correct: Grid) -> Int[np.ndarray, "example layer"]:
    """Runs of rows with neighbouring scores. No run crosses the line between the verdicts."""
    size = max(STRATUM_ROWS, (~np.isnan(p_correct)).sum(0).max() // MOST_STRATA)
    ranks = pd.DataFrame(p_correct).rank(method="min").fillna(1).to_numpy(int) - 1
    return ranks // size + verdict(p_correct)
