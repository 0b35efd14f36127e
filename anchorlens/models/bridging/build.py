"""Wraps a transformers model in a `TransformerBridge`. This modifies the model and tokenizer."""

from contextlib import suppress
from typing import Any

import torch

from anchorlens.errors import AnchorlensError, reraised_as
from anchorlens.models.modules import Model


def build_bridge(module: Any, tokenizer: Any, name: str) -> Model:
    """The bridge around a model and a tokenizer that nobody else uses."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    architecture = architecture_of(module, name)
    with (
        # TransformerLens has separate code for each family, which can fail in any way.
        reraised_as(f"TransformerLens cannot wrap {name}, a {architecture}", Exception),
        # The bridge makes random layers before it fills them, which would advance the user's seed.
        torch.random.fork_rng(devices=[]),
    ):
        if tokenizer is not None:
            _prevent_reload(tokenizer)
        return build_bridge_from_module(
            module, architecture, hf_config=module.config, tokenizer=tokenizer, model_name=name
        ).eval()


def build_empty_bridge(module: Any, tokenizer: Any, name: str) -> Model:
    """The bridge around a model on the meta device."""
    from unittest.mock import patch

    from accelerate import init_empty_weights
    from transformer_lens.utilities import quantization

    why_unreadable = quantization.unreadable_weight_reason

    def unless_meta(weight: Any) -> str | None:
        return None if getattr(weight, "is_meta", False) else why_unreadable(weight)

    # TransformerLens reads some scalar buffers, such as RecurrentGemma's embedding scale. Any value
    # will do, since this model never runs.
    for part in module.modules():
        for key, buffer in part._buffers.items():
            if buffer is not None and buffer.ndim == 0:
                part._buffers[key] = torch.ones_like(buffer, device="cpu")

    with (
        # TransformerLens refuses to split a fused projection that has no values. Shapes suffice.
        patch.object(quantization, "unreadable_weight_reason", unless_meta),
        # Only new parameters go to the meta device. Some families compute constants with tensors.
        init_empty_weights(include_buffers=False),
    ):
        return build_bridge(module, tokenizer, name)


def _prevent_reload(tokenizer: Any) -> None:
    """Make a tokenizer add its BOS token. TransformerLens would load it again by name for that."""
    adds = tokenizer.init_kwargs.get("add_bos_token", getattr(tokenizer, "add_bos_token", False))
    if tokenizer.bos_token is not None and not adds:
        # The tokenizers library cannot prepend a token that holds a colon.
        with suppress(ValueError):
            tokenizer.add_bos_token = True
    tokenizer.init_kwargs |= {"name_or_path": tokenizer.name_or_path, "add_bos_token": True}


def architecture_of(module: Any, name: str) -> str:
    """The name under which TransformerLens knows a model's class. Any other model is refused."""
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory

    kind = type(module)
    generates = module.can_generate() and module.get_output_embeddings() is not None
    if not generates or getattr(module.config, "is_encoder_decoder", False):
        raise AnchorlensError(
            f"{name} is a {kind.__name__}, which is not a causal language model with its head. "
            "Load a decoder, such as a Llama, Qwen, Gemma or GPT-2, with AutoModelForCausalLM."
        )
    ArchitectureAdapterFactory.discover_entry_points()
    for parent in kind.__mro__:
        if parent.__name__ in ArchitectureAdapterFactory._adapters:
            return parent.__name__
    raise AnchorlensError(
        f"{name} is a {kind.__name__}, and the installed TransformerLens does not support that "
        "family. Upgrade transformer-lens, or choose a model such as a Llama, Qwen, Gemma or GPT-2."
    )


def text_model(module: Any) -> Any:
    """The causal language model inside a text-and-image model, made of the same modules.

    Any other model comes back as it is. So does one that transformers itself treats as a causal
    language model, such as Gemma 3.
    """
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as CAUSAL

    config, text = module.config, module.config.get_text_config()
    if text is config or type(text) not in CAUSAL or module.get_output_embeddings() is None:
        return module
    if type(config) in CAUSAL and isinstance(module, CAUSAL[type(config)]):
        return module
    kind = CAUSAL[type(text)]
    inner = next((part for part in module.modules() if isinstance(part, kind)), None)
    if inner is None:
        with torch.device("meta"):
            inner = kind(text)
        setattr(inner, inner.base_model_prefix, module.get_decoder())
        inner.set_output_embeddings(module.get_output_embeddings())
        if hasattr(module, "_hf_hook"):
            add_hook_to_module(inner, AlignDevicesHook(io_same_device=True))
    inner.generation_config = module.generation_config
    return inner
