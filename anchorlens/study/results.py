"""A finished study, read from its folder."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anchorlens.arguments import flag
from anchorlens.errors import AnchorlensError
from anchorlens.study.destinations import check_writable, real_path
from anchorlens.study.saved import SavedRun
from anchorlens.study.storage.folder import REPORT, detector_folder, is_run_file, read_info

# Opening a run needs neither torch nor Plotly, so the methods that do import them when called.
if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from anchorlens.detect import Abstention, Detector
    from anchorlens.study.report import ExampleView


class Study(SavedRun):
    """The tables, figures and detectors of a run. A table is empty if its stage was left out.

    Attributes:
        folder: The run folder.
        info: Its `study.json`: settings, versions, exclusions and seconds by stage.

    Example:
        >>> study = al.load_study("runs/example")
        >>> len(study.examples), study.figures[:3]
        (160, ['probe_auroc', 'share', 'knockout'])
        >>> figure = study.figure("knockout", depth=True)
    """

    @property
    def figures(self) -> list[str]:
        """The names that `figure` accepts for this run."""
        from anchorlens.study import report

        return report.figure_names(self)

    def figure(self, name: str, **options: Any) -> "Figure":
        """One of `figures`, as a Plotly figure. Options: `dataset`, `position` and `depth`."""
        from anchorlens.study import report

        return report.figure(self, name, **options)

    def example(
        self, id: str | int, dataset: str | None = None, *, position: str | None = None
    ) -> "ExampleView":
        """Open one row: its anchors, and its probe's P(correct) by layer under each experiment.

        Args:
            id: The row's `id` in `examples`. It may be a train row, a test row or an excluded one.
            dataset: Its data set, if several have that id.
            position: The probe position, as in `attn_out/final`. The default is `mlp_out/answer`.

        Returns:
            The view that the report shows of the row, which also holds its numbers.

        Raises:
            AnchorlensError: If the run has no such row or position, or if the id is ambiguous.

        Example:
            >>> study = al.load_study("runs/example")
            >>> study.example(study.examples["id"][0]).row["dataset"]
            'atlas'
        """
        from anchorlens.study.report.example_view import open_example

        return open_example(self, id, dataset, position)

    def detector(self, dataset: str | None = None) -> "Detector":
        """The detector fitted on a data set; by default on the first that has one."""
        from anchorlens.detect import Detector

        return Detector.load(detector_folder(self.folder, self.detector_dataset(dataset)))

    def abstention(
        self,
        error_rate: float,
        dataset: str | None = None,
        *,
        confidence: float = 0.9,
        pathway: bool = True,
    ) -> "Abstention":
        """The threshold for `detector(dataset)` that keeps wrong answers within `error_rate`.

        It holds for the scores that `Detector.score` gives with the same `pathway`.
        """
        from anchorlens.detect import abstention
        from anchorlens.detect.coverage import withheld_in_run

        name, scores = self.detector_dataset(dataset), self.scores
        method = "default" if flag(pathway, "pathway") else "one_pass"
        rows = scores[(scores["dataset"] == name) & (scores["method"] == method)]
        if rows.empty:
            raise AnchorlensError(f"This run lacks {method}. Run `anchorlens analyse` on it.")
        # The largest subject may have fallen among the train rows.
        usable = self.examples[
            (self.examples["dataset"] == name) & self.examples["excluded"].isna()
        ]
        # The detector never answers a row whose score it withholds, so those do not count.
        withheld = withheld_in_run(usable, rows).notna().to_numpy()
        rows = rows[~withheld]
        if rows.empty:
            raise AnchorlensError("No test row has a score that covers its whole response.")
        rule = abstention(
            rows["score"],
            rows["correct"],
            error_rate,
            groups=rows["group"],
            confidence=confidence,
            max_group_size=usable["group"].value_counts().max(),
        )
        return replace(rule, withheld=int(withheld.sum()))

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
    """Open the finished run in a `folder`. No model is loaded.

    Returns:
        The run's tables, figures and detectors.

    Raises:
        AnchorlensError: If the folder holds no run, an unfinished one, or one of a newer format.

    Example:
        >>> al.load_study("runs/example").info["datasets"]["atlas"]["rows"]
        160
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
    """Write one report of several runs, with a panel for each.

    Args:
        folders: The runs.
        out: A file, or a folder to hold `report.html`. By default the run's own report if there
            is one run, and otherwise `report.html` in the current folder. A file that is not an
            anchorlens report is never replaced.
        depth: Put relative depth on the x axis, in place of the layer.

    Returns:
        The path of the report.

    Raises:
        AnchorlensError: If a folder holds no finished run, or if `out` may not be replaced.

    Example:
        >>> al.report_studies(["runs/example"], "shared.html").name
        'shared.html'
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
