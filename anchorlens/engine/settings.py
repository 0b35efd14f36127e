"""The options that say how the engine runs, and its progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from tqdm.auto import tqdm

from anchorlens.arguments import flag, integer, one_of
from anchorlens.errors import reraised_as

# The default for `batch_tokens`. A GPU needs more tokens than a CPU to be kept busy.
_CUDA_TOKENS, _OTHER_TOKENS = 8192, 1024


@dataclass(frozen=True)
class EngineOptions:
    """The arguments of `options`, with their defaults."""

    progress: bool = True
    batch_tokens: int | None = None
    route: Literal["auto", "plain"] = "auto"
    cpu_tuning: bool = True
    probe_device: torch.device | None = None


_DEFAULTS = EngineOptions()
current: ContextVar[EngineOptions] = ContextVar("options", default=_DEFAULTS)


@contextmanager
def options(
    *,
    progress: bool | None = None,
    batch_tokens: int | None = None,
    route: Literal["auto", "plain"] | None = None,
    cpu_tuning: bool | None = None,
    probe_device: torch.device | str | None = None,
) -> Iterator[None]:
    """Change how the engine runs, inside a `with` block. Results stay the same, up to rounding.

    An option that is left out keeps the value that it has outside the block.

    Args:
        progress: Whether work that takes over two seconds shows a bar.
        batch_tokens: The most tokens that go through a block at once. Memory grows with it.
        route: `plain` uses the model's ordinary forward pass. `auto` is the default.
        cpu_tuning: `False` turns off all tuning for CPUs. Matrix products then use PyTorch's
            default kernels, and the memory allocator is left alone.
        probe_device: Where probes are fitted, if the call names no device. By default that is
            where their activations are. A study and `Detector.fit` use the model's device.

    Yields:
        Nothing. The options hold in this thread until the block ends.

    Raises:
        AnchorlensError: If a value is of the wrong kind.

    Example:
        >>> with al.options(route="plain", progress=False):
        ...     al.route(model).name
        'plain'
    """
    given: dict[str, Any] = {}
    if batch_tokens is not None:
        given["batch_tokens"] = integer(batch_tokens, "batch_tokens", least=1)
    if progress is not None:
        given["progress"] = flag(progress, "progress")
    if route is not None:
        given["route"] = one_of(route, "route", ["auto", "plain"])
    if cpu_tuning is not None:
        given["cpu_tuning"] = flag(cpu_tuning, "cpu_tuning")
    if probe_device is not None:
        with reraised_as(f"probe_device is not a device: {probe_device!r:.80}", Exception):
            given["probe_device"] = torch.device(probe_device)
    with assigned(current, replace(current.get(), **given)):
        yield


@contextmanager
def assigned(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable a value inside a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def batch_tokens(device: torch.device) -> int:
    """The most tokens in one call of a block. The size of a micro-batch is a multiple of it."""
    return current.get().batch_tokens or (_CUDA_TOKENS if device.type == "cuda" else _OTHER_TOKENS)


def progress_bar(description: str, total: float, hidden: bool = False) -> tqdm:
    """A bar that appears only if the work is slow, and leaves nothing behind."""
    return tqdm(
        desc=description,
        total=total,
        delay=2,
        leave=False,
        disable=None if current.get().progress and not hidden else True,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
    )
