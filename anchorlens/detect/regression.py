"""One logistic regression on all of a detector's inputs, which starts from an earlier score.

It has far more weights than rows. Their prior is Gaussian, and is centred on the earlier score and
not on zero. A few labels therefore move that score a little, and many can replace it.

1. Standardise the inputs, and sum their Gram matrices. No other step depends on their width.
2. Find the most probable weights by Newton's method, as one coefficient for each row.
3. Estimate what each row would have scored had its subject been left out, and rescale the score so
   that those held-out scores are calibrated.
"""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.detect.features import SignedSum, View, confidence_features
from anchorlens.detect.linear import LinearScore, weighted_sum
from anchorlens.errors import AnchorlensError
from anchorlens.pathways.probing import ProbeData
from anchorlens.probes.folds import assign_folds, group_codes
from anchorlens.probes.stored import Stored, layer_chunks

# The first layers mostly tell which token is there, so this share of them is not read.
SKIPPED_DEPTH = 1 / 4
# The prior variance of the confidence features' term, as a share of that of the activations.
CONFIDENCE_SHARE = 0.1
# Prior variances, in squared logits: of the intercept, and of the calibration's slope and offset.
INTERCEPT_VARIANCE, SLOPE_VARIANCE, OFFSET_VARIANCE = 4.0, 0.05, 0.25
CALIBRATION_FOLDS = 10
# The work grows with the square of the rows. More than these are fitted in parts, and averaged.
MAX_ROWS = 4096
# Newton's method stops when no logit moves further. The limit on its steps is only a guard.
TOLERANCE, MAX_STEPS = 1e-3, 100

_Rows = Int[np.ndarray, " row"]
_Vector = Float[Tensor, " row"]
_Gram = Float[Tensor, "row row"]


def update(
    prior: LinearScore,
    data: ProbeData,
    rows: _Rows,
    views: Sequence[View],
    variance: float,
    calibrate: bool = True,
) -> LinearScore:
    """The score after seeing the labels of some `rows`.

    `variance` is how far, in squared logits, the `views` are expected to move a row from `prior`.
    """
    n_parts = ceil(len(rows) / MAX_ROWS)
    part = group_codes(data.examples["group"].iloc[rows], len(rows)) % n_parts
    parts = [rows[part == at] for at in np.unique(part)]
    fits = [_update(prior, data, some, views, variance, calibrate) for some in parts]
    return weighted_sum(fits, [len(some) / len(rows) for some in parts])


def _update(
    prior: LinearScore,
    data: ProbeData,
    rows: _Rows,
    views: Sequence[View],
    variance: float,
    calibrate: bool,
) -> LinearScore:
    table, total = data.examples.iloc[rows], sum(view.share for view in views)
    confidence = confidence_features(table)[:, None]
    inputs = [_Input(confidence, np.arange(len(rows)), variance * CONFIDENCE_SHARE)]
    for view in views:
        inputs.append(
            _Input(SignedSum(data.arrays, view.signs), rows, variance * view.share / total)
        )
    gram = sum((each.gram() for each in inputs), torch.tensor(INTERCEPT_VARIANCE))
    labels, start = (
        torch.tensor(data.correct[rows]).double(),
        prior.logits(table, data.arrays, rows),
    )
    dual = _most_probable(gram, start.double(), labels)

    weights, biases = zip(*(each.weights(dual.float()) for each in inputs), strict=True)
    by_name: dict[str, Tensor] = {}
    for view, weight in zip(views, weights[1:], strict=True):
        for name, sign in view.signs.items():
            by_name[name] = by_name.get(name, 0) + sign * weight
    change = LinearScore(
        by_name, weights[0][0], sum(biases) + INTERCEPT_VARIANCE * dual.sum().float()
    )
    fitted = weighted_sum([prior, change], [1.0, 1.0])
    if not calibrate:
        return fitted
    fold = assign_folds(data.correct[rows], table["group"], CALIBRATION_FOLDS, data.seed)
    held_out = _held_out(gram, start + gram @ dual, dual, fold)
    dual = _most_probable(
        SLOPE_VARIANCE * held_out.outer(held_out) + OFFSET_VARIANCE, held_out, labels
    )
    offset = LinearScore({}, torch.zeros_like(fitted.confidence_weight), torch.tensor(1.0))
    slope = 1 + SLOPE_VARIANCE * float(dual @ held_out)
    return weighted_sum([fitted, offset], [slope, OFFSET_VARIANCE * float(dual.sum())])


