"""Estimates with 95% bands, from a bootstrap that resamples whole groups (subjects).

A resample is a vector of counts, one per group, so all resamples of all columns are one matrix
product. NaN marks a row that is absent from a column, and a column with no rows gives NaN.
Arguments are arrays, lists, pandas columns or tensors on any device, with rows paired by position.
"""

from collections.abc import Mapping, Set
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike
from scipy import sparse, special

from anchorlens.arguments import integer
from anchorlens.errors import AnchorlensError

__all__ = [
    "Interval",
    "auroc",
    "bootstrap_auroc",
    "bootstrap_gap",
    "bootstrap_mean",
    "bootstrap_share",
]

RESAMPLES = 1000
TAIL = 0.025


class Interval(NamedTuple):
    """An estimate, its 95% band and the number of rows behind it, for each column."""

    value: Float[np.ndarray, "*column"]
    low: Float[np.ndarray, "*column"]
    high: Float[np.ndarray, "*column"]
    n: Int[np.ndarray, "*column"]

    def scaled(self, factor: float) -> "Interval":
        """The same interval in other units. A negative `factor` swaps the ends of the band."""
        low, high = (self.high, self.low) if factor < 0 else (self.low, self.high)
        return Interval(self.value * factor, low * factor, high * factor, self.n)


def bootstrap_mean(values: ArrayLike, groups: ArrayLike | None = None, seed: int = 0) -> Interval:
    """The mean of each column of `values[example, ...]`.

    Args:
        values: NaN where a row is absent from a column.
        groups: A label for each row. Rows that share one are resampled together.
        seed: Chooses the resamples. With `groups`, the order of the rows does not matter.
    """
    require_same_order(values=values, groups=groups)
    table, shape = _columns(values, "values")
    resamples, present = _Resamples.of(groups, len(table), seed), ~np.isnan(table)
    return _interval(resamples.means(table), resamples, present, shape)


