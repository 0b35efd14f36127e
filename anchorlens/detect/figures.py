"""The detectors' figures, and the ROC, calibration and risk curves that some of them draw."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from anchorlens import stats
from anchorlens.detect.risk import calibration_bins
from anchorlens.drawing.chart import Chart
from anchorlens.drawing.lines import LineChart, Scale
from anchorlens.drawing.rankings import RankingChart, TransferMatrix
from anchorlens.drawing.style import DASH_DOT, DOTS, GREY, INK, LONG_DASHES, Stroke
from anchorlens.pathways.held_out import Curve

SCORE_CURVES = ("roc", "calibration", "risk_coverage")
#: More points would add to a report's size, and nothing that can be seen.
MOST_THRESHOLDS = 150

#: Each method's plain name, and what it does.
METHODS = {
    "default": ("Saved detector", "Probes on every layer, joined with the answer's probabilities."),
    "one_pass": ("One-pass detector", "The same, with no pass beyond the answer's own."),
    "plain_probe": ("Published probe", "A logistic regression on one layer, as in the paper."),
    "probe": ("Tuned probe", "The same, standardised and regularised."),
    "mixture_of_probes": (
        "Mixture-of-Probes",
        "A probe for each pathway, joined by a gate.",
    ),
    "mixture_random_gate": ("Mixture, random gate", "A control: the gate is random."),
    "mixture_no_split": ("Mixture, no pathways", "A control: the probes ignore the pathways."),
    "pathway_reweighting": ("Pathway Reweighting", "A probe, with attention scaled by pathway."),
    "question_only": ("Probe on the question", "It reads the prompt, before any answer."),
    "answer_length": ("Response length", "The number of characters."),
    "p_true": ("Asking the model", "Its probability of calling its own answer true."),
} | {
    f"{score}_{statistic}": (f"{word} token {score}", "Over the exact answer's tokens.")
    for score in ("probability", "logit")
    for statistic, word in {"mean": "Mean", "min": "Lowest", "max": "Highest"}.items()
}


def method_name(method: str) -> str:
    """What a reader sees. A method without a plain name, such as a user's own, keeps its own."""
    return METHODS[method][0] if method in METHODS else method


#: The methods whose scores are probabilities, and all the methods whose curves are drawn.
_CALIBRATED = {
    "default": Stroke(method_name("default")),
    "probe": Stroke(method_name("probe"), DASH_DOT, "square", INK),
    "plain_probe": Stroke(method_name("plain_probe"), DOTS, "diamond", INK),
}
_DRAWN = _CALIBRATED | {
    "probability_min": Stroke(method_name("probability_min"), LONG_DASHES, "x", GREY)
}
SECTION = "Detectors"
_UNIT = {"range": [-0.02, 1.02]}

FIGURES: dict[str, Chart] = {
    "detectors": RankingChart(
        "Detectors compared",
        "Every method on the same test rows, with 95% intervals. Two intervals can overlap "
        "though one method is ahead: the table has the paired differences.",
        SECTION,
        method_name,
    ),
    "roc": LineChart(
        "ROC",
        "Right answers accepted against wrong ones accepted, as the score needed to pass falls.",
        SECTION,
        {"roc": ""},
        Scale("Right answers accepted", ".1%", settings=_UNIT),
        _DRAWN,
        x=Scale("Wrong answers accepted", ".1%", settings=_UNIT),
        diagonal=True,
        marker=0,
    ),
    "calibration": LineChart(
        "Calibration",
        "On the diagonal, answers given a probability p are right a share p of the time.",
        SECTION,
        {"calibration": ""},
        Scale("Share right", ".2f", settings=_UNIT),
        _CALIBRATED,
        x=Scale("Predicted P(correct)", ".2f", settings=_UNIT),
        diagonal=True,
        marker=6,
    ),
    "risk_coverage": LineChart(
        "Risk against coverage",
        "The error rate if only the most trusted answers are given. Lower is better. Every method "
        "ranks all test rows here, including those whose score the detector would withhold.",
        SECTION,
        {"risk_coverage": ""},
        Scale("Error rate", ".1%", settings={"rangemode": "tozero", "tickformat": ".0%"}),
        _DRAWN,
        x=Scale("Questions answered", ".0%", settings={**_UNIT, "tickformat": ".0%"}),
        marker=0,
    ),
    "transfer": TransferMatrix(
        "Transfer between data sets",
        "The saved detector, fitted on one data set's train rows and tested on another's test "
        "rows.",
        SECTION,
    ),
}


def score_curves(scores: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, Curve]]:
    """Each curve that is drawn from a `scores` table, with the lines that it is taken over."""
    if len(scores):
        drawn = scores[scores["method"].isin(list(_DRAWN))].dropna(subset="score")
        for (_, method), rows in drawn.groupby(["dataset", "method"], sort=False):
            if rows["correct"].nunique() == 2:
                yield from ((rows, curve) for curve in _curves(method, rows))


def _curves(method: str, rows: pd.DataFrame) -> Iterator[Curve]:
    """The curves of one method on one data set. Only `default` has bands."""
    score, right = rows["score"].to_numpy(float), rows[["correct"]].to_numpy(bool)
    share = partial(_share, groups=rows["group"] if method == "default" else None)
    label = method_name(method)
    curve = partial(Curve, series=method, label=label, shown=(score[:, None],), layer=np.nan)
    accepted = score[:, None] >= _thresholds(score)
    hits = _share(right & accepted, right, None)._replace(n=accepted.sum(0))
    yield curve("roc", estimate=lambda: hits, members=accepted, x=accepted[~right[:, 0]].mean(0))
    risk = partial(share, ~right, accepted)
    yield curve("risk_coverage", estimate=risk, members=accepted, x=accepted.mean(0))
    if method in _CALIBRATED:
        bins = calibration_bins(score)
        inside = bins[:, None] == np.unique(bins)
        accuracy, predicted = partial(share, right, inside), score @ inside / inside.sum(0)
        yield curve("calibration", estimate=accuracy, members=inside, x=predicted)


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
    unknown = np.full((hit & inside).shape[1], np.nan)
    n = np.broadcast_to(inside.sum(0), unknown.shape)
    share = np.divide((hit & inside).sum(0), n, out=unknown.copy(), where=n > 0)
    return stats.Interval(share, unknown, unknown, n)
