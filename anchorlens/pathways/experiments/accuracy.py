"""How often the answers of each pathway are right."""

from collections.abc import Iterator

from anchorlens.pathways import style
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.claims import Judgement, claim, judge_gap
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    yield from rows.percents("accuracy", rows.column("correct"), rows.pathways())
    yield from rows.gaps("accuracy", 100 * rows.column("correct"))


@claim("Q-Anchored answers are more often right.", "accuracy")
def judge(at: LayerSummary) -> Judgement:
    q, a = at.pair("accuracy")
    sentence = f"{q:.0f}% of Q-Anchored answers are right, and {a:.0f}% of A-Anchored ones."
    return judge_gap(at, "accuracy", sentence, larger=True)


EXPERIMENT = Experiment(
    curves=curves,
    every_position=True,
    claims=[judge],
    figures={
        "accuracy": style.lines(
            "accuracy",
            "Answer accuracy",
            "The share of each pathway's answers that are right.",
            style.percent_axis("Right answers"),
            style.MAIN,
        )
    },
)
