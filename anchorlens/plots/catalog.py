"""Every figure of a study by name, gathered from the experiments and the detectors."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import cycle

import pandas as pd
import plotly.graph_objects as go

from anchorlens.arguments import flag, instance
from anchorlens.detect import figures as detector_figures
from anchorlens.drawing.canvas import Spec, add_subtitle, to_figure
from anchorlens.drawing.chart import PROBE_COLUMNS, Chart, ChartOptions
from anchorlens.drawing.style import PALETTE, plain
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
_SITES = {"attn_out": "attention output", "mlp_out": "MLP output", "resid_post": "residual stream"}
_TOKENS = {
    "answer": "last answer token",
    "before": "token before the answer",
    "final": "final token",
}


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
        colours: Hex colours for data sets, in place of the usual ones. Both pathways of such a data
            set have its colour, and differ by their dashes.

    Returns:
        The figure.

    Raises:
        AnchorlensError: If the table does not hold what the figure needs.

    Example:
        >>> early = al.load_study("runs/example").summary.query("layer < 6")
        >>> al.plots.figure("accuracy", early).layout.title.text
        'Answer accuracy'
    """
    rows = select(name, table, dataset, position)
    options = chart_options(table, flag(depth, "depth"))
    if colours is not None:
        _check_colours(colours, table)
        options = replace(options, colours={**options.colours, **colours}, recoloured=set(colours))
    return to_figure(draw(CHARTS[name], rows, options))


def select(
    name: str, table: pd.DataFrame, dataset: str | None, position: str | None
) -> pd.DataFrame:
    """The rows of a table that `figure` draws."""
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
    return rows


def draw(chart: Chart, rows: pd.DataFrame, options: ChartOptions) -> Spec:
    """A figure that names its model and where its probes read, as a saved picture must."""
    spec = chart.draw(rows, options)
    headings = " ".join(note["text"] for note in spec["layout"]["annotations"])
    models = rows["model"].unique() if "model" in rows else []
    unsaid = [str(model) for model in models if plain(model) not in headings]
    if by_position(rows):
        unsaid.append(f"Probes on the {position_name(rows['position'].iat[0])}")
    if unsaid:
        add_subtitle(spec, " · ".join(unsaid))
    return spec


def position_name(position: str) -> str:
    """A probe position in words."""
    site, _, token = position.partition("/")
    return f"{_SITES[site]}, {_TOKENS[token]}" if site in _SITES and token in _TOKENS else position


def find_chart(name: str) -> Chart:
    """The definition of a figure."""
    if not isinstance(name, str) or name not in CHARTS:
        raise AnchorlensError(f"There is no figure {name!r:.80}. Choose from {', '.join(CHARTS)}.")
    return CHARTS[name]


def chart_options(table: pd.DataFrame, depth: bool, datasets: Iterable[str] = ()) -> ChartOptions:
    """The options for a whole table, so that a data set keeps its colour when shown alone.

    `datasets` are those of other tables, whose figures are to have the same colours.
    """
    own = table["dataset"].unique() if "dataset" in table else ()
    colours = dataset_colours([*datasets, *own])
    if "measure" not in table:
        return ChartOptions(colours, depth)
    chosen = table[table["measure"] == "chosen_layer"]
    probes = chosen.filter(items=PROBE_COLUMNS).itertuples(index=False, name=None)
    marked = dict(zip(probes, chosen["layer"], strict=True))
    ends = table.assign(**{end: table[end].fillna(table["value"]) for end in ("low", "high")})
    lines = ends.groupby([name for name in ("measure", "dataset", "position") if name in table])
    extents = lines.agg({"low": "min", "high": "max"}).reset_index()
    return ChartOptions(colours, depth, marked, extents=extents)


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
