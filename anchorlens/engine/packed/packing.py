"""Packs tokens into sequences of equal length, so that matrix products see no padding.

Every token that runs has a slot in the KV cache. A path lists the slots of one row in one run. A
packed sequence holds tokens of any paths, and its keys are the union of their ancestors. A prefix
that they share is therefore fetched once, and a mask shows each token only its own ancestors.

Where a call holds consecutive tokens of one long row, its keys are taken in reverse order. The
causal mask is then the same along each diagonal, and is a view of one line of numbers.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil, sqrt

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.functional import pad

from anchorlens.engine import cpu
from anchorlens.engine.layout import Layout
from anchorlens.models import Attention
from anchorlens.models.adapters.masks import by_diagonal
from anchorlens.transfers import sent

# Fetching a key costs about as much as scoring it against this many queries.
_FETCH_COST = 20
# A mask has an entry for each query and key, and the fused kernel is fastest on this many queries.
_MAX_QUERIES = 256
#: Beyond this many keys, attention that is not fused is given fewer sequences at a time.
MANY_KEYS = 1024
# With fewer pairs of a query and a key, a mask is too small to be worth making a view.
_LARGE_MASK = 64 * 64


@dataclass(frozen=True)
class BlockCall:
    """The packed sequences that go through a block together.

    Attributes:
        sequences: Which sequences of the packed batch.
        attention: What each token attends to.
        slot: Where each token's key and value go. The few that fill the last sequence go to -1.
        keys: The slots that each sequence attends to. One line of them may serve all sequences.
        self_contained: Whether those are just the slots of its own tokens, in the same order.
    """

    sequences: slice
    attention: Attention
    slot: Int[Tensor, "sequence query"]
    keys: Int[Tensor, "#sequence key"]
    self_contained: bool = False
    _copies: dict[torch.device, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """`slot` and `keys` on a device. They are copied once, for all layers."""
        if device not in self._copies:
            self._copies[device] = sent(self.slot, device), sent(self.keys, device)
        return self._copies[device]


class PackedBatch:
    """Packs tokens, each given by a path and a position, and each coming after its ancestors.

    Attributes:
        index, path, position, slot: Of the token at each `[sequence, query]`.
        real: False for the copies of the last token that fill the last sequence.
    """

    def __init__(
        self,
        paths: Int[Tensor, "path pos"],
        path: Int[Tensor, " token"],
        position: Int[Tensor, " token"],
    ) -> None:
        used, counts = path.unique_consecutive(return_counts=True)
        self._longest_path = int(counts.max())
        keys_per_query = max(1, len(paths[used].unique()) / len(path))
        length = _best_length(float(position.float().mean()) + 1, keys_per_query)
        if len(path) > len(used) * _MAX_QUERIES:
            length = _MAX_QUERIES  # Most calls will hold one row, whose keys are fetched once.
        n_sequences = max(round(len(path) / length), ceil(len(path) / _MAX_QUERIES))
        length = ceil(len(path) / n_sequences)
        index = torch.arange(ceil(len(path) / length) * length).view(-1, length)
        self.real = index < len(path)
        self.index = index = index.clamp(max=len(path) - 1)
        self.path, self.position = path[index], position[index]
        self.slot = paths[self.path, self.position].masked_fill(~self.real, -1)
        self._paths = paths
        # About how many keys the longest sequence has.
        self._n_keys = max(paths.shape[1], length * keys_per_query)
        self._calls: dict[tuple[int, int], BlockCall] = {}

    def __len__(self) -> int:
        return self.path.shape[0]

    def calls(
        self, sequences: range, batch_tokens: int, device: torch.device, fused: bool
    ) -> list[BlockCall]:
        """Some sequences, split into calls of at most about `batch_tokens` tokens."""
        start, stop, total = sequences.start, sequences.stop, len(self)
        max_tokens = cpu.tokens_per_call(batch_tokens, device, fused * self._longest_path)
        cost = self.path.shape[1] * (1 if fused else max(1.0, self._n_keys / MANY_KEYS))
        size = max(1, int(max_tokens / cost))
        size = ceil(total / ceil(total / size))
        # The cuts stay where they are as the range moves, so most calls are reused by later layers.
        cuts = [start, *range(start - start % size + size, stop, size), stop]
        self._calls = {
            ends: self._calls.get(ends) or self._call(slice(*ends)) for ends in pairwise(cuts)
        }
        return list(self._calls.values())

    def layout(
        self,
        call: BlockCall,
        layer: int,
        rows: Int[Tensor, " row"],
        columns: Int[Tensor, "batch pos"],
    ) -> Layout:
        """Where the tokens of a call are in the batch. Path `i` is of `rows[i % len(rows)]`."""
        row, at = rows[self.path[call.sequences] % len(rows)], call.attention
        real = self.real[call.sequences]
        return Layout(layer, row, at.position, at.key_position, columns, real, visible=at.visible)

    def _call(self, sequences: slice) -> BlockCall:
        path, position = self.path[sequences], self.position[sequences]
        large = position.numel() * position[-1, -1] > _LARGE_MASK
        if large and (call := self._consecutive(sequences)):
            return call
        keys, key_position = _ancestors(self._paths, path, position)
        # Neighbouring tokens of one path descend from the same keys, so those are looked up once.
        is_first = pad(path.diff() != 0, (1, 0), value=True)
        sequence = is_first.nonzero()[:, 0]
        on_path = self._paths[path[is_first][:, None], key_position[sequence]] == keys[sequence]
        visible = on_path[is_first.flatten().cumsum(0).view_as(path) - 1]
        visible &= key_position[:, None] <= position[:, :, None]
        attention, slot = Attention(position, key_position, visible), self.slot[sequences]
        keys = keys.clamp(min=0)
        return BlockCall(sequences, attention, slot, keys, torch.equal(slot, keys))

    def _consecutive(self, sequences: slice) -> BlockCall | None:
        """The call for some sequences, if their tokens follow each other on one path."""
        path, position = self.path[sequences], self.position[sequences]
        first, last, slots = int(position[0, 0]), int(position[-1, -1]), self._paths[path[-1, -1]]
        in_order = torch.arange(first, first + position.numel()).clamp(max=last).view_as(position)
        if first > last or not torch.equal(self._paths[path, position], slots[in_order]):
            return None
        backwards, shape = torch.arange(last, -1, -1), (*position.shape, last + 1)
        visible = by_diagonal(torch.arange(position.numel() + last) >= last - first, shape)
        attention = Attention(position, backwards.expand(len(path), -1), visible, consecutive=True)
        return BlockCall(sequences, attention, self.slot[sequences], slots[backwards][None])


def _best_length(shared_keys: float, keys_per_query: float) -> int:
    """Long sequences fetch shared keys less often, but score more keys that are then masked."""
    return min(max(round(sqrt(_FETCH_COST * shared_keys / keys_per_query)), 1), _MAX_QUERIES)


def _ancestors(
    paths: Int[Tensor, "path pos"],
    path: Int[Tensor, "sequence query"],
    position: Int[Tensor, "sequence query"],
) -> tuple[Int[Tensor, "sequence key"], Int[Tensor, "sequence key"]]:
    """The slots that each sequence descends from, padded with -1, and their positions."""
    # Of a path's tokens in one sequence, the last descends from all that the others do.
    is_last = torch.ones_like(path, dtype=torch.bool)
    is_last[:, :-1] = path[:, :-1] != path[:, 1:]
    reach = torch.arange(paths.shape[1]) <= position[is_last][:, None]
    tail, key_position = reach.nonzero(as_tuple=True)
    sequence, slot = is_last.nonzero()[:, 0][tail], paths[path[is_last]][reach]

    # Each (sequence, slot) pair is encoded as one number, so that `unique` drops the repeats.
    n_slots = int(slot.max()) + 1
    pairs, inverse = (sequence * n_slots + slot).unique(return_inverse=True)
    counts = (pairs // n_slots).bincount(minlength=len(path))
    filled = torch.arange(int(counts.max())) < counts[:, None]
    keys, positions = torch.full(filled.shape, -1), torch.zeros(filled.shape, dtype=torch.long)
    keys[filled] = pairs % n_slots
    positions[filled] = torch.empty_like(pairs).scatter_(0, inverse, key_position)
    return keys, positions
