"""Time, peak memory and matrix-product work."""

import gc
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from anchorlens.engine import cpu
from anchorlens.engine.kernels import KERNELS, Kernel

# Work that takes fewer seconds than this is run at least twice.
_SHORT = 3


@dataclass(frozen=True)
class Timing:
    result: Any
    seconds: float
    megabytes: float


def timed(work: Callable[[], Any], at_least: float = 2.0) -> Timing:
    """The fastest of the runs that fit in `at_least` seconds, and the first one's extra memory."""
    gc.collect()
    cpu.release_memory()
    with _PeakMemory() as memory:
        result, seconds = _once(work)
    times = [seconds]
    # The first run of short work may go mostly to what is done only once, such as timing kernels.
    while sum(times) < at_least or (at_least and len(times) == 1 and seconds < _SHORT):
        times.append(_once(work)[1])
    return Timing(result, min(times), memory.extra / 1e6)


def _once(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    with torch.no_grad():
        result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


class _PeakMemory(threading.Thread):
    """Samples the memory in use above what was in use at the start."""

    def __enter__(self) -> "_PeakMemory":
        process, cuda = psutil.Process(), torch.cuda.is_available()
        self.used = torch.cuda.memory_allocated if cuda else lambda: process.memory_info().rss
        self.base, self.extra, self.done = self.used(), 0, threading.Event()
        self.start()
        return self

    def run(self) -> None:
        while not self.done.wait(0.01):
            self.extra = max(self.extra, self.used() - self.base)

    def __exit__(self, *_: object) -> None:
        self.done.set()
        self.join()


@contextmanager
def on_our_kernels(modules: Iterable[torch.nn.Module]) -> Iterator[list[float]]:
    """Give a peer's modules the kernels that we would use.

    Yields a list that gains the seconds of each product that is not left to PyTorch's default.
    """
    spent: list[float] = []

    def noting(kernel: Kernel, *arguments: Any) -> torch.Tensor:
        start = time.perf_counter()
        product = kernel(*arguments)
        spent.append(time.perf_counter() - start)
        return product

    others = {name: partial(noting, k) for name, k in KERNELS.items() if name != "default"}
    with (
        mock.patch.dict(KERNELS, others),
        mock.patch.object(cpu, "_widened_linear", partial(noting, cpu._widened_linear)),
        cpu.fast_modules(modules if cpu.has_fast_products("cpu") else ()),
    ):
        yield spent


class LinearFlops(TorchDispatchMode):
    """Counts the operations in linear layers, backward too. Attention's products do not count."""

    total = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.mm.default, torch.ops.mkldnn._linear_pointwise.default):
            self.total += 2 * result.numel() * args[0].shape[-1]
        elif func is torch.ops.aten.bmm.default and 0 in (args[0].stride(0), args[1].stride(0)):
            self.total += 2 * result.numel() * args[0].shape[-1]  # A weight split among threads.
        elif func is torch.ops.aten.addmm.default:
            self.total += 2 * result.numel() * args[1].shape[-1]
        return result


def product_rate(d_model: int, like: torch.Tensor, fastest: bool) -> float:
    """FLOP/s of a large linear layer: by the fastest kernel at hand, or by PyTorch's default."""
    x, weight = torch.randn(2048, d_model).to(like), torch.randn(4 * d_model, d_model).to(like)
    with cpu.fast_products(like.device if fastest else "meta"):
        seconds = timed(lambda: torch.nn.functional.linear(x, weight), at_least=0.5).seconds
    return 2 * len(x) * weight.numel() / seconds
