"""Running rows ahead of time, for work that will come back to them again and again."""

from dataclasses import replace

from jaxtyping import Int
from torch import Tensor

from anchorlens.arguments import check_layers, integer
from anchorlens.engine.cpu import fast_layers
from anchorlens.engine.decoders import CachedDecoder, Request
from anchorlens.engine.memory import current_memory
from anchorlens.engine.routes import choose
from anchorlens.engine.running import checked_batch, prepared
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt
from anchorlens.tokens.batch import Batch


def remember(model: Model, batch: Batch, *, last_layer: int = -1) -> None:
    """Inside `reuse`, run some rows now, so that later work need not run their tokens again.

    It pays in a training loop, or before several edits of the same rows. It replaces what was
    remembered before, and holds as many rows as `reuse` does.

    Args:
        model: The model.
        batch: The rows, or the start of each, as `batch.keep(Anchor("answer").before)` gives.
        last_layer: The last layer that later work will read. Work that reads further gains nothing.
    """
    adapter = adapt(model)
    if (memory := current_memory(adapter)) is None:
        raise AnchorlensError("remember() works only inside `with reuse(model):`.")
    batch = checked_batch(adapter, batch)
    last = check_layers(integer(last_layer, "last_layer"), adapter.n_layers)[-1]
    request = Request(adapter, batch, max_new_tokens=0, last_layer=last)

    def work(rows: Int[Tensor, " row"], batch_tokens: int) -> None:
        decoder = CachedDecoder(request, rows, batch_tokens)
        with fast_layers(adapter):
            decoder.run_prompts()
        decoder.leave(memory, [[]] * len(rows))

    memory.forget()
    with prepared(adapter):
        if (route := choose(adapter, int(batch.lengths.max()))).name == "engine":
            next(replace(request.pieces(route), even=False).run(work, adapter.device))
