"""The peers of the single calls give our numbers, and the table has each ratio."""

from dataclasses import replace

import pytest
import torch

from benchmarks import calls, other_calls
from benchmarks.measure import Timing
from benchmarks.table import PeerTiming, Table, difference
from tests import test_benchmarks

pytestmark = test_benchmarks.pytestmark


@pytest.mark.slow
@torch.no_grad()
def test_every_peer_gives_our_numbers():
    bench, compared = replace(test_benchmarks.bench("llama"), filler=5), 0
    for benchmark in calls._single_runs(bench, 2):
        if (ours := benchmark.ours()) is not None:
            theirs = [forms[0]() for forms in benchmark.peers.values()]
            assert float(difference(ours, theirs)) < 1e-3 < ours.abs().max(), benchmark.work
            compared += 1
    assert compared > 10


@pytest.mark.slow
@torch.no_grad()
def test_the_calls_without_a_peer_run():
    names = []
    for benchmark in other_calls.benchmarks(test_benchmarks.bench("llama"), 3):
        benchmark.ours()
        names.append(benchmark.work)
    assert {"qa.load", "Detector.score", "pathways.head_sweep", "load_curve"} < set(names)


def test_each_ratio_is_against_the_fastest_peer_of_its_kind(capsys):
    seconds = {"transformers": (8, 6), "lens": (9, 5), "expert": (4, 3)}
    theirs = {name: PeerTiming(Timing(None, a, 0), b) for name, (a, b) in seconds.items()}
    Table(list(seconds), (), 0).line("work", 1, Timing(None, 2, 0), theirs)
    assert "| 2 s | 8 s | 9 s | 4 s | 4.00x | 2.50x | 1.50x |" in capsys.readouterr().out
