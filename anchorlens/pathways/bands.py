"""Points of a summary, and whether their bands settle a claim."""

import math
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from anchorlens import stats
from anchorlens.pathways.measures import A_ANCHORED, ALL, Q_ANCHORED
from anchorlens.pathways.tables import where

Status = Literal["held", "failed", "explained away", "could not be told"]
HELD: Status = "held"
FAILED: Status = "failed"
EXPLAINED: Status = "explained away"
INCONCLUSIVE: Status = "could not be told"

#: A bootstrap over fewer rows gives no band to judge by.
FEWEST_ROWS = 10
#: The chance that any false claim about a data set holds.
FALSE_CLAIM_RATE = 0.05


class Decision(NamedTuple):
    """A status. If it is inconclusive, `growth` times the rows would just settle it."""

    status: Status
    growth: float = math.inf


class Band(NamedTuple):
    """One point of the summary. It formats as its value, or as `n/a`.

    `stretch` is how much wider than the 95% band it must be taken for a claim to hold.
    """

    value: float = np.nan
    low: float = np.nan
    high: float = np.nan
    n: int = 0
    stretch: float = 1

    @property
    def is_known(self) -> bool:
        return bool(np.isfinite(self.value))

    @property
    def unwidened(self) -> "Band":
        """The band for a check, which is one further test of a claim and not one of many."""
        return self._replace(stretch=1)

    def __format__(self, spec: str) -> str:
        return _number(self.value, spec)

    def full(self, spec: str) -> str:
        """The value with its band."""
        band = f" (95% band {_number(self.low, spec)} to {_number(self.high, spec)})"
        return format(self, spec) + (band if np.isfinite(self.low) else "")

    def above(self, level: float, smallest: float = 0) -> Decision:
        """Whether the true value exceeds `level`, and the estimate does so by `smallest`.

        It fails if the 95% band rules out so large an excess.
        """
        excess = self.value - level
        # A band's width falls with the square root of the number of rows.
        if excess >= smallest:
            status, reach, room = HELD, self.stretch * (self.value - self.low), excess
        else:
            status, reach, room = FAILED, self.high - self.value, smallest - excess
        if reach < room and self.n >= FEWEST_ROWS:
            return Decision(status)
        if not (room > 0 and self.n and np.isfinite(reach)):
            return Decision(INCONCLUSIVE)
        return Decision(INCONCLUSIVE, max((reach / room) ** 2, FEWEST_ROWS / self.n))

    def below(self, level: float, smallest: float = 0) -> Decision:
        """The mirror image of `above`."""
        mirrored = self._replace(value=-self.value, low=-self.high, high=-self.low)
        return mirrored.above(-level, smallest)


class LayerSummary:
    """The summary of one data set and position at one layer. Call it to look up a point.

    `claims` and `datasets` say how many of each are judged at once.
    """

    def __init__(self, lines: pd.DataFrame, layer: int, claims: int = 1, datasets: int = 1) -> None:
        self.lines, self.layer, self.datasets = lines, layer, datasets
        # Bonferroni's correction, for claims that each have a direction.
        self.stretch = max(1.0, ndtri(FALSE_CLAIM_RATE / max(claims, 1)) / ndtri(stats.TAIL))
        points = lines[["measure", "series", *stats.Interval._fields]].to_numpy(object)
        self._bands = {
            (measure, series): Band(value, low, high, n, self.stretch)
            for measure, series, value, low, high, n in points
        }

    def __call__(self, measure: str, series: str = ALL) -> Band:
        return self._bands.get((measure, series), Band())

    def has(self, measure: str, series: str | None = None) -> bool:
        return any(name == measure and series in (None, own) for name, own in self._bands)

    def pair(self, measure: str) -> tuple[Band, Band]:
        """A measure for Q-Anchored rows, and for A-Anchored ones."""
        return self(measure, Q_ANCHORED), self(measure, A_ANCHORED)

    def has_two_peaks(self, measure: str) -> bool:
        """Whether a density has a valley whose band lies below that of a bin on either side."""
        bins = where(self.lines, measure=measure, series=ALL).sort_values("x")
        value = bins["value"]
        low, high = (value + self.stretch * (bins[end] - value) for end in ("low", "high"))
        return bool(((high < low.cummax()) & (high < low[::-1].cummax()[::-1])).any())


def all_of(*parts: Decision) -> Decision:
    """The decision on a claim that needs every one of its parts."""
    if any(part.status == FAILED for part in parts):
        return Decision(FAILED)
    unsettled = [part.growth for part in parts if part.status == INCONCLUSIVE]
    return Decision(INCONCLUSIVE, max(unsettled)) if unsettled else Decision(HELD)


def _number(value: float, spec: str) -> str:
    # The z option keeps a small negative value from showing as -0.
    return format(value, spec.replace("+", "+z")) if np.isfinite(value) else "n/a"
