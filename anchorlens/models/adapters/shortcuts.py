"""Goes past those of a bridge's wrappers that have no hook inside them.

A bridge wraps each norm, projection, MLP and block of the transformers model in a module that calls
some hook points. On a few tokens, that Python takes a third of a pass. A wrapper with no hook
inside it only passes its input on, so the module that it wraps can be called in its place.

The wrapper of attention computes it step by step, for the sake of the hook points on the way. If
those are idle and attention may be fused, the model's own attention runs, on the fused kernel.

Hooks are looked for at each call, so one that is added later fires as usual. Only the classes that
are named here are skipped, and not their subclasses, which compute something of their own. The
self-check runs with these shortcuts, and compares the result with a pass that has none.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from anchorlens.models.adapters.foreign_hooks import GLOBAL_HOOKS
from anchorlens.models.adapters.fusing import fused_implementation
from anchorlens.models.modules import WRAPPED, hooks_of, overridden, package_of

# With any of these, wrappers hand activations to one another, or do not call what they wrap.
_SETTINGS = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in")
_ATTENTION = "PositionEmbeddingsAttentionBridge"
_ALSO_WATCHED = {
    # It fires the hook points of these itself, if the MLP does not call them.
    "MLPBridge": ("in", "input", "out"),
    # When this norm's wrapper runs, it leaves its input behind for the block's to remove.
    **dict.fromkeys(["BlockBridge", "ParallelBlockBridge"], ("ln1",)),
    # The model's own attention may give these its heads on another axis.
    _ATTENTION: ("q_norm", "k_norm"),
}


@dataclass(slots=True)
class _Watched:
    """The dicts in which torch keeps some modules' hooks, and how many of those do nothing."""

    hooks: list[dict[int, Any]]
    n_idle: int
    # torch numbers all hooks. Until it gives out another number, none has been added.
    idle_at: int | None = None

    def look(self) -> bool:
        """Whether all the hooks are idle."""
        if idle := sum(map(len, self.hooks)) <= self.n_idle:
            self.idle_at = RemovableHandle.next_id
        return idle


@contextmanager
def past_idle_wrappers(bridge: Any, fused: bool) -> Iterator[None]:
    """Take the shortcuts in a bridge's blocks, inside this `with` block."""
    found: dict[Any, _Watched] = {}
    if not (bridge.compatibility_mode or any(getattr(bridge.cfg, s, 0) for s in _SETTINGS)):
        for block in bridge.blocks:
            found.update(_find_shortcuts(block, fused))
    kinds = list(map(type, found))
    try:
        for wrapper, kind in zip(found, kinds, strict=True):
            vars(wrapper)["_watched"] = found[wrapper]
            # Python looks `__call__` up on the class, and the wrapper's own takes much of the time.
            object.__setattr__(wrapper, "__class__", _with_shortcut(kind))
        with overridden(_attributes(found)):
            yield
    finally:
        for wrapper, kind in zip(found, kinds, strict=True):
            object.__setattr__(wrapper, "__class__", kind)
            vars(wrapper).pop("_watched", None)


def _find_shortcuts(block: Any, fused: bool) -> Iterator[tuple[Any, _Watched]]:
    """The wrappers in a block that can be skipped, each with the hooks that would prevent that."""
    wrappers = [block]
    for wrapper in wrappers:
        kind, parts = type(wrapper).__name__, wrapper._modules
        # What is wrapped calls the inner wrappers, so their hooks fire in any case.
        watched: list[nn.Module] = []
        for part in parts.values():
            if part is not None:
                (wrappers if WRAPPED in part._modules else watched).append(part)
        if (kind == _ATTENTION and not fused) or not _can_be_skipped(wrapper, kind):
            continue
        if kind == _ATTENTION:  # Its shortcut fires these two.
            watched.remove(parts["hook_in"])
            watched.remove(parts["hook_out"])
        n_idle = _own_pre_hooks(wrapper)
        for inner in filter(None, map(parts.get, _ALSO_WATCHED.get(kind, ()))):
            watched += inner, *filter(None, inner._modules.values())
            n_idle += _own_pre_hooks(inner)
        hooks = [*hooks_of(wrapper), *chain.from_iterable(map(hooks_of, watched)), *GLOBAL_HOOKS]
        yield wrapper, _Watched(hooks, n_idle)


