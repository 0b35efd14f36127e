"""Builds a bridge on a model's own weights, and leaves the model untouched.

1. Copy the modules, sharing their weights, with eager attention and without the user's hooks.
2. Replace PEFT's layers, take the text model out of a text-and-image one, and build the bridge.
3. Run the bridge and a second, unmodified copy on a few tokens, and refuse if the logits differ.
4. Put the user's hooks on the copy, and refuse those on modules that the bridge does not call.
5. List the modules whose weights the bridge had to copy, so that changes to them can be noticed.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from anchorlens.errors import AnchorlensError, reraised_as
from anchorlens.models.bridging import peft_layers
from anchorlens.models.bridging.build import architecture_of, build_bridge, text_model
from anchorlens.models.bridging.copying import ModuleCopier, copy_user_hooks, user_hooks
from anchorlens.models.bridging.peft_layers import AdaptedLayer, is_peft_layer
from anchorlens.models.modules import Model, is_instance

# The tokens on which the logits are compared. Any distinct ids would serve.
_TEST_TOKENS = range(11, 300, 37)
# The logits may differ by this many rounding steps of their spread, but never by less than the
# fixed share. Storing a logit rounds it once more on each side, in proportion to its own size.
_ROUNDING_STEPS, _LEAST_TOLERANCE, _FINAL_ROUNDING_STEPS = 16, 2e-3, 2


def language_model(model: nn.Module) -> Any:
    """The transformers model inside a PEFT model, or the model itself."""
    return next(module for module in model.modules() if is_instance(module, "PreTrainedModel"))


@torch.inference_mode(False)
def bridge_on_shared_weights(
    model: nn.Module, tokenizer: Any, name: str
) -> tuple[Model, set[nn.Module]]:
    """The bridge for a transformers or PEFT model, and the modules whose weights it had to copy.

    The bridge modifies the tokenizer.
    """
    _check_copyable(model, name)
    copies = _eager_copies(model)

    inner = language_model(copies[model])
    architecture_of(text_model(inner), name)
    replacements = peft_layers.replace_layers(inner)
    counterparts = {module: replacements.get(copy, copy) for module, copy in copies.items()}
    before = set(inner.modules())
    bridge = build_bridge(text_model(inner), tokenizer, name)
    added = [module for module in bridge.modules() if module not in before and module._parameters]
    if any(isinstance(module, AdaptedLayer) for module in before):
        peft_layers.mark_adapted_bridge(bridge, added)

    references = _eager_copies(model)
    reference = references[model]
    expected, needed = _test_run(reference, references.values(), language_model(reference), name)
    modules = {*bridge.modules(), *bridge.original_model.modules()}
    found, called = _test_run(bridge, modules, bridge.original_model, name)
    _check_same_logits(found, expected, name)

    # The model calls these modules, but the bridge does their work itself.
    bypassed = {m for m in copies if references[m] in needed and counterparts[m] not in called}
    _transfer_user_hooks(model, counterparts, bypassed, called)
    return bridge, _unshared_modules(model, counterparts, bypassed, added)


def _check_copyable(model: nn.Module, name: str) -> None:
    for config in getattr(model, "peft_config", {}).values():
        peft_layers.check_method(config)
    for path, module in model.named_modules():
        forward = vars(module).get("_original_forward", vars(module).get("forward"))
        # A copy of any other function would still run the original's submodules.
        bound = forward is None or isinstance(forward, MethodType) or "_hf_hook" in vars(module)
        if not bound and module._modules and "_orig_mod" not in module._modules:
            raise AnchorlensError(
                f"The forward method of {path or name} has been replaced, so edits would not reach "
                "its layers. Restore it, and use a forward hook in its place."
            )


def _eager_copies(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Copy a model, with eager attention. Returns the copy of it and of each of its modules."""
    copier = ModuleCopier()
    copy = copier(model)
    for module in copier.copies.values():
        if is_instance(module, "PreTrainedModel"):
            module.config._attn_implementation = "eager"  # type: ignore[union-attr]
    peft_layers.unmerge_disabled_adapters(copy)
    return copier.copies


