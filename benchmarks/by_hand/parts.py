"""Batches for hand-written loops: rows of similar length, with little padding."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

import anchorlens as al

# The tokens in one forward pass. A GPU needs more than a CPU to be kept busy.
_CUDA_TOKENS, _CPU_TOKENS = 8192, 768


@dataclass(frozen=True)
class Part:
    """Some rows of a batch, cut to the longest of them."""

    rows: Int[Tensor, " row"]
    tokens: Int[Tensor, "row pos"]
    donor: Int[Tensor, "row pos"]
    anchors: dict[str, Bool[Tensor, "row pos"]]

    def edges(self, keys: str, queries: str | None = None) -> Bool[Tensor, "row 1 query key"]:
        """From the queries, by default every token outside the keys, back to the keys."""
        attending = self.anchors[queries] if queries else ~self.anchors[keys]
        return (attending[:, :, None] & self.anchors[keys][:, None, :]).tril(-1)[:, None]

    def last(self, anchor: str, x: Float[Tensor, "row pos d"]) -> Float[Tensor, "row d"]:
        return x[al.ops.last(self.anchors[anchor])].float()


def in_parts(
    work: Callable[[Part], Tensor],
    batch: al.Batch,
    device: torch.device,
    donor: al.Batch | None = None,
) -> Tensor:
    """Do work part by part, and put the rows back in order."""

    def part(rows: Int[Tensor, " row"]) -> Part:
        def cut(table: Tensor) -> Tensor:
            return table[rows, : batch.lengths[rows].max()].to(device)

        anchors = {name: cut(mask) for name, mask in batch.anchors.items()}
        return Part(rows, cut(batch.tokens), cut((donor or batch).tokens), anchors)

    n_parts = ceil(
        int(batch.lengths.sum()) / (_CUDA_TOKENS if device.type == "cuda" else _CPU_TOKENS)
    )
    order = batch.lengths.argsort()
    found = [work(part(rows)).cpu() for rows in order.tensor_split(min(n_parts, len(batch)))]
    return torch.cat(found)[order.argsort()]
