"""From the stored stages to what a reader opens: tables, detectors, `study.json` and the report."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens import detect, pathways, qa
from anchorlens.detect import storage
from anchorlens.files import atomic, checksum, digest, write_json, writing
from anchorlens.pathways import summary
from anchorlens.study import report
from anchorlens.study.header import provenance_of
from anchorlens.study.saved import SavedRun
from anchorlens.study.stages import Stages
from anchorlens.study.storage.folder import (
    FORMAT,
    INFO,
    PUBLISHED,
    REPORT,
    TABLES,
    detector_folder,
    read_info,
)

# A table whose stage was left out still has the columns that a reader would select by.
_COLUMNS = {
    "examples": ["id", "dataset"],
    "summary": summary.COLUMNS,
    "detectors": ["dataset", "method", "auroc", "low", "high"],
    "scores": ["id", "dataset", "correct", "group", "method", "score"],
    "transfer": ["fitted_on", "tested_on", "auroc", "low", "high"],
}


def publish(
    folder: Path, header: dict[str, Any], datasets: Sequence[Stages], again: bool = False
) -> None:
    """Write the run's public files, unless they are already whole and current."""
    key = digest([(s.data.key, [t.key for t in (*s.detectors(), *s.summary())]) for s in datasets])
    earlier = read_info(folder)
    current = earlier["complete"] and earlier.get("key") == key
    if current and not again and _inventory(folder, datasets).items() <= earlier.items():
        return
    start = time.perf_counter()
    tables = _tables(datasets, header["model"])
    info: dict[str, Any] = header | _facts(datasets) | {"key": key, "complete": False}
    info["format"] = FORMAT
    if not current:
        # Between here and the last line, the folder holds some old tables and some new.
        write_json(folder / INFO, info)
    for name in TABLES:
        with atomic(folder / f"{name}.parquet") as scratch:
            tables[name].to_parquet(scratch, index=False)
    for stages in datasets:
        _save_detector(folder, header, stages)
    report.write_report(SavedRun(folder, info), folder / REPORT)
    info["seconds"]["report"] = round(time.perf_counter() - start, 2)
    write_json(folder / INFO, info | {"complete": True} | _inventory(folder, datasets))


def _tables(datasets: Sequence[Stages], model: dict[str, Any]) -> dict[str, pd.DataFrame]:
    parts = [stages.tables() for stages in datasets]
    tables = pathways.merge_tables(parts)
    tasks = [task for s in datasets for task in (*s.summary(), *s.detectors())]
    parts += [*(task.tables() for task in tasks), *_transfer(datasets)]
    for name in _COLUMNS:
        found = [part[name] for part in parts if name in part]
        tables[name] = (
            pd.concat(found, ignore_index=True) if found else pd.DataFrame(columns=_COLUMNS[name])
        )
    tables["summary"] = tables["summary"].assign(model=model["name"], n_layers=model["n_layers"])
    return tables


def _transfer(datasets: Sequence[Stages]) -> Iterator[dict[str, pd.DataFrame]]:
    if scorers := {s.data.name: s.scorer for s in datasets if s.scorer}:
        evidence = {s.data.name: s.evidence() for s in datasets if s.scorer}
        yield {"transfer": detect.transfer(scorers, evidence)}


def _save_detector(folder: Path, header: dict[str, Any], stages: Stages) -> None:
    if stages.scorer:
        prompt = qa.Prompt.from_json(json.dumps(header["prompt"]))
        place = detector_folder(folder, stages.data.name)
        # Saving refuses to replace a file that it cannot read, but this one is the run's own.
        with writing(place):
            (place / storage.SETTINGS).unlink(missing_ok=True)
        detect.Detector(stages.scorer, prompt, provenance_of(header)).save(place)


def _facts(datasets: Sequence[Stages]) -> dict[str, Any]:
    facts = {stages.data.name: _dataset_facts(stages) for stages in datasets}
    excluded = sum((Counter(each["excluded"]) for each in facts.values()), Counter())
    return {"datasets": facts, "excluded": dict(excluded), "seconds": _seconds(datasets)}


def _dataset_facts(stages: Stages) -> dict[str, Any]:
    examples, kept = stages.data.examples, stages.data.kept
    return {
        "rows": len(examples),
        "train": int((kept["split"] == "train").sum()),
        "test": int((kept["split"] == "test").sum()),
        "accuracy": float(kept["correct"].mean()) if len(kept) else None,
        "excluded": dict(Counter(examples["excluded"].dropna())),
        "graded_by": dict(Counter(kept["graded_by"].dropna() if "graded_by" in kept else ())),
        "problem": stages.problem,
        "layer": None if stages.problem else stages.analysis.layer,
        "detector": stages.scorer is not None,
    }


def _seconds(datasets: Sequence[Stages]) -> dict[str, float]:
    """Time by stage, summed over shards, processes and restarts."""
    total: dict[str, float] = {}
    for store in (store for stages in datasets for store in stages.data.stores()):
        for stage, seconds in store.seconds.items():
            total[stage] = total.get(stage, 0) + seconds
    return {stage: round(seconds, 2) for stage, seconds in total.items()}


def _inventory(folder: Path, datasets: Sequence[Stages]) -> dict[str, Any]:
    """The size and the checksum of each public file that is the run's own."""
    places = [detector_folder(folder, stages.data.name) for stages in datasets if stages.scorer]
    paths = [folder / name for name in PUBLISHED]
    paths += [place / name for place in places for name in (storage.SETTINGS, storage.WEIGHTS)]
    files = {path.relative_to(folder).as_posix(): path for path in paths if path.is_file()}
    return {
        "files": {name: path.stat().st_size for name, path in files.items()},
        "checksums": {name: checksum(path) for name, path in files.items()},
    }
