"""Readouts say what is measured."""

from anchorlens.readouts.activations import Activations, Probes
from anchorlens.readouts.attention import Attention
from anchorlens.readouts.base import LOGITS, Reading, Readout
from anchorlens.readouts.lens import LogitLens
from anchorlens.readouts.logits import KL, LogitDiff, LogProb, TokenScores
from anchorlens.readouts.metric import Metric, ReadoutLike, as_readout

__all__ = [
    "KL",
    "LOGITS",
    "Activations",
    "Attention",
    "LogProb",
    "LogitDiff",
    "LogitLens",
    "Metric",
    "Probes",
    "Reading",
    "Readout",
    "ReadoutLike",
    "TokenScores",
    "as_readout",
]
