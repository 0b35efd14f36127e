"""Copies of a model's modules that share its weights, so that the bridge may modify them."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_LIBRARIES = ("transformers", "accelerate", "peft", "torch")


class SharedCopy:
    """Copies modules, their configs and their containers, but no tensor's memory.

    A parameter becomes another `Parameter` on the same memory. So training the original shows in
    the copy, but moving or freezing the copy leaves the original alone. The user's own hooks are
    left out.

    Attributes:
        modules: The copy of each module.
    """

    def __init__(self) -> None:
        self.modules: dict[nn.Module, nn.Module] = {}
        self._memo: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        """The copy of a module, or of one of its attributes."""
        if isinstance(value, nn.Module):
            module = uncompiled(value)
            return self.modules[module] if module in self.modules else self._module(module)
        # The parameter classes of quantisation libraries carry state, and are shared as they are.
        if type(value) is nn.Parameter:
            if id(value) not in self._memo:
                self._memo[id(value)] = nn.Parameter(value.detach(), value.requires_grad)
            return self._memo[id(value)]
        if type(value) in (dict, OrderedDict):
            return type(value)((key, self(item)) for key, item in value.items())
        if type(value) in (list, tuple, set):
            return type(value)(map(self, value))
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module):
            return MethodType(value.__func__, self(value.__self__))
        if isinstance(value, partial):
            bound = partial(self(value.func), *self(value.args), **value.keywords)
            vars(bound).update(self(vars(value)))
            return bound
        if is_instance(value, "PreTrainedConfig", "GenerationConfig"):
            return copy.deepcopy(value, self._memo)
        if is_instance(value, "ModelHook"):
            hook = copy.copy(value)
            if hasattr(value, "hooks"):
                hook.hooks = self(value.hooks)
            return hook
        return value

    def _module(self, module: nn.Module) -> nn.Module:
        self.modules[module] = twin = object.__new__(type(module))
        state = {name: value for name, value in vars(module).items() if name not in _CALL_HOOKS}
        state.pop("_compiled_call_impl", None)
        # A Trainer with mixed precision leaves `forward` wrapped in autocast.
        if "_original_forward" in state:
            state["forward"] = state.pop("_original_forward")
        state |= {"training": False, "_backward_hooks": OrderedDict()}
        state["_backward_pre_hooks"] = OrderedDict()
        vars(twin).update(self(state))
        for kind in _CALL_HOOKS:
            vars(twin)[kind] = OrderedDict(
                (key, hook)
                for key, hook in vars(module)[kind].items()
                # Gradient checkpointing adds a hook that makes the embeddings require gradients.
                if _from_library(hook) and "require_grad" not in getattr(hook, "__name__", "")
            )
        return twin


def take_parameters(twin: nn.Module, original: nn.Module) -> None:
    """Give a `SharedCopy` the original's own `Parameter` objects, so that they move together."""

    def place(weight: nn.Parameter) -> tuple[Any, ...]:
        return weight.data_ptr(), weight.device, weight.shape, weight.stride()

    own = {place(weight): weight for weight in original.parameters() if not weight.is_meta}
    for module in twin.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                module._parameters[name] = own.get(place(weight), weight)


def user_hooks(module: nn.Module) -> list[tuple[str, int, Callable[..., Any]]]:
    """The forward hooks that no library put on a module, each with its kind and key."""
    return [
        (kind, key, hook)
        for kind in _CALL_HOOKS
        for key, hook in vars(module)[kind].items()
        if not _from_library(hook)
    ]


def copy_user_hooks(module: nn.Module, target: nn.Module) -> None:
    """Put the user's forward hooks on another module too."""
    for kind, key, hook in user_hooks(module):
        vars(target)[kind][key] = hook
        if key in vars(module)[f"{kind}_with_kwargs"]:
            vars(target)[f"{kind}_with_kwargs"][key] = True


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of `torch.compile` and of data parallelism."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return uncompiled(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else uncompiled(inner)


def is_instance(value: Any, *class_names: str) -> bool:
    """`isinstance` by name, for classes that are optional or slow to import."""
    return any(parent.__name__ in class_names for parent in type(value).__mro__)


def _from_library(hook: Callable[..., Any]) -> bool:
    hook = hook.func if isinstance(hook, partial) else hook
    return (getattr(hook, "__module__", None) or "").partition(".")[0] in _LIBRARIES
