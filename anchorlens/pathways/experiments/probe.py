"""The probe itself: how well each layer's activations tell right answers from wrong ones."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from torch import Tensor

from anchorlens import Activations, Anchor, Batch, read, stats
from anchorlens.drawing.style import Stroke
from anchorlens.models import Model
from anchorlens.pathways import style
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.claims import SMALLEST_AUROC, Judgement, claim
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows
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
    yield from rows.aurocs("probe_auroc", "untouched", rows.knockout.before, rows.column("correct"))


@claim("A linear probe tells right answers from wrong ones.", "probe_auroc")
def judge(at: LayerSummary) -> Judgement:
    auroc = at("probe_auroc", "untouched")
    question, length, shuffled = baselines = [
        at("probe_auroc", name) for name in ("question_only", "answer_length", "shuffled")
    ]
    return Judgement(
        f"At layer {at.layer} the probe tells right from wrong with AUROC {auroc.full('.2f')}.",
        f"The question alone gives {question:.2f}, the response's length {length:.2f} and "
        f"shuffled labels {shuffled:.2f}.",
        auroc.above(0.5, SMALLEST_AUROC),
        baselines,
    )


EXPERIMENT = Experiment(
    curves=curves,
    every_position=True,
    claims=[judge],
    figures={
        "probe_auroc": style.lines(
            "probe_auroc",
            "Probe AUROC",
            "How well a linear probe on each layer tells right answers from wrong. Chance is 0.5.",
            style.AUROC_AXIS,
            style.MAIN,
            {"untouched": Stroke("")},
        )
    },
)
