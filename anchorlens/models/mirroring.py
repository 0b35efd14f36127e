"""Building a bridge that computes what a model computes, on its weights, and leaves it untouched.

1. Copy the modules, sharing their weights, with eager attention and without the user's hooks.
2. Replace PEFT's layers, take the text model out of a text-and-image one, and build the bridge.
3. Run the bridge and a second, unmodified copy on a few tokens, and refuse if the logits differ.
4. Put the user's hooks on the copy, and refuse those on modules that the bridge does not call.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from anchorlens.errors import AnchorlensError
from anchorlens.models import lora
from anchorlens.models.adapter import Model
from anchorlens.models.hub import first_line
from anchorlens.models.sharing import SharedCopy, copy_user_hooks, is_instance, user_hooks
from anchorlens.models.wrapping import architecture_of, build_bridge, text_model

#: Marks a module whose weights the bridge worked out from an adapted layer's.
DERIVED = "_derived_from_adapter"


class Mirror(NamedTuple):
    """A bridge, and the original's modules whose weights it had to copy."""

    bridge: Model
    copied: list[nn.Module]


def language_model(model: nn.Module) -> Any:
    """The transformers model inside a PEFT model, or the model itself."""
    return next(part for part in model.modules() if is_instance(part, "PreTrainedModel"))


@torch.inference_mode(False)
def mirror(model: nn.Module, tokenizer: Any, name: str) -> Mirror:
    """The bridge for a transformers or PEFT model. It takes over the tokenizer."""
    _check_copyable(model, name)
    module, copies = _eager_copy(model)
    module = language_model(module)
    architecture_of(text_model(module), name)
    replaced = lora.replace_layers(module)
    before = set(module.modules())
    bridge = build_bridge(text_model(module), tokenizer, name)
    made = [part for part in bridge.modules() if part not in before and part._parameters]
    if any(isinstance(part, lora.Adapted) for part in before):
        for part in made:
            vars(part)[DERIVED] = True
        bridge.__dict__.update(
            dict.fromkeys(("enable_compatibility_mode", "process_weights"), _refuse)
        )

    reference, references = _eager_copy(model)
    expected, needed = _run(reference, references.values(), language_model(reference), name)
    parts = {*bridge.modules(), *bridge.original_model.modules()}
    found, called = _run(bridge, parts, bridge.original_model, name)
    _compare(found, expected, name)

    counterparts = {part: replaced.get(twin, twin) for part, twin in copies.items()}
    skipped = [p for p in copies if references[p] in needed and counterparts[p] not in called]
    _pass_on_hooks(model, counterparts, skipped, called)
    return Mirror(bridge, _copied(model, skipped, made, counterparts))


def _refuse(*_: Any, **__: Any) -> None:
    raise AnchorlensError(
        "TransformerLens cannot fold or centre weights that have an adapter on them. Wrap the PEFT "
        "model's merge_and_unload() for that."
    )


def _check_copyable(model: nn.Module, name: str) -> None:
    for config in getattr(model, "peft_config", {}).values():
        lora.check_method(config)
    for path, part in model.named_modules():
        forward = vars(part).get("_original_forward", vars(part).get("forward"))
        # A copy of any other function would still run the original's submodules.
        bound = forward is None or isinstance(forward, MethodType) or "_hf_hook" in vars(part)
        if not bound and part._modules and "_orig_mod" not in part._modules:
            raise AnchorlensError(
                f"The forward method of {path or name} has been replaced, so edits would not reach "
                "its layers. Restore it, and use a forward hook in its place."
            )


def _eager_copy(model: nn.Module) -> tuple[nn.Module, dict[nn.Module, nn.Module]]:
    copier = SharedCopy()
    twin = copier(model)
    for part in copier.modules.values():
        if is_instance(part, "PreTrainedModel"):
            part.config._attn_implementation = "eager"  # type: ignore[union-attr]
    with torch.no_grad():
        lora.undo_pending_merges(twin)
    return twin, copier.modules


@torch.no_grad()
def _run(
    model: nn.Module, parts: Iterable[nn.Module], inner: Any, name: str
) -> tuple[Float[Tensor, "pos vocab"], set[nn.Module]]:
    """The logits for a few tokens, and the modules that were called for them."""
    weight, called = inner.get_input_embeddings().weight, set[nn.Module]()
    tokens = (torch.arange(8)[None] * 37 + 11) % min(len(weight), 1000)
    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(part.register_forward_pre_hook(partial(_note, called)))
        try:
            output = model(tokens if weight.is_meta else tokens.to(weight.device))
            logits = output if isinstance(output, Tensor) else output[0]
            return logits[0].cpu().to(weight.dtype), called
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # A model with parts that we do not know can fail in any way.
            raise AnchorlensError(f"Cannot run a copy of {name}: {first_line(error)}") from error


def _note(called: set[nn.Module], module: nn.Module, _: Any) -> None:
    called.add(module)


def _compare(
    found: Float[Tensor, "pos vocab"], expected: Float[Tensor, "pos vocab"], name: str
) -> None:
    eps = torch.finfo(expected.dtype).eps
    found, expected = found.float().nan_to_num(), expected.float().nan_to_num()
    spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    allowed = max(2e-3, 16 * eps) * spread + 2 * eps * expected.norm(dim=-1)
    # The median, because rounding can send a token to another expert.
    if ((found - expected).norm(dim=-1) - allowed).median() > 0:
        raise AnchorlensError(
            f"TransformerLens does not reproduce {name}: the logits differ by up to "
            f"{(found - expected).abs().max():.2g}. It does not run some part of this model, such "
            "as a replaced layer. If it has an adapter, pass model.merge_and_unload()."
        )


def _pass_on_hooks(
    model: nn.Module,
    counterparts: dict[nn.Module, nn.Module],
    skipped: list[nn.Module],
    called: set[nn.Module],
) -> None:
    wrappers = {part._modules.get("_original_component"): part for part in called}
    for path, part in model.named_modules():
        if not user_hooks(part):
            continue
        target = counterparts.get(part)
        if part in skipped:
            # The bridge's own module stands in for a norm. For attention it does too, but a hook
            # there would come after the site attn_out, which would then miss its effect.
            target = None if part._modules else wrappers.get(target)
        if target is None:
            raise AnchorlensError(
                f"The model has a forward hook on {path or 'itself'}. TransformerLens does not "
                "call that module, so the hook would not fire. Remove it, or move it to a block, "
                "an MLP's or attention's output projection, or a norm."
            )
        copy_user_hooks(part, target)


def _copied(
    model: nn.Module,
    skipped: list[nn.Module],
    made: list[nn.Module],
    counterparts: dict[nn.Module, nn.Module],
) -> list[nn.Module]:
    shared = {_memory(weight) for weight in model.parameters()}
    split = any(w.ndim > 1 and _memory(w) not in shared for part in made for w in part.parameters())
    copied = [part for part in skipped if lora.is_peft_layer(part)]
    copied += [part for part in skipped if split and is_instance(part, "Linear", "Conv1D")]
    for part, twin in counterparts.items():
        if lora.is_peft_layer(part):
            kept = isinstance(twin, lora.Adapted) and "weight" in twin._buffers
            if kept or any(_memory(weight) not in shared for weight in twin.parameters()):
                copied.append(part)
    return list(dict.fromkeys(copied))


def _memory(weight: Tensor) -> int:
    return weight.untyped_storage().data_ptr() if type(weight) is nn.Parameter else 0
