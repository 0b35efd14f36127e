"""Foreign hooks: the hooks on a model, except those of the libraries that run it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from anchorlens.models.modules import hooks_of, package_of

_LIBRARIES = ("transformer_lens", "transformers", "accelerate")
#: The dicts in which torch keeps the forward hooks that are on every module.
GLOBAL_HOOKS = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]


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


def _is_foreign(module: nn.Module, key: int, hook: Callable[..., Any]) -> bool:
    if "fwd_hooks" not in vars(module):
        return package_of(hook) not in _LIBRARIES
    # A `HookPoint` wraps every hook in a function of TransformerLens. The bridge's own hooks are
    # the permanent ones with which it joins one hook point to another.
    permanent = (h for h in vars(module)["fwd_hooks"] if h.is_permanent and h.hook.id == key)
    return not any(package_of(getattr(h, "user_hook", None)) in _LIBRARIES for h in permanent)
