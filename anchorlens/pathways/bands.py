"""Points of a summary, and whether their bands settle a claim."""

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from anchorlens.pathways.measures import A_ANCHORED, ALL, Q_ANCHORED
from anchorlens.pathways.tables import where

Status = Literal["held", "failed", "could not be told"]
HELD: Status = "held"
FAILED: Status = "failed"
INCONCLUSIVE: Status = "could not be told"

#: A bootstrap over fewer rows gives no band to judge by.
FEWEST_ROWS = 10


class Band(NamedTuple):
    """One point of the summary. It formats as its value, or as `n/a`."""

    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    n: int = 0

    @property
    def is_known(self) -> bool:
        return bool(np.isfinite(self.value))

    def __format__(self, spec: str) -> str:
        return _number(self.value, spec)

    def full(self, spec: str) -> str:
        """The value with its band."""
        band = f" (95% band {_number(self.low, spec)} to {_number(self.high, spec)})"
        return format(self, spec) + (band if np.isfinite(self.low) else "")

    def above(self, level: float, smallest: float = 0) -> Status:
        """Whether the true value exceeds `level`. It fails if it cannot do so by `smallest`."""
        if self.n < FEWEST_ROWS:
            return INCONCLUSIVE
        if self.low > level:
            return HELD
        return FAILED if self.high < level + smallest else INCONCLUSIVE

    def below(self, level: float, smallest: float = 0) -> Status:
        """The mirror image of `above`."""
        return Band(-self.value, -self.high, -self.low, self.n).above(-level, smallest)


class LayerSummary:
    """The summary of one data set and position at one layer. Call it to look up a point."""

    def __init__(self, lines: pd.DataFrame, layer: int) -> None:
        self.lines, self.layer = lines, layer
        points = lines[["measure", "series", *Band._fields]].to_numpy(object)
        self._bands = {(measure, series): Band(*band) for measure, series, *band in points}

    def __call__(self, measure: str, series: str = ALL) -> Band:
        return self._bands.get((measure, series), Band())

    def has(self, measure: str) -> bool:
        return any(name == measure for name, _ in self._bands)

    def pair(self, measure: str) -> tuple[Band, Band]:
        """A measure for Q-Anchored rows, and for A-Anchored ones."""
        return self(measure, Q_ANCHORED), self(measure, A_ANCHORED)

    def has_two_peaks(self, measure: str) -> bool:
        """Whether a density has a valley whose band lies below that of a bin on either side."""
        bins = where(self.lines, measure=measure, series=ALL).sort_values("x")
        left, right = bins["low"].cummax(), bins["low"][::-1].cummax()[::-1]
        return bool(((bins["high"] < left) & (bins["high"] < right)).any())


def all_of(*statuses: Status) -> Status:
    """The status of a claim that needs every one of its parts."""
    if FAILED in statuses:
        return FAILED
    return INCONCLUSIVE if INCONCLUSIVE in statuses else HELD


def _number(value: float, spec: str) -> str:
    # The z option keeps a small negative value from showing as -0.
    return format(value, spec.replace("+", "+z")) if np.isfinite(value) else "n/a"
