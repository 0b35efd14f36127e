"""Edge attribution patching (Syed et al. 2023), also with integrated gradients (Hanna et al. 2024).

For each micro-batch:

1. Run the donor, and keep each sender's output.
2. Run the batch, and write each sender's difference from the donor into a table.
3. Go backward. As the gradient reaches a receiver, multiply it by the differences of all earlier
   senders. Those products are the scores of its edges, so no gradient is kept.

With several steps, the differences come from a run of their own, and 2 and 3 are repeated with the
embeddings part of the way from the donor's to the batch's.
"""

from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from anchorlens.arguments import integer
from anchorlens.circuits.anchors import By, anchor_index, can_attend, named_anchors
from anchorlens.circuits.circuit import Circuit
from anchorlens.circuits.graph import Receivers
from anchorlens.circuits.pairing import RowAlignment
from anchorlens.circuits.runs import PairedBatches, PairedRows
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model
from anchorlens.models.decomposition import HEAD_INPUTS
from anchorlens.readouts import ReadoutLike
from anchorlens.tokens.batch import Batch


@torch.inference_mode(False)
def attribute_edges(
    model: Model,
    batch: Batch,
    donor: Batch,
    readout: ReadoutLike,
    steps: int = 1,
    *,
    by: By = None,
    align: RowAlignment = "strict",
) -> Circuit:
    """Estimate, for every edge, how the readout would change if that edge came from the donor.

    The edges run from the embedding, each head and each MLP to every later head's query, key and
    value, to every later MLP, and to the logits. With a probe, they end at what the probe reads.

    Args:
        model: The model.
        batch: Any number of rows, of any lengths.
        donor: A row for each row of the batch, such as the same prompt about something else.
        readout: What to explain. It must give one differentiable number for each example.
        steps: With 1, the gradient is taken in the batch's own run. With more, it is averaged over
            that many runs, whose embeddings lie 0, 1/steps, 2/steps and so on of the way from the
            donor's to the batch's. That usually finds better circuits, and 5 is enough.
        by: Anchors that do not overlap, as a list or as a dict that names them. Each edge gets a
            score for the tokens of each, and one for all `other` tokens.
        align: What to do if a row and its donor differ in length. `strict` refuses. Otherwise both
            are cut wherever an anchor starts or ends, and each piece is paired with the donor's
            from its `end` or its `start`. Tokens that are left over share the nearest pair.

    Returns:
        The circuit of all edges. A score is the mean over the examples.

    Raises:
        AnchorlensError: As `read` does; if the donor cannot be paired with the batch, or differs
            only after what is read; if the readout has no gradient; and if the model's blocks
            cannot be split into heads and MLPs that add to the residual stream.

    Example:
        >>> peru, japan, lima_over_tokyo = batch[0], batch[1], al.LogitDiff(" Lima", " Tokyo")
        >>> edges = al.attribute_edges(model, peru, japan, lima_over_tokyo)
        >>> len(edges), list(edges.to_frame().columns)
        (32491, ['sender', 'receiver', 'score'])
    """
    steps, anchors = integer(steps, "steps", least=1), named_anchors(by)
    pair = PairedBatches(model, batch, donor, readout, align)
    if pair.readout.compares and steps == 1:
        raise AnchorlensError(
            f"{pair.readout.label} has no slope at the untouched run. Give steps=5."
        )
    index, n_anchors = anchor_index(pair.batch, anchors), len(anchors) + 1
    total = torch.zeros(n_anchors, *pair.graph.edges.shape, dtype=torch.float64)

    def add_scores(rows: PairedRows) -> None:
        scorer = _EdgeScorer(rows, index[rows.rows][rows.active], n_anchors, integrated=steps > 1)
        for step in range(steps):
            scorer.add_gradients(step / steps)
        total.add_(scorer.scores.cpu())

    pair.run(add_scores, gradients=True)
    if not total.isfinite().all():
        raise AnchorlensError(
            "The readout's gradient is not finite. In float16, load the model in bfloat16 instead."
        )
    return Circuit(
        pair.graph,
        (total / (steps * len(batch))).float(),
        kept=pair.graph.edges.expand_as(total),
        anchors=anchors,
        sees=can_attend(index, pair.active, n_anchors),
        label=pair.readout.label,
        align=align,
    )


