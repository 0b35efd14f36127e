"""The run folder: its `study.json`, its lock, and the rule that a run only ever grows."""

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

FORMAT = 1
INFO = "study.json"
REPORT = "report.html"
DETECTORS = "detectors"
# `pathways.TABLES` are among these; the others come from the study and the detectors.
TABLES = (
    "examples", "effects", "positions", "sweeps", "checks", "saliency", "layers", "skipped",
    "summary", "detectors", "scores", "transfer",
)  # fmt: skip
PUBLISHED = (REPORT, *(f"{name}.parquet" for name in TABLES))
_STORED = ("shards", "analysis")
_SECTIONS = ("identity", "settings", "experiments", "model", "prompt")


class OtherRunError(AnchorlensError):
    """The folder holds something that this study would mix with or overwrite."""

    def __init__(self, folder: Path, holds: str, remedy: str = "Choose another --out") -> None:
        super().__init__(f"{folder} holds {holds}. It was left untouched. {remedy}.")


class DroppedRowsError(OtherRunError):
    """The folder holds work on rows that this study does not have."""

    def __init__(self, folder: Path, dataset: str) -> None:
        holds = f"results for rows of {dataset} that this study lacks, or that have changed"
        remedy = "Keep the same --data and at least the same --limit, or choose another --out"
        super().__init__(folder, holds, remedy)


def read_info(folder: Path) -> dict[str, Any]:
    """The folder's `study.json`, if it is of a format that this release can read."""
    try:
        info = json.loads((folder / INFO).read_bytes())
        newer = info["format"] > FORMAT
        if not newer:
            sections = (*_SECTIONS, "datasets") if info["complete"] else _SECTIONS
            if not all(isinstance(info[name], dict) for name in sections):
                raise TypeError
    except (FileNotFoundError, NotADirectoryError):
        raise AnchorlensError(
            f"{folder} is not a run folder: it has no {INFO}. Make one with `anchorlens study`."
        ) from None
    except (OSError, ValueError, KeyError, TypeError):
        raise OtherRunError(folder, f"a {INFO} that is damaged or not ours") from None
    if newer:
        holds = f"a run of format {info['format']}, and this anchorlens reads format {FORMAT}"
        raise OtherRunError(folder, holds, "Upgrade anchorlens to use it")
    return info


def earlier_info(folder: Path) -> dict[str, Any] | None:
    """The `study.json` of the run in a folder that we mean to write to, or None if it is free."""
    if folder.is_file():
        raise AnchorlensError(f"{folder} is a file. Give --out a folder.")
    info = read_info(folder) if (folder / INFO).exists() else None
    # A run lists its data sets before it publishes anything, so until then these are not its own.
    names: tuple[str, ...] = () if "datasets" in (info or {}) else PUBLISHED
    if info is None:
        names = (*names, *_STORED, DETECTORS, INFO)
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise OtherRunError(folder, f"{taken[0]}, which no study wrote")
    return info


def is_run_file(path: Path) -> bool:
    """Whether a path is one that a run folder above it keeps for its own files."""
    ours = (INFO, *PUBLISHED, *_STORED)
    return any(
        path.relative_to(folder).parts[0] in ours and os.path.exists(folder / INFO)
        for folder in path.parents
    )


def detector_folder(folder: Path, dataset: str) -> Path:
    """Where a run saves a data set's detector."""
    return folder / DETECTORS / folder_name(dataset)


def check_same_run(folder: Path, header: dict[str, Any]) -> None:
    """Refuse a folder whose run has other settings, or results that this study would drop."""
    earlier = earlier_info(folder)
    if earlier is None:
        return
    for key, value in header["identity"].items():
        if (was := earlier["identity"].get(key)) != value:
            raise OtherRunError(folder, f"a run with other settings: {_change(key, was, value)}")
    # Only a run that was once finished has results to drop.
    for name, rows in earlier["experiments"].items() if "datasets" in earlier else ():
        if name not in header["experiments"]:
            remedy = "Take that out of --skip, or choose another --out"
            raise OtherRunError(folder, f"results of {name}, which this study would drop", remedy)
        if (header["experiments"][name] or math.inf) < (rows or math.inf):
            remedy = "Keep its --sample as large, or choose another --out"
            raise OtherRunError(folder, f"results of {name} on more rows than asked for", remedy)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for writing. The system frees the lock if this process is killed."""
    lock = FileLock(file := folder / ".lock")
    with writing(folder):
        # Taking the lock may empty or delete its file.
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
        for path in folder.iterdir():
            if scratch_target(path) in (INFO, *PUBLISHED):
                path.unlink()
        yield
    finally:
        lock.release()


def _change(key: str, was: Any, now: Any) -> str:
    if isinstance(was, dict) and isinstance(now, dict):
        inner = next(name for name in {**now, **was} if was.get(name) != now.get(name))
        return _change(f"{key}.{inner}", was.get(inner), now.get(inner))
    return f"{key} was {was!r:.80}, and is now {now!r:.80}"
