"""The tables of a finished run, which is all that its report and its terminal output need."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens.errors import AnchorlensError
from anchorlens.study.storage.folder import REPORT, TABLES


def _table(name: str, doc: str) -> Any:
    return property(lambda run: run.tables[name], doc=doc)


@dataclass(frozen=True, eq=False)
class SavedRun:
    """A run folder with its `study.json`. A table is empty if its stage was left out."""

    folder: Path
    info: dict[str, Any] = field(repr=False)

    examples = _table("examples", "One line per input row, with its response, grade and split.")
    effects = _table("effects", "P(correct) before and after each experiment, by row and layer.")
    positions = _table("positions", "The knockouts at every probe position, for test rows.")
    skipped = _table("skipped", "The test rows that took no part in an experiment, and why.")
    summary = _table("summary", "Every curve of the report, with its band.")
    detectors = _table("detectors", "The AUROC of each detection method.")
    scores = _table("scores", "Each method's score for each test row.")
    transfer = _table("transfer", "The AUROC of each data set's detector on each data set.")

    @cached_property
    def tables(self) -> Mapping[str, pd.DataFrame]:
        """All the tables by name. Each is read when it is first used."""
        return _LazyTables(self.folder)

    @property
    def report(self) -> Path:
        """The path of the report."""
        return self.folder / REPORT


class _LazyTables(Mapping[str, pd.DataFrame]):
    def __init__(self, folder: Path) -> None:
        self._folder, self._read = folder, dict[str, pd.DataFrame]()

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in TABLES:
            raise KeyError(name)
        if name not in self._read:
            try:
                self._read[name] = pd.read_parquet(path := self._folder / f"{name}.parquet")
            except (OSError, ValueError) as error:
                raise AnchorlensError(
                    f"{path} is missing or damaged. Rebuild it with "
                    f"`anchorlens analyse {self._folder}`."
                ) from error
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(TABLES)

    def __len__(self) -> int:
        return len(TABLES)
