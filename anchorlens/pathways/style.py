"""What the experiments' figures share: the report's sections, axes and line styles."""

from anchorlens.drawing.lines import Scale
from anchorlens.drawing.style import DASHES, DOTS, Stroke
from anchorlens.pathways.measures import A_ANCHORED, Q_ANCHORED

MAIN_SECTION = "The two pathways"
EXPERIMENT_SECTION = "Experiments"
CHECK_SECTION = "Checks"
DEPENDENCE_SECTION = "Dependence"
SECTIONS = (MAIN_SECTION, EXPERIMENT_SECTION, CHECK_SECTION, DEPENDENCE_SECTION)

DELTA_AXIS = Scale("ΔP (points)", guide=0)
AUROC_AXIS = Scale("AUROC on test", ".3f", guide=0.5)

BY_PATHWAY = {
    Q_ANCHORED: Stroke(Q_ANCHORED),
    A_ANCHORED: Stroke(A_ANCHORED, DASHES, "circle-open"),
}
BY_VERDICT = {
    "judged correct": Stroke("judged correct", symbol="triangle-up"),
    "judged wrong": Stroke("judged wrong", DOTS, "triangle-down-open"),
}


def percent_axis(title: str) -> Scale:
    """An axis from 0 to 100, with room for a marker at either end."""
    return Scale(f"{title} (%)", settings={"range": [-3, 103], "dtick": 25})
