"""Tells a forward pass apart from what its hooks do, such as calling a part of the model."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from anchorlens.models.adapters.foreign_hooks import foreign_hooks

#: How many hooks are running, one inside another. A hook may itself start a pass, so a call
#: belongs to a pass if this is what it was when that pass was set up.
hook_depth: ContextVar[int] = ContextVar("hook_depth", default=0)
# The hook points of a layer whose activations all layers share.
_SHARED_POINTS = ("hook_cos", "hook_sin")


def call_as_hook(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function, so that its calls of the model's parts are not taken for the pass's own."""
    token = hook_depth.set(hook_depth.get() + 1)
    try:
        return hook(*args, **kwargs)
    finally:
        hook_depth.reset(token)


def in_the_pass_only(module: nn.Module, forward: Callable[..., Any]) -> dict[nn.Module, Any]:
    """For `overridden`: replace a module's `forward`, except in the calls that hooks make."""
    usual, depth = module.forward, hook_depth.get()

    def call(*args: Any, **kwargs: Any) -> Any:
        return (forward if hook_depth.get() == depth else usual)(*args, **kwargs)

    return {module: {"forward": call}}


def marking_foreign_hooks(modules: Collection[nn.Module]) -> AbstractContextManager[None]:
    """Inside this block, the foreign hooks count in `hook_depth`."""
    return _calling_through(call_as_hook, modules)


@contextmanager
def watching_foreign_hooks(modules: Collection[nn.Module]) -> Iterator[list[Callable[..., Any]]]:
    """As `marking_foreign_hooks`, and lists those that act on more than their own activation.

    Such a hook adds another, or writes to what all layers share: the mask or the rotary angles.
    """
    found: list[Callable[..., Any]] = []

    def watch(hook: Callable[..., Any], module: nn.Module, args: Any, *rest: Any) -> Any:
        is_shared = str(vars(module).get("name")).endswith(_SHARED_POINTS)
        keywords = [given for given in rest[:1] if type(given) is dict]
        given = tree_leaves([args if is_shared else args[1:], keywords])
        shared = [value for value in given if isinstance(value, Tensor)]
        before, next_id = [value.clone() for value in shared], RemovableHandle.next_id
        result = call_as_hook(hook, module, args, *rest)
        if RemovableHandle.next_id != next_id or not all(map(torch.equal, shared, before)):
            found.append(hook)
        return result

    with _calling_through(watch, modules):
        yield found


@contextmanager
def _calling_through(caller: Callable[..., Any], modules: Collection[nn.Module]) -> Iterator[None]:
    """Inside this block, each foreign hook is called as `caller(hook, *arguments)`."""
    wrapped = [(hooks, key, hooks[key]) for hooks, key in foreign_hooks(modules)]
    try:
        for hooks, key, hook in wrapped:
            hooks[key] = partial(caller, hook)
        yield
    finally:
        for hooks, key, hook in wrapped:
            if key in hooks:  # A hook may have removed itself.
                hooks[key] = hook
