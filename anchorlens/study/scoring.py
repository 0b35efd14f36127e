"""Scoring new questions with a run's detector, and writing the scores down."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import anchorlens as al
from anchorlens import qa
from anchorlens.detect import Abstention, Detector, storage
from anchorlens.errors import AnchorlensError
from anchorlens.files import atomic
from anchorlens.qa.printing import printable
from anchorlens.study.destinations import check_writable, real_path
from anchorlens.study.inputs import open_model
from anchorlens.study.results import load_study
from anchorlens.study.settings import ModelOptions, validated
from anchorlens.study.storage.folder import INFO, is_run_file

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "＝", "＋", "－", "＠")
_SHOWN = ["question", "response", "p_correct", "pathway", "answered", "excluded"]


def score_questions(
    folder: Path,
    data: Any = None,
    question: Sequence[str] = (),
    *,
    dataset: str | None = None,
    max_error: float | None = None,
    model: str | None = None,
    columns: Mapping[str, str] | None = None,
    **loading: Any,
) -> tuple[pd.DataFrame, Abstention | None]:
    """Load a saved detector and its model, and score `data`, or else the given questions.

    Args:
        folder: A run folder, or the folder of a saved `Detector`.
        data: Anything that `qa.load` takes. Gold answers are not needed.
        question: Questions, in place of `data`.
        dataset: Which of a run's detectors to use.
        max_error: Also mark the answers to give, so that at most this share of them is wrong.
        model: The model's name or folder, if it is not where the detector was fitted.
        columns: As for `qa.load`.
        **loading: How to load the model: `device`, `device_map` and the like.
    """
    detector, abstention, revision = _open(Path(os.path.expanduser(folder)), dataset, max_error)
    fitted = {"dtype": detector.provenance.dtype, "revision": revision}
    options = validated(ModelOptions, fitted | loading)
    source = pd.DataFrame({"question": question}) if data is None else data
    rows = qa.load(source, columns=columns, need_answers=False).to_pandas()
    loaded = open_model(model or detector.provenance.model, options)
    with al.options(batch_tokens=options.batch_tokens):
        table = detector.score(loaded, rows, threshold=abstention.threshold if abstention else None)
    return table, abstention


def format_scores(table: pd.DataFrame, aligned: bool = False, separator: str = ",") -> str:
    """Scores as CSV that is inert in a spreadsheet, or `aligned` for reading in a terminal."""
    if not aligned:
        # With both characters as the line end, a cell that holds either one is quoted.
        return table.map(_inert).to_csv(index=False, sep=separator, lineterminator="\r\n")
    shown = table.filter(_SHOWN).dropna(axis="columns", how="all").map(_printable)
    return shown.to_string(index=False, max_colwidth=60, float_format="{:.2f}".format) + "\n"


def check_destination(path: Path, data: str | None = None) -> None:
    """Refuse, before any work, a file that `write_scores` could not or should not write."""
    if path.suffix.lower() not in _WRITERS:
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


def write_scores(table: pd.DataFrame, path: Path) -> None:
    """Write scores in the format that the file's suffix names. Only scores are replaced."""
    check_destination(path)
    with atomic(real_path(path)) as scratch:
        _WRITERS[path.suffix.lower()](table, scratch)


_WRITERS: dict[str, Callable[[pd.DataFrame, Path], Any]] = {
    ".csv": lambda table, path: path.write_bytes(format_scores(table).encode()),
    ".tsv": lambda table, path: path.write_bytes(format_scores(table, separator="\t").encode()),
    ".json": lambda table, path: table.to_json(path, orient="records", indent=2),
    ".jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    ".parquet": lambda table, path: table.to_parquet(path, index=False),
}


def _open(
    folder: Path, dataset: str | None, max_error: float | None
) -> tuple[Detector, Abstention | None, str | None]:
    """The detector, its threshold if one is asked for, and the revision of its model."""
    if (folder / INFO).exists() or not folder.is_dir():
        study = load_study(folder)
        abstention = None if max_error is None else study.abstention(max_error, dataset)
        return study.detector(dataset), abstention, study.info["settings"]["revision"]
    if max_error is not None or dataset is not None:
        raise AnchorlensError("--max-error and --dataset need the whole run folder as DIR.")
    return Detector.load(folder), None, None


def _holds_scores(path: Path) -> bool:
    """Whether a file has the columns that `write_scores` gives every file."""
    names = ["question", "response", "exact_answer", "p_correct", "pathway"]
    with path.open("rb") as file:
        start = file.read(2**20)
    try:
        if start.startswith(b"PAR1"):
            return set(names) <= set(pq.read_schema(path).names)
    except ValueError:
        return False
    if start.lstrip().startswith((b"[", b"{")):
        return all(f'"{name}":'.encode() in start for name in names)
    return start.replace(b"\t", b",").startswith(",".join(names).encode())


def _inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if isinstance(cell, list | tuple | np.ndarray):
        return json.dumps(cell, ensure_ascii=False, default=lambda array: array.tolist())
    if isinstance(cell, str) and cell.lstrip(" \n\ufeff\xa0").startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell


def _printable(cell: Any) -> Any:
    if isinstance(cell, str):
        return printable(cell)
    return "" if pd.isna(cell) else cell