@torch.no_grad()
def _test_run(
    model: nn.Module, modules: Iterable[nn.Module], inner: Any, name: str
) -> tuple[Float[Tensor, "pos vocab"], set[nn.Module]]:
    """The logits for a few tokens, and which of `modules` were called for them."""
    embedding, called = inner.get_input_embeddings().weight, set[nn.Module]()
    tokens = torch.tensor([_TEST_TOKENS]) % len(embedding)
    # A model with parts that we do not know can fail in any way.
    with ExitStack() as stack, reraised_as(f"Cannot run a copy of {name}", Exception):
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(lambda m, _: called.add(m)))
        output = model(tokens if embedding.is_meta else tokens.to(embedding.device))
        logits = output if isinstance(output, Tensor) else output[0]
        return logits[0].cpu().to(embedding.dtype), called


def _check_same_logits(
    found: Float[Tensor, "pos vocab"], expected: Float[Tensor, "pos vocab"], name: str
) -> None:
    eps = torch.finfo(expected.dtype).eps
    found, expected = found.float().nan_to_num(), expected.float().nan_to_num()
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    allowed = max(_LEAST_TOLERANCE, _ROUNDING_STEPS * eps) * spread
    allowed += _FINAL_ROUNDING_STEPS * eps * expected.norm(dim=-1)
    # The median over tokens, because rounding can send one token to another expert.
    if ((found - expected).norm(dim=-1) - allowed).median() > 0:
        raise AnchorlensError(
            f"TransformerLens does not reproduce {name}: the logits differ by up to "
            f"{(found - expected).abs().max():.2g}. It does not run some part of this model, such "
            "as a replaced layer. If it has an adapter, pass model.merge_and_unload()."
        )


def _transfer_user_hooks(
    model: nn.Module,
    counterparts: dict[nn.Module, nn.Module],
    bypassed: set[nn.Module],
    called: set[nn.Module],
) -> None:
    wrappers = {module._modules.get("_original_component"): module for module in called}
    for path, module in model.named_modules():
        if not user_hooks(module):
            continue
        target = counterparts.get(module)
        if module in bypassed:
            # A norm's hook goes on the bridge's wrapper around it. Attention has a wrapper too, but
            # a hook there would run after the site attn_out, which would then miss its effect.
            target = None if module._modules else wrappers.get(target)
        if target is None:
            raise AnchorlensError(
                f"The model has a hook on {path or 'itself'}. TransformerLens does not "
                "call that module, so the hook would not fire. Remove it, or move it to a block, "
                "an MLP's or attention's output projection, or a norm."
            )
        copy_user_hooks(module, target)


def _unshared_modules(
    model: nn.Module,
    counterparts: dict[nn.Module, nn.Module],
    bypassed: set[nn.Module],
    added: list[nn.Module],
) -> set[nn.Module]:
    """The model's modules of whose weights the bridge holds a copy."""
    storages = {_storage(weight) for weight in model.parameters()}

    def own_weights(module: nn.Module) -> list[nn.Parameter]:
        return [weight for weight in module.parameters() if _storage(weight) not in storages]

    unshared = set()
    # The bridge splits a fused projection into new layers, which may or may not be views of it.
    if any(weight.ndim > 1 for module in added for weight in own_weights(module)):
        unshared = {module for module in bypassed if is_instance(module, "Linear", "Conv1D")}
    for module in filter(is_peft_layer, counterparts):
        layer = counterparts[module]
        keeps_merged = isinstance(layer, AdaptedLayer) and "weight" in layer._buffers
        if module in bypassed or keeps_merged or own_weights(layer):
            unshared.add(module)
    return unshared


def _storage(weight: Tensor) -> int:
    """The address of a weight's memory. A quantised weight is always shared, and counts as 0."""
    return weight.untyped_storage().data_ptr() if type(weight) is nn.Parameter else 0
