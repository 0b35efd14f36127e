"""Which devices a model's weights go to, and in which dtype."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from anchorlens.arguments import instance, integer, number, one_of
from anchorlens.errors import AnchorlensError, reraised_as
from anchorlens.models.adapters.precision import BF16_CAPABILITY

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
# The most of the GPUs' memory that fp32 weights may take. The rest is for activations and caches.
_FP32_SHARE = 0.6
# A smaller limit than this many bytes was surely meant in gigabytes.
_LEAST_MEMORY_LIMIT = 1024


def default_device() -> torch.device:
    """Returns the current CUDA device if there is one, else an Apple GPU, else the CPU.

    Example:
        >>> al.models.default_device().type in ("cuda", "mps", "cpu")
        True
    """
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def default_dtype(device: str | int | torch.device, parameters: int | None = None) -> torch.dtype:
    """The dtype that `load_model` chooses.

    Args:
        device: The device for the model.
        parameters: The model's number of parameters. If it is left out, the model counts as large.

    Returns:
        fp32, unless the device is a CUDA device and fp32 weights would take over 60% of its memory.
        Then it is bf16 if the GPU has that, and otherwise fp16.

    Example:
        >>> al.models.default_dtype("cpu", parameters=8_000_000_000)
        torch.float32
    """
    count = None if parameters is None else integer(parameters, "parameters", least=0)
    return Placement(parse_device(device)).default_dtype(count)


def parse_device(name: Any) -> torch.device:
    """The device of that name, which this machine may lack. A number means that CUDA device."""
    if not isinstance(name, str | torch.device) or str(name).isdigit():
        index = int(name) if isinstance(name, str) else name
        name = f"cuda:{integer(index, 'A device that is not given by name', least=0)}"
    with reraised_as(f"Cannot use the device {str(name)!r}", RuntimeError):
        device = torch.device(name)
    if device.type == "meta":
        raise AnchorlensError(
            "The meta device holds no weights. Use anchorlens.models.load_empty for such a model."
        )
    return device


def check_device(name: Any) -> torch.device:
    """As `parse_device`, but refuses a device that this machine lacks."""
    device = parse_device(name)
    problem = f"Cannot use the device {str(device)!r}"
    with reraised_as(problem, RuntimeError, AssertionError, ImportError):
        return torch.empty(0, device=device).device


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
    """Where the weights go: one `device`, or else a `device_map` with its limits."""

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
            device_map = {module: _accelerate_device(place) for module, place in device_map.items()}
        if offload_folder is not None:
            if not isinstance(offload_folder, str | os.PathLike):
                raise AnchorlensError(f"offload_folder must be a path, not {offload_folder!r:.80}.")
            offload_folder = os.path.expanduser(offload_folder)
        return cls(
            None, device_map, _memory_limits(max_memory) if max_memory else None, offload_folder
        )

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
        places: Iterable[Any]
        if self.device is not None:
            places = [self.device.index or 0] if self.device.type == "cuda" else []
        elif isinstance(self.device_map, dict):
            places = self.device_map.values()
        else:
            places = limits or range(torch.cuda.device_count())
        memory = {}
        for index in sorted({place for place in places if isinstance(place, int)}):
            if self._has_gpu(index):
                total = torch.cuda.get_device_properties(index).total_memory
                memory[index] = min(total, limits.get(index, total))
            else:
                memory[index] = limits.get(index, 0)
        return memory

    def _has_gpu(self, index: int) -> bool:
        """A dry run may plan a device map for GPUs that this machine lacks."""
        return self.device is not None or index < torch.cuda.device_count()

    def check_gpus(self) -> None:
        """Refuse a device map that counts on a GPU which this machine lacks."""
        if self.device is None:
            for index in self.gpus():
                check_device(index)

    def default_dtype(self, parameters: int | None) -> torch.dtype:
        """fp32 where it leaves room to work, and otherwise a 16-bit dtype that every GPU has."""
        if parameters is None and self.device is not None and self.device.type == "cuda":
            return _half_dtype([self.device.index])
        gpus = self.gpus()
        room = _FP32_SHARE * sum(gpus.values())
        if not gpus or (parameters is not None and parameters * torch.float32.itemsize <= room):
            return torch.float32
        return _half_dtype(filter(self._has_gpu, gpus))


def _half_dtype(gpus: Iterable[int]) -> torch.dtype:
    native = all(torch.cuda.get_device_capability(index)[0] >= BF16_CAPABILITY for index in gpus)
    return torch.bfloat16 if native else torch.float16


def _accelerate_device(given: Any) -> int | str:
    """A device as accelerate names it: the number of a GPU, or a word such as "cpu"."""
    if given == "disk":
        return given
    device = parse_device(given)
    return device.index or 0 if device.type == "cuda" else device.type


def _memory_limits(max_memory: Any) -> dict[int | str, int]:
    """`max_memory` in bytes, with the devices named as accelerate names them."""
    from accelerate.utils import convert_file_size_to_int

    example = 'Write max_memory={0: "70GiB", "cpu": "200GiB"}.'
    limits = {}
    for place, size in instance(max_memory, "max_memory", Mapping, example).items():  # type: ignore[type-abstract]
        try:
            count = convert_file_size_to_int(size) if isinstance(size, str) else size
        except ValueError:
            raise AnchorlensError(f"{size!r} is not an amount of memory. {example}") from None
        count = number(count, f"max_memory[{place!r}]", least=0)
        if 0 < count < _LEAST_MEMORY_LIMIT:
            raise AnchorlensError(f"max_memory counts bytes, so {size!r} holds nothing. {example}")
        limits[_accelerate_device(place)] = int(count)
    return limits
