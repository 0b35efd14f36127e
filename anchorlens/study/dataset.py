"""One data set of a run, as its shards hold it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from anchorlens import pathways
from anchorlens.files import digest, folder_name
from anchorlens.pathways.tables import usable
from anchorlens.study.collection import answers_key, array_stages
from anchorlens.study.settings import Settings
from anchorlens.study.storage.cache import StageCache
from anchorlens.study.storage.disk_array import DiskArray
from anchorlens.study.storage.input_rows import DIGEST_COLUMN
from anchorlens.study.storage.shards import Shard


@dataclass(frozen=True)
class Dataset:
    """A data set whose shards have all been collected. Nothing here needs the model."""

    folder: Path
    name: str
    shards: Sequence[Shard]
    settings: Settings

    @cached_property
    def examples(self) -> pd.DataFrame:
        """Every row, with its `dataset`, `group`, `split` and the digest of its input."""
        table = pd.concat(self._answers, ignore_index=True)
        split = pathways.split_by_subject(table, self.settings.seed)
        table.insert(1, "dataset", self.name)
        digests = [row for shard in self.shards for row in shard.rows]
        return table.join(split).assign(**{DIGEST_COLUMN: digests})

    @cached_property
    def kept(self) -> pd.DataFrame:
        """The rows that are not excluded, which line up with `arrays`."""
        return usable(self.examples)

    @cached_property
    def key(self) -> str:
        """A digest of everything that is analysed."""
        return digest([shard.name for shard in self.shards], answers_key(self.kept))

    @cached_property
    def arrays(self) -> dict[str, DiskArray]:
        """The stored activations, by name."""
        files = defaultdict(list)
        for shard, answers in zip(self.shards, self._answers, strict=True):
            store, stages = (
                shard.stage_cache(self.folder),
                array_stages(usable(answers), self.settings),
            )
            found = {n: f for stage in stages for n, f in store.tensor_files(stage).items()}
            for name, file in found.items():
                files[name].append(file)
        return {name: DiskArray(name, parts) for name, parts in files.items()}

    def test_rows(self) -> list[tuple[Shard, pd.DataFrame]]:
        """The usable test rows of each shard that has any."""
        test = self.kept[self.kept["split"] == "test"]
        parts = (test[test["id"].isin(answers["id"])] for answers in self._answers)
        return [(shard, rows) for shard, rows in zip(self.shards, parts, strict=True) if len(rows)]

    def asked_again(self, stage: str) -> pd.Series:
        """What a follow-up question gave for each test row, by id."""
        parts = [
            shard.stage_cache(self.folder).tables(stage)[stage] for shard, _ in self.test_rows()
        ]
        return pd.concat(parts).set_index("id")[stage]

    def store(self, stage: str) -> StageCache:
        """A folder for one stage, so that processes can work on several at once."""
        return StageCache(self._analysis / stage)

    def stores(self) -> list[StageCache]:
        """Everything stored for this data set."""
        later = [StageCache(folder) for folder in sorted(self._analysis.iterdir())]
        return [*(shard.stage_cache(self.folder) for shard in self.shards), *later]

    @property
    def _analysis(self) -> Path:
        return self.folder / "analysis" / folder_name(self.name)

    @cached_property
    def _answers(self) -> list[pd.DataFrame]:
        return [shard.stage_cache(self.folder).tables("answer")["answers"] for shard in self.shards]


def stored_datasets(folder: Path, plan: Sequence[Shard], settings: Settings) -> list[Dataset]:
    """The data sets of a run, in order."""
    names = dict.fromkeys(shard.dataset for shard in plan)
    return [Dataset(folder, n, [s for s in plan if s.dataset == n], settings) for n in names]
