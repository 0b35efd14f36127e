"""The plain route: the model's ordinary forward pass on whole rows, once for each step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from anchorlens.engine.batching import MicroBatches
from anchorlens.engine.hooks import PreparedEdit, layer_hooks, must_fire, prepare, site_hooks
from anchorlens.engine.layout import Layout
from anchorlens.engine.settings import assigned
from anchorlens.engine.workload import LayerResults, Step, Workload
from anchorlens.models import Adapter, Hook, check_left_padding
from anchorlens.readouts import LOGITS
from anchorlens.tokens.batch import Batch

# The numbers that a pass may hold for each of `batch_tokens`: 1 GB of fp32 in all on a CPU.
_BUDGET = 2**18


@dataclass(frozen=True)
class PlainPass:
    """The rows of a batch that are in a forward pass, and the batch's column for each position."""

    batch: Batch
    rows: Int[Tensor, " row"]
    columns: Int[Tensor, "batch position"]
    is_donor: bool = False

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
    model: Adapter, batch: Batch, new_tokens: int = 0, gradients: bool = False
) -> MicroBatches:
    """As many rows at a time as their logits and activations allow, in their own order."""
    if not batch.real[:, 0].all():
        check_left_padding(model)
    width, cfg = batch.tokens.shape[1] + new_tokens, model.cfg
    # A token's logits, an estimate of one block's activations, and three copies of its attention.
    numbers = width * (cfg.d_vocab + 16 * cfg.d_model + 3 * cfg.n_heads * width)
    budget = _BUDGET / model.n_layers if gradients else _BUDGET
    if batch.lengths.max() + new_tokens > model.stable_length:
        budget = 0  # Positions are scaled by the longest row, so each row must run alone.
    return MicroBatches(torch.arange(len(batch)), torch.full([len(batch)], numbers), budget)


def run_plain(
    workload: Workload,
    rows: Int[Tensor, " row"],
    steps: Sequence[int],
    advance: Callable[[float], object],
) -> LayerResults:
    """Run some steps on some rows. The rows keep their padding, which users' hooks expect."""
    edits, background = workload.prepare(rows, steps), prepare(workload.background, rows)
    reads_logits = any(bound.site == LOGITS for bound in workload.readouts.values())
    # A user's hook on a later layer expects to fire.
    whole_model = reads_logits or workload.model.has_foreign_hooks()
    results: LayerResults = defaultdict(list)
    untouched: dict[tuple[str, int], Tensor] = {}
    runs: list[int | None] = [None, *steps] if workload.untouched else [*steps]
    for run in runs:
        step = None if run is None else workload.steps[run]
        edit = edits[step.edit] if step else {}
        values = _forward(workload, rows, step, edit, background, whole_model)
        if step is None:
            untouched = values
        for name, bound in workload.readouts.items():
            for layer in bound.layers_read(step):
                before = partial(untouched.__getitem__, (name, layer))
                measured = workload.measure(bound, rows, layer, values[name, layer], before)
                results[name, run].append(measured)
        advance(1 / len(runs))
    return results


def _forward(
    workload: Workload,
    rows: Int[Tensor, " row"],
    step: Step | None,
    edit: PreparedEdit,
    background: PreparedEdit,
    whole_model: bool,
) -> dict[tuple[str, int], Tensor]:
    """One pass. Returns the values at each readout's tokens, by its name and the layer."""
    model, batch, values = workload.model, workload.batch, {}
    positions = range(batch.tokens.shape[1])
    columns = torch.arange(len(positions)).expand(len(batch), -1)
    plain_pass = PlainPass(batch, rows, columns, workload.is_donor)

    def record(name: str, layer: int, activation: Tensor) -> None:
        values[name, layer] = activation[workload.readouts[name].mask[rows]].float()

    hooks = []
    depth = model.n_layers if whole_model else workload.last_layer(step) + 1
    for layer in range(depth):
        here = []
        if layer in background:
            here += site_hooks(background, plain_pass.layout(layer, positions))
        if step and layer in step.layers:
            here += site_hooks(edit, plain_pass.layout(layer, positions, step.head))
        for name, bound in workload.readouts.items():
            if bound.site != LOGITS and layer in bound.layers_read(step):
                here.append((bound.site, partial(record, name, layer)))
        hooks += layer_hooks(model, layer, here)
    with plain_pass.hooked(model, hooks):
        if not whole_model:
            model.run_layers(batch.tokens[rows], batch.real[rows], depth)
            return values
        logits = model.forward(batch.tokens[rows], batch.real[rows])
    for name, bound in workload.readouts.items():
        if bound.site == LOGITS:
            record(name, bound.layers[0], logits)
    return values
