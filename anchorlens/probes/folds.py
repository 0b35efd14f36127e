"""Cross-validation folds, and whether the labels can support them."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from anchorlens.arguments import integer
from anchorlens.errors import AnchorlensError
from anchorlens.stats import group_labels

FOLDS = 5
MIN_CLASS = 3


def group_codes(groups: ArrayLike | None, rows: int) -> Int[np.ndarray, " row"]:
    """Groups as integers from 0. Without `groups`, each row is its own."""
    return pd.factorize(group_labels(groups, rows), use_na_sentinel=False)[0]


def assign_folds(
    labels: Bool[np.ndarray, "row ..."], groups: ArrayLike, folds: int = FOLDS, seed: int = 0
) -> Int[np.ndarray, " row"]:
    """A fold for each row. A group stays whole, and each class is spread over the folds."""
    if integer(folds, "folds") < 2:
        raise AnchorlensError(f"Cross-validation needs at least 2 folds, not {folds}.")
    group = group_codes(groups, len(labels))
    size = np.bincount(group)
    share = np.bincount(group, labels.reshape(len(labels), -1).mean(1)) / size
    rng = np.random.default_rng(integer(seed, "seed", 0))
    order = np.lexsort((rng.random(len(size)), share))
    return (np.argsort(order) % folds)[group]


def can_fit(labels: Bool[np.ndarray, " row"], groups: ArrayLike) -> bool:
    """Whether each class has enough rows, and in enough groups to reach every fold's training."""
    sides = (np.asarray(groups)[side] for side in (labels, ~labels))
    return all(len(side) >= MIN_CLASS and len(set(side)) > 1 for side in sides)


def require_both_classes(labels: Bool[np.ndarray, " row"], groups: ArrayLike) -> None:
    """Raise an error that names the cause unless `can_fit`."""
    if can_fit(labels, groups):
        return
    right, wrong = int(labels.sum()), int((~labels).sum())
    cause = "all one class" if 0 in (right, wrong) else "too few of one class"
    raise AnchorlensError(
        f"Cannot fit a probe: the training rows are {cause} ({right} right, {wrong} wrong). "
        f"It needs {MIN_CLASS} of each, from at least 2 subjects. Use more rows, "
        f"or {'easier' if right < wrong else 'harder'} questions."
    )
