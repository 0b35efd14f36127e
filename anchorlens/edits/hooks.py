"""Edits as ordinary TransformerLens hooks, for forward passes that the user makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from anchorlens.arguments import check_layers
from anchorlens.engine.changes import Apply, Context, EditLike, Layers, bind
from anchorlens.engine.hooks import layer_hooks, prepare
from anchorlens.engine.plain import PlainPass, current_pass
from anchorlens.engine.workload import checked_batch
from anchorlens.errors import AnchorlensError
from anchorlens.models import Hook, Model, adapt
from anchorlens.models.adapters.sites import EDGE_SITES
from anchorlens.tokens.batch import Batch


@contextmanager
def intervene(model: Model, batch: Batch, edit: EditLike, layers: Layers = None) -> Iterator[None]:
    """Apply an edit to every forward pass of `batch.tokens` inside a `with` block.

    The rows may grow as they do in generation, with or without a KV cache. Calls on the model from
    other threads wait until the block ends.

    Args:
        model: The model.
        batch: The batch whose tokens will be run.
        edit: An `Edit`.
        layers: Where the edit applies; by default at every layer.

    Yields:
        Nothing. When the block ends, its hooks are removed and any others stay.

    Raises:
        AnchorlensError: If a pass inside the block has fewer positions or other rows than `batch`.

    Example:
        >>> with al.intervene(model, batch, al.Ablate("subject", "mlp_out"), layers=0):
        ...     edited = model(batch.tokens, attention_mask=batch.attention_mask)
        >>> torch.equal(edited, model(batch.tokens, attention_mask=batch.attention_mask))
        False
    """
    adapter = adapt(model)
    with adapter.exclusive(), adapter.attached(edit_hooks(model, batch, edit, layers)):
        yield


def edit_hooks(model: Model, batch: Batch, edit: EditLike, layers: Layers) -> list[Hook]:
    """The `fwd_hooks` that apply an edit to a batch at some layers."""
    adapter = adapt(model)
    batch = checked_batch(adapter, batch)
    changes = bind(edit, Context(adapter, batch, check_layers(layers, adapter.n_layers)))
    hooks = []
    for layer, applies in prepare(changes, torch.arange(len(batch))).items():
        by_site = [(site, _hook(batch, site, layer, apply)) for site, apply in applies]
        hooks += layer_hooks(adapter, layer, by_site)
    return hooks


def _hook(batch: Batch, site: str, layer: int, apply: Apply) -> Callable[[Tensor], Tensor | None]:
    """A hook that works out from an activation's shape which tokens it holds, and edits them."""
    n_rows, width = batch.tokens.shape
    n_seen = 0

    def positions(activation: Tensor, running: PlainPass | None) -> range:
        if site in EDGE_SITES:
            n_queries, n_keys = activation.shape[-2:]
            return range(n_keys - n_queries, n_keys)
        if running is not None:
            return range(running.n_cached, running.n_cached + activation.shape[1])
        # A lone token after a whole pass is the next step of generation with a cache.
        if activation.shape[1] == 1 < width:
            return range(n_seen, n_seen + 1)
        return range(activation.shape[1])

    def hook(activation: Tensor) -> Tensor | None:
        nonlocal n_seen
        running = current_pass.get()
        queries = positions(activation, running)
        if running is None:  # The user called the model, so all the rows are in the pass.
            columns = torch.arange(queries.stop).clamp(max=width).expand(n_rows, -1)
            running = PlainPass(batch, torch.arange(n_rows), columns)
        if running.is_donor:
            return None
        same = running.batch is batch or torch.equal(running.batch.tokens, batch.tokens)
        if not same or len(activation) != len(running.rows) or queries.stop < width:
            raise AnchorlensError(
                f"These hooks were made for a batch of {n_rows} rows and {width} positions, but "
                f"other tokens are running ({len(activation)} rows, {queries.stop} positions)."
            )
        n_seen = queries.stop
        return apply(activation, running.layout(layer, queries))

    return hook
