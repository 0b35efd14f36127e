"""Which heads carry the question to the probe: the knockout in one head at a time."""

from collections.abc import Iterator
from dataclasses import replace

from anchorlens import Batch, EffectCurve, Knockout, Probes, each_head, sweep
from anchorlens.drawing.lines import HeadMap
from anchorlens.models import Model
from anchorlens.pathways import style
from anchorlens.pathways.definition import Experiment, Sample
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.measures import ALL
from anchorlens.pathways.positions import EXACT_QUESTION
from anchorlens.pathways.tables import Tables, where


def head_sweep(model: Model, batch: Batch, probes: Probes, layer: int) -> EffectCurve:
    """Apply the knockout in one head at a time, and read one probe.

    Args:
        model: The model.
        batch: Questions with their responses.
        probes: A probe for each layer.
        layer: The layer whose probe is read.

    Returns:
        That probe's P(correct) for each row, layer and head.

    Example:
        >>> probes = al.pathways.probes_at("mlp_out/answer", torch.randn(12, 768), torch.zeros(12))
        >>> al.pathways.head_sweep(model, batch, probes, layer=2).effect.shape
        torch.Size([3, 12, 12])
    """
    return sweep(model, batch, Knockout(EXACT_QUESTION), probes.at(layer), each_head())


def run(sample: Sample) -> Iterator[Tables]:
    curve = head_sweep(sample.model, sample.batch, sample.probes, sample.analysis.layer)
    yield sample.sweep("heads", curve)


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    for head in where(rows.tables["sweeps"], experiment="heads")["head"].unique():
        effect = rows.sweep("heads", "knockout in this head", head=head)
        for curve in rows.means("heads", effect.delta, {ALL: rows.everyone}, effect):
            yield replace(curve, x=float(head))


EXPERIMENT = Experiment(
    run=run,
    sample=16,
    passes=lambda n_layers, n_heads: n_heads * n_layers / 8,  # As `window`, for each head.
    curves=curves,
    figures={
        "heads": HeadMap(
            "Which heads carry the question",
            "Knockout in one head at a time, read by the probe of the chosen layer. Without a "
            "blue head the verdict weakens, and without a red one it hardens. Heads above that "
            "layer cannot reach it.",
            style.EXPERIMENTS,
            "heads",
            style.DELTA_AXIS.title,
        )
    },
)
