"""The rows behind each point, as the page holds them: their text, and arrays packed as bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped, UInt8

from anchorlens.detect.figures import score_curves
from anchorlens.pathways.held_out import Curve, held_out_rows
from anchorlens.pathways.measures import verdict
from anchorlens.pathways.summary import all_curves
from anchorlens.study.saved import SavedRun
from anchorlens.tokens.spans import split_at_spans

# A list shows this many gold answers, and this many characters between two anchors.
MOST_ALIASES, LONGEST_STRETCH = 3, 600
#: The code of a missing probability.
ABSENT = 255
# Where anchors overlap, the earlier one gives the colour.
_QUESTION_ANCHORS = {"s": "subject_spans", "r": "relation_spans", "q": "exact_question_spans"}


@dataclass
class ArrayBuffer:
    """Arrays end to end. One that recurs is stored once."""

    offsets: dict[bytes, int] = field(default_factory=dict)
    size: int = 0

    def add(self, array: Shaped[np.ndarray, "..."]) -> int:
        """Store an array, and return where it starts."""
        content = array.tobytes()
        if content not in self.offsets:
            self.offsets[content] = self.size
            self.size += len(content)
        return self.offsets[content]

    def __bytes__(self) -> bytes:
        return b"".join(self.offsets)


def pack_examples(
    model: str, study: SavedRun, buffer: ArrayBuffer, share: float
) -> Iterator[dict[str, Any]]:
    """For each data set, an evenly spread `share` of its test rows, and those behind each curve."""
    packed: dict[str, dict[str, Any]] = {}
    for dataset, rows in held_out_rows(study.tables):
        total = len(rows.examples)
        kept = np.linspace(0, total - 1, max(1, int(total * share))).round().astype(int)
        if dataset not in packed:
            shown = rows.examples.iloc[kept]
            packed[dataset] = {"model": model, "dataset": dataset, "total": total}
            packed[dataset]["rows"] = [_row(row) for row in _records(shown)]
            packed[dataset]["listings"] = dict(_detector_listings(study, shown, buffer))
        packed[dataset]["listings"] |= {
            _key(rows.position, curve): _listing(curve, kept, buffer) for curve in all_curves(rows)
        }
    yield from packed.values()


def percent(p_correct: Float[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Whole percent, plus one if judged correct: rounding must not move a row across 50%."""
    codes = np.round(100 * p_correct) + verdict(p_correct)
    return np.where(np.isnan(p_correct), ABSENT, codes).astype(np.uint8)


def pieces(text: str, anchors: Mapping[str, Any]) -> list[str]:
    """`text` cut where an anchor's spans start or end. Each piece opens with its anchor's letter.

    Cutting here spares the page from offsets, which JavaScript counts differently beyond U+FFFF.
    """
    spans = {letter: _items(found) for letter, found in anchors.items()}
    return [(letter or " ") + shorten(piece) for piece, letter in split_at_spans(text, spans)]


def shorten(text: str) -> str:
    """Both ends of a passage that is too long to read in a list."""
    half = LONGEST_STRETCH // 2
    return text if len(text) <= LONGEST_STRETCH else f"{text[:half]} […] {text[-half:]}"


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    wanted = [
        "id",
        "question",
        "response",
        "answer_span",
        "aliases",
        "correct",
        "idk",
        "popularity",
    ]
    return table.filter(items=[*wanted, *_QUESTION_ANCHORS.values()]).to_dict("records")


def _row(row: dict[str, Any]) -> list[Any]:
    aliases, span = _items(row.get("aliases")), _items(row.get("answer_span"))
    return [
        row["id"],
        pieces(row["question"], {key: row.get(name) for key, name in _QUESTION_ANCHORS.items()}),
        pieces(row["response"], {"a": [span] if span else []}),
        [shorten(alias) for alias in aliases[:MOST_ALIASES]],
        max(0, len(aliases) - MOST_ALIASES),
        int(row["correct"]),
        *(None if pd.isna(row.get(name)) else float(row[name]) for name in ("idk", "popularity")),
    ]


def _items(cell: Any) -> list[Any]:
    """A cell that holds a list, or is null."""
    return list(cell) if np.iterable(cell) else []


def _detector_listings(
    study: SavedRun, shown: pd.DataFrame, buffer: ArrayBuffer
) -> Iterator[tuple[str, dict[str, Any]]]:
    scores = study.scores
    own = scores[scores["dataset"] == shown["dataset"].iat[0]] if len(scores) else scores
    for rows, curve in score_curves(own):
        found = pd.Index(rows["id"]).get_indexer(shown["id"])
        score = np.where(found[:, None] >= 0, curve.shown[0][found], np.nan)
        aligned = replace(curve, members=curve.members[found], shown=(score,))
        yield _key("", curve), _listing(aligned, np.arange(len(shown)), buffer)


def _key(position: str, curve: Curve) -> str:
    """What the page finds a curve by. A map of heads has a curve for each head."""
    head = [f"{curve.x:.0f}"] if isinstance(curve.x, float) and not np.isnan(curve.x) else []
    return "|".join([position, curve.measure, curve.series, *head])


def _listing(curve: Curve, kept: Int[np.ndarray, " kept"], buffer: ArrayBuffer) -> dict[str, Any]:
    members = curve.members[kept]
    # Flipping every mask to start with a zero lets a group and its complement share their bytes.
    flip = members[0, 0]
    bits = np.packbits(members.T ^ flip, axis=1, bitorder="little")
    return {
        "change": curve.label,
        "layers": curve.shown[0].shape[1],
        "planes": [buffer.add(percent(plane[kept])) for plane in curve.shown],
        "members": buffer.add(bits),
        "points": len(bits),
        "flip": int(flip),
    }
