"""Many L2-regularised logistic regressions at once, by preconditioned conjugate gradients.

Each minimises `sum of log losses + l2 * |weight|² / 2` with a free intercept, which is
scikit-learn's objective at `C = 1 / l2`. It stops by scikit-learn's rule too: no entry of the
gradient of the mean loss exceeds the tolerance. The regressions of one layer (folds × strengths)
share its features, so a step for all of them is two matrix products.

1. Estimate the layer's leading principal components, which make the Hessian ill-conditioned.
2. Precondition the gradient with them, and turn it into a conjugate direction (Polak-Ribière).
3. Search along that direction with Newton's method, moving the intercept too. The search works on
   the logits alone, so it needs no further product with the features.

In shapes, `probe` is the axis of the regressions that share a layer.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor
from torch.linalg import vecdot

from anchorlens.engine import fast_products
from anchorlens.errors import AnchorlensError

# Only a guard against a fit that never converges.
MAX_STEPS = 5000
# The line search need not be exact, because the next direction makes up for what it leaves.
LINE_SEARCH_STEPS = 2
# These keep a divisor away from zero. `TINY` is for divisors that shrink with the gradient, and
# `EPSILON` for those on the scale of a logit or a probability.
TINY = 1e-30
EPSILON = 1e-6

WeightAndBias = tuple[Float[Tensor, "layer probe d"], Float[Tensor, "layer probe 1"]]
PerProbe = Float[Tensor, "layer probe 1"]


class LogisticSolver:
    """Solves regressions that share centred features, but not their rows, labels or strength.

    `rank` is the number of principal components in the preconditioner. It changes the speed of
    convergence only, not the solution.
    """

    def __init__(
        self,
        features: Float[Tensor, "layer row d"],
        labels: Float[Tensor, "layer #probe row"],
        rank: int,
    ) -> None:
        self.features, self.labels = features, labels
        self.components, self.eigenvalues = _principal_components(features, rank)

    def logits(
        self, weight: Float[Tensor, "layer probe d"], bias: PerProbe
    ) -> Float[Tensor, "layer probe row"]:
        return _matmul(weight, self.features.mT) + bias

    def solve(
        self,
        mask: Float[Tensor, "probe row"],
        l2: Float[Tensor, "layer #probe 1"],
        tolerance: float,
        start: WeightAndBias | None = None,
    ) -> WeightAndBias:
        """Fit each probe on the rows where its `mask` is 1. Each stops once it has converged."""
        weight, bias = start or self._intercept_only(mask)
        logits, limit = self.logits(weight, bias), tolerance * _sum(mask)
        # An infinite previous norm gives the first step no momentum.
        direction, last_gradient = torch.zeros_like(weight), weight
        last_norm = torch.full_like(bias, torch.inf)
        for _ in range(MAX_STEPS):
            p = logits.sigmoid()
            residual = (p - self.labels) * mask
            gradient = _matmul(residual, self.features).addcmul_(l2, weight)
            largest = gradient.abs().amax(-1, keepdim=True).maximum(_sum(residual).abs())
            if not (active := largest > limit).any():
                return weight, bias

            # Shrink each leading component of the gradient to the curvature of the weakest one.
            hessian = _dot(p * (1 - p), mask) / mask.shape[-1] * self.eigenvalues + l2
            correction = (gradient @ self.components.mT) * (hessian[..., :1] / hessian - 1)
            preconditioned = torch.baddbmm(gradient, correction, self.components)

            norm = _dot(gradient, preconditioned)
            momentum = (norm - _dot(last_gradient, preconditioned)) / (last_norm + TINY)
            direction = preconditioned.addcmul_(momentum.clamp_min(0), direction)
            last_gradient, last_norm = gradient, norm

            step, bias_step = self._line_search(logits, weight, direction, mask, l2, active)
            weight, bias = weight.addcmul(step, direction), bias + bias_step
        raise AnchorlensError(
            f"The probes did not converge in {MAX_STEPS} steps. Use a larger l2 or tolerance."
        )

    def _intercept_only(self, mask: Float[Tensor, "probe row"]) -> WeightAndBias:
        layers, _, width = self.features.shape
        base_rate = _dot(self.labels, mask) / _sum(mask)
        return self.features.new_zeros(layers, len(mask), width), base_rate.logit(eps=EPSILON)

    def _line_search(
        self,
        logits: Float[Tensor, "layer probe row"],
        weight: Float[Tensor, "layer probe d"],
        direction: Float[Tensor, "layer probe d"],
        mask: Float[Tensor, "probe row"],
        l2: Float[Tensor, "layer #probe 1"],
        active: Bool[Tensor, "layer probe 1"],
    ) -> tuple[PerProbe, PerProbe]:
        """The best steps along `direction` and for the intercept. `logits` is updated in place."""
        change = _matmul(direction, self.features.mT)
        l2_slope, l2_curvature = l2 * _dot(weight, direction), l2 * _dot(direction, direction)
        step, bias_step = torch.zeros_like(l2_slope), torch.zeros_like(l2_slope)
        for _ in range(LINE_SEARCH_STEPS):
            p = logits.sigmoid()
            residual = (p - self.labels).mul_(mask)
            curvature = p.addcmul(p, p, value=-1).mul_(mask)
            total_curvature = _sum(curvature) + EPSILON
            # Centring the change under the curvature makes the two unknowns independent.
            centre = _dot(curvature, change) / total_curvature
            centred = change - centre
            slope = _dot(residual, centred) + l2_slope + l2_curvature * step
            newton = -slope / (_dot(curvature.mul_(centred), centred) + l2_curvature + TINY)
            bias_newton = -_sum(residual) / total_curvature
            move = torch.addcmul(bias_newton, newton, centred)
            # The log loss's curvature grows by at most e^m when a logit moves by m, so this
            # fraction of Newton's step always descends.
            largest = move.abs().amax(-1, keepdim=True).clamp_min(EPSILON)
            damping = active * largest.log1p() / largest
            logits.addcmul_(damping, move)
            step = step + damping * newton
            bias_step = bias_step + damping * (bias_newton - newton * centre)
        return step, bias_step


def _principal_components(
    features: Float[Tensor, "layer row d"], rank: int
) -> tuple[Float[Tensor, "layer rank d"], Float[Tensor, "layer 1 rank"]]:
    """The leading eigenvectors and eigenvalues of XᵀX, weakest first, by a randomised SVD."""
    layers, rows, width = features.shape
    noise = torch.randn(min(rank, rows, width), rows, generator=torch.Generator().manual_seed(0))
    basis = _orthonormal(_matmul(noise.to(features).expand(layers, -1, -1), features))
    basis = _orthonormal(_matmul(_matmul(basis, features.mT), features))
    projected = _matmul(basis, features.mT)
    eigenvalues, rotation = torch.linalg.eigh((projected @ projected.mT).cpu().double())
    return rotation.mT.to(features) @ basis, eigenvalues.clamp_min(0).to(features)[:, None]


def _orthonormal(rows: Float[Tensor, "layer rank d"]) -> Float[Tensor, "layer rank d"]:
    # Apple's GPUs have no QR, and the matrix is small.
    return torch.linalg.qr(rows.mT.cpu()).Q.mT.to(rows)


def _matmul(
    left: Float[Tensor, "layer m k"], right: Float[Tensor, "layer k n"]
) -> Float[Tensor, "layer m n"]:
    if left.device.type != "cpu" or left.shape[1] == 1:
        return left @ right
    # Layer by layer, this runs at up to twice the rate of one batched product.
    with fast_products():
        return torch.stack([F.linear(a, b.T) for a, b in zip(left, right, strict=True)])


def _dot(left: Float[Tensor, "... n"], right: Float[Tensor, "... n"]) -> Float[Tensor, "... 1"]:
    return vecdot(left, right)[..., None]


def _sum(values: Float[Tensor, "*batch n"]) -> Float[Tensor, "*batch 1"]:
    return values.sum(-1, keepdim=True)
