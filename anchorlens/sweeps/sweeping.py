"""Sweeps: for each step of a schedule, a readout with an edit less the readout without it."""

from collections.abc import Mapping
from dataclasses import replace
from os.path import commonprefix
from types import EllipsisType
from typing import Literal, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.arguments import check_layers, one_of
from anchorlens.edits import Ablate, Edit, Patch
from anchorlens.engine import Route, read
from anchorlens.engine.changes import Change, Context, Layers, bind
from anchorlens.engine.running import run
from anchorlens.engine.workload import Step, Workload
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt
from anchorlens.readouts import ReadoutLike
from anchorlens.sweeps.curves import EffectCurve
from anchorlens.sweeps.schedules import Schedule, each_layer
from anchorlens.tokens.batch import Batch, require

Edits: TypeAlias = Edit | Mapping[str, Edit]
#: `...` means that `under` was left out. `None` says that there is none on purpose, as in a loop.
Under: TypeAlias = Edit | EllipsisType | None
Normalize: TypeAlias = bool | Literal["mean"]

# A smaller gap between the donor and the baseline may be only rounding.
_SMALLEST_GAP = 1e-5


def sweep(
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
    """Apply an edit at each step of a schedule, and measure what it does to a readout.

    To damage a clean run, sweep it with a `Patch` from the corrupted batch. To restore a corrupted
    run, sweep that with a `Patch` from the clean one.

    Args:
        model: The model.
        batch: Any number of rows.
        edit: An edit, or a dict of named edits, which share one untouched run and add an axis.
        readout: What to measure. If it has a layer axis, step k reads layer k.
        schedule: By default `each_layer()`.
        normalize: For a `Patch`, divide the effect by the gap between the donor's readout and the
            baseline, so that 1 means "as in the donor". `True` uses each example's own gap, and
            `"mean"` their mean, which is steadier where some gaps are small.
        under: An edit that holds throughout, baseline included, like the noise of causal tracing.
        under_layers: Where `under` applies; by default at every layer.

    Returns:
        The readout without and with the edit, for each example and step.

    Raises:
        AnchorlensError: As `read` does, and if `normalize` has no single donor or no gap, or
            `each_head()` is given a site without heads.

    Example:
        >>> edits = {name: al.Knockout(name) for name in ("subject", "relation")}
        >>> curve = al.sweep(model, batch, edits, al.LogProb("answer"))
        >>> curve.axes, curve.effect.shape
        (('anchor', 'layer'), torch.Size([3, 2, 12]))
    """
    setup = SweepSetup(model, batch, edit, readout, schedule, under, under_layers)
    donor, steps = setup.read_donor(normalize), setup.steps()
    results, route = run(replace(setup.workload, steps=steps))
    values = torch.stack([results["", step] for step in range(len(steps))], dim=1)
    if setup.readout.per_layer:
        # Either each step has read one layer, or one step has read them all.
        values = values.flatten(1, 2)
    return setup.curve(results["", None], values.unflatten(1, setup.shape), route, donor, normalize)


class SweepSetup:
    """The checked arguments of `sweep` or `attribute`.

    Attributes:
        workload: The batch, the readout and the edits, but no steps yet.
        layers: The layers that each step of the schedule edits.
        heads: The heads that get a step each, or just `None`.
        shape: How many edits, layers and heads the result has.
    """

    def __init__(
        self,
        model: Model,
        batch: Batch,
        edit: Edits,
        readout: ReadoutLike,
        schedule: Schedule | None,
        under: Under,
        under_layers: Layers,
    ) -> None:
        adapter, schedule = adapt(model), each_layer() if schedule is None else schedule
        if not isinstance(schedule, Schedule):
            raise AnchorlensError(
                "schedule must be each_layer(), window(n), cumulative() or each_head()."
            )
        workload = Workload.of(adapter, batch, {"": readout})
        context = Context(adapter, workload.batch, tuple(range(adapter.n_layers)))
        self.readout, self.by_head = workload.readouts[""].readout, schedule.by_head
        if self.readout.per_layer and workload.readouts[""].layers != context.layers:
            raise AnchorlensError(
                "Step k of a sweep reads layer k, so the readout needs every layer."
            )
        self.names = tuple(map(str, edit)) if isinstance(edit, Mapping) else ()
        self.edits = list(edit.values()) if isinstance(edit, Mapping) else [edit]
        if not self.edits:
            raise AnchorlensError("There are no edits to sweep.")
        self.workload = replace(workload, edits=[bind(one, context) for one in self.edits])
        self.title = f"{_title(self.edits)}, {schedule.name}"
        if under is ... and under_layers is not None:
            raise AnchorlensError("under_layers says where `under` applies, but there is no under.")
        if under is not ... and under is not None:
            held = replace(context, layers=check_layers(under_layers, adapter.n_layers))
            self.workload = replace(self.workload, background=bind(under, held))
            self.title += f", under {under.label}"
        self.changes = [change for changes in self.workload.edits for change in changes]
        self.heads = _heads(self.changes) if self.by_head else [None]
        self.layers = schedule.layers(adapter.n_layers)
        self.shape = len(self.edits), len(self.layers), len(self.heads)

    def steps(self) -> list[Step]:
        """The runs that the sweep needs, by edit, layer and head."""
        edits, per_layer = range(len(self.edits)), self.readout.per_layer
        # Layer k cannot see later layers, so one run gives every step that agrees with it up to k.
        last = self.layers[-1]
        nested = all(_up_to(k, layers) == _up_to(k, last) for k, layers in enumerate(self.layers))
        if per_layer and nested and not self.by_head:
            return [Step(last, edit) for edit in edits]
        return [
            Step(layers, edit, head, k if per_layer else None)
            for edit in edits
            for k, layers in enumerate(self.layers)
            for head in self.heads
        ]

    def read_donor(self, normalize: Normalize) -> Float[Tensor, "example ..."] | None:
        """The readout on the batch that the patches come from, if effects are to be normalised."""
        if not one_of(normalize, "normalize", [False, True, "mean"]):
            return None
        donors = [edit.donor for edit in self.edits if isinstance(edit, Patch)]
        if len(donors) < len(self.edits) or any(donor is not donors[0] for donor in donors):
            raise AnchorlensError("normalize needs a Patch, or several that share one donor.")
        if self.readout.compares:
            raise AnchorlensError(
                f"{self.readout.label} is measured against each batch's own run, so it has no gap."
            )
        return read(self.workload.model.model, donors[0], self.readout)

    def curve(
        self,
        untouched: Float[Tensor, "example ..."],
        intervened: Float[Tensor, "example edit layer head ..."],
        route: Route,
        donor: Float[Tensor, "example ..."] | None,
        normalize: Normalize,
    ) -> EffectCurve:
        """The result, without the axes that were not asked for."""
        used = {"anchor": bool(self.names), "layer": True, "head": self.by_head}
        index = (slice(None), *(slice(None) if kept else 0 for kept in used.values()))

        def for_each_step(values: Tensor) -> Tensor:
            by_layer = values if self.readout.per_layer else values[:, None]
            return by_layer[:, None, :, None].expand_as(intervened)[index].contiguous()

        return EffectCurve(
            baseline=for_each_step(untouched),
            intervened=intervened[index].contiguous(),
            axes=tuple(axis for axis, kept in used.items() if kept),
            anchors=self.names,
            title=self.title,
            label=f"{'share of the gap in' if normalize else 'change in'} {self.readout.label}",
            gap=None if donor is None else for_each_step(_gap(donor - untouched, normalize)),
            route=route.name,
        )


def _title(edits: list[Edit]) -> str:
    """The words that the edits' labels start with, such as "Patch of mlp_out"."""
    labels = [edit.label.split() for edit in edits]
    if not commonprefix(labels) and all(isinstance(edit, Ablate) for edit in edits):
        labels = [["Ablation", *label[2:]] for label in labels]
    words = commonprefix(labels)
    return " ".join(words).removesuffix(" at").removesuffix(" of") or "Edits"


def _up_to(last: int, layers: tuple[int, ...]) -> list[int]:
    return [layer for layer in layers if layer <= last]


def _heads(changes: list[Change]) -> list[int | None]:
    masks = [change.heads for change in changes if change.heads is not None]
    if len(masks) < len(changes):
        raise AnchorlensError("each_head() needs a site with heads: z, k, v, or attention edges.")
    if len({mask.shape for mask in masks}) > 1:
        raise AnchorlensError("each_head() cannot mix query heads with key-value heads.")
    if not all(mask.all() for mask in masks):
        raise AnchorlensError("each_head() chooses the heads itself; leave heads= out of the edit.")
    return list(range(masks[0].shape[1]))


def _gap(gap: Float[Tensor, "example ..."], normalize: Normalize) -> Float[Tensor, "example ..."]:
    gap = gap.mean(0, keepdim=True).expand_as(gap) if normalize == "mean" else gap
    require(
        (gap.abs() > _SMALLEST_GAP).reshape(len(gap), -1).any(-1),
        "The donor's readout equals the baseline, so there is no gap to normalise by,",
    )
    # At a layer that the difference has not reached there is no share to give.
    return gap.masked_fill(gap.abs() <= _SMALLEST_GAP, torch.nan)
