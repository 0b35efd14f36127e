"""Reading activations a few layers at a time, so that they can stay on disk."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens.arguments import instance
from anchorlens.arrays import as_array
from anchorlens.errors import AnchorlensError
from anchorlens.readouts import Probes

# A CPU is fastest on a chunk that fits its cache, and a GPU on one that keeps it busy.
CPU_CHUNK_FLOATS = 2**21  # 8 MB
GPU_CHUNK_FLOATS = 2**26  # 256 MB


class Stored(Protocol):
    """Activations of shape `[example, layer, d]`, in memory or on disk.

    This is a protocol. Anything serves that has a `shape` and can be indexed as
    `activations[rows, layer_slice]`, where `rows` is an array of integers. Tensors, numpy arrays
    and memory maps all do.

    Example:
        >>> np.save("activations.npy", np.random.default_rng(0).normal(size=(40, 3, 8)))
        >>> on_disk = np.load("activations.npy", mmap_mode="r")
        >>> al.fit_probes(on_disk, np.arange(40) < 20).weight.shape
        torch.Size([3, 8])
    """

    @property
    def shape(self) -> Any: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def row_indices(activations: Stored, rows: ArrayLike | None) -> Int[np.ndarray, " row"]:
    """The indices that a mask or a list of rows selects; all of them by default."""
    if not hasattr(activations, "shape"):
        raise AnchorlensError(
            "Activations must be one tensor [example, layer, d], not a "
            f"{type(activations).__name__}. Take one from a dict; stack a list of layers on axis 1."
        )
    if len(activations.shape) != 3 or 0 in activations.shape[1:]:
        raise AnchorlensError(
            f"Activations must have the shape [example, layer, d], not {list(activations.shape)}."
        )
    all_rows = np.arange(examples := activations.shape[0])
    if rows is None:
        return all_rows
    chosen = as_array(rows, "rows")
    if chosen.ndim != 1:
        raise AnchorlensError(f"`rows` is a mask or a list of indices, not {rows!r:.80}.")
    if chosen.dtype != bool and len(chosen) == examples > 2 and set(chosen.tolist()) <= {0, 1}:
        raise AnchorlensError(
            "`rows` holds only 0 and 1, which would be read as indices. "
            "For a mask, pass booleans: `rows == 1`."
        )
    try:
        return all_rows[chosen]
    except IndexError as error:
        raise AnchorlensError(f"`rows` does not fit the {examples} examples: {error}.") from error


def layer_chunks(
    activations: Stored, rows: Int[np.ndarray, " row"], device: torch.device | str = "cpu"
) -> Iterator[tuple[slice, Float[Tensor, "layer row d"]]]:
    """Consecutive layers in fp32. A chunk has as many as fit the budget, and at least one."""
    _, layers, width = activations.shape
    budget = CPU_CHUNK_FLOATS if torch.device(device).type == "cpu" else GPU_CHUNK_FLOATS
    size = max(1, budget // max(1, len(rows) * width))
    for start in range(0, layers, size):
        chunk = slice(start, min(start + size, layers))
        yield chunk, to_float32(activations[rows, chunk], device).transpose(0, 1)


def one_layer(activations: Stored, layer: int) -> Float[Tensor, "example 1 d"]:
    """One layer of all examples, in fp32 on the CPU."""
    return to_float32(activations[np.arange(activations.shape[0]), layer : layer + 1])


def to_float32(values: Any, device: torch.device | str = "cpu") -> Float[Tensor, "*shape"]:
    """An array or tensor as an fp32 tensor without gradients."""
    return torch.as_tensor(values).detach().to(device, torch.float32)


def apply_probes(
    probes: Probes, activations: Stored, rows: ArrayLike | None = None
) -> Float[Tensor, "row layer"]:
    """Compute `probes.logits` for activations that need not fit in memory.

    Args:
        probes: One probe for each layer, such as the result of `fit_probes`.
        activations: `[example, layer, d]`. They are read a few layers at a time.
        rows: A boolean mask or the indices of the examples to read. By default, all of them.

    Returns:
        The logits `[row, layer]`, in fp32 on the CPU.

    Raises:
        AnchorlensError: If the shape of the activations does not fit the probes or `rows`.

    Example:
        >>> probes = al.Probes(weight=torch.ones(2, 4), bias=torch.zeros(2))
        >>> al.probes.apply_probes(probes, np.ones((10, 2, 4)), rows=[0])
        tensor([[4., 4.]])
    """
    instance(probes, "probes", Probes, "Pass the result of fit_probes, or a CrossFit's `.probes`.")
    return stacked_logits(activations, probes.weight[None], probes.bias[None], rows)[0]


def stacked_logits(
    activations: Stored,
    weight: Float[Tensor, "probe layer d"],
    bias: Float[Tensor, "probe layer"],
    rows: ArrayLike | None = None,
) -> Float[Tensor, "probe row layer"]:
    """The logits of several probes for each layer, from one reading of the activations."""
    indices = row_indices(activations, rows)
    if tuple(activations.shape[1:]) != weight.shape[1:]:
        raise AnchorlensError(
            f"These probes read [layer, d] = {list(weight.shape[1:])}, "
            f"but the activations have {list(activations.shape[1:])}."
        )
    weight, bias = (part.to("cpu", torch.float32) for part in (weight, bias))
    chunks = layer_chunks(activations, indices)
    parts = [torch.einsum("pld,lrd->prl", weight[:, layers], x) for layers, x in chunks]
    return torch.cat(parts, -1) + bias[:, None]
