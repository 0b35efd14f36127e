"""How often the model abstains when it is asked again, and allowed to say "I don't know"."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from anchorlens import qa, stats
from anchorlens.pathways import style
from anchorlens.pathways.bands import HELD, LayerSummary
from anchorlens.pathways.claims import SMALLEST_SHARE, Judgement, claim, judge_gap, waiting_for
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows, has_values
from anchorlens.qa.followups import allow_abstention


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    yield from rows.percents("idk", rows.column("idk"), rows.pathways())
    yield from rows.gaps("idk", 100 * rows.column("idk"))
    abstained, right = rows.column("idk"), rows.column("correct") == 1
    if has_values(abstained):
        yield from rows.percents("idk_by_grade", abstained, {"right": right, "wrong": ~right})
        gap = partial(stats.bootstrap_gap, 100 * abstained, ~right, rows.subjects, rows.seed)
        yield rows.curve("idk_by_grade", "gap", gap, ~np.isnan(abstained))


@claim("The model's abstentions follow its errors.", "idk_by_grade", "idk", source="ours")
def judge_abstentions(at: LayerSummary) -> Judgement:
    right, wrong, gap = (at("idk_by_grade", series) for series in ("right", "wrong", "gap"))
    return Judgement(
        f"The model abstains on {wrong:.0f}% of the questions that it answers wrongly, and on "
        f"{right:.0f}% of those that it answers rightly.",
        f"The gap is {gap.full('+.0f')}. Without one, abstaining is no sign of what it knows.",
        gap.above(0, SMALLEST_SHARE),
        [gap],
    )


@claim("The model abstains less on Q-Anchored questions.", "idk", topic="abstention")
def judge(at: LayerSummary) -> Judgement:
    q, a = at.pair("idk")
    sentence = f"The model abstains on {q:.0f}% of Q-Anchored rows and {a:.0f}% of the rest."
    judged = judge_gap(at, "idk", sentence, larger=False)
    follows = at("idk_by_grade", "gap").unwidened.above(0, SMALLEST_SHARE)
    if at.has("idk_by_grade") and follows.status != HELD:
        check = (
            "Its abstentions are not shown to follow its errors, so they say nothing of pathways."
        )
        return Judgement(sentence, check, waiting_for(follows, judged.decision))
    return judged


EXPERIMENT = Experiment(
    ask=qa.abstains,
    prompt=allow_abstention,
    passes=lambda n_layers, n_heads: 1,
    curves=curves,
    every_position=True,
    claims=[judge, judge_abstentions],
    figures={
        "idk": style.lines(
            "idk",
            "I-don't-know rate",
            "How often the model abstains when it is asked again, and allowed to say “I don't "
            "know”. It says nothing of pathways unless the abstentions follow the model's errors, "
            "which is one of the checks.",
            style.percent_axis("Abstentions"),
            style.MAIN,
        )
    },
)
