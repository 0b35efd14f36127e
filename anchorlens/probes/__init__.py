"""Linear probes for all layers at once.

`fit_probes` fits a logistic regression at each layer. `cross_fit` also keeps the probes of each
cross-validation fold, so that no row is scored by a probe that was trained on it.
"""

from anchorlens.probes.fit import CrossFit, cross_fit, fit_probes
from anchorlens.probes.folds import MIN_CLASS
from anchorlens.probes.stored import Stored, apply_probes

__all__ = ["MIN_CLASS", "CrossFit", "Stored", "apply_probes", "cross_fit", "fit_probes"]
