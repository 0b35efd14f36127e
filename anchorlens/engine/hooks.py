"""Edits as ordinary TransformerLens hooks, for forward passes that the user makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from anchorlens.arguments import check_layers
from anchorlens.edits import Edit
from anchorlens.edits.base import Apply
from anchorlens.engine.job import layer_hooks, prepare
from anchorlens.engine.plain import Pass, current_pass, whole_rows
from anchorlens.engine.running import Layers, bind, checked_batch, reading_donor
from anchorlens.errors import AnchorlensError
from anchorlens.models import Hook, Model, adapt
from anchorlens.models.adapter import EDGE_SITES
from anchorlens.tokens.batch import Batch


def edit_hooks(model: Model, batch: Batch, edit: Edit, layers: Layers) -> list[Hook]:
    """The `fwd_hooks` that apply an edit to a batch at some layers."""
    adapter = adapt(model)
    batch = checked_batch(adapter, batch)
    chosen = check_layers(layers, adapter.n_layers)
    applies = prepare(bind(adapter, batch, edit, chosen), torch.arange(len(batch)))
    return [
        hook
        for layer in chosen
        for hook in layer_hooks(
            adapter,
            layer,
            [(site, _Follower(batch, site, layer, apply)) for site, apply in applies],
        )
    ]


@contextmanager
def intervene(model: Model, batch: Batch, edit: Edit, layers: Layers = None) -> Iterator[None]:
    """Apply an edit to every forward pass of `batch.tokens` inside a `with` block.

    The rows may grow as they do in generation, with or without a key-value cache. Afterwards only
    these hooks are removed. Calls on the model from other threads wait until the block ends.
    """
    adapter = adapt(model)
    with adapter.exclusive(), adapter.attached(edit_hooks(model, batch, edit, layers)):
        yield


@dataclass
class _Follower:
    """Works out which tokens a pass holds from the shape of an activation, and applies an edit."""

    batch: Batch
    site: str
    layer: int
    apply: Apply
    seen: int = 0

    def __call__(self, activation: Tensor) -> Tensor | None:
        if reading_donor.get():
            return None
        queries = self._queries(activation)
        n_rows, width = self.batch.tokens.shape
        columns = torch.arange(queries.stop).clamp(max=width).expand(n_rows, -1)
        running = current_pass.get() or Pass(self.batch, torch.arange(n_rows), columns)
        same = running.batch is self.batch or torch.equal(running.batch.tokens, self.batch.tokens)
        if not same or len(activation) != len(running.rows) or queries.stop < width:
            raise AnchorlensError(
                f"These hooks were made for a batch of {n_rows} rows and {width} positions, but "
                f"other tokens are running ({len(activation)} rows, {queries.stop} positions)."
            )
        self.seen = queries.stop
        return self.apply(
            activation, whole_rows(self.layer, running.rows, running.columns, queries)
        )

    def _queries(self, activation: Tensor) -> range:
        if self.site in EDGE_SITES:
            n_queries, n_keys = activation.shape[-2:]
            return range(n_keys - n_queries, n_keys)
        # A lone token after a whole pass is the next step of generation with a cache.
        cached = activation.shape[1] == 1 < self.batch.tokens.shape[1]
        return range(self.seen, self.seen + 1) if cached else range(activation.shape[1])
