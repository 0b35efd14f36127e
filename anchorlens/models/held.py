"""Bridges that follow a transformers or PEFT model which the user holds and goes on changing."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import MethodType
from typing import Any

from torch import nn

from anchorlens.errors import AnchorlensError
from anchorlens.models import lora
from anchorlens.models.adapter import Model, weight_checksum
from anchorlens.models.hub import Checkpoint
from anchorlens.models.mirroring import language_model, mirror
from anchorlens.models.sharing import is_instance, take_parameters, uncompiled, user_hooks
from anchorlens.models.vocabulary import read_tokenizer

# What a user may have set on a bridge, and expects to stay when it is built again.
_SETTINGS = (
    "default_prepend_bos",
    "use_attn_result",
    "use_split_qkv_input",
    "use_attn_in",
    "use_hook_mlp_in",
)
_HOOK_TABLES = ("_forward_hooks", "_backward_hooks", "fwd_hooks", "bwd_hooks")

_bridges: weakref.WeakKeyDictionary[nn.Module, Model] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def is_lens_model(model: Any) -> bool:
    """Whether this is a `TransformerBridge` or a `HookedTransformer`."""
    return is_instance(model, "TransformerBridge", "HookedTransformer")


def is_held_model(model: Any) -> bool:
    """Whether this is a transformers or PEFT model."""
    kinds = ("PreTrainedModel", "PeftModel", "PeftMixedModel", "BaseTuner")
    return isinstance(model, nn.Module) and is_instance(uncompiled(model), *kinds)


def as_model(model: Any, *, refresh: bool = True) -> Model:
    """A TransformerLens model as it is, or the bridge for a transformers or PEFT model.

    A model has one such bridge, which lives as long as the model does and follows its changes.
    The tokenizer is the one that goes with the model's name or folder, if there is one.

    Args:
        model: A model of any of those kinds.
        refresh: Whether to look for changes to the model, which takes about a millisecond.
            A caller that only wants the tokenizer need not.
    """
    if is_held_model(model):
        held = uncompiled(model)
        with _lock:
            if held not in _bridges:
                tokenizer = None
                with suppress(AnchorlensError):
                    tokenizer = find_tokenizer(held)
                _bridges[held] = _Follower(held, tokenizer, cached=True).bridge
                return _bridges[held]
            model = _bridges[held]
    elif not is_lens_model(model):
        raise AnchorlensError(
            "Expected a TransformerBridge, a HookedTransformer, or a transformers or PEFT model, "
            f"not a {type(model).__name__}. anchorlens.load_model(name) gives one."
        )
    if refresh and isinstance(follower := vars(model).get("forward"), _Follower):
        follower.refresh()
    return model


def find_tokenizer(model: nn.Module, trust_remote_code: bool = False) -> Any:
    """The tokenizer in the folder or repository that a model was loaded from."""
    inner = language_model(model)
    advice = "Wrap the model with its tokenizer: anchorlens.load_model(model, tokenizer=tokenizer)."
    if not (name := inner.config.name_or_path):
        raise AnchorlensError(f"This model has no name by which to find its tokenizer. {advice}")
    revision = getattr(inner.config, "_commit_hash", None)
    try:
        return read_tokenizer(Checkpoint(name, revision, trust_remote_code))
    except AnchorlensError as error:
        raise AnchorlensError(f"Found no tokenizer for {name}. {advice}") from error


def follow(model: nn.Module, tokenizer: Any) -> Model:
    """A new bridge for a model, which follows the model's changes."""
    return _Follower(model, tokenizer, cached=False).bridge


class _Follower:
    """Takes the place of a bridge's `forward`, and builds the bridge again if it is out of date.

    Shared weights need no help. But the model may be moved, gain a hook or switch adapters, and
    a few of the bridge's weights are copies.

    The user does not see a `cached` bridge, so it must hold neither the model nor, once the model
    has moved, the memory on the old device.
    """

    def __init__(self, model: nn.Module, tokenizer: Any, cached: bool) -> None:
        self.source: Callable[[], Any] = weakref.ref(model) if cached else lambda: model
        self.cached = cached
        self.bridge = self._build(model, tokenizer)
        self.state = _state(model, self.copied)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.refresh()
        return type(self.bridge).forward(self.bridge, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """A deep copy of the bridge has its own weights, and follows nothing."""
        return MethodType(type(self.bridge).forward, memo[id(self.bridge)])

    def refresh(self) -> None:
        """Bring the bridge up to date. It stays the same object, and keeps its hooks."""
        with _lock:
            model, old = self.source(), self.bridge
            if model is None or _state(model, self.copied) == self.state:
                return
            if getattr(old, "compatibility_mode", False):
                raise AnchorlensError(
                    "The model has changed since this bridge processed its weights. Wrap it again "
                    "with anchorlens.load_model."
                )
            new = self._build(model, old.tokenizer)
            for name in _SETTINGS:
                if getattr(old.cfg, name, None) != getattr(new.cfg, name, None):
                    setattr(new.cfg, name, getattr(old.cfg, name))
            points = new.hook_dict
            for name, point in old.hook_dict.items():
                if name in points:
                    vars(points[name]).update({key: vars(point)[key] for key in _HOOK_TABLES})
            old.__dict__ = new.__dict__
            # In TransformerLens 4 the config has a weak reference to its bridge.
            if hasattr(old.cfg, "_bridge_ref"):
                object.__setattr__(old.cfg, "_bridge_ref", weakref.ref(old))
            self.state = _state(model, self.copied)

    def _build(self, model: nn.Module, tokenizer: Any) -> Model:
        inner = language_model(model)
        bridge, copied = mirror(model, tokenizer, inner.config.name_or_path or type(inner).__name__)
        if self.cached:
            take_parameters(bridge.original_model, model)
        self.copied = weakref.WeakSet(copied)
        bridge.__dict__["forward"] = self
        return bridge


def _state(model: nn.Module, copied: "weakref.WeakSet[nn.Module]") -> list[Any]:
    """Everything about a model that its bridge depends on and does not share."""
    inner = language_model(model)
    state: list[Any] = [repr(vars(inner.config)), repr(vars(inner.config.get_text_config()))]
    state.append(repr(getattr(getattr(inner, "generation_config", None), "eos_token_id", None)))
    parts = [model]
    for part in parts:
        parts += [child for child in part._modules.values() if child is not None]
        state += [id(part), id(vars(part).get("forward"))]
        for tensor in (*part._parameters.values(), *part._buffers.values()):
            if tensor is not None:
                state.append((tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape))
        if part._forward_hooks or part._forward_pre_hooks:
            state += [key for _, key, _ in user_hooks(part)]
        if lora.is_peft_layer(part):
            state.append(lora.layer_state(part))
        if part in copied:
            state += map(weight_checksum, part.parameters())
    return state
