"""From whatever the user passes to a TransformerLens model.

`load_model` opens a checkpoint in these steps. The weights are downloaded only in step 4, so
whatever can be refused without them is refused first.

1. Check the arguments that name the checkpoint and its devices (`checkpoints.files`, `.placement`).
2. Build the model from its config, without weights. This refuses a family that TransformerLens
   does not support, and gives the size that decides the default dtype (`checkpoints.weights`).
3. Read the tokenizer (`checkpoints.tokenizer`).
4. Read the weights, and any PEFT adapter (`checkpoints.weights`).
5. Wrap the model in a `TransformerBridge` (`bridging`).

A model that the user holds needs only steps 3 and 5. Its bridge shares its weights, and is rebuilt
when the model changes (`bridging.syncing`).
"""

import os
from contextlib import suppress
from pathlib import Path
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from anchorlens.arguments import flag
from anchorlens.errors import AnchorlensError
from anchorlens.models.bridging.build import build_bridge, build_empty_bridge, text_model
from anchorlens.models.bridging.shared_weights import bridge_on_shared_weights, language_model
from anchorlens.models.bridging.syncing import SyncedForward
from anchorlens.models.checkpoints.files import Checkpoint
from anchorlens.models.checkpoints.placement import Placement, check_dtype, default_device
from anchorlens.models.checkpoints.tokenizer import copy_tokenizer, read_tokenizer
from anchorlens.models.checkpoints.weights import choose_dtype, empty_module, read_module
from anchorlens.models.modules import Model, is_hf_model, is_lens_model, unwrap

# The bridge of each transformers or PEFT model that was passed to a call without `load_model`.
_bridges: WeakKeyDictionary[nn.Module, Model] = WeakKeyDictionary()
_bridges_lock = RLock()


