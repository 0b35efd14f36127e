"""Where the tokens of a batch sit in the activations that a hook sees."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Maps each slot of an activation back to a token of the batch.

    In an ordinary forward pass a group is a row. In the engine it is a tile that packs tokens of
    several rows. An edit looks its masks up through the layout, and so cannot tell the difference.

    Masks here have one column more than the batch, which stands for every generated token.

    Attributes:
        layer: The layer that is running.
        row: The row of each slot.
        position: The position of each slot.
        key_position: The position of each key that the group attends to.
        columns: For each row and position, the column of the batch.
        live: The slots that the edit applies to at this layer.
        head: In a sweep by head, the one head that the edit applies to in each slot.
    """

    layer: int
    row: Int[Tensor, "group query"]
    position: Int[Tensor, "group query"]
    key_position: Int[Tensor, "group key"]
    columns: Int[Tensor, "batch position"]
    live: Bool[Tensor, "group query"]
    head: Int[Tensor, "group query"] | None = None

    @cached_property
    def column(self) -> Int[Tensor, "group query"]:
        """The column of the batch for each slot."""
        return self.columns[self.row, self.position]

    def tokens(self, mask: Bool[Tensor, "batch column"]) -> Bool[Tensor, "group query"]:
        """The live slots that hold a token of the mask."""
        return mask[self.row, self.column] & self.live

    def edges(
        self, queries: Bool[Tensor, "batch column"], keys: Bool[Tensor, "batch column"]
    ) -> Bool[Tensor, "group 1 query key"]:
        """The edges from live queries back to earlier keys. A token's own edge is never one."""
        rows, local = self.row.unique(return_inverse=True)
        by_position = keys[rows].gather(1, self.columns[rows])[local]
        key_position = self.key_position[:, None].expand(-1, self.row.shape[1], -1)
        earlier = key_position < self.position[:, :, None]
        edges = by_position.gather(2, key_position) & earlier & self.tokens(queries)[:, :, None]
        return edges[:, None]

    def heads(self, by_layer: Bool[Tensor, "layer head"]) -> Bool[Tensor, "group query head"]:
        """In each slot, those of the chosen heads that the edit applies to."""
        chosen = by_layer[self.layer]
        if self.head is None:
            return chosen.expand(*self.row.shape, -1)
        return chosen & (self.head[:, :, None] == torch.arange(len(chosen)))
