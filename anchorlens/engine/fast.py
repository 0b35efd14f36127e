"""The fast route: a forest goes through the model's own blocks, one layer at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.engine.forest import Forest
from anchorlens.engine.job import (
    Job,
    Results,
    SiteFunction,
    layer_hooks,
    must_fire,
    placed,
    prepare,
)
from anchorlens.engine.memory import Memory
from anchorlens.engine.tiles import Call, Store, Tiles
from anchorlens.models import Adapter, BlockRunner
from anchorlens.readouts import LOGITS, Reading


def run_calls(
    model: Adapter,
    run_block: BlockRunner,
    layer: int,
    hidden: Float[Tensor, "tile query d_model"],
    calls: Sequence[Call],
    store: Store,
    functions: Callable[[Call], Iterable[SiteFunction]],
) -> Float[Tensor, "tile query d_model"]:
    """Put tiles through one block, with the hooks that `functions` gives for each call."""
    outputs = []
    sizes = [call.tiles.stop - call.tiles.start for call in calls]
    for call, part in zip(calls, hidden.split(sizes), strict=True):
        with must_fire(model, layer_hooks(model, layer, functions(call))):
            outputs.append(run_block(layer, part, call.attention, partial(store.exchange, call)))
    if not store.tensors:
        raise NotImplementedError(f"block {layer} keeps no keys and values")
    return torch.cat(outputs) if outputs[1:] else outputs[0]


def embed(model: Adapter, tokens: Tensor, tiles_position: Tensor) -> Float[Tensor, "tile query d"]:
    """The input of the first block for some tiles."""
    return model.embed(tokens.flatten(), tiles_position.flatten()).unflatten(0, tokens.shape)


class _Catch:
    """Collects the activations of some slots at one site of one layer, as their calls go by."""

    def __init__(self, slots: Int[Tensor, " wanted"], n_slots: int) -> None:
        wanted = slots.unique()
        self.rank = torch.full((n_slots + 1,), -1)
        self.rank[wanted] = torch.arange(len(wanted))
        self.count = len(wanted)
        self.values = torch.empty(0)

    def look(self, slot: Int[Tensor, "tile query"], activation: Tensor) -> None:
        if not len(self.values):
            self.values = activation.new_empty(self.count, *activation.shape[2:])
        rank = self.rank[slot]
        self.values[rank[rank >= 0]] = activation[rank >= 0]

    def __getitem__(self, slots: Tensor) -> Tensor:
        return self.values[self.rank[slots]]


class FastRun:
    """Runs some steps of a job on some of its rows."""

    def __init__(
        self,
        job: Job,
        rows: Int[Tensor, " row"],
        steps: Sequence[int],
        batch_tokens: int,
        memory: Memory | None,
    ) -> None:
        self.job, self.model, self.batch_tokens = job, job.model, batch_tokens
        self.forest = forest = Forest(job, rows, steps)
        self.applies = job.prepare(rows, steps)
        self.background = prepare(job.background, rows)
        self.run_block = self.model.block_runner(forest.tokens.shape[1])
        self.results = Results()

        tree = forest.tree
        self.recall = memory.recall(tree) if memory else None
        runs = (
            forest.nodes_needed() | ~self.recall.known
            if self.recall
            else torch.ones(len(tree), dtype=torch.bool)
        )
        self.rank = runs.cumsum(0) - 1
        self.trunk = Tiles(tree.paths, tree.row[runs], tree.position[runs]) if runs.any() else None
        self.trunk_hidden = self.branch_hidden = torch.empty(0)
        self.live = range(0)

    def __call__(self, advance: Callable[[float], object]) -> Results:
        runs = [None] * self.job.untouched + [self.job.steps[step] for step in self.forest.steps]
        depth = 1 + max(map(self.job.last_layer, runs))
        if self.trunk:
            tokens = self.forest.tokens[self.trunk.path, self.trunk.position]
            self.trunk_hidden = embed(self.model, tokens, self.trunk.position)
        for layer in range(depth):
            self._run_layer(layer)
            advance(1 / depth)
        return self.results

    def _run_layer(self, layer: int) -> None:
        forest = self.forest
        reads = {
            name: (runs, forest.slots_read(name, layer, runs))
            for name in self.job.taps
            if (runs := forest.runs_read(name, layer))
        }
        catches = self._catches({name: slots for name, (_, slots) in reads.items()})
        store = Store(forest.n_slots)
        if self.recall:
            self.recall.fill(store, layer)
        self._move_branches(layer)

        run = partial(run_calls, self.model, self.run_block, layer)
        if self.trunk:
            calls = self.trunk.calls(0, len(self.trunk), self.batch_tokens)
            functions = partial(self._functions, self.trunk, layer, catches)
            with torch.no_grad():
                self.trunk_hidden = run(self.trunk_hidden, calls, store, functions)
        if forest.branches and self.live:
            calls = forest.branches.calls(self.live.start, self.live.stop, self.batch_tokens)
            functions = partial(self._functions, forest.branches, layer, catches)
            self.branch_hidden = run(self.branch_hidden, calls, store, functions)
        for name, (runs, slots) in reads.items():
            self._measure(name, layer, runs, slots, catches[_hooked(self.job.taps[name].site)])

    def _functions(
        self, tiles: Tiles, layer: int, catches: dict[str, _Catch], call: Call
    ) -> list[SiteFunction]:
        """What to hook into one call: the background edit, the steps' edits, then the readouts."""
        layout = tiles.layout(call, layer, self.forest.rows, self.forest.columns)
        functions = placed(self.background, layout) if layer in self.job.background_layers else []
        if tiles is self.forest.branches:
            for edit, at in self.forest.layouts(call, layout).items():
                functions += placed(self.applies[edit], at)
        return functions + [(site, partial(c.look, call.slot)) for site, c in catches.items()]

    def _catches(self, slots: dict[str, Tensor]) -> dict[str, _Catch]:
        by_site: dict[str, list[Tensor]] = {}
        for name, wanted in slots.items():
            by_site.setdefault(_hooked(self.job.taps[name].site), []).append(wanted.flatten())
        return {site: _Catch(torch.cat(s), self.forest.n_slots) for site, s in by_site.items()}

    def _move_branches(self, layer: int) -> None:
        """Drop the tiles that have been read, and start those whose edit begins at this layer."""
        was, now = self.live, self.forest.live_tiles(layer)
        parts = [self.branch_hidden[now.start - was.start :]] if now.start < was.stop else []
        joining = slice(max(was.stop, now.start), now.stop)
        if self.forest.branches and joining.start < joining.stop:
            if layer == 0:
                position = self.forest.branches.position[joining]
                parts.append(embed(self.model, self.forest.branch_tokens(joining), position))
            else:
                nodes = self.forest.source_nodes(joining)
                parts.append(self.trunk_hidden.flatten(0, 1)[self.rank[nodes]])
        self.live = now
        if parts:
            self.branch_hidden = torch.cat(parts) if parts[1:] else parts[0]

    def _measure(
        self, name: str, layer: int, runs: list[int], slots: Int[Tensor, "run token"], catch: _Catch
    ) -> None:
        """Give a readout its values, in pieces of whole rows, and file the results by step."""
        tap, rows = self.job.taps[name], self.forest.rows
        # Row by row, so that the runs of one row, which share untouched logits, come together.
        counts = tap.mask[rows].sum(-1)
        order = (
            rows.new_tensor(range(len(rows)))
            .repeat_interleave(counts)
            .repeat(len(runs))
            .argsort(stable=True)
        )
        untouched = self.forest.slots_read(name, layer, [0] * len(runs)).flatten()[order]
        slots, rows, counts = (
            slots.flatten()[order],
            rows.repeat_interleave(len(runs)),
            counts.repeat_interleave(len(runs)),
        )

        def values(slots: Tensor) -> Tensor:
            return self._logits(catch, slots) if tap.site == LOGITS else catch[slots].float()

        size = tap.rows_per_reading(self.batch_tokens) if tap.site == LOGITS else len(rows)
        tokens = [int(piece.sum()) for piece in counts.split(size)]
        pieces = zip(rows.split(size), slots.split(tokens), untouched.split(tokens), strict=True)
        measured = [
            tap.readout.measure(
                Reading(
                    values(now),
                    self.job.batch,
                    some,
                    tap.mask[some],
                    layer,
                    partial(values, before),
                )
            )
            for some, now, before in pieces
        ]
        by_run = torch.cat(measured).cpu().unflatten(0, (-1, len(runs))).unbind(1)
        for run, value in zip(runs, by_run, strict=True):
            self.results.add(name, self.forest.steps[run - 1] if run else None, value)

    def _logits(self, catch: _Catch, slots: Tensor) -> Float[Tensor, "token vocab"]:
        distinct, inverse = slots.unique(return_inverse=True)
        if len(distinct) == len(slots):
            return self.model.unembed(catch[slots]).float()
        return self.model.unembed(catch[distinct]).float()[inverse]


def _hooked(site: str) -> str:
    """Logits are computed from the last block's output."""
    return "resid_post" if site == LOGITS else site
