"""Runs a circuit exactly: every edge outside it comes from the donor.

As the pass goes up, each sender's difference from the donor is written into a table. It is the
difference in this very pass, so it reflects what the sender has itself received. Each receiver then
reads the residual stream plus the differences of the senders whose edges to it are left out.
"""

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.circuits.graph import Receivers
from anchorlens.circuits.runs import PairedBatches, PairedRows
from anchorlens.models.decomposition import HEAD_INPUTS


def evaluate_circuits(
    pair: PairedBatches,
    circuits: Sequence[Bool[Tensor, "anchor receiver sender"]],
    anchor: Int[Tensor, "batch pos"],
) -> Float[Tensor, "batch circuit ..."]:
    """The readout for each row and circuit. The circuits share the donor's run."""
    found: list[tuple[Tensor, Tensor]] = []

    def evaluate(rows: PairedRows) -> None:
        run = _CircuitRun(rows, anchor[rows.rows][rows.active])
        found.append((rows.rows, torch.stack([run.measure(kept) for kept in circuits], dim=1)))

    pair.run(evaluate)
    order, values = map(torch.cat, zip(*found, strict=True))
    return values[order.argsort()]


class _CircuitRun:
    """The passes of one micro-batch."""

    def __init__(self, rows: PairedRows, anchor: Int[Tensor, " token"]) -> None:
        self.rows, self.graph, self.heads = rows, rows.pair.graph, rows.pair.parts.heads
        self.anchor, self.donor, self.differences = anchor, rows.donor_outputs(), rows.table()
        # The heads' outputs in layers that have a norm after them, and the current block's input.
        self.z: dict[int, Tensor] = {}
        self.resid = torch.empty(0)

    def measure(self, kept: Bool[Tensor, "anchor receiver sender"]) -> Float[Tensor, "row ..."]:
        layers, groups = range(self.graph.layer + 1), self.graph.groups.values()
        return self.rows.measure(
            [
                ("resid_pre", layers, self._enter_block),
                ("z", layers, self._send_heads),
                ("mlp_out", layers if self.graph.has_mlp else (), self._send_mlp),
                *((g.site, [g.layer], partial(self._receive, g, kept)) for g in groups),
            ]
        )

    def _enter_block(self, layer: int, x: Tensor, tokens: slice) -> None:
        self.resid = x
        if layer == 0:
            sent = self.donor["resid_pre", 0][tokens] - x
            self.differences[tokens, 0] = sent.to(self.differences)

    def _send_heads(self, layer: int, z: Tensor, tokens: slice) -> None:
        sent = self.heads[layer].outputs(self.donor["z", layer][tokens] - z)
        self.differences[tokens, self.graph.heads(layer)] = sent.to(self.differences)
        if not self.heads[layer].add_up:
            if layer not in self.z:
                self.z[layer] = z.new_empty(self.rows.n_tokens, *z.shape[1:])
            self.z[layer][tokens] = z

    def _send_mlp(self, layer: int, x: Tensor, tokens: slice) -> None:
        sent = self.donor["mlp_out", layer][tokens] - x
        self.differences[tokens, self.graph.heads(layer).stop] = sent.to(self.differences)

    def _receive(
        self, group: Receivers, kept: Tensor, layer: int, x: Tensor, tokens: slice
    ) -> Tensor | None:
        left_out = ~kept[:, group.rows, : group.n_senders]
        if not left_out.any():
            return None
        # In a small circuit, most of a layer's heads have the same edges: none.
        distinct, inverse = left_out.unique(dim=1, return_inverse=True)
        change = self._from_donor(distinct[self.anchor[tokens]], tokens)
        if group.site not in HEAD_INPUTS:
            return x + change[:, 0].to(x.device)
        change = change if change.shape[1] == 1 else change[:, inverse]
        return x + self.heads[layer].input_change(group.site, self.resid, change)

    def _from_donor(
        self, left_out: Bool[Tensor, "token receiver sender"], tokens: slice
    ) -> Float[Tensor, "token receiver d_model"]:
        """What is added to each receiver's input by the edges that come from the donor."""
        weights = left_out.to(self.differences)
        sent, normed = self.differences[tokens, : left_out.shape[-1]], []
        # A norm after attention acts on the sum of the heads as each receiver sees them.
        for layer, z in self.z.items():
            if (heads := self.graph.heads(layer)).stop <= left_out.shape[-1]:
                change = weights[:, :, heads] @ sent[:, heads]
                normed.append((self.heads[layer].output_change(z[tokens], change)).to(sent))
                weights[:, :, heads] = 0
        return sum(normed, weights @ sent)