def _own_pre_hooks(wrapper: nn.Module) -> int:
    """How many pre-hooks the bridge has put there. They do nothing without one of `_SETTINGS`."""
    hooks = wrapper._forward_pre_hooks
    return [*map(package_of, hooks.values())].count("transformer_lens") if hooks else 0


def _can_be_skipped(wrapper: Any, kind: str) -> bool:
    own, parts = vars(wrapper), wrapper._modules
    # An MLP without a name wraps the whole block. A watched wrapper belongs to an outer call.
    if kind not in _SHORTCUTS or WRAPPED not in parts or not own.get("name") or "_watched" in own:
        return False
    if kind == _ATTENTION:
        called = set(parts[WRAPPED]._modules.values())
        inner = (part for part in parts.values() if WRAPPED in part._modules)
        return "config" in vars(parts[WRAPPED]) and called.issuperset(inner)
    if _SHORTCUTS[kind] is _norm and not wrapper.use_native_layernorm_autograd:
        # The bridge computes this norm itself, in ten operations where PyTorch needs one.
        differs = wrapper.uses_rms_norm or own.get("_uses_weight_offset_override")
        return type(parts[WRAPPED]) is nn.LayerNorm and not differs
    return not own.get("_use_processed_weights")


def _attributes(wrappers: Iterable[Any]) -> dict[nn.Module, dict[str, Any]]:
    """For `overridden`: what the wrapped modules are given while they are called directly."""
    found = {}
    for wrapper in wrappers:
        # As plain attributes, its parts are found without a call of torch's `__getattr__`.
        if parts := (module := wrapper._modules[WRAPPED])._modules:
            found[module] = dict(parts)
            if type(wrapper).__name__ == _ATTENTION:
                found[module]["config"] = _FusedConfig(module.config)
    return found


class _FusedConfig:
    """An attention module's config, except that it names the fused kernel."""

    def __init__(self, config: Any) -> None:
        self._config, self._attn_implementation = config, fused_implementation()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)


@cache
def _with_shortcut(kind: Any) -> type:
    """A class that differs from `kind` only in how it is called."""
    shortcut = _SHORTCUTS[kind.__name__]

    def call(wrapper: nn.Module, *args: Any, **kwargs: Any) -> Any:
        own = wrapper.__dict__
        watched = own["_watched"]
        if (watched.idle_at == RemovableHandle.next_id or watched.look()) and "forward" not in own:
            output = shortcut(own, args, kwargs)
            if output is not NotImplemented:
                return output
        return kind.__call__(wrapper, *args, **kwargs)

    return type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


# Each of these takes a wrapper's attributes and its arguments. It returns `NotImplemented` for a
# call that is not the usual one, which the wrapper then makes itself.


def _layer(own: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs or len(args) != 1:
        return NotImplemented
    return own["_modules"][WRAPPED].forward(args[0])


def _norm(own: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    output = _layer(own, args, kwargs)
    differs = isinstance(output, Tensor) and output.dtype != args[0].dtype
    return output.to(args[0].dtype) if differs else output


def _block(own: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    whole_pass = own.get("_stop_at_layer_idx") is None and own.get("_start_at_layer_idx") is None
    if not whole_pass or len(kwargs) < 2:  # Without a mask and a cache, it is called on its own.
        return NotImplemented
    return own["_modules"][WRAPPED].forward(*args, **kwargs)


def _attention(own: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if args or "hidden_states" not in kwargs:
        return NotImplemented
    parts = own["_modules"]
    kwargs["hidden_states"] = _through(parts["hook_in"], kwargs["hidden_states"])
    output, *others = parts[WRAPPED].forward(**kwargs)
    return _through(parts["hook_out"], output), *others


def _through(point: nn.Module, activation: Tensor) -> Tensor:
    return point(activation) if any(hooks_of(point)) else activation


_SHORTCUTS: dict[str, Callable[[dict[str, Any], tuple[Any, ...], dict[str, Any]], Any]] = {
    **dict.fromkeys(["LinearBridge", "Conv1DBridge", "MLPBridge", "GatedMLPBridge"], _layer),
    **dict.fromkeys(["NormalizationBridge", "RMSNormalizationBridge"], _norm),
    **dict.fromkeys(["BlockBridge", "ParallelBlockBridge"], _block),
    _ATTENTION: _attention,
}