class _EdgeScorer:
    """Adds up the scores of one micro-batch, as `[anchor, receiver, sender]`."""

    def __init__(
        self, rows: PairedRows, anchor: Int[Tensor, " token"], n_anchors: int, integrated: bool
    ) -> None:
        self.rows, self.graph, self.heads = rows, rows.pair.graph, rows.pair.parts.heads
        self.donor = rows.donor_outputs()
        self.own = rows.own_outputs() if integrated else None
        self.differences, self.steps_done = rows.table(), 0
        self.in_anchor = one_hot(anchor, n_anchors).to(self.differences)
        self.scores = self.differences.new_zeros(n_anchors, *self.graph.edges.shape)

    def add_gradients(self, share: float) -> None:
        """One step. If gradients are integrated, its embeddings are `share` the batch's own."""
        inputs: list[Tensor] = []
        resid = torch.empty(0)

        def enter_block(layer: int, x: Tensor, tokens: slice) -> Tensor | None:
            nonlocal resid
            resid = x.detach()
            if layer > 0:
                return None
            difference = self._difference("resid_pre", 0, x, tokens)
            self.differences[tokens, 0] = difference.to(self.differences)
            if self.own:
                resid = (resid + (1 - share) * difference).to(x)
            inputs.append(resid.clone().requires_grad_())
            return inputs[-1]

        def receive(site: str, layer: int, x: Tensor, tokens: slice) -> Tensor:
            x.register_hook(partial(self._score, self.graph.groups[site, layer], resid, tokens))
            return x

        layers = range(self.graph.layer + 1)
        values = self.rows.measure(
            [
                ("resid_pre", layers, enter_block),
                ("z", layers, self._send_heads),
                ("mlp_out", layers if self.graph.has_mlp else (), self._send_mlp),
                *((site, [layer], partial(receive, site)) for site, layer in self.graph.groups),
            ]
        )
        if values.ndim != 1:
            raise AnchorlensError("attribute_edges needs one number for each example.")
        if not values.requires_grad:
            raise AnchorlensError(
                "The readout has no gradient. Attribute one that has, such as a logit difference; "
                "a circuit can then be evaluated with any."
            )
        torch.autograd.grad(values.sum(), inputs, allow_unused=True)
        self.steps_done += 1

    def _difference(self, site: str, layer: int, x: Tensor, tokens: slice) -> Tensor:
        own = self.own[site, layer][tokens] if self.own else x.detach()
        return self.donor[site, layer][tokens] - own

    def _send_heads(self, layer: int, z: Tensor, tokens: slice) -> None:
        heads = self.heads[layer]
        if self.steps_done and heads.add_up:
            return  # Only a norm after the heads makes what they send depend on the step.
        with torch.no_grad():
            sent = heads.output_slope(z, heads.outputs(self._difference("z", layer, z, tokens)))
        self.differences[tokens, self.graph.heads(layer)] = sent.to(self.differences)

    def _send_mlp(self, layer: int, x: Tensor, tokens: slice) -> None:
        sent = self._difference("mlp_out", layer, x, tokens)
        self.differences[tokens, self.graph.heads(layer).stop] = sent.to(self.differences)

    def _score(
        self,
        group: Receivers,
        resid: Float[Tensor, "token d_model"],
        tokens: slice,
        gradient: Float[Tensor, "token ..."],
    ) -> None:
        if group.site in HEAD_INPUTS:
            gradient = self.heads[group.layer].input_gradient(group.site, resid, gradient)
        else:
            gradient = gradient[:, None]
        sent = self.differences[tokens, : group.n_senders]
        products = gradient.to(sent) @ sent.mT
        by_anchor = torch.tensordot(self.in_anchor[tokens], products, dims=([0], [0]))
        self.scores[:, group.rows, : group.n_senders] += by_anchor
