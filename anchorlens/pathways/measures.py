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
    """The share of a probe's margin that knockout takes away, with the common shift removed.

    A margin is the distance of a logit from the midpoint between the mean logits of right and of
    wrong answers. Each run has its own midpoint, so what knockout does to all examples alike
    cancels, and a margin on either side can be lost. Above one half counts as Q-Anchored.

    Args:
        before: The probe's logits `[example, layer]` on the untouched model. Those of `train` rows
            are out of fold.
        after: The same probe's logits under knockout.
        correct: Whether each answer is right. Only `train` rows are read.
        train: The rows that fix the midpoints.

    Returns:
        From 0 (the whole margin is kept) to 1 (it is gone or reversed).

    Example:
        >>> before, after = np.array([[2.0], [-2.0]]), np.array([[-9.0], [-11.0]])
        >>> al.pathways.question_dependence(before, after, [True, False], [True, True]).tolist()
        [[0.5], [0.5]]
    """
    require_same_order(correct=correct, train=train)
    fitted = as_booleans(train, "train")
    right = as_booleans(as_array(correct, "correct")[fitted], "correct")

    def margin(logits: Float[np.ndarray, "example *layer"]) -> Float[np.ndarray, "example *layer"]:
        return logits - (logits[fitted][right].mean(0) + logits[fitted][~right].mean(0)) / 2

    had, has = margin(as_numbers(before, "before")), margin(as_numbers(after, "after"))
    kept = np.divide(has, had, out=np.ones_like(had), where=had != 0)
    return np.clip(1 - kept, 0, 1)
