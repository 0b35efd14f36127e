"""Runs one micro-batch on the packed route, a layer at a time, and measures its readouts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.engine import cpu
from anchorlens.engine.hooks import SiteHook, prepare, site_hooks
from anchorlens.engine.packed.blocks import run_layer, unembed
from anchorlens.engine.packed.branches import BranchedTree
from anchorlens.engine.packed.kv_cache import KVCache, LayerCache
from anchorlens.engine.packed.packing import BlockCall
from anchorlens.engine.packed.stream import ResidualStream
from anchorlens.engine.workload import BoundReadout, LayerResults, Workload
from anchorlens.readouts import LOGITS

# The largest tree that is packed together with its branches, as a share of `batch_tokens`. Beside
# branches that need gradients, the tree goes through the backward pass too, so the limit is lower.
_SMALL_TREE = 1 / 2
_SMALL_TREE_WITH_GRADIENTS = 1 / 16
# The tokens whose logits are held at once, as a share of `batch_tokens`. Logits are very wide.
_LOGIT_TOKENS = 1 / 8


class _Recorder:
    """Collects the activations of some slots at one site of one layer, over several calls."""

    def __init__(self, slots: Int[Tensor, " token"], n_slots: int) -> None:
        self.wanted = slots.unique()
        self.index = torch.full((n_slots + 1,), -1)
        self.index[self.wanted] = torch.arange(len(self.wanted))
        self.values: Tensor | None = None

    def record(
        self, slot: Int[Tensor, "sequence query"], activation: Float[Tensor, "sequence query ..."]
    ) -> None:
        if self.values is None:
            self.values = activation.new_empty(len(self.wanted), *activation.shape[2:])
        index = self.index[slot]
        self.values[index[index >= 0]] = activation[index >= 0]

    def __getitem__(self, slots: Int[Tensor, " token"]) -> Float[Tensor, "token ..."]:
        assert self.values is not None
        return self.values[self.index[slots]]


class PackedRun:
    """Some steps of a workload on some of its rows. `cache` may hold some of their prefixes."""

    def __init__(
        self,
        workload: Workload,
        rows: Int[Tensor, " row"],
        steps: Sequence[int],
        batch_tokens: int,
        cache: KVCache | None = None,
    ) -> None:
        self.workload, self.model, self.batch_tokens = workload, workload.model, batch_tokens
        self.edits = workload.prepare(rows, steps)
        self.background = prepare(workload.background, rows)
        self.tree = BranchedTree(workload, rows, steps)
        self.cached_layers = cache.layers if cache else []
        slots = cache.lookup(self.tree.prefixes, self.tree.depth) if cache else None
        # The nodes that are cached, and their slots in that cache.
        self.hits = None if slots is None else ((slots >= 0).nonzero()[:, 0], slots[slots >= 0])
        self.streams = self._streams(self.tree.prefix_tokens(None if slots is None else slots >= 0))
        self.run_block = self.model.block_runner(self.tree.tokens.shape[1])
        self.results: LayerResults = defaultdict(list)

    def _streams(self, untouched: Int[Tensor, "3 token"]) -> list[ResidualStream]:
        """The tree, then its branches. A small tree joins them, so weights are read only once."""
        tree, parts = self.tree, [untouched, self.tree.branch_tokens]
        share = _SMALL_TREE_WITH_GRADIENTS if torch.is_grad_enabled() else _SMALL_TREE
        end_together = tree.last_layer.min() == tree.last_layer[0]
        if untouched.shape[1] <= share * self.batch_tokens and end_together:
            parts = [torch.cat(parts, dim=1)]
        return [ResidualStream(tree, tokens) for tokens in parts if tokens.numel()]

    def run(self, advance: Callable[[float], object], large_logits: bool = False) -> LayerResults:
        """Run every layer that is needed. `advance` is told the share of the work in each."""
        with cpu.fast_layers(self.model, unembedding=not large_logits):
            for layer in range(self.tree.depth):
                self._run_and_measure(layer)
                advance(1 / self.tree.depth)
        return self.results

    def _run_and_measure(self, layer: int) -> None:
        reads, wanted = [], defaultdict(list)
        for name, bound in self.workload.readouts.items():
            if runs := self.tree.runs_read(name, layer):
                # Logits are computed from the last block's output.
                site = "resid_post" if bound.site == LOGITS else bound.site
                slots = self.tree.slots_read(name, layer, runs).flatten()
                reads.append((name, site, runs, slots))
                wanted[site].append(slots)
        recorders = {site: _Recorder(torch.cat(s), self.tree.n_slots) for site, s in wanted.items()}
        self._run_layer(layer, recorders)
        for name, site, runs, slots in reads:
            measured = self._measure(name, layer, runs, slots, recorders[site])
            for run, value in zip(runs, measured.chunk(len(runs)), strict=True):
                self.results[name, self.tree.step_index[run]].append(value)

    def _run_layer(self, layer: int, recorders: dict[str, _Recorder]) -> None:
        cache = LayerCache(self.tree.n_slots)
        if self.hits:
            nodes, slots = self.hits
            cache.write(nodes, *self.cached_layers[layer].read(slots))
        for stream in self.streams:
            stream.advance(layer, untouched=self.streams[0])
        max_tokens = cpu.tokens_per_call(self.batch_tokens, self.model.device)
        for stream in self.streams:
            if not stream.running:
                continue
            calls = stream.packed.calls(stream.running, max_tokens)
            hooks = partial(self._hooks, stream, layer, recorders)
            with torch.set_grad_enabled(torch.is_grad_enabled() and stream.has_branches):
                stream.hidden = run_layer(
                    self.model, self.run_block, layer, stream.hidden, calls, cache, hooks
                )

    def _hooks(
        self, stream: ResidualStream, layer: int, recorders: dict[str, _Recorder], call: BlockCall
    ) -> list[SiteHook]:
        """The hooks for one call: the background edit, the steps' edits, then the readouts."""
        hooks = []
        if layer in self.background:
            hooks += site_hooks(self.background, stream.layout(call, layer))
        for edit, layout in stream.step_layouts(call, layer).items():
            hooks += site_hooks(self.edits[edit], layout)
        return hooks + [(site, partial(r.record, call.slot)) for site, r in recorders.items()]

    def _measure(
        self, name: str, layer: int, runs: list[int], slots: Int[Tensor, " token"], seen: _Recorder
    ) -> Tensor:
        """A readout's result for each row of each run."""
        bound, rows = self.workload.readouts[name], self.tree.rows.repeat(len(runs))
        untouched = self.tree.slots_read(name, layer, [0] * len(runs)).flatten()
        if bound.site != LOGITS:
            values = seen[slots].float()
            return self.workload.measure(
                bound, rows, layer, values, lambda: seen[untouched].float()
            )
        # A few rows at a time, with the runs of a row together, as they share untouched logits.
        counts = bound.mask.sum(-1)[rows]
        order = rows.argsort(stable=True)
        token_order = rows.repeat_interleave(counts).argsort(stable=True)
        groups = order.split(self._rows_per_reading(bound))
        sizes = [int(counts[group].sum()) for group in groups]
        measured = []
        for group, tokens in zip(groups, token_order.split(sizes), strict=True):
            logits = self._logits(seen, slots[tokens])
            before = partial(self._logits, seen, untouched[tokens])
            measured.append(self.workload.measure(bound, rows[group], -1, logits, before))
        return torch.cat(measured)[order.argsort()]

    def _rows_per_reading(self, bound: BoundReadout) -> int:
        counts = bound.mask.sum(-1).float()
        # Even a group of the longest rows stays within four times the limit.
        typical = float(max(counts.mean(), counts.max() / 4))
        width = bound.mask.shape[1] if bound.readout.unpacks else typical
        return max(1, int(self.batch_tokens * _LOGIT_TOKENS / width))

    def _logits(
        self, seen: _Recorder, slots: Int[Tensor, " token"]
    ) -> Float[Tensor, "token vocab"]:
        distinct, inverse = slots.unique(return_inverse=True)
        if len(distinct) == len(slots):
            return unembed(self.model, seen[slots])
        return unembed(self.model, seen[distinct])[inverse]
