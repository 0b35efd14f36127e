"""The tables of a run, and the way between them and arrays of `[example, layer]`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from anchorlens.arguments import instance
from anchorlens.arrays import as_booleans
from anchorlens.errors import AnchorlensError

Tables = dict[str, pd.DataFrame]
Grid = Float[np.ndarray, "example layer"]

_ROW = {"id": "str", "dataset": "str"}
# The two longest tables hold their text as categories, in a quarter of the memory.
_CODED = {"id": "category", "dataset": "category"}
_CHANGE = {"layer": "int64", "before": "float32", "after": "float32"}
_VALUE = {"layer": "int64", "value": "float32"}
_AUROCS = dict.fromkeys(["cv_auroc", "shuffled", "shuffled_low", "shuffled_high"], "float32")
TABLES = {
    "effects": {**_ROW, "experiment": "str", **_CHANGE},
    "positions": {**_CODED, "position": "category", "experiment": "category", **_CHANGE},
    "sweeps": {**_ROW, "experiment": "str", "head": "float32", **_CHANGE},
    "checks": {**_CODED, "check": "category", **_VALUE},
    "saliency": {**_ROW, "target": "str", **_VALUE},
    "layers": {"dataset": "str", "position": "str", "layer": "int64", **_AUROCS},
    "skipped": {**_ROW, "experiment": "str", "reason": "str"},
}


def merge_tables(parts: Iterable[Mapping[str, pd.DataFrame]]) -> Tables:
    """Join the tables of several stages or shards.

    Args:
        parts: Dicts of tables by name, as `analyse` and `run_experiment` give them.

    Returns:
        Each of `TABLES` with its own columns, whether or not any part has lines for it.

    Example:
        >>> skipped = pd.DataFrame({"id": ["a"], "dataset": "toy", "reason": "too long"})
        >>> tables = al.pathways.merge_tables([{"skipped": skipped}, {"skipped": skipped}])
        >>> len(tables["skipped"]), len(tables["effects"])
        (2, 0)
    """
    parts = list(parts)
    if not all(isinstance(part, Mapping) for part in parts):
        raise AnchorlensError("merge_tables takes a list of dicts, such as [analysis.tables, ...].")
    return {
        name: _concat([part[name] for part in parts if len(part.get(name, ()))], columns)
        for name, columns in TABLES.items()
    }


def _concat(tables: list[pd.DataFrame], columns: dict[str, str]) -> pd.DataFrame:
    kinds: dict[str, Any] = dict(columns)
    for name in (name for name, kind in columns.items() if kind == "category"):
        # pandas would turn columns whose categories differ back into text.
        labels = {label for table in tables for label in table[name].unique()}
        kinds[name] = pd.CategoricalDtype(sorted(labels))
    typed = [t.reindex(columns=list(columns)).astype(kinds) for t in tables or [pd.DataFrame()]]
    return pd.concat(typed, ignore_index=True)


def by_layer(rows: pd.DataFrame, **columns: str | ArrayLike) -> pd.DataFrame:
    """One line for each row and layer, from arrays of `[example, layer]` and constant columns."""
    arrays = {name: np.asarray(v) for name, v in columns.items() if not isinstance(v, str)}
    layers = next(iter(arrays.values())).shape[1]
    table = rows[["id", "dataset"]].iloc[np.repeat(np.arange(len(rows)), layers)]
    flat = {name: array.ravel() for name, array in arrays.items()}
    lines = table.assign(**{**columns, **flat}, layer=np.tile(np.arange(layers), len(rows)))
    return lines.reset_index(drop=True)


def to_array(table: pd.DataFrame, column: str, ids: pd.Series, layers: int) -> Grid:
    """The inverse of `by_layer` for the rows named by `ids`, with NaN where there is no line."""
    stored = table["id"]
    if pd.api.types.is_numeric_dtype(ids):  # Most of `TABLES` hold such ids as text.
        ids, stored = ids.astype(str), stored.astype(str)
    rows = pd.Index(ids).get_indexer(stored)
    found, array = rows >= 0, np.full((len(ids), layers), np.nan)
    array[rows[found], table["layer"].to_numpy(int)[found]] = table[column].to_numpy()[found]
    return array


def where(table: pd.DataFrame, **values: object) -> pd.DataFrame:
    """The lines whose columns hold the given values."""
    for column, value in values.items():
        table = table[table[column] == value]
    return table


def usable(examples: pd.DataFrame) -> pd.DataFrame:
    """The rows that are not excluded."""
    return examples[examples["excluded"].isna()].reset_index(drop=True)


def check_examples(examples: pd.DataFrame, *more: str) -> None:
    """Refuse a table that is not one data set's graded rows, each in train or test."""
    instance(examples, "The table of examples", pd.DataFrame, "Pass a pandas DataFrame.")
    needed = ("id", "dataset", "correct", "group", "split", *more)
    if missing := [column for column in dict.fromkeys(needed) if column not in examples]:
        raise AnchorlensError(f"The table lacks the columns {', '.join(missing)}.")
    if examples["correct"].isna().any():
        raise AnchorlensError("Every row must be graded. Leave out the excluded rows.")
    as_booleans(examples["correct"], "The column correct")
    if others := set(examples["split"]) - {"train", "test"}:
        raise AnchorlensError(
            f"The column split must hold 'train' or 'test', not {min(map(repr, others))}. "
            "Rename those rows or leave them out."
        )
    if examples["dataset"].nunique() > 1:
        raise AnchorlensError(
            "The table holds several data sets. Pass one at a time, or give them one name in the "
            "column dataset to pool them."
        )


def skip(rows: pd.DataFrame, experiment: str, reason: str) -> Tables:
    """Record that these rows took no part in an experiment, and why."""
    return {"skipped": rows[["id", "dataset"]].assign(experiment=experiment, reason=reason)}


def best_layer(layers: pd.DataFrame, position: str) -> int:
    """The layer whose probe did best in cross-validation inside train."""
    lines = where(layers, position=position)
    return int(lines["layer"].iloc[lines["cv_auroc"].fillna(0).argmax()])
