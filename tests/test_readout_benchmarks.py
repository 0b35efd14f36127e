"""The peers of the readouts give our numbers, so the benchmarks time the same work."""

import pytest
import torch

from benchmarks.readouts import readouts
from benchmarks.table import difference
from tests.test_benchmarks import bench
from tests.tiny import HOOKED, slow

pytestmark = pytest.mark.skipif(HOOKED, reason="a tiny HookedTransformer has weights of its own")


@torch.no_grad()
@pytest.mark.parametrize("family", ["gpt2", *slow("llama")])
def test_every_peer_gives_our_numbers(family):
    for benchmark in readouts(bench(family), rows=3):
        for name, forms in benchmark.peers.items():
            gap = difference(benchmark.ours(), [form() for form in forms])
            assert float(gap) < 1e-3, (benchmark.work, name)
