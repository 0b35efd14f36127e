"""The pathways by `question_dependence`, a measure that is not tied to the probe's verdict."""

from collections.abc import Iterator

from numpy.typing import ArrayLike

from anchorlens.pathways import style
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows, has_values
from anchorlens.pathways.measures import DEPENDENT_ABOVE
from anchorlens.pathways.probing import ProbeData


def check(data: ProbeData) -> Iterator[tuple[str, ArrayLike]]:
    yield "dependence", data.dependence


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    lost = rows.check("dependence")
    if has_values(lost):
        yield from rows.means("dependence", 100 * lost, rows.verdicts())
        yield from rows.percents("dependence_share", lost > DEPENDENT_ABOVE, rows.verdicts())
        pathways = rows.pathways(lost > DEPENDENT_ABOVE)
        yield from rows.percents("dependence_accuracy", rows.column("correct"), pathways)
        yield from rows.percents("dependence_idk", rows.column("idk"), pathways)


EXPERIMENT = Experiment(
    check=check,
    curves=curves,
    figures={
        "dependence": style.lines(
            "dependence",
            "Dependence on the question",
            "The share of the evidence for or against an answer that changes when the question's "
            "key words are knocked out, even for a probe that is fitted anew.",
            style.percent_axis("Evidence changed"),
            style.DEPENDENCE,
            style.BY_VERDICT,
        ),
        "dependence_share": style.lines(
            {
                "share_by_verdict": "Verdict flips (the paper's)",
                "dependence_share": "Half the evidence changes",
            },
            "Who is Q-Anchored, by each measure",
            "A measure that is more than the verdict finds Q-Anchored rows on both sides of it.",
            style.percent_axis("Q-Anchored"),
            style.DEPENDENCE,
            style.BY_VERDICT,
        ),
        "dependence_groups": style.lines(
            {"dependence_accuracy": "Right answers", "dependence_idk": "Abstentions"},
            "Accuracy and abstention, grouped by dependence",
            "The paper's two comparisons again. Here a row is Q-Anchored if over half of its "
            "evidence changes.",
            style.percent_axis("Rows"),
            style.DEPENDENCE,
        ),
    },
)
