"""A check on the knockout: a frozen probe also fails when the activations have merely moved."""

from collections.abc import Iterator

from numpy.typing import ArrayLike

from anchorlens.drawing.style import DASH_DOT, DOTS, GREY, INK, Stroke
from anchorlens.pathways import style
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.claims import SMALLEST_AUROC, Judgement, claim
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.probing import ProbeData


def check(data: ProbeData) -> Iterator[tuple[str, ArrayLike]]:
    yield "refitted", data.refitted.logits(data.runs[1])


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    correct, refitted = rows.column("correct"), rows.check("refitted")
    _, untouched, frozen = rows.knockout
    shown = rows.probabilities("refitted", "P(correct) by the refitted probe")
    yield from rows.aurocs("probe_auroc", "refitted", refitted, correct, effect=shown)
    yield from rows.aurocs("contrast", "probe_over_refitted", untouched, correct, refitted)
    yield from rows.aurocs("contrast", "refitted_over_frozen", refitted, correct, frozen)


@claim(
    "Knockout removes information that refitting cannot bring back.",
    "probe_auroc",
    "refitted",
    source="ours",
    series="refitted",
)
def judge(at: LayerSummary) -> Judgement:
    regained, lost = at("contrast", "refitted_over_frozen"), at("contrast", "probe_over_refitted")
    return Judgement(
        f"Under knockout the frozen probe goes from AUROC {at('probe_auroc', 'untouched'):.2f} to "
        f"{at('probe_auroc', 'frozen'):.2f}, and a refitted one reaches "
        f"{at('probe_auroc', 'refitted'):.2f}.",
        f"Refitting wins back {regained:+.2f}, which was shift. "
        f"What stays lost is {lost.full('+.2f')}.",
        lost.above(0, SMALLEST_AUROC),
        [regained, lost],
    )


EXPERIMENT = Experiment(
    check=check,
    curves=curves,
    claims=[judge],
    figures={
        "refitted": style.lines(
            "probe_auroc",
            "Frozen and refitted probes under knockout",
            "What refitting wins back was only a shift of the activations. What stays lost is "
            "information that came from the question.",
            style.AUROC_AXIS,
            style.CHECKS,
            {
                "untouched": Stroke("untouched"),
                "refitted": Stroke("knockout, refitted", DASH_DOT, "square", INK),
                "frozen": Stroke("knockout, frozen", DOTS, "diamond", GREY),
            },
        )
    },
)
