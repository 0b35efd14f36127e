"""From the tables of a run to one small table of curves with bands, on test rows only."""

from collections.abc import Mapping
from itertools import chain

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from anchorlens import stats
from anchorlens.errors import AnchorlensError
from anchorlens.pathways.measures import ALL, delta_p, flipped, verdict
from anchorlens.pathways.positions import DEFAULT_POSITION
from anchorlens.pathways.rows import DELTA_BINS, Lines, Rows, each_rows, has_values, lines_of
from anchorlens.pathways.tables import Grid

COLUMNS: list[str] = [
    "dataset",
    "position",
    "measure",
    "series",
    "layer",
    "x",
    "value",
    "low",
    "high",
    "n",
]
SALIENCY_BINS = 40


def summarize(tables: Mapping[str, pd.DataFrame], seed: int = 0) -> pd.DataFrame:
    """Every curve of a run, with 95% bands from a bootstrap over subjects.

    Args:
        tables: `examples`, and the tables from `analyse` and `run_experiment`.
        seed: Chooses the resamples.

    Returns:
        One line for each data set, position, measure, series, layer and, where it applies, `x`
        (a bin or a head), with `value`, `low`, `high` and the number of rows `n`. A group with no
        members at a layer has NaN and `n` 0. A measure that was not run has no lines.
    """
    if not isinstance(tables, Mapping) or "examples" not in tables:
        raise AnchorlensError('summarize takes a dict: {"examples": examples, **analysis.tables}.')
    if len(tables.get("effects", ())) and not len(tables.get("layers", ())):
        raise AnchorlensError(
            "The table layers is missing. Pass all of analysis.tables; a finished study already "
            "has its study.summary."
        )
    parts = []
    for dataset, rows in each_rows(tables, seed):
        sections = SECTIONS if rows.position == DEFAULT_POSITION else SECTIONS[:2]
        lines = pd.concat(chain.from_iterable(section(rows) for section in sections))
        parts.append(lines.assign(dataset=dataset, position=rows.position))
    return pd.concat(parts, ignore_index=True)[COLUMNS] if parts else pd.DataFrame(columns=COLUMNS)


def _knockout(rows: Rows) -> Lines:
    layer = np.array([rows.layer], float)
    chosen = stats.Interval(layer, layer, layer, np.array([len(rows.examples)]))
    yield lines_of("chosen_layer", "probe", chosen).assign(layer=rows.layer)
    for series, scores in zip(("untouched", "frozen"), rows.knockout, strict=True):
        yield from rows.auroc("probe_auroc", series, scores, rows.column("correct"))
    change, control = delta_p(*rows.knockout), delta_p(*rows.effect("random_knockout"))
    yield from rows.means("knockout", change, rows.pathways())
    yield from rows.means("random_knockout", control, rows.pathways())
    yield from _contrast(rows, "knockout_over_random", np.abs(change) - np.abs(control))
    yield from _density(rows, "knockout_distribution", rows.delta_bins(), DELTA_BINS)


def _groups(rows: Rows) -> Lines:
    """Who is in each pathway."""
    everyone = rows.pathways()[ALL]
    for series, inside in rows.pathways().items():
        if series != ALL:
            yield from rows.percents("share", inside, {series: everyone})
    yield from rows.percents("verdict", verdict(rows.knockout[0]), rows.pathways())
    yield from rows.percents("share_by_verdict", rows.q_anchored, rows.verdicts())
    for measure, values in {"accuracy": rows.column("correct"), "idk": rows.column("idk")}.items():
        yield from rows.percents(measure, values, rows.pathways())
        yield from rows.gaps(measure, 100 * values)
    for lines in rows.means("popularity", _log_popularity(rows), rows.pathways()):
        logs = lines[["value", "low", "high"]]
        yield lines.assign(**(np.sign(logs) * (10 ** logs.abs() - 1)))


def _interventions(rows: Rows) -> Lines:
    alone = delta_p(*rows.effect("answer_only"))
    yield from rows.means("answer_only", alone, rows.pathways())
    yield from rows.gaps("answer_only", alone)
    yield from rows.gaps("popularity", _log_popularity(rows))
    parts = ("subject", "relation", "both", "random")
    flips = {part: _flips(*rows.effect(f"patch_{part}")) for part in parts}
    for part in parts:
        yield from rows.percents(f"patch_{part}", flips[part], rows.pathways())
    yield from rows.gaps("patch_both", 100 * flips["both"])
    yield from _contrast(rows, "patch_over_random", 100 * (flips["both"] - flips["random"]))


