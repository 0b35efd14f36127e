"""Opening a run folder for a study: choose it, check that no result would be lost, and lock it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens.detect import storage
from anchorlens.files import short_digest, slug, write_json
from anchorlens.study.settings import Settings
from anchorlens.study.storage.folder import (
    INFO,
    OtherRunError,
    check_same_run,
    detector_folder,
    existing_run_info,
    locked,
)
from anchorlens.study.storage.input_rows import changed_datasets
from anchorlens.study.storage.shards import Shard, plan_shards, read_plan, write_plan

RUNS = Path("runs")


@contextmanager
def open_run_folder(
    settings: Settings, header: dict[str, Any], tables: Mapping[str, pd.DataFrame]
) -> Iterator[Path]:
    """Lock the study's folder, write its header and its plan of shards, and yield its path.

    Raises:
        AnchorlensError: If the folder is in use, or holds anything that the study would overwrite
            or mix with its own results. The folder is then left untouched.
    """
    folder = settings.out or _default_folder(settings, header, tables)
    # Check before locking, because the lock makes a file in the folder. Then check again, because
    # another process may have written to it in between.
    _checked_plan(folder, settings, header, tables)
    with locked(folder):
        shards = _checked_plan(folder, settings, header, tables)
        if "datasets" not in (existing_run_info(folder) or {}):
            write_json(folder / INFO, header)
        if shards != read_plan(folder):
            write_plan(folder, shards)
        yield folder


def default_folder_prefix(settings: Settings, datasets: Iterable[str]) -> str:
    """The start of the name of a study's default folder."""
    return f"{slug(Path(settings.model).name)}-{slug('-'.join(datasets))}"


def _default_folder(
    settings: Settings, header: dict[str, Any], tables: Mapping[str, pd.DataFrame]
) -> Path:
    """The first of `runs/<name>`, `runs/<name>-2` and so on that does not hold another run."""
    name = f"{default_folder_prefix(settings, tables)}-{short_digest(header['identity'])}"
    for number in count(1):
        folder = RUNS / (name if number == 1 else f"{name}-{number}")
        with suppress(OtherRunError):
            _checked_plan(folder, settings, header, tables)
            break
    return folder


def _checked_plan(
    folder: Path, settings: Settings, header: dict[str, Any], tables: Mapping[str, pd.DataFrame]
) -> list[Shard]:
    """The study's shards, if it can run in this folder. Otherwise raises `OtherRunError`."""
    check_same_run(folder, header)
    published = (existing_run_info(folder) or {}).get("datasets", {})
    old_plan = read_plan(folder)
    plan = plan_shards(old_plan, tables, settings.shard_rows)
    kept = set(plan)
    dropped = [shard for shard in old_plan if shard not in kept]

    # A shard may be dropped only if no work was done on it. The shards of a finished run may have
    # been deleted, so its rows are looked up in its `examples` table too.
    changed = changed_datasets(folder, tables) if published and (dropped or not old_plan) else []
    changed += [shard.dataset for shard in dropped if shard.stage_cache(folder).seconds]
    if changed:
        holds = f"results for rows of {changed[0]} that this study lacks, or that have changed"
        remedy = "Keep the same --data and at least the same --limit, or choose another --out"
        raise OtherRunError(folder, holds, remedy)

    for dataset in tables:
        if "detectors" in settings.experiments and not published.get(dataset, {}).get("detector"):
            _check_no_detector(folder, dataset)
    return plan


def _check_no_detector(folder: Path, dataset: str) -> None:
    """Refuse to save a data set's first detector over one that the user has put there."""
    place = detector_folder(folder, dataset)
    if any(os.path.lexists(place / name) for name in (storage.SETTINGS, storage.WEIGHTS)):
        holds = f"a detector in {place.relative_to(folder)} that this run did not write"
        raise OtherRunError(folder, holds, "Move it, or choose another --out")
