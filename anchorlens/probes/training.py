"""Training the probes, a few layers at a time.

1. Standardise the activations of the training rows.
2. Cross-validate: fit every fold at every L2 strength, and keep the strength with the least
   held-out loss.
3. Fit on all the training rows, starting from the mean of the folds' probes.
4. Fold the standardisation into the weights, so that the probes read raw activations.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens.arguments import number
from anchorlens.arrays import as_array, as_booleans, as_numbers, require_same_order
from anchorlens.engine import settings
from anchorlens.errors import AnchorlensError
from anchorlens.probes.folds import assign_folds, can_fit, group_codes, require_both_classes
from anchorlens.probes.solver import LogisticSolver, WeightAndBias
from anchorlens.probes.stored import Stored, layer_chunks, row_indices

# The default L2 strengths, as multiples of the width d. A standardised row's squared length is d,
# so one grid suits every width.
STRENGTHS = (1 / 64, 1 / 16, 1 / 4, 1.0, 4.0, 16.0)
# The rank of the preconditioner. A higher one pays for itself only when many regressions share it.
SINGLE_FIT_RANK, CROSS_VALIDATION_RANK = 16, 32
# Strengths are ranked at a tolerance this many times looser, which takes half the steps.
RANKING_SLACK = 10
# A feature whose deviation is below this share of its mean varies only by rounding. Standardising
# would turn it into noise, so it gets no weight.
MIN_RELATIVE_DEVIATION = 1e-5
# Variances are summed over this many rows at a time, so that the squares stay in the CPU's cache.
VARIANCE_BLOCK_ROWS = 64

Strength = float | Sequence[float] | np.ndarray | Tensor | None
# Weights, biases, chosen strengths and out-of-fold logits. Along `probe` come the probes of the
# folds, and then the probe of all rows.
LayerFits = tuple[
    Float[Tensor, "layer probe d"],
    Float[Tensor, "layer probe"],
    Float[Tensor, " layer"],
    Float[Tensor, "layer held_out_row"],
]


class ProbeTrainer:
    """Checks the arguments of `fit_probes`, and fits probes on the training rows that they name."""

    def __init__(
        self,
        activations: Stored,
        labels: ArrayLike,
        groups: ArrayLike | None,
        rows: ArrayLike | None,
        l2: Strength,
        folds: int,
        seed: int,
    ) -> None:
        require_same_order(labels=labels, groups=groups, rows=rows)
        self.activations, self.rows = activations, row_indices(activations, rows)
        examples, layers, width = activations.shape
        given = as_array(labels, "labels")
        if given.shape not in ((examples,), (examples, layers)):
            raise AnchorlensError(
                f"Labels must have the shape [{examples}] or [{examples}, {layers}] "
                f"to match the activations, not {list(given.shape)}."
            )
        truth = as_booleans(given[self.rows], "Every label of a training row")
        group = group_codes(groups, examples)[self.rows]
        if truth.ndim == 1 or not len(truth):
            require_both_classes(truth, group)
        by_layer = truth.reshape(len(truth), -1).T
        self.labels = torch.tensor(by_layer, dtype=torch.float32).expand(layers, -1)
        self.fittable = torch.tensor([can_fit(each, group) for each in by_layer]).expand(layers)
        self.fold = torch.from_numpy(assign_folds(truth, group, folds, seed))
        self.strengths = _candidate_strengths(l2, layers, width)

    @torch.no_grad()
    def fit(
        self, tolerance: float, device: torch.device | str | None, *, cross_validate: bool
    ) -> LayerFits:
        """Fit every layer. Without `cross_validate` there are no probes of folds and no logits."""
        if not number(tolerance, "tolerance") > 0:
            raise AnchorlensError(f"The tolerance must be positive, not {tolerance}.")
        if device is None:
            device = settings.current.get().probe_device or getattr(
                self.activations, "device", "cpu"
            )
        chunks = layer_chunks(self.activations, self.rows, device)
        fits = [self._fit_chunk(*chunk, tolerance, cross_validate) for chunk in chunks]
        weight, bias, l2, logits = map(torch.cat, zip(*fits, strict=True))
        for result in (weight, bias, logits):
            result[~self.fittable] = torch.nan
        return weight, bias, l2, logits

    def _fit_chunk(
        self,
        layers: slice,
        values: Float[Tensor, "layer row d"],
        tolerance: float,
        cross_validate: bool,
    ) -> LayerFits:
        features, mean, scale = standardise(values, layers.start)
        labels, l2 = self.labels[layers, None].to(values), self.strengths[layers].to(values)
        all_rows = torch.ones_like(labels[0])
        if cross_validate:
            solver = LogisticSolver(features, labels, CROSS_VALIDATION_RANK)
            by_fold, l2, logits = _cross_validate(solver, l2, self.fold.to(l2.device), tolerance)
            start = by_fold[0].mean(1, keepdim=True), by_fold[1].mean(1, keepdim=True)
            final = solver.solve(all_rows, l2[..., None], tolerance, start)
            weight, bias = (torch.cat(pair, 1) for pair in zip(by_fold, final, strict=True))
        else:
            solver = LogisticSolver(features, labels, SINGLE_FIT_RANK)
            weight, bias = solver.solve(all_rows, l2[..., None], tolerance)
            logits = torch.empty(len(values), 0)
        weight = weight / scale
        bias = bias[..., 0] - (weight * mean).sum(-1)
        return weight.cpu(), bias.cpu(), l2[:, 0].cpu(), logits.cpu()


def _cross_validate(
    solver: LogisticSolver,
    strengths: Float[Tensor, "layer strength"],
    fold: Int[Tensor, " row"],
    tolerance: float,
) -> tuple[WeightAndBias, Float[Tensor, "layer 1"], Float[Tensor, "layer row"]]:
    """The folds' probes at the best strength, that strength, and the out-of-fold logits."""
    held_out = F.one_hot(fold).T.to(strengths)
    sizes = {"fold": len(held_out), "strength": strengths.shape[1]}
    rough = solver.solve(
        repeat(1 - held_out, "fold row -> (strength fold) row", **sizes),
        repeat(strengths, "layer strength -> layer (strength fold) 1", **sizes),
        RANKING_SLACK * tolerance,
    )
    weight, bias, logits = (
        rearrange(part, "layer (strength fold) n -> layer strength fold n", **sizes)
        for part in (*rough, solver.logits(*rough))
    )
    log_loss = F.softplus((logits * held_out).sum(-2) * (1 - 2 * solver.labels)).sum(-1)
    best = torch.arange(len(strengths), device=strengths.device), log_loss.argmin(-1)
    l2 = strengths[best][:, None]
    by_fold = solver.solve(1 - held_out, l2[..., None], tolerance, (weight[best], bias[best]))
    return by_fold, l2, (solver.logits(*by_fold) * held_out).sum(-2)


