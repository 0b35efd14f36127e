"""The residual stream of a packed batch, as it goes through the layers."""

from bisect import bisect_left, bisect_right
from dataclasses import replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.engine.layout import Layout
from anchorlens.engine.packed.blocks import embed
from anchorlens.engine.packed.branches import BranchedTree
from anchorlens.engine.packed.packing import BlockCall, PackedBatch
from anchorlens.transfers import take


class ResidualStream:
    """Packed tokens, which join at their run's first layer and leave after its last.

    A sequence joins as soon as any of its tokens must. The others in it repeat the untouched run
    until their own edit begins.

    Attributes:
        running: The sequences that go through the current layer.
        hidden: Their residual stream, `[sequence, query, d_model]`.
        has_branches: Whether any token belongs to an edited run.
    """

    def __init__(self, tree: BranchedTree, tokens: Int[Tensor, "3 token"]) -> None:
        self.tree, n_rows = tree, len(tree.rows)
        run, row, position = tokens
        self.packed = packed = PackedBatch(tree.paths.flatten(0, 1), run * n_rows + row, position)
        self._run, self._row = packed.path // n_rows, packed.path % n_rows
        # Both lists are sorted, so the sequences that run at a layer are a range.
        self._first_layer = tree.first_layer[self._run].amin(1).tolist()
        self._last_layer = tree.last_layer[self._run].amax(1).cummax(0).values.tolist()
        self._first_to_end = int(tree.last_layer[run].min())
        self._index_of_slot = torch.empty(tree.n_slots + 1, dtype=torch.long)
        self._index_of_slot[packed.slot.flatten()] = torch.arange(packed.slot.numel())

        self.has_branches = bool(run.any())
        self._edit = torch.tensor([step.edit if step else -1 for step in tree.runs])[self._run]
        heads = [step.head if step else -1 for step in tree.runs]
        self._head = None if None in heads else torch.tensor(heads)[self._run]
        self.running, self.hidden = range(0), torch.empty(0)

    def advance(self, layer: int, untouched: "ResidualStream") -> None:
        """Drop the sequences that are finished, and start those that begin at this layer."""
        before, stop = self.running, bisect_right(self._first_layer, layer)
        now = range(min(stop, bisect_left(self._last_layer, layer)), stop)
        if now == before:
            return
        parts = [self.hidden[now.start - before.start :]] if now.start < before.stop else []
        joining = slice(max(before.stop, now.start), stop)
        if joining.start < stop:
            row, at = self._row[joining], self.packed.position[joining]
            if self.tree.inputs is not None and layer == self.tree.first_layer[0]:
                inputs, column = self.tree.inputs, self.tree.columns[self.tree.rows[row], at]
                index = (self._run[joining] * inputs.shape[1] + row) * inputs.shape[2] + column
                parts.append(take(inputs.flatten(0, 2), index))
            elif layer == 0:
                parts.append(embed(self.tree.workload.model, self.tree.tokens[row, at], at))
            else:
                index = untouched._index_of_slot[self.tree.paths[0, row, at]]
                parts.append(take(untouched.hidden.flatten(0, 1), index))
        self.running = now
        if parts:
            self.hidden = torch.cat(parts) if len(parts) > 1 else parts[0]

    def goes_on(self, call: BlockCall, layer: int) -> Bool[Tensor, "sequence query"] | None:
        """The tokens of a call that a later layer needs, or `None` if it needs all."""
        if self._first_to_end > layer:
            return None
        return self.tree.last_layer[self._run[call.sequences]] > layer

    def layout(self, call: BlockCall, layer: int) -> Layout:
        """Where the tokens of a call are in the batch."""
        layout = self.packed.layout(call, layer, self.tree.rows, self.tree.columns)
        return replace(layout, run=self._run[call.sequences])

    def step_layouts(self, call: BlockCall, layer: int) -> dict[int, Layout]:
        """For each edit that applies in a call, a layout in which just its tokens are active."""
        if not self.has_branches:
            return {}
        begun = zip(self.tree.runs, (self.tree.first_layer <= layer).tolist(), strict=True)
        applies = [bool(step and started and layer in step.layers) for step, started in begun]
        paths = self.tree.workload.path_layers
        receives = [bool(step and layer in paths[step.edit]) for step in self.tree.runs]
        if not any(applies + receives):
            return {}
        hooked = torch.tensor(receives)[self._run[call.sequences]]
        edited, edit = torch.tensor(applies)[self._run[call.sequences]], self._edit[call.sequences]
        head = None if self._head is None else self._head[call.sequences]
        return {
            index: replace(self.layout(call, layer), active=edited & (edit == index), head=head)
            for index in edit[edited | hooked].unique().tolist()
        }
