"""One run of a model: `read` measures it, and `backward` differentiates it."""

from collections.abc import Mapping
from typing import Any, overload

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.arguments import instance
from anchorlens.engine.changes import Context, EditLike, Layers, bind, edited_layers
from anchorlens.engine.running import Loss, run
from anchorlens.engine.workload import Workload
from anchorlens.models import Model, adapt
from anchorlens.readouts import ReadoutLike
from anchorlens.tokens.batch import Batch


@overload
def read(
    model: Model,
    batch: Batch,
    readout: ReadoutLike,
    *,
    edit: EditLike | None = None,
    layers: Layers = None,
) -> Float[Tensor, "example ..."]: ...
@overload
def read(
    model: Model,
    batch: Batch,
    readout: Mapping[str, ReadoutLike],
    *,
    edit: EditLike | None = None,
    layers: Layers = None,
) -> dict[str, Float[Tensor, "example ..."]]: ...
def read(
    model: Model, batch: Batch, readout: Any, *, edit: EditLike | None = None, layers: Layers = None
) -> Any:
    """Measure a readout for each row, on the untouched model or under an edit.

    Args:
        model: The model.
        batch: Any number of rows. They are split to fit in memory.
        readout: What to measure, or a dict of readouts, which are all measured in one pass.
        edit: An `Edit` to apply.
        layers: Where the edit applies; by default at every layer.

    Returns:
        An fp32 tensor on the CPU with an entry for each row. A dict of readouts gives a dict.

    Raises:
        AnchorlensError: If an anchor, site or layer does not exist, if a row is longer than the
            model's context, or if the edit comes after everything that is read.

    Example:
        >>> before = al.read(model, batch, al.LogProb("answer"))
        >>> after = al.read(model, batch, al.LogProb("answer"), edit=al.Knockout("subject"))
        >>> (after < before).tolist()
        [True, True, True]
    """
    readouts = readout if isinstance(readout, Mapping) else {"": readout}
    results, _ = run(one_run(model, batch, readouts, edit, layers))
    found = {name: results[name, None if edit is None else 0] for name in readouts}
    return found if isinstance(readout, Mapping) else found[""]


@torch.inference_mode(False)
def backward(
    model: Model,
    batch: Batch,
    edit: EditLike,
    readout: ReadoutLike,
    loss: Loss,
    *,
    layers: Layers = None,
) -> Float[Tensor, "example ..."]:
    """Backpropagate a loss on a readout into an edit's tensors, through the frozen model.

    Args:
        model: The model. Its weights get no gradient.
        batch: Any number of rows. They run a few at a time, and their gradients add up.
        edit: An `Edit` that holds tensors which require gradients, such as the factor of `Rescale`.
        readout: What the loss is a function of.
        loss: Takes some rows' readout and their numbers in `batch.rows`, and returns a scalar.
        layers: Where the edit applies; by default at every layer.

    Returns:
        The readout under the edit. The gradients are added to the `.grad` of the edit's tensors.

    Raises:
        AnchorlensError: As `read` does, and if the loss is not one number or has no gradient.

    Example:
        >>> factor = torch.ones(1, 12, requires_grad=True)
        >>> edit = al.Rescale("subject", None, factor)
        >>> values = al.backward(model, batch, edit, al.LogProb("answer"), lambda v, rows: v.sum())
        >>> factor.grad.shape
        torch.Size([1, 12])
    """
    instance(edit, "The edit", EditLike, "backward trains the tensors of an edit.")  # type: ignore[type-abstract]
    results, _ = run(one_run(model, batch, {"": readout}, edit, layers), loss)
    return results["", 0]


def one_run(
    model: Model,
    batch: Batch,
    readouts: Mapping[str, ReadoutLike],
    edit: EditLike | None,
    layers: Layers,
) -> Workload:
    """Check the arguments of `read`, and describe its run."""
    workload = Workload.of(adapt(model), batch, readouts)
    edited = edited_layers(workload.model, edit, layers)
    if edit is None:
        return workload
    return workload.with_edit(bind(edit, Context(workload.model, workload.batch, edited)), edited)
