"""Foreign hooks: the hooks on a model, except those of the libraries that run it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import compress
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from anchorlens.models.modules import hooks_of, package_of

_LIBRARIES = ("transformer_lens", "transformers", "accelerate")
#: The dicts in which torch keeps the forward hooks that are on every module.
GLOBAL_HOOKS = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
_inside_hook: ContextVar[bool] = ContextVar("inside_hook", default=False)


def foreign_hooks(modules: Collection[nn.Module]) -> Iterator[tuple[dict[int, Any], int]]:
    """For each foreign hook, the dict in which torch keeps it, and its key there."""
    for hooks in GLOBAL_HOOKS:
        yield from ((hooks, key) for key in hooks)
    # Every call looks through thousands of modules, so those without hooks are passed over in C.
    for module in compress(modules, map(any, map(hooks_of, modules))):
        for hooks in hooks_of(module):
            yield from ((hooks, key) for key in hooks if _is_foreign(module, key, hooks[key]))


@contextmanager
def without_foreign_hooks(modules: Collection[nn.Module]) -> Iterator[None]:
    """Remove the foreign hooks inside this block, and restore them in their order afterwards."""
    foreign = list(foreign_hooks(modules))
    saved = [(hooks, dict(hooks)) for hooks, _ in foreign]
    try:
        for hooks, key in foreign:
            del hooks[key]
        yield
    finally:
        for hooks, before in saved:
            # The bridge adds some hooks of its own during its first pass, and those must stay.
            after = before | hooks
            hooks.clear()
            hooks.update(after)
        RemovableHandle.next_id += 1  # That is how `shortcuts` sees that hooks have been added.


@contextmanager
def marking_foreign_hooks(modules: Collection[nn.Module]) -> Iterator[None]:
    """Inside this block, `called_by_hook` knows when one of the foreign hooks is running."""
    marked = [(hooks, key, hooks[key]) for hooks, key in foreign_hooks(modules)]
    try:
        for hooks, key, hook in marked:
            hooks[key] = partial(_call_marked, hook)
        yield
    finally:
        for hooks, key, hook in marked:
            if key in hooks:  # A hook may have removed itself.
                hooks[key] = hook


def called_by_hook() -> bool:
    """Whether a foreign hook is the caller, as when a logit lens calls the unembedding."""
    return _inside_hook.get()


def in_the_pass_only(module: nn.Module, forward: Callable[..., Any]) -> dict[nn.Module, Any]:
    """For `overridden`: replace a module's `forward`, except in the calls that hooks make."""
    usual = module.forward
    return {module: {"forward": lambda *a, **k: (usual if called_by_hook() else forward)(*a, **k)}}


def any_takes_keywords(modules: Collection[nn.Module]) -> bool:
    """Whether a foreign hook is given keyword arguments, such as the mask that all blocks share."""
    taking = set().union(
        *(m._forward_hooks_with_kwargs for m in modules),
        *(m._forward_pre_hooks_with_kwargs for m in modules),
    )
    return any(key in taking for _, key in foreign_hooks(modules))


def _call_marked(hook: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _inside_hook.set(True)
    try:
        return hook(*args, **kwargs)
    finally:
        _inside_hook.reset(token)


def _is_foreign(module: nn.Module, key: int, hook: Callable[..., Any]) -> bool:
    if "fwd_hooks" not in vars(module):
        return package_of(hook) not in _LIBRARIES
    # A `HookPoint` wraps every hook in a function of TransformerLens. The bridge's own hooks are
    # the permanent ones with which it joins one hook point to another.
    permanent = (h for h in vars(module)["fwd_hooks"] if h.is_permanent and h.hook.id == key)
    return not any(package_of(getattr(h, "user_hook", None)) in _LIBRARIES for h in permanent)
