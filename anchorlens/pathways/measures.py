"""What is measured on one example, from a probe's output before and after an intervention."""

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from anchorlens.arrays import (
    as_array,
    as_booleans,
    as_numbers,
    as_probabilities,
    require_same_order,
)
from anchorlens.errors import AnchorlensError

Q_ANCHORED, A_ANCHORED, ALL = "Q-Anchored", "A-Anchored", "all"
#: By `question_dependence`, a row is Q-Anchored if more than this share of its evidence changes.
DEPENDENT_ABOVE = 0.5
# In standard deviations. A row this far from the midpoint is as good as certain, so it loses
# nothing by coming back to this distance from a greater one.
MOST_EVIDENCE = 3
# Changes are measured against at least this much, so that a row with no evidence has none to lose.
LEAST_EVIDENCE = 0.1
# Keeps the division finite if all the logits of each class are equal.
SMALLEST_DEVIATION = 1e-9


def verdict(p_correct: ArrayLike) -> Bool[np.ndarray, "*shape"]:
    """Whether the probe judges the answer correct."""
    return as_probabilities(p_correct, "P(correct)") > 0.5


def flipped(before: ArrayLike, after: ArrayLike) -> Bool[np.ndarray, "*shape"]:
    """Find where the verdict changed. Under knockout, that makes an example Q-Anchored.

    Args:
        before: P(correct) on the untouched model.
        after: P(correct) under an intervention.

    Returns:
        Whether the two lie on different sides of one half.

    Raises:
        AnchorlensError: If they are not probabilities, have different axes, or differ in which
            values are NaN.

    Example:
        >>> al.pathways.flipped([0.9, 0.9, 0.2], [0.6, 0.4, 0.7]).tolist()
        [False, True, True]
    """
    before, after = _paired(before, after)
    if (np.isnan(before) != np.isnan(after)).any():
        raise AnchorlensError(
            "Some rows have a probability in only one of before and after, and NaN in the other. "
            "Leave them out. If the model runs in float16, use bfloat16 or float32."
        )
    return verdict(before) != verdict(after)


def delta_p(before: ArrayLike, after: ArrayLike) -> Float[np.ndarray, "*shape"]:
    """Compute ΔP, which is negative where an intervention weakens the probe's verdict.

    Args:
        before: P(correct) on the untouched model.
        after: P(correct) under an intervention.

    Returns:
        The change, in points, of the probability of the verdict that the probe gave before.

    Raises:
        AnchorlensError: If they are not probabilities, or have different axes.

    Example:
        >>> al.pathways.delta_p([0.75, 0.25], [0.5, 0.5]).tolist()
        [-25.0, -25.0]
    """
    before, after = _paired(before, after)
    return np.where(verdict(before), 100, -100) * (after - before)


def _paired(
    before: ArrayLike, after: ArrayLike
) -> tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]:
    one, other = as_probabilities(before, "before"), as_probabilities(after, "after")
    # Broadcasting [example] against [example, 1] would pair every row with every other.
    fit = all(a == b or 1 in (a, b) for a, b in zip(one.shape, other.shape, strict=False))
    if not fit or 0 < one.ndim != other.ndim > 0:
        raise AnchorlensError(
            f"before and after must have the same axes, not the shapes {list(one.shape)} and "
            f"{list(other.shape)}."
        )
    return one, other


def question_dependence(
    before: ArrayLike,
    after: ArrayLike,
    correct: ArrayLike,
    train: ArrayLike,
) -> Float[np.ndarray, "example *layer"]:
    """The share of the evidence for or against an answer that changes under knockout.

    A row's evidence is the distance of its logit from the midpoint between right and wrong
    answers, in standard deviations. Each run has its own midpoint, so what knockout does to all
    rows alike cancels. If a run's logits hardly tell right from wrong, that distance is noise, and
    is discounted. The change is divided by the larger of the two runs' evidence, so it also
    counts when the question had cast doubt on an answer. Above one half is Q-Anchored.

    Args:
        before: A probe's logits `[example, layer]` on the untouched model. Those of `train` rows
            are out of fold.
        after: The logits under knockout. The study takes them from a probe that is fitted anew,
            so that evidence which has only moved does not count as lost.
        correct: Whether each answer is right. Only `train` rows are read.
        train: The rows that fix the midpoints and the scales.

    Returns:
        From 0 (the evidence is the same, or there is none) to 1 (it is gone or reversed).

    Example:
        The first layer's logits are only shifted. The second's no longer tell right from wrong.

        >>> before = np.array([[3.0, 3.0], [2.0, 2.0], [-2.0, -2.0], [-3.0, -3.0]])
        >>> after = np.array([[-7.0, 1.0], [-8.0, -1.0], [-12.0, 1.0], [-13.0, -1.0]])
        >>> correct, train = [True, True, False, False], [True] * 4
        >>> al.pathways.question_dependence(before, after, correct, train)[0].tolist()
        [0.0, 1.0]
    """
    require_same_order(correct=correct, train=train)
    fitted = as_booleans(train, "train")
    right = as_booleans(as_array(correct, "correct")[fitted], "correct")
    had = _evidence(as_numbers(before, "before"), fitted, right)
    has = _evidence(as_numbers(after, "after"), fitted, right)
    larger = np.maximum(np.abs(had), np.abs(has)).clip(min=LEAST_EVIDENCE)
    return np.minimum(np.abs(had - has) / larger, 1)


def _evidence(
    logits: Float[np.ndarray, "example *layer"],
    fitted: Bool[np.ndarray, " example"],
    right: Bool[np.ndarray, " fitted"],
) -> Float[np.ndarray, "example *layer"]:
    high, low = logits[fitted][right], logits[fitted][~right]
    deviation = np.maximum(np.sqrt((high.var(0) + low.var(0)) / 2), SMALLEST_DEVIATION)
    distance = (logits - (high.mean(0) + low.mean(0)) / 2) / deviation
    # For normal classes whose means are d deviations apart, d times the distance is the log
    # likelihood ratio. Past d = 1 the factor stays at 1: a row that keeps its own distance has lost
    # nothing, even if other rows have.
    separation = np.clip((high.mean(0) - low.mean(0)) / deviation, 0, 1)
    return np.clip(separation * distance, -MOST_EVIDENCE, MOST_EVIDENCE)
