"""The KV cache. `reuse` keeps one between calls, and `generate` and `remember` fill it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.arguments import flag
from anchorlens.engine.packed.packing import BlockCall
from anchorlens.engine.packed.prefix_tree import PrefixTree
from anchorlens.engine.settings import assigned
from anchorlens.models import Adapter, Model, adapt
from anchorlens.transfers import sent


class LayerCache:
    """One layer's keys and values, by slot. A spare slot, -1, takes those of filler tokens."""

    def __init__(self, n_slots: int, zeroed: bool = True) -> None:
        self.n_slots = n_slots
        # Zeros, where a slot may be read unwritten: its weight is zero, but 0 × NaN is NaN.
        self._allocate = Tensor.new_zeros if zeroed else Tensor.new_empty
        self.tensors: list[Float[Tensor, "slot head d_head"]] = []

    def write(self, slot: Int[Tensor, "..."], keys: Tensor, values: Tensor) -> None:
        """Put keys and values in some slots."""
        if not self.tensors:
            size = self.n_slots + 1
            self.tensors = [self._allocate(x, (size, *x.shape[-2:])) for x in (keys, values)]
        slot = sent(slot, keys.device)
        self.tensors[0][slot], self.tensors[1][slot] = keys, values

    def read(self, slot: Int[Tensor, "..."]) -> tuple[Tensor, Tensor]:
        """The keys and values in some slots."""
        flat, shape = sent(slot.flatten(), self.tensors[0].device), slot.shape
        keys, values = (x.index_select(0, flat).view(*shape, *x.shape[1:]) for x in self.tensors)
        return keys, values

    def update(self, call: BlockCall, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store a call's own keys and values, and return all those that it attends to."""
        slot, attended = call.on(keys.device)
        self.write(slot, keys, values)
        if not call.self_contained:
            keys, values = self.read(attended)
        if keys.shape[0] < slot.shape[0]:
            keys, values = (x.expand(len(slot), -1, -1, -1) for x in (keys, values))
        return keys, values


@dataclass
class KVCache:
    """The keys and values of untouched rows, from the first layer on.

    Attributes:
        checksum: Of the weights that computed them, unless the user has promised `fixed_weights`.
        nodes: A prefix tree's table from `(parent slot, token)` to the token's slot.
    """

    model: Model
    fixed_weights: bool = False
    checksum: Any = None
    nodes: dict[tuple[int, int], int] = field(default_factory=dict)
    layers: list[LayerCache] = field(default_factory=list)

    def clear(self) -> None:
        """Drop everything, which frees its memory."""
        self.nodes, self.layers = {}, []

    def lookup(self, tree: PrefixTree, depth: int) -> Int[Tensor, " node"] | None:
        """Each node's slot, negative for a miss. `None` if nothing is cached to that depth."""
        if depth > len(self.layers):
            return None
        slots = tree.find_in(self.nodes)
        return slots if (slots >= 0).any() else None


_cache: ContextVar[KVCache | None] = ContextVar("kv_cache", default=None)


@contextmanager
def reuse(model: Model, *, fixed_weights: bool = False) -> Iterator[None]:
    """Keep a KV cache between calls, inside a `with` block.

    `generate` and `remember` fill the cache, and each replaces what was in it. Later calls such as
    `read` and `sweep` do not run a cached prefix again. The cache holds one micro-batch, which is
    a few hundred short rows. Rows beyond that are simply run again.

    Args:
        model: The model.
        fixed_weights: Your promise that the weights do not change inside the block. Without it,
            each call reads them once, and empties the cache if they have changed.

    Yields:
        Nothing. The cache is dropped when the block ends.

    Example:
        >>> with al.reuse(model):
        ...     written = al.generate(model, batch.keep("answer.before"), max_new_tokens=1)
        ...     cached = al.read(model, batch, al.LogProb("answer"))
        >>> torch.allclose(cached, al.read(model, batch, al.LogProb("answer")), atol=1e-3)
        True
    """
    with assigned(_cache, KVCache(adapt(model).model, flag(fixed_weights, "fixed_weights"))):
        yield


def current_cache(model: Adapter) -> KVCache | None:
    """The cache of the enclosing `reuse` block, if it is for this model, with nothing stale."""
    cache = _cache.get()
    if cache is None or cache.model is not model.model:
        return None
    if not cache.fixed_weights and (checksum := model.checksum()) != cache.checksum:
        cache.clear()
        cache.checksum = checksum
    return cache
