"""Runs benchmarks, and prints a line of a Markdown table for each."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import nn

from benchmarks.measure import LinearFlops, Timing, on_our_kernels, timed

#: The peers that a ratio is taken against. The others are there to explain it, or to check it.
BASELINES = ("transformers", "lens", "nnsight", "sklearn")
# A share of a peer's time that is less than the difference between two of its runs.
_NEGLIGIBLE = 0.02
Variants = Sequence[Callable[[], Any]]


@dataclass(frozen=True)
class Benchmark:
    """Our code for some work, and each peer's variants of it. A peer's fastest one counts.

    With `first_call`, ours is run only once, so that its time includes the checks of first use.
    """

    work: str
    rows: int
    ours: Callable[[], Any]
    peers: Mapping[str, Variants] = field(default_factory=dict)
    first_call: bool = False


@dataclass(frozen=True)
class PeerTiming:
    """A peer's fastest variant as it is installed, and its seconds with our choice of kernels."""

    installed: Timing
    on_our_kernels: float


@dataclass(frozen=True)
class Table:
    """The peers to time, and how.

    Attributes:
        peers: Their names.
        multipliers: Their modules that multiply by weights.
        at_least: Work is repeated until it has taken this many seconds.
        rate: The machine's best in large matrix products, in FLOP/s. With 0, none are counted.
        rounds: How often each line's sides take turns. The fastest turn of each counts.
    """

    peers: Sequence[str]
    multipliers: Collection[nn.Module]
    at_least: float
    rate: float = 0
    rounds: int = 1

    def start(self) -> None:
        ratios = ["ratio, peer as installed", "ratio, peer on our kernels", "ratio to the expert"]
        last = ["difference", "MB, ours / peer", "of best rate"]
        _print(columns := ["work", "rows", "ours", *self.peers, *ratios, *last])
        print("|---" * len(columns) + "|")

    def run(self, benchmark: Benchmark) -> None:
        table = replace(self, at_least=0) if benchmark.first_call else self
        ours, flops = table.time_ours(benchmark.ours)
        wanted = filter(benchmark.peers.__contains__, self.peers)
        theirs = {name: self.time_peer(benchmark.peers[name]) for name in wanted}
        for _ in range(0 if benchmark.first_call else self.rounds - 1):
            ours = _faster(ours, timed(benchmark.ours, self.at_least))
            for name, before in theirs.items():
                now = self.time_peer(benchmark.peers[name])
                tuned = min(before.on_our_kernels, now.on_our_kernels)
                theirs[name] = PeerTiming(_faster(before.installed, now.installed), tuned)
        self.line(benchmark.work, benchmark.rows, ours, theirs, flops)

    def time_ours(self, work: Callable[[], Any]) -> tuple[Timing, float]:
        """The timing, and the operations. They are counted last, so as not to warm the work."""
        timing = timed(work, self.at_least)
        with LinearFlops() as flops:
            if self.rate:
                work()
        return timing, flops.total

    def time_peer(self, forms: Variants) -> PeerTiming:
        """If our choice of kernels hardly touches a peer, one timing serves for both."""

        def fastest() -> Timing:
            return min((timed(form, self.at_least) for form in forms), key=lambda t: t.seconds)

        with on_our_kernels(self.multipliers) as in_other_kernels:
            tuned = fastest()
        touched = sum(in_other_kernels) > _NEGLIGIBLE * tuned.seconds
        return PeerTiming(fastest() if touched else tuned, tuned.seconds)

    def line(
        self, work: str, rows: int, ours: Timing, theirs: Mapping[str, PeerTiming], flops: float = 0
    ) -> None:
        """The expert is held to its faster time, on either kernel."""
        baselines = [t for name, t in theirs.items() if name in BASELINES] or [*theirs.values()]
        best = min((t.installed for t in baselines), key=lambda t: t.seconds, default=None)
        expert = theirs.get("expert")
        seconds = (
            best and best.seconds,
            min((t.on_our_kernels for t in baselines), default=None),
            expert and min(expert.installed.seconds, expert.on_our_kernels),
        )
        _print(
            [
                work,
                rows or "",
                _seconds(ours),
                *(_seconds(theirs[n].installed) if n in theirs else "" for n in self.peers),
                *(f"{each / ours.seconds:.2f}x" if each else "" for each in seconds),
                difference(ours.result, [t.installed.result for t in theirs.values()]),
                " / ".join(f"{t.megabytes:.0f}" for t in (ours, best) if t),
                f"{flops / ours.seconds / self.rate:.0%}" if flops else "",
            ]
        )


def uncompared(work: Callable[[], object]) -> Callable[[], None]:
    """The same work, for a result that is not to be compared with a peer's."""

    def run() -> None:
        work()

    return run


def difference(ours: Any, theirs: Sequence[Any]) -> str:
    """The largest difference in numbers, or how many rows of text differ."""
    if ours is None or not theirs:
        return ""
    if isinstance(ours, list):
        return f"{max(sum(a != b for a, b in zip(ours, t, strict=True)) for t in theirs)} rows"
    return f"{max(np.abs(np.asarray(ours) - np.asarray(other)).max() for other in theirs):.1e}"


def _faster(first: Timing, later: Timing) -> Timing:
    return replace(first, seconds=min(first.seconds, later.seconds))


def _seconds(timing: Timing) -> str:
    return f"{timing.seconds:.3g} s"


def _print(cells: Sequence[Any]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
