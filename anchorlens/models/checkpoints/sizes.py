"""How much memory a model's weights take, from its modules and its config alone."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from anchorlens.models.modules import is_instance

# The keys under which quantisation methods list the modules that they leave alone.
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers")
# bitsandbytes keeps one fp32 scale for 64 weights, or an 8-bit one under double quantisation.
_BITSANDBYTES_BLOCK = 64
# MXFP4 keeps one 8-bit scale for 32 weights.
_MXFP4_BLOCK = 32
# Most other methods keep their scales in half precision.
_SCALE_BITS = 16
# The guess for an unknown method. Too low a figure never refuses a model that would fit.
_FEWEST_BITS = 2


def count_parameters(module: nn.Module) -> int:
    """The number of weights. Tied weights count once."""
    return sum(weight.numel() for weight in module.parameters())


def quantisation(config: Any) -> dict[str, Any]:
    """How a checkpoint is quantised. It is empty for one that is not."""
    found = getattr(config, "quantization_config", None)
    found = found or getattr(config.get_text_config(), "quantization_config", None) or {}
    return found if isinstance(found, dict) else found.to_dict()


def weight_bytes(module: Any, dtype: torch.dtype) -> float:
    """The size of a model's weights, with those that its checkpoint leaves unquantised in `dtype`.

    Args:
        module: The transformers model as its config builds it, so without quantised layers.
        dtype: The dtype that it is loaded in.
    """
    scheme, head, total = quantisation(module.config), module.get_output_embeddings(), 0.0
    skipped = [pattern for key in _SKIP_LISTS for pattern in scheme.get(key) or ()]
    for name, weight in module.named_parameters():
        owner = module.get_submodule(name.rpartition(".")[0])
        name = name.removesuffix(".weight")
        linear = isinstance(owner, nn.Linear) or is_instance(owner, "Conv1D")
        matrix = (linear and weight.ndim == 2) or ("experts" in name and weight.ndim == 3)
        left_out = _matches(name, skipped) or (owner is head and not scheme.get("lm_head"))
        bits = (
            _bits_per_weight(scheme, name, weight) if scheme and matrix and not left_out else None
        )
        total += weight.numel() * (bits / 8 if bits else dtype.itemsize)
    return total


def _bits_per_weight(scheme: dict[str, Any], name: str, weight: torch.Tensor) -> float | None:
    """The bits for each weight of a matrix, with its share of the scales; `None` if unquantised."""
    method = scheme.get("quant_method", "bitsandbytes")
    method = str(getattr(method, "value", method)).lower()
    if method == "bitsandbytes":
        # It replaces linear layers only, and experts that are stored as one tensor are not those.
        if weight.ndim > 2:
            return None
        if scheme.get("load_in_4bit") or scheme.get("_load_in_4bit"):
            return 4 + (8 if scheme.get("bnb_4bit_use_double_quant") else 32) / _BITSANDBYTES_BLOCK
        return 8
    if method == "mxfp4":
        return 4 + 8 / _MXFP4_BLOCK if "experts" in name else None
    if "fp8" in method or method == "eetq":
        return 8
    if method == "compressed-tensors":
        for group in (scheme.get("config_groups") or {}).values():
            targets, stored = group.get("targets", ()), group.get("weights")
            if stored and ("Linear" in targets or _matches(name, targets)):
                return stored["num_bits"] + _SCALE_BITS / _group_size(stored, weight)
        return None
    # GPTQ, AWQ and their relatives keep a 16-bit scale and a zero point for each group.
    if bits := scheme.get("bits") or scheme.get("w_bit"):
        return bits + (_SCALE_BITS + bits) / _group_size(scheme, weight)
    # HQQ, Quanto and torchao give their width in a nested setting, such as "int4".
    named = re.search(r"(?:nbits\W+|int|float)([2348])(?!\d)", str(scheme), re.IGNORECASE)
    return int(named[1]) if named else _FEWEST_BITS


def _group_size(scheme: dict[str, Any], weight: torch.Tensor) -> int:
    size = scheme.get("group_size") or scheme.get("q_group_size") or -1
    return size if size > 0 else weight.shape[-1]


def _matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a module is named by a regular expression after "re:", or by part of its path."""
    return any(
        re.match(pattern[3:], name)
        if pattern.startswith("re:")
        else fnmatchcase(f".{name}.", f"*.{pattern}.*")
        for pattern in patterns
    )
