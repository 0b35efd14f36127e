"""Estimates with 95% bands, from a bootstrap that resamples whole groups (subjects).

Arguments are arrays, lists, pandas columns or tensors on any device. Their first axis is the rows,
which are paired by position. Each entry along the other axes is a column, and gets its own
estimate. NaN marks a row that is absent from a column, and a column with no rows gives NaN.
"""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike
from scipy import sparse, special

from anchorlens.arguments import integer
from anchorlens.arrays import as_numbers, group_labels, require_same_order
from anchorlens.errors import AnchorlensError

__all__ = [
    "Interval",
    "auroc",
    "bootstrap_auroc",
    "bootstrap_gap",
    "bootstrap_mean",
    "bootstrap_share",
]

# A 95% band leaves out this share on each side, which is 25 of the resamples.
TAIL = 0.025
RESAMPLES = 1000
# A smaller variance among the resamples is only the rounding of their single-precision sums.
MIN_VARIANCE = 1e-12

Columns = Float[np.ndarray, "example column"]


class Interval(NamedTuple):
    """An estimate with its 95% band. Each field has an entry for each column.

    Attributes:
        value: The estimate.
        low: The lower end of the band.
        high: The upper end of the band.
        n: The number of rows behind the estimate.

    Example:
        >>> percent = al.stats.bootstrap_share([1, 1, 1, 0]).scaled(100)
        >>> float(percent.value), int(percent.n)
        (75.0, 4)
    """

    value: Float[np.ndarray, "*column"]
    low: Float[np.ndarray, "*column"]
    high: Float[np.ndarray, "*column"]
    n: Int[np.ndarray, "*column"]

    def scaled(self, factor: float) -> "Interval":
        """Returns the interval times `factor`. A negative one swaps the ends of the band."""
        low, high = (self.high, self.low) if factor < 0 else (self.low, self.high)
        return self._replace(value=self.value * factor, low=low * factor, high=high * factor)


def bootstrap_mean(values: ArrayLike, groups: ArrayLike | None = None, seed: int = 0) -> Interval:
    """Estimate the mean of each column.

    Args:
        values: Numbers of shape `[example, ...]`, with NaN where a row is absent from a column.
        groups: A label for each row. Rows that share one are resampled together. By default, each
            row is its own group.
        seed: Chooses the resamples. With `groups`, the order of the rows does not matter.

    Returns:
        The means with their bands. A column with fewer than two groups has a band of NaN.

    Raises:
        AnchorlensError: If `values` does not hold numbers, or `groups` lacks a label for a row.

    Example:
        >>> mean = al.stats.bootstrap_mean([[1, 10], [2, np.nan], [3, 30]], groups=["a", "a", "b"])
        >>> mean.value, mean.n
        (array([ 2., 20.]), array([3, 2]))
    """
    require_same_order(values=values, groups=groups)
    table, shape = _as_columns(values, "values")
    bootstrap = _Bootstrap(groups, len(table), seed)
    return bootstrap.interval(bootstrap.means(table), ~np.isnan(table), shape)


def bootstrap_share(values: ArrayLike, groups: ArrayLike | None = None, seed: int = 0) -> Interval:
    """Estimate the share of true values in each column.

    The band is Wilson's, at the effective sample size that the bootstrap's variance implies.
    Percentiles would give five right answers out of five a band of no width.

    Args:
        values: Booleans, or zeros and ones, of shape `[example, ...]`.
        groups: As for `bootstrap_mean`.
        seed: As for `bootstrap_mean`.

    Returns:
        The shares, from 0 to 1, with their bands.

    Raises:
        AnchorlensError: If `values` holds other numbers, or `groups` lacks a label for a row.

    Example:
        >>> share = al.stats.bootstrap_share([True] * 5)
        >>> print(f"{share.value:.2f} ({share.low:.2f} to {share.high:.2f})")
        1.00 (0.57 to 1.00)
    """
    require_same_order(values=values, groups=groups)
    table, shape = _as_columns(values, "values")
    table = _as_binary(table, "values", "For the mean of other numbers, use bootstrap_mean.")
    bootstrap, present = _Bootstrap(groups, len(table), seed), ~np.isnan(table)
    means, n = bootstrap.means(table), present.sum(0)
    share, variance = means[0], _nanmean((means[1:] - means[0]) ** 2)
    # Where the resamples do not vary, each group counts as one observation.
    size = _divide(share * (1 - share), np.where(variance > MIN_VARIANCE, variance, 0))
    size = np.where(size > 0, np.minimum(size, n), bootstrap.count_groups(present))
    shrinkage = _divide(special.ndtri(TAIL) ** 2, size)  # z² / n in Wilson's formula
    centre = (share + shrinkage / 2) / (1 + shrinkage)
    radius = np.sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4) / (1 + shrinkage)
    low, high = np.clip(centre - radius, 0, share), np.clip(centre + radius, share, 1)
    return Interval(*(part.reshape(shape) for part in (share, low, high, n)))


