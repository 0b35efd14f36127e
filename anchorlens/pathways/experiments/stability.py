"""A check on the pathways: a row's pathway may be an accident of one probe."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from anchorlens.pathways import style
from anchorlens.pathways.bands import LayerSummary, all_of
from anchorlens.pathways.claims import Judgement, claim
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.measures import flipped
from anchorlens.pathways.probing import ProbeData
from anchorlens.pathways.split import hash_uniform
from anchorlens.probes.folds import can_fit

#: How many further splits are tried. Each costs one more fit of the probes.
OTHER_SEEDS = 2
#: The claim holds if over this percentage of each pathway's rows stay in it.
STABLE_ABOVE = 75


def check(data: ProbeData) -> Iterator[tuple[str, ArrayLike]]:
    """How often a row keeps its pathway when the subjects are split into train and test anew."""
    groups, same = data.examples["group"], []
    for seed in range(data.seed + 1, data.seed + 1 + OTHER_SEEDS):
        train = hash_uniform(groups, f"split {seed}") >= (~data.train).mean()
        if can_fit(data.correct[train], groups[train]):
            probe = data.fit(data.runs[0], data.correct, rows=train, seed=seed, l2=data.probe.l2)
            runs = map(data.for_verdicts(probe).predict, data.runs)
            same.append(flipped(*runs) == flipped(*data.p_correct))
    if same:
        yield "same_pathway", np.mean(same, 0)


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    as_one_lower = (rows.q_anchored == np.roll(rows.q_anchored, 1, axis=1)).astype(float)
    as_one_lower[:, 0] = np.nan
    yield from rows.percents("stability_layers", as_one_lower, rows.pathways())
    yield from rows.means("stability_seeds", 100 * rows.check("same_pathway"), rows.pathways())


@claim("A row keeps its pathway under another seed.", "stability_seeds", "stability", source="ours")
def judge(at: LayerSummary) -> Judgement:
    q, a = at.pair("stability_seeds")
    (q_lower, a_lower), (q_chance, a_chance) = at.pair("stability_layers"), at.pair("share")
    return Judgement(
        f"Under another seed, {q:.0f}% of Q-Anchored and {a:.0f}% of A-Anchored rows keep their "
        "pathway.",
        f"One layer lower, {q_lower:.0f}% and {a_lower:.0f}% have the same pathway. By chance "
        f"{q_chance:.0f}% and {a_chance:.0f}% would.",
        all_of(q.above(STABLE_ABOVE), a.above(STABLE_ABOVE)),
        [q_lower, a_lower, q_chance, a_chance],
    )


EXPERIMENT = Experiment(
    check=check,
    curves=curves,
    claims=[judge],
    figures={
        "stability": style.lines(
            {"stability_layers": "Across layers", "stability_seeds": "Across seeds"},
            "Stability of the pathways",
            "The share of each pathway's rows that are in it one layer lower too, and under probes "
            "fitted with another seed.",
            style.percent_axis("Same pathway"),
            style.CHECKS,
        )
    },
)
