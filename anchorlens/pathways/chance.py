"""What a probe's AUROC would be if the grades had nothing to do with the activations."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from anchorlens import stats
from anchorlens.pathways.tables import Grid

#: The smallest p-value is about the inverse of this.
PERMUTATIONS = 2000


class PermutationTest(NamedTuple):
    """For each layer, the AUROCs that permuted grades give, and the p-value of the true grades."""

    chance: stats.Interval
    p: Float[np.ndarray, " layer"]


def permutation_test(
    scores: Grid,
    labels: Bool[np.ndarray, " example"],
    groups: Int[np.ndarray, " example"],
    seed: int,
) -> PermutationTest:
    """Test whether held-out scores rank the labels better than chance.

    No test label has reached the probes or the choice of their layer, so the test is exact without
    fitting them again.
    """
    labellings = np.vstack([labels, shuffle_by_group(labels, groups, PERMUTATIONS, seed)])
    positives, negatives = labels.sum(), (~labels).sum()
    # The Mann-Whitney form of the AUROC. Half-integers add exactly, so ties stay ties.
    rank_sums = labellings @ pd.DataFrame(scores).rank().to_numpy()
    aurocs = (rank_sums - positives * (positives + 1) / 2) / (positives * negatives or np.nan)
    p = np.where(np.isnan(aurocs[0]), np.nan, (aurocs >= aurocs[0]).mean(0))
    return PermutationTest(spread(aurocs[1:], len(labels)), p)


def shuffle_by_group(
    labels: Bool[np.ndarray, " example"], groups: Int[np.ndarray, " example"], times: int, seed: int
) -> Bool[np.ndarray, "shuffle example"]:
    """Exchange the labels of whole groups of the same size, and shuffle them within each group.

    Rows about one subject are often all right or all wrong. Shuffling single rows would lose that,
    and make chance look narrower than it is.
    """
    rng, shuffled = np.random.default_rng(seed), np.empty((times, len(labels)), bool)
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)[groups[order]]
    for size in np.unique(sizes):
        members = order[sizes == size].reshape(-1, size)
        exchanged = rng.permuted(np.tile(np.arange(len(members)), (times, 1)), axis=1)
        shuffled[:, members] = rng.permuted(labels[members][exchanged], axis=2)
    return shuffled


def spread(draws: Float[np.ndarray, "shuffle layer"], rows: int) -> stats.Interval:
    """The median over the shuffles, and the range that holds 95% of them."""
    value, low, high = np.quantile(draws, [0.5, stats.TAIL, 1 - stats.TAIL], axis=0)
    return stats.Interval(value, low, high, np.full(draws.shape[1], rows))
