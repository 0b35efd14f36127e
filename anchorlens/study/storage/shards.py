"""Dividing the rows of a study into shards, so that earlier work is kept when rows are added.

A shard is named by a digest of its rows. An edited question therefore never gets a stale result,
and the data file can move or grow without any work being lost.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd
from pydantic import TypeAdapter

from anchorlens.files import digest, write_json
from anchorlens.study.storage.cache import StageCache

_PLAN = Path("shards", "plan.json")
# The most text in one shard. Its KV cache stays in memory between passes, and this bounds its size.
SHARD_CHARACTERS = 32_000


@dataclass(frozen=True)
class Shard:
    """Rows of one data set that go through the model together. `rows` holds their digests."""

    dataset: str
    rows: tuple[str, ...]

    @property
    def name(self) -> str:
        """The name of the shard's folder."""
        return digest(self.dataset, self.rows)

    def stage_cache(self, folder: Path) -> StageCache:
        """The shard's stored results in the run folder `folder`."""
        return StageCache(folder / _PLAN.parent / self.name)


def index_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """The same rows, indexed by a digest of their content."""
    records = json.loads(rows.to_json(orient="records"))
    return rows.set_axis([digest(record) for record in records])


def plan_shards(
    old_plan: Sequence[Shard], tables: Mapping[str, pd.DataFrame], max_rows: int
) -> list[Shard]:
    """For each data set, the old shards whose rows it still has, then new shards for the rest."""
    plan = []
    for name, table in tables.items():
        given = set(table.index)
        kept = [s for s in old_plan if s.dataset == name and given.issuperset(s.rows)]
        rest = table.drop([row for shard in kept for row in shard.rows])
        plan += [*kept, *(Shard(name, rows) for rows in _divide(rest, max_rows))]
    return plan


def read_plan(folder: Path) -> list[Shard]:
    """The shards of a run folder, in the order of its examples.

    A damaged plan counts as empty. The same rows are then divided into the same shards again.
    """
    try:
        return TypeAdapter(list[Shard]).validate_json((folder / _PLAN).read_bytes())
    except (OSError, ValueError):
        return []


def write_plan(folder: Path, shards: Sequence[Shard]) -> None:
    """Record the shards, for the other workers and for later runs."""
    write_json(folder / _PLAN, [asdict(shard) for shard in shards])


def _divide(table: pd.DataFrame, max_rows: int) -> Iterator[tuple[str, ...]]:
    """The rows' digests in order, in groups of at most `max_rows` and `SHARD_CHARACTERS`."""
    rows: list[str] = []
    characters = 0
    for row, length in text_lengths(table).items():
        if rows and (len(rows) == max_rows or characters + length > SHARD_CHARACTERS):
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
