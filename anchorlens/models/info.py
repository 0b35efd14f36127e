"""Questions about a model that is already loaded."""

import hashlib
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapters.base import Adapter
from anchorlens.models.adapters.bridge import BridgeAdapter
from anchorlens.models.adapters.checks import BIDIRECTIONAL
from anchorlens.models.adapters.hooked import HookedAdapter
from anchorlens.models.bridging.peft_layers import adapter_scales, has_derived_weights
from anchorlens.models.loading import as_model
from anchorlens.models.modules import Model, all_submodules, is_instance

# Saved runs and detectors hold fingerprints, so neither of these can change.
_SAMPLES_PER_WEIGHT, _FINGERPRINT_LENGTH = 256, 16


def adapt(model: Model) -> Adapter:
    """Returns the `Adapter` for `model`, which is a TransformerLens, transformers or PEFT model.

    Raises:
        AnchorlensError: If it is none of those, or is not one stack of causal blocks.

    Example:
        >>> adapter = al.models.adapt(model)
        >>> adapter.n_layers, adapter.n_heads("z"), adapter.width("resid_pre")
        (12, 12, 768)
    """
    model = as_model(model)
    if is_instance(model, "TransformerBridge"):
        return BridgeAdapter(model)
    # Such a model would attend to padding, and edits to edges look only backwards.
    if model.cfg.attention_dir != "causal":
        raise AnchorlensError(BIDIRECTIONAL)
    return HookedAdapter(model)


@dataclass(frozen=True)
class ModelInfo:
    """A model's name and shape, as `describe` returns them.

    Attributes:
        name: The name or folder that it was loaded from.
        n_layers: The number of layers.
        n_heads: The number of query heads in a layer.
        n_kv_heads: The number of key-value heads, which is smaller under grouped attention.
        d_model: The width of the residual stream.
        d_vocab: The number of token embeddings.
        n_ctx: The most tokens that a row may have.
        dtype: The dtype of the activations, such as "float32".
        kind: "bridge" for a `TransformerBridge`, and "hooked" for a `HookedTransformer`.

    Example:
        >>> info = al.models.describe(model)
        >>> info.n_heads, info.n_kv_heads, info.n_ctx
        (12, 12, 1024)
    """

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
    """Returns the name and shape of `model`.

    Example:
        >>> al.models.describe(model)
        ModelInfo(name='gpt2', n_layers=12, n_heads=12, n_kv_heads=12, d_model=768, ...)
    """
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
    """Returns a short hash of the weights of `model`.

    It differs between models, and between ways of processing their weights. It reads only a few
    hundred values of each weight, so it is quick. It is the same on any device.

    Example:
        >>> al.models.fingerprint(model) == al.models.fingerprint(al.load_model("gpt2"))
        True
    """
    from accelerate.utils import align_module_device

    digests = set()
    for module in all_submodules(as_model(model)):
        digests |= set(map(_digest, adapter_scales(module)))
        # Weights that were merged with a PEFT adapter round differently on each device. They are
        # left out, since the weights that they were computed from are hashed.
        if module._parameters and not has_derived_weights(module):
            with align_module_device(module):
                # A bias of zeros is no bias, and TransformerLens 3.9 adds one that 4.x does not.
                own = [w for w in module.parameters(recurse=False) if w.ndim > 1 or w.any()]
                digests |= set(map(_digest, own))
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:_FINGERPRINT_LENGTH]


def _digest(weight: torch.Tensor) -> bytes:
    """The hash of evenly spaced elements of a tensor."""
    sample = weight.detach()[_sampled_places(weight.shape)]
    return hashlib.sha256(sample.cpu().float().numpy().tobytes()).digest()


@cache
def _sampled_places(shape: torch.Size) -> tuple[torch.Tensor, ...]:
    steps = torch.arange(_SAMPLES_PER_WEIGHT, device="cpu")
    places = steps * max(shape.numel() - 1, 0) // (_SAMPLES_PER_WEIGHT - 1)
    return torch.unravel_index(places, shape) if shape else ()


def input_device(model: Model) -> torch.device:
    """The device on which a model takes its tokens; the CPU for a model without weights."""
    device = adapt(model).device
    return torch.device("cpu") if device.type == "meta" else device


def tokenizer_of(model: Model) -> Any:
    """Returns the Hugging Face tokenizer of `model`.

    Raises:
        AnchorlensError: If the model has none.

    Example:
        >>> al.models.tokenizer_of(model).tokenize("Hello world")
        ['Hello', 'Ġworld']
    """
    tokenizer = as_model(model, refresh=False).tokenizer
    if tokenizer is None:
        raise AnchorlensError(
            "This model has no tokenizer. Make a Batch from your own tokens, or wrap a "
            "transformers model with anchorlens.load_model(model, tokenizer=tokenizer)."
        )
    return tokenizer


def bos_tokens(model: Model, text: str) -> list[int]:
    """Returns the tokens that TransformerLens would put before a plain `text` for `model`.

    That is the BOS token, unless the model uses none or the text already starts with it.

    Example:
        >>> al.models.bos_tokens(model, "Hello"), al.models.bos_tokens(model, "<|endoftext|>Hello")
        ([50256], [])
    """
    tokenizer = tokenizer_of(model)
    wanted = as_model(model, refresh=False).cfg.default_prepend_bos and tokenizer.bos_token
    return [tokenizer.bos_token_id] if wanted and not text.startswith(tokenizer.bos_token) else []
