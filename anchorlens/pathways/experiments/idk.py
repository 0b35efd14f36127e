"""How often the model abstains when it is asked again, and allowed to say "I don't know"."""

from collections.abc import Iterator

from anchorlens import (
    qa,
)
from anchorlens.drawing.lines import LineChart
from anchorlens.pathways.bands import (
    LayerSummary,
)
from anchorlens.pathways.claims import Claim, Judgement, judge_gap
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.style import (
    BY_PATHWAY,
    MAIN_SECTION,
    percent_axis,
)
from anchorlens.qa.followups import with_leave


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    yield from rows.percents("idk", rows.column("idk"), rows.pathways())
    yield from rows.gaps("idk", 100 * rows.column("idk"))


def judge(at: LayerSummary) -> Judgement:
    q, a = at.pair("idk")
    sentence = f"The model abstains on {q:.0f}% of Q-Anchored rows and {a:.0f}% of the rest."
    return judge_gap(at, "idk", sentence, larger=False)


EXPERIMENT = Experiment(
    ask=qa.abstains,
    prompt=with_leave,
    passes=lambda n_layers, n_heads: 1,
    curves=curves,
    every_position=True,
    claims=[
        Claim(
            "The model abstains less on Q-Anchored questions.",
            measure="idk",
            figure="idk",
            judge=judge,
        )
    ],
    figures={
        "idk": LineChart(
            "I-don't-know rate",
            "How often the model abstains when it is asked again, and allowed to say “I don't "
            "know”.",
            MAIN_SECTION,
            {"idk": ""},
            percent_axis("Abstentions"),
            BY_PATHWAY,
        )
    },
)
