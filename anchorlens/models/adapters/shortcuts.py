"""Goes past those of a bridge's wrappers that have no hook inside them.

A bridge wraps each norm, projection, MLP and block of the transformers model in a module that calls
some hook points. On a few tokens, that Python takes a quarter of a pass. A wrapper with no hook
inside it only passes its input on, so the module that it wraps can be called in its place.

Hooks are looked for at each call, so one that is added later fires as usual. Only the classes that
are named here are skipped, and not their subclasses, which compute something of their own. The
self-check runs with these shortcuts, and compares the result with a pass that has none.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from anchorlens.models.modules import package_of

_WRAPPED = "_original_component"
_BLOCKS = ("BlockBridge", "ParallelBlockBridge")
_NORMS = ("NormalizationBridge", "RMSNormalizationBridge")
_OTHERS = ("LinearBridge", "Conv1DBridge", "MLPBridge", "GatedMLPBridge")
# With any of these, wrappers hand activations to one another, or do not call what they wrap.
_SETTINGS = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")

_hooks_of = attrgetter(
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
)
_GLOBAL_HOOKS = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]


@contextmanager
def past_idle_wrappers(bridge: Any) -> Iterator[None]:
    """Take the shortcuts in a bridge's blocks, inside this `with` block."""
    changed: list[nn.Module] = []
    try:
        if not (bridge.compatibility_mode or any(getattr(bridge.cfg, s, 0) for s in _SETTINGS)):
            for block in bridge.blocks:
                _add_shortcuts(block, changed)
        yield
    finally:
        for wrapper in changed:
            _set_class(wrapper, vars(wrapper).pop("_shortcut")[0])


def _add_shortcuts(wrapper: nn.Module, changed: list[nn.Module]) -> tuple[list[Any], int]:
    """Returns the dicts that hold the hooks inside a wrapper, and how many hooks are idle."""
    plain, hooks, n_idle = [wrapper], [], 0
    for part in wrapper._modules.values():
        if part is None:
            continue
        if _WRAPPED in part._modules:
            inner_hooks, inner_idle = _add_shortcuts(part, changed)
            hooks += inner_hooks
            n_idle += inner_idle
        else:
            plain.append(part)
    hooks += chain.from_iterable(map(_hooks_of, plain))
    # The bridge's own pre-hooks do nothing unless one of `_SETTINGS` is on.
    for hook in wrapper._forward_pre_hooks.values():
        n_idle += package_of(hook) == "transformer_lens"
    if _only_passes_on(wrapper):
        kind = type(wrapper)
        vars(wrapper)["_shortcut"] = kind, wrapper._modules[_WRAPPED], hooks + _GLOBAL_HOOKS, n_idle
        changed.append(wrapper)
        # Python looks `__call__` up on the class. It is the wrapper's own that takes the time.
        _set_class(wrapper, _with_shortcut(kind))
    return hooks, n_idle


def _only_passes_on(wrapper: Any) -> bool:
    kind, own = type(wrapper).__name__, vars(wrapper)
    # An MLP without a name wraps the whole block. One with a shortcut is inside an outer call.
    if _WRAPPED not in wrapper._modules or own.get("name") is None or "_shortcut" in own:
        return False
    if own.get("_use_processed_weights"):
        return False
    if kind in _NORMS and not wrapper.use_native_layernorm_autograd:
        # The bridge computes this norm itself, in ten operations where PyTorch needs one.
        is_layer_norm = type(wrapper._modules[_WRAPPED]) is nn.LayerNorm
        adds_one = own.get("_uses_weight_offset_override")
        return is_layer_norm and not (wrapper.uses_rms_norm or adds_one)
    return kind in _NORMS or kind in _OTHERS or kind in _BLOCKS


def _set_class(wrapper: nn.Module, kind: type) -> None:
    object.__setattr__(wrapper, "__class__", kind)


@cache
def _with_shortcut(kind: Any) -> type:
    """A class that differs from `kind` only in how it is called."""
    is_norm, is_block = kind.__name__ in _NORMS, kind.__name__ in _BLOCKS

    def call(wrapper: nn.Module, *args: Any, **kwargs: Any) -> Any:
        own = wrapper.__dict__
        _, wrapped, hooks, n_idle = own["_shortcut"]
        usual = _is_usual_block_call(own, kwargs) if is_block else len(args) == 1 and not kwargs
        if not usual or "forward" in own or sum(map(len, hooks)) > n_idle:
            return kind.__call__(wrapper, *args, **kwargs)
        output: Tensor = wrapped.forward(*args, **kwargs)
        return output.to(args[0].dtype) if is_norm and output.dtype != args[0].dtype else output

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def _is_usual_block_call(block: dict[str, Any], kwargs: dict[str, Any]) -> bool:
    """A block that is called alone, or in a pass that starts or stops at it, has more to do."""
    whole = block.get("_stop_at_layer_idx") is None and block.get("_start_at_layer_idx") is None
    return whole and len(kwargs) > 1
