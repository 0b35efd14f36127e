"""Public arguments as numpy arrays.

Each function takes a list, an array, a pandas column or a tensor. `name` is the argument's name,
for the error message.
"""

from collections.abc import Mapping, Set
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Shaped

from anchorlens.errors import AnchorlensError

# How far rounding may carry a probability below 0 or above 1.
PROBABILITY_SLACK = 0.001


def as_array(given: Any, name: str) -> np.ndarray:
    """An argument as an array. A tensor may be on any device, be bfloat16 or require gradients."""
    if isinstance(given, str | Mapping | Set):
        raise AnchorlensError(
            f"{name} cannot be a {type(given).__name__}. "
            "Pass the values themselves, as a list, an array or a column of a table."
        )
    if hasattr(given, "detach"):
        is_half = given.is_floating_point() and given.element_size() < 4
        return (given.float() if is_half else given).detach().cpu().numpy()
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
    if (outside := np.abs(array - 0.5) > 0.5 + PROBABILITY_SLACK).any():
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