def _saliency(rows: Rows) -> Lines:
    for target in ("answer", "later"):
        total = rows.array("saliency", "value", target=target).sum(1)
        logs = np.log10(np.maximum(total, 1e-12))
        if has_values(logs):
            yield from _density(rows, f"saliency_{target}", *_smooth_bins(logs))


def _sweeps(rows: Rows) -> Lines:
    groups = rows.chosen_pathways()
    yield from rows.means("window", delta_p(*rows.effect("window", "sweeps")), groups)
    for head in rows.tables["sweeps"]["head"].dropna().unique():
        change = delta_p(*rows.effect("heads", "sweeps", head=head))
        for lines in rows.means("heads", change, {ALL: groups[ALL]}):
            yield lines.assign(x=float(head))


def _probe_checks(rows: Rows) -> Lines:
    correct, (before, after) = rows.column("correct"), rows.knockout
    for name in ("refitted", "question_only", "answer_length", "shuffled"):
        yield from rows.auroc("probe_auroc", name, rows.check(name), correct)
    for name in ("refitted", "question_only"):
        yield from rows.auroc("contrast", f"probe_over_{name}", before, correct, rows.check(name))
    yield from rows.auroc(
        "contrast", "refitted_over_frozen", rows.check("refitted"), correct, after
    )
    aware, score = rows.check("self_awareness"), rows.check("score_alone")
    yield from rows.auroc("self_awareness", "probe", aware, rows.q_anchored)
    yield from rows.auroc("self_awareness", "score_alone", score, rows.q_anchored)
    yield from rows.auroc("contrast", "awareness_over_score", aware, rows.q_anchored, score)


def _dependence(rows: Rows) -> Lines:
    lost = rows.check("dependence")
    if has_values(lost):
        yield from rows.means("dependence", 100 * lost, rows.verdicts())
        yield from rows.percents("dependence_share", lost > 0.5, rows.verdicts())
        groups = rows.pathways(lost > 0.5)
        yield from rows.percents("dependence_accuracy", rows.column("correct"), groups)
        yield from rows.percents("dependence_idk", rows.column("idk"), groups)


def _stability(rows: Rows) -> Lines:
    kept = (rows.q_anchored == np.roll(rows.q_anchored, 1, axis=1)).astype(float)
    kept[:, 0] = np.nan
    yield from rows.percents("stability_layers", kept, rows.pathways())
    yield from rows.means("stability_seeds", 100 * rows.check("same_pathway"), rows.pathways())


SECTIONS = (
    *(_knockout, _groups),  # at every position
    *(_interventions, _saliency, _sweeps, _probe_checks, _dependence, _stability),
)


def _flips(before: Grid, after: Grid) -> Grid:
    absent = np.isnan(before + after)
    return np.where(absent, np.nan, flipped(*np.where(absent, 0, [before, after])))


def _contrast(rows: Rows, series: str, difference: Grid) -> Lines:
    return rows.means("contrast", difference, {series: rows.pathways()[ALL]})


def _log_popularity(rows: Rows) -> Grid:
    # Popularity spans orders of magnitude, so a plain mean would report its few largest values.
    popularity = rows.column("popularity")
    return np.sign(popularity) * np.log10(1 + np.abs(popularity))


def _density(
    rows: Rows, measure: str, mass: Shaped[np.ndarray, "example bin"], bins: np.ndarray
) -> Lines:
    """Percent of all rows in each bin at the chosen layer, so the pathways add up to the whole."""
    groups = rows.chosen_pathways()
    estimate = stats.bootstrap_share if mass.dtype == bool else stats.bootstrap_mean
    for series, inside in groups.items():
        for lines in rows.means(measure, mass * inside, {series: groups[ALL]}, estimate, 100):
            members = int((inside[:, 0] & ~np.isnan(mass[:, 0])).sum())
            empty = {} if members else dict.fromkeys(("value", "low", "high"), np.nan)
            yield lines.assign(layer=rows.layer, x=bins.astype(float), n=members, **empty)


def _smooth_bins(
    values: Float[np.ndarray, " example"],
) -> tuple[Float[np.ndarray, "example bin"], Float[np.ndarray, " bin"]]:
    """Spread each value over a grid with a Gaussian kernel, as wide as Silverman's rule says."""
    known = values[~np.isnan(values)]
    span = max(np.ptp(known), 1e-3)
    width = max(0.9 * known.std() * len(known) ** -0.2, span / SALIENCY_BINS)
    bins = np.linspace(known.min() - 2 * width, known.max() + 2 * width, SALIENCY_BINS)
    mass = np.exp(-0.5 * ((values[:, None] - bins) / width) ** 2)
    return mass / mass.sum(1, keepdims=True), bins
