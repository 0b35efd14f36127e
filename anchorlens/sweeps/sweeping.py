"""Sweeps: for each step of a schedule, a readout with an edit less the readout without it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from types import EllipsisType
from typing import Any, Literal, TypeAlias, overload

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens.arguments import check_layers, integer, one_of
from anchorlens.edits import Ablate, Edit
from anchorlens.engine import Route
from anchorlens.engine.changes import Change, Context, Layers, bind
from anchorlens.engine.running import run
from anchorlens.engine.workload import BoundReadout, Step, Workload
from anchorlens.errors import AnchorlensError, reraised_as
from anchorlens.models import Adapter, Model, adapt
from anchorlens.readouts import LogitLens, Readout, ReadoutLike
from anchorlens.sweeps.curves import EffectCurve, check_axes, dict_axis
from anchorlens.sweeps.positions import split_by_position
from anchorlens.sweeps.schedules import Schedule, all_layers, each_layer
from anchorlens.tokens.batch import Batch, require

Edits: TypeAlias = Edit | Mapping[Any, Edit]
#: `...` means that `under` was left out. `None` says that there is none on purpose, as in a loop.
Under: TypeAlias = Edit | EllipsisType | None
Normalize: TypeAlias = bool | Literal["mean"]

# A smaller gap between the donor and the baseline may be only rounding.
_SMALLEST_GAP = 1e-5


@overload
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
    read_layer: int | None = None,
    axis: str | None = None,
) -> EffectCurve: ...
@overload
def sweep(
    model: Model,
    batch: Batch,
    edit: Edits,
    readout: Mapping[str, ReadoutLike],
    schedule: Schedule | None = None,
    *,
    normalize: Normalize = False,
    under: Under = ...,
    under_layers: Layers = None,
    read_layer: int | None = None,
    axis: str | None = None,
) -> dict[str, EffectCurve]: ...
def sweep(
    model: Model,
    batch: Batch,
    edit: Edits,
    readout: Any,
    schedule: Schedule | None = None,
    *,
    normalize: Normalize = False,
    under: Under = ...,
    under_layers: Layers = None,
    read_layer: int | None = None,
    axis: str | None = None,
) -> Any:
    """Apply an edit at each step of a schedule, and measure what it does to a readout.

    To damage a clean run, sweep it with a `Patch` from the corrupted batch. To restore a corrupted
    run, sweep that with a `Patch` from the clean one.

    Args:
        model: The model.
        batch: Any number of rows.
        edit: An edit, or a dict of edits, which share one untouched run and add an axis. Its keys
            are names, or numbers such as strengths.
        readout: What to measure, or a dict of readouts, which are all measured in the same runs.
            If a readout has several layers, step k reads layer k.
        schedule: By default `each_layer()`.
        normalize: For a `Patch`, divide the effect by the gap between the donor's readout and the
            baseline, so that 1 means "as in the donor". `True` uses each example's own gap, and
            `"mean"` their mean, which is steadier where some gaps are small.
        under: An edit that holds throughout, baseline included, like the noise of causal tracing.
        under_layers: Where `under` applies; by default at every layer.
        read_layer: Read this layer at every step, of each readout that has a layer axis.
        axis: The name of the axis that a dict of edits adds. By default it is `strength` if the
            keys are numbers, and otherwise `anchor`.

    Returns:
        The readout without and with the edit, for each example and step. A step that edits nothing
        gives NaN. A dict of readouts gives a dict of such curves.

    Raises:
        AnchorlensError: As `read` does, and if `normalize` has no single donor or no gap, or
            `each_head()` is given a site without heads.

    Example:
        >>> edits = {name: al.Knockout(name) for name in ("subject", "relation")}
        >>> curve = al.sweep(model, batch, edits, al.LogProb("answer"))
        >>> curve.axes, curve.effect.shape
        (('anchor', 'layer'), torch.Size([3, 2, 12]))
        >>> readouts = {"answer": al.LogProb("answer"), "kl": al.KL()}
        >>> al.sweep(model, batch, al.Knockout("subject"), readouts)["kl"].effect.shape
        torch.Size([3, 12])
    """
    setup = SweepSetup(model, batch, edit, readout, schedule, under, under_layers, read_layer, axis)
    steps, edits = setup.steps(), setup.workload.edits
    made = [step for step in steps if _applying(edits[step.edit], step.layers)]
    if not made:
        raise AnchorlensError("The edit applies at none of the layers that the schedule edits.")
    # A step in which nothing applies is not run. It stands in for a gap, so any result will do.
    place = {step: index for index, step in enumerate(made)}
    workload = replace(setup.workload, steps=made)
    if isinstance(readout, Mapping):
        for name, bound in workload.readouts.items():
            with reraised_as(f"For the readout {name!r}", AnchorlensError):
                replace(workload, readouts={name: bound}).check_edits_reach_readouts()
    donors = setup.read_donors(normalize)
    results, route = run(workload)
    n_edits, _, n_heads = setup.shape
    curves = {}
    for name, bound in workload.readouts.items():
        values = torch.stack([results[name, place.get(step, 0)] for step in steps], dim=1)
        if bound.readout.per_layer:
            # Either each step has read one layer, or one step has read them all.
            values = values.flatten(1, 2)
        values = values.unflatten(1, (n_edits, -1, n_heads))
        untouched = results[name, None]
        curves[name] = setup.curve(untouched, values, route, donors.get(name), normalize, name)
    return curves if isinstance(readout, Mapping) else curves[""]


class SweepSetup:
    """The checked arguments of `sweep` or `attribute`.

    Attributes:
        workload: The batch, the readouts and the edits, but no steps yet. A lone readout is named
            "". In a sweep by position, each edit appears once for each position.
        layers: The layers that each step of the schedule edits.
        heads: The heads that get a step each, or just `None`.
        shape: How many edits the workload has, and how many layers and heads each is swept over.
        tokens: In a sweep by position, the tokens that are edited: `[example, edit, position]`.
    """

    def __init__(
        self,
        model: Model,
        batch: Batch,
        edit: Edits,
        readout: ReadoutLike | Mapping[str, ReadoutLike],
        schedule: Schedule | None,
        under: Under,
        under_layers: Layers,
        read_layer: int | None = None,
        axis: str | None = None,
    ) -> None:
        adapter, schedule = adapt(model), each_layer() if schedule is None else schedule
        if not isinstance(schedule, Schedule):
            raise AnchorlensError(
                "schedule must be each_layer(), window(n), cumulative(), each_head(), "
                "each_position() or all_layers()."
            )
        self.by_head, self.by_layer = schedule.by_head, schedule.by_layer
        self.read_layer = read_layer
        readouts = readout if isinstance(readout, Mapping) else {"": readout}
        workload = _untouched(adapter, batch, readouts, read_layer)
        context = Context(adapter, workload.batch, tuple(range(adapter.n_layers)))
        self.edits = list(edit.values()) if isinstance(edit, Mapping) else [edit]
        if not self.edits:
            raise AnchorlensError("There are no edits to sweep.")
        if axis is not None and not isinstance(edit, Mapping):
            raise AnchorlensError("axis names the axis of a dict of edits, but there is one edit.")
        self.axis, self.names = (
            dict_axis(list(edit), axis) if isinstance(edit, Mapping) else ("", ())
        )
        if axis is not None:
            check_axes(["position", "layer", "head", "read_head", "feature", axis])
        edits, self.tokens = [bind(one, context) for one in self.edits], None
        self.changes = [change for changes in edits for change in changes]
        if schedule.by_position:
            queries = schedule.by_position == "queries"
            edits, self.tokens = split_by_position(edits, workload.batch, queries)
        self.workload = replace(workload, edits=edits)
        self.title = f"{_title(self.edits)}, {schedule.name}"
        if any(len(change.layers) < adapter.n_layers for change in self.changes):
            self.title = self.title.removesuffix(f", {all_layers().name}")
        if under is ... and under_layers is not None:
            raise AnchorlensError("under_layers says where `under` applies, but there is no under.")
        if under is not ... and under is not None:
            held = replace(context, layers=check_layers(under_layers, adapter.n_layers))
            self.workload = replace(self.workload, background=bind(under, held))
            self.title += f", under {under.label}"
        self.heads = _heads(self.changes) if self.by_head else [None]
        scheduled = schedule.layers(adapter.n_layers)
        self.layers = [_applying(self.changes, layers) or layers for layers in scheduled]
        self.shape = len(edits), len(self.layers), len(self.heads)

    @property
    def readout(self) -> Readout:
        """The readout, where there cannot be several."""
        if list(self.workload.readouts) != [""]:
            raise AnchorlensError("Only sweep and read take a dict of readouts. Pass one of them.")
        return self.workload.readouts[""].readout

    def steps(self) -> list[Step]:
        """The runs that the sweep needs, by edit, layer and head."""
        edits = list(enumerate(self.workload.edits))
        follow = [_follows_step(bound) for bound in self.workload.readouts.values()]
        # Layer k cannot see later layers, so one run gives every step that agrees with it up to k.
        last = self.layers[-1]
        nested = all(_up_to(k, layers) == _up_to(k, last) for k, layers in enumerate(self.layers))
        if nested and (all(follow) or not self.by_layer) and not self.by_head:
            return [Step(_applying(changes, last) or last, edit) for edit, changes in edits]
        return [
            Step(_applying(changes, layers) or layers, edit, head, k if any(follow) else None)
            for edit, changes in edits
            for k, layers in enumerate(self.layers)
            for head in self.heads
        ]

    def read_donors(self, normalize: Normalize) -> dict[str, Float[Tensor, "example ..."]]:
        """Each readout on the batch that the patches come from, if effects are to be normalised."""
        if not one_of(normalize, "normalize", [False, True, "mean"]):
            return {}
        first, *others = (getattr(p, "donor", None) for edit in self.edits for p in edit.parts)
        if not isinstance(first, Batch) or any(other is not first for other in others):
            raise AnchorlensError("normalize needs a Patch, or several that share one donor.")
        # A readout that looks up labels by `rows` must find the batch's own for its donor too.
        batch = self.workload.batch
        donor = first.numbered(batch.rows) if len(first) == len(batch) else first
        readouts = {name: bound.readout for name, bound in self.workload.readouts.items()}
        for readout in readouts.values():
            if readout.compares:
                raise AnchorlensError(
                    f"{readout.label} is measured against each batch's own run, so it has no gap."
                )
        results, _ = run(_untouched(self.workload.model, donor, readouts, self.read_layer))
        return {name: results[name, None] for name in readouts}

    def curve(
        self,
        untouched: Float[Tensor, "example ..."],
        intervened: Float[Tensor, "example edit layer head ..."],
        route: Route,
        donor: Float[Tensor, "example ..."] | None,
        normalize: Normalize,
        name: str = "",
    ) -> EffectCurve:
        """The result of the readout with that name, without the axes that were not asked for."""
        bound = self.workload.readouts[name]
        intervened = intervened.clone()
        intervened[self._gaps()[:, :, : intervened.shape[2]]] = torch.nan
        intervened = intervened.unflatten(1, (len(self.edits), -1))
        used = [
            (self.axis, bool(self.names)),
            ("position", self.tokens is not None),
            ("layer", self.by_layer or _follows_step(bound)),
            ("head", self.by_head),
        ]
        index = (slice(None), *(slice(None) if kept else 0 for _, kept in used))
        axes = [axis for axis, kept in used if kept]
        axes += _own_axes(bound.readout, intervened.ndim - len(index), axes)

        def for_each_step(values: Tensor) -> Tensor:
            by_layer = values if bound.readout.per_layer else values[:, None]
            return by_layer[:, None, None, :, None].expand_as(intervened)[index].contiguous()

        label = bound.readout.label
        if bound.readout.per_layer and not _follows_step(bound):
            label += f" at layer {bound.layers[0]}"
        return EffectCurve(
            baseline=for_each_step(untouched),
            intervened=intervened[index].contiguous(),
            axes=check_axes(axes),
            anchors=self.names if self.axis == "anchor" else (),
            title=self.title,
            label=f"{'share of the gap in' if normalize else 'change in'} {label}",
            gap=None if donor is None else for_each_step(_gap(donor - untouched, normalize)),
            route=route.name,
            coordinates={self.axis: self.names} if self.names and self.axis != "anchor" else {},
            tokens=None if self.tokens is None else self.tokens[index[:2]],
            probabilistic=_probabilistic(bound.readout),
        )

    def _gaps(self) -> Bool[Tensor, "example edit layer"]:
        """The steps that edit nothing: a row lacks the position, or the edit is held elsewhere."""
        applies = torch.zeros(len(self.workload.batch), *self.shape[:2], dtype=torch.bool)
        for edit, changes in enumerate(self.workload.edits):
            for change in changes:
                layers = torch.tensor([not set(change.layers).isdisjoint(k) for k in self.layers])
                rows = change.touched[:, :-1].any(-1, keepdim=True) | (self.tokens is None)
                applies[:, edit] |= rows & layers
        return ~applies


class _SameLayerReadout(BoundReadout):
    """A readout with a layer axis that reads the same one of its layers in every step."""

    def layers_read(self, step: Step | None) -> tuple[int, ...]:
        return self.layers


def _follows_step(bound: BoundReadout) -> bool:
    return bound.readout.per_layer and not isinstance(bound, _SameLayerReadout)


def _untouched(
    model: Adapter, batch: Batch, readouts: Mapping[str, ReadoutLike], read_layer: int | None
) -> Workload:
    """The untouched run, with each readout either following the steps or held to one layer."""
    workload = Workload.of(model, batch, readouts)
    layered = {name: bound for name, bound in workload.readouts.items() if bound.readout.per_layer}
    if read_layer is not None and not layered:
        raise AnchorlensError("read_layer is for a readout with a layer axis. Leave it out.")
    for name, bound in layered.items():
        layers = bound.layers
        if read_layer is not None:
            layers = check_layers(integer(read_layer, "read_layer"), model.n_layers)
        if layers[0] not in bound.layers:
            raise AnchorlensError(
                f"read_layer is {read_layer}, but the readout has layers {list(bound.layers)}."
            )
        if 1 < len(layers) < model.n_layers:
            raise AnchorlensError(
                "Step k of a sweep reads layer k, so the readout needs every layer. To read one "
                "layer at every step, pass read_layer=."
            )
        if len(layers) < model.n_layers:
            layered[name] = _SameLayerReadout(**vars(replace(bound, layers=layers)))
    return replace(workload, readouts={**workload.readouts, **layered})


def _applying(changes: Sequence[Change], layers: tuple[int, ...]) -> tuple[int, ...]:
    """A step's layers, less those at which nothing happens, so that its branch starts later."""
    return tuple(k for k in layers if any(k in change.layers for change in changes))


