"""Copies from the host to a GPU that do not wait for it.

Work is planned on the host. An ordinary copy, or indexing with a tensor that is on the host, waits
until the GPU has done all that it was given. The GPU is then idle while the next layer is planned.
"""

import torch
from torch import Tensor

# PyTorch never frees pinned memory, so larger tensors are copied in the ordinary way.
_MOST_PINNED_BYTES = 2**25


def sent(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`. Later writes to `x` do not reach a copy."""
    if device.type == "cuda" and x.is_cpu and x.nbytes <= _MOST_PINNED_BYTES:
        pinned = torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x)
        return pinned.to(device, non_blocking=True)
    return x.to(device)


def sent_to(x: Tensor, other: Tensor) -> Tensor:
    """`x.to(other)`. It is cast first, since an Apple GPU has no float64."""
    return sent(x.to(other.dtype), other.device)


def as_index(index: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    """Integers or a mask, in the form that indexes a tensor on a device without waiting for it."""
    if device.type != "cpu" and index.is_cpu and index.dtype == torch.bool:
        return sent(index.nonzero().T, device).unbind()
    return (sent(index, device),)


def take(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, for integers or a mask that may be on the host."""
    return x[as_index(index, x.device)]
