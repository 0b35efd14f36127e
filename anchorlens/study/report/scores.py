"""From the detectors' scores on test rows to their ROC, calibration and risk curves."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from anchorlens import stats
from anchorlens.detect.risk import calibration_bins
from anchorlens.plots.catalog import FITTED, RANKERS

SCORE_CURVES = ("roc", "calibration", "risk_coverage")
MOST_THRESHOLDS = 150


class Curve(NamedTuple):
    """The points of one curve, and the rows that each of them counts."""

    measure: str
    members: Bool[np.ndarray, "example point"]
    x: Float[np.ndarray, " point"]
    y: stats.Interval


def score_curves(scores: pd.DataFrame) -> pd.DataFrame:
    """The curves of every data set and method that is drawn, in the columns of a summary."""
    lines = [
        {"dataset": dataset, "measure": curve.measure, "series": method, "layer": np.nan}
        | {"x": curve.x, **curve.y._asdict()}
        for (dataset, method), rows in by_method(scores)
        for curve in curves(rows, bands=method == "default")
    ]
    return pd.concat(map(pd.DataFrame, lines), ignore_index=True) if lines else pd.DataFrame()


def by_method(scores: pd.DataFrame) -> Iterator[tuple[tuple[str, str], pd.DataFrame]]:
    """The scores of each data set and method that is drawn, if it has right and wrong answers."""
    if len(scores):
        drawn = scores[scores["method"].isin(list(RANKERS))].dropna(subset="score")
        for key, rows in drawn.groupby(["dataset", "method"], sort=False):
            if rows["correct"].nunique() == 2:
                yield key, rows


def curves(rows: pd.DataFrame, bands: bool = False) -> Iterator[Curve]:
    """The curves of one method on one data set."""
    score, correct = rows["score"].to_numpy(float), rows["correct"].to_numpy(bool)
    groups = rows["group"] if bands else None
    accepted = score[:, None] >= _thresholds(score)
    hits = _share(correct[:, None] & accepted, correct[:, None], None)._replace(n=accepted.sum(0))
    yield Curve("roc", accepted, accepted[~correct].mean(0), hits)
    risk = _share(~correct[:, None], accepted, groups)
    yield Curve("risk_coverage", accepted, accepted.mean(0), risk)
    if rows["method"].iat[0] in FITTED:
        bins = calibration_bins(score)
        inside = bins[:, None] == np.unique(bins)
        predicted = score @ inside / inside.sum(0)
        yield Curve("calibration", inside, predicted, _share(correct[:, None], inside, groups))


def _thresholds(score: Float[np.ndarray, " example"]) -> Float[np.ndarray, " point"]:
    """Scores at evenly spaced ranks, from one that accepts nothing to one that accepts all."""
    ranks = np.linspace(0, len(score) - 1, MOST_THRESHOLDS).round().astype(int)
    return np.append(np.unique(np.sort(score)[ranks]), np.inf)[::-1]


def _share(
    hit: Bool[np.ndarray, "example #point"],
    inside: Bool[np.ndarray, "example #point"],
    groups: pd.Series | None,
) -> stats.Interval:
    """The share of hits among the rows inside, with a band if there are groups to resample."""
    if groups is not None:
        return stats.bootstrap_share(np.where(inside, hit, np.nan), groups)
    n, unknown = inside.sum(0), np.full((hit & inside).shape[1], np.nan)
    share = np.divide((hit & inside).sum(0), n, out=unknown.copy(), where=n > 0)
    return stats.Interval(share, unknown, unknown, n)
