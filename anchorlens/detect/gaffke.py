"""Gaffke's test that independent values with a known upper bound have a mean below zero.

It is a Bayesian bootstrap with one more observation, placed at the bound. For values that take
only the bound and one other number, it is the exact binomial test.
"""

import numpy as np
from jaxtyping import Float, Inexact

# The nodes of the integral in `p_value`. They give the binomial tail to six digits.
_STEP = 0.1
_NODES = (np.arange(120) + 0.5) * _STEP
# Where to look for the saddle point: from 1 down to 0, densest at the ends. Any crossing point
# gives the same integral, so a rough search is enough.
_CROSSINGS = 1 / (1 + np.exp(np.linspace(-10, 10, 100)))
# The path is a hyperbola with this slope. Leaning to the right damps its oscillating tail.
_PATH_SLOPE = 3


def p_value(values: Float[np.ndarray, " value"], bound: float) -> float:
    """The chance that a sum of `values` and `bound`, with standard exponential weights, is >= 0.

    The chance comes from inverting the sum's moment-generating function. Sampling the weights
    would add noise, and could not resolve the small levels at which thresholds are tested.
    """
    terms, counts = np.unique(np.append(values, bound) / bound, return_counts=True)
    if terms @ counts >= 0:
        return 1.0  # The chance is about a half or more, and the integral would oscillate.

    def log_integrand(s: Inexact[np.ndarray, " s"]) -> Inexact[np.ndarray, " s"]:
        return -np.log(1 - np.outer(s, terms)) @ counts - np.log(s)

    # Any upward path that crosses the real axis between 0 and 1 gives the same integral. It is
    # smoothest through the saddle point.
    saddle = _CROSSINGS[log_integrand(_CROSSINGS).argmin()]
    width = ((terms / (1 - saddle * terms)) ** 2 @ counts + saddle**-2) ** -0.5
    path = saddle + width * ((np.cosh(_NODES) - 1) / _PATH_SLOPE + 1j * np.sinh(_NODES))
    steps = width * (np.sinh(_NODES) / _PATH_SLOPE + 1j * np.cosh(_NODES)) * _STEP
    return float((np.exp(log_integrand(path)) @ steps).imag / np.pi)
