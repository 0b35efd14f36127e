"""The knockout of the exact question tokens, which gives each row its pathway."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from anchorlens import Batch, Knockout, read
from anchorlens.drawing.lines import Histogram, Scale
from anchorlens.models import Model
from anchorlens.pathways import style
from anchorlens.pathways.bands import (
    EXPLAINED,
    FAILED,
    HELD,
    INCONCLUSIVE,
    Decision,
    LayerSummary,
    all_of,
)
from anchorlens.pathways.claims import Judgement, claim
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.experiments.verdict import beyond_verdict
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.measures import A_ANCHORED, Q_ANCHORED
from anchorlens.pathways.positions import EXACT_QUESTION, POSITIONS, names, position

#: The centres of the histogram's bins. A verdict has at least 50%, so ΔP is at most +50.
DELTA_BINS = np.arange(-100, 51, 10)
#: What the claim means by "far" and "little", in points of ΔP.
FAR, LITTLE = 30, 15
_BESIDE_VERDICT = {
    FAILED: " The flips mostly follow the probe's first verdict.",
    INCONCLUSIVE: " The flips may only follow the probe's first verdict.",
}


def knockout(model: Model, batch: Batch, readout: Any, *, renormalize: bool = True) -> Any:
    """Read the model while no other token attends to the exact question tokens.

    The edit is in every layer. A probe at layer k cannot see later layers, so column k of its
    result is that of a knockout in layers 0 to k.

    Args:
        model: The model.
        batch: Rows with an `exact_question` anchor.
        readout: Usually `Probes`. A dict of readouts is answered from one pass.
        renormalize: Whether to mask before the softmax, as in `Knockout`.

    Returns:
        What `read` returns for the readout.

    Example:
        >>> answer = al.LogProb("answer")
        >>> (al.pathways.knockout(model, batch, answer) < al.read(model, batch, answer)).tolist()
        [True, True, True]
    """
    return read(model, batch, readout, edit=Knockout(EXACT_QUESTION, renormalize=renormalize))


def read_knockout(
    model: Model, batch: Batch, positions: Iterable[str] = POSITIONS
) -> dict[str, Float[Tensor, "example layer d_model"]]:
    """Read the activations that the probes are applied to under `knockout`, in one pass.

    Args:
        model: The model.
        batch: Questions with their responses.
        positions: Names from `POSITIONS`.

    Returns:
        The activations at each position, named `knockout/<position>`.

    Example:
        >>> list(al.pathways.read_knockout(model, batch, ["mlp_out/answer"]))
        ['knockout/mlp_out/answer']
    """
    readouts = {f"knockout/{name}": position(name) for name in names(positions, "positions")}
    return knockout(model, batch, readouts)


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    pathways, delta = rows.pathways(), rows.knockout.delta
    yield from rows.aurocs("probe_auroc", "frozen", rows.knockout.after, rows.column("correct"))
    yield from rows.means("knockout", delta, pathways)
    nearest_bin = np.abs(delta[:, [rows.layer]] - DELTA_BINS).argmin(1)
    in_bin = np.eye(len(DELTA_BINS), dtype=bool)[nearest_bin]
    yield from rows.densities("knockout_distribution", in_bin, DELTA_BINS)
    for name in (Q_ANCHORED, A_ANCHORED):
        yield from rows.percents("share", pathways[name], {name: rows.everyone})


@claim(
    "Knockout moves Q-Anchored rows far, and A-Anchored rows little.",
    "knockout",
    topic="the knockout",
)
def judge(at: LayerSummary) -> Judgement:
    (q, a), ungrouped = at.pair("knockout"), at("knockout")
    peaks = "two peaks" if at.has_two_peaks("knockout_distribution") else "no clear second peak"
    beyond = beyond_verdict(at)
    pattern = all_of(q.below(-FAR), a.above(-LITTLE), a.below(LITTLE))
    checked = Decision(EXPLAINED) if beyond.status == FAILED else beyond
    return Judgement(
        f"Knockout flips {at('share', Q_ANCHORED):.0f}% of verdicts. ΔP is {q:+.0f} points for "
        f"those Q-Anchored rows and {a:+.0f} for the A-Anchored rest.",
        "Groups defined by a flip must differ in ΔP. "
        f"Ungrouped, ΔP is {ungrouped.full('+.0f')} and its distribution has {peaks}."
        + _BESIDE_VERDICT.get(beyond.status, ""),
        checked if pattern.status == HELD else pattern,
        [ungrouped],
    )


EXPERIMENT = Experiment(
    curves=curves,
    every_position=True,
    claims=[judge],
    figures={
        "share": style.lines(
            "share",
            "Size of each pathway",
            "A row is Q-Anchored at a layer if knocking out attention to the exact question tokens "
            "flips that layer's verdict, and A-Anchored if it does not.",
            style.percent_axis("Test rows"),
            style.MAIN,
        ),
        "knockout": style.lines(
            "knockout",
            "ΔP under knockout",
            "The change in the probability of the probe's first verdict. The groups are defined by "
            "a flip, so part of their gap is built in: see the ungrouped distribution.",
            style.DELTA_AXIS,
            style.MAIN,
        ),
        "knockout_distribution": Histogram(
            "ΔP before grouping",
            "All test rows at the chosen layer. Two peaks point to two kinds of row; one peak with "
            "a tail means that the flip cuts a single population in two.",
            style.CHECKS,
            {"knockout_distribution": ""},
            Scale("Test rows (%)"),
            style.BY_PATHWAY,
            x=Scale("ΔP (points)", ".0f"),
        ),
    },
)
