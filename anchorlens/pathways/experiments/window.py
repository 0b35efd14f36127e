"""Which layers carry the question to the probe: the knockout in a moving window of layers."""

from collections.abc import Iterator

from anchorlens import Batch, EffectCurve, Knockout, Probes, sweep, window
from anchorlens.models import Model
from anchorlens.pathways import style
from anchorlens.pathways.definition import Experiment, Sample
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.positions import EXACT_QUESTION
from anchorlens.pathways.tables import Tables


def window_sweep(
    model: Model, batch: Batch, probes: Probes, layer: int, width: int = 5
) -> EffectCurve:
    """Move the knockout through windows of layers, and read one probe.

    Args:
        model: The model.
        batch: Questions with their responses.
        probes: A probe for each layer.
        layer: The layer whose probe is read.
        width: The number of layers in a window.

    Returns:
        That probe's P(correct) for each row and window.

    Example:
        >>> probes = al.pathways.probes_at("mlp_out/answer", torch.randn(12, 768), torch.zeros(12))
        >>> al.pathways.window_sweep(model, batch, probes, layer=4, width=3).effect.shape
        torch.Size([3, 12])
    """
    return sweep(model, batch, Knockout(EXACT_QUESTION), probes.at(layer), window(width))


def run(sample: Sample) -> Iterator[Tables]:
    curve = window_sweep(sample.model, sample.batch, sample.probes, sample.analysis.layer)
    yield sample.sweep("window", curve)


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    effect = rows.sweep("window", "knockout in this window")
    return rows.means("window", effect.delta, rows.chosen_pathways(), effect)


EXPERIMENT = Experiment(
    run=run,
    sample=32,
    # The probe is usually near the middle. Half of the steps then run, each through a quarter of
    # the layers on average.
    passes=lambda n_layers, n_heads: n_layers / 8,
    curves=curves,
    figures={
        "window": style.lines(
            "window",
            "Which layers carry the question",
            "Knockout in a window of layers, read by the probe of the chosen layer, with that "
            "layer's pathways. Windows above the probe cannot reach it.",
            style.DELTA_AXIS,
        )
    },
)
