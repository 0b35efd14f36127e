"""Reading activations a few layers at a time, so that they can stay on disk."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens.errors import AnchorlensError
from anchorlens.readouts import Probes

# A CPU is fastest on a chunk that fits its cache, and a GPU on one that keeps it busy.
CPU_FLOATS = 2**21
GPU_FLOATS = 2**26


class Stored(Protocol):
    """Activations `[example, layer, d]`: a tensor, an array, or a store on disk."""

    @property
    def shape(self) -> Any: ...

    def __getitem__(self, index: Any, /) -> Any: ...


def row_indices(activations: Stored, rows: ArrayLike | None) -> Int[np.ndarray, " row"]:
    """The indices that a mask or a list of rows selects; all of them by default."""
    if len(activations.shape) != 3 or 0 in activations.shape[1:]:
        raise AnchorlensError(
            f"Activations must have the shape [example, layer, d], not {list(activations.shape)}."
        )
    every = np.arange(activations.shape[0])
    try:
        return every if rows is None else every[np.asarray(rows)]
    except IndexError as error:
        raise AnchorlensError(f"`rows` does not fit the {len(every)} examples: {error}.") from error


def layer_chunks(
    activations: Stored, rows: Int[np.ndarray, " row"], device: torch.device | str = "cpu"
) -> Iterator[tuple[slice, Float[Tensor, "layer row d"]]]:
    """Runs of layers in fp32: as many as fit a fixed budget, and at least one."""
    _, layers, width = activations.shape
    budget = CPU_FLOATS if torch.device(device).type == "cpu" else GPU_FLOATS
    size = max(1, budget // max(1, len(rows) * width))
    for start in range(0, layers, size):
        chunk = slice(start, min(start + size, layers))
        values = torch.as_tensor(activations[rows, chunk]).detach().to(device, torch.float32)
        yield chunk, values.transpose(0, 1)


def apply_probes(
    probes: Probes, activations: Stored, rows: ArrayLike | None = None
) -> Float[Tensor, "row layer"]:
    """`probes.logits` for activations that need not fit in memory."""
    return project(activations, probes.weight[None], probes.bias[None], rows)[0]


def project(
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
    chunks = layer_chunks(activations, indices)
    parts = [torch.einsum("pld,lrd->prl", weight[:, at], values) for at, values in chunks]
    return torch.cat(parts, -1) + bias[:, None]