def _own_axes(readout: Readout, count: int, taken: Sequence[str]) -> list[str]:
    """Names for the axes that a readout has besides the example and the layer."""
    if len(readout.axes) == count:
        return [f"read_{axis}" if axis in taken else axis for axis in readout.axes]
    return ["feature" + (f"_{place + 1}" if place else "") for place in range(count)]


def _probabilistic(readout: object) -> bool:
    """Whether a readout may give probabilities or their logarithms."""
    if isinstance(readout, LogitLens):
        return not readout.rank and _probabilistic(readout.anchor)
    return getattr(readout, "probabilistic", True)


def _title(edits: list[Edit]) -> str:
    """The words that the edits' labels start with, such as "Patch of mlp_out"."""
    labels = [edit.label.split() for edit in edits]
    if not commonprefix(labels) and all(isinstance(edit, Ablate) for edit in edits):
        labels = [["Ablation", *label[2:]] for label in labels]
    words = commonprefix(labels)
    return re.sub(r"( (at|of|to|in|in layers?))+$", "", " ".join(words)) or "Edits"


def _up_to(last: int, layers: tuple[int, ...]) -> list[int]:
    return [layer for layer in layers if layer <= last]


def _heads(changes: list[Change]) -> list[int | None]:
    masks = [change.heads for change in changes if change.heads is not None]
    if len(masks) < len(changes):
        raise AnchorlensError(
            "each_head() needs a site with heads: q, k, v, pattern, z, or attention edges. Any "
            "directions there must be d_head wide."
        )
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
