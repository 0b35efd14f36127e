"""Turns readouts and edits into jobs, and runs jobs in pieces on the right route."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, TypeAlias, overload

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.arguments import check_layers, instance
from anchorlens.edits import Change, Context, Edit
from anchorlens.engine import settings
from anchorlens.engine.batching import Pieces
from anchorlens.engine.fast import FastRun
from anchorlens.engine.gradients import add_gradients
from anchorlens.engine.job import Job, Step, make_tap
from anchorlens.engine.memory import Memory, current_memory
from anchorlens.engine.plain import PlainRun, plain_pieces
from anchorlens.engine.routes import Route, choose
from anchorlens.engine.tree import by_prefix
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter, Model, adapt
from anchorlens.readouts import Readout, as_readout
from anchorlens.readouts.base import UntouchedRunNeeded
from anchorlens.tokens.batch import Batch, ragged, require

ReadoutLike: TypeAlias = Readout | Callable[..., Tensor]
Layers: TypeAlias = int | Iterable[int] | None
#: By readout and step, with `None` for the untouched run.
Values: TypeAlias = dict[tuple[str, int | None], Tensor]
Loss: TypeAlias = Callable[[Tensor, Int[Tensor, " row"]], Float[Tensor, ""]]

# How many calls' worth of tokens a piece holds. Each keeps one layer's activations, unless
# gradients are wanted, when it keeps every layer's.
_CALLS_HELD = 32
_CALLS_HELD_WITH_GRADIENTS = 3 / 8

#: True while a donor runs, which hooks made for another batch must leave alone.
reading_donor: ContextVar[bool] = ContextVar("reading_donor", default=False)


@overload
def read(
    model: Model,
    batch: Batch,
    readout: ReadoutLike,
    *,
    edit: Edit | None = None,
    layers: Layers = None,
) -> Float[Tensor, "example ..."]: ...
@overload
def read(
    model: Model,
    batch: Batch,
    readout: Mapping[str, ReadoutLike],
    *,
    edit: Edit | None = None,
    layers: Layers = None,
) -> dict[str, Float[Tensor, "example ..."]]: ...
def read(
    model: Model, batch: Batch, readout: Any, *, edit: Edit | None = None, layers: Layers = None
) -> Any:
    """Measure a readout for each row, in fp32 on the CPU.

    Args:
        model: The model.
        batch: Any number of rows.
        readout: What to measure. A dict of readouts gives a dict, from a single pass.
        edit: Measure under this edit, rather than on the untouched model.
        layers: Where the edit applies; by default at every layer.
    """
    readouts = readout if isinstance(readout, Mapping) else {"": readout}
    job = _one_run(adapt(model), batch, readouts, edit, layers)
    values = run(job).values
    found = {name: values[name, None if edit is None else 0] for name in readouts}
    return found if isinstance(readout, Mapping) else found[""]


@torch.inference_mode(False)
def backward(
    model: Model,
    batch: Batch,
    edit: Edit,
    readout: ReadoutLike,
    loss: Loss,
    *,
    layers: Layers = None,
) -> Float[Tensor, "example ..."]:
    """Backpropagate a loss on a readout into an edit's tensors, through the frozen model.

    Args:
        model: Its weights get no gradient.
        batch: Any number of rows. They run a few at a time, and their gradients add up.
        edit: Holds the tensors that need gradients, as `Rescale` does in its factor.
        readout: What the loss is a function of.
        loss: Takes some rows' readout and their numbers in `batch.rows`, and returns a scalar.
        layers: Where the edit applies; by default at every layer.

    Returns:
        The readout under the edit.
    """
    instance(edit, "The edit", Edit, "backward trains the tensors of an edit.")  # type: ignore[type-abstract]
    job = _one_run(adapt(model), batch, {"": readout}, edit, layers)
    return run(job, loss).values["", 0]


def _one_run(
    model: Adapter,
    batch: Batch,
    readouts: Mapping[str, ReadoutLike],
    edit: Edit | None,
    layers: Layers,
) -> Job:
    job, step = make_job(model, batch, readouts), Step(edited_layers(model, edit, layers))
    if edit is None:
        return job
    compares = any(tap.readout.compares for tap in job.taps.values())
    return replace(
        job, edits=[bind(model, job.batch, edit, step.layers)], steps=[step], untouched=compares
    )


def edited_layers(model: Adapter, edit: Edit | None, layers: Layers) -> tuple[int, ...]:
    """The layers at which an optional edit applies."""
    if edit is None and layers is not None:
        raise AnchorlensError("Layers were given for an edit to apply at, but there is no edit.")
    return () if edit is None else check_layers(layers, model.n_layers)


def make_job(model: Adapter, batch: Batch, readouts: Mapping[str, ReadoutLike]) -> Job:
    """The job of reading the untouched model, with its input checked."""
    batch = checked_batch(model, batch)
    if not readouts:
        raise AnchorlensError("There are no readouts to read.")
    return Job(
        model, batch, {n: make_tap(model, batch, as_readout(r)) for n, r in readouts.items()}
    )


def checked_batch(model: Adapter, batch: Batch, new_tokens: int = 0) -> Batch:
    """Check that the model can take a batch, and give it on the CPU, where work is planned."""
    if not isinstance(batch, Batch):
        raise AnchorlensError(f"Expected a Batch, not a {type(batch).__name__}. See encode().")
    if not len(batch):
        raise AnchorlensError("The batch has no rows.")
    batch = batch.to("cpu")
    n_ctx, d_vocab, tokens = model.cfg.n_ctx, model.cfg.d_vocab, batch.tokens
    require(
        batch.lengths + new_tokens <= n_ctx,
        f"The text {'fills' if new_tokens else 'is longer than'} the context of {n_ctx} tokens",
    )
    known = ((tokens >= 0) & (tokens < d_vocab)) | ~batch.real
    require(known.all(-1), f"A token id is outside the model's vocabulary of {d_vocab}")
    return batch


def bind(
    model: Adapter, batch: Batch, edit: Edit, layers: tuple[int, ...], generating: bool = False
) -> list[Change]:
    """What an edit does to a batch at some layers."""
    instance(edit, "The edit", Edit, "Give one such as Knockout('subject'). Join edits with +.")  # type: ignore[type-abstract]
    return edit.changes(Context(model, batch, layers, partial(_read_donor, model), generating))


def _read_donor(model: Adapter, donor: Batch, readout: Readout) -> Tensor:
    with settings.setting(reading_donor, True), settings.options(progress=False):
        return run(make_job(model, donor, {"": readout})).values["", None]


@dataclass(frozen=True)
class Outcome:
    """A job's values for all its rows, and the route that gave them."""

    values: Values
    route: Route


