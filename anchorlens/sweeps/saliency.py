"""The saliency of attention edges: attention times its gradient."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.edits.attention import edge_change
from anchorlens.engine.changes import Apply, Change, Context
from anchorlens.engine.layout import Layout
from anchorlens.engine.running import Loss, run
from anchorlens.engine.workload import Workload
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt
from anchorlens.readouts import ReadoutLike
from anchorlens.tokens.anchors import AnchorLike
from anchorlens.tokens.batch import Batch


@torch.inference_mode(False)
def edge_saliency(
    model: Model,
    batch: Batch,
    keys: AnchorLike,
    queries: Mapping[str, AnchorLike],
    readout: ReadoutLike,
    loss: Loss,
) -> dict[str, Float[Tensor, "example layer"]]:
    """|A ⊙ ∂L/∂A| for the attention pattern A, summed over heads and over edges to `keys`.

    Args:
        model: The model.
        batch: Any number of rows.
        keys: The tokens attended to.
        queries: Named sets of tokens that attend, each of which gets its own sum.
        readout: What the loss is a function of.
        loss: Takes the readout of some rows and their numbers in `batch.rows`, and returns the
            sum of their losses.

    Returns:
        For each name in `queries`, the saliency of its edges in each example and layer.

    Raises:
        AnchorlensError: As `backward` does, and if no query of some row comes after a key.

    Example:
        >>> queries, answer = {"last": "answer.before.last"}, al.LogProb("answer")
        >>> found = al.edge_saliency(model, batch, "subject", queries, answer, lambda v, _: v.sum())
        >>> found["last"].shape
        torch.Size([3, 12])
    """
    if not isinstance(queries, Mapping) or not queries:
        raise AnchorlensError("queries is a dict from names to anchors, such as {'to': 'answer'}.")
    workload = Workload.of(adapt(model), batch, {"": readout})
    context = Context(workload.model, workload.batch, tuple(range(workload.model.n_layers)))
    totals = {name: torch.zeros(len(batch), len(context.layers)) for name in queries}
    changes = [_accumulator(context, keys, queries[name], total) for name, total in totals.items()]
    run(workload.with_edit(changes, context.layers), loss)
    return totals


def _accumulator(
    context: Context, keys: AnchorLike, queries: AnchorLike, total: Float[Tensor, "batch layer"]
) -> Change:
    """A change that leaves attention as it is, and adds to `total` in the backward pass."""

    def watch(pattern: Tensor, edges: Tensor, at: Layout) -> Tensor:
        weights = pattern.detach()

        def add(gradient: Tensor) -> None:
            saliency = ((weights * gradient).abs() * edges.to(weights.device)).float().sum((1, 3))
            total[:, at.layer].index_add_(0, at.row.flatten(), saliency.flatten().cpu())

        watched = pattern.clone().requires_grad_()
        watched.register_hook(add)
        return watched

    change = edge_change(context, "pattern", keys, queries, None, watch)

    def prepare(rows: Tensor) -> Apply:
        # Rows run again if memory runs out, perhaps halfway through their backward pass.
        total[rows] = 0
        return change.prepare(rows)

    return replace(change, prepare=prepare)
