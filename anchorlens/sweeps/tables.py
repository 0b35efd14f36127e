"""An effect curve's arrays as tables, with a column for each axis."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from anchorlens.arguments import per_row
from anchorlens.errors import AnchorlensError
from anchorlens.stats import bootstrap_mean

# Where examples differ at a position, its label names this many of their tokens.
_TOKENS_NAMED = 2


def long_table(
    levels: Mapping[str, Sequence[Any]],
    columns: Mapping[str, np.ndarray],
    tokens: Shaped[np.ndarray, "..."] | None,
) -> pd.DataFrame:
    """A line for each cell of `columns`, whose axes are `levels`. `tokens` has the first axes."""
    table = pd.DataFrame({name: column.reshape(-1) for name, column in columns.items()})
    if levels:
        index = pd.MultiIndex.from_product(list(levels.values()), names=list(levels))
        table = table.set_axis(index).reset_index()
    if tokens is not None:
        table.insert(len(levels), "token", tokens.reshape(-1).repeat(len(table) // tokens.size))
    return table


def summarise(
    levels: Mapping[str, Sequence[Any]],
    values: Float[np.ndarray, "example ..."],
    tokens: Shaped[np.ndarray, "example ..."] | None,
    by: Any = None,
) -> pd.DataFrame:
    """The mean over examples with its band. With `by`, that of each group in turn."""
    if by is None:
        labels = None if tokens is None else _labels(tokens)
        return long_table(levels, bootstrap_mean(values)._asdict(), labels)
    groups, parts = _groups(by, len(values)), []
    for code, name in enumerate(groups.categories):
        rows = groups.codes == code
        parts.append(summarise(levels, values[rows], None if tokens is None else tokens[rows]))
        parts[-1].insert(0, "group", name)
    return pd.concat(parts, ignore_index=True)


def _labels(tokens: Shaped[np.ndarray, "example ..."]) -> Shaped[np.ndarray, "..."]:
    """The token at each position, or the first few where examples differ."""
    labels = np.full(tokens.shape[1:], None)
    for place in np.ndindex(labels.shape):
        found = [text for text in dict.fromkeys(tokens[:, *place]) if text is not None]
        labels[place] = "|".join(found[:_TOKENS_NAMED] + ["…"] * (len(found) > _TOKENS_NAMED))
    return labels


def _groups(by: Any, n_rows: int) -> pd.Categorical:
    """The labels, with their groups sorted unless they are categorical already."""
    labels = [label.tolist() if hasattr(label, "tolist") else label for label in per_row(by, "by")]
    if len(labels) != n_rows or not all(map(pd.api.types.is_scalar, labels)):
        raise AnchorlensError(
            f"by needs one label for each of the {n_rows} examples, such as a name, a number or "
            f"True and False. It has {len(labels)} entries, such as {labels[:2]!r:.80}."
        )
    groups = pd.Categorical(by if hasattr(by, "cat") or hasattr(by, "categories") else labels)
    if groups.isna().any():
        raise AnchorlensError(
            f"by has no label for example {groups.isna().argmax()}. Give it one, or leave such "
            "examples out with curve[rows]."
        )
    return groups.remove_unused_categories()
