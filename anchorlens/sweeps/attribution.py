"""Attribution patching: an estimate of a whole sweep from one forward and one backward pass."""

from dataclasses import replace
from functools import partial

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from anchorlens.engine.changes import Apply, Change, Layers
from anchorlens.engine.layout import Layout
from anchorlens.engine.running import run
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model
from anchorlens.models.adapters.sites import EDGE_SITES
from anchorlens.readouts import ReadoutLike
from anchorlens.sweeps.curves import EffectCurve
from anchorlens.sweeps.schedules import Schedule
from anchorlens.sweeps.sweeping import Edits, Normalize, SweepSetup, Under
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

    Args:
        model: The model.
        batch: Any number of rows.
        edit: An edit, or a dict of named edits.
        readout: What to measure. It must give one differentiable number for each example.
        schedule: By default `each_layer()`.
        normalize: As for `sweep`.
        under: As for `sweep`.
        under_layers: As for `sweep`.

    Returns:
        A curve like that of `sweep`, with `estimate` set.

    Raises:
        AnchorlensError: As `sweep` does, and where there is no such estimate: for `KL`, a readout
            with a layer axis, or edits to the residual stream at several layers of one step.

    Example:
        >>> edit = al.Ablate("answer.before.last", "z")
        >>> curve = al.attribute(model, batch, edit, al.LogProb("answer"), al.each_head())
        >>> curve.estimate, curve.effect.shape
        (True, torch.Size([3, 12, 12]))
    """
    setup = SweepSetup(model, batch, edit, readout, schedule, under, under_layers)
    _check_linear(setup)
    donor = setup.read_donor(normalize)
    n_edits, n_layers, n_heads = setup.shape
    # Each edit is mixed in with a weight of zero, whose gradient is the estimate.
    gates = [torch.zeros(len(batch), n_layers, n_heads, requires_grad=True) for _ in range(n_edits)]
    changes = [
        gated
        for gate, changes in zip(gates, setup.workload.edits, strict=True)
        for change in changes
        for gated in _gated(change, gate)
    ]
    all_layers = tuple(range(n_layers))
    results, route = run(setup.workload.with_edit(changes, all_layers), loss=_sum_of_scalars)

    slopes = torch.stack([torch.zeros_like(g) if g.grad is None else g.grad for g in gates], dim=1)
    edited = torch.tensor([[float(k in layers) for k in all_layers] for layers in setup.layers])
    effect = einsum(slopes, edited, "row edit layer head, step layer -> row edit step head")
    untouched = results["", 0]
    curve = setup.curve(untouched, untouched[:, None, None, None] + effect, route, donor, normalize)
    return replace(curve, estimate=True)


def _check_linear(setup: SweepSetup) -> None:
    if setup.readout.per_layer:
        raise AnchorlensError("attribute needs one number for each example. Try probes.at(layer).")
    if setup.readout.compares:
        raise AnchorlensError(
            f"{setup.readout.label} has no slope at the untouched run. Use sweep."
        )
    residual = any(change.site.startswith("resid") for change in setup.changes)
    if residual and any(len(layers) > 1 for layers in setup.layers):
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

    def record_difference(apply: Apply, x: Tensor, at: Layout) -> Tensor:
        edited = apply(x.detach(), at)
        # A score of -inf has no finite difference, but the pattern that follows from it does.
        compare = _pattern if change.site == "scores" else (lambda y: y)
        pending.append((compare(edited) - compare(x)).detach())
        return x

    def add_difference(x: Tensor, at: Layout) -> Tensor:
        weight = gate[at.row, at.layer].to(x)
        if change.site in EDGE_SITES:
            weight = rearrange(weight, "seq query head -> seq head query")
        return x + (weight if x.ndim == 3 else weight[..., None]) * pending.pop().to(x)

    site = "pattern" if change.site == "scores" else change.site
    return [
        replace(change, prepare=lambda rows: partial(record_difference, change.prepare(rows))),
        replace(change, site=site, prepare=lambda _: add_difference),
    ]
