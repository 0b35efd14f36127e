"""Loading a model, and one interface to it whatever its TransformerLens version and class."""

# This is the only package that knows TransformerLens's versions, model classes and hook names.
#
#   loading.py          `load_model`, step by step. Start here.
#   checkpoints/        From a name or folder to a transformers model and its tokenizer.
#   bridging/           From a transformers or PEFT model to a `TransformerBridge`.
#   adapters/           From a TransformerLens model to the `Adapter` that the engine calls.
#   info.py             Questions about a loaded model: its adapter, shape, hash and tokenizer.
#   chat_templates.py   Rendering a tokenizer's chat template, and reading its end of turn.
#   modules.py          Helpers for torch modules that all of these use.

# The names that are imported "as" themselves are for the rest of the package, not for users.
from anchorlens.models.adapters.base import Adapter, Attention, BlockRunner, Hook
from anchorlens.models.adapters.checks import check_causal as check_causal
from anchorlens.models.adapters.checks import check_edges as check_edges
from anchorlens.models.adapters.checks import check_left_padding as check_left_padding
from anchorlens.models.adapters.checks import token_site as token_site
from anchorlens.models.checkpoints.placement import default_device, default_dtype
from anchorlens.models.info import ModelInfo, adapt, bos_tokens, describe, fingerprint, tokenizer_of
from anchorlens.models.info import input_device as input_device
from anchorlens.models.loading import load_config, load_empty, load_model, load_tokenizer
from anchorlens.models.modules import Model

__all__ = [
    "Adapter",
    "Attention",
    "BlockRunner",
    "Hook",
    "Model",
    "ModelInfo",
    "adapt",
    "bos_tokens",
    "default_device",
    "default_dtype",
    "describe",
    "fingerprint",
    "load_config",
    "load_empty",
    "load_model",
    "load_tokenizer",
    "tokenizer_of",
]
