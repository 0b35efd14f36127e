"""Measures the readouts of a packed run, as its layers finish."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.engine.packed.blocks import unembed
from anchorlens.engine.packed.branches import BranchedTree
from anchorlens.engine.packed.recorders import (
    ActivationRecorder,
    AttentionRecorder,
    Recorder,
    WantedSlots,
)
from anchorlens.engine.workload import BoundReadout, LayerResults
from anchorlens.readouts import LOGITS
from anchorlens.readouts.lazy import LazyLogits
from anchorlens.transfers import take

# The tokens whose logits are held at once, as a share of `batch_tokens`. Logits are very wide.
_LOGIT_TOKENS = 1 / 8
# Results up to this size stay on their device until the last layer, so no GPU is waited for.
_SMALL_RESULT = 2**20

#: A readout's name, a site and a layer.
_Place: TypeAlias = tuple[str, str, int]


@dataclass(frozen=True)
class _Read:
    """One readout at one layer. `ids` are its tokens in each row of each of the `runs`."""

    name: str
    layer: int
    runs: list[int]
    ids: Int[Tensor, " token"]


class Measurer:
    """Call `recorders` before each layer runs, `measure` after it, and `finish` at the end."""

    def __init__(self, tree: BranchedTree, batch_tokens: int) -> None:
        self.tree, self.workload = tree, tree.workload
        self.logit_tokens = batch_tokens * _LOGIT_TOKENS
        self._measured: list[tuple[_Read, Tensor]] = []
        # Most layers are read at the same tokens, so what depends on those alone is kept.
        self._known_ids: dict[tuple[Any, ...], Int[Tensor, " token"]] = {}
        self._known_slots: dict[tuple[int, ...], WantedSlots] = {}
        self._recorders: dict[_Place, Recorder] = {}
        # The reads of the layer that is running, and those that wait to be unembedded together.
        self._reads: list[_Read] = []
        self._waiting: list[_Read] = []

    def recorders(self, layer: int) -> list[Recorder]:
        """The recorders to attach to a layer. Readouts of one site's activations share one."""
        tree, self._reads = self.tree, []
        made: list[Recorder] = []
        wanted: dict[str, dict[_Place, Tensor]] = defaultdict(dict)
        for name, bound in self.workload.readouts.items():
            for site in (site for site, kept_at in bound.earlier if kept_at == layer):
                runs = tree.runs_read(name, bound.layers[0])
                wanted[site][name, site, layer] = self._ids(name, layer, runs)
            if not (runs := tree.runs_read(name, layer)):
                continue
            self._reads.append(read := _Read(name, layer, runs, self._ids(name, layer, runs)))
            if bound.attended is None:
                site = "resid_post" if bound.site == LOGITS else bound.site
                wanted[site][name, bound.site, layer] = read.ids
            else:
                keys = bound.attended.gather(1, tree.columns)[tree.rows]
                made.append(AttentionRecorder(read.ids, tree.n_slots, keys))
                self._recorders[name, bound.site, layer] = made[-1]
        known, self._known_slots = self._known_slots, {}
        for site, slots in wanted.items():
            key = tuple(map(id, slots.values()))
            found = known.get(key) or WantedSlots(torch.cat(list(slots.values())), tree.n_slots)
            made.append(ActivationRecorder(site, self._known_slots.setdefault(key, found)))
            self._recorders |= dict.fromkeys(slots, made[-1])
        return made

    def measure(self) -> None:
        """Measure what the layer has recorded."""
        for read in self._reads:
            bound = self.workload.readouts[read.name]
            if bound.site != LOGITS or bound.readout.picks:
                self._measure(read)
                continue
            # The unembedding is large, so a few tokens of several layers go through it together.
            if sum(len(each.ids) for each in [*self._waiting, read]) > self.logit_tokens:
                self._measure_waiting()
            self._waiting.append(read)

    def finish(self) -> LayerResults:
        """The results of all layers."""
        self._measure_waiting()
        results: LayerResults = defaultdict(list)
        for read, measured in self._measured:
            by_run = self.workload.delivered(measured).chunk(len(read.runs))
            for run, value in zip(read.runs, by_run, strict=True):
                results[read.name, self.tree.step_index[run]].append(value)
        return results

    def _ids(self, name: str, layer: int, runs: list[int]) -> Int[Tensor, " token"]:
        """The ids by which a recorder knows the tokens that a readout reads in some runs."""
        begun = self.tree.runs_begun(layer, runs)
        if (key := (name, *begun)) not in self._known_ids:
            slots, bound = self.tree.slots_read(name, begun), self.workload.readouts[name]
            if bound.attended is not None:
                slots = slots + bound.mask[self.tree.rows].nonzero()[:, 0] * self.tree.n_slots
            self._known_ids[key] = slots.flatten()
        return self._known_ids[key]

    def _measure_waiting(self) -> None:
        reads, self._waiting = self._waiting, []
        if len(reads) == 1:
            self._measure(reads[0])
        elif reads:
            logits = self._logits([(read, read.ids) for read in reads])
            for read, part in zip(reads, logits.split([len(r.ids) for r in reads]), strict=True):
                self._measure(read, part)

    def _measure(self, read: _Read, logits: Float[Tensor, "token vocab"] | None = None) -> None:
        """Add a readout's result for each row of each run. Its `logits` may be known already."""
        name, layer, runs = read.name, read.layer, read.runs
        bound, rows = self.workload.readouts[name], self.tree.rows.repeat(len(runs))
        kept = {
            (site, at): (self._recorders[name, site, at], self._ids(name, at, runs))
            for site, at in bound.earlier
        }

        def measure(group: Tensor | slice, tokens: Tensor | slice, values: Tensor) -> Tensor:
            def before() -> Tensor:
                return self._values(read, self._ids(name, layer, [0] * len(runs))[tokens])

            earlier = {place: seen[ids[tokens]].float() for place, (seen, ids) in kept.items()}
            found = self.workload.measure(bound, rows[group], layer, values, before, earlier)
            large = found.numel() * len(rows) > _SMALL_RESULT * len(found)
            return self.workload.delivered(found) if large else found

        if bound.site == LOGITS:
            # A few rows at a time, with the runs of a row together, as they share untouched logits.
            counts, order = bound.mask.sum(-1)[rows], rows.argsort(stable=True)
            token_order = rows.repeat_interleave(counts).argsort(stable=True)
            unembedded = order.split(self._rows_at_once(bound, unpacked=bound.readout.picks))
            parts: list[Tensor] = []
            sizes = [int(counts[group].sum()) for group in unembedded]
            for group, tokens in zip(unembedded, token_order.split(sizes), strict=True):
                if bound.readout.picks:
                    parts.append(measure(group, tokens, self._lazy_logits(read, read.ids[tokens])))
                    continue
                values = (
                    self._values(read, read.ids[tokens]) if logits is None else take(logits, tokens)
                )
                # A readout that spreads its values over whole rows is given fewer at a time.
                groups = group.split(self._rows_at_once(bound, bound.readout.unpacks))
                sizes = [int(counts[some].sum()) for some in groups]
                parts += map(measure, groups, tokens.split(sizes), values.split(sizes))
            measured = take(torch.cat(parts), order.argsort())
        else:
            measured = measure(slice(None), slice(None), self._values(read, read.ids))
        self._measured.append((read, measured))
        for place in {(bound.site, layer), *bound.earlier}:
            del self._recorders[name, *place]

    def _rows_at_once(self, bound: BoundReadout, unpacked: bool) -> int:
        counts = bound.mask.sum(-1).float()
        # Even a group of the longest rows stays within four times the limit.
        typical = float(max(counts.mean(), counts.max() / 4))
        width = bound.mask.shape[1] if unpacked else typical
        return max(1, int(self.logit_tokens / width))

    def _values(self, read: _Read, ids: Int[Tensor, " token"]) -> Float[Tensor, "token ..."]:
        site = self.workload.readouts[read.name].site
        if site == LOGITS:
            return self._logits([(read, ids)])
        return self._recorders[read.name, site, read.layer][ids].float()

    def _lazy_logits(self, read: _Read, ids: Int[Tensor, " token"]) -> LazyLogits:
        memo = self.workload.readouts[read.name].memo
        if (key := "any logits") not in memo:
            memo[key] = self._values(read, ids[:1]).detach()
        return LazyLogits(ids, partial(self._values, read), memo[key])

    def _logits(self, parts: Sequence[tuple[_Read, Tensor]]) -> Float[Tensor, "token vocab"]:
        """The logits of some slots of some reads. A slot of a layer is unembedded only once."""
        found = [self._recorders[read.name, LOGITS, read.layer][slots] for read, slots in parts]
        hidden = torch.cat([part.to(found[-1].device) for part in found])
        ids = torch.cat([read.layer * self.tree.n_slots + slots for read, slots in parts])
        distinct, inverse = ids.unique(return_inverse=True)
        if len(distinct) == len(ids):
            return unembed(self.workload.model, hidden)
        one_of_each = torch.empty_like(distinct).scatter_(0, inverse, torch.arange(len(ids)))
        return take(unembed(self.workload.model, take(hidden, one_of_each)), inverse)