def bootstrap_share(values: ArrayLike, groups: ArrayLike | None = None, seed: int = 0) -> Interval:
    """The share of ones in each column of zeros and ones, with arguments as `bootstrap_mean`.

    The band is Wilson's, at the sample size that the bootstrap's variance implies. Percentiles
    would give five right answers out of five a band of no width.
    """
    require_same_order(values=values, groups=groups)
    table, shape = _columns(values, "values")
    table = _binary(table, "values", "For the mean of other numbers, use bootstrap_mean.")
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
        inside: One boolean per row, or booleans in the shape of `values`.
        strata: Integers from 0, shaped likewise. Rows are then compared within their stratum only,
            with Mantel-Haenszel weights, and `n` counts the rows whose stratum holds both sides.
    """
    require_same_order(values=values, inside=inside, groups=groups, strata=strata)
    table, shape = _columns(values, "values")
    sides = _binary(_beside(inside, "inside", table, shape), "inside", "Pass a mask of the rows.")
    levels = np.zeros_like(table) if strata is None else _beside(strata, "strata", table, shape)
    table = np.where(np.isnan(sides + levels), np.nan, table)
    sides, levels = np.nan_to_num(sides), np.nan_to_num(levels)
    if (levels < 0).any() or (levels % 1).any():
        raise AnchorlensError(
            "strata must be integers from 0. To bin a score, use pd.qcut(score, 10, labels=False)."
        )
    resamples = _Resamples.of(groups, len(table), seed)
    columns = zip(table.T, sides.T.astype(int), levels.T.astype(int), strict=True)
    gaps, used = zip(*(resamples.gaps(*column) for column in columns), strict=True)
    return _interval(np.stack(gaps, 1), resamples, np.stack(used, 1), shape)


def auroc(scores: ArrayLike, labels: ArrayLike) -> Float[np.ndarray, "*column"]:
    """The area under the ROC curve for each column of `scores[example, ...]`.

    `labels` has one boolean per row, or the shape of `scores`. A row whose label is missing is
    left out. Ties count half, and a column with one class gives NaN.
    """
    require_same_order(scores=scores, labels=labels)
    table, truth, shape = _labelled(scores, labels)
    once = _Resamples(np.zeros(len(table), int), np.ones((1, 1), np.float64))
    return once.aurocs(table, truth)[0].reshape(shape)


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
    require_same_order(scores=scores, labels=labels, groups=groups, baseline=baseline)
    table, truth, shape = _labelled(scores, labels)
    resamples = _Resamples.of(groups, len(table), seed)
    if baseline is None:
        return _interval(resamples.aurocs(table, truth), resamples, ~np.isnan(table), shape)
    other = _beside(baseline, "baseline", table, shape)
    present = ~np.isnan(table + other)
    ours, theirs = (resamples.aurocs(np.where(present, x, np.nan), truth) for x in (table, other))
    return _interval(ours - theirs, resamples, present, shape)


def as_array(given: Any, name: str) -> np.ndarray:
    """An argument as an array. A tensor may be on any device, be bfloat16 or require gradients."""
    if isinstance(given, str | Mapping | Set):
        raise AnchorlensError(
            f"{name} cannot be a {type(given).__name__}. "
            "Pass the values themselves, as a list, an array or a column of a table."
        )
    if hasattr(given, "detach"):
        narrow = given.is_floating_point() and given.element_size() < 4
        return (given.float() if narrow else given).detach().cpu().numpy()
    if isinstance(given, list | tuple) and given and hasattr(given[0], "detach"):
        given = [as_array(part, name) for part in given]
    return np.asarray(given)


def as_numbers(given: Any, name: str) -> Float[np.ndarray, "*shape"]:
    """An argument as floats, with NaN for a missing value."""
    array = as_array(given, name)
    if array.dtype == object:
        array = np.where(pd.isna(array), np.nan, array)
    try:
        return array if array.dtype.kind == "f" else array.astype(float)
    except (TypeError, ValueError) as error:
        raise AnchorlensError(f"{name} must hold numbers or booleans: {error}.") from error


def as_probabilities(given: Any, name: str) -> Float[np.ndarray, "*shape"]:
    """An argument as floats from 0 to 1, give or take rounding, with NaN for a missing value."""
    array = as_numbers(given, name)
    if (outside := np.abs(array - 0.5) > 0.501).any():
        raise AnchorlensError(
            f"{name} must hold probabilities from 0 to 1, not {array[outside][0]:g}. "
            "Convert logits, log-probabilities or percentages first."
        )
    return array


def as_booleans(given: Any, name: str) -> Bool[np.ndarray, "*shape"]:
    """An argument as booleans. A plain cast would make "False", -1, 0.2 and NaN all true."""
    array = as_array(given, name)
    if array.dtype != bool and (others := set(array.ravel().tolist()) - {0, 1}):
        raise AnchorlensError(
            f"{name} must be true or false (1 or 0), not {min(map(repr, others))}. Write a "
            'comparison, such as `x > 0.5` or `x == "True"`, and leave out rows that have no value.'
        )
    return array.astype(bool)


def group_labels(groups: Any, rows: int) -> Shaped[np.ndarray, " row"]:
    """The argument `groups` as an array. Without it, each row is its own group."""
    labels = np.arange(rows) if groups is None else as_array(groups, "groups")
    if labels.shape != (rows,):
        raise AnchorlensError(
            f"There are {rows} examples, but `groups` has shape {list(labels.shape)}. "
            "Give a label for each example, such as its subject."
        )
    return labels


def require_same_order(**given: Any) -> None:
    """Refuse pandas objects whose indexes hold the same labels in different orders."""
    indexes = [(name, value.index) for name, value in given.items() if hasattr(value, "iloc")]
    for (one, first), (other, second) in combinations(indexes, 2):
        if len(first) == len(second) and not first.equals(second) and set(first) == set(second):
            raise AnchorlensError(
                f"The indexes of {one} and {other} are in different orders. To pair their rows "
                f"by index, pass {other}.loc[{one}.index]; by position, {other}.to_numpy()."
            )


class _Resamples(NamedTuple):
    """Each row's group, and each group's count in each draw. Draw 0 is the sample itself."""

    group: Int[np.ndarray, " example"]
    counts: Float[np.ndarray, "group draw"]

    @classmethod
    def of(cls, groups: ArrayLike | None, rows: int, seed: int) -> "_Resamples":
        labels = group_labels(groups, rows)
        if pd.isna(labels).any():
            raise AnchorlensError("Some rows have no label in `groups`. Give each of them its own.")
        names, group = np.unique(labels, return_inverse=True)
        return cls(group, _draw_counts(len(names), integer(seed, "seed", 0)))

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


def _columns(
    values: ArrayLike, name: str
) -> tuple[Float[np.ndarray, "example column"], tuple[int, ...]]:
    array = as_numbers(values, name).astype(float)
    if not array.ndim:
        raise AnchorlensError(f"{name} needs an entry for each row, not the one number {array}.")
    return array.reshape(len(array), int(np.prod(array.shape[1:]))), array.shape[1:]


def _beside(
    given: ArrayLike, name: str, table: Float[np.ndarray, "example column"], shape: tuple[int, ...]
) -> Float[np.ndarray, "example column"]:
    """An argument with an entry for each row of `table`, or for each of its cells."""
    other, own = _columns(given, name)
    if len(other) != len(table) or (other.shape[1] != 1 and own != shape):
        shapes = f"[{len(table)}]" + f" or {[len(table), *shape]}" * bool(shape)
        raise AnchorlensError(f"{name} must have the shape {shapes}, not {[len(other), *own]}.")
    return np.broadcast_to(other, table.shape)


def _binary(
    table: Float[np.ndarray, "example column"], name: str, remedy: str
) -> Float[np.ndarray, "example column"]:
    """Ones, zeros and NaN. The two classes may also be given as -1 and +1."""
    table = table if (table == 0).any() else np.where(table == -1, 0, table)
    if (other := (table != 0) & (table != 1) & ~np.isnan(table)).any():
        raise AnchorlensError(
            f"{name} must be true or false (1 or 0), not {table[other][0]:g}. {remedy}"
        )
    return table


def _labelled(
    scores: ArrayLike, labels: ArrayLike
) -> tuple[
    Float[np.ndarray, "example column"], Bool[np.ndarray, "example column"], tuple[int, ...]
]:
    """The scores with NaN where there is no label, the labels, and the shape of a row."""
    table, shape = _columns(scores, "scores")
    truth = _beside(labels, "labels", table, shape)
    truth = _binary(truth, "labels", "The scores come first, and the labels second.")
    return np.where(np.isnan(truth), np.nan, table), truth == 1, shape


def _nanmean(table: Float[np.ndarray, "row column"]) -> Float[np.ndarray, " column"]:
    return _divide(np.nansum(table, 0), (~np.isnan(table)).sum(0))


def _divide(top: ArrayLike, bottom: np.ndarray) -> np.ndarray:
    return np.asarray(top) / np.where(bottom > 0, bottom, np.nan)