class _Input:
    """Some rows of an array, whose weights share a prior variance. It is read in chunks."""

    def __init__(self, array: Stored, rows: _Rows, variance: float) -> None:
        self.array, self.rows = array, rows
        _, n_layers, width = array.shape
        self.first = int(SKIPPED_DEPTH * n_layers)
        self.variance = variance / ((n_layers - self.first) * width)

    def gram(self) -> _Gram:
        """The prior covariance of the rows' terms."""
        products = (x @ x.T for _, x, _, _ in self._standardised())
        return self.variance * sum(products, torch.tensor(0.0)).double()

    def weights(self, dual: _Vector) -> tuple[Float[Tensor, "layer d"], Float[Tensor, ""]]:
        """The weights on the raw values, and the bias, that the rows' coefficients stand for."""
        weight, bias = torch.zeros(tuple(self.array.shape[1:])), torch.tensor(0.0)
        for layer, x, mean, scale in self._standardised():
            weight[layer] = self.variance * (dual @ x) / scale
            bias -= weight[layer] @ mean
        return weight, bias

    def _standardised(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        for layers, chunk in layer_chunks(self.array, self.rows):
            for layer, values in enumerate(chunk, layers.start):
                if layer < self.first:
                    continue
                centred = values - (mean := values.mean(0))
                squares = centred.square().sum(0)
                if not squares.isfinite().all():
                    raise AnchorlensError(
                        "Some activations are not finite. Use bfloat16 or float32."
                    )
                # As if from one more row, so that a feature that happens to vary little in a few
                # rows, or varies only by rounding, does not get a huge weight.
                scale = ((squares + values.square().mean(0).median()) / len(values)).sqrt()
                scale = scale.where(scale > 0, torch.inf)
                yield layer, centred / scale, mean, scale


def _most_probable(gram: _Gram, start: _Vector, labels: _Vector) -> _Vector:
    """The coefficients `dual` for which the logits `start + gram @ dual` are most probable."""
    dual = torch.zeros_like(start)
    for _ in range(MAX_STEPS):
        logits = start + gram @ dual
        system, noise = _linearised(gram, logits)
        residual = noise * (labels - logits.sigmoid() - dual)
        step = torch.cholesky_solve(residual[:, None], system)[:, 0]
        if (move := (gram @ step).abs().max()) < TOLERANCE:
            return dual + step
        # The loss's curvature grows by at most e^m when a logit moves by m, so this descends.
        dual += step * move.log1p() / move
    return dual


def _held_out(gram: _Gram, logits: _Vector, dual: _Vector, fold: _Rows) -> _Vector:
    """Each row's logit without its fold, as one Newton step from the full fit estimates it."""
    system, noise = _linearised(gram, logits)
    inverse, held_out = torch.cholesky_inverse(system), logits + noise * dual
    for rows in (np.flatnonzero(fold == at) for at in np.unique(fold)):
        held_out[rows] -= torch.linalg.solve(inverse[rows][:, rows], dual[rows])
    return held_out


def _linearised(gram: _Gram, logits: _Vector) -> tuple[_Gram, _Vector]:
    """The Cholesky factor and each row's noise, of the ridge regression that holds at `logits`."""
    noise = 1 / (logits.sigmoid() * (-logits).sigmoid()).clamp(min=1e-6)
    return torch.linalg.cholesky(gram + noise.diag()), noise
