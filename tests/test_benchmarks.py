"""The hand-written peers give our numbers, so the benchmarks time the same work."""

import pytest
import torch

from benchmarks import primitives
from benchmarks.bench import Bench
from benchmarks.table import difference
from tests.tiny import HOOKED, tiny_bridge, tiny_module

pytestmark = pytest.mark.skipif(HOOKED, reason="a tiny HookedTransformer has weights of its own")


def bench(family, dtype=torch.float32):
    module = tiny_module(family).to(dtype)
    module.set_attn_implementation("sdpa")
    return Bench.of(tiny_bridge(family, dtype=dtype), module, ("float64",), "atlas", seed=0)


@torch.no_grad()
@pytest.mark.parametrize("work", primitives.ROWS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_peer_gives_our_numbers(family, work):
    contest = primitives.contest(bench(family), work, "bare", rows=3, singly=False)
    ours = contest.ours()
    for name, forms in contest.peers.items():
        gap = difference(ours, [form() for form in forms])
        assert gap == "0 rows" if work == "generate" else float(gap) < 1e-3, name


@torch.no_grad()
@pytest.mark.parametrize("work", ["cumulative", "attribution"])
def test_half_precision_can_be_compared(work):
    contest = primitives.contest(bench("llama", torch.bfloat16), work, "bare", 3, singly=False)
    ours = contest.ours()
    assert float(difference(ours, [contest.peers["transformers"][0]()])) < ours.abs().max()
