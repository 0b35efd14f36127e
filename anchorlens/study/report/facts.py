"""The report's words and tables: findings, what was run, what was left out, and the settings."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from anchorlens.pathways import findings
from anchorlens.pathways.tables import where
from anchorlens.study.report.examples import shorten
from anchorlens.study.saved import SavedRun

#: How many excluded rows are shown for each reason.
SAMPLE_ROWS = 5

Record = dict[str, Any]


def judged(study: SavedRun, position: str) -> Iterator[Record]:
    """The findings of each data set, without the claims that were not measured there."""
    if len(summary := study.summary):
        for dataset in where(summary, position=position)["dataset"].unique():
            found = [f for f in findings(summary, dataset, position) if f.measured]
            yield {"dataset": dataset, "position": position, "findings": found}


def overview(study: SavedRun) -> Iterator[Record]:
    """For each data set: its rows, accuracy and chosen layer, or the problem that stopped it."""
    for dataset, facts in study.info["datasets"].items():
        yield {**facts, "dataset": dataset, "left_out": sum(facts.get("excluded", {}).values())}


def detectors(study: SavedRun) -> Iterator[Record]:
    """The comparison of methods, the best of each data set first, with None for NaN."""
    for _, rows in study.detectors.groupby("dataset", sort=False) if len(study.detectors) else ():
        ranked = rows.sort_values("auroc", ascending=False)
        yield from ranked.astype(object).where(ranked.notna(), None).to_dict("records")


def exclusions(study: SavedRun) -> Iterator[Record]:
    """The rows that took no part at all, by reason, with the first few of each."""
    for (dataset, reason), rows in study.examples.groupby(["dataset", "excluded"], sort=False):
        first = rows.head(SAMPLE_ROWS).reindex(columns=["question", "response"])
        texts = first.astype(object).fillna("").map(shorten).to_dict("records")
        yield {"dataset": dataset, "reason": reason, "rows": len(rows), "first": texts}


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
