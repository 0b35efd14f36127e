"""The summary that a study prints when it ends, which is also `str(study)`."""

import math
import textwrap
from collections.abc import Iterator

from anchorlens import pathways
from anchorlens.pathways.bands import Band, LayerSummary
from anchorlens.pathways.measures import A_ANCHORED, Q_ANCHORED
from anchorlens.pathways.tables import where
from anchorlens.qa.annotation import to_rows
from anchorlens.qa.printing import printable
from anchorlens.study.sanity_checks import show_wrong_answers
from anchorlens.study.saved import SavedRun

# The lines of the table that compares the pathways: each measure's label, format and unit.
_BY_PATHWAY = {
    "share": ("share of rows", ".0f", "%"),
    "knockout": ("ΔP, knockout", "+.0f", ""),
    "random_knockout": ("ΔP, random control", "+.0f", ""),
    "accuracy": ("answers right", ".0f", "%"),
    "idk": ("I don't know", ".0f", "%"),
    "verdict": ("trusted by probe", ".0f", "%"),
}
_WIDTH = 80
_TABLE_LINE = "{:<19}{:>12}{:>12}"


def describe_study(study: SavedRun) -> str:
    """The conclusion, a few lines for each data set, and the report's path."""
    model, report = printable(study.info["model"]["name"]), printable(f"Report: {study.report}")
    sentences = pathways.conclusion(study.summary, datasets=study.info["datasets"])
    conclusion = textwrap.fill(printable(" ".join(sentences)), _WIDTH)
    return "\n\n".join([f"{model}\n{conclusion}", *_datasets(study), report])


def describe_failure(study: SavedRun) -> str:
    """Why no data set has a probe, with the exclusions and some answers, which may explain it."""
    answers = study.folder / "examples.parquet"
    shown = show_wrong_answers(to_rows(study.examples))
    return "\n".join([*_datasets(study), *shown, printable(f"The answers are in {answers}.")])


def _datasets(study: SavedRun) -> Iterator[str]:
    """A paragraph for each data set: its counts, and then its results or its problem."""
    for name, facts in study.info["datasets"].items():
        right = "" if facts["accuracy"] is None else f", {facts['accuracy']:.0%} answered right"
        split = f"{facts['train']:,} train, {facts['test']:,} test"
        lines = [f"{name}: {facts['rows']:,} rows ({split}){right}"]
        if facts["excluded"]:
            lines.append(f"Excluded: {_counts(facts['excluded'])}")
        # With a judge, some rows may still have been graded by the rules.
        if study.info["settings"].get("judge") and facts.get("graded_by"):
            lines.append(f"Graded by: {_counts(facts['graded_by'])}")
        lines += [facts["problem"]] if facts["problem"] else _results(study, name, facts["layer"])
        yield "\n  ".join(map(printable, lines))


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} ({n:,})" for name, n in counts.items())


def _results(study: SavedRun, name: str, layer: int) -> Iterator[str]:
    lines = where(study.summary, dataset=name, position=pathways.DEFAULT_POSITION, layer=layer)
    at_layer = LayerSummary(lines, layer)
    auroc = at_layer("probe_auroc", "untouched")
    yield f"Probe at layer {layer}: AUROC {auroc.full('.2f')}"
    if math.isnan(auroc.value):
        yield "The test rows are all right or all wrong, so they cannot be ranked. Use more rows."
    for row in where(study.detectors, dataset=name, method="default").to_dict("records"):
        yield f"Detector: AUROC {Band(row['auroc'], row['low'], row['high']).full('.2f')}"
    yield _TABLE_LINE.format("", Q_ANCHORED, A_ANCHORED)
    for measure, (label, spec, unit) in _BY_PATHWAY.items():
        if measure in set(lines["measure"]):
            cells = (f"{band:{spec}}{unit if band.n else ''}" for band in at_layer.pair(measure))
            yield _TABLE_LINE.format(label, *cells)
