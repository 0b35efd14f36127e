"""The test rows of one data set at one position, and the curves that can be taken over them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped
from scipy.special import expit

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
#: Takes values `[example, point]`, each row's subject and a seed.
Estimator = Callable[..., stats.Interval]

# Rows are matched on probe score in strata that are narrow, yet likely to hold both pathways.
STRATUM_ROWS, MOST_STRATA = 10, 50


class Effect(NamedTuple):
    """P(correct) before and after an intervention. `label` completes the heading "After ..."."""

    label: str
    before: Grid
    after: Grid

    @property
    def delta(self) -> Grid:
        """ΔP."""
        return delta_p(self.before, self.after)

    @property
    def flips(self) -> Grid:
        """1 where the verdict changed, 0 where it did not, and NaN where the row took no part."""
        absent = np.isnan(self.before + self.after)
        return np.where(absent, np.nan, flipped(*np.where(absent, 0, [self.before, self.after])))


class Score(NamedTuple):
    """One probability for each row and layer, such as another probe's. `label` is its heading."""

    label: str
    values: Grid


@dataclass(frozen=True)
class Curve:
    """One series of a measure. The summary stores its points, and the report lists their rows.

    Attributes:
        measure: What is measured.
        series: On which rows, or by which method.
        estimate: Computes the points with their bands. Listing the rows does not need that.
        members: The rows behind each point, as many as its `n`. A single column serves all the
            points.
        label: Names what the list of rows shows: the intervention, or else the one score.
        shown: The line's own probabilities for that list: before and after, or one score.
        layer: The layer of all the points, if there is not one point for each layer.
        x: Each point's place along a further axis, or the head that all of them belong to.
    """

    measure: str
    series: str
    estimate: Callable[[], stats.Interval]
    members: Bool[np.ndarray, "example #point"]
    label: str
    shown: tuple[Grid, ...]
    layer: float | None = None
    x: Float[np.ndarray, " point"] | float = np.nan

    def table(self) -> pd.DataFrame:
        """The points, as lines of the summary."""
        points = self.estimate()
        layer = range(len(points.n)) if self.layer is None else self.layer
        names = {"measure": self.measure, "series": self.series, "layer": layer, "x": self.x}
        return pd.DataFrame(names | points._asdict())


