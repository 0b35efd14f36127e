"""The only code that knows TransformerLens's versions, model classes and hook names."""

from anchorlens.models.adapter import Adapter, Attention, BlockRunner, Hook, Model
from anchorlens.models.bridge import BridgeAdapter
from anchorlens.models.held import as_model
from anchorlens.models.hooked import HookedAdapter
from anchorlens.models.info import (
    ModelInfo,
    adapt,
    bos_tokens,
    describe,
    fingerprint,
    input_device,
    tokenizer_of,
)
from anchorlens.models.loading import load_config, load_empty, load_model, load_tokenizer
from anchorlens.models.placement import default_device, default_dtype
from anchorlens.models.support import check_causal, check_edges, check_left_padding, token_site

__all__ = [
    "Adapter",
    "Attention",
    "BlockRunner",
    "BridgeAdapter",
    "Hook",
    "HookedAdapter",
    "Model",
    "ModelInfo",
    "adapt",
    "as_model",
    "bos_tokens",
    "check_causal",
    "check_edges",
    "check_left_padding",
    "default_device",
    "default_dtype",
    "describe",
    "fingerprint",
    "input_device",
    "load_config",
    "load_empty",
    "load_model",
    "load_tokenizer",
    "token_site",
    "tokenizer_of",
]