def bootstrap_gap(
    values: ArrayLike,
    inside: ArrayLike,
    groups: ArrayLike | None = None,
    seed: int = 0,
    *,
    strata: ArrayLike | None = None,
) -> Interval:
    """Estimate the mean of the rows `inside` minus the mean of the others, for each column.

    Args:
        values: As for `bootstrap_mean`.
        inside: One boolean for each row, or booleans in the shape of `values`.
        groups: As for `bootstrap_mean`.
        seed: As for `bootstrap_mean`.
        strata: Integers from 0, in either of those shapes. Rows are then compared only within
            their stratum, and the strata are joined with Mantel-Haenszel weights.

    Returns:
        The differences with their bands. `n` counts the rows whose stratum holds both sides.

    Raises:
        AnchorlensError: If the shapes do not match, or `inside` or `strata` holds other values.

    Example:
        The gap is 1 within each stratum. Pooling the strata would make it look larger:

        >>> values, inside = [0, 0, 1, 9, 10, 10], [0, 0, 1, 0, 1, 1]
        >>> float(al.stats.bootstrap_gap(values, inside, strata=[0, 0, 0, 1, 1, 1]).value)
        1.0
        >>> float(al.stats.bootstrap_gap(values, inside).value)
        4.0
    """
    require_same_order(values=values, inside=inside, groups=groups, strata=strata)
    table, shape = _as_columns(values, "values")
    sides = _broadcast(inside, "inside", table, shape)
    sides = _as_binary(sides, "inside", "Pass a mask of the rows.")
    levels = np.zeros_like(table) if strata is None else _broadcast(strata, "strata", table, shape)
    table = np.where(np.isnan(sides + levels), np.nan, table)
    sides, levels = np.nan_to_num(sides), np.nan_to_num(levels)
    if (levels < 0).any() or (levels % 1).any():
        raise AnchorlensError(
            "strata must be integers from 0. To bin a score, use pd.qcut(score, 10, labels=False)."
        )
    bootstrap = _Bootstrap(groups, len(table), seed)
    columns = zip(table.T, sides.T.astype(int), levels.T.astype(int), strict=True)
    gaps, compared = zip(*(bootstrap.gaps(*column) for column in columns), strict=True)
    return bootstrap.interval(np.stack(gaps, 1), np.stack(compared, 1), shape)


def auroc(scores: ArrayLike, labels: ArrayLike) -> Float[np.ndarray, "*column"]:
    """Compute the area under the ROC curve for each column. Ties count half.

    Args:
        scores: Numbers of shape `[example, ...]`, higher where the label is likelier true.
        labels: One boolean for each row, or booleans in the shape of `scores`. A row whose label
            is missing is left out.

    Returns:
        The AUROC of each column, or NaN for a column with only one class.

    Raises:
        AnchorlensError: If the shapes do not match, or the labels are not true or false.

    Example:
        >>> float(al.stats.auroc([0.1, 0.4, 0.35, 0.8], [False, False, True, True]))
        0.75
    """
    require_same_order(scores=scores, labels=labels)
    table, shape = _as_columns(scores, "scores")
    table, positive = _with_labels(table, labels, shape)
    # One draw, in which a single group that holds every row counts once.
    group, counts = np.zeros(len(table), int), np.ones((1, 1))
    return _aurocs(table, positive, group, counts)[0].reshape(shape)


