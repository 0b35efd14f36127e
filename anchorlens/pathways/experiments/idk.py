"""How often the model abstains when it is asked again, and allowed to say "I don't know"."""

from collections.abc import Iterator

from anchorlens import qa
from anchorlens.pathways import style
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.claims import Judgement, claim, judge_gap
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.qa.followups import allow_abstention


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    yield from rows.percents("idk", rows.column("idk"), rows.pathways())
    yield from rows.gaps("idk", 100 * rows.column("idk"))


@claim("The model abstains less on Q-Anchored questions.", "idk")
def judge(at: LayerSummary) -> Judgement:
    q, a = at.pair("idk")
    sentence = f"The model abstains on {q:.0f}% of Q-Anchored rows and {a:.0f}% of the rest."
    return judge_gap(at, "idk", sentence, larger=False)


EXPERIMENT = Experiment(
    ask=qa.abstains,
    prompt=allow_abstention,
    passes=lambda n_layers, n_heads: 1,
    curves=curves,
    every_position=True,
    claims=[judge],
    figures={
        "idk": style.lines(
            "idk",
            "I-don't-know rate",
            "How often the model abstains when it is asked again, and allowed to say “I don't "
            "know”.",
            style.percent_axis("Abstentions"),
            style.MAIN,
        )
    },
)
