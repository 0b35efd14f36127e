"""Runs one micro-batch on the packed route, a layer at a time, and measures its readouts."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.engine import cpu
from anchorlens.engine.changes import EdgeMask
from anchorlens.engine.hooks import SITE_ORDER, SiteHook, prepare, site_hooks
from anchorlens.engine.packed.blocks import run_layer
from anchorlens.engine.packed.branches import BranchedTree, Midway
from anchorlens.engine.packed.kv_cache import KVCache, LayerCache
from anchorlens.engine.packed.measuring import Measurer
from anchorlens.engine.packed.packing import BlockCall
from anchorlens.engine.packed.recorders import ActivationRecorder, Recorder
from anchorlens.engine.packed.senders import EarlySenders
from anchorlens.engine.packed.stream import ResidualStream
from anchorlens.engine.workload import LayerResults, PlainRouteNeeded, Workload
from anchorlens.models.adapters.sites import EDGE_SITES

# The largest tree that is packed together with its branches, as a share of `batch_tokens`. Beside
# branches that need gradients, the tree goes through the backward pass too, so the limit is lower.
_SMALL_TREE = 1 / 2
_SMALL_TREE_WITH_GRADIENTS = 1 / 16
# A token's activations at these sites reach no other token in the same layer.
_AFTER_ATTENTION = SITE_ORDER[SITE_ORDER.index("z") :]


class PackedRun:
    """Some steps of a workload on some of its rows.

    `cache` may hold some of their prefixes, or they may start `midway` through the model.
    """

    def __init__(
        self,
        workload: Workload,
        rows: Int[Tensor, " row"],
        steps: Sequence[int],
        batch_tokens: int,
        cache: KVCache | None = None,
        midway: Midway | None = None,
    ) -> None:
        self.workload, self.model, self.batch_tokens = workload, workload.model, batch_tokens
        self.edits = midway.edits if midway else workload.prepare(rows, steps)
        self.background = midway.background if midway else prepare(workload.background, rows)
        self.tree = BranchedTree(workload, rows, steps, midway)
        self.cached_layers = cache.layers if cache else []
        slots = cache.lookup(self.tree.prefixes, self.tree.depth) if cache else None
        # The nodes that are cached, and their slots in that cache.
        self.hits = None if slots is None else ((slots >= 0).nonzero()[:, 0], slots[slots >= 0])
        self.streams = self._streams(self.tree.prefix_tokens(None if slots is None else slots >= 0))
        self.run_block = self.model.block_runner(self.tree.tokens.shape[1])
        self.measurer = Measurer(self.tree, batch_tokens)
        self._met_nan: list[Tensor] = []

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
        layers = range(int(self.tree.first_layer[0]), self.tree.depth)
        with cpu.fast_layers(self.model, unembedding=not large_logits):
            for layer in layers:
                senders = EarlySenders(self.tree, self.edits, layer)
                self._run_layer(layer, [*self.measurer.recorders(layer), *senders.recorders])
                senders.send()
                self.measurer.measure()
                advance(1 / len(layers))
            return self.measurer.finish()

    def run_unless_nan(
        self, advance: Callable[[float], object], large_logits: bool
    ) -> LayerResults:
        """As `run`. No mask stops a NaN, which would reach the rows and steps packed beside it."""
        results, device = self.run(advance, large_logits), self.model.device
        if self._met_nan and torch.stack([met.to(device) for met in self._met_nan]).any():
            raise PlainRouteNeeded
        return results

    def _run_layer(self, layer: int, recorders: list[Recorder]) -> None:
        cache = LayerCache(self.tree.n_slots)
        if self.hits:
            nodes, slots = self.hits
            cache.write(nodes, *self.cached_layers[layer].read(slots))
        for stream in self.streams:
            stream.advance(layer, untouched=self.streams[0])
        edits = self.background, *self.edits.values()
        edited = [pair for edit in edits for pair in edit.get(layer, ())]
        hooked = edited + [(recorder.site, recorder.record) for recorder in recorders]
        on_edges = [function for site, function in hooked if site in EDGE_SITES]
        fused = self.model.fused and all(isinstance(each, EdgeMask) for each in on_edges)
        for stream in self.streams:
            if not stream.running:
                continue
            calls = stream.packed.calls(stream.running, self.batch_tokens, self.model.device, fused)
            hooks = partial(self._hooks, stream, layer, recorders)
            # An edit's function is never given an activation that was not computed.
            applying = edited if stream.has_branches else self.background.get(layer, ())
            whole = any(site in _AFTER_ATTENTION for site, _ in applying)
            tokens = partial(self._needed, stream, layer, None if whole else recorders)
            with torch.set_grad_enabled(torch.is_grad_enabled() and stream.has_branches):
                stream.hidden = run_layer(
                    self.model, self.run_block, layer, stream.hidden, calls, cache, hooks, tokens
                )
            # A NaN that comes through attention is in every feature, so one is enough to look at.
            self._met_nan.append(stream.hidden[..., 0].isnan().any())

    def _needed(
        self, stream: ResidualStream, layer: int, recorders: list[Recorder] | None, call: BlockCall
    ) -> Bool[Tensor, "sequence query"] | None:
        """In its run's last layer, a token that is not read has only its key and value to give."""
        if recorders is None or (needed := stream.goes_on(call, layer)) is None:
            return None
        for recorder in recorders:
            if isinstance(recorder, ActivationRecorder) and recorder.site in _AFTER_ATTENTION:
                needed |= recorder.wanted.index[call.slot] >= 0
        return None if needed.all() else needed

    def _hooks(
        self, stream: ResidualStream, layer: int, recorders: list[Recorder], call: BlockCall
    ) -> list[SiteHook]:
        """The hooks for one call: the background edit, the steps' edits, then the readouts."""
        hooks = []
        if layer in self.background:
            hooks += site_hooks(self.background, stream.layout(call, layer))
        for edit, layout in stream.step_layouts(call, layer).items():
            hooks += site_hooks(self.edits[edit], layout)
        return hooks + [(r.site, partial(r.record, call)) for r in recorders]
