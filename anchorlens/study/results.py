"""A finished study, read from its folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from anchorlens.arguments import flag
from anchorlens.errors import AnchorlensError
from anchorlens.study.destinations import check_writable, real_path
from anchorlens.study.storage.folder import REPORT, TABLES, detector_folder, is_run_file, read_info

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from anchorlens.detect import Abstention, Detector


class Tables(Mapping[str, pd.DataFrame]):
    """A run's tables by name, each read when it is first used."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._read = folder, dict[str, pd.DataFrame]()

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in TABLES:
            raise KeyError(name)
        if name not in self._read:
            self._read[name] = _read_table(self._folder / f"{name}.parquet")
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(TABLES)

    def __len__(self) -> int:
        return len(TABLES)


def _table(name: str, doc: str) -> Any:
    return property(lambda study: study.tables[name], doc=doc)


@dataclass(frozen=True, eq=False)
class Study:
    """The tables, figures and detectors of a run. A table is empty if its stage was left out.

    Attributes:
        folder: The run folder.
        info: Its `study.json`: settings, versions, exclusions and seconds by stage.
    """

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
        """All the tables, by name."""
        return Tables(self.folder)

    @property
    def report(self) -> Path:
        """The path of the report."""
        return self.folder / REPORT

    @property
    def figures(self) -> list[str]:
        """The names that `figure` accepts for this run."""
        from anchorlens.study import report

        return report.figure_names(self)

    def figure(self, name: str, **options: Any) -> "Figure":
        """One of `figures`, as a Plotly figure. Options: `dataset`, `position` and `depth`."""
        from anchorlens.study import report

        return report.figure(self, name, **options)

    def detector(self, dataset: str | None = None) -> "Detector":
        """The detector fitted on a data set; by default on the first that has one."""
        from anchorlens.detect import Detector

        return Detector.load(detector_folder(self.folder, self.detector_dataset(dataset)))

    def abstention(
        self, error_rate: float, dataset: str | None = None, *, confidence: float = 0.9
    ) -> "Abstention":
        """The threshold for `detector(dataset)` that keeps wrong answers within `error_rate`."""
        from anchorlens.detect import abstention

        name, scores = self.detector_dataset(dataset), self.scores
        rows = scores[(scores["dataset"] == name) & (scores["method"] == "default")]
        # The largest subject may have fallen among the train rows.
        usable = self.examples[
            (self.examples["dataset"] == name) & self.examples["excluded"].isna()
        ]
        return abstention(
            rows["score"],
            rows["correct"],
            error_rate,
            groups=rows["group"],
            confidence=confidence,
            max_group_size=usable["group"].value_counts().max(),
        )

    def detector_dataset(self, dataset: str | None = None) -> str:
        """The name of the data set whose detector `detector(dataset)` gives."""
        fitted = [name for name, facts in self.info["datasets"].items() if facts["detector"]]
        if not fitted:
            raise AnchorlensError(
                f"{self.folder} has no detector. Run the study without --skip detectors, on "
                "enough rows to give both right and wrong answers."
            )
        if dataset is not None and dataset not in fitted:
            raise AnchorlensError(f"No detector for {dataset!r}. Choose from {', '.join(fitted)}.")
        return dataset or fitted[0]

    def __str__(self) -> str:
        from anchorlens.study.terminal import describe_study

        return describe_study(self)

    def _repr_html_(self) -> str:
        from anchorlens.study import report

        return report.notebook_html(self)


def load_study(folder: str | Path) -> Study:
    """Open a finished run. No model is loaded.

    Raises:
        AnchorlensError: If the folder holds no run, an unfinished one, or one of a newer format.
    """
    folder = Path(os.path.expanduser(folder))
    info = read_info(folder)
    if not info.get("complete"):
        raise AnchorlensError(
            f"The study in {folder} has not finished. Run its command again to resume it."
        )
    return Study(folder, info)


def report_studies(
    folders: Sequence[str | Path], out: str | Path | None = None, *, depth: bool = False
) -> Path:
    """Write one report of several runs, with a panel for each, and return its path.

    Args:
        folders: The runs.
        out: A file, or a folder to hold `report.html`. By default the run's own report if there
            is one run, and otherwise `report.html` in the current folder. A file that is not an
            anchorlens report is never replaced.
        depth: Put relative depth on the x axis, in place of the layer.
    """
    from anchorlens.study import report

    listed = [folders] if isinstance(folders, str | Path) else folders
    if not (studies := [load_study(folder) for folder in listed]):
        raise AnchorlensError("There are no runs to report.")
    flag(depth, "depth")
    given = Path(os.path.expanduser(out or (studies[0].folder if len(studies) == 1 else ".")))
    path = given if given.suffix.lower() in (".html", ".htm") else given / REPORT
    _check_report_path(studies, real_path(path))
    report.write_report(studies, real_path(path), depth=depth)
    return path


def _check_report_path(studies: Sequence[Study], path: Path) -> None:
    """A report replaces neither another run's own report, nor any file that is not a report."""
    from anchorlens.study.report.page import is_report

    own = all(path == real_path(study.folder) / REPORT for study in studies)
    if not own and is_run_file(path):
        what = "the report of one run" if path.name == REPORT else "part of a run"
        raise AnchorlensError(f"{path} is {what}. Name another file with --out.")
    check_writable(path, "an anchorlens report", lambda file: own or is_report(file))


def _read_table(path: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise AnchorlensError(
            f"{path} is missing or damaged. Rebuild it with `anchorlens analyse {path.parent}`."
        ) from error
