"""The peers in sampling and steering do the same work as we do."""

import torch

from benchmarks import sampling
from benchmarks.by_hand.sampling import generate, sample
from tests import test_benchmarks

pytestmark = test_benchmarks.pytestmark


@torch.no_grad()
def test_the_peers_give_our_tokens():
    bench = test_benchmarks.bench("llama")
    (samples,), (steering,), (_, hooked) = (w(bench, 2) for w in sampling.BENCHMARKS.values())
    assert samples.ours() == samples.peers["transformers"][0]() == [sampling.NEW_TOKENS] * 16
    prompts = sampling._prompts(bench, 2)
    unsteered = generate(bench.module, prompts, sampling.NEW_TOKENS, do_sample=False)
    assert steering.ours() == steering.peers["transformers"][0]() != unsteered
    assert hooked.ours() == hooked.peers["transformers"][0]() != unsteered
    # A nucleus of one token leaves nothing to chance.
    narrow = {"n": 2, "temperature": 0.8, "top_p": 1e-6}
    ours = sampling.generate(bench.model, prompts, 4, **narrow)
    assert ours == sample(bench.module, prompts, 4, **narrow)
