"""Saliency: how much the probe's loss depends on attention to the exact question tokens."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from anchorlens import Activations, Anchor, Batch, Probes, edge_saliency
from anchorlens.arrays import as_booleans
from anchorlens.drawing.lines import Scale
from anchorlens.drawing.style import DOTS, Stroke
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model
from anchorlens.pathways import style
from anchorlens.pathways.bands import FAILED, HELD, INCONCLUSIVE, Decision, LayerSummary
from anchorlens.pathways.claims import Judgement, claim
from anchorlens.pathways.definition import Experiment, Sample
from anchorlens.pathways.held_out import Curve, HeldOutRows, has_values
from anchorlens.pathways.measures import ALL
from anchorlens.pathways.positions import EXACT_QUESTION
from anchorlens.pathways.tables import Tables, by_layer

QUERIES = {"answer": Anchor("exact_answer"), "later": ~EXACT_QUESTION}
BINS = 40
#: Keeps the logarithm finite where the gradient has underflowed.
SMALLEST_SALIENCY = 1e-12
#: Keeps the bins apart if all rows have the same saliency, in log10.
NARROWEST_RANGE = 1e-3
#: On fewer rows, a second peak that is really there could be lost in the bands.
ROWS_TO_FAIL = 500


def saliency(
    model: Model, batch: Batch, probes: Probes, layer: int, correct: ArrayLike
) -> dict[str, Float[Tensor, "example layer"]]:
    """Sum |A * dL/dA| over heads, and over the attention edges from the exact question tokens.

    A is the attention pattern, and L is the log loss of one probe.

    Args:
        model: The model.
        batch: Questions with their responses.
        probes: A probe for each layer.
        layer: The layer whose probe gives the loss.
        correct: Whether each answer is right.

    Returns:
        `answer`, for edges to the exact answer tokens, and `later`, for edges to every token
        outside the exact question ones.

    Raises:
        AnchorlensError: If `correct` does not have one label for each row.

    Example:
        >>> probes = al.pathways.probes_at("mlp_out/answer", torch.randn(12, 768), torch.zeros(12))
        >>> al.pathways.saliency(model, batch, probes, 6, [True, True, False])["answer"].shape
        torch.Size([3, 12])
    """
    labels = torch.tensor(as_booleans(correct, "correct"), dtype=torch.float32)
    if labels.shape != (len(batch),):
        raise AnchorlensError(f"correct needs True or False for each of the {len(batch)} rows.")

    def loss(activations: Float[Tensor, "row 1 d_model"], rows: Any) -> Float[Tensor, ""]:
        # From logits, because a probability that rounds to 1 has no gradient left.
        weight, bias = probes.weight[layer].to(activations), probes.bias[layer].to(activations)
        logits = activations[:, 0] @ weight + bias
        return binary_cross_entropy_with_logits(logits, labels[rows].to(logits), reduction="sum")

    readout = Activations(probes.site, probes.anchor, layers=[layer])
    return edge_saliency(model, batch.numbered(), EXACT_QUESTION, QUERIES, readout, loss)


def run(sample: Sample) -> Iterator[Tables]:
    correct = sample.rows["correct"].to_numpy(bool)
    found = saliency(sample.model, sample.batch, sample.probes, sample.analysis.layer, correct)
    for target, value in found.items():
        yield {"saliency": by_layer(sample.rows, target=target, value=value)}


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    for target in QUERIES:
        total = rows.array("saliency", "value", target=target).sum(1)
        logs = np.log10(np.maximum(total, SMALLEST_SALIENCY))
        if has_values(logs):
            yield from rows.densities(f"saliency_{target}", *_smooth_bins(logs))


def _smooth_bins(
    values: Float[np.ndarray, " example"],
) -> tuple[Float[np.ndarray, "example bin"], Float[np.ndarray, " bin"]]:
    """Spread each value over a grid with a Gaussian kernel, as wide as Silverman's rule says."""
    known = values[~np.isnan(values)]
    silverman = 0.9 * known.std() * len(known) ** -0.2
    width = max(silverman, max(np.ptp(known), NARROWEST_RANGE) / BINS)
    bins = np.linspace(known.min() - 2 * width, known.max() + 2 * width, BINS)
    mass = np.exp(-0.5 * ((values[:, None] - bins) / width) ** 2)
    return mass / mass.sum(1, keepdims=True), bins


@claim("Saliency falls into two groups.", "saliency_answer", "saliency", topic="saliency")
def judge(at: LayerSummary) -> Judgement:
    rows, two_peaks = at("saliency_answer").n, at.has_two_peaks("saliency_answer")
    # Only a larger sample of this experiment would settle it, not a larger study.
    otherwise = FAILED if rows >= ROWS_TO_FAIL else INCONCLUSIVE
    return Judgement(
        f"Over {rows:.0f} rows, saliency from the exact question tokens to the exact answer has "
        f"{'two peaks' if two_peaks else 'no clear second peak'}.",
        "Saliency grows with the probe's error, so peaks may be rows judged well and badly.",
        Decision(HELD if two_peaks else otherwise),
    )


EXPERIMENT = Experiment(
    run=run,
    sample=64,
    passes=lambda n_layers, n_heads: 2,  # One forward and one backward.
    curves=curves,
    claims=[judge],
    figures={
        "saliency": style.lines(
            {"saliency_answer": "To the exact answer", "saliency_later": "To all later tokens"},
            "Saliency of the exact question tokens",
            "Attention times the gradient of the probe's loss, at the chosen layer, as a smoothed "
            "density. The pathways add up to all rows; two peaks there would suggest two "
            "mechanisms.",
            Scale("Rows in the bin (%)", ".2f", settings={"rangemode": "tozero"}),
            series={**style.BY_PATHWAY, ALL: Stroke("all rows", DOTS, "diamond")},
            x=Scale("log₁₀ saliency", ".2f"),
            marker=0,
        )
    },
)
