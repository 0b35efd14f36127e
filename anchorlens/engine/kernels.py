"""Chooses the kernel for an fp32 linear layer on a CPU, by timing the candidates.

PyTorch gives such products to MKL, and also ships oneDNN. Which is faster depends on the processor,
the number of tokens, and the size and layout of the weight. Either can win by a factor of two.

1. Products are sorted into a few dozen kinds. The first product of a kind has the kernels timed on
   made-up operands, which takes some hundredths of a second.
2. The kernels take turns, and the fastest run of each counts, since noise only adds time. A later
   candidate must win by a clear margin, so a near tie always goes the same way.
3. Kernels round differently. So the choice is kept in the user's cache folder, and later processes
   on this kind of machine give the same numbers to the last bit. A choice from timings that
   never settled is not kept, so a busy moment has no lasting cost.
"""

import os
import platform
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from time import perf_counter
from typing import TypeAlias

import torch
from torch import Tensor

from anchorlens.files import digest

#: Takes the arguments of `functional.linear`.
Kernel: TypeAlias = Callable[[Tensor, Tensor, Tensor | None], Tensor]

#: Below this many weights, a product takes less time than oneDNN needs to set it up.
MIN_WEIGHTS = 2**16
# A product is timed at its number of tokens, rounded up to one of these or down to the last.
_TOKENS = (1, 3, 8, 24, 64, 256)
# It is timed on a square weight of one of these sides. In a small one, the set-up still matters.
_SMALL_SIDE, _LARGE_SIDE, _LARGE_WEIGHTS = 384, 1152, 2**19
# The share of the time that a kernel must save, to be preferred to an earlier candidate.
_MARGIN = 0.1
# Timings have settled when each kernel's best three runs lie within the margin of one another.
_SETTLED_RUNS, _MAX_ROUNDS = 3, 12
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
    product = _onednn(weight, x.reshape(-1, x.shape[-1]).contiguous(), None).T.contiguous()
    return (product if bias is None else product.add_(bias)).view(*x.shape[:-1], -1)


#: The candidates, in order of preference.
KERNELS: dict[str, Kernel] = {
    "default": torch.nn.functional.linear,
    "onednn": _onednn,
    "onednn-swapped": _onednn_swapped,
}


def fastest(weight: Tensor) -> Callable[[int], Kernel]:
    """A function that gives the kernel for a product of some number of tokens with a weight."""
    side = _SMALL_SIDE if weight.numel() < _LARGE_WEIGHTS else _LARGE_SIDE
    return partial(_for_tokens, side, _layout(weight), torch.get_num_threads())


def _for_tokens(side: int, layout: str, threads: int, n_tokens: int) -> Kernel:
    tokens = _TOKENS[bisect_left(_TOKENS, n_tokens, hi=len(_TOKENS) - 1)]
    return KERNELS[_choice(tokens, side, layout, threads)]


def _layout(weight: Tensor) -> str:
    if weight.is_contiguous():
        return "rows"
    return "columns" if weight.T.is_contiguous() else "slice"


@cache
def _choice(tokens: int, side: int, layout: str, threads: int) -> str:
    """The name of the kernel for a kind of product: the kept one, or else the fastest now."""
    path = _folder() / f"{tokens}-tokens-{side}-{layout}-{threads}-threads"
    if kept := _read(path):
        return kept
    name, settled = _measure(tokens, side, layout)
    if settled:
        # Of several processes, the first to finish decides. Without a folder, each decides alone.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                file.write(name)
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


def _measure(tokens: int, side: int, layout: str) -> tuple[str, bool]:
    """The name of the fastest kernel, and whether the timings settled."""
    # Constants, since drawing random numbers would advance the user's seed.
    x, weight = (torch.ones(n, side, dtype=torch.float32, device="cpu") for n in (tokens, side))
    if layout != "rows":
        weight = weight.T if layout == "columns" else weight.repeat(1, 3)[:, :side].T
    # Swapping pays only where the weight's rows can be read in place.
    names = list(KERNELS) if layout == "rows" else ["default", "onednn"]
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(_MAX_ROUNDS):
        for name, runs in times.items():
            start = perf_counter()
            KERNELS[name](x, weight, None)
            runs.append(perf_counter() - start)
        if settled := all(map(_has_settled, times.values())):
            break
    best = names[0]
    for name in names[1:]:
        if min(times[name]) < (1 - _MARGIN) * min(times[best]):
            best = name
    return best, settled


def _has_settled(runs: list[float]) -> bool:
    return sum(run <= (1 + _MARGIN) * min(runs) for run in runs) >= _SETTLED_RUNS