@dataclass(frozen=True)
class HeldOutRows:
    """Arrays are `[example, layer]`, with NaN for a row that an experiment left out.

    The methods that yield curves yield none if no row has a value. Their `effect` is what the
    report shows of each row behind a point, which by default is the knockout.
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
    def n_layers(self) -> int:
        return len(where(self.tables["layers"], position=self.position))

    @cached_property
    def subjects(self) -> Int[np.ndarray, " example"]:
        """The unit of resampling."""
        return pd.factorize(self.examples["group"], sort=True)[0]

    @cached_property
    def knockout(self) -> Effect:
        before, after = (self._probabilities(column, "knockout") for column in ("before", "after"))
        return Effect("knockout", before, after)

    def effect(self, name: str, label: str) -> Effect:
        """What `Sample.effects` stored under a name."""
        return Effect(label, self.knockout.before, self._probabilities("after", name))

    def sweep(self, name: str, label: str, **lines: object) -> Effect:
        """What `Sample.sweep` stored under a name."""
        before = self.array("sweeps", "before", experiment=name, **lines)
        return Effect(label, before, self.array("sweeps", "after", experiment=name, **lines))

    def check(self, name: str) -> Grid:
        """What an experiment's `check` stored under a name."""
        return self.array("checks", "value", check=name)

    def probabilities(self, name: str, label: str) -> Score:
        """The logits that a `check` stored under a name, as probabilities."""
        return Score(label, expit(self.check(name)))

    def column(self, name: str) -> Grid:
        """A column of the examples, repeated for each layer."""
        values = self.examples.reindex(columns=[name])[name].astype("Float64")
        return np.repeat(values.to_numpy(float, na_value=np.nan)[:, None], self.n_layers, 1)

    def array(self, table: str, column: str, **lines: object) -> Grid:
        """One column of the matching lines of a table."""
        matching = where(self.tables[table], **lines)
        return to_array(matching, column, self.examples["id"], self.n_layers)

    def _probabilities(self, column: str, name: str) -> Grid:
        if self.position == DEFAULT_POSITION:
            return self.array("effects", column, experiment=name)
        return self.array("positions", column, experiment=name, position=self.position)

    @cached_property
    def q_anchored(self) -> Bool[np.ndarray, "example layer"]:
        """Each row's pathway at each layer."""
        return flipped(self.knockout.before, self.knockout.after)

    @cached_property
    def everyone(self) -> Bool[np.ndarray, "example 1"]:
        return np.ones((len(self.examples), 1), bool)

    def pathways(self, q_anchored: Bool[np.ndarray, "example #layer"] | None = None) -> Groups:
        """The two pathways and their union; by default the paper's, found anew at each layer."""
        inside = self.q_anchored if q_anchored is None else q_anchored
        return {Q_ANCHORED: inside, A_ANCHORED: ~inside, ALL: self.everyone}

    def chosen_pathways(self) -> Groups:
        """The pathways as they are at the chosen layer."""
        return self.pathways(self.q_anchored[:, [self.layer]])

    def verdicts(self) -> Groups:
        """The rows by the untouched probe's verdict."""
        judged = verdict(self.knockout.before)
        return {"judged correct": judged, "judged wrong": ~judged, ALL: self.everyone}

    def curve(
        self,
        measure: str,
        series: str,
        estimate: Callable[[], stats.Interval],
        members: Bool[np.ndarray, "example #point"],
        effect: Effect | Score | None = None,
    ) -> Curve:
        """A curve with a point for each layer."""
        label, *shown = effect or self.knockout
        return Curve(measure, series, estimate, members, str(label), tuple(map(np.asarray, shown)))

    def means(
        self,
        measure: str,
        values: Shaped[np.ndarray, "example point"],
        groups: Groups,
        effect: Effect | Score | None = None,
        estimator: Estimator = stats.bootstrap_mean,
    ) -> Iterator[Curve]:
        """The mean of `values` in each group."""
        if has_values(values):
            for series, inside in groups.items():
                own = np.where(inside, values, np.nan)
                estimate = partial(estimator, own, self.subjects, self.seed)
                yield self.curve(measure, series, estimate, ~np.isnan(own), effect)

    def percents(
        self,
        measure: str,
        values: Shaped[np.ndarray, "example point"],
        groups: Groups,
        effect: Effect | Score | None = None,
    ) -> Iterator[Curve]:
        """The percentage of ones in each group."""
        return self.means(measure, values, groups, effect, in_percent(stats.bootstrap_share))

    def aurocs(
        self,
        measure: str,
        series: str,
        scores: Grid,
        labels: Shaped[np.ndarray, "example layer"],
        baseline: Grid | None = None,
        effect: Effect | Score | None = None,
    ) -> Iterator[Curve]:
        """How well `scores` rank `labels`, or how much better than `baseline` does."""
        if has_values(scores) and (baseline is None or has_values(baseline)):
            estimate = partial(
                stats.bootstrap_auroc, scores, labels, self.subjects, self.seed, baseline=baseline
            )
            known = ~np.isnan(scores + labels + (0 if baseline is None else baseline))
            yield self.curve(measure, series, estimate, known, effect)

    def gaps(self, measure: str, values: Grid, effect: Effect | None = None) -> Iterator[Curve]:
        """Q-Anchored minus A-Anchored: over all rows, and among rows of similar probe score."""
        if has_values(values):
            known = ~np.isnan(values)
            gap = partial(stats.bootstrap_gap, values, self.q_anchored, self.subjects, self.seed)
            strata = _strata(np.where(known, self.knockout.before, np.nan))
            compared = known & _in_mixed_stratum(strata, self.q_anchored, known)
            matched = partial(gap, strata=strata)
            yield self.curve(f"matched_{measure}", "raw", gap, known, effect)
            yield self.curve(f"matched_{measure}", "matched", matched, compared, effect)

    def densities(
        self,
        measure: str,
        mass: Shaped[np.ndarray, "example bin"],
        bins: Shaped[np.ndarray, " bin"],
    ) -> Iterator[Curve]:
        """The percentage of all rows in each bin, so that the pathways add up to the whole.

        `mass` is True in a row's one bin, or else spreads the row over all the bins. A point's `n`
        counts the rows that have some mass there.
        """
        one_bin, known = mass.dtype == bool, ~np.isnan(mass[:, :1])
        estimator = in_percent(stats.bootstrap_share if one_bin else stats.bootstrap_mean)

        def estimate(inside: Bool[np.ndarray, "example 1"]) -> stats.Interval:
            points = estimator((mass * inside).astype(float), self.subjects, self.seed)
            value, low, high = np.where((inside & known).any(), points[:3], np.nan)
            n = np.broadcast_to(inside & (mass if one_bin else known), mass.shape).sum(0)
            return stats.Interval(value, low, high, n)

        (label, *shown), centres = self.knockout, bins.astype(float)
        for series, inside in self.chosen_pathways().items():
            members, points = inside & (mass if one_bin else known), partial(estimate, inside)
            yield Curve(measure, series, points, members, label, (*shown,), self.layer, centres)


def held_out_rows(
    tables: Mapping[str, pd.DataFrame], seed: int = 0
) -> Iterator[tuple[str, HeldOutRows]]:
    """Each analysed data set's name with its test rows, once for each position."""
    test = where(tables["examples"], split="test")
    test = usable(test) if "excluded" in test else test
    filled = [name for name in TABLES if len(tables.get(name, ()))]
    for dataset, examples in test.groupby("dataset", sort=False):
        own = merge_tables([{name: where(tables[name], dataset=dataset) for name in filled}])
        for position in own["layers"]["position"].unique():
            yield str(dataset), HeldOutRows(examples, own, position, seed)


def has_values(values: Shaped[np.ndarray, "*shape"]) -> bool:
    """Whether any row took part."""
    return not np.isnan(values).all()


def in_percent(estimator: Estimator) -> Estimator:
    return lambda *arguments: estimator(*arguments).scaled(100)


def _strata(p_correct: Grid) -> Int[np.ndarray, "example layer"]:
    """Numbers for sets of rows with neighbouring scores. No set holds both verdicts."""
    size = max(STRATUM_ROWS, (~np.isnan(p_correct)).sum(0).max() // MOST_STRATA)
    ranks = pd.DataFrame(p_correct).rank(method="min").fillna(1).to_numpy(int) - 1
    return ranks // size + verdict(p_correct)


def _in_mixed_stratum(
    strata: Int[np.ndarray, "example layer"],
    q_anchored: Bool[np.ndarray, "example layer"],
    known: Bool[np.ndarray, "example layer"],
) -> Bool[np.ndarray, "example layer"]:
    """Whether a row's stratum holds both pathways."""
    cells = strata * strata.shape[1] + np.arange(strata.shape[1])
    return np.isin(cells, cells[known & q_anchored]) & np.isin(cells, cells[known & ~q_anchored])
