"""Lets the bridge read weights that have a PEFT adapter, such as LoRA, on them.

The bridge calls most layers, but it reads the weights of some: it splits fused projections, and
offers matrices such as `W_O`. The `weight` of a PEFT layer is the base model's, so those reads
would miss the adapter. Each PEFT layer is therefore replaced by one whose `weight` is the merged
one. This is done to a copy of the model, never to the user's own modules.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from anchorlens.errors import AnchorlensError
from anchorlens.models.bridging.copying import ModuleCopier
from anchorlens.models.modules import Model, is_instance

# These methods choose their weights for each input, or replace attention.
_UNMERGEABLE_METHODS = ("XLORA", "POLY", "ADAPTION_PROMPT")
# The attributes in which `adapter_scales` and `has_derived_weights` find their answers.
_SCALES, _DERIVED = "_active_scales", "_derived_from_adapter"


def check_method(config: Any) -> None:
    """Refuse a kind of adapter that is not a fixed change to the model's weights."""
    method = config.peft_type.value
    if config.is_prompt_learning:
        reason = f"{method} adds virtual tokens, which anchors and edits cannot address"
    elif getattr(config, "alora_invocation_tokens", None):
        reason = "activated LoRA applies to some tokens only"
    elif method in _UNMERGEABLE_METHODS or getattr(config, "arrow_config", None):
        reason = f"this {method} adapter is not a fixed change to the weights"
    else:
        return
    raise AnchorlensError(
        f"Cannot reproduce this PEFT model: {reason}. Use an adapter that can be merged, such as "
        "LoRA, DoRA or IA3."
    )


def is_peft_layer(module: nn.Module) -> bool:
    """Whether PEFT has put a module in the place of one of the model's own."""
    return is_instance(module, "BaseTunerLayer", "AuxiliaryTrainingWrapper")


def layer_state(layer: Any) -> str:
    """What decides a PEFT layer's output, apart from its weights."""
    names = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")
    return repr([vars(layer).get(name) for name in names])


@torch.no_grad()
def unmerge_disabled_adapters(model: nn.Module) -> None:
    """Unmerge them in private weights. PEFT would do it on the next call, in the shared ones."""
    layers: list[Any] = list(model.modules())
    for layer in layers:
        if is_instance(layer, "BaseTunerLayer") and layer.disable_adapters and layer.merged:
            _unshare_weights(layer.get_base_layer())
            layer.unmerge()


def replace_layers(model: Any) -> dict[nn.Module, nn.Module]:
    """Replace every PEFT layer in a model. Returns each layer's replacement."""
    replaced: dict[nn.Module, nn.Module] = {}

    def visit(parent: nn.Module) -> None:
        for name, child in parent._modules.items():
            if child is not None and is_peft_layer(child):
                parent._modules[name] = replaced[child] = _replacement(child)
            elif child is not None:
                visit(child)

    visit(model)
    # The weights of these two are read in every call, so they are merged once and kept.
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if isinstance(layer, AdaptedLayer):
            layer._buffers["weight"] = _merged(layer.layer).weight.detach()
            layer._non_persistent_buffers_set.add("weight")
    return replaced


def mark_adapted_bridge(bridge: Model, added: Iterable[nn.Module]) -> None:
    """Mark the modules that a bridge made from merged weights, and forbid processing weights."""

    def refuse(*_: Any, **__: Any) -> None:
        raise AnchorlensError(
            "TransformerLens cannot fold or centre weights that have an adapter on them. Wrap the "
            "PEFT model's merge_and_unload() for that."
        )

    bridge.__dict__.update(enable_compatibility_mode=refuse, process_weights=refuse)
    for module in added:
        vars(module)[_DERIVED] = True


def has_derived_weights(module: nn.Module) -> bool:
    """Whether the bridge computed a module's weights from those of an adapted layer."""
    return _DERIVED in vars(module)


def adapter_scales(module: nn.Module) -> list[Tensor]:
    """The factors by which a PEFT layer that `replace_layers` kept multiplies its adapters."""
    return [torch.tensor(float(factor)) for factor in vars(module).get(_SCALES, ())]


