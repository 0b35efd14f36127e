"""The plain route: the model's ordinary forward pass on whole rows, once for each step."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.engine import cpu
from anchorlens.engine.batching import MicroBatches
from anchorlens.engine.hooks import (
    PreparedEdit,
    SiteHook,
    layer_hooks,
    must_fire,
    prepare,
    site_hooks,
)
from anchorlens.engine.layout import Layout
from anchorlens.engine.packed.blocks import unembed
from anchorlens.engine.resuming import KEPT_VECTORS, UntouchedPass
from anchorlens.engine.settings import assigned
from anchorlens.engine.workload import BoundReadout, LayerResults, PlainRouteNeeded, Step, Workload
from anchorlens.models import Adapter, Hook, check_left_padding
from anchorlens.models.adapters.checks import can_pick_tokens
from anchorlens.models.adapters.sites import EDGE_SITES
from anchorlens.models.adapters.skipping import hooked_places
from anchorlens.readouts import LOGITS
from anchorlens.readouts.attention import attention_paid
from anchorlens.tokens.batch import Batch

# The numbers that a pass may hold for each of `batch_tokens`: 1 GB of fp32 in all on a CPU.
_BUDGET = 2**18

#: What a pass found at each readout's tokens, by the readout's name, the site and the layer.
_Recorded: TypeAlias = dict[tuple[str, str, int], Tensor]


@dataclass(frozen=True)
class PlainPass:
    """The rows of a batch that are in a forward pass, and the batch's column for each position.

    The first `n_cached` positions are in the model's own KV cache, and do not run.
    """

    batch: Batch
    rows: Int[Tensor, " row"]
    columns: Int[Tensor, "batch position"]
    is_donor: bool = False
    n_cached: int = 0

    def layout(self, layer: int, queries: range, head: int | None = None) -> Layout:
        """The layout of the positions `queries`, which attend to all earlier ones."""
        shape = (len(self.rows), len(queries))
        return Layout(
            layer,
            row=self.rows[:, None].expand(shape),
            position=torch.arange(queries.start, queries.stop).expand(shape),
            key_position=torch.arange(queries.stop).expand(len(self.rows), -1),
            columns=self.columns,
            active=torch.ones(shape, dtype=torch.bool),
            head=None if head is None else torch.full(shape, head),
        )

    @contextmanager
    def hooked(self, model: Adapter, hooks: Sequence[Hook]) -> Iterator[None]:
        """Attach our hooks, and tell those of `intervene` which rows are running."""
        with must_fire(model, hooks), assigned(current_pass, self):
            yield


#: The hooks of `intervene` are called by the model, so no argument can bring them this.
current_pass: ContextVar[PlainPass | None] = ContextVar("current_pass", default=None)


def plain_microbatches(
    model: Adapter, batch: Batch, new_tokens: int = 0, gradients: bool = False, resume: bool = False
) -> MicroBatches:
    """As many rows at a time as their logits and activations allow, in their own order."""
    if not batch.real[:, 0].all():
        check_left_padding(model)
    width, cfg = batch.tokens.shape[1] + new_tokens, model.cfg
    # A token's logits, an estimate of one block's activations, and three copies of its attention.
    numbers = width * (cfg.d_vocab + 16 * cfg.d_model + 3 * cfg.n_heads * width)
    if resume:
        numbers += width * KEPT_VECTORS * model.n_layers * cfg.d_model
    budget = _BUDGET / model.n_layers if gradients else _BUDGET
    if batch.lengths.max() + new_tokens > model.stable_length:
        budget = 0  # Positions are scaled by the longest row, so each row must run alone.
    return MicroBatches(torch.arange(len(batch)), torch.full([len(batch)], numbers), budget)


def run_plain(
    workload: Workload,
    rows: Int[Tensor, " row"],
    steps: Sequence[int],
    advance: Callable[[float], object],
    shortcuts: bool = False,
    resume_tokens: int = 0,
    large_logits: bool = True,
) -> LayerResults:
    """Run some steps on some rows. The rows keep their padding, which users' hooks expect.

    Only a model that has passed the self-check may be given the last three arguments. `shortcuts`
    runs it under `cpu.fast_layers`. With `resume_tokens`, the steps take what they do not change
    from the untouched run. It is the `batch_tokens` that limits how much of that run is kept.
    """
    model, edits = workload.model, workload.prepare(rows, steps)
    passes = Passes(workload, rows, resume_tokens)
    results: LayerResults = defaultdict(list)
    untouched: _Recorded = {}

    def values(recorded: _Recorded, name: str, layer: int) -> Tensor:
        site = workload.readouts[name].site
        if (name, site, layer) in recorded:
            return recorded[name, site, layer]
        # Logits are wide, so those of earlier layers are computed one layer at a time. This is no
        # part of the forward pass, so a user's hook on the final norm must not see it.
        with model.without_foreign_hooks() if passes.places else nullcontext():
            return unembed(model, recorded[name, "resid_post", layer])

    runs: list[int | None] = [None, *steps] if workload.untouched else [*steps]
    with model.marking_foreign_hooks(), ExitStack() as stack:
        if passes.resumes:
            stack.enter_context(unfused_if_edges_are_edited(workload))
        if shortcuts:
            stack.enter_context(cpu.fast_layers(model, unembedding=not large_logits))
        for run in runs:
            step = None if run is None else workload.steps[run]
            recorded = passes.run(step, edits[step.edit] if step else {})
            if step is None:
                untouched = recorded
            for name, bound in workload.readouts.items():
                earlier = {
                    (site, layer): recorded[name, site, layer] for site, layer in bound.earlier
                }
                for layer in bound.layers_read(step):
                    after, before = (
                        values(recorded, name, layer),
                        partial(values, untouched, name, layer),
                    )
                    measured = workload.measure(bound, rows, layer, after, before, earlier)
                    results[name, run].append(workload.delivered(measured))
            advance(1 / len(runs))
    return results


@contextmanager
def unfused_if_edges_are_edited(workload: Workload) -> Iterator[None]:
    """A layer must round alike whether it is edited or not, or every later input would change."""
    model, fused = workload.model, workload.model.fused
    model.fused &= not any(c.site in EDGE_SITES for edit in workload.edits for c in edit)
    try:
        yield
    finally:
        model.fused = fused


def watched_layers(model: Adapter, places: Collection[int | str]) -> int:
    """How many of the first layers have a user's hook in them or above them."""
    if not {"norm", "logits", "other"}.isdisjoint(places):
        return model.n_layers
    return max((k + 1 for k in places if isinstance(k, int)), default=0)


