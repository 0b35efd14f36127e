"""Chooses the kernel for an fp32 linear layer on a CPU, by timing the candidates.

PyTorch gives such products to MKL, and also ships oneDNN. Which is faster depends on the processor,
the number of tokens, and the shape and layout of the weight. On a few tokens, it also matters which
factor comes first and how the threads share the weight. The best way can win by a factor of three.

1. Products are sorted into kinds. The first product of a kind has the kernels timed on made-up
   operands, which takes about a tenth of a second. As in a model, each weight is read from memory
   and not from the processor's cache.
2. The kernels take turns, and the fastest run of each counts, since noise only adds time. A later
   candidate must win by a margin, so a tie goes to PyTorch's default.
3. Kernels round differently. So the choice is kept in the user's cache folder, and later processes
   on this kind of machine give the same numbers to the last bit. A choice from timings that
   never settled is not kept, so a busy moment has no lasting cost.
"""

import os
import platform
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import count, cycle, islice
from math import gcd, log
from pathlib import Path
from time import perf_counter
from typing import NamedTuple, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.errors import AnchorlensError
from anchorlens.files import atomic, digest

#: Takes the arguments of `functional.linear`.
Kernel: TypeAlias = Callable[[Tensor, Tensor, Tensor | None], Tensor]

#: Below this many weights, a product takes less time than oneDNN needs to set it up.
MIN_WEIGHTS = 2**16
# A product is timed at its number of tokens, rounded up to one of these or down to the last. They
# are odd because some kernels are fast only on round numbers.
_TOKENS = (1, 3, 7, 15, 23, 31, 63, 255)
# Its weight's sides are rounded to these.
_SIDES = (192, 384, 576, 960, 1536, 3072, 6144)
# A timed run multiplies by about this many weights, in one matrix or in several. They come in turn
# from a pool that is too large for a processor's cache.
_RUN_WEIGHTS, _POOL_WEIGHTS = 2**21, 24 * 2**20
# The share of the time that a kernel must save, to be preferred to an earlier candidate.
_MARGIN = 0.03
# Timings have settled when each kernel's best three runs lie within a tenth of one another.
_SETTLED_RUNS, _SETTLED_SPREAD, _MAX_ROUNDS = 3, 0.1, 12
# After those three runs, a kernel that takes this many times the best time is not run again.
_HOPELESS = 1.5
# These make a library use fewer instructions than the processor has.
_ISA_LIMITS = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR")


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The bridge cuts GPT-2's q, k and v out of one matrix. oneDNN is very slow on such a slice.
    if _layout(weight) == "slice":
        weight = weight.clone()
    # Weights repacked for oneDNN are faster on 4 to 16 tokens, but would double the model's memory.
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _onednn_swapped(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`(weight @ x.T).T`. oneDNN repacks its second factor at each call, and `x` is the smaller."""
    return _finished(_onednn(weight, x.reshape(-1, x.shape[-1]).contiguous(), None).T, x, bias)


def _split(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A product for each thread, with its own rows of the weight. MKL may leave threads idle."""
    tokens, parts = _for_each_thread(x, weight)
    return _finished(torch.bmm(tokens, parts.mT).transpose(0, 1), x, bias)


def _split_swapped(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    tokens, parts = _for_each_thread(x, weight)
    return _finished(torch.bmm(parts, tokens.mT).permute(2, 0, 1), x, bias)


def _for_each_thread(
    x: Tensor, weight: Tensor
) -> tuple[Float[Tensor, "thread token d_in"], Float[Tensor, "thread d_out d_in"]]:
    d_out, d_in = weight.shape
    n = gcd(d_out, torch.get_num_threads())
    return x.reshape(1, -1, d_in).expand(n, -1, -1), weight.view(n, -1, d_in)


def _finished(product: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """A product with its tokens first, in the shape and layout that `linear` would give it."""
    product = product.contiguous().view(*x.shape[:-1], -1)
    return product if bias is None else product.add_(bias)


#: The candidates, in order of preference.
KERNELS: dict[str, Kernel] = {
    "default": torch.nn.functional.linear,
    "onednn": _onednn,
    "onednn-swapped": _onednn_swapped,
    "split": _split,
    "split-swapped": _split_swapped,
}


class _Kind(NamedTuple):
    """The products that share one choice."""

    tokens: int
    d_out: int
    d_in: int
    layout: str
    threads: int


def fastest(weight: Tensor, n_tokens: int) -> Kernel:
    """The kernel for a product of some number of tokens with a weight."""
    tokens = _TOKENS[bisect_left(_TOKENS, n_tokens, hi=len(_TOKENS) - 1)]
    threads = torch.get_num_threads()
    return KERNELS[_choice(tokens, *_timed_shape(*weight.shape, threads), _layout(weight), threads)]


@lru_cache(maxsize=256)
def _timed_shape(d_out: int, d_in: int, threads: int) -> tuple[int, int]:
    """One of a few shapes that is near a weight's, and that as many threads can share."""
    rows, columns = (min(_SIDES, key=lambda side: abs(log(side / n))) for n in (d_out, d_in))
    rows = min(rows, max(side for side in _SIDES if side * columns <= 2 * _RUN_WEIGHTS))
    return next(n for n in count(rows) if gcd(n, threads) == gcd(d_out, threads)), columns


def _layout(weight: Tensor) -> str:
    if weight.is_contiguous():
        return "rows"
    return "columns" if weight.T.is_contiguous() else "slice"


@cache
def _choice(*kind: int | str) -> str:
    """The name of the kernel for a `_Kind` of product: the kept one, or else the fastest now."""
    path = _folder() / "-".join(map(str, kind))
    if kept := _read(path):
        return kept
    name, settled = _measure(_Kind(*kind))  # type: ignore[arg-type]
    # Of several processes, the first to finish decides. Without a folder, each decides alone.
    if settled and not _read(path):
        with suppress(OSError, AnchorlensError), atomic(path) as scratch:
            scratch.write_text(name, encoding="utf-8")
    return _read(path) or name


def _read(path: Path) -> str | None:
    with suppress(OSError, UnicodeError):
        if (name := path.read_text("utf-8")) in KERNELS:
            return name
    return None


def _folder() -> Path:
    """Where the choices for this kind of machine are kept. Several may share a home folder."""
    lines = [platform.processor()]
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text("utf-8").partition("\n\n")[0].splitlines()
        lines = [line for line in lines if line.startswith(("model", "flags"))]
    machine = digest(lines, torch.__version__, [os.environ.get(name) for name in _ISA_LIMITS])
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "anchorlens", "kernels", machine)


def _measure(kind: _Kind) -> tuple[str, bool]:
    """The name of the fastest kernel, and whether the timings settled."""
    x, runs = torch.ones(kind.tokens, kind.d_in, dtype=torch.float32, device="cpu"), _runs(kind)
    # oneDNN can take the weight first only where its rows can be read in place.
    names = [name for name in KERNELS if name != "onednn-swapped" or kind.layout == "rows"]
    times: dict[str, list[float]] = {name: [] for name in names}
    for done in range(1, _MAX_ROUNDS + 1):
        for name, weights in zip(times, runs, strict=False):
            start = perf_counter()
            for weight in weights:
                KERNELS[name](x, weight, None)
            times[name].append(perf_counter() - start)
        if done >= _SETTLED_RUNS:
            limit = _HOPELESS * min(map(min, times.values()))
            times = {name: seconds for name, seconds in times.items() if min(seconds) < limit}
        if settled := all(map(_has_settled, times.values())):
            break
    best, *others = times
    for name in others:
        if min(times[name]) < (1 - _MARGIN) * min(times[best]):
            best = name
    return best, settled


def _runs(kind: _Kind) -> Iterator[list[Tensor]]:
    """The weights for one timed run after another."""
    d_out, size = kind.d_out, kind.d_out * kind.d_in
    # Constants, since drawing random numbers would advance the user's seed.
    pool = torch.ones(_POOL_WEIGHTS // size, size, dtype=torch.float32, device="cpu")
    if kind.layout == "rows":
        weights = list(pool.view(-1, d_out, kind.d_in))
    else:
        joined = 3 if kind.layout == "slice" else 1
        matrices = pool[: len(pool) // joined * joined].view(-1, kind.d_in, joined * d_out)
        weights = [part.T for matrix in matrices for part in matrix.chunk(joined, 1)]
    in_turn = cycle(weights)
    while True:
        yield list(islice(in_turn, max(1, _RUN_WEIGHTS // size)))


def _has_settled(runs: list[float]) -> bool:
    return sum(run <= (1 + _SETTLED_SPREAD) * min(runs) for run in runs) >= _SETTLED_RUNS
