"""Every figure of a study by name, gathered from the experiments and the detectors."""

import re
from collections.abc import Iterable, Mapping
from itertools import cycle

import pandas as pd
import plotly.graph_objects as go

from anchorlens.arguments import flag, instance
from anchorlens.detect import figures as detector_figures
from anchorlens.drawing.canvas import to_figure
from anchorlens.drawing.chart import PROBE_COLUMNS, Chart, ChartOptions
from anchorlens.drawing.style import PALETTE
from anchorlens.errors import AnchorlensError
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.pathways.registry import DEFINITIONS
from anchorlens.pathways.style import SECTIONS

_EXPERIMENT_CHARTS = [item for each in DEFINITIONS.values() for item in each.figures.items()]
#: In the order of the report.
CHARTS: dict[str, Chart] = (
    dict(sorted(_EXPERIMENT_CHARTS, key=lambda item: SECTIONS.index(item[1].section)))
    | detector_figures.FIGURES
)
_USUAL_COLOURS = dict(zip(("popqa", "triviaqa", "hotpotqa", "nq"), PALETTE, strict=False))


def figure(
    name: str,
    table: pd.DataFrame,
    *,
    dataset: str | None = None,
    position: str | None = None,
    depth: bool = False,
    colours: Mapping[str, str] | None = None,
) -> go.Figure:
    """Draw one of `CHARTS`, with a panel for each value of the table's `model` column.

    Args:
        name: Which figure.
        table: A study's `summary`, or for `detectors` and `transfer` the table of that name.
            The tables of several runs may be concatenated.
        dataset: Draw this data set alone; in `transfer`, the detector that was fitted on it.
        position: The probe position, as in `attn_out/final`. The default is `mlp_out/answer`.
        depth: Put relative depth on the x axis instead of the layer.
        colours: Hex colours for data sets, in place of the usual ones.

    Returns:
        The figure.

    Raises:
        AnchorlensError: If the table does not hold what the figure needs.

    Example:
        >>> early = al.load_study("runs/example").summary.query("layer < 6")
        >>> al.plots.figure("accuracy", early).layout.title.text
        'Answer accuracy'
    """
    chart = find_chart(name)
    instance(table, "table", pd.DataFrame, f"Pass study.{chart.source}.")
    missing = [
        column for column in (*chart.keys, chart.value, "low", "high", "n") if column not in table
    ]
    if missing and len(table):
        raise AnchorlensError(
            f"The figure {name!r} is drawn from a study's {chart.source} table; this table has no "
            f"{', '.join(missing)}."
        )
    rows = chart.rows(table)
    if rows.empty:
        raise AnchorlensError(f"Nothing was measured for the figure {name!r} in this study.")
    if by_position(rows):
        rows = _only(rows, "position", position or DEFAULT_POSITION, name)
    elif position not in (None, DEFAULT_POSITION):
        raise AnchorlensError(f"The figure {name!r} has no choice of position. Leave it out.")
    if dataset is not None:
        rows = _only(rows, "fitted_on" if "fitted_on" in chart.keys else "dataset", dataset, name)
    _refuse_repeats(rows, chart)
    if colours is not None:
        _check_colours(colours, table)
    return to_figure(chart.draw(rows, chart_options(table, flag(depth, "depth"), colours)))


def find_chart(name: str) -> Chart:
    """The definition of a figure."""
    if not isinstance(name, str) or name not in CHARTS:
        raise AnchorlensError(f"There is no figure {name!r:.80}. Choose from {', '.join(CHARTS)}.")
    return CHARTS[name]


def chart_options(
    table: pd.DataFrame, depth: bool, colours: Mapping[str, str] | None
) -> ChartOptions:
    """The options for a whole table, so that a data set keeps its colour when shown alone."""
    usual = dataset_colours(table["dataset"].unique() if "dataset" in table else ())
    colours = {**usual, **(colours or {})}
    if "measure" not in table:
        return ChartOptions(colours, depth)
    chosen = table[table["measure"] == "chosen_layer"]
    probes = chosen.filter(items=PROBE_COLUMNS).itertuples(index=False, name=None)
    return ChartOptions(colours, depth, dict(zip(probes, chosen["layer"], strict=True)))


def dataset_colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each data set, whatever their order. The paper's four always keep theirs."""
    colours: dict[str, str] = {}
    for name in sorted(set(names)):
        usual = _USUAL_COLOURS.get(name.lower().split("_")[0], "")
        colours[name] = "" if usual in colours.values() else usual
    free = cycle([colour for colour in PALETTE if colour not in colours.values()])
    colours = {name: colour or next(free) for name, colour in colours.items()}
    return dict(sorted(colours.items(), key=lambda item: PALETTE.index(item[1])))


def by_position(rows: pd.DataFrame) -> bool:
    """Whether the rows depend on the probe position, which a detector's do not."""
    return "position" in rows and bool(rows["position"].notna().any())


def _check_colours(colours: Mapping[str, str], table: pd.DataFrame) -> None:
    """Names that the table lacks are allowed beside others, so one dict can serve many tables."""
    if not isinstance(colours, Mapping) or not all(
        re.fullmatch("#([0-9a-fA-F]{3}){1,2}", str(colour)) for colour in colours.values()
    ):
        raise AnchorlensError(
            f"colours is a dict of hex colours such as {{'nq': '#0072b2'}}, not {colours!r:.80}."
        )
    if colours and "dataset" in table and not table["dataset"].isin(list(colours)).any():
        raise AnchorlensError(
            f"colours names none of the data sets: {', '.join(table['dataset'].unique())}."
        )


def _refuse_repeats(rows: pd.DataFrame, chart: Chart) -> None:
    """Two runs under one name would be drawn as one line that doubles back."""
    # Along a detector's curve, x may stand still.
    points = rows.dropna(subset="layer") if "layer" in chart.keys else rows
    if points.filter(items=["model", *chart.keys]).duplicated().any():
        raise AnchorlensError(
            "The table holds the same point twice. Give each run its own name in the model column."
        )


def _only(rows: pd.DataFrame, column: str, value: str, name: str) -> pd.DataFrame:
    known = list(rows[column].unique())
    if value not in known:
        raise AnchorlensError(
            f"The figure {name!r} has no {column} {value!r}. Choose from {', '.join(known)}."
        )
    return rows[rows[column] == value]
