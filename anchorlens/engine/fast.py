"""The fast route: a forest goes through the model's own blocks, one layer at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.engine.cpu import fast_layers
from anchorlens.engine.forest import Forest
from anchorlens.engine.job import Job, Results, SiteFunction, Tap, placed, prepare
from anchorlens.engine.lanes import Lane, run_calls, unembed
from anchorlens.engine.memory import Memory
from anchorlens.engine.settings import call_tokens
from anchorlens.engine.tiles import Call, Store
from anchorlens.readouts import LOGITS


class _Catch:
    """Collects the activations of some slots at one site of one layer, as their calls go by."""

    def __init__(self, slots: Int[Tensor, " wanted"], n_slots: int) -> None:
        self.wanted = slots.unique()
        self.rank = torch.full((n_slots + 1,), -1)
        self.rank[self.wanted] = torch.arange(len(self.wanted))
        self.values: Tensor | None = None

    def look(
        self, slot: Int[Tensor, "tile query"], activation: Float[Tensor, "tile query ..."]
    ) -> None:
        if self.values is None:
            self.values = activation.new_empty(len(self.wanted), *activation.shape[2:])
        rank = self.rank[slot]
        self.values[rank[rank >= 0]] = activation[rank >= 0]

    def __getitem__(self, slots: Int[Tensor, " token"]) -> Float[Tensor, "token ..."]:
        assert self.values is not None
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
        fast_unembedding: bool = True,
    ) -> None:
        self.fast_unembedding = fast_unembedding
        self.job, self.model, self.batch_tokens = job, job.model, batch_tokens
        self.applies, self.background = job.prepare(rows, steps), prepare(job.background, rows)
        self.forest = Forest(job, rows, steps)
        self.recall = memory.recall(self.forest.tree, self.forest.depth) if memory else None
        self.lanes = self._lanes()
        self.run_block = self.model.block_runner(self.forest.tokens.shape[1])
        self.results = Results()

    def _lanes(self) -> list[Lane]:
        """The tree, then its branches. A few tokens go together, so weights are read only once."""
        forest = self.forest
        parts = [forest.trunk(self.recall.known if self.recall else None), forest.branches]
        # Beside branches that need gradients, the tree goes through the backward pass too.
        few = parts[0].shape[1] <= self.batch_tokens // (16 if torch.is_grad_enabled() else 2)
        if few and forest.stops.min() == forest.stops[0]:
            parts = [torch.cat(parts, dim=1)]
        return [Lane(forest, tokens) for tokens in parts if tokens.numel()]

    def __call__(self, advance: Callable[[float], object]) -> Results:
        with fast_layers(self.model, self.fast_unembedding):
            for layer in range(self.forest.depth):
                self._run_and_measure(layer)
                advance(1 / self.forest.depth)
        return self.results

    def _run_and_measure(self, layer: int) -> None:
        reads = {
            name: (runs, self.forest.slots_read(name, layer, runs))
            for name in self.job.taps
            if (runs := self.forest.runs_read(name, layer))
        }
        catches = self._catches({name: slots for name, (_, slots) in reads.items()})
        self._run_layer(layer, catches)
        for name, (runs, slots) in reads.items():
            self._measure(name, layer, runs, slots, catches[_hooked(self.job.taps[name])])

    def _catches(self, slots: dict[str, Tensor]) -> dict[str, _Catch]:
        by_site = defaultdict(list)
        for name, wanted in slots.items():
            by_site[_hooked(self.job.taps[name])].append(wanted.flatten())
        return {site: _Catch(torch.cat(s), self.forest.n_slots) for site, s in by_site.items()}

    def _run_layer(self, layer: int, catches: dict[str, _Catch]) -> None:
        store, size = Store(self.forest.n_slots), call_tokens(self.batch_tokens, self.model.device)
        if self.recall:
            self.recall.fill(store, layer)
        for lane in self.lanes:
            lane.advance(layer, trunk=self.lanes[0])
        for lane in filter(lambda lane: lane.live, self.lanes):
            calls = lane.tiles.calls(lane.live.start, lane.live.stop, size)
            functions = partial(self._functions, lane, layer, catches)
            with torch.set_grad_enabled(torch.is_grad_enabled() and lane.edited):
                lane.hidden = run_calls(
                    self.model, self.run_block, layer, lane.hidden, calls, store, functions
                )

    def _functions(
        self, lane: Lane, layer: int, catches: dict[str, _Catch], call: Call
    ) -> list[SiteFunction]:
        """What to hook into one call: the background edit, the steps' edits, then the readouts."""
        held = layer in self.job.background_layers
        functions = placed(self.background, lane.layout(call, layer)) if held else []
        for edit, layout in lane.step_layouts(call, layer).items():
            functions += placed(self.applies[edit], layout)
        return functions + [
            (site, partial(catch.look, call.slot)) for site, catch in catches.items()
        ]

    def _measure(
        self, name: str, layer: int, runs: list[int], slots: Int[Tensor, "run token"], catch: _Catch
    ) -> None:
        """Give a readout its values, and file the results by step."""
        tap, rows = self.job.taps[name], self.forest.rows.repeat(len(runs))
        untouched = self.forest.slots_read(name, layer, [0] * len(runs)).flatten()
        if tap.site == LOGITS:
            measured = self._measure_logits(tap, rows, slots.flatten(), untouched, catch)
        else:
            values = catch[slots.flatten()].float()
            reading = self.job.reading(tap, rows, layer, values, lambda: catch[untouched].float())
            measured = tap.readout.measure(reading)
        for run, value in zip(runs, measured.cpu().chunk(len(runs)), strict=True):
            self.results.add(name, self.forest.steps[run], value)

    def _measure_logits(
        self,
        tap: Tap,
        rows: Int[Tensor, " row"],
        slots: Int[Tensor, " token"],
        untouched: Int[Tensor, " token"],
        catch: _Catch,
    ) -> Float[Tensor, "row ..."]:
        """A few rows at a time, with the runs of a row together, as they share untouched logits."""
        counts = tap.mask.sum(-1)[rows]
        order = rows.argsort(stable=True)
        token_order = rows.repeat_interleave(counts).argsort(stable=True)
        pieces = order.split(tap.rows_per_reading(self.batch_tokens))
        sizes = [int(counts[piece].sum()) for piece in pieces]
        measured = []
        for piece, tokens in zip(pieces, token_order.split(sizes), strict=True):
            logits, before = (
                self._logits(catch, slots[tokens]),
                partial(self._logits, catch, untouched[tokens]),
            )
            reading = self.job.reading(tap, rows[piece], -1, logits, before)
            measured.append(tap.readout.measure(reading).cpu())
        return torch.cat(measured)[order.argsort()]

    def _logits(self, catch: _Catch, slots: Int[Tensor, " token"]) -> Float[Tensor, "token vocab"]:
        distinct, inverse = slots.unique(return_inverse=True)
        if len(distinct) == len(slots):
            return unembed(self.model, catch[slots])
        return unembed(self.model, catch[distinct])[inverse]


def _hooked(tap: Tap) -> str:
    """The site to look at. Logits are computed from the last block's output."""
    return "resid_post" if tap.site == LOGITS else tap.site
