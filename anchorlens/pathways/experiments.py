"""The experiments that run the model, each a few lines over the primitives.

A readout is usually `Probes`; a dict of readouts is answered from one pass. No result depends on
which other rows are in the batch.
"""

from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

import anchorlens as al
from anchorlens import Activations, Anchor, Batch, EffectCurve, Knockout, Probes, read, sweep
from anchorlens.arguments import one_of
from anchorlens.errors import AnchorlensError
from anchorlens.stats import as_booleans
from anchorlens.tokens.splicing import starts_with_a_mark

EXACT = Anchor("exact_question")
PATCHES = {"subject": Anchor("subject"), "relation": Anchor("relation"), "both": EXACT}


def knockout(model: Any, batch: Batch, readout: Any, *, renormalize: bool = True) -> Any:
    """The readout when no other token attends to the exact question tokens.

    The edit is in every layer. A probe at layer k cannot see later layers, so column k is the
    result of a knockout in layers 0..k.
    """
    return read(model, batch, readout, edit=Knockout(EXACT, renormalize=renormalize))


def other_tokens(batch: Batch) -> Bool[Tensor, "batch pos"]:
    """The tokens of the question that are not exact ones, and hold no mark of the template."""
    shared = torch.tensor(starts_with_a_mark(batch, "question"))
    first = batch.mask(Anchor("question").first, allow_empty=True)
    return batch.mask(Anchor("question") & ~EXACT, allow_empty=True) & ~(first & shared[:, None])


def random_tokens(batch: Batch, seed: int = 0) -> Bool[Tensor, "batch pos"]:
    """In each row, as many other tokens of the question as it has exact ones, or all of them."""
    others, counts = other_tokens(batch), batch.mask(EXACT).sum(1).tolist()
    chosen = torch.zeros_like(others)
    for row, row_seed in enumerate(batch.seeds(seed)):
        places = np.random.default_rng(row_seed).permutation(others[row].nonzero()[:, 0].tolist())
        chosen[row, places[: counts[row]].tolist()] = True
    return chosen


def random_knockout(
    model: Any, batch: Batch, readout: Any, *, seed: int = 0, renormalize: bool = True
) -> Any:
    """The control for `knockout`: the same edit on `random_tokens`."""
    batch = batch.with_anchors(random=random_tokens(batch, seed))
    return read(model, batch, readout, edit=Knockout("random", renormalize=renormalize))


def answer_only(model: Any, batch: Batch, readout: Any) -> Any:
    """The readout on the response alone, with the question and the rest of the prompt dropped.

    The row's first token stays, unless it is part of the question or passage. Models give
    position 0 outsize activations, which would swamp a response that began there.
    """
    opening = Anchor("all").first & ~Anchor("question")
    if "context" in batch.anchors:
        opening &= ~Anchor("context")
    return read(model, batch.keep(opening | Anchor("answer")), readout)


def swap_tokens(batch: Batch, donor: Batch, part: str, seed: int = 0) -> Batch:
    """The batch that `token_patching` runs."""
    if one_of(part, "part", [*PATCHES, "random"]) == "random":
        batch, donor = (b.with_anchors(random=random_tokens(b, seed)) for b in (batch, donor))
    return al.splice(batch, PATCHES.get(part, part), donor)


def token_patching(
    model: Any, batch: Batch, donor: Batch, readout: Any, part: str = "both", *, seed: int = 0
) -> Any:
    """The readout when part of each question comes from its donor and the answer is kept.

    `part` is `subject`, `relation`, `both`, or `random` for the control, which swaps the
    `random_tokens` of the two questions.
    """
    return read(model, swap_tokens(batch, donor, part, seed), readout)


def saliency(
    model: Any, batch: Batch, probes: Probes, layer: int, correct: ArrayLike
) -> dict[str, Float[Tensor, "example layer"]]:
    """|A * dL/dA| on attention from the exact question tokens, summed over heads and edges.

    L is the log loss of the probe at `layer`, against `correct`. The result has `answer`, for
    edges to the exact answer tokens, and `later`, for edges to every token outside the exact
    question ones.
    """
    labels = torch.tensor(as_booleans(correct, "correct"), dtype=torch.float32)
    if labels.shape != (len(batch),):
        raise AnchorlensError(f"correct needs True or False for each of the {len(batch)} rows.")

    def loss(activations: Float[Tensor, "row 1 d_model"], rows: Any) -> Float[Tensor, ""]:
        # From logits, because a probability that rounds to 1 has no gradient left.
        weight, bias = probes.weight[layer].to(activations), probes.bias[layer].to(activations)
        logits = activations[:, 0] @ weight + bias
        return binary_cross_entropy_with_logits(logits, labels[rows].to(logits), reduction="sum")

    queries = {"answer": Anchor("exact_answer"), "later": ~EXACT}
    readout = Activations(probes.site, probes.anchor, layers=[layer])
    return al.edge_saliency(model, batch.numbered(), EXACT, queries, readout, loss)


def window_sweep(
    model: Any, batch: Batch, probes: Probes, layer: int, width: int = 5
) -> EffectCurve:
    """P(correct) from the probe at `layer`, as the knockout moves through windows of layers."""
    return sweep(model, batch, Knockout(EXACT), probes.at(layer), al.window(width))


def head_sweep(model: Any, batch: Batch, probes: Probes, layer: int) -> EffectCurve:
    """P(correct) from the probe at `layer`, with the knockout in one head at a time."""
    return sweep(model, batch, Knockout(EXACT), probes.at(layer), al.each_head())
