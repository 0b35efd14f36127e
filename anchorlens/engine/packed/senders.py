"""Applies the changes of steps whose branches have not begun.

A change with a `SenderPath` alters nothing below its first receiver, so its branch starts there.
Until then, the change is given the untouched run's activations, and keeps what it makes of them.
"""

from collections.abc import Mapping

import torch

from anchorlens.engine.hooks import PreparedEdit, site_hooks
from anchorlens.engine.layout import Layout
from anchorlens.engine.packed.branches import BranchedTree
from anchorlens.engine.packed.recorders import ActivationRecorder, WantedSlots


class EarlySenders:
    """Attach its `recorders` to a layer, and call `send` when that has run."""

    def __init__(self, tree: BranchedTree, edits: Mapping[int, PreparedEdit], layer: int) -> None:
        self.tree, self.edits, self.layer = tree, edits, layer
        # By edit, the runs that edit this layer and begin above it.
        self.runs: dict[int, list[int]] = {}
        for run, first in enumerate(tree.first_layer.tolist()):
            if first > layer and (step := tree.runs[run]) and layer in step.layers:
                self.runs.setdefault(step.edit, []).append(run)
        sites = {site for edit in self.runs for site, _ in edits[edit].get(layer, ())}
        self.recorders = []
        if sites:
            wanted = WantedSlots(tree.paths[0, *tree.branch_tokens[1:]], tree.n_slots)
            self.recorders = [ActivationRecorder(site, wanted) for site in sites]

    def send(self) -> None:
        """Give each edit the tokens of its waiting branches, as one sequence."""
        tree, recorded = self.tree, {recorder.site: recorder for recorder in self.recorders}
        for edit, runs in self.runs.items():
            waiting = torch.isin(tree.branch_tokens[0], torch.tensor(runs))
            if not waiting.any():
                continue
            run, row, position = tree.branch_tokens[:, None, waiting]
            heads = [step.head if step else -1 for step in tree.runs]
            layout = Layout(
                self.layer,
                tree.rows[row],
                position,
                key_position=position,
                columns=tree.columns,
                active=torch.ones_like(run, dtype=torch.bool),
                head=None if None in heads else torch.tensor(heads)[run],
                run=run,
            )
            for site, hook in site_hooks(self.edits[edit], layout):
                hook(recorded[site][tree.paths[0, row, position][0]][None])
