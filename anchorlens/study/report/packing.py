"""The examples as the page holds them: text as JSON and arrays as bytes, thinned if too large."""

import base64
import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt8

from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.pathways.measures import verdict
from anchorlens.pathways.tables import Grid
from anchorlens.study.report.examples import DatasetExamples, Listing, Readings, Record

#: The code of a missing probability.
ABSENT = 255
# A row without details keeps this many gold answers, and this many characters between two anchors.
MOST_ALIASES, LONGEST_STRETCH = 3, 300
# Size is not quite in proportion to a share, so each try aims a little lower.
_AIM = 0.95


class Shares(NamedTuple):
    """The share of the rows that keep each thing, in the order in which they are given up.

    Attributes:
        other_positions: Their probabilities at the probe positions other than the default.
        details: Their probabilities at the default position, and long texts in full.
        rows: Their place in the table, with their pathways and the points that count them.
    """

    other_positions: float = 1
    details: float = 1
    rows: float = 1


class Packed(NamedTuple):
    """The text and the arrays of the examples, each as `compress` gives it."""

    text: str
    arrays: str

    @property
    def size(self) -> int:
        return len(self.text) + len(self.arrays)


def pack(datasets: Sequence[DatasetExamples], room: int) -> Packed:
    """As much of the examples as fits in `room` bytes."""
    shares, packed = Shares(), _pack(datasets, Shares())
    for name in Shares._fields:
        if packed.size <= room:
            break
        least = _pack(datasets, shares._replace(**{name: 0}))
        while least.size < room < packed.size:
            fitting = _AIM * (room - least.size) / (packed.size - least.size)
            shares = shares._replace(**{name: fitting * getattr(shares, name)})
            packed = _pack(datasets, shares)
        if packed.size > room:
            shares, packed = shares._replace(**{name: 0}), least
    return packed


def to_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def compress(content: bytes) -> str:
    """Small, and in an alphabet that cannot close a tag whatever a question holds."""
    return base64.b64encode(gzip.compress(content, compresslevel=4, mtime=0)).decode()


def percent(p_correct: Float[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Whole percent, plus one above one half: rounding must not change a verdict."""
    codes = np.round(100 * p_correct) + verdict(p_correct)
    return np.where(np.isnan(p_correct), ABSENT, codes).astype(np.uint8)


@dataclass
class _Buffer:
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


@dataclass
class _Writer:
    """Stores arrays over the rows of one split. Only `detailed` rows keep their values."""

    buffer: _Buffer
    kept: Bool[np.ndarray, " example"]
    detailed: Bool[np.ndarray, " example"]
    # Many curves show the same array.
    written: dict[int, Record] = field(default_factory=dict)

    def values(self, grid: Grid, by_layer: bool = True) -> Record:
        """Probabilities by layer take a byte each. Scores, which rows are sorted by, take four."""
        if id(grid) not in self.written:
            own = (np.where(self.detailed[:, None], grid, np.nan) if by_layer else grid)[self.kept]
            coded = by_layer and not ((grid < 0) | (grid > 1)).any()
            start = self.buffer.add(percent(own) if coded else own.astype("<f4"))
            self.written[id(grid)] = {"start": start, "layers": grid.shape[1], "coded": coded}
        return self.written[id(grid)]

    def mask(self, members: Bool[np.ndarray, "example point"]) -> Record:
        # Flipping every mask to start with a zero lets a group and its complement share bytes.
        flip = bool(members[:1, :1].any())
        bits = np.packbits(members[self.kept].T ^ flip, axis=1, bitorder="little")
        points, stride = bits.shape
        return {"start": self.buffer.add(bits), "points": points, "stride": stride, "flip": flip}

    def listing(self, listing: Listing) -> Record:
        shown = [self.values(grid, grid.shape[1] > 1) for grid in listing.shown]
        return listing._asdict() | {"members": self.mask(listing.members), "shown": shown}

    def readings(self, readings: Readings) -> Record:
        layer, experiments = readings
        return {
            "layer": layer,
            "flipped": self.mask(experiments[0].flips == 1),
            "experiments": [[label, *map(self.values, grids)] for label, *grids in experiments],
        }


def _pack(datasets: Sequence[DatasetExamples], shares: Shares) -> Packed:
    buffer = _Buffer()
    text = to_json([_pack_dataset(each, shares, buffer) for each in datasets])
    return Packed(compress(text), compress(b"".join(buffer.offsets)))


def _pack_dataset(examples: DatasetExamples, shares: Shares, buffer: _Buffer) -> Record:
    elsewhere, detailed, kept = (_spread(len(examples.rows), share) for share in shares)
    splits = np.array([row["split"] for row in examples.rows])
    writers = {
        (split, default): _Writer(buffer, kept[splits == split], chosen[splits == split])
        for split in examples.readings
        for default, chosen in ((True, detailed), (False, elsewhere))
    }

    def writer(split: str, position: str) -> _Writer:
        return writers[split, position in ("", DEFAULT_POSITION)]

    rows = [
        row if whole else _shortened(row)
        for row, whole, listed in zip(examples.rows, detailed, kept, strict=True)
        if listed
    ]
    # Many questions share a passage.
    passages = {text: i for i, text in enumerate(dict.fromkeys(row["context"] for row in rows))}
    columns = {name: [row[name] for row in rows] for name in examples.rows[0]}
    return {
        "model": examples.model,
        "dataset": examples.dataset,
        "total": len(examples.rows),
        "shares": shares._asdict(),
        "passages": list(passages),
        "columns": columns | {"context": [passages[text] for text in columns["context"]]},
        "readings": {
            split: {at: writer(split, at).readings(each) for at, each in found.items()}
            for split, found in examples.readings.items()
        },
        "listings": {
            key: writer("test", key.partition("|")[0]).listing(listing)
            for key, listing in examples.listings.items()
        },
    }


def _spread(rows: int, share: float) -> Bool[np.ndarray, " example"]:
    """A fixed random share of the rows, so that a smaller share lies within a larger one."""
    return np.random.default_rng(0).permutation(rows) < int(share * rows)


def _shortened(row: Record) -> Record:
    texts = {name: [*map(_shorten, row[name])] for name in ("question", "response")}
    aliases = [*map(_shorten, row["aliases"][:MOST_ALIASES])]
    return row | texts | {"aliases": aliases, "context": _shorten(row["context"] or "") or None}


def _shorten(text: str) -> str:
    half = LONGEST_STRETCH // 2
    return text if len(text) <= LONGEST_STRETCH else f"{text[:half]} […] {text[-half:]}"
