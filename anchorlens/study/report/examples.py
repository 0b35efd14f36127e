"""What is shown of each example: its text, what the probes read, and the points that count it."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from anchorlens.detect.comparison import overlaps
from anchorlens.detect.coverage import withheld_in_run
from anchorlens.detect.figures import method_name, score_curves
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.pathways.held_out import Curve, Effect, HeldOutRows, has_values, held_out_rows
from anchorlens.pathways.summary import all_curves
from anchorlens.pathways.tables import Grid, to_array, usable, where
from anchorlens.study.saved import SavedRun
from anchorlens.tokens.spans import split_at_spans

Record = dict[str, Any]

# Where anchors overlap, the earlier one gives the colour.
_QUESTION_ANCHORS = {"s": "subject_spans", "r": "relation_spans", "q": "exact_question_spans"}
_AS_STORED = ("id", "context", "correct", "split", "excluded", "idk", "popularity")
_SPANNED = ("question", "response", "aliases", "answer_span", *_QUESTION_ANCHORS.values())


class Listing(NamedTuple):
    """The test rows behind each point of a line. The first three fields are those of a `Curve`.

    Attributes:
        label: Names the intervention or the score.
        members: The rows that each point counts.
        shown: Their values: before and after, one score, or none.
        sweep: Whether a point's layer is where an edit was made, and not where a probe read.
    """

    label: str
    members: Bool[np.ndarray, "example #point"]
    shown: tuple[Grid, ...] = ()
    sweep: bool = False


class Readings(NamedTuple):
    """The layer chosen at one position, and what every layer's probe read in each experiment.

    The knockout is the first of the `experiments`.
    """

    layer: int
    experiments: list[Effect]


@dataclass
class DatasetExamples:
    """All the rows of one model on one data set.

    Attributes:
        rows: As `describe_rows` gives them.
        readings: By split and position, for the rows of that split in their order.
        listings: By the key that the page derives from a point.
    """

    model: str
    dataset: str
    rows: list[Record]
    readings: dict[str, dict[str, Readings]] = field(default_factory=dict)
    listings: dict[str, Listing] = field(default_factory=dict)


def collect(
    model: str, study: SavedRun, drawn: Container[tuple[str, str]]
) -> Iterator[DatasetExamples]:
    """Each data set's rows, with a listing for each curve whose measure and series are `drawn`."""
    found = {
        name: DatasetExamples(model, name, describe_rows(study, rows), {"test": {}, "train": {}})
        for name, rows in study.examples.groupby("dataset", sort=False)
    }
    for dataset, rows in held_out_rows(study.tables):
        own, curves = found[dataset], list(all_curves(rows))
        own.readings["test"][rows.position] = readings_of_test(rows, curves)
        own.listings |= {
            _key(rows.position, curve): _listing(rows, curve)
            for curve in curves
            if (curve.measure, curve.series) in drawn
        }
        if rows.position == DEFAULT_POSITION:
            train = where(usable(study.examples), dataset=dataset, split="train")
            own.readings["train"][rows.position] = readings_of_train(study, train, rows)
            own.listings |= dict(_detector_listings(study, rows.examples))
            own.listings |= dict(_transfer_listings(study, rows.examples))
    yield from found.values()


def readings_of_test(rows: HeldOutRows, curves: Iterable[Curve]) -> Readings:
    """The experiments are those of the curves that show every layer's probe before and after."""
    found = {rows.knockout.label: rows.knockout}
    for curve in curves:
        if len(curve.shown) == 2 and curve.label not in found and not _is_sweep(rows, curve):
            found[curve.label] = Effect(curve.label, *curve.shown)
    return Readings(rows.layer, list(found.values()))


def readings_of_train(study: SavedRun, train: pd.DataFrame, test: HeldOutRows) -> Readings:
    """Train rows take part in the knockout alone, and only at the default position."""
    lines = where(study.effects, experiment="knockout", dataset=test.examples["dataset"].iat[0])
    before, after = (to_array(lines, c, train["id"], test.n_layers) for c in ("before", "after"))
    return Readings(test.layer, [Effect(test.knockout.label, before, after)])


