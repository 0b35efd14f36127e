"""Which tokens have to run, for some rows and steps of a job."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.engine.job import Job, Step, first_touched
from anchorlens.engine.tree import Tree
from anchorlens.tokens.batch import ragged


class Forest:
    """The untouched tree of some rows, and a branch off it for each step and row.

    Run 0 is the untouched one. The others are the steps, in the order of their first edited layer.

    Attributes:
        steps: For each run, its index among the job's steps.
        starts, stops: For each run, its first and last layer.
        tree: The untouched tokens. Its nodes are the first slots.
        paths: `[run, row, pos]` slots.
        branches: `[3, token]`: the run, row and position of each token that a step has to itself.
        columns: `[batch, pos]` columns of the whole batch.
        tokens: `[row, pos]` token ids.
    """

    def __init__(self, job: Job, rows: Int[Tensor, " row"], steps: Sequence[int]) -> None:
        self.job, self.rows = job, rows
        spans = sorted((job.steps[s].layers[0], job.last_layer(job.steps[s]), s) for s in steps)
        self.steps: list[int | None] = [None, *(step for *_, step in spans)]
        edited = [job.steps[step] for *_, step in spans]
        self.runs: list[Step | None] = [None, *edited]
        self.depth = 1 + max(map(job.last_layer, self.runs if job.untouched else edited))
        self.starts = torch.tensor([0, *(start for start, _, _ in spans)])
        self.stops = torch.tensor([self.depth - 1, *(stop for _, stop, _ in spans)])

        end, first = job.end[rows], job.first_touched[[step.edit for step in edited]][:, rows]
        positions = torch.arange(int(end.max()))
        self.columns = (job.start[:, None] + positions).clamp(max=job.batch.tokens.shape[1] - 1)
        self.tokens = job.batch.tokens[rows].gather(1, self.columns[rows])

        # A branch that starts at layer 0 begins from embeddings, and needs only the keys before it.
        self._whole = job.untouched or bool(self.starts.any())
        kept = positions < (end if self._whole else first.amax(0))[:, None]
        own_from = (
            first_touched(job.background, job.batch)[rows].tolist() if job.background else None
        )
        self.tree = Tree.of(ragged(self.tokens, kept), own_from)
        trunk = torch.full_like(self.tokens, -1)
        trunk[:, : self.tree.paths.shape[1]] = self.tree.paths

        own = (first[:, :, None] <= positions) & (positions < end[:, None])
        slots = len(self.tree) + own.flatten().cumsum(0).view_as(own) - 1
        self.paths = torch.cat([trunk[None], torch.where(own, slots, trunk)])
        self.branches = own.nonzero().T + torch.tensor([[1], [0], [0]])
        self.n_slots = len(self.tree) + self.branches.shape[1]
        self._read = {name: self._places(tap.mask) for name, tap in job.taps.items()}

    def _places(self, mask: Bool[Tensor, "batch pos"]) -> tuple[Tensor, Tensor]:
        row, column = mask[self.rows].nonzero(as_tuple=True)
        return row, column - self.job.start[self.rows][row]

    def trunk(self, remembered: Bool[Tensor, " node"] | None) -> Int[Tensor, "3 token"]:
        """The run, row and position of each node that runs. Remembered keys may be enough."""
        nodes = torch.stack([torch.zeros_like(self.tree.row), self.tree.row, self.tree.position])
        if remembered is None:
            return nodes
        needed = torch.zeros(self.n_slots, dtype=torch.bool)
        for row, position in self._read.values():
            needed[self.paths[0 if self._whole else 1 :, row, position]] = True
        if self.starts.any():
            needed[self.paths[0, self.branches[1], self.branches[2]]] = True
        return nodes[:, needed[: len(self.tree)] | ~remembered]

    def runs_read(self, tap: str, layer: int) -> list[int]:
        """The runs in which a tap reads a layer."""
        wanted = range(0 if self.job.untouched else 1, len(self.runs))
        return [run for run in wanted if layer in self.job.taps[tap].layers_read(self.runs[run])]

    def slots_read(self, tap: str, layer: int, runs: list[int]) -> Int[Tensor, "run token"]:
        """The slots that a tap reads, row after row. A branch yet to start reads the tree's."""
        started = torch.tensor(runs) * (self.starts[runs] <= layer)
        return self.paths[started[:, None], *self._read[tap]]
