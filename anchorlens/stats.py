"""Estimates with 95% bands, from a bootstrap that resamples whole groups (subjects).

A resample is a vector of counts, one per group, so all resamples of all columns are one matrix
product. NaN marks a row that is absent from a column, and a column with no rows gives NaN.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from scipy import sparse, special

RESAMPLES = 1000
TAIL = 0.025


class Interval(NamedTuple):
    """An estimate, its 95% band and the number of rows behind it, for each column."""

    value: Float[np.ndarray, "*column"]
    low: Float[np.ndarray, "*column"]
    high: Float[np.ndarray, "*column"]
    n: Int[np.ndarray, "*column"]

    def scaled(self, factor: float) -> "Interval":
        """The same interval in other units; `factor` is positive."""
        return Interval(self.value * factor, self.low * factor, self.high * factor, self.n)


def bootstrap_mean(values: ArrayLike, groups: ArrayLike | None = None, seed: int = 0) -> Interval:
    """The mean of each column of `values[example, ...]`.

    Args:
        values: NaN where a row is absent from a column.
        groups: A label for each row. Rows that share one are resampled together.
        seed: Chooses the resamples. With `groups`, the order of the rows does not matter.
    """
    table, shape = _columns(values)
    resamples, present = _Resamples.of(groups, len(table), seed), ~np.isnan(table)
    return _interval(resamples.means(table), resamples, present, shape)


def bootstrap_share(values: ArrayLike, groups: ArrayLike | None = None, seed: int = 0) -> Interval:
    """The share of ones in each column of zeros and ones, with arguments as `bootstrap_mean`.

    The band is Wilson's, at the sample size that the bootstrap's variance implies. Percentiles
    would give five right answers out of five a band of no width.
    """
    table, shape = _columns(values)
    resamples, present = _Resamples.of(groups, len(table), seed), ~np.isnan(table)
    means, n = resamples.means(table), present.sum(0)
    share, variance = means[0], _nanmean((means[1:] - means[0]) ** 2)
    size = _divide(share * (1 - share), np.where(variance > 1e-12, variance, 0))
    size = np.where(size > 0, np.minimum(size, n), resamples.groups_in(present))
    pull = _divide(special.ndtri(TAIL) ** 2, size)
    centre = (share + pull / 2) / (1 + pull)
    half = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    low, high = np.clip(centre - half, 0, share), np.clip(centre + half, share, 1)
    return Interval(*(part.reshape(shape) for part in (share, low, high, n)))


def bootstrap_gap(
    values: ArrayLike,
    inside: ArrayLike,
    groups: ArrayLike | None = None,
    seed: int = 0,
    *,
    strata: ArrayLike | None = None,
) -> Interval:
    """The mean of the rows `inside` minus the mean of the others, for each column.

    Args:
        values: As for `bootstrap_mean`, as are `groups` and `seed`.
        inside: Booleans in the shape of `values`.
        strata: Integers from 0 in that shape. Rows are then compared within their stratum only,
            with Mantel-Haenszel weights, and `n` counts the rows whose stratum holds both sides.
    """
    table, shape = _columns(values)
    sides = _columns(inside)[0].astype(int)
    levels = np.zeros_like(sides) if strata is None else _columns(strata)[0].astype(int)
    resamples = _Resamples.of(groups, len(table), seed)
    columns = zip(table.T, sides.T, levels.T, strict=True)
    gaps, used = zip(*(resamples.gaps(*column) for column in columns), strict=True)
    return _interval(np.stack(gaps, 1), resamples, np.stack(used, 1), shape)


def auroc(scores: ArrayLike, labels: ArrayLike) -> Float[np.ndarray, "*column"]:
    """The area under the ROC curve for each column of `scores[example, ...]`.

    `labels` has one boolean per row, or the shape of `scores`. Ties count half, and a column
    with one class gives NaN.
    """
    table, shape = _columns(scores)
    once = _Resamples(np.zeros(len(table), int), np.ones((1, 1), np.float64))
    return once.aurocs(table, _labels(labels, table))[0].reshape(shape)


def bootstrap_auroc(
    scores: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    seed: int = 0,
    *,
    baseline: ArrayLike | None = None,
) -> Interval:
    """`auroc` with a band. With `baseline` scores, the paired difference from their AUROC.

    `baseline` has one score per row, or the shape of `scores`.
    """
    table, shape = _columns(scores)
    truth, resamples = _labels(labels, table), _Resamples.of(groups, len(table), seed)
    if baseline is None:
        return _interval(resamples.aurocs(table, truth), resamples, ~np.isnan(table), shape)
    other = _columns(baseline)[0]
    present = ~np.isnan(table + other)
    ours, theirs = (resamples.aurocs(np.where(present, x, np.nan), truth) for x in (table, other))
    return _interval(ours - theirs, resamples, present, shape)


class _Resamples(NamedTuple):
    """Each row's group, and each group's count in each draw. Draw 0 is the sample itself."""

    group: Int[np.ndarray, " example"]
    counts: Float[np.ndarray, "group draw"]

    @classmethod
    def of(cls, groups: ArrayLike | None, rows: int, seed: int) -> "_Resamples":
        labels = np.arange(rows) if groups is None else np.asarray(groups)
        names, group = np.unique(labels, return_inverse=True)
        return cls(group, _draw_counts(len(names), seed))

    def by_group(self, table: Float[np.ndarray, "example column"]) -> np.ndarray:
        rows = np.arange(len(self.group))
        shape = (len(self.counts), len(rows))
        return sparse.csr_array((np.ones(len(rows)), (self.group, rows)), shape) @ table

    def groups_in(self, present: Bool[np.ndarray, "example column"]) -> Int[np.ndarray, " column"]:
        return (self.by_group(present) > 0).sum(0)

    def means(self, table: Float[np.ndarray, "example column"]) -> Float[np.ndarray, "draw column"]:
        # Centring keeps the single-precision products exact enough, whatever the values' offset.
        centre, present = _nanmean(table), ~np.isnan(table)
        parts = (np.where(present, table - centre, 0), present)
        total, size = (self.counts.T @ self.by_group(part).astype(np.float32) for part in parts)
        total[0] = 0
        return centre + _divide(total, size)

    def gaps(
        self,
        values: Float[np.ndarray, " example"],
        side: Int[np.ndarray, " example"],
        stratum: Int[np.ndarray, " example"],
    ) -> tuple[Float[np.ndarray, " draw"], Bool[np.ndarray, " example"]]:
        present = ~np.isnan(values)
        cells = (2 * stratum + side)[present], self.group[present]
        shape = (2 * stratum.max(initial=0) + 2, len(self.counts))
        total, size = (
            sparse.csr_array((part[present], cells), shape) @ self.counts
            for part in (values, np.ones_like(values))
        )
        out, within = size[::2], size[1::2]
        both = np.maximum(out + within, 1)
        gap = ((total[1::2] * out - total[::2] * within) / both).sum(0)
        mixed = (out * within)[:, 0] > 0
        return _divide(gap, (out * within / both).sum(0)), present & mixed[stratum]

    def aurocs(
        self, table: Float[np.ndarray, "example column"], truth: Bool[np.ndarray, "example column"]
    ) -> Float[np.ndarray, "draw column"]:
        return np.stack([self._auroc(*column) for column in zip(table.T, truth.T, strict=True)], 1)

    def _auroc(
        self, scores: Float[np.ndarray, " example"], truth: Bool[np.ndarray, " example"]
    ) -> Float[np.ndarray, " draw"]:
        present = ~np.isnan(scores)
        positive, negative = np.flatnonzero(present & truth), np.flatnonzero(present & ~truth)
        negative = negative[np.argsort(scores[negative])]
        below = np.zeros((len(negative) + 1, self.counts.shape[1]), self.counts.dtype)
        np.cumsum(self.counts[self.group[negative]], axis=0, out=below[1:])
        ranked, wanted = scores[negative], scores[positive]
        beaten = below[ranked.searchsorted(wanted)] + below[ranked.searchsorted(wanted, "right")]
        weights = self.counts[self.group[positive]]
        pairs = weights.sum(0, dtype=float) * below[-1]
        return _divide((weights * beaten).sum(0, dtype=float), 2 * pairs)


@lru_cache(maxsize=1)
def _draw_counts(groups: int, seed: int) -> Float[np.ndarray, "group draw"]:
    rng, counts = np.random.default_rng(seed), np.ones((groups, RESAMPLES + 1), np.float32)
    for draw in range(1, RESAMPLES + 1):
        counts[:, draw] = np.bincount(rng.integers(max(groups, 1), size=groups), minlength=groups)
    return counts


def _interval(
    draws: Float[np.ndarray, "draw column"],
    resamples: _Resamples,
    present: Bool[np.ndarray, "example column"],
    shape: tuple[int, ...],
) -> Interval:
    # Plain percentiles are too narrow for few groups; they are widened as a t interval would be.
    groups = resamples.groups_in(present)
    spare = np.where(groups > 1, groups - 1, np.nan)
    tail = np.nan_to_num(special.ndtr(np.sqrt(groups / spare) * special.stdtrit(spare, TAIL)))
    ordered = np.sort(draws[1:], axis=0)
    last = np.maximum((~np.isnan(ordered)).sum(0) - 1, 0)
    ranks = np.rint([tail * last, (1 - tail) * last]).astype(int)
    low, high = np.where(groups > 1, np.take_along_axis(ordered, ranks, 0), np.nan)
    return Interval(*(part.reshape(shape) for part in (draws[0], low, high, present.sum(0))))


def _columns(values: ArrayLike) -> tuple[Float[np.ndarray, "example column"], tuple[int, ...]]:
    array = np.asarray(values).astype(float)
    return array.reshape(len(array), int(np.prod(array.shape[1:]))), array.shape[1:]


def _labels(labels: ArrayLike, table: np.ndarray) -> Bool[np.ndarray, "example column"]:
    return np.broadcast_to(_columns(labels)[0] > 0, table.shape)


def _nanmean(table: Float[np.ndarray, "row column"]) -> Float[np.ndarray, " column"]:
    return _divide(np.nansum(table, 0), (~np.isnan(table)).sum(0))


def _divide(top: ArrayLike, bottom: np.ndarray) -> np.ndarray:
    return np.asarray(top) / np.where(bottom > 0, bottom, np.nan)