def bootstrap_auroc(
    scores: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike | None = None,
    seed: int = 0,
    *,
    baseline: ArrayLike | None = None,
) -> Interval:
    """Estimate the AUROC of each column, or its difference from a baseline's AUROC.

    Args:
        scores: As for `auroc`.
        labels: As for `auroc`.
        groups: As for `bootstrap_mean`.
        seed: As for `bootstrap_mean`.
        baseline: Another method's scores: one for each row, or in the shape of `scores`. Both
            methods are measured on the same rows and resamples, so the band is a paired one.

    Returns:
        The AUROCs with their bands. With `baseline`, each AUROC minus the baseline's.

    Raises:
        AnchorlensError: If the shapes do not match, or the labels are not true or false.

    Example:
        >>> labels = np.arange(200) % 2 == 0
        >>> noise = np.random.default_rng(0).normal(size=200)
        >>> gain = al.stats.bootstrap_auroc(noise + labels, labels, baseline=noise)
        >>> bool(0 < gain.low < gain.value < gain.high)
        True
    """
    require_same_order(scores=scores, labels=labels, groups=groups, baseline=baseline)
    table, shape = _as_columns(scores, "scores")
    table, positive = _with_labels(table, labels, shape)
    bootstrap = _Bootstrap(groups, len(table), seed)
    aurocs = partial(_aurocs, positive=positive, group=bootstrap.group, counts=bootstrap.counts)
    if baseline is None:
        return bootstrap.interval(aurocs(table), ~np.isnan(table), shape)
    other = _broadcast(baseline, "baseline", table, shape)
    present = ~np.isnan(table + other)
    own, base = (aurocs(np.where(present, each, np.nan)) for each in (table, other))
    return bootstrap.interval(own - base, present, shape)


class _Bootstrap:
    """Resamples of whole groups. Draw 0 is the sample itself.

    A draw is a vector that says how often each group was picked. A statistic of all draws and all
    columns is therefore one matrix product.
    """

    def __init__(self, groups: ArrayLike | None, rows: int, seed: int) -> None:
        labels = group_labels(groups, rows)
        if pd.isna(labels).any():
            raise AnchorlensError("Some rows have no label in `groups`. Give each of them its own.")
        names, self.group = np.unique(labels, return_inverse=True)
        self.counts = _draw_counts(len(names), integer(seed, "seed", 0))

    def sum_by_group(
        self, table: Shaped[np.ndarray, "example column"]
    ) -> Float[np.ndarray, "group column"]:
        rows = np.arange(len(self.group))
        shape = (len(self.counts), len(rows))
        return sparse.csr_array((np.ones(len(rows)), (self.group, rows)), shape) @ table

    def count_groups(
        self, present: Bool[np.ndarray, "example column"]
    ) -> Int[np.ndarray, " column"]:
        return (self.sum_by_group(present) > 0).sum(0)

    def means(self, table: Columns) -> Float[np.ndarray, "draw column"]:
        # Centring keeps the single-precision products exact enough, whatever the values' offset.
        centre, present = _nanmean(table), ~np.isnan(table)
        parts = (np.where(present, table - centre, 0), present)
        total, size = (self.counts.T @ self.sum_by_group(part).astype(np.float32) for part in parts)
        total[0] = 0  # The centred sample sums to zero, apart from rounding.
        return centre + _divide(total, size)

    def gaps(
        self,
        values: Float[np.ndarray, " example"],
        side: Int[np.ndarray, " example"],
        stratum: Int[np.ndarray, " example"],
    ) -> tuple[Float[np.ndarray, " draw"], Bool[np.ndarray, " example"]]:
        """One column's gap in each draw, and the rows whose stratum holds both sides."""
        present = ~np.isnan(values)
        # Cell 2s holds the outside rows of stratum s, and cell 2s + 1 its inside rows.
        cells = (2 * stratum + side)[present], self.group[present]
        shape = (2 * stratum.max(initial=0) + 2, len(self.counts))
        total, size = (
            sparse.csr_array((part[present], cells), shape) @ self.counts
            for part in (values, np.ones_like(values))
        )
        n_outside, n_inside = size[::2], size[1::2]
        n, pairs = np.maximum(n_outside + n_inside, 1), n_outside * n_inside
        weighted = ((total[1::2] * n_outside - total[::2] * n_inside) / n).sum(0)
        return _divide(weighted, (pairs / n).sum(0)), present & (pairs[stratum, 0] > 0)

    def interval(
        self,
        draws: Float[np.ndarray, "draw column"],
        present: Bool[np.ndarray, "example column"],
        shape: tuple[int, ...],
    ) -> Interval:
        """A percentile band. For few groups that is too narrow, so it is widened as a t band is."""
        groups = self.count_groups(present)
        dof = np.where(groups > 1, groups - 1, np.nan)
        tail = np.nan_to_num(special.ndtr(np.sqrt(groups / dof) * special.stdtrit(dof, TAIL)))
        ordered = np.sort(draws[1:], axis=0)
        last = np.maximum((~np.isnan(ordered)).sum(0) - 1, 0)
        ranks = np.rint([tail * last, (1 - tail) * last]).astype(int)
        low, high = np.where(groups > 1, np.take_along_axis(ordered, ranks, 0), np.nan)
        return Interval(*(part.reshape(shape) for part in (draws[0], low, high, present.sum(0))))


