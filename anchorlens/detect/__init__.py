"""Hallucination detectors: one to use, and a comparison of it with other methods.

`Detector` fits, saves and applies the methods named `default` and `one_pass`. `abstention` turns
its scores into a threshold with a guaranteed error rate. To compare methods, read activations with
`collect`, put them in an `Evidence`, and call `compare`.
"""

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
