"""Works out which tokens have to run, for some rows and steps of a workload."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.engine.changes import first_touched
from anchorlens.engine.hooks import PreparedEdit
from anchorlens.engine.packed.prefix_tree import PrefixTree
from anchorlens.engine.workload import Step, Workload
from anchorlens.tokens.batch import ragged


@dataclass(frozen=True)
class Midway:
    """Runs that the plain route has taken up to a layer, and the edits that it has made ready.

    Attributes:
        untouched: That layer's input in the untouched run.
        edited: Its input in each step, by the step's index.
    """

    layer: int
    untouched: Float[Tensor, "row column d_model"]
    edited: Mapping[int, Float[Tensor, "row column d_model"]]
    edits: dict[int, PreparedEdit]
    background: PreparedEdit

    def changed(self, step: int) -> Bool[Tensor, "row column"]:
        """The tokens whose input in a step is not the untouched one."""
        return (self.edited[step] != self.untouched).any(-1).cpu()


class BranchedTree:
    """The prefix tree of some untouched rows, with a branch for each step and row.

    Run 0 is the untouched one. The others are the steps, in the order of their first edited layer.
    Every token has a slot in the KV cache: first the tree's nodes, then the branches' tokens.

    Attributes:
        runs: The step of each run.
        step_index: For each run, its index in `Workload.steps`.
        first_layer, last_layer: For each run, the layers that it has to go through.
        depth: How many layers any run needs.
        columns: `[batch, pos]`: the column of the whole batch at each position.
        tokens: `[row, pos]`: the token ids.
        prefixes: The prefix tree.
        paths: `[run, row, pos]`: the slot of each token. Before its branch, it is the tree's.
        branch_tokens: `[3, token]`: the run, row and position of each token in a branch.
        inputs: `[run, row, column, d_model]`: where the runs start from, if they start `midway`.
    """

    def __init__(
        self,
        workload: Workload,
        rows: Int[Tensor, " row"],
        steps: Sequence[int],
        midway: Midway | None = None,
    ) -> None:
        self.workload, self.rows, batch = workload, rows, workload.batch
        lowest = midway.layer if midway else 0
        changed = {s: midway.changed(s) & batch.real[rows] for s in steps} if midway else {}

        def span(index: int) -> tuple[int, int, int]:
            step, differs = workload.steps[index], midway and changed[index].any()
            first = lowest if differs else max(lowest, workload.first_layer(step))
            return first, workload.last_layer(step), index

        spans = sorted(map(span, steps))
        edited = [workload.steps[step] for *_, step in spans]
        self.runs: list[Step | None] = [None, *edited]
        self.step_index: list[int | None] = [None, *(step for *_, step in spans)]
        self.depth = 1 + max(map(workload.last_layer, self.runs if workload.untouched else edited))
        self.first_layer = torch.tensor([lowest, *(first for first, _, _ in spans)])
        self.last_layer = torch.tensor([self.depth - 1, *(last for _, last, _ in spans)])

        end = workload.end[rows]
        branch_start = torch.stack([workload.end, *map(workload.branch_start, edited)])[1:, rows]
        positions = torch.arange(int(end.max()))
        self.columns = (workload.start[:, None] + positions).clamp(max=batch.tokens.shape[1] - 1)
        self.tokens = batch.tokens[rows].gather(1, self.columns[rows])
        self.inputs = None
        if midway:
            self.inputs = torch.stack([midway.untouched, *(midway.edited[s] for *_, s in spans)])
            n_alike = (torch.stack([changed[s] for *_, s in spans]).cumsum(-1) == 0).sum(-1)
            branch_start = branch_start.minimum(n_alike - workload.start[rows])

        # A branch that starts at layer 0 begins from embeddings, and needs only the keys before it.
        self._whole_rows = workload.untouched or bool(self.first_layer.any())
        in_tree = positions < (end if self._whole_rows else branch_start.amax(0))[:, None]
        background = workload.background
        edited_from = first_touched(background, batch)[rows].tolist() if background else None
        if midway:
            edited_from = [0] * len(rows)  # A hook may have told equal prefixes apart.
        self.prefixes = PrefixTree(ragged(self.tokens, in_tree), edited_from)
        untouched = torch.full_like(self.tokens, -1)
        untouched[:, : self.prefixes.paths.shape[1]] = self.prefixes.paths

        in_branch = (branch_start[:, :, None] <= positions) & (positions < end[:, None])
        slots = len(self.prefixes) + in_branch.flatten().cumsum(0).view_as(in_branch) - 1
        self.paths = torch.cat([untouched[None], torch.where(in_branch, slots, untouched)])
        self.branch_tokens = in_branch.nonzero().T
        self.branch_tokens[0] += 1  # Run 0 has no branch.
        self.n_slots = len(self.prefixes) + self.branch_tokens.shape[1]

        self._read: dict[str, tuple[Tensor, Tensor]] = {}
        for name, bound in workload.readouts.items():
            row, column = bound.mask[rows].nonzero(as_tuple=True)
            self._read[name] = row, column - workload.start[rows][row]

    def prefix_tokens(self, cached: Bool[Tensor, " node"] | None) -> Int[Tensor, "3 token"]:
        """The run, row and position of each node that has to run.

        A node whose key and value are cached runs only if it is read or a branch starts from it.
        """
        nodes = torch.stack(
            [torch.zeros_like(self.prefixes.row), self.prefixes.row, self.prefixes.position]
        )
        if cached is None:
            return nodes
        needed = torch.zeros(self.n_slots, dtype=torch.bool)
        for row, position in self._read.values():
            needed[self.paths[0 if self._whole_rows else 1 :, row, position]] = True
        if self.first_layer.any():
            needed[self.paths[0, self.branch_tokens[1], self.branch_tokens[2]]] = True
        return nodes[:, needed[: len(self.prefixes)] | ~cached]

    def runs_read(self, readout: str, layer: int) -> list[int]:
        """The runs in which a readout reads a layer."""
        bound = self.workload.readouts[readout]
        measured = range(0 if self.workload.untouched else 1, len(self.runs))
        return [run for run in measured if layer in bound.layers_read(self.runs[run])]

    def runs_begun(self, layer: int, runs: list[int]) -> list[int]:
        """The same runs, with the untouched one in place of each that starts above a layer."""
        first_layer = self.first_layer.tolist()
        return [run if first_layer[run] <= layer else 0 for run in runs]

    def slots_read(self, readout: str, runs: Sequence[int]) -> Int[Tensor, "run token"]:
        """The slots that a readout reads in some runs, row after row."""
        return self.paths[torch.tensor(runs)[:, None], *self._read[readout]]