class AdaptedLayer(nn.Module):
    """Runs a PEFT layer, and computes the merged `weight` and `bias` when they are read."""

    layer: Any

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """The PEFT layer's own output."""
        return self.layer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        stored = name in self._buffers or name in self._parameters
        if name in ("weight", "bias") and not stored and name in vars(self)["_merged_names"]:
            return _LazyMergedWeight(self.layer, name)
        return super().__getattr__(name)


class _LazyMergedWeight(Tensor):
    """A merged weight that is computed when its values are used.

    The bridge looks at the dtype of some weights in every pass, which must not cost a merge.
    """

    merge: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layer: Any, name: str) -> "_LazyMergedWeight":
        base = getattr(layer.get_base_layer(), name)
        weight = cls._make_wrapper_subclass(cls, base.shape, dtype=base.dtype, device=base.device)
        weight.merge = cache(lambda: getattr(_merged(layer), name).detach())
        return weight

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda weight: weight.merge(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _replacement(layer: Any) -> nn.Module:
    """The module that computes what a PEFT layer does now, and shows the weights for that."""
    if not is_peft_layer(layer):
        return layer
    if is_instance(layer, "TrainableTokensWrapper"):
        return _replacement(layer.token_adapter)
    if is_instance(layer, "ModulesToSaveWrapper"):
        saved = [name for name in layer.active_adapters if name in layer.modules_to_save]
        in_use = saved and not layer.disable_adapters
        return _replacement(layer.modules_to_save[saved[0]] if in_use else layer.original_module)
    base, active = layer.get_base_layer(), layer.active_adapters
    if layer.disable_adapters or layer.merged or not set(active) & layer._get_available_adapters():
        return base
    _drop_inactive_adapters(layer)
    weights = list(base.parameters())
    # The bridge refuses to read quantised weights, so it can only call such a layer.
    if not weights or any(map(_is_quantised, weights)):
        return layer
    if is_instance(base, "Linear", "Conv1D", "Embedding"):
        return _adapted_layer(layer)
    return _merged(layer)


def _drop_inactive_adapters(layer: Any) -> None:
    """Adapters that are switched off must not count in the model's fingerprint."""
    active = layer.active_adapters
    for attribute in (*layer.adapter_layer_names, *layer.other_param_names):
        if isinstance(table := getattr(layer, attribute, None), nn.ModuleDict | nn.ParameterDict):
            for name in set(table) - set(active):
                del table[name]
    scaling = vars(layer).get("scaling", {})
    vars(layer)[_SCALES] = [factor for name, factor in scaling.items() if name in active]


def _is_quantised(weight: Tensor) -> bool:
    return type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.itemsize < 2


def _adapted_layer(layer: Any) -> AdaptedLayer:
    """An `AdaptedLayer` with the base layer's class and settings, such as `in_features`."""
    base = layer.get_base_layer()
    adapted = object.__new__(_adapted_class(type(base)))  # type: ignore[arg-type]
    nn.Module.__init__(adapted)
    settings = {k: v for k, v in vars(base).items() if not k.startswith("_") and k != "forward"}
    absent = {name: None for name, weight in base._parameters.items() if weight is None}
    vars(adapted).update(settings | absent, _merged_names=set(base._parameters) - set(absent))
    adapted.layer = layer
    return adapted


@cache
def _adapted_class(base: type) -> type[AdaptedLayer]:
    """The bridge tells the layout of a weight from its layer's class, so that class is kept."""
    return type(base.__name__, (AdaptedLayer, base), {})


@torch.no_grad()
def _merged(layer: nn.Module) -> Any:
    """A copy of a PEFT layer's base layer, with the active adapters merged into it."""
    merged = ModuleCopier()(layer)
    _unshare_weights(merged.get_base_layer())
    while is_peft_layer(merged):
        merged.merge()
        merged = merged.base_layer
    return merged


def _unshare_weights(module: nn.Module) -> None:
    """Give a copied module weights that it may change, also if they were offloaded."""
    from accelerate.hooks import remove_hook_from_module
    from accelerate.utils import align_module_device

    with align_module_device(module):
        weights = {
            name: nn.Parameter(weight.detach().clone(), weight.requires_grad)
            for name, weight in module.named_parameters(recurse=False)
        }
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        remove_hook_from_module(module)
    module._parameters.update(weights)
