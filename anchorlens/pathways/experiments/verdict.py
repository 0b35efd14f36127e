"""A check on the pathways: knockout may push every row towards "wrong".

Q-Anchored would then only mean that the probe had judged the answer correct.
"""

from collections.abc import Iterator

from anchorlens.pathways import style
from anchorlens.pathways.bands import Decision, LayerSummary, all_of
from anchorlens.pathways.claims import Judgement, claim
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.measures import Q_ANCHORED, verdict

#: Each verdict must make up this percentage of the Q-Anchored rows.
SMALLEST_MINORITY = 15
#: The two verdicts' rates of flipping must differ by fewer points than this.
LARGEST_GAP = 50


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    yield from rows.percents("verdict", verdict(rows.knockout.before), rows.pathways())
    yield from rows.percents("share_by_verdict", rows.q_anchored, rows.verdicts())


def beyond_verdict(at: LayerSummary) -> Decision:
    """Whether knockout flips both verdicts, and at rates that are not far apart."""
    right, wrong = (at("share_by_verdict", side) for side in style.BY_VERDICT)
    judged = at("verdict", Q_ANCHORED)
    gap = judged._replace(
        value=right.value - wrong.value, low=right.low - wrong.high, high=right.high - wrong.low
    )
    return all_of(
        judged.above(SMALLEST_MINORITY),
        judged.below(100 - SMALLEST_MINORITY),
        gap.above(-LARGEST_GAP),
        gap.below(LARGEST_GAP),
    )


@claim("The pathway is more than the probe's own verdict.", "verdict", source="ours")
def judge(at: LayerSummary) -> Judgement:
    right, wrong = (at("share_by_verdict", side) for side in style.BY_VERDICT)
    dependent = [at("dependence_share", side) for side in style.BY_VERDICT]
    judged = at("verdict", Q_ANCHORED)
    return Judgement(
        f"Knockout flips {right:.0f}% of the verdicts 'correct' and {wrong:.0f}% of the verdicts "
        f"'wrong'; {judged:.0f}% of Q-Anchored rows had been judged correct.",
        f"By our measure, {dependent[0]:.0f}% of the first and {dependent[1]:.0f}% of the second "
        "depend on the question.",
        beyond_verdict(at),
        dependent,
    )


EXPERIMENT = Experiment(
    curves=curves,
    every_position=True,
    claims=[judge],
    figures={
        "verdict": style.lines(
            "verdict",
            "Pathway against verdict",
            "The share of each pathway that the untouched probe had judged correct. Near 100 and "
            "0, the pathway is the probe's verdict under another name.",
            style.percent_axis("Judged correct"),
            style.CHECKS,
        )
    },
)
