"""The kernel is chosen by its time, once for a machine, and never changes a result."""

from itertools import count, cycle, zip_longest
from math import gcd

import pytest
import torch
from torch.nn.utils import prune

import anchorlens as al
from anchorlens.engine import cpu, kernels
from tests.core.oracle import close, ragged_batch
from tests.tiny import tiny_model

pytestmark = pytest.mark.skipif(not cpu.has_fast_products("cpu"), reason="needs oneDNN on x86")
KIND = 7, 1024, 2048, "rows", 1


@pytest.fixture
def choose(monkeypatch, tmp_path):
    """Makes the choice of a new process, in which each kernel takes the given seconds in turn."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    clock = [0.0]
    monkeypatch.setattr(kernels, "perf_counter", lambda: clock[0])

    def choose(*seconds):
        def taking(times):
            return lambda *_: clock.__setitem__(0, clock[0] + next(times))

        for name, each in zip_longest(kernels.KERNELS, seconds, fillvalue=[9]):
            times = cycle(each) if isinstance(each, list) else each
            monkeypatch.setitem(kernels.KERNELS, name, taking(times))
        return kernels._choice.__wrapped__(*KIND)

    return choose


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (([1], [2], [3]), "default"),
        (([1], [0.99], [0.98]), "default"),
        (([1], [0.93], [0.95]), "onednn"),
        (([1], [0.5], [0.49]), "onednn"),
        (([1], [2], [0.7]), "onednn-swapped"),
        (([9, 1, 9], [2], [2]), "default"),
        (([3], [2], [2], [1.1], [0.9]), "split-swapped"),
    ],
)
def test_the_clearly_fastest_kernel_is_chosen(choose, seconds, expected):
    assert choose(*seconds) == expected


def test_a_later_process_makes_the_same_choice(choose):
    assert choose([1], [0.5], [1]) == choose([1], [2], [2]) == "onednn"


def test_timings_that_never_settle_are_not_kept(choose):
    assert choose([3], (2.0**n for n in count()), [3]) == "onednn"
    assert choose([1], [2], [2]) == "default"


def test_a_cache_folder_that_is_damaged_or_cannot_be_made_is_no_error(choose, tmp_path):
    choose([1], [2], [2])
    (kept,) = (path for path in tmp_path.rglob("*") if path.is_file())
    kept.write_bytes(b"\xff")
    assert choose([1], [0.5], [1]) == choose([1], [2], [2]) == "onednn"
    (tmp_path / "anchorlens").rename(tmp_path / "moved")
    (tmp_path / "anchorlens").write_text("A file is in the way.")
    assert choose([1], [2], [0.5]) == "onednn-swapped"


@pytest.mark.parametrize("layout", ["rows", "columns", "slice"])
def test_measuring_leaves_the_random_seed_alone(layout):
    before = torch.get_rng_state()
    assert kernels._measure(kernels._Kind(3, 576, 6144, layout, 2))[0] in kernels.KERNELS
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", list(kernels.KERNELS)[1:])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_each_kernel_gives_the_defaults_numbers_and_gradients(monkeypatch, family, name):
    used = []
    monkeypatch.setattr(kernels, "_choice", lambda *_: used.append(1) or name)
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    model = tiny_model(family, **shape, initializer_range=0.05)
    work = model, ragged_batch(), al.Ablate("span", "z"), al.LogProb("answer")
    with al.options(route="plain", cpu_tuning=False):
        expected = al.attribute(*work)
    assert not used
    found = al.attribute(*work)
    assert used
    close(found.baseline, expected.baseline)
    close(found.effect, expected.effect)


@pytest.mark.parametrize("name", kernels.KERNELS)
def test_a_product_may_be_written_to_in_place(monkeypatch, name):
    monkeypatch.setattr(kernels, "_choice", lambda *_: name)
    x, weight = torch.ones(1, 2, 256, requires_grad=True), torch.ones(256, 256)
    with cpu.fast_products():
        torch.nn.functional.linear(x, weight).mul_(2).sum().backward()
    close(x.grad, torch.full_like(x, 512))


@torch.no_grad()
def test_a_weight_that_a_hook_computes_is_the_one_that_is_used():
    layer, x = prune.identity(torch.nn.Linear(256, 256), "weight"), torch.ones(2, 256)
    layer.weight_mask.zero_()
    with cpu.fast_modules([layer]):
        close(layer(x), layer.bias.expand(2, -1))


@pytest.mark.parametrize("name", kernels.KERNELS)
@pytest.mark.parametrize("threads", [1, 2, 3, 12])
def test_each_kernel_takes_any_layout_and_any_number_of_threads(monkeypatch, name, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    generator = torch.Generator().manual_seed(0)
    x, joined = (torch.randn(shape, generator=generator) for shape in [(2, 7, 30), (30, 3 * 18)])
    part, bias = joined[:, 18:36].T, torch.arange(18.0)
    for weight in (part, part.contiguous(), part.T.contiguous().T):
        for tokens in (x, x[:1, :1], x[0, ::2], x.transpose(0, 1)):
            found = kernels.KERNELS[name](tokens, weight, bias)
            assert found.is_contiguous()
            close(found, tokens @ weight.T + bias)


@pytest.mark.parametrize("threads", [1, 2, 12])
def test_weights_of_any_shape_are_timed_on_a_few_small_ones(threads):
    """A probe's features are such a weight, so each data set would have another shape."""
    timed = {n: kernels._timed_shape(n, 20_000, threads) for n in range(4, 60_000, 7)}
    assert len(set(timed.values())) <= 18
    for n, (d_out, d_in) in timed.items():
        assert gcd(d_out, threads) == gcd(n, threads)
        assert 3 * d_out * d_in < kernels._POOL_WEIGHTS
