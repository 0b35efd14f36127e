"""Tokens packed into tiles, so that matrix products see no padding.

Every token that is computed has a slot, where its key and value are kept. A path lists the slots
of one row in one run. A tile is a run of tokens from any paths, with the union of their ancestors
as its keys, so a prefix that they share is fetched once for all of them.
"""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil, sqrt

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.edits import Layout
from anchorlens.models import Attention

# Fetching a key costs about as much as scoring it against this many queries.
_FETCH_COST = 20


@dataclass(frozen=True)
class Call:
    """The tiles that go through a block together.

    Attributes:
        tiles: Which tiles.
        attention: What each token attends to.
        slot: Where each token's key and value go. The few that fill the last tile go to -1.
        keys: The slots that each tile attends to.
    """

    tiles: slice
    attention: Attention
    slot: Int[Tensor, "tile query"]
    keys: Int[Tensor, "tile key"]


class Tiles:
    """Packs tokens, each given by a path and a position, and each coming after its ancestors.

    Attributes:
        index, path, position, slot: Of the token at each `[tile, query]`.
        real: False for the copies of the last token that fill the last tile.
    """

    def __init__(
        self,
        paths: Int[Tensor, "path pos"],
        path: Int[Tensor, " token"],
        position: Int[Tensor, " token"],
    ) -> None:
        n_tiles = ceil(len(path) / _best_width(paths, path, position))
        index = torch.arange(n_tiles * ceil(len(path) / n_tiles)).view(n_tiles, -1)
        self.real = index < len(path)
        self.index = index = index.clamp(max=len(path) - 1)
        self.path, self.position = path[index], position[index]
        self.slot = paths[self.path, self.position].masked_fill(~self.real, -1)
        self._paths = paths
        self._keys, self._key_position = _ancestors(paths, self.path, self.position)
        self._calls: dict[tuple[int, int], Call] = {}

    def __len__(self) -> int:
        return len(self.path)

    def calls(self, start: int, stop: int, batch_tokens: int) -> list[Call]:
        """The tiles from `start` to `stop`, in calls of about `batch_tokens` tokens."""
        # Attention holds a score for each query and key, so long rows go through fewer at a time.
        cost = self.path.shape[1] * max(1.0, self._keys.shape[1] / 1024)
        size = max(1, int(batch_tokens / cost))
        size = ceil(len(self) / ceil(len(self) / size))
        # Cuts stay where they are as the range moves, so that most calls serve layer after layer.
        cuts = [start, *range(start - start % size + size, stop, size), stop]
        self._calls = {
            ends: self._calls.get(ends) or self._call(slice(*ends)) for ends in pairwise(cuts)
        }
        return list(self._calls.values())

    def layout(
        self, call: Call, layer: int, rows: Int[Tensor, " row"], columns: Int[Tensor, "batch pos"]
    ) -> Layout:
        """Where the tokens of a call are in a batch, given paths that go round its `rows`."""
        row, at = rows[self.path[call.tiles] % len(rows)], call.attention
        return Layout(layer, row, at.position, at.key_position, columns, self.real[call.tiles])

    def _call(self, tiles: slice) -> Call:
        n_keys = int((self._keys[tiles] >= 0).sum(-1).max())
        keys, key_position = self._keys[tiles, :n_keys], self._key_position[tiles, :n_keys]
        position = self.position[tiles]
        ancestor = self._paths[self.path[tiles][:, :, None], key_position[:, None]] == keys[:, None]
        visible = ancestor & (key_position[:, None] <= position[:, :, None])
        attention = Attention(position, key_position, visible)
        return Call(tiles, attention, self.slot[tiles], keys.clamp(min=0))


def _best_width(paths: Tensor, path: Tensor, position: Tensor) -> int:
    """Wide tiles fetch shared keys less often, but score more keys that a query cannot see."""
    keys_per_query = len(paths[path.unique_consecutive()].unique()) / len(path)
    shared = float(position.float().mean()) + 1
    return min(max(round(sqrt(_FETCH_COST * shared / max(keys_per_query, 1))), 1), 256)


def _ancestors(
    paths: Int[Tensor, "path pos"],
    path: Int[Tensor, "tile query"],
    position: Int[Tensor, "tile query"],
) -> tuple[Int[Tensor, "tile key"], Int[Tensor, "tile key"]]:
    """The slots that each tile descends from, padded with -1, and their positions."""
    # Of a path's tokens in one tile, the last descends from all that the others do.
    is_last = torch.ones_like(path, dtype=torch.bool)
    is_last[:, :-1] = path[:, :-1] != path[:, 1:]
    reach = torch.arange(paths.shape[1]) <= position[is_last][:, None]
    tail, key_position = reach.nonzero(as_tuple=True)
    tile, slot = is_last.nonzero()[:, 0][tail], paths[path[is_last]][reach]

    n_slots = int(slot.max()) + 1
    pairs, inverse = (tile * n_slots + slot).unique(return_inverse=True)
    counts = (pairs // n_slots).bincount(minlength=len(path))
    filled = torch.arange(int(counts.max())) < counts[:, None]
    keys, positions = torch.full(filled.shape, -1), torch.zeros(filled.shape, dtype=torch.long)
    keys[filled] = pairs % n_slots
    positions[filled] = torch.empty_like(pairs).scatter_(0, inverse, key_position)
    return keys, positions


class Store:
    """One layer's keys and values, by slot."""

    def __init__(self, n_slots: int, zeroed: bool = True) -> None:
        self.n_slots = n_slots
        # Zeros, where a slot may be read unwritten: its weight is zero, but 0 × NaN is NaN.
        self._allocate = Tensor.new_zeros if zeroed else Tensor.new_empty
        self.tensors: list[Float[Tensor, "slot head d_head"]] = []

    def write(self, slot: Int[Tensor, "..."], keys: Tensor, values: Tensor) -> None:
        """Keep keys and values."""
        if not self.tensors:
            size = self.n_slots + 1
            self.tensors = [self._allocate(x, (size, *x.shape[-2:])) for x in (keys, values)]
        self.tensors[0][slot], self.tensors[1][slot] = keys, values

    def read(self, slot: Int[Tensor, "..."]) -> tuple[Tensor, Tensor]:
        """The keys and values in some slots."""
        flat = slot.flatten().to(self.tensors[0].device)
        keys, values = (x.index_select(0, flat).unflatten(0, slot.shape) for x in self.tensors)
        return keys, values

    def exchange(self, call: Call, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Keep a call's own keys and values, and give back all that it attends to."""
        self.write(call.slot, keys, values)
        return self.read(call.keys)
