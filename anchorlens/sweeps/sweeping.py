"""Sweeps: for each step of a schedule, a readout with an edit less the readout without it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from os.path import commonprefix
from types import EllipsisType
from typing import Literal, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import engine
from anchorlens.arguments import check_layers, one_of
from anchorlens.edits import Ablate, Change, Edit, Patch
from anchorlens.engine import Job, Step
from anchorlens.engine.running import Layers, ReadoutLike
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt
from anchorlens.readouts import Readout
from anchorlens.sweeps.curves import EffectCurve
from anchorlens.sweeps.schedules import Schedule, each_layer
from anchorlens.tokens.batch import Batch, require

Edits: TypeAlias = Edit | Mapping[str, Edit]
#: An edit, None for a deliberate none, as in a loop over several, or `...` if it was left out.
Under: TypeAlias = Edit | EllipsisType | None
Normalize: TypeAlias = bool | Literal["mean"]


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
        readout: What to measure. Of one with a layer axis, step k reads layer k.
        schedule: By default `each_layer()`.
        normalize: For a `Patch`, divide the effect by the gap between the donor's readout and the
            baseline, so that 1 means "as in the donor". `True` uses each example's own gap, and
            `"mean"` their mean, which is steadier where some gaps are small.
        under: An edit that holds throughout, baseline included, like the noise of causal tracing.
        under_layers: Where `under` applies; by default at every layer.
    """
    plan = Plan.of(model, batch, edit, readout, schedule, under, under_layers)
    gap = plan.donor_readout(normalize)
    steps = plan.steps()
    outcome = engine.run(replace(plan.job, steps=steps))
    values = torch.stack([outcome.values["", step] for step in range(len(steps))], dim=1)
    # Whether steps read one layer each or one step reads all, this gives [edit, layer, head].
    intervened = (values.flatten(1, 2) if plan.readout.per_layer else values).unflatten(
        1, plan.shape
    )
    return plan.curve(outcome.values["", None], intervened, outcome.route.name, gap, normalize)


