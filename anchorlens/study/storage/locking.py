"""Choosing a run folder, making sure that it is this study's, and taking hold of it."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from itertools import count
from pathlib import Path
from platform import python_version
from typing import Any

import pandas as pd

from anchorlens.detect import Provenance, storage
from anchorlens.files import digest, slug, write_json
from anchorlens.models import describe
from anchorlens.study.collection import Respondent, sample_sizes
from anchorlens.study.settings import Settings
from anchorlens.study.storage.folder import (
    FORMAT,
    INFO,
    OtherRunError,
    check_same_run,
    detector_folder,
    earlier_info,
    locked,
)
from anchorlens.study.storage.input_rows import check_keeps_examples
from anchorlens.study.storage.shards import Shard, plan_shards, read_plan, write_plan

RUNS = Path("runs")
LIBRARIES = ("anchorlens", "torch", "transformers", "transformer-lens")

Header = dict[str, Any]


def make_header(settings: Settings, respondent: Respondent) -> Header:
    """The part of `study.json` that is known before any work."""
    return {
        "format": FORMAT,
        "complete": False,
        # An endpoint's address can hold a password, and run folders get passed around.
        "settings": settings.model_dump(mode="json", exclude={"judge_url"}),
        "model": asdict(describe(respondent.model)),
        "prompt": json.loads(respondent.prompt.to_json()),
        "versions": {"python": python_version(), **{name: version(name) for name in LIBRARIES}},
        "experiments": sample_sizes(settings),
        "identity": _identity(settings, respondent),
    }


@contextmanager
def claim(settings: Settings, header: Header, tables: Mapping[str, pd.DataFrame]) -> Iterator[Path]:
    """Lock the study's folder and plan its shards. A folder that is refused is left untouched."""
    folder = settings.out or _choose(settings, header, tables)
    _plan(folder, settings, header, tables)
    with locked(folder):
        # Again, since another process may have written between the first look and the lock.
        shards = _plan(folder, settings, header, tables)
        if "datasets" not in (earlier_info(folder) or {}):
            write_json(folder / INFO, header)
        if shards != read_plan(folder):
            write_plan(folder, shards)
        yield folder


def provenance_of(header: Header) -> Provenance:
    """The model that a run's detectors belong to, without that model being loaded."""
    name, model = header["model"]["name"], header["identity"]["model"]
    return Provenance(name, model["dtype"], model["weights"], header["identity"]["tokenizer"])


def run_stem(settings: Settings, datasets: Iterable[str]) -> str:
    """How the name of a study's own folder begins."""
    return f"{slug(Path(settings.model).name)}-{slug('-'.join(datasets))}"


def _identity(settings: Settings, respondent: Respondent) -> dict[str, Any]:
    """What every stored result depends on. Not the model's name: its folder may have moved."""
    info, provenance = (
        describe(respondent.model),
        Provenance.of(respondent.model, respondent.prompt),
    )
    return {
        "model": {"dtype": info.dtype, "class": info.kind, "weights": provenance.weights},
        "prompt": json.loads(respondent.prompt.to_json()),
        "tokenizer": provenance.tokens,
        "context": info.n_ctx,
        "seed": settings.seed,
        "judge": settings.judge,
    }


def _choose(settings: Settings, header: Header, tables: Mapping[str, pd.DataFrame]) -> Path:
    name = f"{run_stem(settings, tables)}-{digest(header['identity'])[:6]}"
    for number in count(1):
        folder = RUNS / (name if number == 1 else f"{name}-{number}")
        try:
            _plan(folder, settings, header, tables)
        except OtherRunError:
            continue
        break
    return folder


def _plan(
    folder: Path, settings: Settings, header: Header, tables: Mapping[str, pd.DataFrame]
) -> list[Shard]:
    check_same_run(folder, header)
    finished = (earlier_info(folder) or {}).get("datasets", {})
    if finished and not _has_planned_rows(folder, tables):
        check_keeps_examples(folder, tables)
    if "detectors" in settings.experiments:
        _check_no_detectors(folder, [n for n in tables if not finished.get(n, {}).get("detector")])
    return plan_shards(folder, tables, settings.shard_rows)


def _has_planned_rows(folder: Path, tables: Mapping[str, pd.DataFrame]) -> bool:
    """Whether the folder has a plan, and the study has all its rows. Then none can have changed."""
    planned = {(shard.dataset, row) for shard in read_plan(folder) for row in shard.rows}
    given = {(name, row) for name, table in tables.items() for row in table.index}
    return bool(planned) and planned <= given


def _check_no_detectors(folder: Path, datasets: Iterable[str]) -> None:
    """Refuse to save a data set's first detector over one that the user put in its place."""
    for dataset in datasets:
        place = detector_folder(folder, dataset)
        if any(os.path.lexists(place / name) for name in (storage.SETTINGS, storage.WEIGHTS)):
            holds = f"a detector in {place.relative_to(folder)} that this run did not write"
            raise OtherRunError(folder, holds, "Move it, or choose another --out")
