"""The hand-written integrated gradients give our numbers."""

import pytest
import torch

from benchmarks.attribution import integrated
from benchmarks.table import difference
from tests.test_benchmarks import bench
from tests.tiny import HOOKED


@pytest.mark.slow
@pytest.mark.skipif(HOOKED, reason="a tiny HookedTransformer has weights of its own")
@torch.no_grad()
def test_every_peer_gives_our_numbers():
    (contest,) = integrated(bench("llama"), 3)
    ours = contest.ours()
    assert ours.abs().max() > 0.05
    assert float(difference(ours, [forms[0]() for forms in contest.peers.values()])) < 1e-3