@dataclass(frozen=True)
class Plan:
    """A sweep's input, checked, and the shape of its result."""

    job: Job
    edit: Edits
    readout: Readout
    schedule: Schedule
    layers: list[tuple[int, ...]]
    heads: Sequence[int | None]
    title: str

    @classmethod
    def of(
        cls,
        model: Model,
        batch: Batch,
        edit: Edits,
        readout: ReadoutLike,
        schedule: Schedule | None,
        under: Under,
        under_layers: Layers,
    ) -> "Plan":
        """Check everything that can be checked before a model runs."""
        adapter, schedule = adapt(model), each_layer() if schedule is None else schedule
        if not isinstance(schedule, Schedule):
            raise AnchorlensError(
                "schedule must be each_layer(), window(n), cumulative() or each_head()."
            )
        job = engine.make_job(adapter, batch, {"": readout})
        batch = job.batch
        tap, everywhere = job.taps[""], check_layers(None, adapter.n_layers)
        if tap.readout.per_layer and tap.layers != everywhere:
            raise AnchorlensError(
                "Step k of a sweep reads layer k, so the readout needs every layer."
            )
        if not (edits := _listed(edit)):
            raise AnchorlensError("There are no edits to sweep.")
        job = replace(job, edits=[engine.bind(adapter, batch, one, everywhere) for one in edits])
        if under is ... and under_layers is not None:
            raise AnchorlensError("under_layers says where `under` applies, but there is no under.")
        under = None if under is ... else under
        if under is not None:
            held = check_layers(under_layers, adapter.n_layers)
            job = replace(
                job, background=engine.bind(adapter, batch, under, held), background_layers=held
            )
        heads = (
            _heads([c for changes in job.edits for c in changes]) if schedule.by_head else [None]
        )
        title = f"{_title(edits)}, {schedule.name}" + (f", under {under.label}" if under else "")
        return cls(
            job, edit, tap.readout, schedule, schedule.layers(adapter.n_layers), heads, title
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """How many edits, layers and heads."""
        return len(self.job.edits), len(self.layers), len(self.heads)

    def steps(self) -> list[Step]:
        """The runs that the sweep needs, by edit, layer and head."""
        edits, per_layer = range(len(self.job.edits)), self.readout.per_layer
        # Layer k cannot see later layers, so one run gives every step that agrees with it up to k.
        last = self.layers[-1]
        nested = all(_up_to(k, layers) == _up_to(k, last) for k, layers in enumerate(self.layers))
        if per_layer and nested and not self.schedule.by_head:
            return [Step(last, edit) for edit in edits]
        return [
            Step(layers, edit, head, k if per_layer else None)
            for edit in edits
            for k, layers in enumerate(self.layers)
            for head in self.heads
        ]

    def donor_readout(self, normalize: Normalize) -> Float[Tensor, "example ..."] | None:
        """The readout on the batch that the patches come from, if it is to normalise by."""
        if not one_of(normalize, "normalize", [False, True, "mean"]):
            return None
        edits = _listed(self.edit)
        donors = [edit.donor for edit in edits if isinstance(edit, Patch)]
        if len(donors) < len(edits) or any(a is not b for a, b in pairwise(donors)):
            raise AnchorlensError("normalize needs a Patch, or several that share one donor.")
        if self.readout.compares:
            raise AnchorlensError(
                f"{self.readout.label} is measured against each batch's own run, so it has no gap."
            )
        return engine.read(self.job.model.model, donors[0], self.readout)

    def curve(
        self,
        untouched: Float[Tensor, "example ..."],
        intervened: Float[Tensor, "example edit layer head ..."],
        route: str,
        donor: Float[Tensor, "example ..."] | None,
        normalize: Normalize,
    ) -> EffectCurve:
        """The result, without the axes that were not asked for."""
        named, by_head = isinstance(self.edit, Mapping), self.schedule.by_head

        def arranged(values: Tensor) -> Tensor:
            if values is not intervened:
                values = values if self.readout.per_layer else values[:, None]
                values = values[:, None, :, None].expand_as(intervened)
            return values[
                :, slice(None) if named else 0, :, slice(None) if by_head else 0
            ].contiguous()

        return EffectCurve(
            baseline=arranged(untouched),
            intervened=arranged(intervened),
            axes=("anchor",) * named + ("layer",) + ("head",) * by_head,
            anchors=tuple(map(str, self.edit)) if isinstance(self.edit, Mapping) else (),
            title=self.title,
            label=f"{'share of the gap in' if normalize else 'change in'} {self.readout.label}",
            gap=None if donor is None else arranged(_gap(donor - untouched, normalize)),
            route=route,
        )


def _listed(edit: Edits) -> list[Edit]:
    return list(edit.values()) if isinstance(edit, Mapping) else [edit]


def _title(edits: list[Edit]) -> str:
    """The words that the edits' labels start with, such as "Patch of mlp_out"."""
    labels = [edit.label.split() for edit in edits]
    if not commonprefix(labels) and all(isinstance(edit, Ablate) for edit in edits):
        labels = [["Ablation", *label[2:]] for label in labels]
    words = commonprefix(labels)
    return " ".join(words).removesuffix(" at").removesuffix(" of") or "Edits"


def _up_to(last: int, layers: tuple[int, ...]) -> list[int]:
    return [layer for layer in layers if layer <= last]


def _heads(changes: list[Change]) -> range:
    masks = [change.heads for change in changes if change.heads is not None]
    if len(masks) < len(changes):
        raise AnchorlensError("each_head() needs a site with heads: z, k, v, or attention edges.")
    if len({mask.shape for mask in masks}) > 1:
        raise AnchorlensError("each_head() cannot mix query heads with key-value heads.")
    if not all(mask.all() for mask in masks):
        raise AnchorlensError("each_head() chooses the heads itself; leave heads= out of the edit.")
    return range(masks[0].shape[1])


def _gap(gap: Float[Tensor, "example ..."], normalize: Normalize) -> Float[Tensor, "example ..."]:
    gap = gap.mean(0, keepdim=True).expand_as(gap) if normalize == "mean" else gap
    require(
        (gap.abs() > 1e-5).reshape(len(gap), -1).any(-1),
        "The donor's readout equals the baseline, so there is no gap to normalise by,",
    )
    # At a layer that the difference has not reached there is no share to give.
    return gap.masked_fill(gap.abs() <= 1e-5, torch.nan)
