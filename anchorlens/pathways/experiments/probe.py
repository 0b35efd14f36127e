"""The probe itself: how well each layer's activations tell right answers from wrong ones."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np
from jaxtyping import Float
from torch import Tensor

from anchorlens import Activations, Anchor, Batch, read, stats
from anchorlens.drawing.style import DOTS, GREY, Stroke
from anchorlens.models import Model
from anchorlens.pathways import style
from anchorlens.pathways.bands import FAILED, LayerSummary
from anchorlens.pathways.chance import permutation_test
from anchorlens.pathways.claims import (
    SMALLEST_AUROC,
    Judgement,
    claim,
    explained_if,
    probe_beats_chance,
)
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.experiments.baselines import BASELINES
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.measures import ALL
from anchorlens.pathways.positions import POSITIONS, names, position


def read_untouched(
    model: Model, batch: Batch, positions: Iterable[str] = POSITIONS
) -> dict[str, Float[Tensor, "example layer d_model"]]:
    """Read the activations that the probes are fitted on, in one pass.

    Args:
        model: The model.
        batch: Questions with their responses.
        positions: Names from `POSITIONS`.

    Returns:
        The activations at each position. `question_only` has those at the prompt's last token.

    Example:
        >>> arrays = al.pathways.read_untouched(model, batch, ["mlp_out/answer"])
        >>> {name: tuple(array.shape) for name, array in arrays.items()}
        {'mlp_out/answer': (3, 12, 768), 'question_only': (3, 12, 768)}
    """
    readouts = {name: position(name) for name in names(positions, "positions")}
    # A thought lies between the prompt and the answer, and would give the answer away.
    prompt = Anchor("prompt") if "prompt" in batch.anchors else Anchor("answer").before
    return read(model, batch, {**readouts, "question_only": Activations("mlp_out", prompt.last)})


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    layer = np.array([rows.layer], float)
    point = stats.Interval(layer, layer, layer, np.array([len(rows.examples)]))
    chosen = rows.curve("chosen_layer", "probe", lambda: point, rows.everyone)
    yield replace(chosen, layer=rows.layer)
    scores, correct = rows.knockout.before, rows.column("correct")
    yield from rows.aurocs("probe_auroc", "untouched", scores, correct)
    test = cache(partial(permutation_test, scores, correct[:, 0] == 1, rows.subjects, rows.seed))

    def p_value() -> stats.Interval:
        no_band = np.full(rows.n_layers, np.nan)
        return stats.Interval(test().p, no_band, no_band, test().chance.n)

    yield rows.curve("probe_auroc", "chance", lambda: test().chance, rows.everyone)
    yield rows.curve("permutation_p", ALL, p_value, rows.everyone)


@claim(
    "A linear probe tells right answers from wrong ones.",
    "probe_auroc",
    topic="the probe",
    needs_probe=False,
)
def judge(at: LayerSummary) -> Judgement:
    auroc, chance = at("probe_auroc", "untouched"), at("probe_auroc", "chance")
    checks = []
    if chance.is_known:
        checks.append(
            f"Permuted grades give {chance.low:.2f} to {chance.high:.2f} "
            f"(p = {at('permutation_p'):.1g})."
        )
    measured = [name for name in BASELINES if at("probe_auroc", name).is_known]
    if measured:
        figures = (f"{BASELINES[name]} {at('probe_auroc', name):.2f}" for name in measured)
        checks.append(f"Baselines: {', '.join(figures)}.")
    leads = [at("contrast", f"probe_over_{name}") for name in measured]
    matched = any(
        lead.value <= 0 or lead.above(0, SMALLEST_AUROC).status == FAILED for lead in leads
    )
    if matched:
        checks.append("A baseline does as well as the probe.")
    return Judgement(
        f"At layer {at.layer} the probe tells right from wrong with AUROC {auroc.full('.2f')}.",
        " ".join(checks),
        explained_if(matched, probe_beats_chance(at)),
    )


EXPERIMENT = Experiment(
    curves=curves,
    every_position=True,
    claims=[judge],
    figures={
        "probe_auroc": style.lines(
            "probe_auroc",
            "Probe AUROC",
            "How well a linear probe on each layer tells right answers from wrong. The band of "
            "chance holds 95% of the results with permuted grades.",
            style.AUROC_AXIS,
            style.MAIN,
            {"untouched": Stroke("probe"), "chance": Stroke("chance", DOTS, "diamond", GREY)},
        )
    },
)
