"""Keeps a bridge up to date with a transformers or PEFT model that the user goes on changing.

Training needs no help, since the weights are shared. But the model may also be moved, gain a hook
or switch adapters, and a few of the bridge's weights are copies. So each call compares a snapshot
of the model with the last one, and rebuilds the bridge if they differ.
"""

import weakref
from collections.abc import Callable
from threading import RLock
from types import MethodType
from typing import Any

from torch import nn

from anchorlens.errors import AnchorlensError
from anchorlens.models.bridging.copying import use_original_parameters, user_hooks
from anchorlens.models.bridging.peft_layers import is_peft_layer, layer_state
from anchorlens.models.bridging.shared_weights import bridge_on_shared_weights, language_model
from anchorlens.models.modules import Model, hooks_of, weight_checksum

# What a user may have set on a bridge, and expects to stay when it is rebuilt.
_USER_SETTINGS = (
    "default_prepend_bos",
    "use_attn_result",
    "use_split_qkv_input",
    "use_attn_in",
    "use_hook_mlp_in",
)
_HOOK_ATTRIBUTES = ("_forward_hooks", "_backward_hooks", "fwd_hooks", "bwd_hooks")

_rebuild_lock = RLock()


class SyncedForward:
    """Builds a model's bridge, and becomes its `forward`, which refreshes it before each pass.

    Args:
        model: The transformers or PEFT model.
        tokenizer: The bridge's tokenizer.
        weak: For a bridge that the user never sees, and so cannot delete. It does not keep the
            model alive, nor the memory on the old device once the model has moved.
    """

    def __init__(self, model: nn.Module, tokenizer: Any, weak: bool = False) -> None:
        self._get_model: Callable[[], Any] = weakref.ref(model) if weak else lambda: model
        self._weak = weak
        self.bridge = self._build(model, tokenizer)
        self._last_snapshot = self._snapshot(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.refresh()
        return type(self.bridge).forward(self.bridge, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """A deep copy of the bridge has its own weights, so it gets the ordinary `forward`."""
        return MethodType(type(self.bridge).forward, memo[id(self.bridge)])

    def refresh(self) -> None:
        """Bring the bridge up to date. It stays the same object, and keeps its hooks."""
        with _rebuild_lock:
            model = self._get_model()
            if model is None or self._snapshot(model) == self._last_snapshot:
                return
            if getattr(self.bridge, "compatibility_mode", False):
                raise AnchorlensError(
                    "The model has changed since this bridge processed its weights. Wrap it again "
                    "with anchorlens.load_model."
                )
            _replace_in_place(self.bridge, self._build(model, self.bridge.tokenizer))
            self._last_snapshot = self._snapshot(model)

    def _build(self, model: nn.Module, tokenizer: Any) -> Model:
        inner = language_model(model)
        name = inner.config.name_or_path or type(inner).__name__
        bridge, unshared = bridge_on_shared_weights(model, tokenizer, name)
        if self._weak:
            use_original_parameters(bridge.original_model, model)
        self._unshared = weakref.WeakSet(unshared)
        bridge.__dict__["forward"] = self
        return bridge

    def _snapshot(self, model: nn.Module) -> list[Any]:
        """Everything about a model that its bridge depends on and does not share."""
        inner = language_model(model)
        state: list[Any] = [repr(vars(inner.config)), repr(vars(inner.config.get_text_config()))]
        state.append(repr(getattr(getattr(inner, "generation_config", None), "eos_token_id", None)))
        modules = [model]  # This runs on every call, and `model.modules()` is slower.
        for module in modules:
            modules += [child for child in module._modules.values() if child is not None]
            state += [id(module), id(vars(module).get("forward"))]
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                if tensor is not None:
                    state.append((tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape))
            if any(hooks_of(module)):
                state += [key for _, key, _ in user_hooks(module)]
            if is_peft_layer(module):
                state.append(layer_state(module))
            if module in self._unshared:
                state += map(weight_checksum, module.parameters())
        return state


def _replace_in_place(old: Model, new: Model) -> None:
    """Give the old bridge object the new one's contents, but keep its settings and hooks."""
    for name in _USER_SETTINGS:
        if getattr(old.cfg, name, None) != getattr(new.cfg, name, None):
            setattr(new.cfg, name, getattr(old.cfg, name))
    new_points = new.hook_dict
    for name, point in old.hook_dict.items():
        if name in new_points:
            vars(new_points[name]).update({key: vars(point)[key] for key in _HOOK_ATTRIBUTES})
    old.__dict__ = new.__dict__
    # In TransformerLens 4 the config has a weak reference to its bridge.
    if hasattr(old.cfg, "_bridge_ref"):
        object.__setattr__(old.cfg, "_bridge_ref", weakref.ref(old))
