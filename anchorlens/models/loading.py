"""Loading a model, with defaults that suit the hardware and errors that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapter import Model

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def default_device() -> torch.device:
    """CUDA if there is one, else an Apple GPU, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def default_dtype(device: str | torch.device) -> torch.dtype:
    """bf16 on a CUDA device that has it, where large models live; otherwise fp32."""
    on_cuda = torch.device(device).type == "cuda"
    return torch.bfloat16 if on_cuda and torch.cuda.is_bf16_supported() else torch.float32


def load_model(
    name_or_folder: str | Path,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | dict[str, Any] | None = None,
    max_memory: dict[Any, Any] | None = None,
    offload_folder: str | Path | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a Hugging Face model as a plain `TransformerBridge`, with its weights unprocessed.

    Args:
        name_or_folder: A name on the hub, or a folder with a config and safetensors weights.
        device: By default CUDA, else an Apple GPU, else the CPU.
        dtype: By default bf16 on CUDA, and fp32 elsewhere.
        device_map: Spreads the model over devices instead, as in transformers.
        max_memory: Limits for `device_map`.
        offload_folder: Where `device_map` may put weights on disk.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Whether to run code that comes with the model.
    """
    name = str(name_or_folder)
    if device is not None and device_map is not None:
        raise AnchorlensError("Give either device or device_map, not both.")
    device = check_device(device or default_device())
    if isinstance(dtype, str) and dtype not in _DTYPES:
        raise AnchorlensError(f"Unknown dtype {dtype!r}. Choose from {', '.join(_DTYPES)}.")
    dtype = _DTYPES[dtype] if isinstance(dtype, str) else dtype or default_dtype(device)
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    config = load_config(name, **source)

    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformers import AutoModelForCausalLM

    with _explained(name):
        module = AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            device_map=device_map or device,
            max_memory=max_memory,
            offload_folder=offload_folder,
            attn_implementation="eager",
            use_safetensors=True,
            **source,
        )
        return build_bridge_from_module(
            module,
            type(module).__name__,
            hf_config=module.config,
            tokenizer=load_tokenizer(name, **source),
            model_name=name,
        ).eval()


def load_config(
    name_or_folder: str | Path, *, revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """A model's Hugging Face config, without its weights."""
    from transformers import AutoConfig

    with _explained(name := str(name_or_folder)):
        return AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )


def load_tokenizer(
    name_or_folder: str | Path, *, revision: str | None = None, trust_remote_code: bool = False
) -> Any:
    """A model's Hugging Face tokenizer, without its weights."""
    from transformers import AutoTokenizer

    with _explained(name := str(name_or_folder)):
        return AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )


def check_device(name: str | torch.device) -> torch.device:
    """The device of that name, if this machine has it."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise AnchorlensError(
            f"Cannot use the device {str(name)!r}: {_first_line(error)}"
        ) from None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except AnchorlensError:
        raise
    except (OSError, ValueError) as error:
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            advice = (
                f"it is gated. Accept its licence at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        elif Path(name).is_dir() or isinstance(error, ValueError) or "safetensors" in str(error):
            advice = _first_line(error)
        else:
            advice = (
                "it is not a folder, and the Hugging Face hub did not give it. Check the name "
                "(such as HuggingFaceTB/SmolLM2-135M-Instruct) and your connection. If it is "
                "gated or private, run `hf auth login` or set HF_TOKEN."
            )
        raise AnchorlensError(f"Cannot load the model {name!r}: {advice}") from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300]
