"""The time that a study has left, from what its stages should cost and its pace so far."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# A part that overruns is taken to need this share of its time again, so the time left is never 0.
_OVERRUN = 0.1


@dataclass(frozen=True)
class Work:
    """What one worker has to do in a stage: the cost of each part, in a unit such as tokens."""

    unit: str
    parts: Sequence[float]


class TimeLeft:
    """Measures the seconds that each unit of work takes. Times are in seconds, on any clock.

    Args:
        paces: The seconds for each unit, where there is a guess. They serve until one is measured.
    """

    def __init__(self, paces: Mapping[str, float]) -> None:
        self._guessed = paces
        self._waiting: dict[str, Work] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._costs: dict[str, float] = defaultdict(float)
        self._work, self._parts_done = Work("", []), 0
        self._stage_began = self._part_began = 0.0

    def expect(self, stages: Mapping[str, Work]) -> None:
        """Set or correct the work of stages that have not begun."""
        self._waiting |= stages

    def begin(self, stage: str, now: float) -> None:
        """Start one of the expected stages."""
        self._work, self._parts_done = self._waiting.pop(stage), 0
        self._stage_began = self._part_began = now

    def finish_part(self, now: float) -> None:
        """Count the next part of the current stage as done."""
        self._seconds[self._work.unit] += now - self._part_began
        self._costs[self._work.unit] += self._work.parts[self._parts_done]
        self._parts_done, self._part_began = self._parts_done + 1, now

    def seconds(self, now: float) -> float | None:
        """The time left, or None while the pace of some of the work is unknown."""
        paces = {**self._guessed}
        paces |= {unit: self._seconds[unit] / cost for unit, cost in self._costs.items() if cost}
        waiting = [work for work in self._waiting.values() if work.parts]
        if any(work.unit not in paces for work in [*waiting, self._work] if work.parts):
            return None
        left = sum(paces[work.unit] * sum(work.parts) for work in waiting)
        if parts := self._work.parts[self._parts_done :]:
            # A stage's own parts say more about its pace than other stages do.
            done = sum(self._work.parts[: self._parts_done])
            pace = (self._part_began - self._stage_began) / done if done else paces[self._work.unit]
            spent = now - self._part_began
            left += max(pace * parts[0] - spent, _OVERRUN * spent) + pace * sum(parts[1:])
        return left
