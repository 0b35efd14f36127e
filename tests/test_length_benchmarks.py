"""The hand-written work on long rows gives our numbers, so the benchmarks time the same work."""

import pytest
import torch

from benchmarks import lengths
from benchmarks.table import difference
from tests.test_benchmarks import bench
from tests.tiny import HOOKED


@pytest.mark.slow
@pytest.mark.skipif(HOOKED, reason="a tiny HookedTransformer has weights of its own")
@pytest.mark.parametrize("work", lengths.BENCHMARKS)
@torch.no_grad()
def test_every_peer_gives_our_numbers(monkeypatch, work):
    monkeypatch.setattr(lengths, "MEMORY_LENGTH", 200)
    monkeypatch.setattr(lengths, "_FACTS", 3)
    benchmarks = list(lengths.BENCHMARKS[work](bench("llama"), 2))
    assert benchmarks
    for benchmark in benchmarks:
        ours = benchmark.ours()
        assert ours.abs().max() > 0.01
        for name, forms in benchmark.peers.items():
            assert float(difference(ours, [form() for form in forms])) < 1e-3, name
