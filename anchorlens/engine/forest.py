"""Which tokens have to run at which layers, for some rows of a job."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.batch import ragged
from anchorlens.edits import Layout
from anchorlens.engine.job import Job, Step, first_touched
from anchorlens.engine.tiles import Call, Tiles
from anchorlens.engine.tree import Tree


class Forest:
    """The untouched tree of some rows, and a branch off it for each step and row.

    Attributes:
        steps: The job's steps that are run here, by their first edited layer.
        tree: The untouched tokens. Its nodes are the first slots.
        paths: `[run, row, pos]` slots. Run 0 is the untouched one, and run s + 1 is `steps[s]`.
        columns: `[batch, pos]` columns of the whole batch.
        branches: The tiles of all the branches, if any has a token.
    """

    def __init__(self, job: Job, rows: Int[Tensor, " row"], steps: Sequence[int]) -> None:
        self.job, self.rows = job, rows
        self.steps = sorted(
            steps, key=lambda s: (job.steps[s].layers[0], job.last_layer(job.steps[s]))
        )
        self._steps: list[Step] = [job.steps[s] for s in self.steps]
        end = job.end[rows]
        first = job.first_touched[[step.edit for step in self._steps]][:, rows]
        positions = torch.arange(int(end.max()))
        self.columns = (job.start[:, None] + positions).clamp(max=job.batch.tokens.shape[1] - 1)
        self.tokens = job.batch.tokens[rows].cpu().long().gather(1, self.columns[rows])

        # A branch that starts at layer 0 begins from embeddings, and needs only the keys before it.
        self.starts = torch.tensor([step.layers[0] for step in self._steps], dtype=torch.long)
        whole = job.untouched or bool(self.starts.any())
        kept = positions < (end if whole else first.amax(0))[:, None]
        edited_from = (
            first_touched(job.background, job.batch)[rows].tolist() if job.background else None
        )
        self.tree = Tree.of(ragged(self.tokens, kept), edited_from)
        trunk = torch.full_like(self.tokens, -1)
        trunk[:, : self.tree.paths.shape[1]] = self.tree.paths

        own = (first[:, :, None] <= positions) & (positions < end[:, None])
        slots = len(self.tree) + own.flatten().cumsum(0).view_as(own) - 1
        self.paths = torch.cat([trunk[None], torch.where(own, slots, trunk)])
        self.n_slots = len(self.tree) + int(own.sum())
        step, row, position = own.nonzero(as_tuple=True)
        flat = self.paths[1:].flatten(0, 1)
        self.branches = Tiles(flat, step * len(rows) + row, position) if len(step) else None
        if self.branches:
            self._schedule_branches(self.branches)

    def _schedule_branches(self, tiles: Tiles) -> None:
        self._step, self._row = tiles.path // len(self.rows), tiles.path % len(self.rows)
        stops = torch.tensor([self.job.last_layer(step) for step in self._steps])
        # A token whose tile starts early just repeats the untouched run until its own edit begins.
        self._tile_start = self.starts[self._step].amin(1)
        self._tile_stop = stops[self._step].amax(1).cummax(0).values
        self._edit = torch.tensor([step.edit for step in self._steps])[self._step]
        heads = [step.head for step in self._steps]
        self._head = None if None in heads else torch.tensor(heads)[self._step]

    def live_tiles(self, layer: int) -> range:
        """The branch tiles that run at a layer."""
        if not self.branches:
            return range(0)
        stop = int((self._tile_start <= layer).sum())
        return range(min(stop, int((self._tile_stop < layer).sum())), stop)

    def source_nodes(self, tiles: slice) -> Int[Tensor, "tile query"]:
        """The untouched node that each token of some branch tiles starts as."""
        assert self.branches
        return self.paths[0, self._row[tiles], self.branches.position[tiles]]

    def branch_tokens(self, tiles: slice) -> Int[Tensor, "tile query"]:
        """The token ids in some branch tiles."""
        assert self.branches
        return self.tokens[self._row[tiles], self.branches.position[tiles]]

    def layouts(self, call: Call, everywhere: Layout) -> dict[int, Layout]:
        """The layout of a call of branch tiles, for each edit that applies to a token in it."""
        applies = torch.tensor([everywhere.layer in step.layers for step in self._steps])
        edited, edit = applies[self._step[call.tiles]], self._edit[call.tiles]
        head = None if self._head is None else self._head[call.tiles]
        return {
            index: replace(everywhere, live=edited & (edit == index), head=head)
            for index in edit[edited].unique().tolist()
        }

    def runs_read(self, tap_name: str, layer: int) -> list[int]:
        """The runs in which a tap reads a layer."""
        tap = self.job.taps[tap_name]
        runs: list[Step | None] = [None, *self._steps]
        wanted = range(0 if self.job.untouched else 1, len(runs))
        return [run for run in wanted if layer in tap.layers_read(runs[run])]

    def slots_read(self, tap_name: str, layer: int, runs: list[int]) -> Int[Tensor, "run token"]:
        """The slots that a tap reads, row after row. A branch yet to start reads the tree's."""
        started = [run if run and self._steps[run - 1].layers[0] <= layer else 0 for run in runs]
        row, position = self._positions_read(tap_name)
        return self.paths[torch.tensor(started)[:, None], row, position]

    def nodes_needed(self) -> Bool[Tensor, " node"]:
        """The nodes whose activations are needed, and not just their keys and values."""
        needed = torch.zeros(self.n_slots, dtype=torch.bool)
        for name in self.job.taps:
            row, position = self._positions_read(name)
            needed[
                self.paths[0 if self.job.untouched or self.starts.any() else 1 :, row, position]
            ] = True
        if self.branches and self.starts.any():
            needed[self.source_nodes(slice(None))] = True
        return needed[: len(self.tree)]

    def _positions_read(self, tap_name: str) -> tuple[Tensor, Tensor]:
        row, column = self.job.taps[tap_name].mask[self.rows].nonzero(as_tuple=True)
        return row, column - self.job.start[self.rows][row]
