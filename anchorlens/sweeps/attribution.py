"""Attribution patching: an estimate of a whole sweep from the readout's gradients."""

from dataclasses import replace
from typing import Literal, TypeAlias, get_args

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from anchorlens.arguments import integer, one_of
from anchorlens.engine import Route
from anchorlens.engine.changes import Layers
from anchorlens.engine.running import run
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model
from anchorlens.readouts import ReadoutLike
from anchorlens.sweeps import gates
from anchorlens.sweeps.checking import checked
from anchorlens.sweeps.curves import EffectCurve
from anchorlens.sweeps.integration import integrate
from anchorlens.sweeps.schedules import Schedule
from anchorlens.sweeps.sweeping import Edits, Normalize, SweepSetup, Under
from anchorlens.tokens.batch import Batch

Method: TypeAlias = Literal["gradient", "integrated"]


@torch.inference_mode(False)
def attribute(
    model: Model,
    batch: Batch,
    edit: Edits,
    readout: ReadoutLike,
    schedule: Schedule | None = None,
    *,
    method: Method = "gradient",
    steps: int = 1,
    check: int = 0,
    seed: int = 0,
    normalize: Normalize = False,
    under: Under = ...,
    under_layers: Layers = None,
    read_layer: int | None = None,
    axis: str | None = None,
) -> EffectCurve:
    """Attribution patching: an estimate of `sweep`, with the same arguments.

    The effect of each step is taken to be the change that the edit makes to the activations, times
    the readout's gradient there.

    Args:
        model: The model.
        batch: Any number of rows.
        edit: An edit, or a dict of edits.
        readout: What to measure. It must give one differentiable number for each example.
        schedule: By default `each_layer()`.
        method: `gradient` takes the gradient of the untouched run, in one backward pass. That is
            close for small changes, such as to one head. `integrated` takes it on the way to the
            edited activations, for a few neighbouring layers at a time. It is closer for large
            changes, such as to the residual stream or MLP outputs, but can still be far off.
        steps: At how many points of that way `integrated` takes the gradient. One is its middle.
        check: Run this many of the strongest cells exactly, and as many others drawn at random.
            Their values replace the estimates, and the random ones show how wrong the rest are.
        seed: Seeds that draw.
        normalize: As for `sweep`.
        under: As for `sweep`.
        under_layers: As for `sweep`.
        read_layer: The layer to read, of a readout that has a layer axis.
        axis: As for `sweep`.

    Returns:
        A curve like that of `sweep`, with `estimate` set. With `check` it is a `CheckedCurve`,
        which also has `checked`, `error` and `relative_error`.

    Raises:
        AnchorlensError: As `sweep` does, and where there is no such estimate: for `KL`, a readout
            of several layers, or edits to the residual stream at several layers of one step.

    Example:
        >>> edit = al.Ablate("answer.before.last", "z")
        >>> curve = al.attribute(model, batch, edit, al.LogProb("answer"), al.each_head())
        >>> curve.estimate, curve.effect.shape
        (True, torch.Size([3, 12, 12]))
        >>> work = model, batch, al.Ablate("subject", "mlp_out"), al.LogProb("answer")
        >>> curve = al.attribute(*work, method="integrated", check=2)
        >>> int(curve.checked.sum())  # The two strongest layers, and two at random.
        4
    """
    method, steps = one_of(method, "method", get_args(Method)), integer(steps, "steps", least=1)
    check, seed = integer(check, "check, a number of cells,", least=0), integer(seed, "seed")
    if method == "gradient" and steps > 1:
        raise AnchorlensError("steps is for integrated gradients. Add method='integrated'.")
    setup = SweepSetup(model, batch, edit, readout, schedule, under, under_layers, read_layer, axis)
    _check_linear(setup)
    if method != "gradient" and any(change.path for change in setup.changes):
        raise AnchorlensError(
            "A PathPatch is estimated only by method='gradient'. For integrated gradients along "
            "edges, use attribute_edges(..., steps=5)."
        )
    donor = setup.read_donors(normalize).get("")
    untouched, effect, route = _gradient(setup) if method == "gradient" else integrate(setup, steps)
    intervened = untouched[:, None, None, None] + effect
    baseline = untouched[:, None] if setup.readout.per_layer else untouched
    curve = replace(setup.curve(baseline, intervened, route, donor, normalize), estimate=True)
    return checked(setup, curve, check, seed) if check else curve


def _gradient(
    setup: SweepSetup,
) -> tuple[Float[Tensor, " example"], Float[Tensor, "example edit step head"], Route]:
    """The untouched readout, the estimated effect of each cell, and the route that gave them."""
    workload, all_layers = setup.workload, tuple(range(setup.workload.model.n_layers))
    shape = len(workload.batch), len(all_layers), len(setup.heads)
    # Each edit is mixed in with a weight of zero, whose gradient is the estimate.
    weights = [torch.zeros(shape, requires_grad=True) for _ in workload.edits]
    changes = [
        gated
        for weight, changes in zip(weights, workload.edits, strict=True)
        for change in changes
        for gated in gates.gated(change, weight)
    ]

    def loss(values: Tensor, _: Tensor) -> Float[Tensor, ""]:
        return gates.total(values.unbind(1) if setup.readout.per_layer else [values])

    results, route = run(workload.with_edit(changes, all_layers), loss)
    slopes = torch.stack([torch.zeros(shape) if w.grad is None else w.grad for w in weights], dim=1)
    edited = torch.tensor([[float(k in layers) for k in all_layers] for layers in setup.layers])
    effect = einsum(slopes, edited, "row edit layer head, step layer -> row edit step head")
    return results["", 0].flatten(), effect, route


def _check_linear(setup: SweepSetup) -> None:
    if setup.readout.per_layer and len(setup.workload.readouts[""].layers) > 1:
        raise AnchorlensError(
            "attribute needs one number for each example. Pass read_layer=, or probes.at(layer)."
        )
    if setup.readout.compares:
        raise AnchorlensError(
            f"{setup.readout.label} has no slope at the untouched run. Use sweep."
        )
    for changes in setup.workload.edits:
        residual = {k for change in filter(gates.is_residual, changes) for k in change.layers}
        if any(len(residual.intersection(layers)) > 1 for layers in setup.layers):
            raise AnchorlensError(
                "Edits to the residual stream at several layers overwrite each other, so their "
                "estimates do not add up. Use each_layer(), or sweep."
            )
