"""The examples as the page holds them: text cut at the anchors, and arrays in one run of bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from anchorlens.pathways.rows import each_rows
from anchorlens.pathways.tables import where
from anchorlens.study.report.behind import Listing, detector_listings, probe_listings
from anchorlens.study.report.runs import Run

MOST_ALIASES, LONGEST_STRETCH = 3, 600
# Where anchors overlap, the earlier one gives the colour.
_QUESTION_ANCHORS = {"s": "subject_spans", "r": "relation_spans", "q": "exact_question_spans"}


@dataclass
class Bytes:
    """Arrays end to end. One that recurs is stored once."""

    offsets: dict[bytes, int] = field(default_factory=dict)
    size: int = 0

    def add(self, array: np.ndarray) -> int:
        """StageCache an array, and return where it starts."""
        content = array.tobytes()
        if content not in self.offsets:
            self.offsets[content] = self.size
            self.size += len(content)
        return self.offsets[content]

    def __bytes__(self) -> bytes:
        return b"".join(self.offsets)


@dataclass(frozen=True)
class Examples:
    """The test rows of one model on one data set, and the listings that point into them."""

    model: str
    dataset: str
    table: pd.DataFrame
    listings: list[Listing]

    def pack(self, store: Bytes, share: float) -> dict[str, Any]:
        """What the page needs, for an evenly spread `share` of the rows."""
        total = len(self.table)
        kept = np.linspace(0, total - 1, max(1, int(total * share))).round().astype(int)
        return {
            "model": self.model,
            "dataset": self.dataset,
            "total": total,
            "rows": [_row(row) for row in _records(self.table.iloc[kept])],
            "listings": {"|".join(item.key): _listing(item, kept, store) for item in self.listings},
        }


def collect(run: Run) -> Iterator[Examples]:
    """The examples of each data set of a run that has curves."""
    found: dict[str, Examples] = {}
    scores = run.study.tables["scores"]
    for dataset, rows in each_rows(run.study.tables):
        if dataset not in found:
            own = where(scores, dataset=dataset) if len(scores) else scores
            listings = list(detector_listings(own, rows.examples["id"]))
            found[dataset] = Examples(run.model, dataset, rows.examples, listings)
        found[dataset].listings.extend(probe_listings(rows))
    yield from found.values()


def pieces(text: str, anchors: Mapping[str, Any]) -> list[str]:
    """`text` cut where an anchor's spans start or end. Each piece opens with its anchor's letter.

    Cutting here spares the page from offsets, which JavaScript counts differently beyond U+FFFF.
    """
    spans = [(letter, a, b) for letter, found in anchors.items() for a, b in _items(found)]
    cuts = sorted({0, len(text), *(int(end) for _, *ends in spans for end in ends)})
    return [
        next((letter for letter, start, end in spans if start <= left < end), " ")
        + shorten(text[left:right])
        for left, right in pairwise(cuts)
    ]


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


def _listing(listing: Listing, kept: Int[np.ndarray, " kept"], store: Bytes) -> dict[str, Any]:
    outcome = listing.outcome
    planes = [plane for plane in (outcome.before, outcome.after) if plane is not None]
    return {
        "change": outcome.name,
        "layers": outcome.before.shape[1],
        "planes": [store.add(plane[kept]) for plane in planes],
        **_members(listing.members[kept], store),
    }


def _members(members: Bool[np.ndarray, "example point"], store: Bytes) -> dict[str, int]:
    # Flipping every mask to start with a zero lets a group and its complement share their bytes.
    flip = members[0, 0]
    bits = np.packbits(members.T ^ flip, axis=1, bitorder="little")
    return {"members": store.add(bits), "points": len(bits), "flip": int(flip)}
