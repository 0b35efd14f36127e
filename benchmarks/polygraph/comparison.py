"""Each method beside our detector, on that method's own rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from lm_polygraph.ue_metrics import PredictionRejectionArea

from anchorlens import stats

# Past this share of rejected answers, the curve rests on a handful of rows.
MAX_REJECTION = 0.5


def best_forms(rows: pd.DataFrame, uncertainties: pd.DataFrame) -> pd.DataFrame:
    """Each method's form with the highest mean AUROC. Choosing on test rows favours the method."""
    scored = rows.loc[uncertainties.index]
    aurocs = [
        stats.auroc(_as_scores(uncertainties.loc[part.index]), part["correct"])
        for _, part in scored.groupby("dataset")
    ]
    mean = pd.Series(np.mean(aurocs, axis=0), uncertainties.columns)
    return uncertainties[mean.groupby(lambda name: name.split("/")[0], sort=False).idxmax()]


def compare(rows: pd.DataFrame, uncertainties: pd.DataFrame) -> pd.DataFrame:
    """A line for each column of `uncertainties`, with means over the data sets.

    `rows` are all test rows, with our detector's score as `ours`. `lead` is its AUROC minus the
    method's, and `less_error` is the share by which its 1 − AUROC is smaller.
    """
    lines, accuracy = [], rows.groupby("dataset")["correct"].mean()
    for name, scores in _as_scores(uncertainties).items():
        # Ties keep the order of the digests, which says nothing of the grade.
        scored = rows.loc[scores.index].assign(theirs=scores).sort_index()
        parts = [_compare(part, accuracy[dataset]) for dataset, part in scored.groupby("dataset")]
        line: dict[str, Any] = dict(zip(("method", "form"), str(name).split("/"), strict=True))
        line |= {"rows": len(scored), "failed": uncertainties[name].isna().sum()}
        for measure in parts[0]:
            value, low, high = _mean([part[measure] for part in parts])
            line |= {measure: value, f"{measure}_low": low, f"{measure}_high": high}
        lines.append(line)
    table = pd.DataFrame(lines)
    return table.assign(less_error=table["lead"] / (1 - table["auroc"]))


def prediction_rejection_ratio(
    scores: Float[np.ndarray, " row"], correct: Bool[np.ndarray, " row"]
) -> float:
    """LM-Polygraph's area, scaled so that a random order has 0 and the best order has 1."""
    if correct.all() or not correct.any():
        return np.nan
    area, target = PredictionRejectionArea(MAX_REJECTION), correct.astype(float)
    return (area(-scores, target) - target.mean()) / (area(-target, target) - target.mean())


def _as_scores(uncertainties: pd.DataFrame) -> pd.DataFrame:
    """Higher is likelier right. A row on which a method failed counts as its least certain."""
    return -uncertainties.fillna(uncertainties.max())


def _compare(rows: pd.DataFrame, accuracy: float) -> dict[str, stats.Interval]:
    """The measures of one data set, whose test rows are right at the rate `accuracy`."""
    ours, theirs, correct = (rows[name].to_numpy() for name in ("ours", "theirs", "correct"))
    groups = rows["group"].to_numpy()
    ratios = _resampled_ratios(rows, accuracy)
    return {
        "auroc": stats.bootstrap_auroc(theirs, correct, groups),
        "our_auroc": stats.bootstrap_auroc(ours, correct, groups),
        "lead": stats.bootstrap_auroc(ours, correct, groups, baseline=theirs),
        "prr": _interval(ratios[:, 1], len(rows)),
        "our_prr": _interval(ratios[:, 0], len(rows)),
        "prr_lead": _interval(ratios[:, 0] - ratios[:, 1], len(rows)),
    }


def _resampled_ratios(rows: pd.DataFrame, accuracy: float) -> Float[np.ndarray, "draw 2"]:
    """Our ratio and theirs: in the sample, and then in resamples of its subjects.

    The ratio depends on the share of right answers, so the class that a sample thinned out is
    repeated until it has about its share in the test rows.
    """
    correct, scores = rows["correct"].to_numpy(), rows[["ours", "theirs"]].to_numpy()
    weight = np.where(correct, accuracy / correct.mean(), (1 - accuracy) / (1 - correct.mean()))
    repeats = np.rint(weight / weight.min()).astype(int)
    group, subjects = pd.factorize(rows["group"])
    n = len(subjects)
    resamples = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), stats.RESAMPLES)
    ratios = []
    for counts in [np.ones(n, int), *resamples]:
        drawn = np.repeat(np.arange(len(rows)), repeats * counts[group])
        ratios.append([prediction_rejection_ratio(s, correct[drawn]) for s in scores[drawn].T])
    return np.array(ratios)


def _interval(draws: Float[np.ndarray, " draw"], n: int) -> stats.Interval:
    low, high = np.nanquantile(draws[1:], [stats.TAIL, 1 - stats.TAIL])
    return stats.Interval(*map(np.asarray, (draws[0], low, high, n)))


def _mean(parts: Sequence[stats.Interval]) -> tuple[float, float, float]:
    """The data sets are independent, so the margins of their bands add in squares."""
    value, low, high = np.array([(part.value, part.low, part.high) for part in parts]).T
    below, above = (float(np.linalg.norm(end - value)) / len(parts) for end in (low, high))
    return value.mean(), value.mean() - below, value.mean() + above
