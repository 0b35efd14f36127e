"""The rows of a study that each method scores, and a store that scores no row twice."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens.files import atomic, digest


def usable_rows(examples: pd.DataFrame, identity: Any) -> pd.DataFrame:
    """The graded rows, indexed by a digest of the answer and of the model and prompt behind it."""
    rows = examples[examples["excluded"].isna() & examples["correct"].notna()]
    columns = zip(rows["dataset"], rows["id"], rows["question"], rows["response"], strict=True)
    keys = pd.Index([digest(identity, list(map(str, row))) for row in columns], name="key")
    return rows.astype({"correct": bool}).set_axis(keys)


def choose(rows: pd.DataFrame, size: int) -> pd.DataFrame:
    """A random `size` rows of each data set. Half are right answers, or all that there are.

    AUROC does not depend on the share of right answers, and its error depends mostly on the rarer
    class. The rows are taken in the order of their digests, so a larger sample holds a smaller one.
    """
    rows = rows.sort_index()
    turn = rows.groupby(["dataset", "correct"]).cumcount()
    return rows.loc[turn.sort_values(kind="stable").index].groupby("dataset").head(size)


def take_in_turn(rows: pd.DataFrame, size: int) -> pd.DataFrame:
    """A random `size` rows in all, one from each data set in turn."""
    turn = rows.sort_index().groupby("dataset").cumcount().loc[rows.index]
    return rows.loc[turn.sort_values(kind="stable").index[:size]]


@dataclass(frozen=True)
class Store:
    """A folder of tables with a line for each row. An interrupted benchmark resumes from it."""

    folder: Path

    def get(
        self,
        name: str,
        rows: pd.DataFrame,
        compute: Callable[[pd.DataFrame], pd.DataFrame],
        at_once: int,
    ) -> pd.DataFrame:
        """The lines of `rows` in a table. Missing ones are computed and saved in parts."""
        path = self.folder / f"{name}.parquet"
        table = pd.read_parquet(path) if path.exists() else pd.DataFrame()
        missing = rows[~rows.index.isin(table.index)]
        for start in range(0, len(missing), at_once):
            part = missing.iloc[start : start + at_once]
            table = pd.concat([table, compute(part).set_axis(part.index)])
            with atomic(path) as scratch:
                table.to_parquet(scratch)
        return table.loc[rows.index]