def load_model(
    name_or_folder: str | Path | nn.Module,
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
    """Load a Hugging Face model for TransformerLens.

    Args:
        name_or_folder: A name on the hub, or a folder with safetensors weights or a PEFT adapter.
            It may also be a transformers or PEFT model that you hold. The bridge then shares its
            weights and follows later changes to it, and your model is not modified.
        tokenizer: A tokenizer, which is copied, or its name or folder. By default the model's own.
        device: By default CUDA, else an Apple GPU, else the CPU. A number means that CUDA device.
        dtype: By default fp32. A model that would then take over 60% of its GPUs' memory gets
            bf16, or fp16 on a GPU that has no bf16.
        device_map: Spreads the model over several devices, as in transformers. Omit `device`.
        max_memory: The most that an automatic `device_map` may put on each device.
        offload_folder: Where `device_map` may put weights on disk.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Whether to run code that comes with the model.

    Returns:
        A plain `TransformerBridge`. Its weights are neither folded nor centred.

    Raises:
        AnchorlensError: If weights or the tokenizer are missing, or TransformerLens cannot
            reproduce the model.

    Example:
        >>> gpt2 = al.load_model("gpt2", device="cpu")
        >>> gpt2.cfg.n_layers, gpt2.cfg.dtype
        (12, torch.float32)
    """
    trust_remote_code = flag(trust_remote_code, "trust_remote_code")
    devices = {
        "device": device,
        "device_map": device_map,
        "max_memory": max_memory,
        "offload_folder": offload_folder,
    }
    if is_lens_model(name_or_folder):
        raise AnchorlensError(
            "This is already a TransformerLens model. Use it as it is, without load_model."
        )
    if isinstance(name_or_folder, nn.Module) and is_hf_model(name_or_folder):
        given = devices | {"dtype": dtype, "revision": revision}
        if unusable := [name for name, value in given.items() if value is not None]:
            raise AnchorlensError(
                f"{unusable[0]} does not apply to a model that you hold, since its weights are "
                "shared as they are. Leave it out. To move or cast the model, call model.to(...)."
            )
        held = unwrap(name_or_folder)
        return SyncedForward(held, _tokenizer_for(held, tokenizer, trust_remote_code)).bridge

    checkpoint = Checkpoint.of(name_or_folder, revision, trust_remote_code)
    placement = Placement.of(**devices)
    placement.check_gpus()
    dtype = None if dtype is None else check_dtype(dtype)
    empty = empty_module(checkpoint)
    tokenizer = _tokenizer_for(checkpoint, tokenizer, trust_remote_code)
    module = read_module(checkpoint, placement, dtype or choose_dtype(empty, placement))
    # A PEFT or text-and-image model must be rearranged for the bridge, and the result checked.
    if checkpoint.base or text_model(empty) is not empty:
        return bridge_on_shared_weights(module, tokenizer, checkpoint.name)[0]
    return build_bridge(module, tokenizer, checkpoint.name)


def load_empty(
    name_or_folder: str | Path,
    *,
    revision: str | None = None,
    trust_remote_code: bool = False,
    with_tokenizer: bool = True,
) -> Model:
    """Load a model without its weights, which are neither downloaded nor read.

    Args:
        name_or_folder: A name on the hub, or a folder. A PEFT adapter gives its base model.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Whether to run code that comes with the model.
        with_tokenizer: Whether to load the tokenizer.

    Returns:
        The bridge that `load_model` would give, on the meta device. It shows the model's shape and
        sites and can encode prompts, but it cannot run.

    Raises:
        AnchorlensError: If TransformerLens does not support the model's family.

    Example:
        >>> empty = al.models.load_empty("gpt2")
        >>> al.models.describe(empty).n_layers, al.encode_text(empty, ["Hello"]).tokens.tolist()
        (12, [[50256, 15496]])
    """
    checkpoint = Checkpoint.of(name_or_folder, revision, trust_remote_code)
    whole = empty_module(checkpoint)
    tokenizer = read_tokenizer(checkpoint) if with_tokenizer else None
    module = text_model(whole.to(choose_dtype(whole, Placement(default_device()))))
    if settings := (checkpoint.base or checkpoint).read_json("generation_config.json"):
        module.generation_config = type(module.generation_config).from_dict(settings)
    return build_empty_bridge(module, tokenizer, checkpoint.name)


def load_config(
    name_or_folder: str | Path, *, revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """Returns a model's Hugging Face config. A PEFT adapter has its base model's.

    `name_or_folder`, `revision` and `trust_remote_code` are as for `load_model`.

    Raises:
        AnchorlensError: If the config cannot be found or read.

    Example:
        >>> al.models.load_config("gpt2").num_hidden_layers
        12
    """
    return Checkpoint.of(name_or_folder, revision, trust_remote_code).config()


def load_tokenizer(
    name_or_folder: str | Path, *, revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """Returns a model's Hugging Face tokenizer, and reads no weights.

    `name_or_folder`, `revision` and `trust_remote_code` are as for `load_model`.

    Raises:
        AnchorlensError: If the checkpoint cannot be found, or has no tokenizer files.

    Example:
        >>> al.models.load_tokenizer("gpt2").eos_token
        '<|endoftext|>'
    """
    return read_tokenizer(Checkpoint.of(name_or_folder, revision, trust_remote_code))


def as_model(model: Any, *, refresh: bool = True) -> Model:
    """A TransformerLens model as it is, or the bridge for a transformers or PEFT model.

    A model has one such bridge, which lives as long as the model does and follows its changes.
    The tokenizer is the one that goes with the model's name or folder, if there is one.

    Args:
        model: A model of any of those kinds.
        refresh: Whether to look for changes to the model, which takes about a millisecond.
            A caller that only wants the tokenizer need not.
    """
    if is_hf_model(model):
        held = unwrap(model)
        with _bridges_lock:
            if held not in _bridges:
                tokenizer = None
                with suppress(AnchorlensError):
                    tokenizer = _tokenizer_for(held)
                _bridges[held] = SyncedForward(held, tokenizer, weak=True).bridge
            model = _bridges[held]
    elif not is_lens_model(model):
        raise AnchorlensError(
            "Expected a TransformerBridge, a HookedTransformer, or a transformers or PEFT model, "
            f"not a {type(model).__name__}. anchorlens.load_model(name) gives one."
        )
    if refresh and isinstance(forward := vars(model).get("forward"), SyncedForward):
        forward.refresh()
    return model


def _tokenizer_for(
    source: Checkpoint | nn.Module, given: Any = None, trust_remote_code: bool = False
) -> Any:
    """The tokenizer that the user gave, or else the one that is stored with the model."""
    if isinstance(given, str | os.PathLike):
        return load_tokenizer(os.fspath(given), trust_remote_code=trust_remote_code)
    if given is not None:
        return copy_tokenizer(given)
    if isinstance(source, Checkpoint):
        return read_tokenizer(source)
    config = language_model(source).config
    advice = "Wrap the model with its tokenizer: anchorlens.load_model(model, tokenizer=tokenizer)."
    if not (name := config.name_or_path):
        raise AnchorlensError(f"This model has no name by which to find its tokenizer. {advice}")
    revision = getattr(config, "_commit_hash", None)
    try:
        return read_tokenizer(Checkpoint(name, revision, trust_remote_code))
    except AnchorlensError as error:
        raise AnchorlensError(f"Found no tokenizer for {name}. {advice}") from error
