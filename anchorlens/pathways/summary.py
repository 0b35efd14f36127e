"""From the tables of a run to curves with bands, and from those to findings. Test rows only."""

from collections.abc import Iterator, Mapping

import pandas as pd

from anchorlens.arguments import instance, one_of
from anchorlens.errors import AnchorlensError
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.claims import Finding
from anchorlens.pathways.held_out import Curve, HeldOutRows, held_out_rows
from anchorlens.pathways.positions import DEFAULT_POSITION
from anchorlens.pathways.registry import DEFINITIONS
from anchorlens.pathways.tables import where
from anchorlens.stats import Interval

COLUMNS: list[str] = ["dataset", "position", "measure", "series", "layer", "x", *Interval._fields]
#: The paper's claims, and then ours.
CLAIMS = sorted(
    (claim for experiment in DEFINITIONS.values() for claim in experiment.claims),
    key=lambda claim: claim.source != "paper",
)


def summarize(tables: Mapping[str, pd.DataFrame], seed: int = 0) -> pd.DataFrame:
    """Compute every curve of a run, with 95% bands from a bootstrap over subjects.

    Args:
        tables: `examples`, and the tables from `analyse` and `run_experiment`.
        seed: Chooses the resamples.

    Returns:
        One line for each data set, position, measure, series, layer and, where it applies, `x`
        (a bin or a head), with `value`, `low`, `high` and the number of rows `n`. A group with no
        members at a layer has NaN and `n` 0. A measure that was not run has no lines.

    Raises:
        AnchorlensError: If `examples` or `layers` is missing.

    Example:
        >>> study = al.load_study("runs/example")
        >>> summary = al.pathways.summarize(study.tables, seed=1)
        >>> summary.query("measure == 'accuracy'")["series"].unique().tolist()
        ['Q-Anchored', 'A-Anchored', 'all']
    """
    if not isinstance(tables, Mapping) or "examples" not in tables:
        raise AnchorlensError('summarize takes a dict: {"examples": examples, **analysis.tables}.')
    if len(tables.get("effects", ())) and not len(tables.get("layers", ())):
        raise AnchorlensError(
            "The table layers is missing. Pass all of analysis.tables; a finished study already "
            "has its study.summary."
        )
    parts = []
    for dataset, rows in held_out_rows(tables, seed):
        lines = pd.concat(curve.table() for curve in all_curves(rows))
        parts.append(lines.assign(dataset=dataset, position=rows.position))
    return pd.concat(parts, ignore_index=True)[COLUMNS] if parts else pd.DataFrame(columns=COLUMNS)


def all_curves(rows: HeldOutRows) -> Iterator[Curve]:
    """The curves of every experiment that has data for these rows."""
    for experiment in DEFINITIONS.values():
        if experiment.every_position or rows.position == DEFAULT_POSITION:
            yield from experiment.curves(rows)


def findings(
    summary: pd.DataFrame, dataset: str | None = None, position: str = DEFAULT_POSITION
) -> list[Finding]:
    """Judge every claim at the layer that was chosen inside train.

    Args:
        summary: One model's whole summary, such as `study.summary`. The test of the probe is
            stricter the more data sets it holds.
        dataset: The data set to judge; by default each in turn.
        position: The probe position.

    Returns:
        For each data set, the paper's claims and then ours.

    Raises:
        AnchorlensError: If the summary lacks the data set or position, or is not of one whole run.

    Example:
        >>> study = al.load_study("runs/example")
        >>> print(al.pathways.findings(study.summary)[0].sentence)
        At layer ... the probe tells right from wrong with AUROC ...
    """
    summaries = chosen_layers(summary, position)
    if dataset and summaries:
        summaries = {dataset: summaries[one_of(dataset, "dataset", summaries)]}
    return [claim.finding(name, at) for name, at in summaries.items() for claim in CLAIMS]


def chosen_layers(summary: pd.DataFrame, position: str) -> dict[str, LayerSummary]:
    """Each data set's summary at the layer that was chosen inside train."""
    lines = instance(summary, "summary", pd.DataFrame, "Pass study.summary.")
    if lines.empty:
        return {}
    lines = where(lines, position=one_of(position, "position", lines["position"].dropna().unique()))
    datasets, summaries = lines.groupby("dataset", sort=False), {}
    for name, own in datasets:
        if len(chosen := where(own, measure="chosen_layer")) != 1:
            raise AnchorlensError(
                f"The summary has {len(chosen)} chosen layers for {name}. Pass the whole summary "
                "of one run."
            )
        layer = int(chosen["layer"].iloc[0])
        at = LayerSummary(where(own, layer=layer), layer)
        claims = sum(claim.is_measured(at) for claim in CLAIMS)
        summaries[str(name)] = LayerSummary(at.lines, layer, claims, len(datasets))
    return summaries
