"""PEFT's layers, in a form that gives the bridge the adapted weights.

The bridge calls most layers, but reads the weights of others: it splits fused projections, and
offers matrices such as `W_O`. A PEFT layer shows the base model's `weight`, so those readers would
miss the adapter. Everything here works on a `SharedCopy`, never on the user's own modules.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from anchorlens.errors import AnchorlensError
from anchorlens.models.sharing import SharedCopy, is_instance

# These choose their weights for each input, or replace attention.
_NOT_WEIGHTS = ("XLORA", "POLY", "ADAPTION_PROMPT")
_SCALES = "_active_scales"


def check_method(config: Any) -> None:
    """Refuse a kind of adapter that is not a fixed change to the model's weights."""
    method = config.peft_type.value
    if config.is_prompt_learning:
        reason = f"{method} adds virtual tokens, which anchors and edits cannot address"
    elif getattr(config, "alora_invocation_tokens", None):
        reason = "activated LoRA applies to some tokens only"
    elif method in _NOT_WEIGHTS or getattr(config, "arrow_config", None):
        reason = f"this {method} adapter is not a fixed change to the weights"
    else:
        return
    raise AnchorlensError(
        f"Cannot reproduce this PEFT model: {reason}. Use an adapter that can be merged, such as "
        "LoRA, DoRA or IA3."
    )


def is_peft_layer(module: nn.Module) -> bool:
    """Whether PEFT has put a module in the place of one of the model's own."""
    return _is_peft_class(type(module))  # type: ignore[arg-type]


@cache
def _is_peft_class(kind: type) -> bool:
    return any(c.__name__ in ("BaseTunerLayer", "AuxiliaryTrainingWrapper") for c in kind.__mro__)


def layer_state(layer: Any) -> str:
    """What decides a PEFT layer's output, apart from its weights."""
    names = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")
    return repr([vars(layer).get(name) for name in names])


def undo_pending_merges(model: nn.Module) -> None:
    """Unmerge disabled adapters now. PEFT would on the next call, in the shared weights."""
    layers: list[Any] = list(model.modules())
    for layer in layers:
        if is_instance(layer, "BaseTunerLayer") and layer.disable_adapters and layer.merged:
            _own_weights(layer.get_base_layer())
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
    # These two are read all the time, so their merged weights are kept.
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if isinstance(layer, Adapted):
            layer._buffers["weight"] = _merged(layer.layer).weight.detach()
            layer._non_persistent_buffers_set.add("weight")
    return replaced


class Adapted(nn.Module):
    """Runs a PEFT layer, and works out the merged `weight` and `bias` when they are read."""

    layer: Any

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """The PEFT layer's own output."""
        return self.layer(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        stored = name in self._buffers or name in self._parameters
        if name in ("weight", "bias") and not stored and name in vars(self)["_merged_names"]:
            return _MergedOnUse(self.layer, name)
        return super().__getattr__(name)


class _MergedOnUse(Tensor):
    """A merged weight that is computed when its values are used.

    The bridge looks at the dtype of some weights in every pass, which must not cost a merge.
    """

    merge: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layer: Any, name: str) -> "_MergedOnUse":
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


def scales(module: nn.Module) -> list[Tensor]:
    """The factors by which a PEFT layer that `replace_layers` kept multiplies its adapters."""
    return [torch.tensor(float(factor)) for factor in vars(module).get(_SCALES, ())]


def _replacement(layer: Any) -> nn.Module:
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
    # Adapters that are switched off must not count in the fingerprint.
    for attribute in (*layer.adapter_layer_names, *layer.other_param_names):
        if isinstance(table := getattr(layer, attribute, None), nn.ModuleDict | nn.ParameterDict):
            for name in set(table) - set(active):
                del table[name]
    vars(layer)[_SCALES] = [s for n, s in vars(layer).get("scaling", {}).items() if n in active]
    weights = list(base.parameters())
    if not all(
        type(w) is nn.Parameter and w.is_floating_point() and w.itemsize > 1 for w in weights
    ):
        # The bridge refuses to read quantised weights, so it can only call this layer.
        return layer
    if not weights or not is_instance(base, "Linear", "Conv1D", "Embedding"):
        return _merged(layer) if weights else layer
    adapted = object.__new__(_adapted_class(type(base)))  # type: ignore[arg-type]
    nn.Module.__init__(adapted)
    public = {k: v for k, v in vars(base).items() if not k.startswith("_") and k != "forward"}
    present = {name for name, weight in base._parameters.items() if weight is not None}
    vars(adapted).update(public | dict.fromkeys(set(base._parameters) - present))
    vars(adapted)["_merged_names"] = present
    adapted.layer = layer
    return adapted


@cache
def _adapted_class(base: type) -> type[Adapted]:
    """The bridge tells the layout of a weight from its layer's class, so that class is kept."""
    return type(base.__name__, (Adapted, base), {})


@torch.no_grad()
def _merged(layer: nn.Module) -> Any:
    """A copy of a PEFT layer's base layer, with the active adapters merged into it."""
    twin = SharedCopy()(layer)
    _own_weights(twin.get_base_layer())
    while is_peft_layer(twin):
        twin.merge()
        twin = twin.base_layer
    return twin


def _own_weights(module: nn.Module) -> None:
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
