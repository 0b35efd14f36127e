"""The plain route: the model's ordinary forward pass on whole rows, once for each step."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Int
from torch import Tensor

from anchorlens.edits import Layout
from anchorlens.engine.batching import Pieces
from anchorlens.engine.job import Job, Results, Step, layer_hooks, must_fire, placed, prepare
from anchorlens.engine.settings import setting
from anchorlens.models import Adapter, check_left_padding
from anchorlens.readouts import LOGITS
from anchorlens.tokens.batch import Batch


@dataclass(frozen=True)
class Pass:
    """Which rows of which batch an ordinary pass holds, for hooks that `intervene` has added."""

    batch: Batch
    rows: Int[Tensor, " row"]
    columns: Int[Tensor, "batch position"]


current_pass: ContextVar[Pass | None] = ContextVar("current_pass", default=None)
passing = partial(setting, current_pass)


def plain_pieces(model: Adapter, batch: Batch, new_tokens: int = 0) -> Pieces:
    """As many rows at a time as their logits and activations allow, in their own order."""
    if not batch.real[:, 0].all():
        check_left_padding(model)
    width, cfg = batch.tokens.shape[1] + new_tokens, model.cfg
    numbers = width * (cfg.d_vocab + 16 * cfg.d_model + 3 * cfg.n_heads * width)
    # Where positions are scaled by the longest row, each row must be alone.
    alone = batch.lengths.max() + new_tokens > model.stable_length
    return Pieces(
        torch.arange(len(batch)), torch.full([len(batch)], numbers), 0 if alone else 2**18
    )


def whole_rows(
    layer: int,
    rows: Int[Tensor, " row"],
    columns: Int[Tensor, "batch position"],
    queries: range,
    head: int | None = None,
) -> Layout:
    """The layout of an ordinary pass over the positions `queries`, which see all earlier ones."""
    shape = (len(rows), len(queries))
    return Layout(
        layer,
        row=rows[:, None].expand(shape),
        position=torch.arange(queries.start, queries.stop).expand(shape),
        key_position=torch.arange(queries.stop).expand(len(rows), -1),
        columns=columns,
        live=torch.ones(shape, dtype=torch.bool),
        head=None if head is None else torch.full(shape, head),
    )


class PlainRun:
    """Runs some steps of a job on some of its rows. They keep their padding, for users' hooks."""

    def __init__(self, job: Job, rows: Int[Tensor, " row"], steps: Sequence[int]) -> None:
        self.job, self.model, self.rows, self.steps = job, job.model, rows, steps
        self.applies = job.prepare(rows, steps)
        self.background = prepare(job.background, rows)
        reads_logits = any(tap.site == LOGITS for tap in job.taps.values())
        # A user's hook on a later layer expects to fire.
        self.stops_early = not (reads_logits or self.model.has_foreign_hooks())

    def __call__(self, advance: Callable[[float], object]) -> Results:
        results = Results()
        untouched: dict[tuple[str, int], Tensor] = {}
        runs: list[int | None] = [*[None] * self.job.untouched, *self.steps]
        for run in runs:
            step = None if run is None else self.job.steps[run]
            values = self._forward(step)
            untouched = values if run is None else untouched
            for name, tap in self.job.taps.items():
                for layer in tap.layers_read(step):
                    before = partial(untouched.__getitem__, (name, layer))
                    reading = self.job.reading(tap, self.rows, layer, values[name, layer], before)
                    results.add(name, run, tap.readout.measure(reading))
            advance(1 / len(runs))
        return results

    def _forward(self, step: Step | None) -> dict[tuple[str, int], Tensor]:
        """The values at each tap's tokens, by tap and layer."""
        batch, values = self.job.batch, {}
        width = batch.tokens.shape[1]
        columns = torch.arange(width).expand(len(batch), -1)

        def look(name: str, layer: int, activation: Tensor) -> None:
            values[name, layer] = activation[self.job.taps[name].mask[self.rows]].float()

        hooks = []
        depth = self.job.last_layer(step) + 1 if self.stops_early else self.model.n_layers
        for layer in range(depth):
            layout = partial(whole_rows, layer, self.rows, columns, range(width))
            functions = (
                placed(self.background, layout()) if layer in self.job.background_layers else []
            )
            if step and layer in step.layers:
                functions += placed(self.applies[step.edit], layout(step.head))
            functions += [
                (tap.site, partial(look, name, layer))
                for name, tap in self.job.taps.items()
                if tap.site != LOGITS and layer in tap.layers_read(step)
            ]
            hooks += layer_hooks(self.model, layer, functions)
        with must_fire(self.model, hooks), passing(Pass(batch, self.rows, columns)):
            inputs = batch.tokens[self.rows], batch.real[self.rows]
            if self.stops_early:
                self.model.run_layers(*inputs, depth)
                return values
            logits = self.model.forward(*inputs)
        for name, tap in self.job.taps.items():
            if tap.site == LOGITS:
                look(name, tap.layers[0], logits)
        return values
