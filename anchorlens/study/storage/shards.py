"""Cutting the rows of a study into shards, so that earlier work is kept as rows are added.

A shard is named after the content of its rows. A changed question therefore never meets a stale
result, and a file may move or grow without costing the work already done on it.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter

from anchorlens.files import digest, write_json
from anchorlens.study.storage.cache import StageCache
from anchorlens.study.storage.folder import DroppedRowsError

PLAN = Path("shards", "plan.json")
# A shard's keys and values stay in memory between its passes, so long rows make short shards.
SHARD_CHARACTERS = 32_000


@dataclass(frozen=True)
class Shard:
    """Rows of one data set that go through the model together, each named by its digest."""

    dataset: str
    rows: tuple[str, ...]

    @property
    def name(self) -> str:
        """The name of its folder."""
        return digest(self.dataset, self.rows)

    def store(self, folder: Path) -> StageCache:
        """Its results in a run folder."""
        return StageCache(folder / PLAN.parent / self.name)


def index_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """The same rows, indexed by a digest of their content."""
    records = json.loads(rows.to_json(orient="records"))
    return rows.set_axis([digest(record) for record in records])


def plan_shards(folder: Path, tables: Mapping[str, pd.DataFrame], size: int) -> list[Shard]:
    """The folder's shards, followed within each data set by new ones for the rows that they lack.

    Raises:
        DroppedRowsError: If work was done on rows that `tables` does not hold.
    """
    wanted = {name: set(table.index) for name, table in tables.items()}
    kept = [shard for shard in read_plan(folder) if _is_wanted(folder, shard, wanted)]
    plan = []
    for name, table in tables.items():
        old = [shard for shard in kept if shard.dataset == name]
        fresh = table.drop([row for shard in old for row in shard.rows])
        plan += [*old, *(Shard(name, rows) for rows in _cut(fresh, size))]
    return plan


def read_plan(folder: Path) -> list[Shard]:
    """The shards of a run folder, in the order of its examples.

    A damaged plan counts as none. The same rows are then cut into the same shards again.
    """
    try:
        return TypeAdapter(list[Shard]).validate_json((folder / PLAN).read_bytes())
    except (OSError, ValueError):
        return []


def write_plan(folder: Path, shards: Sequence[Shard]) -> None:
    """Record the shards, for the other processes and for later runs."""
    write_json(folder / PLAN, [asdict(shard) for shard in shards])


def _is_wanted(folder: Path, shard: Shard, wanted: Mapping[str, set[str]]) -> bool:
    if wanted.get(shard.dataset, set()).issuperset(shard.rows):
        return True
    if shard.store(folder).seconds:
        raise DroppedRowsError(folder, shard.dataset)
    return False


def _cut(table: pd.DataFrame, size: int) -> Iterator[tuple[str, ...]]:
    rows: list[str] = []
    characters = 0
    for row, length in text_lengths(table).items():
        if rows and (len(rows) == size or characters + length > SHARD_CHARACTERS):
            yield tuple(rows)
            rows, characters = [], 0
        rows.append(str(row))
        characters += length
    if rows:
        yield tuple(rows)


def text_lengths(table: pd.DataFrame) -> "pd.Series[int]":
    """The characters in each row's question, and in its passage and response if it has them."""
    texts = table.filter(["question", "context", "response"]).astype("string").fillna("")
    return texts.map(len).sum(axis=1)
