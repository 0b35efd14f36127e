"""Runs benchmarks, and prints a line of a Markdown table for each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.measure import LinearFlops, Timing, timed

#: The peers that a ratio is taken against. The others are there to explain it, or to check it.
BASELINES = ("transformers", "lens", "nnsight", "sklearn")
Variants = Sequence[Callable[[], Any]]


@dataclass(frozen=True)
class Benchmark:
    """Our code for some work, and each peer's variants of it. A peer's fastest one counts."""

    work: str
    rows: int
    ours: Callable[[], Any]
    peers: Mapping[str, Variants] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """`rate` is the machine's best in large matrix products, in FLOP/s."""

    peers: Sequence[str]
    rate: float

    def start(self) -> None:
        last = ["ratio", "difference", "MB, ours / peer", "of best rate"]
        _print(columns := ["work", "rows", "ours", *self.peers, *last])
        print("|---" * len(columns) + "|")

    def run(self, benchmark: Benchmark) -> None:
        ours, flops = count_and_time(benchmark.ours)
        theirs = {
            name: fastest(benchmark.peers[name]) for name in self.peers if name in benchmark.peers
        }
        self.line(benchmark.work, benchmark.rows, ours, theirs, flops)

    def line(
        self, work: str, rows: int, ours: Timing, theirs: Mapping[str, Timing], flops: float = 0
    ) -> None:
        baselines = [timing for name, timing in theirs.items() if name in BASELINES]
        best = min(baselines or theirs.values(), key=lambda timing: timing.seconds, default=None)
        _print(
            [
                work,
                rows or "",
                _seconds(ours),
                *(_seconds(theirs[name]) if name in theirs else "" for name in self.peers),
                f"{best.seconds / ours.seconds:.1f}x" if best else "",
                difference(ours.result, [timing.result for timing in theirs.values()]),
                " / ".join(f"{t.megabytes:.0f}" for t in (ours, best) if t and ours.megabytes),
                f"{flops / ours.seconds / self.rate:.0%}" if flops else "",
            ]
        )


def count_and_time(work: Callable[[], Any]) -> tuple[Timing, float]:
    """The timing of our work, and its operations. They are counted last, so as not to warm it."""
    timing = timed(work)
    with LinearFlops() as flops:
        work()
    return timing, flops.total


def fastest(forms: Variants) -> Timing:
    return min(map(timed, forms), key=lambda timing: timing.seconds)


def difference(ours: Any, theirs: Sequence[Any]) -> str:
    """The largest difference in numbers, or how many rows of text differ."""
    if ours is None or not theirs:
        return ""
    if isinstance(ours, list):
        return f"{max(sum(a != b for a, b in zip(ours, t, strict=True)) for t in theirs)} rows"
    return f"{max(np.abs(np.asarray(ours) - np.asarray(other)).max() for other in theirs):.1e}"


def _seconds(timing: Timing) -> str:
    return f"{timing.seconds:.{2 if timing.seconds < 10 else 1}f} s"


def _print(cells: Sequence[Any]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
