"""The hand-written peers of the edits give our numbers, so the benchmarks time the same work."""

import pytest
import torch

from benchmarks import edits
from benchmarks.bench import Bench
from benchmarks.table import difference
from tests.tiny import HOOKED, slow, tiny_bridge, tiny_module

pytestmark = pytest.mark.skipif(HOOKED, reason="a tiny HookedTransformer has weights of its own")


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", *slow("gpt2")])
def test_every_peer_gives_our_numbers(family):
    module = tiny_module(family)
    module.set_attn_implementation("sdpa")
    bench = Bench.of(tiny_bridge(family, chat=True), module, (), "atlas", seed=0)
    for benchmarks in edits.BENCHMARKS.values():
        for benchmark in benchmarks(bench, 2):
            ours = benchmark.ours()
            assert ours.abs().max() > 1e-2, benchmark.work
            for name, forms in benchmark.peers.items():
                gap = difference(ours, [form() for form in forms])
                assert float(gap) < 1e-3, (benchmark.work, name)
