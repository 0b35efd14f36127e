"""Which test rows stand behind each point of each curve, and what the probe said of them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, UInt8

from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.pathways.measures import ALL, verdict
from anchorlens.pathways.rows import Groups, Rows, has_values
from anchorlens.pathways.tables import Grid
from anchorlens.study.report.scores import by_method, curves

ABSENT = 255

_KNOCKOUT = "knockout"
_EXPERIMENTS = {
    "answer_only": "dropping the question",
    "patch_subject": "patching the subject",
    "patch_relation": "patching the relation",
    "patch_both": "patching subject and relation",
    "patch_random": "patching random tokens",
}


@dataclass(frozen=True)
class Outcome:
    """P(correct) as `percent` codes it, before and after a change. A detector has no `after`."""

    name: str
    before: UInt8[np.ndarray, "example layer"]
    after: UInt8[np.ndarray, "example layer"] | None = None


@dataclass(frozen=True)
class Listing:
    """The rows behind one line of a figure. Those that its outcome lacks are not among them.

    Attributes:
        key: The position, measure and series, then for a map of heads the head. Without a
            series, the listing serves every series of the measure.
        members: The rows that each point counts; one column serves all the points.
        outcome: What is shown of each row.
    """

    key: tuple[str, ...]
    members: Bool[np.ndarray, "example #point"]
    outcome: Outcome


def percent(p_correct: Float[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Whole percent, plus one if judged correct: rounding must not move a row across 50%."""
    codes = np.round(100 * p_correct) + verdict(p_correct)
    return np.where(np.isnan(p_correct), ABSENT, codes).astype(np.uint8)


def probe_listings(rows: Rows) -> Iterator[Listing]:
    """The listings of one data set at one position."""
    knockout = Outcome(_KNOCKOUT, *map(percent, rows.knockout))
    parts = [_at_any_position(rows, knockout)]
    if rows.position == DEFAULT_POSITION:
        parts += [_experiments(rows, knockout), _checks(rows, knockout), _sweeps(rows)]
    for measure, groups, outcome in (line for part in parts for line in part):
        for series, members in groups.items():
            key = (
                (rows.position, measure, *series.split("/")) if series else (rows.position, measure)
            )
            yield Listing(key, members, outcome)


def detector_listings(scores: pd.DataFrame, ids: pd.Series) -> Iterator[Listing]:
    """The listings of one data set's detector curves, for the examples that `ids` names."""
    for (_, method), rows in by_method(scores):
        slots = pd.Index(rows["id"]).get_indexer(ids)
        score = np.where(slots >= 0, rows["score"].to_numpy(float)[slots], np.nan)
        outcome = Outcome(method, percent(score[:, None]))
        for curve in curves(rows):
            yield Listing(("", curve.measure, method), curve.members[slots], outcome)


Lines = Iterator[tuple[str, Groups, Outcome]]


def _at_any_position(rows: Rows, knockout: Outcome) -> Lines:
    for measure in ("knockout", "share", "verdict", "accuracy"):
        yield measure, rows.pathways(), knockout
    for measure in ("idk", "popularity"):
        known = ~np.isnan(rows.column(measure))
        yield measure, _among(rows.pathways(), known), knockout
        yield f"matched_{measure}", {"": known}, knockout
    for measure in ("probe_auroc", "matched_accuracy"):
        yield measure, _everyone(rows), knockout
    yield "share_by_verdict", rows.verdicts(), knockout
    control = percent(rows.effect("random_knockout")[1])
    yield "random_knockout", rows.pathways(), Outcome("random knockout", knockout.before, control)
    yield "knockout_distribution", _among(rows.chosen_pathways(), rows.delta_bins()), knockout


def _experiments(rows: Rows, knockout: Outcome) -> Lines:
    for measure, name in _EXPERIMENTS.items():
        if has_values(after := rows.effect(measure)[1]):
            outcome = Outcome(name, knockout.before, percent(after))
            yield measure, rows.pathways(), outcome
            yield f"matched_{measure}", _everyone(rows), outcome
    for target in ("answer", "later"):
        # The density is smoothed, so every row has a part in every point.
        known = ~np.isnan(rows.array("saliency", "value", target=target)[:, :1])
        yield f"saliency_{target}", _among(rows.chosen_pathways(), known), knockout


def _checks(rows: Rows, knockout: Outcome) -> Lines:
    yield "self_awareness", _everyone(rows), knockout
    for measure in ("stability_layers", "stability_seeds"):
        yield measure, rows.pathways(), knockout
    for measure in ("dependence", "dependence_share"):
        yield measure, rows.verdicts(), knockout
    dependent = rows.pathways(rows.check("dependence") > 0.5)
    yield "dependence_accuracy", dependent, knockout
    yield "dependence_idk", _among(dependent, ~np.isnan(rows.column("idk"))), knockout


def _sweeps(rows: Rows) -> Lines:
    window = _outcome("knockout in this window", rows.effect("window", "sweeps"))
    yield "window", rows.chosen_pathways(), window
    for head in rows.tables["sweeps"]["head"].dropna().unique():
        outcome = _outcome("knockout in this head", rows.effect("heads", "sweeps", head=head))
        yield "heads", {f"{ALL}/{head:.0f}": _everyone(rows)[""]}, outcome


def _outcome(name: str, effect: tuple[Grid, Grid]) -> Outcome:
    return Outcome(name, *map(percent, effect))


def _everyone(rows: Rows) -> Groups:
    return {"": np.ones((len(rows.examples), 1), bool)}


def _among(groups: Groups, known: Bool[np.ndarray, "example #point"]) -> Groups:
    return {series: members & known for series, members in groups.items()}
