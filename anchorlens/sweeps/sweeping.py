"""Sweeps: for each step of a schedule, a readout with an edit less the readout without it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from types import EllipsisType
from typing import Any, Literal, TypeAlias, overload

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.arguments import check_layers, integer, one_of
from anchorlens.edits import Ablate, Edit, Patch
from anchorlens.engine import Route
from anchorlens.engine.changes import Change, Context, Layers, bind
from anchorlens.engine.running import run
from anchorlens.engine.workload import BoundReadout, Step, Workload
from anchorlens.errors import AnchorlensError, reraised_as
from anchorlens.models import Adapter, Model, adapt
from anchorlens.readouts import (
    KL,
    LOGITS,
    Activations,
    LogitDiff,
    Readout,
    ReadoutLike,
    TokenScores,
)
from anchorlens.sweeps.curves import EffectCurve, check_axes, dict_axis
from anchorlens.sweeps.positions import split_by_position
from anchorlens.sweeps.schedules import Schedule, each_layer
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
        The readout without and with the edit, for each example and step. A dict of readouts gives
        a dict of such curves.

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
    workload = replace(setup.workload, steps=setup.steps())
    if isinstance(readout, Mapping):
        for name, bound in workload.readouts.items():
            with reraised_as(f"For the readout {name!r}", AnchorlensError):
                replace(workload, readouts={name: bound}).check_edits_reach_readouts()
    donors = setup.read_donors(normalize)
    results, route = run(workload)
    n_edits, _, n_heads = setup.shape
    curves = {}
    for name, bound in workload.readouts.items():
        values = torch.stack([results.pop((name, s)) for s in range(len(workload.steps))], dim=1)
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
        if under is ... and under_layers is not None:
            raise AnchorlensError("under_layers says where `under` applies, but there is no under.")
        if under is not ... and under is not None:
            held = replace(context, layers=check_layers(under_layers, adapter.n_layers))
            self.workload = replace(self.workload, background=bind(under, held))
            self.title += f", under {under.label}"
        self.heads = _heads(self.changes) if self.by_head else [None]
        self.layers = [_applying(self.changes, step) for step in schedule.layers(adapter.n_layers)]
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
            return [Step(_applying(changes, last), edit) for edit, changes in edits]
        return [
            Step(_applying(changes, layers), edit, head, k if any(follow) else None)
            for edit, changes in edits
            for k, layers in enumerate(self.layers)
            for head in self.heads
        ]

    def read_donor(self, normalize: Normalize) -> Float[Tensor, "example ..."] | None:
        """The readout on the batch that the patches come from, if effects are to be normalised."""
        return self.read_donors(normalize).get("")

    def read_donors(self, normalize: Normalize) -> dict[str, Float[Tensor, "example ..."]]:
        """As `read_donor`, for each readout."""
        if not one_of(normalize, "normalize", [False, True, "mean"]):
            return {}
        donors = [edit.donor for edit in self.edits if isinstance(edit, Patch)]
        if len(donors) < len(self.edits) or any(donor is not donors[0] for donor in donors):
            raise AnchorlensError("normalize needs a Patch, or several that share one donor.")
        readouts = {name: bound.readout for name, bound in self.workload.readouts.items()}
        for readout in readouts.values():
            if readout.compares:
                raise AnchorlensError(
                    f"{readout.label} is measured against each batch's own run, so it has no gap."
                )
        results, _ = run(_untouched(self.workload.model, donors[0], readouts, self.read_layer))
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
        intervened = intervened.unflatten(1, (len(self.edits), -1))
        used = [
            (self.axis, bool(self.names)),
            ("position", self.tokens is not None),
            ("layer", self.by_layer or _follows_step(bound)),
            ("head", self.by_head),
        ]
        index = (slice(None), *(slice(None) if kept else 0 for _, kept in used))
        axes = [axis for axis, kept in used if kept]
        axes += _own_axes(self.workload.model, bound, intervened.shape[len(index) :], axes)

        def for_each_step(values: Tensor) -> Tensor:
            by_layer = values if bound.readout.per_layer else values[:, None]
            return by_layer[:, None, None, :, None].expand_as(intervened)[index].contiguous()

        if self.tokens is not None:
            intervened = intervened.clone()
            intervened[torch.from_numpy(np.equal(self.tokens, np.array(None)))] = torch.nan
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
            probabilistic=not isinstance(bound.readout, Activations | KL | LogitDiff | TokenScores),
        )


class _SameLayerReadout(BoundReadout):
    """It reads its one layer in every step, even beside readouts that follow the step's layer."""

    def layers_read(self, step: Step | None) -> tuple[int, ...]:
        return self.layers


def _follows_step(bound: BoundReadout) -> bool:
    return not isinstance(bound, _SameLayerReadout)


def _untouched(
    model: Adapter, batch: Batch, readouts: Mapping[str, ReadoutLike], read_layer: int | None
) -> Workload:
    """The untouched run, with each readout either following the steps or held to one layer."""
    workload, bound = Workload.of(model, batch, readouts), {}
    if read_layer is not None and not any(b.readout.per_layer for b in workload.readouts.values()):
        raise AnchorlensError("read_layer is for a readout with a layer axis. Leave it out.")
    for name, one in workload.readouts.items():
        if one.readout.per_layer and read_layer is not None:
            chosen = check_layers(integer(read_layer, "read_layer"), model.n_layers)
            if chosen[0] not in one.layers:
                raise AnchorlensError(
                    f"read_layer is {read_layer}, but the readout has layers {list(one.layers)}."
                )
            bound[name] = _SameLayerReadout(**vars(one) | {"layers": chosen})
        elif not one.readout.per_layer or len(one.layers) == 1 < model.n_layers:
            bound[name] = _SameLayerReadout(**vars(one))
        elif len(one.layers) == model.n_layers:
            bound[name] = one
        else:
            raise AnchorlensError(
                "Step k of a sweep reads layer k, so the readout needs every layer. To read one "
                "layer at every step, pass read_layer=."
            )
    return replace(workload, readouts=bound)


def _applying(changes: Sequence[Change], layers: tuple[int, ...]) -> tuple[int, ...]:
    """A step's layers, less those at which nothing happens, so that its branch starts later."""
    return tuple(k for k in layers if any(k in change.layers for change in changes)) or layers


def _own_axes(
    model: Adapter, bound: BoundReadout, sizes: Sequence[int], taken: Sequence[str]
) -> list[str]:
    """Names for the axes that a readout has besides the example and the layer."""
    if bound.site != LOGITS and list(sizes) == [model.n_heads(bound.site)]:
        return ["read_head" if "head" in taken else "head"]
    return ["feature" + (f"_{place + 1}" if place else "") for place in range(len(sizes))]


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
