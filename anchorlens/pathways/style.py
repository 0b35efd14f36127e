"""What the experiments' figures share: the report's sections, axes and line styles."""

from collections.abc import Mapping
from typing import Any

from anchorlens.drawing.lines import LineChart, Scale
from anchorlens.drawing.style import DASHES, DOTS, Stroke
from anchorlens.pathways.measures import A_ANCHORED, Q_ANCHORED

#: The report's sections, in order.
SECTIONS = MAIN, EXPERIMENTS, CHECKS, DEPENDENCE, PASSAGES = (
    "The two pathways", "Experiments", "Checks", "Dependence", "Passages",
)  # fmt: skip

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


def lines(
    measures: str | Mapping[str, str],
    title: str,
    caption: str,
    y: Scale,
    section: str = EXPERIMENTS,
    series: Mapping[str, Stroke] = BY_PATHWAY,
    **options: Any,
) -> LineChart:
    """A figure of one measure, or of several with a title for each one's panel."""
    panels = {measures: ""} if isinstance(measures, str) else measures
    return LineChart(title, caption, section, panels, y, series, **options)


def percent_axis(title: str) -> Scale:
    """An axis from 0 to 100, with room for a marker at either end."""
    return Scale(f"{title} (%)", settings={"range": [-3, 103], "dtick": 25})
