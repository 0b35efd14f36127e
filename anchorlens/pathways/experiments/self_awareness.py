"""Self-awareness: whether a second probe can predict the pathway from untouched activations."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike

from anchorlens.drawing.style import DOTS, Stroke
from anchorlens.pathways import style
from anchorlens.pathways.bands import FEWEST_ROWS, LayerSummary
from anchorlens.pathways.claims import SMALLEST_AUROC, Judgement, after_check, claim, too_few_rows
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.measures import flipped, verdict
from anchorlens.pathways.probing import ProbeData


def check(data: ProbeData) -> Iterator[tuple[str, ArrayLike]]:
    before, q_anchored = data.p_correct[0], flipped(*data.p_correct)
    yield "self_awareness", data.scores(data.runs[0], q_anchored)
    # The baseline sees the first probe's score alone. Flips can crowd either side of the decision
    # boundary, so it gets a slope and an intercept for each verdict.
    judged = verdict(before)
    features = torch.tensor(np.stack([judged, before, judged * before], -1))
    yield "score_alone", data.scores(features, q_anchored)


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    probe, score = rows.check("self_awareness"), rows.check("score_alone")
    second = rows.probabilities("self_awareness", "P(Q-Anchored) by the second probe")
    alone = rows.probabilities("score_alone", "P(Q-Anchored) from the score alone")
    yield from rows.aurocs("self_awareness", "probe", probe, rows.q_anchored, effect=second)
    yield from rows.aurocs("self_awareness", "score_alone", score, rows.q_anchored, effect=alone)
    yield from rows.aurocs("contrast", "awareness_over_score", probe, rows.q_anchored, score)


@claim("Activations show which pathway a row is on.", "self_awareness", topic="self-awareness")
def judge(at: LayerSummary) -> Judgement:
    probe, score = at("self_awareness", "probe"), at("self_awareness", "score_alone")
    gain = at("contrast", "awareness_over_score")
    decision = after_check(
        probe.above(0.5, SMALLEST_AUROC), probe.value - 0.5, gain, SMALLEST_AUROC
    )
    fewest = min(band.n for band in at.pair("knockout"))
    return Judgement(
        f"A second probe predicts the pathway with AUROC {probe.full('.2f')}.",
        f"The first probe's score alone gives {score:.2f}; the second adds {gain.full('+.2f')}.",
        decision if fewest >= FEWEST_ROWS else too_few_rows(fewest),
        [score, gain],
    )


EXPERIMENT = Experiment(
    check=check,
    curves=curves,
    claims=[judge],
    figures={
        "self_awareness": style.lines(
            "self_awareness",
            "Self-awareness",
            "A second probe predicts the pathway from untouched activations. It knows something "
            "new only where it beats the first probe's score.",
            style.AUROC_AXIS,
            series={
                "probe": Stroke("second probe"),
                "score_alone": Stroke("score alone", DOTS, "diamond"),
            },
        )
    },
)
