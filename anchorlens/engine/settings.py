"""How the engine runs. None of it changes a result."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from tqdm.auto import tqdm

from anchorlens.arguments import flag, integer, one_of


@dataclass(frozen=True)
class Settings:
    progress: bool = True
    batch_tokens: int | None = None
    route: Literal["auto", "plain"] = "auto"

    def tokens(self, device: torch.device) -> int:
        """The most tokens in one call of a block. What else is held at once grows with it."""
        return self.batch_tokens or (8192 if device.type == "cuda" else 1024)


def call_tokens(batch_tokens: int, device: torch.device) -> int:
    """Tokens in one call of a block: a CPU is fastest while they fit in its cores' caches."""
    cached = 256 * max(2, torch.get_num_threads())
    return min(batch_tokens, cached) if device.type == "cpu" else batch_tokens


_DEFAULTS = Settings()
current: ContextVar[Settings] = ContextVar("settings", default=_DEFAULTS)


@contextmanager
def options(
    *,
    progress: bool | None = None,
    batch_tokens: int | None = None,
    route: Literal["auto", "plain"] | None = None,
) -> Iterator[None]:
    """Change how the engine runs, inside a `with` block. Results stay the same.

    Args:
        progress: Whether work that takes over two seconds shows a bar.
        batch_tokens: The most tokens that go through a block at once. Memory grows with it.
        route: `plain` uses the model's ordinary forward pass.
    """
    if batch_tokens is not None:
        batch_tokens = integer(batch_tokens, "batch_tokens", least=1)
    if progress is not None:
        flag(progress, "progress")
    if route is not None:
        one_of(route, "route", ["auto", "plain"])
    given: dict[str, Any] = {"progress": progress, "batch_tokens": batch_tokens, "route": route}
    with setting(
        current, replace(current.get(), **{k: v for k, v in given.items() if v is not None})
    ):
        yield


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a context variable a value for a while."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def progress_bar(description: str, total: float) -> tqdm:
    """A bar that appears only if the work is slow, and leaves nothing behind."""
    return tqdm(
        desc=description,
        total=total,
        delay=2,
        leave=False,
        disable=None if current.get().progress else True,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
    )
