"""What is measured on one example, from a probe's output before and after an intervention."""

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

Q_ANCHORED, A_ANCHORED, ALL = "Q-Anchored", "A-Anchored", "all"


def verdict(p_correct: ArrayLike) -> Bool[np.ndarray, "*shape"]:
    """Whether the probe judges the answer correct."""
    return np.asarray(p_correct) > 0.5


def flipped(before: ArrayLike, after: ArrayLike) -> Bool[np.ndarray, "*shape"]:
    """Whether the verdict changed. Under knockout, this is what makes an example Q-Anchored."""
    return verdict(before) != verdict(after)


def delta_p(before: ArrayLike, after: ArrayLike) -> Float[np.ndarray, "*shape"]:
    """The change, in points, of the probability of the verdict that the probe gave before."""
    return np.where(verdict(before), 100, -100) * (np.asarray(after) - np.asarray(before))


def question_dependence(
    before: Float[np.ndarray, "example layer"],
    after: Float[np.ndarray, "example layer"],
    correct: Bool[np.ndarray, " example"],
    train: Bool[np.ndarray, " example"],
) -> Float[np.ndarray, "example layer"]:
    """The share of a probe's margin that knockout takes away, with the common shift removed.

    A margin is the distance of a logit from the midpoint between the mean logits of right and of
    wrong answers. Each run has its own midpoint, so what knockout does to all examples alike
    cancels, and a margin on either side can be lost. Above one half counts as Q-Anchored.

    Args:
        before: The probe's logits on the untouched model; out of fold on `train` rows.
        after: The same probe's logits under knockout.
        correct: Whether each answer is right. Only `train` rows are read.
        train: The rows that fix the midpoints.

    Returns:
        From 0 (the whole margin is kept) to 1 (it is gone or reversed).
    """

    def margin(logits: np.ndarray) -> np.ndarray:
        return logits - (logits[train & correct].mean(0) + logits[train & ~correct].mean(0)) / 2

    had, has = margin(before), margin(after)
    kept = np.divide(has, had, out=np.ones_like(had), where=had != 0)
    return np.clip(1 - kept, 0, 1)
