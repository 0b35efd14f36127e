"""Loading a model, with defaults that suit the hardware and errors that say what to do."""

import os
from pathlib import Path
from typing import Any

import torch

from anchorlens.arguments import flag
from anchorlens.errors import AnchorlensError
from anchorlens.models.adapter import Model
from anchorlens.models.checkpoints import choose_dtype, empty_module, read_module
from anchorlens.models.held import find_tokenizer, follow, is_held_model, is_lens_model
from anchorlens.models.hub import Checkpoint
from anchorlens.models.mirroring import mirror
from anchorlens.models.placement import Placement, check_dtype, default_device
from anchorlens.models.sharing import uncompiled
from anchorlens.models.vocabulary import own_tokenizer, read_tokenizer
from anchorlens.models.wrapping import build_bridge, build_empty_bridge, text_model


def load_model(
    name_or_folder: str | Path | torch.nn.Module,
    *,
    tokenizer: Any = None,
    device: str | int | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | dict[str, Any] | None = None,
    max_memory: dict[Any, Any] | None = None,
    offload_folder: str | Path | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a Hugging Face model as a plain `TransformerBridge`, with its weights unprocessed.

    Args:
        name_or_folder: A name on the hub, or a folder with safetensors weights or a PEFT adapter.
            It may also be a transformers or PEFT model that you hold. The bridge then shares its
            weights and follows later changes to it, and your model is not modified.
        tokenizer: A tokenizer, which is copied, or its name or folder. By default the model's own.
        device: By default CUDA, else an Apple GPU, else the CPU. A number means that CUDA device.
        dtype: By default fp32. A model that would then take over 60% of its GPUs' memory gets
            bf16, or fp16 on a GPU that has no bf16.
        device_map: Spreads the model over devices instead, as in transformers.
        max_memory: Limits for an automatic `device_map`.
        offload_folder: Where `device_map` may put weights on disk.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Whether to run code that comes with the model.

    Raises:
        AnchorlensError: If weights or the tokenizer are missing, or TransformerLens cannot
            reproduce the model.
    """
    trust_remote_code = flag(trust_remote_code, "trust_remote_code")
    places = {
        "device": device,
        "device_map": device_map,
        "max_memory": max_memory,
        "offload_folder": offload_folder,
    }
    if is_lens_model(name_or_folder):
        raise AnchorlensError(
            "This is already a TransformerLens model. Use it as it is, without load_model."
        )
    if isinstance(name_or_folder, torch.nn.Module) and is_held_model(name_or_folder):
        given = places | {"dtype": dtype, "revision": revision}
        if unusable := [name for name, value in given.items() if value is not None]:
            raise AnchorlensError(
                f"{unusable[0]} does not apply to a model that you hold, since its weights are "
                "shared as they are. Leave it out. To move or cast the model, call model.to(...)."
            )
        held = uncompiled(name_or_folder)
        if tokenizer is None:
            return follow(held, find_tokenizer(held, trust_remote_code))
        return follow(held, _given_tokenizer(tokenizer, trust_remote_code))

    checkpoint = Checkpoint.of(name_or_folder, revision, trust_remote_code)
    placement = Placement.of(**places)
    placement.check_gpus()
    dtype = None if dtype is None else check_dtype(dtype)
    # Whatever can be refused without the weights is refused before they are downloaded.
    empty = empty_module(checkpoint)
    if tokenizer is None:
        tokenizer = read_tokenizer(checkpoint)
    else:
        tokenizer = _given_tokenizer(tokenizer, trust_remote_code)
    module = read_module(checkpoint, placement, dtype or choose_dtype(empty, placement))
    if checkpoint.base or text_model(empty) is not empty:
        return mirror(module, tokenizer, checkpoint.name).bridge
    return build_bridge(module, tokenizer, checkpoint.name)


def load_empty(
    name_or_folder: str | Path,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    with_tokenizer: bool = True,
) -> Model:
    """The bridge that `load_model` would give, with its tokenizer, but on the meta device.

    No weights are downloaded or read, so it shows the model's shape and sites but cannot run. For
    a PEFT adapter it has the layers of the base model.

    Raises:
        AnchorlensError: If TransformerLens does not support the model's family.
    """
    checkpoint = Checkpoint.of(name_or_folder, revision, trust_remote_code)
    whole, tokenizer = (
        empty_module(checkpoint),
        read_tokenizer(checkpoint) if with_tokenizer else None,
    )
    module = text_model(whole.to(choose_dtype(whole, Placement(default_device()))))
    if settings := (checkpoint.base or checkpoint).read_json("generation_config.json"):
        module.generation_config = type(module.generation_config).from_dict(settings)
    return build_empty_bridge(module, tokenizer, checkpoint.name)


def load_config(
    name_or_folder: str | Path, *, revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """A model's Hugging Face config, without its weights. A PEFT adapter has its base model's."""
    return Checkpoint.of(name_or_folder, revision, trust_remote_code).config()


def load_tokenizer(
    name_or_folder: str | Path, *, revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """A model's Hugging Face tokenizer, without its weights."""
    return read_tokenizer(Checkpoint.of(name_or_folder, revision, trust_remote_code))


def _given_tokenizer(tokenizer: Any, trust_remote_code: bool) -> Any:
    if isinstance(tokenizer, str | os.PathLike):
        return read_tokenizer(Checkpoint.of(tokenizer, None, trust_remote_code))
    return own_tokenizer(tokenizer)