def run(job: Job, loss: Loss | None = None) -> Outcome:
    """Run a job. With `loss`, backpropagate it from the one step's readout, piece by piece."""
    job.check_edits_reach_readouts()
    model, values = job.model, {}
    with prepared(model, gradients=loss is not None):
        route = choose(model, int(job.batch.lengths.max()))
        memory = current_memory(model) if route.name == "engine" else None
        groups = _step_groups(job, route)
        with settings.progress_bar("Running", len(job.batch) * len(groups)) as bar:
            for steps in groups:
                for rows, found in _run_steps(job, steps, route, memory, loss, bar.update):
                    for key, value in found.items():
                        if key not in values:
                            values[key] = value.new_empty(len(job.batch), *value.shape[1:])
                        values[key][rows] = value.detach()
    return Outcome(values, route)


@contextmanager
def prepared(model: Adapter, gradients: bool = False) -> Iterator[None]:
    """The state in which a model runs: no dropout, and a graph only where one is asked for."""
    # Freeing a large block teaches glibc to keep freed memory, which saves a tenth of a CPU's time
    # in page faults. The block is never touched, so it costs nothing.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    frozen = model.frozen() if gradients else nullcontext()
    with model.exclusive(), model.evaluating(), frozen, torch.set_grad_enabled(gradients):
        yield


def _token_costs(job: Job) -> Float[Tensor, "edit batch"]:
    """What one step of each edit holds for each row: its tokens, and their view of the row."""
    return (job.end - job.first_touched) * (1 + job.end / 512)


def _step_groups(job: Job, route: Route) -> list[range]:
    """All steps together, unless a single row of them would not fit."""
    if route.name == "plain" or not job.steps:
        return [range(len(job.steps))]
    budget = settings.current.get().tokens(job.model.device) * _CALLS_HELD
    size = max(1, int(budget / _token_costs(job).max().clamp(min=1)))
    return [range(s, min(s + size, len(job.steps))) for s in range(0, len(job.steps), size)]


def _run_steps(
    job: Job,
    steps: range,
    route: Route,
    memory: Memory | None,
    loss: Loss | None,
    advance: Callable[[float], object],
) -> Iterator[tuple[Tensor, Values]]:
    running = job

    def measure(rows: Tensor, batch_tokens: int) -> Values:
        runner = (
            FastRun(running, rows, steps, batch_tokens, memory, not route.large_logits)
            if route.name == "engine"
            else PlainRun(running, rows, steps)
        )
        return runner(lambda share: advance(share * len(rows))).collect(job)

    def work(rows: Tensor, batch_tokens: int) -> Values:
        nonlocal running
        try:
            found = measure(rows, batch_tokens)
        except UntouchedRunNeeded:
            running = replace(job, untouched=True)
            found = measure(rows, batch_tokens)
        if loss:
            _backpropagate(job, rows, found["", 0], loss)
        return {key: value.detach() for key, value in found.items()}

    return _pieces(job, steps, route, loss is not None).run(work, job.model.device)


def _backpropagate(job: Job, rows: Tensor, values: Tensor, loss: Loss) -> None:
    total = loss(values, job.batch.rows[rows])
    if not isinstance(total, Tensor) or total.numel() != 1:
        raise AnchorlensError("loss(values, rows) must return one number, such as values.sum().")
    if total.requires_grad:
        add_gradients(total)
    # Rows that the edit does not reach have no graph, and need none.
    elif not values.requires_grad and (job.first_touched[0, rows] < job.end[rows]).any():
        raise AnchorlensError(
            "No gradient flows from the readout to the edit. The readout must be differentiable, "
            "and for backward a tensor of the edit must require gradients."
        )


def _pieces(job: Job, steps: range, route: Route, gradients: bool) -> Pieces:
    if route.name == "plain":
        pieces = plain_pieces(job.model, job.batch)
        return replace(pieces, budget=pieces.budget / job.model.n_layers) if gradients else pieces
    order, trunk = by_prefix(ragged(job.batch.tokens, job.batch.real))
    branches = _token_costs(job)[[job.steps[step].edit for step in steps]].sum(0)
    if gradients:
        return Pieces(order, branches, _CALLS_HELD_WITH_GRADIENTS)
    changes = chain(job.background, *(job.edits[e] for e in {job.steps[s].edit for s in steps}))
    # What donors lend is held for all layers at once, though without keys and values.
    lent = sum(change.held * change.touched.sum(-1) / 2 for change in changes)
    return Pieces(order, (trunk * (1 + job.end / 512) + branches).clamp(min=lent), _CALLS_HELD)
