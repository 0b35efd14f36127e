"""Linear probes for all layers at once."""

from anchorlens.probes.chunks import Stored, apply_probes
from anchorlens.probes.fit import CrossFit, cross_fit, fit_probes
from anchorlens.probes.folds import MIN_CLASS

__all__ = ["MIN_CLASS", "CrossFit", "Stored", "apply_probes", "cross_fit", "fit_probes"]
