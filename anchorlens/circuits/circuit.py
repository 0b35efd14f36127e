"""A set of scored edges, and what can be done with one."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.arguments import flag, integer, integers
from anchorlens.circuits.anchors import OTHER, anchor_index
from anchorlens.circuits.evaluation import evaluate_circuits
from anchorlens.circuits.faithfulness import Faithfulness
from anchorlens.circuits.graph import Graph
from anchorlens.circuits.pairing import RowAlignment
from anchorlens.circuits.runs import PairedBatches
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model
from anchorlens.readouts import ReadoutLike
from anchorlens.tokens.anchors import AnchorLike
from anchorlens.tokens.batch import Batch

# pandas and Plotly are imported on first use.
if TYPE_CHECKING:
    from pandas import DataFrame
    from plotly.graph_objects import Figure

# The sizes on a curve of faithfulness, evenly spaced on a logarithmic axis.
_SIZES = (10, 30, 100, 300, 1000, 3000)
# A graph of more edges than this cannot be read.
_MOST_DRAWN = 200


@dataclass(frozen=True, repr=False, eq=False)
class Circuit:
    """Some of a model's edges, with their scores. `attribute_edges` returns the circuit of all.

    A sender is `input`, a head such as `a9.h6`, or an MLP such as `m3`. A receiver is a head's
    query, key or value, such as `a9.h6<q>`, an MLP, or `logits`. Keys and values are numbered by
    key-value head. A probe of the residual stream is the receiver `readout`. If the edges were
    split by anchor, an edge counts once for each anchor.

    Attributes:
        scores: `[anchor, receiver, sender]`, for the names in `graph.receivers` and
            `graph.senders`. The last anchor is all other tokens.
        kept: Which of those edges are in the circuit.
        anchors: The anchors that the edges were split by.
        sees: Which anchors' tokens can attend to which.
        label: The readout that the scores explain.
        align: How rows were paired with their donors.

    Example:
        >>> work = model, batch[0], batch[1], al.LogitDiff(" Lima", " Tokyo")
        >>> circuit = al.attribute_edges(*work, steps=5).top(300)
        >>> circuit
        Circuit(300 of 32,491 edges, for logit difference)
        >>> circuit.evaluate(*work).item() > circuit.top(0).evaluate(*work).item()
        True
        >>> figure = circuit.prune().plot()
    """

    graph: Graph
    scores: Float[Tensor, "anchor receiver sender"]
    kept: Bool[Tensor, "anchor receiver sender"]
    anchors: Mapping[str, AnchorLike]
    sees: Bool[Tensor, "anchor anchor"]
    label: str
    align: RowAlignment = "strict"

    def __len__(self) -> int:
        return int(self.kept.sum())

    def __repr__(self) -> str:
        split = f" split by {', '.join(self._anchor_names)}" if self.anchors else ""
        return f"Circuit({len(self):,} of {self._n_edges:,} edges{split}, for {self.label})"

    def to_frame(self) -> "DataFrame":
        """Returns the edges, strongest first: `sender`, `receiver`, `score`, and any `anchor`.

        A score is the mean estimated change in the readout if that edge came from the donor. It is
        negative for an edge that raises the readout in the batch's own run.
        """
        import pandas as pd

        anchor, receiver, sender = torch.unravel_index(self._ranked(), self.kept.shape)
        columns = {
            "sender": pd.Index(self.graph.senders)[sender.numpy()],
            "receiver": pd.Index(self.graph.receivers)[receiver.numpy()],
            "anchor": pd.Index(self._anchor_names)[anchor.numpy()],
            "score": self.scores[anchor, receiver, sender].numpy(),
        }
        return pd.DataFrame(columns).drop(columns=[] if self.anchors else ["anchor"])

    def top(self, n: int, *, connected: bool = False, supporting: bool = False) -> "Circuit":
        """The circuit of the strongest edges, by the absolute value of their scores.

        Args:
            n: How many to keep, at most.
            connected: Count only edges that lie on a path from the input to the readout. The others
                have no effect, so this gives a better circuit of the same size.
            supporting: Keep only edges that raise the readout, whose scores are negative. The
                circuit then does the task better, but hides what the model does against it.

        Returns:
            The smaller circuit.
        """
        n, ranked = integer(n, "n", least=0), self._ranked()
        if flag(supporting, "supporting"):
            ranked = ranked[self.scores.flatten()[ranked] < 0]

        def first(count: int) -> "Circuit":
            kept = torch.zeros(self.kept.numel(), dtype=torch.bool).index_fill(
                0, ranked[:count], True
            )
            return replace(self, kept=kept.view_as(self.kept))

        if not flag(connected, "connected"):
            return first(n)
        counts = range(len(ranked) + 1)
        return first(bisect_right(counts, n, key=lambda k: len(first(k).prune())) - 1).prune()

    def prune(self) -> "Circuit":
        """Returns the circuit without the edges that lie on no path from input to readout."""
        return replace(self, kept=self.graph.connected(self.kept, self.sees))

    def without_anchors(self) -> "Circuit":
        """Returns the same edges at all tokens, each with the sum of its scores at the anchors."""
        scores, kept = self.scores.sum(0, keepdim=True), self.kept.any(0, keepdim=True)
        return replace(self, scores=scores, kept=kept, anchors={}, sees=torch.tensor([[True]]))

    def select(self, edges: "DataFrame | Iterable[Sequence[str]]") -> "Circuit":
        """The circuit of some edges that you name.

        Args:
            edges: Rows of `to_frame()`, or `(sender, receiver)` pairs. In a circuit that is split
                by anchor, a third entry names the anchor; without it the edge is kept at all.

        Returns:
            The smaller circuit.

        Raises:
            AnchorlensError: If an edge is not in this circuit.
        """
        listed: Any = edges
        if hasattr(edges, "columns"):
            names = [name for name in ("sender", "receiver", "anchor") if name in listed]
            listed = listed[names].to_numpy().tolist()
        axes = self.graph.senders, self.graph.receivers, self._anchor_names
        senders, receivers, anchors = ({name: i for i, name in enumerate(axis)} for axis in axes)
        chosen, present = torch.zeros_like(self.kept).numpy(), self.kept.numpy()
        for edge in listed if isinstance(listed, Iterable) else [listed]:
            match tuple(edge) if isinstance(edge, list) else edge:
                case (str(s), str(r), *at) if s in senders and r in receivers and len(at) < 2:
                    anchor = anchors.get(at[0], slice(0)) if at else slice(None)
                    if present[place := (anchor, receivers[r], senders[s])].any():
                        chosen[place] = present[place]
                        continue
            raise AnchorlensError(
                f"{edge!r:.80} is not an edge of this circuit. Give rows of to_frame(), or a list "
                "of pairs such as ('a0.h1', 'a1.h0<q>')."
            )
        return replace(self, kept=torch.from_numpy(chosen))

    def evaluate(
        self,
        model: Model,
        batch: Batch,
        donor: Batch,
        readout: ReadoutLike,
        *,
        align: RowAlignment | None = None,
    ) -> Float[Tensor, "example ..."]:
        """Run the circuit exactly, with every other edge taken from the donor.

        Args:
            model: The model.
            batch: Any rows. To judge a circuit, use others than those that it was found on.
            donor: A row for each row of the batch.
            readout: Any that reads the same site and layer as the one that was attributed.
            align: As for `attribute_edges`; by default what that was given.

        Returns:
            The readout for each example. With all edges it is the batch's own, and with none the
            donor's.

        Raises:
            AnchorlensError: As `attribute_edges` does, and if the circuit is of a model of another
                shape, or ends elsewhere than the readout reads.
        """
        pair = self._paired(model, batch, donor, readout, align)
        return evaluate_circuits(pair, [self.kept], anchor_index(pair.batch, self.anchors))[:, 0]

    def faithfulness(
        self,
        model: Model,
        batch: Batch,
        donor: Batch,
        readout: ReadoutLike,
        sizes: int | Iterable[int] | None = None,
        *,
        connected: bool = False,
        supporting: bool = False,
        align: RowAlignment | None = None,
    ) -> Faithfulness:
        """Evaluate the circuits of the strongest edges, at several sizes.

        Args:
            model: As for `evaluate`.
            batch: As for `evaluate`.
            donor: As for `evaluate`.
            readout: As for `evaluate`, with one number for each example.
            sizes: How many edges each circuit has; by default from 10 to 3,000.
            connected: As for `top`.
            supporting: As for `top`.
            align: As for `evaluate`.

        Returns:
            The curve of faithfulness against size.

        Raises:
            AnchorlensError: As `evaluate` does, and if the donor's mean readout is the batch's.
        """
        wanted = sorted(integers(_SIZES if sizes is None else sizes, "sizes"))
        if not wanted or wanted[0] < 1:
            raise AnchorlensError("sizes must be one or more positive numbers of edges.")
        circuits = (self.top(n, connected=connected, supporting=supporting) for n in wanted)
        by_size = {len(circuit): circuit.kept for circuit in circuits}
        pair = self._paired(model, batch, donor, readout, align)
        none, every = torch.zeros_like(self.kept), torch.ones_like(self.kept)
        anchor = anchor_index(pair.batch, self.anchors)
        values = evaluate_circuits(pair, [none, every, *by_size.values()], anchor)
        if values.ndim != 2:
            raise AnchorlensError("Faithfulness needs a readout of one number for each example.")
        where = "anchor by anchor" if self.anchors else "at every token"
        ablation = (
            f"Every other edge takes its value from the donor's run of the same row, {where}."
        )
        label = pair.readout.label
        return Faithfulness(
            tuple(by_size), values[:, 2:], values[:, 1], values[:, 0], label, ablation
        )

    def plot(self) -> "Figure":
        """Returns a Plotly graph of the circuit, or of its 200 strongest edges if it has more.

        Information flows upward. Hover over an edge for its score, and click the legend to hide a
        kind of edge. A circuit that is split by anchor has a column for each anchor.
        """
        from anchorlens.circuits.nodes import placed_edges
        from anchorlens.drawing.graphs import draw_graph

        if not len(self):
            raise AnchorlensError("This circuit has no edges to draw.")
        drawn = self.top(_MOST_DRAWN)
        count = f"The {len(drawn)} strongest of " * (len(drawn) < len(self)) + f"{len(self):,} edge"
        title = f"{count}{'s' * (len(self) > 1)} for {self.label}"
        table = drawn.to_frame()
        columns = self._anchor_names if self.anchors else [""]
        return draw_graph(table, *placed_edges(table, self.graph, columns, self.sees), title)

    @property
    def _anchor_names(self) -> list[str]:
        return [*self.anchors, OTHER]

    @property
    def _n_edges(self) -> int:
        return len(self.kept) * int(self.graph.edges.sum())

    def _ranked(self) -> Int[Tensor, " edge"]:
        """The flat index of each edge, strongest first."""
        index = self.kept.flatten().nonzero()[:, 0]
        return index[self.scores.flatten()[index].abs().argsort(descending=True, stable=True)]

    def _paired(
        self,
        model: Model,
        batch: Batch,
        donor: Batch,
        readout: ReadoutLike,
        align: RowAlignment | None,
    ) -> PairedBatches:
        pair = PairedBatches(model, batch, donor, readout, self.align if align is None else align)
        own, given = self.graph, pair.graph
        if (own.site, own.layer) != (given.site, given.layer):
            raise AnchorlensError(
                f"This circuit ends at {own.site} of layer {own.layer}, but the readout reads "
                f"{given.site} of layer {given.layer}. Attribute that readout on this model."
            )
        if own != given:
            raise AnchorlensError("This circuit was found in a model of another shape.")
        return pair
