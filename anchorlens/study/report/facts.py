"""The report's words and tables: conclusions, claims, what was run and left out, and settings."""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import pandas as pd

from anchorlens import pathways
from anchorlens.detect.comparison import OURS
from anchorlens.detect.figures import METHODS, method_name
from anchorlens.pathways.bands import Band
from anchorlens.pathways.tables import where
from anchorlens.study.report.examples import Record
from anchorlens.study.saved import SavedRun


def positions(study: SavedRun) -> list[str]:
    """The probe positions that the run measured."""
    measured = set(study.summary["position"].unique()) if len(study.summary) else set()
    return [name for name in pathways.POSITIONS if name in measured]


def conclusion(study: SavedRun, position: str) -> Iterator[Record]:
    """The run's result in words. It has no sentences if the run lacks the position."""
    measured = position in positions(study) or not len(study.summary)
    datasets = study.info["datasets"]
    sentences = pathways.conclusion(study.summary, position, datasets=datasets) if measured else []
    yield {"position": position, "sentences": sentences}


def judged(study: SavedRun, position: str) -> Iterator[Record]:
    """The findings of each data set, without the claims that were not measured there."""
    if position in positions(study):
        found = [f for f in pathways.findings(study.summary, position=position) if f.measured]
        for dataset, own in groupby(found, key=lambda finding: finding.dataset):
            yield {"dataset": dataset, "position": position, "findings": list(own)}


def overview(study: SavedRun) -> Iterator[Record]:
    """For each data set: its rows, accuracy and chosen layers, or the problem that stopped it."""
    chosen = where(study.summary, measure="chosen_layer") if len(study.summary) else None
    for dataset, facts in study.info["datasets"].items():
        own = [] if chosen is None else where(chosen, dataset=dataset).to_dict("records")
        yield facts | {
            "dataset": dataset,
            "left_out": sum(facts.get("excluded", {}).values()),
            "layers": {line["position"]: int(line["layer"]) for line in own},
        }


def detectors(study: SavedRun) -> Iterator[Record]:
    """For each data set: the result in words, and its methods from the best down."""
    table = study.detectors
    for dataset, rows in table.groupby("dataset", sort=False) if len(table) else ():
        ranked = rows.sort_values("auroc", ascending=False)
        ranked["name"] = [method_name(method) for method in ranked["method"]]
        ranked["about"] = [METHODS.get(method, ("", ""))[1] for method in ranked["method"]]
        methods = ranked.astype(object).where(ranked.notna(), None).to_dict("records")
        yield {"dataset": dataset, "result": _detector_result(ranked), "methods": methods}


def _detector_result(ranked: pd.DataFrame) -> str:
    """The saved detector against the best of the other methods, by their paired difference."""
    measured = ranked.dropna(subset="auroc")
    saved = where(measured, method="default").to_dict("records")
    if not saved:
        return "The test rows are all right or all wrong, so no method could be measured."
    auroc = Band(*(saved[0][name] for name in ("auroc", "low", "high")))
    result = f"The saved detector reaches AUROC {auroc.full('.2f')}"
    result += "." if auroc.low > 0.5 else ", which cannot be told from chance."
    for rival in measured[~measured["method"].isin(OURS)].head(1).to_dict("records"):
        result += f" The best other method is “{rival['name']}”, with {rival['auroc']:.2f}"
        if rival.get("lead_low", 0) > 0:
            result += ", and the saved detector is ahead of it by more than noise"
        elif rival.get("lead_high", 0) < 0:
            result += ", and it is ahead of the saved detector by more than noise"
        elif "lead_low" in rival:
            result += ", and the difference is within noise"
        result += "."
    return result


def exclusions(study: SavedRun) -> Iterator[Record]:
    """The rows that took no part at all, counted by reason."""
    for (dataset, reason), rows in study.examples.groupby(["dataset", "excluded"], sort=False):
        yield {"dataset": dataset, "reason": reason, "rows": len(rows)}


def skipped(study: SavedRun) -> Iterator[Record]:
    """The test rows that one experiment left out, counted by reason."""
    if len(study.skipped):
        counts = study.skipped.groupby(["dataset", "experiment", "reason"], sort=False).size()
        yield from counts.reset_index(name="rows").to_dict("records")


def settings(study: SavedRun) -> dict[str, dict[str, str]]:
    """What `study.json` says of how the run was made, as groups of names and readable values."""
    groups = ("settings", "model", "prompt", "versions")
    return {name: dict(_flat(study.info.get(name) or {})) for name in groups}


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value not in (None, []):
            items = value if isinstance(value, list) else [value]
            yield prefix + key, "\n".join(map(_readable, items))


def _readable(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
