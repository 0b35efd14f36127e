"""Many L2-regularised logistic regressions at once.

Each minimises `sum of log losses + l2 * |weight|² / 2` with a free intercept, which is
scikit-learn's objective at `C = 1 / l2`, and stops by its rule: no entry of the gradient of the
mean loss exceeds the tolerance. The problems of one layer (folds × strengths) share its features,
so a step for all of them is two matrix products.

1. Sketch the layer's leading principal directions. They are what makes the Hessian ill-conditioned.
2. Precondition the gradient with them and turn it into a conjugate direction.
3. Search along it with Newton's method, on the logits alone, moving the intercept too.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vecdot

from anchorlens.engine import fast_products
from anchorlens.errors import AnchorlensError

MAX_STEPS = 5000
SEARCH_STEPS = 2
TINY = 1e-30


class Solution(NamedTuple):
    """The parameters of each problem."""

    weight: Float[Tensor, "layer problem d"]
    bias: Float[Tensor, "layer problem 1"]


class Problems(NamedTuple):
    """What differs between regressions on the same features. Axes of length 1 are shared."""

    labels: Float[Tensor, "#layer 1 row"]
    used: Float[Tensor, "problem row"]
    l2: Float[Tensor, "#layer #problem 1"]


class Features(NamedTuple):
    """Centred features, with their leading principal directions and those squared lengths."""

    values: Float[Tensor, "layer row d"]
    basis: Float[Tensor, "layer rank d"]
    spectrum: Float[Tensor, "layer 1 rank"]

    @classmethod
    def of(cls, values: Float[Tensor, "layer row d"], rank: int) -> "Features":
        # The sketch sets the speed of convergence only, not the answer.
        rank = min(rank, *values.shape[1:])
        noise = torch.randn(rank, values.shape[1], generator=torch.Generator().manual_seed(0))
        basis = _orthonormal(_product(noise.to(values).expand(len(values), -1, -1), values))
        basis = _orthonormal(_product(_product(basis, values.mT), values))
        shadow = _product(basis, values.mT)
        spectrum, turn = torch.linalg.eigh((shadow @ shadow.mT).cpu().double())
        return cls(values, turn.mT.to(values) @ basis, spectrum.clamp_min(0).to(values)[:, None])

    def logits(self, solution: Solution) -> Float[Tensor, "layer problem row"]:
        return _product(solution.weight, self.values.mT) + solution.bias

    def precondition(
        self,
        gradient: Float[Tensor, "layer problem d"],
        curvature: Float[Tensor, "layer problem 1"],
        l2: Float[Tensor, "#layer #problem 1"],
    ) -> Float[Tensor, "layer problem d"]:
        """The gradient with its leading directions shrunk to the curvature of the weakest one."""
        hessian = curvature * self.spectrum + l2
        shrink = hessian[..., :1] / hessian - 1
        return torch.baddbmm(gradient, (gradient @ self.basis.mT) * shrink, self.basis)


def solve(
    features: Features, problems: Problems, tolerance: float, start: Solution | None = None
) -> Solution:
    """Minimise every problem. One that has converged stops, whatever is solved beside it."""
    labels, used, l2 = problems
    weight, bias = start or _base_rates(features, problems)
    logits, limit = features.logits(Solution(weight, bias)), tolerance * used.sum(-1, keepdim=True)
    direction, previous, size = torch.zeros_like(weight), weight, torch.full_like(bias, torch.inf)
    for _ in range(MAX_STEPS):
        chance = logits.sigmoid()
        residual = (chance - labels) * used
        gradient = _product(residual, features.values).addcmul_(l2, weight)
        steepest = gradient.abs().amax(-1, keepdim=True).maximum(_sum(residual).abs())
        if not (active := steepest > limit).any():
            return Solution(weight, bias)
        curvature = _dot(chance * (1 - chance), used) / used.shape[-1]
        descent = features.precondition(gradient, curvature, l2)
        size, before = _dot(gradient, descent), size
        momentum = ((size - _dot(previous, descent)) / (before + TINY)).clamp_min(0)
        direction, previous = descent.addcmul_(momentum, direction), gradient
        change = _product(direction, features.values.mT)
        penalty = l2 * _dot(weight, direction), l2 * _dot(direction, direction)
        step, shift = _search(logits, change, problems, penalty, active)
        weight, bias = weight.addcmul(step, direction), bias + shift
    raise AnchorlensError(
        f"The probes did not converge in {MAX_STEPS} steps. Use a larger l2 or tolerance."
    )


def _search(
    logits: Float[Tensor, "layer problem row"],
    change: Float[Tensor, "layer problem row"],
    problems: Problems,
    penalty: tuple[Tensor, Tensor],
    active: Tensor,
) -> tuple[Float[Tensor, "layer problem 1"], Float[Tensor, "layer problem 1"]]:
    """The best multiple of `change` and shift of the intercept. Moves `logits` there."""
    slope, bend = penalty
    step, shift = torch.zeros_like(slope), torch.zeros_like(slope)
    for _ in range(SEARCH_STEPS):
        chance = logits.sigmoid()
        residual = (chance - problems.labels).mul_(problems.used)
        curvature = chance.addcmul(chance, chance, value=-1).mul_(problems.used)
        total = _sum(curvature) + 1e-6
        # Centring the change under the curvature makes the two unknowns independent.
        centre = _dot(curvature, change) / total
        centred = change - centre
        gain = _dot(residual, centred) + slope + bend * step
        along = -gain / (_dot(curvature.mul_(centred), centred) + bend + TINY)
        across = -_sum(residual) / total
        move = torch.addcmul(across, along, centred)
        # The log loss's curvature grows by at most e^m when a logit moves by m, so this much of
        # Newton's step always descends.
        reach = move.abs().amax(-1, keepdim=True).clamp_min(1e-6)
        damping = active * reach.log1p() / reach
        logits.addcmul_(damping, move)
        step, shift = step + damping * along, shift + damping * (across - along * centre)
    return step, shift


def _base_rates(features: Features, problems: Problems) -> Solution:
    layers, _, width = features.values.shape
    rate = _dot(problems.labels, problems.used) / _sum(problems.used)
    weight = features.values.new_zeros(layers, len(problems.used), width)
    return Solution(weight, rate.logit(eps=1e-6).expand(layers, -1, 1))


def _orthonormal(rows: Float[Tensor, "layer rank d"]) -> Float[Tensor, "layer rank d"]:
    # Apple's GPUs have no QR, and the matrix is small.
    return torch.linalg.qr(rows.mT.cpu()).Q.mT.to(rows)


def _product(
    left: Float[Tensor, "layer m k"], right: Float[Tensor, "layer k n"]
) -> Float[Tensor, "layer m n"]:
    if left.device.type != "cpu" or left.shape[1] == 1:
        return left @ right
    # Layer by layer, this runs at up to twice the rate of one batched product.
    with fast_products():
        return torch.stack([F.linear(a, b.T) for a, b in zip(left, right, strict=True)])


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return vecdot(left, right)[..., None]


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1, keepdim=True)
