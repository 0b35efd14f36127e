"""What the experiments' figures share: the report's sections, axes and line styles."""

from collections.abc import Mapping
from typing import Any

from anchorlens.drawing.lines import LineChart, Scale
from anchorlens.drawing.style import COOL, DASHES, DOTS, WARM, Stroke
from anchorlens.pathways.bands import FEWEST_ROWS
from anchorlens.pathways.measures import A_ANCHORED, Q_ANCHORED

#: The report's sections, in order.
SECTIONS = MAIN, EXPERIMENTS, CHECKS, DEPENDENCE, PASSAGES = (
    "The two pathways", "Experiments", "Checks", "Dependence", "Passages",
)  # fmt: skip

DELTA_AXIS = Scale("ΔP (points)", guide=0)
#: The knockout and its control are drawn on one scale.
KNOCKOUTS = ("knockout", "random_knockout")
AUROC_AXIS = Scale("AUROC on test", ".3f", guide=0.5)

BY_PATHWAY = {
    Q_ANCHORED: Stroke(Q_ANCHORED, shades=WARM),
    A_ANCHORED: Stroke(A_ANCHORED, DASHES, "circle-open", shades=COOL),
}
BY_VERDICT = {
    "judged correct": Stroke("trusted by the probe", symbol="triangle-up"),
    "judged wrong": Stroke("doubted by the probe", DOTS, "triangle-down-open"),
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
    fewest = FEWEST_ROWS if series is BY_PATHWAY else 0
    return LineChart(title, caption, section, panels, y, series, fewest_rows=fewest, **options)


def percent_axis(title: str) -> Scale:
    """An axis from 0 to 100, with room for a marker at either end."""
    return Scale(f"{title} (%)", settings={"range": [-3, 103], "dtick": 25})
