"""Runs a workload: picks its route, splits it into micro-batches and gathers their results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.engine import cpu, settings
from anchorlens.engine.batching import MicroBatches, budget_with_gradients
from anchorlens.engine.gradients import add_gradients
from anchorlens.engine.handover import can_hand_over, run_with_handover
from anchorlens.engine.packed.kv_cache import KVCache, current_cache
from anchorlens.engine.packed.prefix_tree import sort_by_prefix
from anchorlens.engine.packed.run import PackedRun
from anchorlens.engine.plain import plain_microbatches, run_plain
from anchorlens.engine.routing import Route, choose_route, engine_without_hooks
from anchorlens.engine.workload import LayerResults, ResultKey, Workload
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter
from anchorlens.readouts.base import UntouchedRunNeeded

Loss: TypeAlias = Callable[[Tensor, Int[Tensor, " row"]], Float[Tensor, ""]]

# The tokens in a packed micro-batch, as a multiple of `batch_tokens`. Without gradients, a token
# keeps only one layer's activations.
_BUDGET = 32
# A token also holds indices into its row. In a row this long, we count those as a second token.
_LONG_ROW = 512


def run(workload: Workload, loss: Loss | None = None) -> tuple[dict[ResultKey, Tensor], Route]:
    """The results for all rows, and the route that gave them.

    With `loss`, the workload has one step and one readout, named "". The loss on that readout is
    backpropagated after each micro-batch.
    """
    workload.check_edits_reach_readouts()
    model, n_rows, results = workload.model, len(workload.batch), {}
    with ready_to_run(model, gradients=loss is not None):
        route = choose_route(model, int(workload.batch.lengths.max()))
        cache = current_cache(model) if route.name == "engine" else None
        groups = _step_groups(workload, route)
        with settings.progress_bar("Running", n_rows * len(groups), workload.is_donor) as bar:
            for steps in groups:
                for rows, found in _run_steps(workload, steps, route, cache, loss, bar.update):
                    for key, value in found.items():
                        if key not in results:
                            results[key] = value.new_empty(n_rows, *value.shape[1:])
                        results[key][rows] = value
    return results, route


@contextmanager
def ready_to_run(model: Adapter, gradients: bool = False) -> Iterator[None]:
    """Lock the model, switch dropout off, and record a graph only if gradients are wanted."""
    cpu.keep_freed_memory()
    frozen = model.frozen() if gradients else nullcontext()
    # Inference mode is slightly faster, but what the model caches in it can never take a gradient.
    with model.exclusive(), model.evaluating(), frozen, torch.set_grad_enabled(gradients):
        yield


def _run_steps(
    workload: Workload,
    steps: range,
    route: Route,
    cache: KVCache | None,
    loss: Loss | None,
    advance: Callable[[float], object],
    again: Int[Tensor, " row"] | None = None,
) -> Iterator[tuple[Int[Tensor, " row"], dict[ResultKey, Tensor]]]:
    """The rows and the results of each micro-batch.

    Rows that turn out to need the plain route at every layer are run `again` at the end.
    """
    model, length = workload.model, int(workload.batch.lengths.max())
    checked = engine_without_hooks(model, length) if route.name == "plain" else None
    large_logits = (checked or route).large_logits
    # With one step, keeping the untouched run would cost about as much as it saves.
    resume = bool(checked) and len(steps) > 1 and loss is None

    def on_route(rows: Int[Tensor, " row"], batch_tokens: int) -> LayerResults:
        def progress(share: float) -> None:
            advance(share * len(rows))

        if resume and again is None and can_hand_over(workload):
            width = torch.full_like(rows, workload.batch.tokens.shape[1])
            groups = _groups(steps, batch_tokens, _token_costs(width, width).sum())
            return run_with_handover(workload, rows, groups, progress, batch_tokens, large_logits)
        if route.name == "plain":
            tuning = bool(checked), resume * batch_tokens, large_logits
            return run_plain(workload, rows, steps, progress, *tuning)
        packed = PackedRun(workload, rows, steps, batch_tokens, cache)
        return packed.run_unless_nan(progress, large_logits)

    def run_rows(rows: Int[Tensor, " row"], batch_tokens: int) -> dict[ResultKey, Tensor]:
        nonlocal workload
        try:
            found = _stack_layers(workload, on_route(rows, batch_tokens))
            if loss:
                _backpropagate(workload, rows, found["", 0], loss, route)
        except UntouchedRunNeeded:
            workload = replace(workload, untouched=True)
            return run_rows(rows, batch_tokens)
        return {key: value.detach() for key, value in found.items()}

    if route.name == "plain":
        split = plain_microbatches(model, workload.batch, gradients=bool(loss), resume=resume)
    else:
        split = _packed_microbatches(workload, steps, gradients=bool(loss))
    left: list[Tensor] = []
    yield from (split if again is None else split.of(again)).run_or_defer(run_rows, model, left)
    if left:
        plain, rows = replace(route, name="plain"), torch.cat(left)
        yield from _run_steps(workload, steps, plain, None, loss, lambda _: None, rows)


def _stack_layers(workload: Workload, by_layer: LayerResults) -> dict[ResultKey, Tensor]:
    layered = {name for name, bound in workload.readouts.items() if bound.readout.per_layer}
    return {
        (name, step): torch.stack(layers, 1) if name in layered else layers[0]
        for (name, step), layers in by_layer.items()
    }


def _backpropagate(
    workload: Workload, rows: Int[Tensor, " row"], values: Tensor, loss: Loss, route: Route
) -> None:
    total = loss(values, workload.batch.rows[rows])
    if not isinstance(total, Tensor) or total.numel() != 1:
        raise AnchorlensError("loss(values, rows) must return one number, such as values.sum().")
    if total.requires_grad:
        add_gradients(total, packed=route.name == "engine")
    # Rows that the edit does not reach have no graph, and need none.
    elif not values.requires_grad and (workload.first_touched[0] < workload.end)[rows].any():
        raise AnchorlensError(
            "No gradient flows from the readout to the edit. The readout must be differentiable, "
            "and for backward a tensor of the edit must require gradients."
        )


def _token_costs(
    n_tokens: Int[Tensor, "*edit row"], length: Int[Tensor, " row"]
) -> Float[Tensor, "*edit row"]:
    """The memory that some tokens of rows of a length need, in tokens of a short row."""
    return n_tokens * (1 + length / _LONG_ROW)


def _branch_costs(workload: Workload) -> Float[Tensor, "edit batch"]:
    """The memory that one step of each edit needs for each row, in tokens."""
    return _token_costs(workload.end - workload.first_touched, workload.end)


def _step_groups(workload: Workload, route: Route) -> list[range]:
    """All steps run together, unless even one row of them would not fit."""
    steps = range(len(workload.steps))
    if route.name == "plain" or not steps:
        return [steps]
    batch_tokens = settings.batch_tokens(workload.model.device)
    return _groups(steps, batch_tokens, _branch_costs(workload).max())


def _groups(steps: range, batch_tokens: int, cost: Float[Tensor, ""]) -> list[range]:
    """As many steps at a time as fit, if each has that cost."""
    size = max(1, int(batch_tokens * _BUDGET / cost.clamp(min=1)))
    return [steps[start : start + size] for start in range(0, len(steps), size)]


def _packed_microbatches(workload: Workload, steps: range, gradients: bool) -> MicroBatches:
    order, tree_nodes = sort_by_prefix(workload.batch)
    edits = [workload.steps[step].edit for step in steps]
    branches = _branch_costs(workload)[edits].sum(0)
    # An activation that is kept for a readout until the last layer counts as a quarter of a token,
    # which has keys, values and a block's output beside its residual stream.
    kept = sum(len(b.earlier) * b.mask.sum(-1) / 4 for b in workload.readouts.values())
    if gradients:
        return MicroBatches(order, branches, budget_with_gradients(workload.model))
    # Donor activations for all layers stay in memory, so they count against the budget. They have
    # no keys and values, so each counts as half a token.
    changes = chain(workload.background, *(workload.edits[edit] for edit in set(edits)))
    donors = sum(len(c.layers) * c.touched.sum(-1) / 2 for c in changes if c.from_donor)
    tree = _token_costs(tree_nodes, workload.end)
    return MicroBatches(
        order, (tree + branches + kept * (1 + len(steps))).clamp(min=donors), _BUDGET
    )
