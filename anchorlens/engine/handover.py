"""A sweep beside a user's hook: ordinary passes up to that hook, and the packed route above it.

Each step still makes a forward pass of its own on whole rows, so the hook sees what it always does.
The pass ends at the first block that has no hook in it or above it. That block's input is kept, and
all the steps go on from there together. A hook may alter any token in any pass, so the tokens that
run again are found by comparing those inputs with the untouched pass's.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from jaxtyping import Int
from torch import Tensor

from anchorlens.engine import cpu
from anchorlens.engine.packed.branches import Midway
from anchorlens.engine.packed.run import PackedRun
from anchorlens.engine.plain import Passes, unfused_if_edges_are_edited, watched_layers
from anchorlens.engine.workload import LayerResults, Workload
from anchorlens.models.adapters.hook_calls import watching_foreign_hooks
from anchorlens.models.adapters.skipping import hooked_places


def can_hand_over(workload: Workload) -> bool:
    """Whether all that is read lies above the user's hooks, and only a block's input gets there.

    A path carries activations past some layers.
    """
    model, readouts = workload.model, workload.readouts.values()
    read = [k for b in readouts for k in (*b.layers, *(layer for _, layer in b.earlier))]
    above = watched_layers(model, hooked_places(model)) <= min(read)
    paths = any(workload.path_layers) or any(change.path for change in workload.background)
    return above and workload.untouched and not paths


def run_with_handover(
    workload: Workload,
    rows: Int[Tensor, " row"],
    groups: Sequence[range],
    advance: Callable[[float], object],
    batch_tokens: int,
    large_logits: bool,
) -> LayerResults:
    """Run some rows. The steps of each of the `groups` are packed together."""
    model, steps = workload.model, [step for group in groups for step in group]
    edits = workload.prepare(rows, steps)
    # A hook may mix positions, so a donor can differ even at the tokens that it shares with a row.
    changes = [[replace(change, redundant=None) for change in edit] for edit in workload.edits]
    above = replace(workload, edits=changes)
    results: LayerResults = {}
    passes, untouched = Passes(workload, rows, batch_tokens), None
    layer = passes.least_depth

    def progress(n_layers: int, n_steps: int, share: float = 1) -> None:
        advance(share * n_layers / model.n_layers * n_steps / len(steps))

    for group in groups:
        with (
            watching_foreign_hooks(model.all_modules) as acting_on_later_layers,
            unfused_if_edges_are_edited(workload),
            cpu.fast_layers(model),
        ):
            # A pass in which a hook has added another is finished, so that the new one fires in it.
            input_of = partial(passes.input_of, layer, unless=acting_on_later_layers.copy)
            untouched = input_of(None, {}) if untouched is None else untouched
            hidden = {}
            for index in group:
                step = workload.steps[index]
                hidden[index] = input_of(step, edits[step.edit])
                progress(layer, 1)
        midway = Midway(layer, untouched, hidden, edits, passes.background)
        with model.without_foreign_hooks():  # Setting a run up embeds some made-up tokens.
            packed = PackedRun(above, rows, group, batch_tokens, midway=midway)
        advancing = partial(progress, model.n_layers - layer, len(group))
        results |= packed.run_unless_nan(advancing, large_logits)
    return results
