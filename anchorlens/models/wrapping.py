"""Turning a transformers model into a `TransformerBridge`, which modifies that model."""

from typing import Any

import torch

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapter import Model
from anchorlens.models.hub import first_line
from anchorlens.models.vocabulary import prevent_reload


def build_bridge(module: Any, tokenizer: Any, name: str) -> Model:
    """The bridge around a model and a tokenizer that nobody else uses."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    architecture = architecture_of(module, name)
    try:
        # The bridge makes random layers before it fills them, which would advance the user's seed.
        with torch.random.fork_rng(devices=[]):
            return build_bridge_from_module(
                module,
                architecture,
                hf_config=module.config,
                tokenizer=None if tokenizer is None else prevent_reload(tokenizer),
                model_name=name,
            ).eval()
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # Each family has its own code there, which can fail in any way.
        raise AnchorlensError(
            f"TransformerLens cannot wrap {name}, a {architecture}: {first_line(error)}"
        ) from error


def build_empty_bridge(module: Any, tokenizer: Any, name: str) -> Model:
    """The bridge around a model on the meta device."""
    from unittest.mock import patch

    from transformer_lens.utilities import quantization

    reason = quantization.unreadable_weight_reason

    def unless_empty(weight: Any) -> str | None:
        return None if getattr(weight, "is_meta", False) else reason(weight)

    # TransformerLens will not split a fused projection that has no values, but shapes suffice here.
    with patch.object(quantization, "unreadable_weight_reason", unless_empty), torch.device("meta"):
        return build_bridge(module, tokenizer, name)


def architecture_of(module: Any, name: str) -> str:
    """The name under which TransformerLens knows a model's class."""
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
