"""What gradients say about edits, from one forward and one backward pass."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from anchorlens import engine
from anchorlens.edits import Change, Context, Edit, Layout
from anchorlens.edits.attention import edge_change
from anchorlens.edits.base import Apply
from anchorlens.engine import Step
from anchorlens.engine.running import Layers, Loss, ReadoutLike
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt
from anchorlens.sweeps.curves import EffectCurve
from anchorlens.sweeps.schedules import Schedule
from anchorlens.sweeps.sweeping import Edits, Normalize, Plan, Under
from anchorlens.tokens.anchors import AnchorLike
from anchorlens.tokens.batch import Batch


@torch.inference_mode(False)
def attribute(
    model: Model,
    batch: Batch,
    edit: Edits,
    readout: ReadoutLike,
    schedule: Schedule | None = None,
    *,
    normalize: Normalize = False,
    under: Under = ...,
    under_layers: Layers = None,
) -> EffectCurve:
    """Attribution patching: a first-order estimate of `sweep`, with the same arguments.

    The effect of each step is taken to be the change that the edit makes to the activations, times
    the readout's gradient there. That is close for small changes, such as to one head, and can be
    far off for large ones, such as to the residual stream.
    """
    plan = Plan.of(model, batch, edit, readout, schedule, under, under_layers)
    _check_linear(plan)
    donor = plan.donor_readout(normalize)
    n_edits, n_layers, n_heads = plan.shape
    # Each edit is mixed in with a weight of zero, whose gradient is the estimate.
    gates = [torch.zeros(len(batch), n_layers, n_heads, requires_grad=True) for _ in range(n_edits)]
    changes = [
        gated
        for gate, changes in zip(gates, plan.job.edits, strict=True)
        for change in changes
        for gated in _gated(change, gate)
    ]
    job = replace(plan.job, edits=[changes], steps=[Step(tuple(range(n_layers)))], untouched=False)
    outcome = engine.run(job, loss=_sum_of_scalars)

    slopes = torch.stack([torch.zeros_like(g) if g.grad is None else g.grad for g in gates], dim=1)
    edited = torch.tensor([[float(k in layers) for k in range(n_layers)] for layers in plan.layers])
    effect = einsum(slopes, edited, "row edit layer head, step layer -> row edit step head")
    untouched = outcome.values["", 0]
    intervened = untouched[:, None, None, None] + effect
    curve = plan.curve(untouched, intervened, outcome.route.name, donor, normalize)
    return replace(curve, estimate=True)


def _check_linear(plan: Plan) -> None:
    if plan.readout.per_layer:
        raise AnchorlensError("attribute needs one number for each example. Try probes.at(layer).")
    if plan.readout.compares:
        raise AnchorlensError(f"{plan.readout.label} has no slope at the untouched run. Use sweep.")
    residual = any(c.site.startswith("resid") for changes in plan.job.edits for c in changes)
    if residual and any(len(layers) > 1 for layers in plan.layers):
        raise AnchorlensError(
            "Edits to the residual stream at several layers overwrite each other, so their "
            "estimates do not add up. Use each_layer(), or sweep."
        )


def _sum_of_scalars(values: Tensor, _: Tensor) -> Float[Tensor, ""]:
    if values.ndim != 1:
        raise AnchorlensError("attribute needs a readout that gives one number for each example.")
    return values.sum()


def _pattern(scores: Tensor) -> Tensor:
    # Padding on the left can have nothing to attend to.
    return scores.softmax(-1).nan_to_num()


def _gated(change: Change, gate: Float[Tensor, "batch layer head"]) -> list[Change]:
    """Changes that add `gate` times the difference which `change` would make."""
    pending: list[Tensor] = []

    def note(apply: Apply, x: Tensor, at: Layout) -> Tensor:
        edited = apply(x.detach(), at)
        # A score of -inf has no finite difference, but the pattern that follows from it does.
        compare = _pattern if change.site == "scores" else (lambda y: y)
        pending.append((compare(edited) - compare(x)).detach())
        return x

    def mix(x: Tensor, at: Layout) -> Tensor:
        weight = gate[at.row, at.layer].to(x)
        if change.site in ("scores", "pattern"):
            weight = rearrange(weight, "group query head -> group head query")
        return x + (weight if x.ndim == 3 else weight[..., None]) * pending.pop().to(x)

    return [
        replace(change, prepare=lambda rows: partial(note, change.prepare(rows))),
        replace(
            change,
            site="pattern" if change.site == "scores" else change.site,
            prepare=lambda _: mix,
        ),
    ]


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
    """
    if not isinstance(queries, Mapping) or not queries:
        raise AnchorlensError("queries is a dict from names to anchors, such as {'to': 'answer'}.")
    totals = {name: torch.zeros(len(batch), adapt(model).n_layers) for name in queries}
    watch, *more = (_Watch(keys, queries[name], total) for name, total in totals.items())
    engine.backward(model, batch, sum(more, watch), readout, loss)
    return totals


@dataclass(frozen=True, eq=False)
class _Watch(Edit):
    """Leaves attention as it is, and adds up the saliency of some edges as gradients pass."""

    keys: AnchorLike
    queries: AnchorLike
    total: Float[Tensor, "batch layer"]

    def changes(self, context: Context) -> list[Change]:
        change = edge_change(context, "pattern", self.keys, self.queries, None, self._watch)

        def afresh(rows: Tensor) -> Apply:
            # Rows run again if memory runs out, perhaps halfway through their backward pass.
            self.total[rows] = 0
            return change.prepare(rows)

        return [replace(change, prepare=afresh)]

    def _watch(self, pattern: Tensor, edges: Tensor, at: Layout) -> Tensor:
        weights = pattern.detach()

        def add(gradient: Tensor) -> None:
            saliency = ((weights * gradient).abs() * edges.to(weights.device)).float().sum((1, 3))
            self.total[:, at.layer].index_add_(0, at.row.flatten(), saliency.flatten().cpu())

        watched = pattern.clone().requires_grad_()
        watched.register_hook(add)
        return watched
