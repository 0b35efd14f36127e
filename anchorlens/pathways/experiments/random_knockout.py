"""The control for the knockout: the same edit on other tokens of the question."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from anchorlens import Anchor, Batch, Knockout, read
from anchorlens.drawing.style import Stroke
from anchorlens.models import Model
from anchorlens.pathways import style
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.claims import SMALLEST_DELTA, Judgement, claim
from anchorlens.pathways.definition import Experiment, Sample
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.measures import ALL, Q_ANCHORED
from anchorlens.pathways.positions import DEFAULT_POSITION, EXACT_QUESTION
from anchorlens.pathways.tables import Tables
from anchorlens.tokens.splicing import starts_with_a_mark


def other_tokens(batch: Batch) -> Bool[Tensor, "batch pos"]:
    """The tokens of the question that are not exact ones, and hold no mark of the template."""
    shared = torch.tensor(starts_with_a_mark(batch, "question"))
    first = batch.mask(Anchor("question").first, allow_empty=True)
    others = batch.mask(Anchor("question") & ~EXACT_QUESTION, allow_empty=True)
    return others & ~(first & shared[:, None])


def random_tokens(batch: Batch, seed: int = 0) -> Bool[Tensor, "batch pos"]:
    """Draw the tokens of the random control.

    Args:
        batch: Rows with `question` and `exact_question` anchors.
        seed: Together with a row's own tokens it fixes the draw, so other rows have no effect.

    Returns:
        A mask with as many other tokens of each question as it has exact ones, or all of them if
        there are fewer.

    Example:
        >>> al.pathways.random_tokens(batch).sum(1).tolist()
        [2, 2, 3]
    """
    others, counts = other_tokens(batch), batch.mask(EXACT_QUESTION).sum(1).tolist()
    chosen = torch.zeros_like(others)
    for row, row_seed in enumerate(batch.seeds(seed)):
        places = np.random.default_rng(row_seed).permutation(others[row].nonzero()[:, 0].tolist())
        chosen[row, places[: counts[row]].tolist()] = True
    return chosen


def random_knockout(
    model: Model, batch: Batch, readout: Any, *, seed: int = 0, renormalize: bool = True
) -> Any:
    """Read the model under the control for `knockout`: the same edit on `random_tokens`.

    Args:
        model: The model.
        batch: Rows with `question` and `exact_question` anchors.
        readout: Usually `Probes`. A dict of readouts is answered from one pass.
        seed: Chooses the tokens.
        renormalize: Whether to mask before the softmax, as in `Knockout`.

    Returns:
        What `read` returns for the readout.

    Raises:
        AnchorlensError: If a question has no tokens besides its exact ones.

    Example:
        >>> al.pathways.random_knockout(model, batch, al.LogProb("answer")).shape
        torch.Size([3])
    """
    batch = batch.with_anchors(random=random_tokens(batch, seed))
    return read(model, batch, readout, edit=Knockout("random", renormalize=renormalize))


def run(sample: Sample) -> Iterator[Tables]:
    able = other_tokens(sample.batch).any(1).numpy()
    yield sample.skipped("random_knockout", ~able, "no other tokens in the question")
    if able.any():
        sample = sample.only(able)
        found = random_knockout(
            sample.model, sample.batch, sample.analysis.probes, seed=sample.seed
        )
        for position, after in found.items():
            stored = sample.effects("random_knockout", after, position)
            if position == DEFAULT_POSITION:  # The table of positions holds that one too.
                stored["positions"] = stored["effects"]
            yield stored


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    control = rows.effect("random_knockout", "random knockout")
    yield from rows.means("random_knockout", control.delta, rows.pathways(), control)
    excess = np.abs(rows.knockout.delta) - np.abs(control.delta)
    yield from rows.means("contrast", excess, {"knockout_over_random": rows.everyone})


@claim(
    "The exact question tokens matter more than others.",
    "random_knockout",
    topic="the random control",
)
def judge(at: LayerSummary) -> Judgement:
    excess = at("contrast", "knockout_over_random")
    return Judgement(
        f"For Q-Anchored rows ΔP is {at('random_knockout', Q_ANCHORED):+.0f} when random question "
        f"tokens are knocked out, against {at('knockout', Q_ANCHORED):+.0f} for the exact ones.",
        "Those rows were chosen by the exact knockout. Over all rows, its |ΔP| minus the "
        f"control's is {excess.full('+.1f')}.",
        excess.above(0, SMALLEST_DELTA),
        [excess],
    )


EXPERIMENT = Experiment(
    run=run,
    passes=lambda n_layers, n_heads: 1,
    curves=curves,
    every_position=True,
    claims=[judge],
    figures={
        "random_knockout": style.lines(
            "random_knockout",
            "ΔP under the random control",
            "The same groups, with other tokens of the question knocked out instead. The vertical "
            "scale is its own: compare the numbers, not the slopes.",
            style.DELTA_AXIS,
            style.MAIN,
        ),
        "ungrouped": style.lines(
            {"knockout": "Exact question tokens", "random_knockout": "Random tokens"},
            "Mean ΔP without grouping",
            "Over all test rows, so that the exact knockout gains nothing from having chosen them. "
            "Rows that move in opposite directions cancel here, so read it with the distribution.",
            style.DELTA_AXIS,
            style.CHECKS,
            {ALL: Stroke("")},
        ),
    },
)
