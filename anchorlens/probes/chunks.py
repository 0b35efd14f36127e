"""Reading activations a few layers at a time, so that they can stay on disk."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens.arguments import instance
from anchorlens.errors import AnchorlensError
from anchorlens.readouts import Probes
from anchorlens.stats import as_array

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
    if not hasattr(activations, "shape"):
        raise AnchorlensError(
            "Activations must be one tensor [example, layer, d], not a "
            f"{type(activations).__name__}. Take one from a dict; stack a list of layers on axis 1."
        )
    if len(activations.shape) != 3 or 0 in activations.shape[1:]:
        raise AnchorlensError(
            f"Activations must have the shape [example, layer, d], not {list(activations.shape)}."
        )
    every = np.arange(activations.shape[0])
    if rows is None:
        return every
    chosen = as_array(rows, "rows")
    if chosen.ndim != 1:
        raise AnchorlensError(f"`rows` is a mask or a list of indices, not {rows!r:.80}.")
    if chosen.dtype != bool and len(chosen) == len(every) > 2 and set(chosen.tolist()) <= {0, 1}:
        raise AnchorlensError(
            "`rows` holds only 0 and 1, which would be read as indices. "
            "For a mask, pass booleans: `rows == 1`."
        )
    try:
        return every[chosen]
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
    instance(probes, "probes", Probes, "Pass the result of fit_probes, or a CrossFit's `.probes`.")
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
    weight, bias = (part.to("cpu", torch.float32) for part in (weight, bias))
    chunks = layer_chunks(activations, indices)
    parts = [torch.einsum("pld,lrd->prl", weight[:, at], values) for at, values in chunks]
    return torch.cat(parts, -1) + bias[:, None]
