"""Runs a batch beside its donor, a few rows at a time, on either route.

Only the tokens from a row's first difference to the last that is read can be changed by the donor.
We call them active. The tokens before them run once, into a KV cache that all passes share.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from anchorlens import ops
from anchorlens.circuits.graph import Graph
from anchorlens.circuits.pairing import RowAlignment, differing, pair_tokens
from anchorlens.engine import Route, remember, reuse, settings
from anchorlens.engine.batching import MicroBatches
from anchorlens.engine.changes import Change
from anchorlens.engine.layout import Layout
from anchorlens.engine.packed.kv_cache import current_cache
from anchorlens.engine.packed.prefix_tree import sort_by_prefix
from anchorlens.engine.packed.run import PackedRun
from anchorlens.engine.plain import plain_microbatches, run_plain
from anchorlens.engine.routing import choose_route
from anchorlens.engine.running import ready_to_run
from anchorlens.engine.workload import BoundReadout, LayerResults, Workload, checked_batch
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt
from anchorlens.models.decomposition import decompose
from anchorlens.readouts import Activations, Reading, ReadoutLike
from anchorlens.readouts.base import UntouchedRunNeeded
from anchorlens.tokens.batch import Batch, require_same_rows

#: Takes a layer, the activations of some active tokens, and which of a micro-batch's they are.
#: Returns new activations, or `None` to leave them.
TokenHook: TypeAlias = Callable[[int, Tensor, slice], Tensor | None]
#: By site and layer, the activations of a micro-batch's active tokens.
SenderOutputs: TypeAlias = dict[tuple[str, int], Tensor]

# The active tokens in a micro-batch, as a share of `batch_tokens`. Each holds a vector for every
# sender, and with gradients also the activations of every layer.
_BUDGET, _BUDGET_WITH_GRADIENTS = 1 / 3, 1 / 6
# An active token also holds the keys that it attends to. In a row this long it counts twice.
_LONG_ROW = 512


class PairedBatches:
    """The checked arguments of a call that takes edges from a donor.

    Attributes:
        source: For each token, the column of its pair in the donor.
        active: The tokens that run in each pass. A row that equals its donor has just one.
    """

    def __init__(
        self, model: Model, batch: Batch, donor: Batch, readout: ReadoutLike, align: RowAlignment
    ) -> None:
        self.model = adapt(model)
        require_same_rows(batch, donor)
        if isinstance(readout, Mapping):
            raise AnchorlensError("A circuit has one readout, not a dict of them.")
        self.workload = Workload.of(self.model, batch, {"": readout})
        self.batch, self.donor = self.workload.batch, checked_batch(self.model, donor)
        bound = self.workload.readouts[""]
        self.readout = bound.readout
        if len(bound.layers) > 1 or bound.earlier:
            raise AnchorlensError("A circuit needs a readout of one layer. Try probes.at(layer).")
        self.parts = decompose(self.model)
        self.graph = Graph.of(self.workload, self.parts)
        self.source = pair_tokens(self.batch, self.donor, align)
        last_read = ops.last(bound.mask)
        differs = differing(self.batch, self.donor, self.source)
        self.active = differs & ~ops.after(last_read)
        if differs.any() and not self.active.any():
            raise AnchorlensError(
                "The donor differs only after the tokens that are read, so no edge can matter."
            )
        self.active |= last_read

    def run(self, work: Callable[["PairedRows"], None], gradients: bool = False) -> None:
        """Call `work` on each micro-batch. If memory runs out, it is called again on fewer rows."""
        model, batch = self.model, self.batch
        with (
            ready_to_run(model, gradients),
            reuse(model.model, fixed_weights=True),
            settings.progress_bar("Running", len(batch)) as bar,
        ):
            route = choose_route(model, int(batch.lengths.maximum(self.donor.lengths).max()))
            left: list[Tensor] = []

            def on_rows(route: Route, rows: Int[Tensor, " row"], batch_tokens: int) -> None:
                work(PairedRows(self, rows, route, batch_tokens))
                bar.update(len(rows))

            if route.name == "plain":
                left.append(torch.arange(len(batch)))
            else:
                cost = self.active.sum(-1) * (1 + self.workload.end / _LONG_ROW)
                budget = _BUDGET_WITH_GRADIENTS if gradients else _BUDGET
                for rows in self._cached_together():
                    self._remember_prefixes(rows)
                    split = MicroBatches(rows, cost, budget)
                    list(split.run_or_defer(partial(on_rows, route), model, left))
            if left:
                # As few rows as with gradients, to leave room for the senders' outputs.
                sides = (plain_microbatches(model, b, gradients=True) for b in (batch, self.donor))
                split = min(sides, key=lambda side: side.budget).of(torch.cat(left))
                list(split.run(partial(on_rows, replace(route, name="plain")), model))

    def _cached_together(self) -> tuple[Int[Tensor, " row"], ...]:
        """Groups of rows whose prefixes take about `batch_tokens` slots of the KV cache."""
        order, nodes = sort_by_prefix(self.batch)
        added = (nodes - (self.batch.real & ~ops.before(self.active)).sum(-1)).clamp(min=0)
        group = added[order].cumsum(0) // settings.batch_tokens(self.model.device)
        return order.split(group.unique_consecutive(return_counts=True)[1].tolist())

    def _remember_prefixes(self, rows: Int[Tensor, " row"]) -> None:
        prefix = (ops.before(self.active[rows])) & self.batch.real[rows]
        if (some := prefix.any(-1)).any():
            prefixes = Batch(self.batch.tokens[rows[some]], {}, prefix[some])
            remember(self.model.model, prefixes, last_layer=self.graph.layer)


@dataclass(frozen=True)
class _Keep(Activations):
    """Keeps the activations of each token where they are, and measures nothing."""

    kept: SenderOutputs = field(default_factory=dict)

    def measure(self, reading: Reading) -> Float[Tensor, " row"]:
        self.kept[self.site, reading.layer] = reading.values
        return torch.zeros(len(reading.rows))


class PairedRows:
    """One micro-batch. Its active tokens are numbered row after row."""

    def __init__(
        self, pair: PairedBatches, rows: Int[Tensor, " row"], route: Route, batch_tokens: int
    ) -> None:
        self.pair, self.rows, self.route, self.batch_tokens = pair, rows, route, batch_tokens
        self.active = pair.active[rows]
        self.n_tokens = int(self.active.sum())
        self._index = torch.full(pair.active.shape, -1)
        self._index[rows] = _numbered(self.active)

    def table(self) -> Float[Tensor, "token sender d_model"]:
        """Room for a vector from each sender, for each active token."""
        model, n_senders = self.pair.model, len(self.pair.graph.senders)
        shape = self.n_tokens, n_senders, model.cfg.d_model
        return torch.empty(shape, dtype=torch.float32, device=model.device)

    def own_outputs(self) -> SenderOutputs:
        """The senders' outputs in the untouched run."""
        return self._outputs(self.pair.batch, self.pair.active, is_donor=False)

    def donor_outputs(self) -> SenderOutputs:
        """The senders' outputs at the donor's token for each active one."""
        row = self.active.nonzero()[:, 0]
        column = self.pair.source[self.rows][self.active]
        mask = torch.zeros_like(self.pair.donor.real)
        mask[self.rows[row], column] = True
        index = _numbered(mask[self.rows])[row, column]
        outputs = self._outputs(self.pair.donor, mask, is_donor=True)
        return {place: outputs.pop(place)[index] for place in list(outputs)}

    def measure(
        self, hooks: list[tuple[str, Sequence[int], TokenHook]]
    ) -> Float[Tensor, "row ..."]:
        """The readout, with hooks on the active tokens at some sites and layers."""
        touched = pad(self.pair.active, (0, 1))
        changes = [
            Change(site, tuple(layers), touched, partial(self._on_active_tokens, hook))
            for site, layers, hook in hooks
            if layers
        ]
        workload = self.pair.workload.with_edit(changes, tuple(range(self.pair.graph.layer + 1)))
        try:
            return self._run(workload)["", 0][0]
        except UntouchedRunNeeded:
            return self._run(replace(workload, untouched=True))["", 0][0]

    def _on_active_tokens(self, hook: TokenHook, _: Tensor) -> Callable[[Tensor, Layout], Tensor]:
        def apply(activation: Tensor, at: Layout) -> Tensor:
            index = self._index[at.row, at.column]
            tokens = without_filler((index >= 0) & at.active, index)
            if not tokens.any():
                return activation
            # Both routes keep tokens in order, so a call holds a slice, and tables are not copied.
            start, stop = int(index[tokens][0]), int(index[tokens][-1]) + 1
            assert torch.equal(index[tokens], torch.arange(start, stop))
            new = hook(at.layer, activation[tokens], slice(start, stop))
            return activation if new is None else ops.replace(activation, tokens, new)

        return apply

    @torch.no_grad()
    def _outputs(
        self, batch: Batch, mask: Bool[Tensor, "batch pos"], is_donor: bool
    ) -> SenderOutputs:
        graph, kept = self.pair.graph, {}  # type: ignore[var-annotated]
        layers = tuple(range(graph.layer + 1))
        sites = {"resid_pre": (0,), "z": layers} | ({"mlp_out": layers} if graph.has_mlp else {})
        readouts = {
            site: BoundReadout(_Keep(site, "all", kept=kept), site, at, mask)
            for site, at in sites.items()
        }
        self._run(Workload(self.pair.model, batch, readouts, is_donor=is_donor))
        return kept

    def _run(self, workload: Workload) -> LayerResults:
        steps = range(len(workload.steps))
        if self.route.name == "plain":
            return run_plain(workload, self.rows, steps, lambda _: None)
        cache = current_cache(workload.model)
        packed = PackedRun(workload, self.rows, steps, self.batch_tokens, cache)
        return packed.run_unless_nan(lambda _: None, self.route.large_logits)


def without_filler(
    tokens: Bool[Tensor, "sequence query"], ids: Int[Tensor, "sequence query"]
) -> Bool[Tensor, "sequence query"]:
    """Some tokens, less the copies of the last that fill a packed sequence."""
    return tokens & ~pad(tokens[:, :-1] & (ids.diff() == 0), (1, 0))


def _numbered(mask: Bool[Tensor, "row pos"]) -> Int[Tensor, "row pos"]:
    """Numbers the tokens of a mask row after row, and gives the others -1."""
    return (mask.flatten().cumsum(0).view_as(mask) - 1).masked_fill(~mask, -1)