def describe_rows(study: SavedRun, rows: pd.DataFrame) -> list[Record]:
    """Rows of one data set as plain values, with their text in `pieces` and None for a gap."""
    score = _scores(study, rows, "default")[:, 0].round(4)
    table = rows.reindex(columns=[*_AS_STORED, *_SPANNED]).astype(object)
    table = table.assign(score=score, withheld=_withheld(study, rows)).astype(object)
    return [_describe(row) for row in table.where(table.notna(), None).to_dict("records")]


def pieces(text: str, anchors: Mapping[str, Any]) -> list[str]:
    """`text` cut where an anchor's spans start or end. Each piece opens with its anchor's letter.

    Cutting here spares the page from offsets, which JavaScript counts differently beyond U+FFFF.
    """
    spans = {letter: _items(found) for letter, found in anchors.items()}
    return [(letter or " ") + piece for piece, letter in split_at_spans(text, spans)]


def _describe(row: Record) -> Record:
    anchors = {letter: row[column] for letter, column in _QUESTION_ANCHORS.items()}
    span = _items(row["answer_span"])
    return {name: row[name] for name in (*_AS_STORED, "score", "withheld")} | {
        "id": str(row["id"]),
        "split": "excluded" if row["excluded"] is not None else row["split"],
        "question": pieces(row["question"] or "", anchors),
        "response": pieces(row["response"] or "", {"a": [span] if span else []}),
        "aliases": _items(row["aliases"]),
    }


def _items(cell: Any) -> list[Any]:
    """A cell that holds a list, or is null."""
    return list(cell) if np.iterable(cell) else []


def _key(position: str, curve: Curve) -> str:
    """What the page finds a curve by. A map of heads has a curve for each head."""
    head = [f"{curve.x:.0f}"] if isinstance(curve.x, float) and not np.isnan(curve.x) else []
    return "|".join([position, curve.measure, curve.series, *head])


def _listing(rows: HeldOutRows, curve: Curve) -> Listing:
    shown = curve.shown if has_values(curve.shown[0]) else ()
    return Listing(curve.label, curve.members, shown, _is_sweep(rows, curve))


def _is_sweep(rows: HeldOutRows, curve: Curve) -> bool:
    """A sweep moves its edit through the layers, and reads one probe throughout."""
    return bool((rows.tables["sweeps"]["experiment"] == curve.measure).any())


def _scores(study: SavedRun, rows: pd.DataFrame, method: str) -> Grid:
    """A method's score for each row as one column, with NaN where it gave none."""
    if not len(study.scores):
        return np.full((len(rows), 1), np.nan)
    lines = where(study.scores, dataset=rows["dataset"].iat[0], method=method)
    return to_array(lines.assign(layer=0), "score", rows["id"], 1)


def _withheld(study: SavedRun, rows: pd.DataFrame) -> pd.Series | None:
    """For each row, why the saved detector would not give its score, if it would not."""
    if not len(study.scores):
        return None
    lines = where(study.scores, dataset=rows["dataset"].iat[0], method="default")
    return rows["id"].map(withheld_in_run(rows, lines[lines["id"].isin(rows["id"])]))


def _detector_listings(study: SavedRun, test: pd.DataFrame) -> Iterator[tuple[str, Listing]]:
    if not len(study.scores):
        return
    own, listings = where(study.scores, dataset=test["dataset"].iat[0]), dict[str, Listing]()
    for method in own["method"].unique():
        score = _scores(study, test, method)
        listings[method] = Listing(method_name(method), ~np.isnan(score), (score,))
        yield f"|detectors|{method}", listings[method]
    for rows, curve in score_curves(own):
        found = pd.Index(rows["id"]).get_indexer(test["id"])
        members = curve.members[found] & (found[:, None] >= 0)
        yield _key("", curve), listings[curve.series]._replace(members=members)


def _transfer_listings(study: SavedRun, test: pd.DataFrame) -> Iterator[tuple[str, Listing]]:
    """A run keeps no scores of a transfer, but its rows follow from the split."""
    cells = where(study.transfer, tested_on=test["dataset"].iat[0]) if len(study.transfer) else None
    for cell in [] if cells is None else cells.to_dict("records"):
        seen = np.zeros(len(test), bool)
        if cell["n"] < len(test):
            train = where(usable(study.examples), dataset=cell["fitted_on"], split="train")
            seen = overlaps(test, train)
        yield f"|transfer|{cell['fitted_on']}", Listing("", ~seen[:, None])
