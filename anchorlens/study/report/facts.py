"""The report's words and tables: findings, what was run, what was left out, and the settings."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from anchorlens.drawing.lines import Lines
from anchorlens.pathways import Finding, findings
from anchorlens.pathways.tables import where
from anchorlens.plots import CHARTS
from anchorlens.study.report.examples import shorten
from anchorlens.study.report.runs import Run

SAMPLE_ROWS = 5

Record = dict[str, Any]


@dataclass(frozen=True)
class Findings:
    """What one model showed on one data set, at one position."""

    model: str
    dataset: str
    position: str
    findings: list[Finding]


def judge(run: Run, position: str) -> Iterator[Findings]:
    """The findings of each data set, without the claims that were not measured there."""
    summary = run.study.tables["summary"]
    if len(summary):
        for dataset, lines in where(summary, position=position).groupby("dataset", sort=False):
            measured = set(lines["measure"].unique())
            found = [f for f in findings(lines, position=position) if f.measure in measured]
            yield Findings(run.model, dataset, position, found)


def figure_of(finding: Finding) -> str | None:
    """The name of the figure that shows a finding."""
    if (finding.source, finding.measure) == ("ours", "probe_auroc"):
        return "refitted"
    shown = (n for n, c in CHARTS.items() if isinstance(c, Lines) and finding.measure in c.measures)
    return next(shown, None)


def overview(run: Run) -> Iterator[Record]:
    """For each data set: its rows, accuracy and chosen layer, or the problem that stopped it."""
    for dataset, facts in run.study.info["datasets"].items():
        left_out = sum(facts.get("excluded", {}).values())
        yield {**facts, "model": run.model, "dataset": dataset, "left_out": left_out}


def detectors(run: Run) -> Iterator[Record]:
    """The comparison of methods, the best of each data set first, with None for NaN."""
    table = run.study.tables["detectors"].assign(model=run.model)
    for _, rows in table.groupby("dataset", sort=False) if len(table) else ():
        ranked = rows.sort_values("auroc", ascending=False)
        yield from ranked.astype(object).where(ranked.notna(), None).to_dict("records")


def exclusions(run: Run) -> Iterator[Record]:
    """The rows that took no part at all, by reason, with the first few of each."""
    examples = run.study.tables["examples"]
    for (dataset, reason), rows in examples.groupby(["dataset", "excluded"], sort=False):
        first = rows.head(SAMPLE_ROWS).reindex(columns=["question", "response"])
        texts = first.astype(object).fillna("").map(shorten).to_dict("records")
        names = {"model": run.model, "dataset": dataset, "reason": reason}
        yield {**names, "rows": len(rows), "first": texts}


def skipped(run: Run) -> Iterator[Record]:
    """The test rows that one experiment left out, counted by reason."""
    table = run.study.tables["skipped"]
    if len(table):
        counts = table.groupby(["dataset", "experiment", "reason"], sort=False).size()
        yield from counts.reset_index(name="rows").assign(model=run.model).to_dict("records")


def settings(run: Run) -> dict[str, dict[str, str]]:
    """What `study.json` says of how the run was made, as groups of names and readable values."""
    groups = ("settings", "model", "prompt", "versions")
    return {name: dict(_flat(run.study.info.get(name) or {})) for name in groups}


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value not in (None, []):
            items = value if isinstance(value, list) else [value]
            yield prefix + key, "\n".join(map(_readable, items))


def _readable(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
