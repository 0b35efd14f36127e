"""The hand-written maps give our numbers, so the benchmarks time the same work."""

from dataclasses import replace

import pytest
import torch

from benchmarks import maps
from benchmarks.table import difference
from tests.test_benchmarks import bench
from tests.tiny import HOOKED, tiny_bridge


@pytest.mark.slow
@pytest.mark.skipif(HOOKED, reason="a tiny HookedTransformer has weights of its own")
@pytest.mark.parametrize("work", maps.BENCHMARKS)
@torch.no_grad()
def test_every_peer_gives_our_numbers(work):
    chatty = replace(bench("llama"), model=tiny_bridge(chat=True))
    for benchmark in maps.BENCHMARKS[work](chatty, 2):
        ours = benchmark.ours()
        assert ours.abs().max() > 0.1
        for name, forms in benchmark.peers.items():
            assert float(difference(ours, [form() for form in forms])) < 1e-3, name
