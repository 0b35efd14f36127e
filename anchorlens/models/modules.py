"""Changes to a model's modules that last for one call: methods, and hooks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def overridden(methods: Mapping[nn.Module, Mapping[str, Any]]) -> Iterator[None]:
    """Shadow methods of some modules for a while."""
    # Through `vars`, because the bridge passes attribute writes on to the module that it wraps.
    places = [(vars(m), name, new) for m, named in methods.items() for name, new in named.items()]
    previous = [own.get(name) for own, name, _ in places]
    try:
        for own, name, new in places:
            own[name] = new
        yield
    finally:
        for (own, name, _), old in zip(places, previous, strict=True):
            own.pop(name, None)
            if old is not None:
                own[name] = old


def foreign_hooks(modules: Iterable[nn.Module]) -> Iterator[tuple[dict[int, Any], int]]:
    """For each hook that is not of the libraries that run the model, its table and its key."""
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks:
            for hooks in (module._forward_hooks, module._forward_pre_hooks):
                foreign = (k for k in hooks if not _belongs_to_a_library(module, k, hooks[k]))
                yield from ((hooks, key) for key in foreign)


@contextmanager
def without_foreign_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Take those hooks off for a while, and put them back in their order."""
    foreign = list(foreign_hooks(modules))
    saved = [(hooks, dict(hooks)) for hooks, _ in foreign]
    try:
        for hooks, key in foreign:
            del hooks[key]
        yield
    finally:
        for hooks, before in saved:
            # The bridge adds some of its own on the first pass.
            after = before | hooks
            hooks.clear()
            hooks.update(after)


def detach(point: Any, handle: Any) -> None:
    """Remove one hook from a hook point, and leave the others."""
    handle.hook.remove()
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


def _belongs_to_a_library(module: nn.Module, key: int, hook: Callable[..., Any]) -> bool:
    if "fwd_hooks" not in vars(module):
        return _from_library(hook)
    # On a hook point, only the permanent hooks with which the bridge joins one point to another.
    permanent = (h for h in vars(module)["fwd_hooks"] if h.is_permanent and h.hook.id == key)
    return any(_from_library(getattr(handle, "user_hook", None)) for handle in permanent)


def _from_library(hook: Any) -> bool:
    hook = hook.func if isinstance(hook, partial) else hook
    package = (getattr(hook, "__module__", None) or "").partition(".")[0]
    return package in ("transformer_lens", "transformers", "accelerate")
