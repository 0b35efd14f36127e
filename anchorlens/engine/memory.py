"""Untouched keys and values from `generate` or `remember`, for later reads to use."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.arguments import flag
from anchorlens.engine.settings import setting
from anchorlens.engine.tiles import Store
from anchorlens.engine.tree import Tree
from anchorlens.models import Adapter, Model, adapt


@dataclass(frozen=True)
class Recall:
    """Which nodes of a tree are remembered, and in which slots."""

    known: Bool[Tensor, " node"]
    slots: Int[Tensor, " known"]
    stores: list[Store]

    def fill(self, store: Store, layer: int) -> None:
        """Copy one layer's remembered keys and values to the tree's own slots."""
        store.write(self.known.nonzero()[:, 0], *self.stores[layer].read(self.slots))


@dataclass
class Memory:
    """A model's keys and values from the first layer on, with the prefix tree that indexes them.

    `weights` is a checksum of the weights that computed them.
    """

    model: Model
    fixed_weights: bool = False
    weights: Any = None
    nodes: dict[tuple[int, int], int] = field(default_factory=dict)
    stores: list[Store] = field(default_factory=list)

    def forget(self) -> None:
        """Let go of everything, to make room."""
        self.nodes, self.stores = {}, []

    def recall(self, tree: Tree, depth: int) -> Recall | None:
        """What is remembered of a tree at all of the first `depth` layers, if anything."""
        if depth > len(self.stores):
            return None
        slots = tree.find_in(self.nodes)
        return Recall(slots >= 0, slots[slots >= 0], self.stores) if (slots >= 0).any() else None


_memory: ContextVar[Memory | None] = ContextVar("memory", default=None)


@contextmanager
def reuse(model: Model, *, fixed_weights: bool = False) -> Iterator[None]:
    """Inside this block, work takes the untouched run from the last `generate` or `remember`.

    It keeps the keys and values of one internal batch, a few hundred short rows, until the block
    ends. Rows beyond that are simply run again.

    Args:
        model: The model.
        fixed_weights: Your promise that the weights do not change inside the block. Without it,
            each call reads them once, and what was kept is dropped if they have changed.
    """
    with setting(_memory, Memory(adapt(model).model, flag(fixed_weights, "fixed_weights"))):
        yield


def current_memory(model: Adapter) -> Memory | None:
    """The memory of the enclosing `reuse` block, if it is for this model, with nothing stale."""
    memory = _memory.get()
    if memory is None or memory.model is not model.model:
        return None
    if not memory.fixed_weights and (weights := model.checksum()) != memory.weights:
        memory.forget()
        memory.weights = weights
    return memory