class Passes:
    """Forward passes on some rows. They run the layers and logits that are read, or are hooked.

    Attributes:
        places: Where the user's hooks are.
        resumes: Whether the steps take what they do not change from the untouched pass.
    """

    def __init__(self, workload: Workload, rows: Int[Tensor, " row"], resume_tokens: int) -> None:
        self.workload, self.rows, model = workload, rows, workload.model
        self.background = prepare(workload.background, rows)
        self.places = places = hooked_places(model)
        # A user's hook expects to fire, and to see every token.
        self.least_depth = watched_layers(model, places)
        self.all_logits = bool(places & {"logits", "other"})
        reads_logits = any(bound.site == LOGITS for bound in workload.readouts.values())
        self.picks = reads_logits and not self.all_logits and can_pick_tokens(model)
        self._room = _BUDGET * resume_tokens
        self.resumes = bool(self._room) and workload.untouched and "other" not in places

    @cached_property
    def _kept(self) -> UntouchedPass:
        """It holds on to each part's `forward`, so it is made once the faster ones are in place."""
        workload, altered = self.workload, {*self.places, *self.background}
        end = (workload.start + workload.end)[self.rows, None]
        needed = torch.arange(workload.batch.tokens.shape[1]) < end
        return UntouchedPass(workload.model, altered, self.least_depth, needed, self._room)

    def run(self, step: Step | None, edit: PreparedEdit) -> _Recorded:
        """The pass of a step or, without one, the untouched pass, which must come first."""
        workload, rows, recorded = self.workload, self.rows, {}
        model = workload.model

        def record(name: str, site: str, layer: int, activation: Tensor) -> None:
            bound = workload.readouts[name]
            if site == "pattern" and bound.attended is not None:
                row, query = bound.mask[rows].nonzero(as_tuple=True)
                values = attention_paid(activation[row, :, query], bound.attended[rows][row])
            else:
                values = activation[bound.mask[rows]].float()
            recorded[name, site, layer] = values

        reads = [
            (name, site, layer)
            for name, bound in workload.readouts.items()
            for site, layer in _places_read(bound, step, model.n_layers - 1)
        ]
        recorders: dict[int, list[SiteHook]] = defaultdict(list)
        for name, site, layer in reads:
            if site != LOGITS:
                recorders[layer].append((site, partial(record, name, site, layer)))
        depth = max(self.least_depth, workload.last_layer(step) + 1)
        masks = {n: workload.readouts[n].mask[rows] for n, site, _ in reads if site == LOGITS}
        with self._edited(depth, step, edit, recorders):
            logits = self._forward(depth, masks)
        return recorded | {(name, LOGITS, model.n_layers - 1): logits[name] for name in masks}

    def input_of(
        self, layer: int, step: Step | None, edit: PreparedEdit, unless: Callable[[], object]
    ) -> Float[Tensor, "row pos d_model"]:
        """As `run`, for a pass that ends where a layer begins.

        If `unless()` is true by then, the pass runs to its end and raises `PlainRouteNeeded`.
        """
        model, batch = self.workload.model, self.workload.batch
        with self._edited(layer, step, edit, {}), model.stopped_after(layer, unless) as arguments:
            model.forward(batch.tokens[self.rows], batch.real[self.rows])
        if not arguments:
            raise PlainRouteNeeded
        return arguments[0].clone()  # A hook may return a tensor that it writes to again.

    @contextmanager
    def _edited(
        self,
        depth: int,
        step: Step | None,
        edit: PreparedEdit,
        recorders: dict[int, list[SiteHook]],
    ) -> Iterator[None]:
        """Surrounds one pass through the first `depth` layers."""
        workload, model, batch = self.workload, self.workload.model, self.workload.batch
        positions, hooks = range(batch.tokens.shape[1]), []
        columns = torch.arange(len(positions)).expand(len(batch), -1)
        plain_pass = PlainPass(batch, self.rows, columns, workload.is_donor)
        for layer in range(depth):
            here = []
            if layer in self.background:
                here += site_hooks(self.background, plain_pass.layout(layer, positions))
            if step and layer in step.layers:
                here += site_hooks(edit, plain_pass.layout(layer, positions, step.head))
            elif step and layer in workload.path_layers[step.edit]:
                layout = plain_pass.layout(layer, positions, step.head)
                here += site_hooks(edit, replace(layout, active=~layout.active))
            hooks += layer_hooks(model, layer, here + recorders.get(layer, []))
        resuming = self.resumes and (self._kept.reusing() if step else self._kept.recording())
        with resuming or nullcontext(), plain_pass.hooked(model, hooks):
            yield

    def _forward(self, depth: int, masks: dict[str, Tensor]) -> dict[str, Tensor]:
        """Run the model, and return the logits at each of some masks."""
        model, batch = self.workload.model, self.workload.batch
        tokens, real = batch.tokens[self.rows], batch.real[self.rows]
        if masks and self.picks:
            read = torch.stack([*masks.values()]).any(0)
            logits = model.logits_at(tokens, real, read).float()
            return {n: logits if m[read].all() else logits[m[read]] for n, m in masks.items()}
        if masks or self.all_logits:
            logits = model.forward(tokens, real)
            return {name: logits[mask].float() for name, mask in masks.items()}
        model.run_layers(tokens, real, depth)
        return {}


def _places_read(bound: BoundReadout, step: Step | None, last: int) -> list[tuple[str, int]]:
    """The sites and layers to record. Only the `last` layer has logits of its own."""
    own = [
        ("resid_post" if bound.site == LOGITS and layer < last else bound.site, layer)
        for layer in bound.layers_read(step)
    ]
    return [*own, *bound.earlier]
