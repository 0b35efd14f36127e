"""Probes that are fitted to shuffled labels, which show how far a probe can get by chance."""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.probes.solver import LogisticSolver
from anchorlens.probes.stored import Stored, layer_chunks
from anchorlens.probes.training import CROSS_VALIDATION_RANK, standardise

# Only the ranking of rows is used, and that settles long before the weights do.
TOLERANCE = 1e-3


@torch.no_grad()
def shuffled_directions(
    activations: Stored,
    rows: Int[np.ndarray, " row"],
    labels: Bool[np.ndarray, "shuffle row"],
    l2: Float[Tensor, " layer"],
) -> Float[Tensor, "shuffle layer d"]:
    """Fit a probe on `rows` to each set of `labels`, and return its weights on raw activations."""
    targets, weights = torch.tensor(labels, dtype=torch.float32), []
    for layers, values in layer_chunks(activations, rows):
        features, _, scale = standardise(values, layers.start)
        solver = LogisticSolver(
            features, targets.expand(len(values), -1, -1), CROSS_VALIDATION_RANK
        )
        weight, _ = solver.solve(torch.ones_like(targets), l2[layers, None, None], TOLERANCE)
        weights.append(weight / scale)
    return torch.cat(weights).transpose(0, 1)
