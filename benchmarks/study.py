"""The default study beside the same one written by hand, whole and stage by stage."""

import tempfile
from collections import Counter
from dataclasses import replace

import anchorlens as al
from benchmarks.bench import Bench
from benchmarks.by_hand import study_fits, study_passes
from benchmarks.by_hand.stages import Given
from benchmarks.measure import Timing
from benchmarks.table import PeerTiming, Table

PEERS = {"transformers": study_passes.STAGES, "sklearn": study_fits.STAGES}


def race(bench: Bench, rows: int | None, table: Table) -> None:
    """Our time is that of the whole `run_study`; the peer's is the sum of its stages."""
    with tempfile.TemporaryDirectory() as folder:
        ours, flops = table.time_ours(
            lambda: al.run_study(
                bench.model, limit=rows, out=tempfile.mkdtemp(dir=folder), progress=False
            )
        )
        given = Given(ours.result, bench.model, bench.runners["transformers"])
        seconds, timings = Counter(given.study.info["seconds"]), []
        for peer in filter(table.peers.__contains__, PEERS):
            for stage in (stage for stages in PEERS[peer] for stage in stages(given)):
                timings.append(table.time_peer(stage.forms))
                mine = Timing(stage.expected, sum(seconds.pop(name) for name in stage.ours), 0)
                table.line(f"study: {', '.join(stage.ours)}", stage.rows, mine, {peer: timings[-1]})
        rows = len(given.study.examples)
    for name, spent in seconds.items():
        table.line(f"study: {name}", rows, Timing(None, spent, 0), {})
    megabytes = max((t.installed.megabytes for t in timings), default=0)
    installed = Timing(None, sum(t.installed.seconds for t in timings), megabytes)
    whole = PeerTiming(installed, sum(t.on_our_kernels for t in timings))
    theirs = {"transformers": whole} if set(PEERS) <= set(table.peers) else {}
    table.line("study, all of it, with sklearn", rows, replace(ours, result=None), theirs, flops)
