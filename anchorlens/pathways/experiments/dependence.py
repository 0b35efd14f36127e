"""The pathways by `question_dependence`, a measure that is not tied to the probe's verdict."""

from collections.abc import Iterator
from dataclasses import replace

from numpy.typing import ArrayLike

from anchorlens.pathways import style
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows, has_values
from anchorlens.pathways.measures import question_dependence
from anchorlens.pathways.probing import ProbeData

#: By this measure a row is Q-Anchored if it loses more than this share of its margin.
DEPENDENT_ABOVE = 0.5


def check(data: ProbeData) -> Iterator[tuple[str, ArrayLike]]:
    # The midpoints come from the folds' probes. Test rows are read with the mean of those, since
    # the final probe is scaled differently and part of the common shift would remain.
    probe = data.probe
    mean = replace(probe.probes, weight=probe.fold_weight.mean(0), bias=probe.fold_bias.mean(0))
    before, after = (replace(probe, probes=mean).logits(run).numpy() for run in data.runs)
    yield "dependence", question_dependence(before, after, data.correct, data.train)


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
            "The share of the probe's margin that knockout takes away, once the shift that all "
            "rows have in common is removed.",
            style.percent_axis("Margin lost"),
            style.DEPENDENCE,
            style.BY_VERDICT,
        ),
        "dependence_share": style.lines(
            {
                "share_by_verdict": "Verdict flips (the paper's)",
                "dependence_share": "Half the margin lost",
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
            "The paper's two comparisons again. Here a row is Q-Anchored if it loses over half of "
            "its margin.",
            style.percent_axis("Rows"),
            style.DEPENDENCE,
        ),
    },
)
