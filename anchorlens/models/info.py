"""Facts about a model that is already loaded."""

import hashlib
from dataclasses import dataclass
from typing import Any, Literal

import torch

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapter import Adapter, Model
from anchorlens.models.bridge import BridgeAdapter
from anchorlens.models.held import as_model
from anchorlens.models.hooked import HookedAdapter
from anchorlens.models.lora import scales
from anchorlens.models.mirroring import DERIVED
from anchorlens.models.sharing import is_instance


def adapt(model: Model) -> Adapter:
    """The adapter for a model's class."""
    model = as_model(model)
    if is_instance(model, "TransformerBridge"):
        return BridgeAdapter(model)
    # It would attend to padding, and edits to edges look only backwards.
    if model.cfg.attention_dir != "causal":
        raise AnchorlensError("This model's attention is bidirectional; it must be causal.")
    return HookedAdapter(model)


@dataclass(frozen=True)
class ModelInfo:
    """A model's name and shape."""

    name: str
    n_layers: int
    n_heads: int
    n_kv_heads: int
    d_model: int
    d_vocab: int
    n_ctx: int
    dtype: str
    kind: Literal["bridge", "hooked"]


def describe(model: Model) -> ModelInfo:
    """The name and shape of a model of either class."""
    adapter = adapt(model)
    cfg = adapter.cfg
    return ModelInfo(
        name=cfg.model_name,
        n_layers=cfg.n_layers,
        n_heads=cfg.n_heads,
        n_kv_heads=adapter.n_heads("k") or cfg.n_heads,
        d_model=cfg.d_model,
        d_vocab=cfg.d_vocab,
        n_ctx=cfg.n_ctx,
        dtype=str(adapter.embedding.dtype).removeprefix("torch."),
        kind="bridge" if isinstance(adapter, BridgeAdapter) else "hooked",
    )


def fingerprint(model: Model) -> str:
    """A short hash that differs between models, and between ways of processing their weights.

    It reads a few hundred values of every weight, so it is quick, and the same on any device.
    """
    from accelerate.utils import align_module_device

    digests = set()
    for module in as_model(model).modules():
        digests |= set(map(_digest, scales(module)))
        # Weights merged with an adapter round differently by device, and their sources count.
        if module._parameters and DERIVED not in vars(module):
            with align_module_device(module):
                # A bias of zeros is no bias, and TransformerLens 3.9 adds one that 4.x does not.
                own = [w for w in module.parameters(recurse=False) if w.ndim > 1 or w.any()]
                digests |= set(map(_digest, own))
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def _digest(weight: torch.Tensor) -> bytes:
    places = torch.arange(256, device=weight.device) * max(weight.numel() - 1, 0) // 255
    sample = weight.detach()[torch.unravel_index(places, weight.shape)] if weight.ndim else weight
    return hashlib.sha256(sample.detach().cpu().float().numpy().tobytes()).digest()


def input_device(model: Model) -> torch.device:
    """Where a model's forward pass takes its tokens; the CPU for a model without weights."""
    device = adapt(model).device
    return torch.device("cpu") if device.type == "meta" else device


def tokenizer_of(model: Model) -> Any:
    """The model's Hugging Face tokenizer."""
    tokenizer = as_model(model, refresh=False).tokenizer
    if tokenizer is None:
        raise AnchorlensError(
            "This model has no tokenizer. Make a Batch from your own tokens, or wrap a "
            "transformers model with anchorlens.load_model(model, tokenizer=tokenizer)."
        )
    return tokenizer


def bos_tokens(model: Model, text: str) -> list[int]:
    """The token that TransformerLens would put before a plain text, unless the text has it."""
    tokenizer = tokenizer_of(model)
    wanted = as_model(model, refresh=False).cfg.default_prepend_bos and tokenizer.bos_token
    return [tokenizer.bos_token_id] if wanted and not text.startswith(tokenizer.bos_token) else []
