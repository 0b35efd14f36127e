"""Cross-validation folds, and whether the labels can support them."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from anchorlens.arguments import integer
from anchorlens.arrays import group_labels
from anchorlens.errors import AnchorlensError

FOLDS = 5
#: The fewest training rows of each class that a probe can be fitted on.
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
    sizes = np.bincount(group)
    positive_rate = np.bincount(group, labels.reshape(len(labels), -1).mean(1)) / sizes
    # Sort the groups by their rate of positives, with ties at random, and give them out in turn.
    rng = np.random.default_rng(integer(seed, "seed", 0))
    order = np.lexsort((rng.random(len(sizes)), positive_rate))
    return (np.argsort(order) % folds)[group]


def can_fit(labels: Bool[np.ndarray, " row"], groups: ArrayLike) -> bool:
    """Whether each class has `MIN_CLASS` rows, from at least two groups.

    A class that lay within one group would be missing whenever that group's fold was held out.
    """
    by_class = (np.asarray(groups)[members] for members in (labels, ~labels))
    return all(len(found) >= MIN_CLASS and len(set(found)) > 1 for found in by_class)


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
