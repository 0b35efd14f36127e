"""The parts of `anchorlens score`: score new questions with a detector, and write a file."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import anchorlens as al
from anchorlens import qa
from anchorlens.detect import Abstention, Detector, storage
from anchorlens.errors import AnchorlensError
from anchorlens.files import atomic, writing
from anchorlens.qa.printing import printable
from anchorlens.study.destinations import check_writable, real_path
from anchorlens.study.inputs import open_model
from anchorlens.study.results import load_study
from anchorlens.study.settings import ModelOptions, validated
from anchorlens.study.storage.folder import INFO, is_run_file

# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "＝", "＋", "－", "＠")
_TERMINAL_COLUMNS = [
    "question", "response", "p_correct", "pathway", "passage_dependence", "answered", "excluded",
]  # fmt: skip
# Every file of scores starts with these columns. An existing file is recognised by them, in a
# first block that is large enough to hold a whole JSON record.
_FIRST_COLUMNS = ["question", "response", "exact_answer", "p_correct", "pathway"]
_FIRST_BLOCK_BYTES = 2**20


def score_questions(
    folder: str | Path | None = None,
    data: Any = None,
    question: Sequence[str] = (),
    *,
    dataset: str | None = None,
    max_error: float | None = None,
    model: str | None = None,
    columns: Mapping[str, str] | None = None,
    pathway: bool = True,
    save: str | Path | None = None,
    **loading: Any,
) -> tuple[pd.DataFrame, Abstention | None]:
    """Load a model and its detector, or fit one, and score questions with them.

    Args:
        folder: A run folder, or the folder of a saved `Detector`. Without it, one is fitted for
            `model` on the built-in questions.
        data: The questions, as anything that `qa.load` takes. Gold answers are not needed. Where
            a row has a response, that is scored. Otherwise the model answers.
        question: A list of questions, used if `data` is not given.
        dataset: Which of a run's detectors to use. The default is the first.
        max_error: Adds the column `answered`. It marks the answers that can be given while at most
            this share of them is wrong.
        model: The model's name or folder. A saved detector needs it only if the model has moved.
        columns: Which column of `data` holds what, as for `qa.load`.
        pathway: Whether to run the knockout, as for `Detector.score`.
        save: A new or empty folder in which to save the detector.
        **loading: The settings that load a model, such as `device` and `device_map`.

    Returns:
        The table that `Detector.score` gives, and the `Abstention` whose threshold decided
        `answered`. That is None without `max_error`.

    Raises:
        AnchorlensError: If the folder holds no detector, if the questions cannot be read, or if the
            model is not the detector's. `dataset` and `max_error` need a whole run folder.

    Example:
        >>> questions = ["What is the capital of Peru?"]
        >>> table, abstention = al.study.score_questions("runs/example", question=questions)
        >>> table["p_correct"].between(0, 1).tolist(), abstention
        ([True], None)
    """
    detector, abstention, revision = _load_detector(folder, dataset, max_error, pathway)
    if detector:
        model = model or detector.provenance.model
        loading = {"dtype": detector.provenance.dtype, "revision": revision} | loading
    if not model:
        raise AnchorlensError("Name a run or a detector as DIR, or a model with --model.")
    if save is not None:
        _check_new_folder(real_path(save))
    options = validated(ModelOptions, loading)
    source = pd.DataFrame({"question": question}) if data is None else data
    rows = qa.load(source, columns=columns, need_answers=False).to_pandas()
    loaded, threshold = open_model(model, options), abstention.threshold if abstention else None
    with al.options(batch_tokens=options.batch_tokens):
        detector = detector or Detector.fit(loaded)
        if save is not None:
            detector.save(save)
        return detector.score(loaded, rows, threshold=threshold, pathway=pathway), abstention


def format_scores(table: pd.DataFrame, aligned: bool = False, separator: str = ",") -> str:
    """Turn a table of scores into text.

    Args:
        table: Scores, as `score_questions` gives them.
        aligned: Whether to give the main columns as a table for a terminal, in place of CSV.
        separator: What separates the cells of the CSV.

    Returns:
        The text. In CSV, a cell that starts like a formula gets an apostrophe in front, so that a
        spreadsheet does not run it.

    Example:
        >>> table = pd.DataFrame({"question": ["=1+1"], "p_correct": [0.25]})
        >>> al.study.format_scores(table).splitlines()
        ['question,p_correct', "'=1+1,0.25"]
    """
    if not aligned:
        # With both characters as the line end, a cell that holds either one is quoted.
        return table.map(_csv_cell).to_csv(index=False, sep=separator, lineterminator="\r\n")
    shown = table.filter(_TERMINAL_COLUMNS).dropna(axis="columns", how="all").map(_terminal_cell)
    return shown.to_string(index=False, max_colwidth=60, float_format="{:.2f}".format) + "\n"


def check_destination(path: str | Path, data: str | None = None) -> None:
    """Check that `write_scores` can write a file, before any time is spent on scoring.

    Args:
        path: The file to write.
        data: The file or folder of the questions, which must not be overwritten.

    Raises:
        AnchorlensError: If the path has an unknown suffix, cannot be written, or is part of a run.
            Also if a file is there that is neither empty nor a file of scores.

    Example:
        >>> al.study.check_destination("scores.csv")
        >>> al.study.check_destination("scores.xlsx")
        Traceback (most recent call last):
        anchorlens.errors.AnchorlensError: Cannot write scores.xlsx. End its name in .csv, ...
    """
    if Path(path).suffix.lower() not in _WRITERS:
        raise AnchorlensError(f"Cannot write {path}. End its name in {', '.join(_WRITERS)}.")
    target = real_path(path)
    exists = os.path.exists(target)
    source = real_path(data) if data and os.path.exists(real_path(data)) else None
    # A folder is a source too, and any file in it may hold some of the questions.
    if exists and source and (target.samefile(source) or target.is_relative_to(source)):
        raise AnchorlensError(f"{path} holds the questions. Name another file with --out.")
    if is_run_file(target) or (exists and target.name == storage.SETTINGS):
        raise AnchorlensError(f"{path} is part of a run. Name another file with --out.")
    check_writable(target, "a file of anchorlens scores", _holds_scores)


def write_scores(table: pd.DataFrame, path: str | Path) -> None:
    """Write a table of scores to a file. Earlier scores in that file are replaced.

    Args:
        table: Scores, as `score_questions` gives them.
        path: A name that ends in `.csv`, `.tsv`, `.json`, `.jsonl` or `.parquet`.

    Raises:
        AnchorlensError: If `check_destination` refuses the path, or the write fails.

    Example:
        >>> table = pd.DataFrame({"question": ["Where is Lima?"], "p_correct": [0.25]})
        >>> al.study.write_scores(table, "scores.parquet")
        >>> pd.read_parquet("scores.parquet")["p_correct"].tolist()
        [0.25]
    """
    check_destination(path)
    with atomic(real_path(path)) as scratch:
        _WRITERS[Path(path).suffix.lower()](table, scratch)


_WRITERS: dict[str, Callable[[pd.DataFrame, Path], Any]] = {
    ".csv": lambda table, path: path.write_bytes(format_scores(table).encode()),
    ".tsv": lambda table, path: path.write_bytes(format_scores(table, separator="\t").encode()),
    ".json": lambda table, path: table.to_json(path, orient="records", indent=2),
    ".jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    ".parquet": lambda table, path: table.to_parquet(path, index=False),
}


def _load_detector(
    folder: str | Path | None, dataset: str | None, max_error: float | None, pathway: bool
) -> tuple[Detector | None, Abstention | None, str | None]:
    """The saved detector, its threshold if one is asked for, and the revision of its model."""
    path = None if folder is None else Path(os.path.expanduser(folder))
    if path and ((path / INFO).exists() or not path.is_dir()):
        study = load_study(path)
        detector, abstention = study.detector(dataset), None
        if not pathway:
            detector.scorer.for_one_pass()  # A format-1 detector is refused before its model loads.
        if max_error is not None:
            abstention = study.abstention(max_error, dataset, pathway=pathway)
        return detector, abstention, study.info["settings"]["revision"]
    if max_error is not None or dataset is not None:
        raise AnchorlensError("--max-error and --dataset need the whole run folder as DIR.")
    return Detector.load(path) if path else None, None, None


def _check_new_folder(folder: Path) -> None:
    """Refuse a folder that holds anything, or cannot be written, before a detector is fitted."""
    with writing(folder):
        if folder.exists() and any(folder.iterdir()):
            raise AnchorlensError(f"{folder} is not empty. Name another folder with --save.")
        TemporaryFile(dir=next(at for at in (folder, *folder.parents) if at.exists())).close()


def _holds_scores(path: Path) -> bool:
    """Whether a Parquet, JSON, CSV or TSV file has the columns of a table of scores."""
    with path.open("rb") as file:
        start = file.read(_FIRST_BLOCK_BYTES)
    if start.startswith(b"PAR1"):
        try:
            return set(_FIRST_COLUMNS) <= set(pq.read_schema(path).names)
        except ValueError:
            return False
    if start.lstrip().startswith((b"[", b"{")):
        return all(f'"{name}":'.encode() in start for name in _FIRST_COLUMNS)
    return start.replace(b"\t", b",").startswith(",".join(_FIRST_COLUMNS).encode())


def _csv_cell(cell: Any) -> Any:
    """A list becomes JSON, and text that starts like a formula gets an apostrophe in front."""
    if isinstance(cell, list | tuple | np.ndarray):
        return json.dumps(cell, ensure_ascii=False, default=lambda array: array.tolist())
    if isinstance(cell, str) and cell.lstrip(" \n\ufeff\xa0").startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell


def _terminal_cell(cell: Any) -> Any:
    if isinstance(cell, str):
        return printable(cell)
    return "" if pd.isna(cell) else cell
