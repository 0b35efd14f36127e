"""The probe on the response alone, without its question."""

from collections.abc import Iterator
from typing import Any

from anchorlens import Anchor, Batch, read
from anchorlens.models import Model
from anchorlens.pathways import style
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.claims import SMALLEST_DELTA, Judgement, claim, judge_gap
from anchorlens.pathways.definition import Experiment, Sample
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.tables import Tables


def answer_only(model: Model, batch: Batch, readout: Any) -> Any:
    """Read the model on the response alone, with the question and the rest of the prompt dropped.

    The row's first token stays, unless it is part of the question or passage. Models have very
    large activations at position 0, which would swamp a response that began there.

    Args:
        model: The model.
        batch: Questions with their responses.
        readout: Usually `Probes`. A dict of readouts is answered from one pass.

    Returns:
        What `read` returns for the readout.

    Example:
        >>> al.pathways.answer_only(model, batch, al.Activations("mlp_out", "answer.last")).shape
        torch.Size([3, 12, 768])
    """
    opening = Anchor("all").first & ~Anchor("question")
    if "context" in batch.anchors:
        opening &= ~Anchor("context")
    return read(model, batch.keep(opening | Anchor("answer")), readout)


def run(sample: Sample) -> Iterator[Tables]:
    yield sample.effects("answer_only", answer_only(sample.model, sample.batch, sample.probes))


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    effect = rows.effect("answer_only", "dropping the question")
    yield from rows.means("answer_only", effect.delta, rows.pathways(), effect)
    yield from rows.gaps("answer_only", effect.delta, effect)


@claim("Dropping the question moves Q-Anchored rows more.", "answer_only", topic="the answer alone")
def judge(at: LayerSummary) -> Judgement:
    q, a = at.pair("answer_only")
    sentence = (
        f"Without the question, ΔP is {q:+.0f} for Q-Anchored rows and {a:+.0f} for the rest."
    )
    return judge_gap(at, "answer_only", sentence, larger=False, smallest=SMALLEST_DELTA)


EXPERIMENT = Experiment(
    run=run,
    passes=lambda n_layers, n_heads: 0.4,  # The response is the shorter part of a row.
    curves=curves,
    claims=[judge],
    figures={
        "answer_only": style.lines(
            "answer_only",
            "ΔP with the answer alone",
            "The question is dropped, and the probe reads the response by itself.",
            style.DELTA_AXIS,
        )
    },
)
