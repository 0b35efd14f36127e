"""The calibration of scores, and abstention with a guaranteed error rate."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from anchorlens.arguments import number
from anchorlens.arrays import as_numbers, require_same_order
from anchorlens.detect import gaffke
from anchorlens.errors import AnchorlensError
from anchorlens.probes.folds import group_codes

CALIBRATION_BINS = 10
# 0.98, 0.96, ... 0. The guarantee needs them to be fixed before any data is seen.
THRESHOLDS = np.arange(49, -1, -1) / 50
# The significance level is divided among the thresholds in advance. One favoured threshold gets
# most of it, and the rest is spread evenly, in case the scores are not calibrated.
FAVOURED_SHARE, SPREAD_SHARE = 0.8, 0.2
# The favoured threshold is the likeliest to pass if the scores are calibrated. The riskiest answer
# that it admits is wrong at this fraction of the tolerated rate, which leaves the test a margin.
FAVOURED_RISK = 0.8


@dataclass(frozen=True)
class Abstention:
    """The result of `abstention`: a rule to answer only when P(correct) is at least `threshold`.

    Attributes:
        threshold: The lowest P(correct) to answer at. If no threshold can be guaranteed, it is
            infinite and nothing is answered.
        error_rate: The tolerated share of wrong answers among those given.
        confidence: The chance, over draws of the held-out rows, that the rate is kept.
        coverage: The share of the held-out questions that are still answered.
        error: The share of those answers that are wrong, or NaN if there are none.
        n: The number of held-out subjects, which are the independent units.
        questions: The number of held-out questions.
        withheld: How many further questions of a run got no score, and so are not counted above.

    Example:
        Five right answers are too few to guarantee anything:

        >>> rule = al.detect.abstention([0.99] * 5, [True] * 5, error_rate=0.1)
        >>> rule.threshold, rule.coverage
        (inf, 0.0)
    """

    threshold: float
    error_rate: float
    confidence: float
    coverage: float
    error: float
    n: int
    questions: int
    withheld: int = 0

    def __str__(self) -> str:
        promise = (
            f"at most {100 * self.error_rate:g}% wrong at {100 * self.confidence:g}% confidence"
        )
        rows = f"{self.questions} held-out questions"
        if self.n < self.questions:
            rows += f" about {self.n} subjects"
        if self.withheld:
            rows += f" (beside {self.withheld} whose score is withheld)"
        if np.isinf(self.threshold):
            return (
                f"No threshold guarantees {promise} on {rows}, so none is answered. "
                "Tolerate more errors, or use more subjects."
            )
        return (
            f"Answer when P(correct) >= {self.threshold:.2f}: {promise}. Of {rows}, "
            f"{self.coverage:.0%} are answered, and {self.error:.0%} of those wrongly."
        )


def abstention(
    scores: ArrayLike,
    correct: ArrayLike,
    error_rate: float,
    *,
    groups: ArrayLike | None = None,
    confidence: float = 0.9,
    max_group_size: int = 1,
) -> Abstention:
    """Find the lowest threshold at which at most `error_rate` of the answers are wrong.

    The rate is a share of answers, so a subject with ten questions counts ten times. The guarantee
    is for new subjects drawn like the held-out ones, whether or not the scores are calibrated.

    Fifty fixed thresholds are tested from the highest down. Each has a fixed share of the
    significance level `1 - confidence`, and one that passes adds its share to the next.

    Args:
        scores: P(correct) for rows that the detector was not fitted on.
        correct: Whether each answer is right.
        error_rate: The tolerated share of wrong answers, between 0 and 1.
        groups: Each row's subject. Rows of one subject may depend on each other in any way.
        confidence: The chance that the guarantee holds, between 0.5 and 1.
        max_group_size: The most questions that a new subject can have, if that is more than any
            held-out subject has.

    Returns:
        The threshold, with the coverage and error that it gives on these rows.

    Raises:
        AnchorlensError: If a score is not a probability, a label is not true or false, or
            `error_rate` or `confidence` is out of range.

    Example:
        >>> scores = np.repeat([0.95, 0.3], 100)
        >>> correct = np.arange(200) < 130  # All the confident answers, and 30 of the others.
        >>> rule = al.detect.abstention(scores, correct, error_rate=0.1)
        >>> rule.threshold, rule.coverage
        (0.32, 0.5)
    """
    for name, value in {"error rate": error_rate, "confidence": confidence}.items():
        if not 0 < number(value, f"The {name}") < 1:
            raise AnchorlensError(f"The {name} must lie between 0 and 1, not {value}.")
    if confidence < 0.5:
        raise AnchorlensError(
            f"For a {confidence:.0%} risk, give the confidence {1 - confidence:g}."
        )
    require_same_order(scores=scores, groups=groups)
    p_correct, right = _as_scores_and_labels(scores, correct)
    group = group_codes(groups, len(p_correct))
    sizes, answered = np.bincount(group), p_correct >= THRESHOLDS[:, None]
    n_answered = np.array([np.bincount(group, rows) for rows in answered])  # [threshold, group]
    n_wrong = np.array([np.bincount(group, rows & ~right) for rows in answered])
    # A subject's excess is its wrong answers, less those that the rate allows it. The rate is kept
    # exactly when the mean excess is at most zero. The excess is greatest for the largest subject
    # with every answer wrong.
    bound = (1 - error_rate) * max(sizes.max(), max_group_size)
    p_values = [gaffke.p_value(excess, bound) for excess in n_wrong - error_rate * n_answered]
    best = _fallback_procedure(p_values, (1 - confidence) * _level_shares(error_rate))
    counts = len(sizes), len(p_correct)
    if best is None:
        return Abstention(np.inf, error_rate, confidence, 0.0, np.nan, *counts)
    coverage = float(answered[best].mean())
    error = float(n_wrong[best].sum() / n_answered[best].sum())
    return Abstention(float(THRESHOLDS[best]), error_rate, confidence, coverage, error, *counts)


def calibration_error(scores: ArrayLike, correct: ArrayLike) -> float:
    """Compute the expected calibration error (ECE), in ten bins of equal width.

    Args:
        scores: P(correct) for each answer.
        correct: Whether each answer is right.

    Returns:
        The gap between a bin's mean score and its accuracy, averaged over the bins by their sizes.

    Raises:
        AnchorlensError: If a score is not a probability, or a label is not true or false.

    Example:
        >>> al.detect.calibration_error([0.75] * 4, [True, True, False, False])
        0.25
    """
    p_correct, right = _as_scores_and_labels(scores, correct)
    gaps = np.bincount(calibration_bins(p_correct), p_correct - right)
    return float(np.abs(gaps).sum() / len(p_correct))


def calibration_bins(p_correct: Float[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    """The bin that each probability falls in."""
    return np.minimum((p_correct * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)


def _level_shares(error_rate: float) -> Float[np.ndarray, " threshold"]:
    shares = np.full(len(THRESHOLDS), SPREAD_SHARE / len(THRESHOLDS))
    shares[np.abs(THRESHOLDS - (1 - FAVOURED_RISK * error_rate)).argmin()] += FAVOURED_SHARE
    return shares


def _fallback_procedure(p_values: list[float], levels: Float[np.ndarray, " test"]) -> int | None:
    """The last test that passes, where each one that passes carries its level over to the next.

    The chance that any test passes wrongly is at most the sum of `levels`.
    """
    last, carried = None, 0.0
    for test, p_value in enumerate(p_values):
        level = carried + levels[test]
        last, carried = (test, level) if p_value <= level else (last, 0.0)
    return last


def _as_scores_and_labels(
    scores: ArrayLike, correct: ArrayLike
) -> tuple[Float[np.ndarray, " row"], Bool[np.ndarray, " row"]]:
    require_same_order(scores=scores, correct=correct)
    p, right = as_numbers(scores, "scores"), as_numbers(correct, "correct")
    if p.ndim != 1 or p.shape != right.shape or not len(p):
        raise AnchorlensError("Give one score and one label for each of at least one row.")
    if not (((p >= 0) & (p <= 1)).all() and set(right) <= {0, 1}):
        raise AnchorlensError(
            "Scores must be probabilities and labels true or false. Leave out rows without either."
        )
    return p, right.astype(bool)
