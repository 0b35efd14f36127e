"""How far scores can be taken at their word: calibration, and abstention with a guarantee."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from anchorlens.arguments import number
from anchorlens.detect import gaffke
from anchorlens.errors import AnchorlensError
from anchorlens.probes.folds import group_codes
from anchorlens.stats import as_numbers, require_same_order

BINS = 10
# Fixed before any data is seen, which the guarantee relies on.
THRESHOLDS = np.arange(49, -1, -1) / 50


@dataclass(frozen=True)
class Abstention:
    """Answer when P(correct) is at least `threshold`.

    Attributes:
        threshold: Infinite if no threshold can be vouched for: then nothing is answered.
        error_rate: The tolerated share of wrong answers among those given.
        confidence: The chance, over draws of the held-out rows, that the rate is kept.
        coverage: The share of the held-out questions that are still answered.
        error: The share of those answers that are wrong; NaN if there are none.
        n: The number of held-out subjects, which are the independent units.
        questions: The number of held-out questions.
    """

    threshold: float
    error_rate: float
    confidence: float
    coverage: float
    error: float
    n: int
    questions: int

    def __str__(self) -> str:
        promise = (
            f"at most {100 * self.error_rate:g}% wrong at {100 * self.confidence:g}% confidence"
        )
        rows = f"{self.questions} held-out questions"
        if self.n < self.questions:
            rows += f" about {self.n} subjects"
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
    """The lowest threshold at which answers are wrong at most `error_rate` of the time.

    The rate is a share of answers, so a subject with ten questions counts ten times. The guarantee
    is for new subjects drawn like the held-out ones, whether or not the scores are calibrated.
    Each of 50 fixed thresholds gets a test and a fixed share of `1 - confidence`; one that passes
    hands its share on to the next lower one.

    Args:
        scores: P(correct) for rows that the detector was not fitted on.
        correct: Whether each answer is right.
        error_rate: Between 0 and 1.
        groups: Each row's subject. Rows of one subject may depend on each other in any way.
        confidence: Between 0.5 and 1.
        max_group_size: The most questions that a new subject can have, if that is more than any
            held-out subject has.
    """
    for name, value in {"error rate": error_rate, "confidence": confidence}.items():
        if not 0 < number(value, f"The {name}") < 1:
            raise AnchorlensError(f"The {name} must lie between 0 and 1, not {value}.")
    if confidence < 0.5:
        raise AnchorlensError(
            f"For a {confidence:.0%} risk, give the confidence {1 - confidence:g}."
        )
    require_same_order(scores=scores, groups=groups)
    chance, right = _checked(scores, correct)
    group = group_codes(groups, len(chance))
    sizes, answered = np.bincount(group), chance >= THRESHOLDS[:, None]
    given = np.array([np.bincount(group, rows) for rows in answered])
    wrong = np.array([np.bincount(group, rows & ~right) for rows in answered])
    # The rate is kept exactly when a subject's wrong answers, less those that the rate allows it,
    # are at most zero on average. The worst case is the largest subject with every answer wrong.
    worst = (1 - error_rate) * max(sizes.max(), max_group_size)
    p_values = np.array([gaffke.p_value(excess, worst) for excess in wrong - error_rate * given])
    at = _last_passed(p_values, (1 - confidence) * _shares(error_rate))
    counts = len(sizes), len(chance)
    if at is None:
        return Abstention(np.inf, error_rate, confidence, 0.0, np.nan, *counts)
    coverage, error = float(answered[at].mean()), float(wrong[at].sum() / given[at].sum())
    return Abstention(float(THRESHOLDS[at]), error_rate, confidence, coverage, error, *counts)


def calibration_error(scores: ArrayLike, correct: ArrayLike) -> float:
    """Expected calibration error: the mean gap between P(correct) and accuracy, in 10 even bins."""
    chance, right = _checked(scores, correct)
    return float(np.abs(np.bincount(calibration_bins(chance), chance - right)).sum() / len(chance))


def calibration_bins(chance: Float[np.ndarray, " row"]) -> Int[np.ndarray, " row"]:
    """Which of the even bins each probability falls in."""
    return np.minimum((chance * BINS).astype(int), BINS - 1)


def _shares(error_rate: float) -> Float[np.ndarray, " test"]:
    """Most goes to the threshold that is likeliest to pass if the scores are calibrated."""
    likeliest = np.abs(THRESHOLDS - (1 - 0.8 * error_rate)).argmin()
    return 0.8 * np.eye(len(THRESHOLDS))[likeliest] + 0.2 / len(THRESHOLDS)


def _last_passed(
    p_values: Float[np.ndarray, " test"], levels: Float[np.ndarray, " test"]
) -> int | None:
    """The fallback procedure: any test passes wrongly with chance at most the sum of `levels`."""
    last, carried = None, 0.0
    for test, p_value in enumerate(p_values):
        allowed = carried + levels[test]
        last, carried = (test, allowed) if p_value <= allowed else (last, 0.0)
    return last


def _checked(
    scores: ArrayLike, correct: ArrayLike
) -> tuple[Float[np.ndarray, " row"], Bool[np.ndarray, " row"]]:
    require_same_order(scores=scores, correct=correct)
    chance, right = as_numbers(scores, "scores"), as_numbers(correct, "correct")
    if chance.ndim != 1 or chance.shape != right.shape or not len(chance):
        raise AnchorlensError("Give one score and one label for each of at least one row.")
    if not (((chance >= 0) & (chance <= 1)).all() and set(right) <= {0, 1}):
        raise AnchorlensError(
            "Scores must be probabilities and labels true or false. Leave out rows without either."
        )
    return chance, right.astype(bool)
