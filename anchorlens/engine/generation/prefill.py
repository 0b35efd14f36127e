"""Fills the KV cache without generating."""

from dataclasses import replace

from jaxtyping import Int
from torch import Tensor

from anchorlens.arguments import check_layers, integer
from anchorlens.engine.cpu import fast_layers
from anchorlens.engine.generation.decoders import CachedDecoder, cached_microbatches
from anchorlens.engine.packed.kv_cache import current_cache
from anchorlens.engine.routing import choose_route
from anchorlens.engine.running import ready_to_run
from anchorlens.engine.workload import checked_batch
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt
from anchorlens.tokens.batch import Batch


def remember(model: Model, batch: Batch, *, last_layer: int = -1) -> None:
    """Fill the KV cache of a `reuse` block with some rows, so that later calls need not run them.

    This pays in a training loop, or before several edits of the same rows. It replaces what the
    cache held, and stops when the cache is full.

    Args:
        model: The model.
        batch: The rows, or the start of each, as `batch.keep("answer.before")` gives.
        last_layer: The last layer that later calls will read. One that reads further gains nothing.

    Raises:
        AnchorlensError: Outside a `reuse` block for this model.

    Example:
        >>> edits = [al.Rescale("subject", "answer", factor) for factor in (0.5, 2.0)]
        >>> with al.reuse(model):
        ...     al.remember(model, batch.keep("answer.before"))
        ...     readout = al.Activations("mlp_out", "answer")
        ...     [al.read(model, batch, readout, edit=edit).shape for edit in edits]
        [torch.Size([3, 12, 768]), torch.Size([3, 12, 768])]
    """
    adapter = adapt(model)
    if (cache := current_cache(adapter)) is None:
        raise AnchorlensError("remember() works only inside `with reuse(model):`.")
    batch = checked_batch(adapter, batch)
    depth = 1 + check_layers(integer(last_layer, "last_layer"), adapter.n_layers)[-1]

    def prefill(rows: Int[Tensor, " row"], batch_tokens: int) -> None:
        decoder = CachedDecoder(adapter, batch, rows, [], 0, batch_tokens, depth)
        with fast_layers(adapter):
            decoder.prefill()
        decoder.save(cache, [[]] * len(rows))

    cache.clear()
    with ready_to_run(adapter):
        if choose_route(adapter, int(batch.lengths.max())).name == "engine":
            # The cache holds one micro-batch, so only the first runs, and it is as full as can be.
            microbatches = replace(cached_microbatches(adapter, batch, 0, depth), even=False)
            next(microbatches.run(prefill, adapter))
