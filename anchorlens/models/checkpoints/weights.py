"""Builds a checkpoint's transformers model, with its weights or without them."""

import warnings
from pathlib import Path
from typing import Any

import torch

from anchorlens.errors import AnchorlensError, reraised_as
from anchorlens.models.bridging.build import architecture_of, text_model
from anchorlens.models.bridging.peft_layers import check_method
from anchorlens.models.checkpoints.files import ADAPTER_CONFIG, Checkpoint
from anchorlens.models.checkpoints.placement import Placement
from anchorlens.models.checkpoints.sizes import count_parameters, quantisation

_ADAPTER_WEIGHTS = "adapter_model.safetensors"


def empty_module(checkpoint: Checkpoint) -> Any:
    """The model on the meta device, from its config. A family that cannot run is refused."""
    from transformers.initialization import no_init_weights

    config = checkpoint.config()
    if checkpoint.base:
        check_method(_adapter_config(checkpoint))
    with checkpoint.explained(), torch.device("meta"), no_init_weights():
        module = _auto_class(checkpoint, config).from_config(
            config, attn_implementation="eager", trust_remote_code=checkpoint.trust_remote_code
        )
    module.tie_weights()
    architecture_of(text_model(module), checkpoint.name)
    return module


def choose_dtype(module: Any, placement: Placement) -> torch.dtype:
    """The default dtype for the model that `empty_module` gave."""
    # The GPU kernels for quantised weights work in 16 bits.
    quantised = quantisation(module.config)
    return placement.default_dtype(None if quantised else count_parameters(module))


def read_module(checkpoint: Checkpoint, placement: Placement, dtype: torch.dtype) -> Any:
    """The model with its weights. For a PEFT adapter, it is the `PeftModel` on its base model."""
    source, config = checkpoint.base or checkpoint, checkpoint.config()
    adapter = _adapter_weights(checkpoint) if checkpoint.base else None
    # An adapter that was trained on a whole text-and-image model uses that model's module names.
    with_images = adapter is not None and any("language_model." in n for n in _shapes(adapter))
    auto = _auto_class(checkpoint, config, with_images)
    with source.explained():
        module, report = auto.from_pretrained(
            source.name,
            config=config,
            dtype=dtype,
            attn_implementation="eager",
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **placement.options,
            **source.options,
        )
    _check_complete(source, module, report)
    # transformers itself applies an adapter that lies beside the weights of its base.
    if adapter is None or source == checkpoint:
        return module
    return _with_adapter(module, checkpoint, adapter, placement)


def _auto_class(checkpoint: Checkpoint, config: Any, with_images: bool = False) -> Any:
    import transformers as hf

    remote = getattr(config, "auto_map", None) or {}
    causal = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote
    if type(config) in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (with_images or not causal):
        return hf.AutoModelForImageTextToText
    if causal:
        return hf.AutoModelForCausalLM
    raise AnchorlensError(
        f"{checkpoint.name} is a {config.model_type} model, which cannot be built as a causal "
        "language model. Choose a decoder, such as a Llama, Qwen, Gemma or GPT-2."
    )


def _check_complete(source: Checkpoint, module: Any, report: dict[str, Any]) -> None:
    """Refuse a model whose text depends on weights that transformers has filled at random."""
    absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    # A text-and-image model may lack the weights that only images need.
    if absent and module.config.get_text_config() is not module.config:
        parts = (module.get_decoder(), module.get_output_embeddings())
        needed = {id(w) for part in parts for w in part.state_dict(keep_vars=True).values()}
        weights = module.state_dict(keep_vars=True)
        absent = {name for name in absent if name not in weights or id(weights[name]) in needed}
    if absent:
        raise AnchorlensError(
            f"{source.name} lacks {len(absent)} of the weights that its config describes, or has "
            f"them in another shape, such as {min(absent)}. They would be random. Download it "
            "again, or save the whole model, with its language-model head."
        )


def _adapter_config(checkpoint: Checkpoint) -> Any:
    try:
        from peft import PeftConfig
    except ImportError:
        raise AnchorlensError(
            f"{checkpoint.name} holds a PEFT adapter. To load it, run `pip install peft`."
        ) from None
    with checkpoint.explained():
        return PeftConfig.from_peft_type(**checkpoint.read_json(ADAPTER_CONFIG))


def _adapter_weights(checkpoint: Checkpoint) -> Path:
    if path := checkpoint.file(_ADAPTER_WEIGHTS):
        return path
    raise AnchorlensError(
        f"{checkpoint.name} has no {_ADAPTER_WEIGHTS}, and only safetensors files are read. Save "
        "the adapter with save_pretrained(folder, safe_serialization=True)."
    )


def _shapes(path: Path) -> dict[str, list[int]]:
    from safetensors import safe_open

    with Checkpoint(str(path.parent)).explained(), safe_open(path, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def _with_adapter(module: Any, checkpoint: Checkpoint, weights: Path, placement: Placement) -> Any:
    from peft import PeftModel

    # An adapter that was trained with added tokens holds the larger embedding matrix.
    embedding = module.get_input_embeddings()
    path = next(name for name, part in module.named_modules() if part is embedding)
    for name, shape in _shapes(weights).items():
        resized = name.endswith((f"{path}.weight", f"{path}.base_layer.weight"))
        if resized and shape[0] != embedding.num_embeddings:
            module.resize_token_embeddings(shape[0], mean_resizing=False)
    options = {name: value for name, value in placement.options.items() if value}
    problem = (
        f"The adapter in {checkpoint.name} is incomplete, or was trained on another model than "
        f"{module.name_or_path}"
    )
    with (
        reraised_as(problem, UserWarning, RuntimeError),
        checkpoint.explained(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return PeftModel.from_pretrained(module, str(weights.parent), torch_device="cpu", **options)
