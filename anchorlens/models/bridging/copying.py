"""Copies of a model's modules that share its weights. The bridge may modify such a copy."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

from anchorlens.models.modules import is_instance, package_of, unwrap

_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_BACKWARD_HOOKS = ("_backward_pre_hooks", "_backward_hooks")
# The hooks of these packages are part of the model. All others are the user's.
_LIBRARIES = ("transformers", "accelerate", "peft", "torch")


class ModuleCopier:
    """Copies modules, their configs and their containers, but no tensor's memory.

    A parameter becomes another `Parameter` on the same memory. So training the original shows in
    the copy, but moving or freezing the copy leaves the original alone. The user's own hooks are
    left out. `copy.deepcopy` cannot do this: it would also copy buffers and offloaded weights.

    Attributes:
        copies: The copy of each module.
    """

    def __init__(self) -> None:
        self.copies: dict[nn.Module, nn.Module] = {}
        self._memo: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        """The copy of a module, or of one of its attributes."""
        if isinstance(value, nn.Module):
            module = unwrap(value)
            return self.copies[module] if module in self.copies else self._copy_module(module)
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

    def _copy_module(self, module: nn.Module) -> nn.Module:
        self.copies[module] = new = object.__new__(type(module))
        state = vars(module) | {"training": False}
        state |= {kind: OrderedDict() for kind in _FORWARD_HOOKS + _BACKWARD_HOOKS}
        state.pop("_compiled_call_impl", None)
        # A Trainer with mixed precision leaves `forward` wrapped in autocast.
        if "_original_forward" in state:
            state["forward"] = state.pop("_original_forward")
        vars(new).update(self(state))
        for kind in _FORWARD_HOOKS:
            for key, hook in vars(module)[kind].items():
                # Gradient checkpointing adds a hook that makes the embeddings require gradients.
                for_training = "require_grad" in getattr(hook, "__name__", "")
                if package_of(hook) in _LIBRARIES and not for_training:
                    vars(new)[kind][key] = hook
        return new


def use_original_parameters(copied: nn.Module, original: nn.Module) -> None:
    """Give a copy the original's own `Parameter` objects, so that both move between devices."""

    def place(weight: nn.Parameter) -> tuple[Any, ...]:
        return weight.data_ptr(), weight.device, weight.shape, weight.stride()

    own = {place(weight): weight for weight in original.parameters() if not weight.is_meta}
    for module in copied.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                module._parameters[name] = own.get(place(weight), weight)


def user_hooks(module: nn.Module) -> list[tuple[str, int, Callable[..., Any]]]:
    """The hooks that no library put on a module, each with its kind and key."""
    return [
        (kind, key, hook)
        for kind in _FORWARD_HOOKS + _BACKWARD_HOOKS
        for key, hook in vars(module)[kind].items()
        if package_of(hook) not in _LIBRARIES
    ]


def copy_user_hooks(module: nn.Module, target: nn.Module) -> None:
    """Put the user's hooks on another module too."""
    for kind, key, hook in user_hooks(module):
        vars(target)[kind][key] = hook
        if kind == "_backward_hooks":
            vars(target)["_is_full_backward_hook"] = module._is_full_backward_hook
        elif key in vars(module).get(f"{kind}_with_kwargs", ()):
            vars(target)[f"{kind}_with_kwargs"][key] = True
