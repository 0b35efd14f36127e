"""Which devices a model's weights go to, and in which dtype."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from anchorlens.arguments import instance, integer, number, one_of
from anchorlens.errors import AnchorlensError
from anchorlens.models.hub import first_line

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
# The most of the GPUs' memory that fp32 weights may take. The rest is for activations and caches.
_FP32_SHARE = 0.6


def default_device() -> torch.device:
    """CUDA if there is one, else an Apple GPU, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def default_dtype(device: str | int | torch.device, parameters: int | None = None) -> torch.dtype:
    """The dtype for a model on a device.

    It is fp32, except on a CUDA device for a model that is too large for that or whose number of
    `parameters` is not given. Then it is bf16 if the GPU has it, and otherwise fp16.
    """
    count = None if parameters is None else integer(parameters, "parameters", least=0)
    return Placement(_device(device)).default_dtype(count)


def check_device(name: Any) -> torch.device:
    """The device of that name, if this machine has it. A number means that CUDA device."""
    device = _device(name)
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise _unusable(device, error) from None


def _unusable(name: Any, error: Exception) -> AnchorlensError:
    return AnchorlensError(f"Cannot use the device {str(name)!r}: {first_line(error)}")


def _device(name: Any) -> torch.device:
    if not isinstance(name, str | torch.device) or str(name).isdigit():
        index = int(name) if isinstance(name, str) else name
        name = f"cuda:{integer(index, 'A device that is not given by name', least=0)}"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise _unusable(name, error) from None
    if device.type == "meta":
        raise AnchorlensError(
            "The meta device holds no weights. Use anchorlens.models.load_empty for such a model."
        )
    return device


def check_dtype(dtype: Any) -> torch.dtype:
    """A floating-point dtype that models run in, from itself or its name."""
    if isinstance(dtype, torch.dtype):
        if dtype not in (*_DTYPES.values(), torch.float64):
            raise AnchorlensError(
                f"A model cannot run in {dtype}. Choose from {', '.join(_DTYPES)}. For smaller "
                "weights, load a quantised checkpoint and leave dtype out."
            )
        return dtype
    return _DTYPES[one_of(dtype, "dtype", _DTYPES)]


@dataclass(frozen=True)
class Placement:
    """One device, or a device map with its limits."""

    device: torch.device | None
    device_map: str | dict[str, Any] | None = None
    max_memory: dict[int | str, int] | None = None
    offload_folder: str | None = None

    @classmethod
    def of(cls, device: Any, device_map: Any, max_memory: Any, offload_folder: Any) -> "Placement":
        """Check the arguments of `load_model` that have these names."""
        if device is not None and device_map is not None:
            raise AnchorlensError("Give either device or device_map, not both.")
        if device in _STRATEGIES:
            raise AnchorlensError(f"{device!r} is not a device. Write device_map={device!r}.")
        if max_memory and device_map not in _STRATEGIES:
            raise AnchorlensError(
                'max_memory limits an automatic device map. Give device_map="auto" with it.'
            )
        if device_map not in _STRATEGIES and not isinstance(device_map, Mapping):
            if offload_folder is not None:
                raise AnchorlensError(
                    'offload_folder serves a device map. Give device_map="auto" with it.'
                )
            # transformers also takes one device as a device map.
            given = device if device_map is None else device_map
            return cls(check_device(default_device() if given is None else given))
        if isinstance(device_map, Mapping):
            if not device_map:
                raise AnchorlensError('device_map is empty. Write device_map="auto", or omit it.')
            device_map = {module: _place(place) for module, place in device_map.items()}
        if offload_folder is not None:
            if not isinstance(offload_folder, str | os.PathLike):
                raise AnchorlensError(f"offload_folder must be a path, not {offload_folder!r:.80}.")
            offload_folder = os.path.expanduser(offload_folder)
        return cls(None, device_map, _limits(max_memory) if max_memory else None, offload_folder)

    @property
    def options(self) -> dict[str, Any]:
        """The arguments for `from_pretrained`."""
        return {
            "device_map": self.device_map or self.device,
            "max_memory": self.max_memory and dict(self.max_memory),
            "offload_folder": self.offload_folder,
        }

    def gpus(self) -> dict[int, int]:
        """The bytes that may be used on each CUDA device.

        This is total memory and not free memory, so that a resumed run gets the same dtype.
        """
        limits = self.max_memory or {}
        places: Any = limits or range(torch.cuda.device_count())
        if self.device is not None:
            places = [self.device.index or 0] if self.device.type == "cuda" else []
        elif isinstance(self.device_map, dict):
            places = self.device_map.values()
        indices = sorted({place for place in places if isinstance(place, int)})
        rooms = {}
        for index in indices:
            # A dry run may plan for GPUs that this machine lacks, and then their limits count.
            present = self.device is not None or index < torch.cuda.device_count()
            total = torch.cuda.get_device_properties(index).total_memory if present else None
            rooms[index] = min((n for n in (total, limits.get(index)) if n is not None), default=0)
        return rooms

    def check_gpus(self) -> None:
        """Refuse a device map that counts on a GPU which this machine lacks."""
        if self.device is None:
            for index in self.gpus():
                check_device(index)

    def default_dtype(self, parameters: int | None) -> torch.dtype:
        """fp32 where it leaves room to work, and otherwise a 16-bit dtype that every GPU has."""
        if parameters is None and self.device is not None and self.device.type == "cuda":
            return _half([self.device.index])
        gpus = self.gpus()
        fits = parameters is not None and 4 * parameters <= _FP32_SHARE * sum(gpus.values())
        if fits or not gpus:
            return torch.float32
        return _half([i for i in gpus if self.device is not None or i < torch.cuda.device_count()])


def _half(gpus: list[int]) -> torch.dtype:
    # torch.cuda.is_bf16_supported() also counts emulation, as on a T4 or V100.
    native = all(torch.cuda.get_device_capability(index)[0] >= 8 for index in gpus)
    return torch.bfloat16 if native else torch.float16


def _place(given: Any) -> int | str:
    """A device as accelerate names it: the number of a GPU, or a word such as "cpu"."""
    if given == "disk":
        return given
    device = _device(given)
    return device.index or 0 if device.type == "cuda" else device.type


def _limits(max_memory: Any) -> dict[int | str, int]:
    from accelerate.utils import convert_file_size_to_int

    example = 'Write max_memory={0: "70GiB", "cpu": "200GiB"}.'
    limits = {}
    for place, size in instance(max_memory, "max_memory", Mapping, example).items():  # type: ignore[type-abstract]
        try:
            count = convert_file_size_to_int(size) if isinstance(size, str) else size
        except ValueError:
            raise AnchorlensError(f"{size!r} is not an amount of memory. {example}") from None
        count = number(count, f"max_memory[{place!r}]", least=0)
        if 0 < count < 1024:
            raise AnchorlensError(f"max_memory counts bytes, so {size!r} holds nothing. {example}")
        limits[_place(place)] = int(count)
    return limits