@lru_cache(maxsize=1)
def _draw_counts(groups: int, seed: int) -> Float[np.ndarray, "group draw"]:
    rng, counts = np.random.default_rng(seed), np.ones((groups, RESAMPLES + 1), np.float32)
    for draw in range(1, RESAMPLES + 1):
        counts[:, draw] = np.bincount(rng.integers(max(groups, 1), size=groups), minlength=groups)
    return counts


def _aurocs(
    table: Columns,
    positive: Bool[np.ndarray, "example column"],
    group: Int[np.ndarray, " example"],
    counts: Float[np.ndarray, "group draw"],
) -> Float[np.ndarray, "draw column"]:
    """The share of positive-negative pairs in the right order, with each row counted as drawn."""
    columns = []
    for scores, is_positive in zip(table.T, positive.T, strict=True):
        present = ~np.isnan(scores)
        positives = np.flatnonzero(present & is_positive)
        negatives = np.flatnonzero(present & ~is_positive)
        negatives = negatives[np.argsort(scores[negatives])]
        # below[k] is how often the k lowest negatives were drawn.
        below = np.zeros((len(negatives) + 1, counts.shape[1]), counts.dtype)
        np.cumsum(counts[group[negatives]], axis=0, out=below[1:])
        # The two sides count a lower negative twice, and a tied one once.
        ranked, wanted = scores[negatives], scores[positives]
        beaten = below[ranked.searchsorted(wanted)] + below[ranked.searchsorted(wanted, "right")]
        weights = counts[group[positives]]
        pairs = weights.sum(0, dtype=float) * below[-1]
        columns.append(_divide((weights * beaten).sum(0, dtype=float), 2 * pairs))
    return np.stack(columns, 1)


def _as_columns(values: ArrayLike, name: str) -> tuple[Columns, tuple[int, ...]]:
    """The values with all axes after the first flattened into one, and the shape of a row."""
    array = as_numbers(values, name).astype(float)
    if not array.ndim:
        raise AnchorlensError(f"{name} needs an entry for each row, not the one number {array}.")
    return array.reshape(len(array), int(np.prod(array.shape[1:]))), array.shape[1:]


def _broadcast(given: ArrayLike, name: str, table: Columns, shape: tuple[int, ...]) -> Columns:
    """An argument with an entry for each row of `table`, or for each of its cells."""
    other, other_shape = _as_columns(given, name)
    if len(other) != len(table) or (other.shape[1] != 1 and other_shape != shape):
        allowed = f"[{len(table)}] or {[len(table), *shape]}" if shape else f"[{len(table)}]"
        found = [len(other), *other_shape]
        raise AnchorlensError(f"{name} must have the shape {allowed}, not {found}.")
    return np.broadcast_to(other, table.shape)


def _as_binary(table: Columns, name: str, remedy: str) -> Columns:
    """Ones, zeros and NaN. The two classes may also be given as -1 and +1."""
    table = table if (table == 0).any() else np.where(table == -1, 0, table)
    if (other := (table != 0) & (table != 1) & ~np.isnan(table)).any():
        raise AnchorlensError(
            f"{name} must be true or false (1 or 0), not {table[other][0]:g}. {remedy}"
        )
    return table


def _with_labels(
    scores: Columns, labels: ArrayLike, shape: tuple[int, ...]
) -> tuple[Columns, Bool[np.ndarray, "example column"]]:
    """The scores with NaN where there is no label, and whether each label is true."""
    truth = _broadcast(labels, "labels", scores, shape)
    truth = _as_binary(truth, "labels", "The scores come first, and the labels second.")
    return np.where(np.isnan(truth), np.nan, scores), truth == 1


def _nanmean(table: Float[np.ndarray, "row column"]) -> Float[np.ndarray, " column"]:
    """Like `np.nanmean`, but with no warning for an empty column."""
    return _divide(np.nansum(table, 0), (~np.isnan(table)).sum(0))


def _divide(top: ArrayLike, bottom: np.ndarray) -> np.ndarray:
    """NaN where `bottom` is not positive."""
    return np.asarray(top) / np.where(bottom > 0, bottom, np.nan)
