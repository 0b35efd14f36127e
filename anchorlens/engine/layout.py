"""Where the tokens of a batch sit in the activations that a hook sees."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool, Int
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """Maps each token of a `[sequence, query, ...]` activation back to its place in the batch.

    On the plain route a sequence is one row. On the packed route it holds tokens of several rows.
    An edit looks its masks up through the layout, so the same edit works on both.

    The masks that it takes have one column more than the batch, for all generated tokens.

    Attributes:
        layer: The layer that is running.
        row: The row of each token.
        position: The position of each token.
        key_position: The position of each key that the sequence attends to.
        columns: For each row and position, the column of the batch.
        active: The tokens that the edit may change. The others belong to other steps of a sweep.
        head: In a sweep by head, the one head that the edit may change in each token.
        visible: Which keys are of each token's own row, and not after it. It may be left out if
            each sequence is one row.
        run: Which run each token is in, if an activation holds several. The untouched one is 0.
    """

    layer: int
    row: Int[Tensor, "sequence query"]
    position: Int[Tensor, "sequence query"]
    key_position: Int[Tensor, "sequence key"]
    columns: Int[Tensor, "batch position"]
    active: Bool[Tensor, "sequence query"]
    head: Int[Tensor, "sequence query"] | None = None
    visible: Bool[Tensor, "sequence query key"] | None = None
    run: Int[Tensor, "sequence query"] | None = None

    @cached_property
    def column(self) -> Int[Tensor, "sequence query"]:
        """The column of the batch for each token."""
        return self.columns[self.row, self.position]

    def tokens(self, mask: Bool[Tensor, "batch column"]) -> Bool[Tensor, "sequence query"]:
        """The active tokens that the mask covers."""
        return mask[self.row, self.column] & self.active

    def edges(
        self,
        queries: Bool[Tensor, "batch column"],
        keys: Bool[Tensor, "batch column"],
        self_edge: bool = False,
    ) -> Bool[Tensor, "sequence 1 query key"]:
        """The edges from active queries to earlier keys, and with `self_edge` to themselves."""
        # If each sequence holds one row, its queries have the same keys.
        row = self.row if self.row.diff().any() else self.row[:, :1]
        rows, local = row.unique(return_inverse=True)
        by_position = keys[rows].gather(1, self.columns[rows])[local]
        key_position = self.key_position[:, None]
        is_key = by_position.gather(2, key_position.expand(-1, row.shape[1], -1))
        # A key is hit if it comes before a limit, which is 0 for a token that is not a query.
        limit = (self.position + int(self_edge)) * self.tokens(queries)
        return (is_key & (key_position.int() < limit.int()[:, :, None]))[:, None]

    @property
    def self_edges(self) -> Bool[Tensor, "sequence 1 query key"]:
        """The edges to keys at the query's own position. All but its own are masked."""
        return (self.key_position[:, None] == self.position[:, :, None])[:, None]

    def keys_of(
        self, queries: Bool[Tensor, "sequence query"], first_column: Int[Tensor, " batch"]
    ) -> tuple[Int[Tensor, "token key"], Bool[Tensor, "token key"]]:
        """For some queries, each key's distance from their row's start, and if they see it."""
        row, position = self.row[queries], self.key_position[queries.nonzero()[:, 0]]
        if self.visible is None:
            assert (self.key_position.diff() == 1).all(), "A packed layout needs `visible`."
            visible = position <= self.position[queries][:, None]
        else:
            visible = self.visible[queries]
        # On the plain route, positions count the padding before a row.
        position = position - (self.columns[row] == first_column[row, None]).byte().argmax(1, True)
        return position, visible & (position >= 0)

    def heads(self, by_layer: Bool[Tensor, "layer head"]) -> Bool[Tensor, "sequence query head"]:
        """For each token, those of the chosen heads that the edit may change."""
        chosen = by_layer[self.layer]
        if self.head is None:
            return chosen.expand(*self.row.shape, -1)
        return chosen & (self.head[:, :, None] == torch.arange(len(chosen)))
