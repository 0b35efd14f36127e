"""Hallucination detectors: one to use, and the comparison that puts it beside the others."""

from anchorlens.detect.comparison import Comparison, compare, transfer
from anchorlens.detect.detector import Detector
from anchorlens.detect.evidence import Evidence
from anchorlens.detect.features import collect
from anchorlens.detect.provenance import Provenance
from anchorlens.detect.reweighting import reweight
from anchorlens.detect.risk import Abstention, abstention, calibration_error
from anchorlens.detect.scorer import Scorer

__all__ = [
    "Abstention",
    "Comparison",
    "Detector",
    "Evidence",
    "Provenance",
    "Scorer",
    "abstention",
    "calibration_error",
    "collect",
    "compare",
    "reweight",
    "transfer",
]
