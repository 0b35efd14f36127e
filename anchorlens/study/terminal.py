"""What a study says in the terminal when it ends."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from anchorlens import pathways
from anchorlens.pathways.measures import A_ANCHORED, Q_ANCHORED
from anchorlens.pathways.reading import Band, Reading
from anchorlens.pathways.tables import where
from anchorlens.qa.annotation import to_rows
from anchorlens.qa.printing import printable
from anchorlens.study.opening import beside_golds

if TYPE_CHECKING:
    from anchorlens.study.results import Study

_BY_PATHWAY = {
    "share": ("share of rows", ".0f", "%"),
    "knockout": ("ΔP, knockout", "+.0f", ""),
    "random_knockout": ("ΔP, random control", "+.0f", ""),
    "accuracy": ("answers right", ".0f", "%"),
    "idk": ("I don't know", ".0f", "%"),
    "verdict": ("judged correct", ".0f", "%"),
}


def describe_study(study: "Study") -> str:
    """A few lines for each data set, and the report's path."""
    model, report = printable(study.info["model"]["name"]), printable(f"Report: {study.report}")
    return "\n\n".join([model, *_datasets(study), report])


def describe_failure(study: "Study") -> str:
    """Why no data set has a probe. Its exclusions are there too, since they may be the cause."""
    answers = study.folder / "examples.parquet"
    shown = beside_golds(to_rows(study.examples))
    return "\n".join([*_datasets(study), *shown, printable(f"The answers are in {answers}.")])


def _datasets(study: "Study") -> Iterator[str]:
    for name, facts in study.info["datasets"].items():
        body = [facts["problem"]] if facts["problem"] else _results(study, name, facts["layer"])
        yield "\n  ".join(map(printable, [*_counts(name, facts), *_graders(study, facts), *body]))


def _counts(name: str, facts: dict[str, Any]) -> Iterator[str]:
    right = "" if facts["accuracy"] is None else f", {facts['accuracy']:.0%} answered right"
    split = f"{facts['train']:,} train, {facts['test']:,} test"
    yield f"{name}: {facts['rows']:,} rows ({split}){right}"
    if facts["excluded"]:
        yield f"Excluded: {_tally(facts['excluded'])}"


def _graders(study: "Study", facts: dict[str, Any]) -> Iterator[str]:
    """A study with a judge says how many of the grades are really the judge's."""
    if study.info["settings"].get("judge") and facts.get("graded_by"):
        yield f"Graded by: {_tally(facts['graded_by'])}"


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({n:,})" for name, n in counts.items())


def _results(study: "Study", name: str, layer: int) -> Iterator[str]:
    lines = where(study.summary, dataset=name, position=pathways.DEFAULT_POSITION, layer=layer)
    at = Reading(lines, layer)
    auroc = at("probe_auroc", "untouched")
    yield f"Probe at layer {layer}: AUROC {auroc.full('.2f')}"
    if math.isnan(auroc.value):
        yield "The test rows are all right or all wrong, so they cannot be ranked. Use more rows."
    for row in where(study.detectors, dataset=name, method="default").to_dict("records"):
        yield f"Detector: AUROC {Band(row['auroc'], row['low'], row['high']).full('.2f')}"
    yield f"{'':<19}{Q_ANCHORED:>12}{A_ANCHORED:>12}"
    for measure, (label, spec, unit) in _BY_PATHWAY.items():
        if measure in set(lines["measure"]):
            cells = (f"{band:{spec}}{unit * bool(band.n)}" for band in at.pair(measure))
            yield f"{label:<19}" + "".join(f"{cell:>12}" for cell in cells)
