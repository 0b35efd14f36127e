"""The run folder: the names of its files, its `study.json` and its lock."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from anchorlens.errors import AnchorlensError
from anchorlens.files import folder_name, scratch_target, writing

FORMAT = 2
INFO = "study.json"
REPORT = "report.html"
DETECTORS = "detectors"
# `pathways.TABLES` are among these; the others come from the study and the detectors.
TABLES = (
    "examples", "effects", "positions", "sweeps", "checks", "saliency", "layers", "skipped",
    "summary", "detectors", "scores", "transfer",
)  # fmt: skip
PUBLISHED = (REPORT, *(f"{name}.parquet" for name in TABLES))
_WORK_FOLDERS = ("shards", "analysis")
# The objects in every `study.json`. It gains `datasets` just before the first table is written.
_SECTIONS = ("identity", "settings", "experiments", "model", "prompt")


class OtherRunError(AnchorlensError):
    """The folder holds something that this study would mix with or overwrite."""

    def __init__(self, folder: Path, holds: str, remedy: str = "Choose another --out") -> None:
        super().__init__(f"{folder} holds {holds}. It was left untouched. {remedy}.")


def read_info(folder: Path) -> dict[str, Any]:
    """The folder's `study.json`, if it is of a format that this release can read."""
    try:
        info = json.loads((folder / INFO).read_bytes())
        newer = info["format"] > FORMAT
        readable = newer or _has_sections(info)
    except (FileNotFoundError, NotADirectoryError):
        raise AnchorlensError(
            f"{folder} is not a run folder: it has no {INFO}. Make one with `anchorlens study`."
        ) from None
    except (OSError, ValueError, KeyError, TypeError):
        readable = False
    if not readable:
        raise OtherRunError(folder, f"a {INFO} that is damaged or not ours")
    if newer:
        holds = f"a run of format {info['format']}, and this anchorlens reads format {FORMAT}"
        raise OtherRunError(folder, holds, "Upgrade anchorlens to use it")
    return _from_format_1(info) if info["format"] == 1 else info


def _from_format_1(info: dict[str, Any]) -> dict[str, Any]:
    """Such a run has calibrated probes, and no controls or passage experiment.

    Its tables need no change. The number of its format stays until a study writes them again.
    """
    settings = info["settings"]
    skip = dict.fromkeys([*settings.get("skip", ()), "controls", "passage"])
    return info | {"settings": settings | {"verdict": "calibrated", "skip": list(skip)}}


def existing_run_info(folder: Path) -> dict[str, Any] | None:
    """The `study.json` in a folder that a study will write to, or None if it holds no run yet.

    Raises:
        AnchorlensError: If a file of the user's has a name that the study needs.
    """
    if folder.is_file():
        raise AnchorlensError(f"{folder} is a file. Give --out a folder.")
    info = read_info(folder) if (folder / INFO).exists() else None
    if info and "datasets" in info:
        return info
    # Nothing has been published yet, so a file with one of these names is not the run's.
    needed = PUBLISHED if info else (*PUBLISHED, *_WORK_FOLDERS, DETECTORS, INFO)
    if taken := [name for name in needed if os.path.lexists(folder / name)]:
        raise OtherRunError(folder, f"{taken[0]}, which no study wrote")
    return info


def is_run_file(path: Path) -> bool:
    """Whether a path is one of the files of a run, or lies in a run's stored work."""
    ours = (INFO, *PUBLISHED, *_WORK_FOLDERS)
    return any(
        path.relative_to(folder).parts[0] in ours and os.path.exists(folder / INFO)
        for folder in path.parents
    )


def detector_folder(folder: Path, dataset: str) -> Path:
    """Where a run saves a data set's detector."""
    return folder / DETECTORS / folder_name(dataset)


def check_same_run(folder: Path, header: dict[str, Any]) -> None:
    """Refuse a folder whose run has other settings, or results that this study would drop."""
    earlier = existing_run_info(folder)
    if earlier is None:
        return
    for key, value in header["identity"].items():
        if (was := earlier["identity"].get(key)) != value:
            change = _describe_change(key, was, value)
            raise OtherRunError(folder, f"a run with other settings: {change}")
    if "datasets" not in earlier:
        return  # It has published no results that could be dropped.
    for name, rows in earlier["experiments"].items():
        if name not in header["experiments"]:
            remedy = "Take that out of --skip, or choose another --out"
            raise OtherRunError(folder, f"results of {name}, which this study would drop", remedy)
        # A sample size of None means all rows.
        if (header["experiments"][name] or math.inf) < (rows or math.inf):
            remedy = "Keep its --sample as large, or choose another --out"
            raise OtherRunError(folder, f"results of {name} on more rows than asked for", remedy)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder for writing. The system releases the lock if this process is killed."""
    lock = FileLock(file := folder / ".lock")
    with writing(folder):
        # Locking may empty or delete the file, so it must not be one of the user's.
        if file.is_file() and file.stat().st_size and not (folder / INFO).exists():
            raise OtherRunError(folder, f"{file.name}, which no study wrote")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise AnchorlensError(
                f"Another process is writing to {folder}. Wait for it, or choose another --out. "
                "To share one study between processes, start them with torchrun."
            ) from None
    try:
        _remove_scratch_files(folder)
        yield
    finally:
        lock.release()


def _remove_scratch_files(folder: Path) -> None:
    """Delete what a process left behind if it was killed while publishing."""
    tables = [path for path in folder.iterdir() if scratch_target(path) in (INFO, *PUBLISHED)]
    detectors = filter(scratch_target, folder.glob(f"{DETECTORS}/*/.detector.*"))
    for path in (*tables, *detectors):
        path.unlink()


def _has_sections(info: dict[str, Any]) -> bool:
    sections = (*_SECTIONS, "datasets") if info["complete"] else _SECTIONS
    return all(isinstance(info[name], dict) for name in sections)


def _describe_change(key: str, was: Any, now: Any) -> str:
    """Name the first value that differs, such as `prompt.max_new_tokens`. Long values are cut."""
    if isinstance(was, dict) and isinstance(now, dict):
        inner = next(name for name in {**now, **was} if was.get(name) != now.get(name))
        return _describe_change(f"{key}.{inner}", was.get(inner), now.get(inner))
    return f"{key} was {was!r:.80}, and is now {now!r:.80}"