def standardise(
    values: Float[Tensor, "layer row d"], first_layer: int
) -> tuple[Float[Tensor, "layer row d"], Float[Tensor, "layer 1 d"], Float[Tensor, "layer 1 d"]]:
    """The values with mean 0 and variance 1 over rows, their mean, and their scale."""
    mean = values.mean(1, keepdim=True)
    # `values` is a transposed view. Giving `out` makes the result contiguous, for the solver.
    centred = torch.sub(values, mean, out=values.new_empty(values.shape))
    squares = [block.square().sum(1) for block in centred.split(VARIANCE_BLOCK_ROWS, 1)]
    scale = torch.sqrt(torch.stack(squares, 1).sum(1, keepdim=True) / values.shape[1])
    if len(broken := (~scale.isfinite()).nonzero()):
        raise AnchorlensError(
            f"The activations of layer {first_layer + int(broken[0, 0])} are not all finite. "
            "If the model runs in float16, use bfloat16 or float32."
        )
    scale = scale.where(scale > MIN_RELATIVE_DEVIATION * mean.abs(), torch.inf)
    return centred.div_(scale), mean, scale


def _candidate_strengths(l2: Strength, layers: int, width: int) -> Float[Tensor, "layer strength"]:
    if isinstance(l2, Tensor) and l2.ndim:
        if l2.shape != (layers,):
            raise AnchorlensError(f"A tensor `l2` needs one strength for each of {layers} layers.")
        table = l2[:, None].float()
    elif layers > 1 and getattr(l2, "shape", None) == (layers,):
        raise AnchorlensError(
            "`l2` is an array with as many entries as there are layers. Pass torch.tensor(l2) "
            "for one strength at each layer, or list(l2) for strengths to choose from."
        )
    elif isinstance(l2, str):
        raise AnchorlensError(f"`l2` must be a number, not {l2!r}. Leave it out to have it chosen.")
    else:
        grid = [width * strength for strength in STRENGTHS] if l2 is None else as_numbers(l2, "l2")
        table = torch.tensor(grid, dtype=torch.float32).reshape(1, -1).expand(layers, -1)
    if not (table.numel() and (table > 0).all() and table.isfinite().all()):
        raise AnchorlensError("Every L2 strength must be a positive, finite number.")
    return table
