"""How well known the subjects of each pathway are, if the data set has a `popularity` column."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from anchorlens import stats
from anchorlens.drawing.lines import Scale
from anchorlens.pathways import style
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.claims import Judgement, claim, judge_gap
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.positions import DEFAULT_POSITION
from anchorlens.pathways.tables import Grid

#: The smallest gap in log10 that would matter, which is a factor of 1.26.
SMALLEST_LOG_GAP = 0.1


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    # Popularity spans orders of magnitude, so a plain mean would report its few largest values.
    popularity = rows.column("popularity")
    logs = np.sign(popularity) * np.log10(1 + np.abs(popularity))
    yield from rows.means("popularity", logs, rows.pathways(), estimator=_geometric_mean)
    if rows.position == DEFAULT_POSITION:
        yield from rows.gaps("popularity", logs)


def _geometric_mean(logs: Grid, subjects: ArrayLike, seed: int) -> stats.Interval:
    mean = stats.bootstrap_mean(logs, subjects, seed)
    value, low, high = np.sign(mean[:3]) * (10 ** np.abs(mean[:3]) - 1)
    return stats.Interval(value, low, high, mean.n)


@claim("Q-Anchored subjects are more popular.", "popularity")
def judge(at: LayerSummary) -> Judgement:
    q, a = at.pair("popularity")
    return judge_gap(
        at,
        "popularity",
        f"Typical popularity is {q:,.0f} for Q-Anchored subjects and {a:,.0f} for the rest.",
        larger=True,
        smallest=SMALLEST_LOG_GAP,
        digits="+.2f",
        gap="The gap in log10",
    )


EXPERIMENT = Experiment(
    curves=curves,
    every_position=True,
    claims=[judge],
    figures={
        "popularity": style.lines(
            "popularity",
            "Popularity of the subject",
            "The geometric mean in each pathway, on a logarithmic axis.",
            Scale("Popularity", ",.4~r", settings={"type": "log", "tickformat": "~s"}),
        )
    },
)
