"""One request for probes: its checked inputs, and its solution chunk by chunk."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens.arguments import number
from anchorlens.errors import AnchorlensError
from anchorlens.probes.chunks import Stored, layer_chunks, row_indices
from anchorlens.probes.folds import assign_folds, can_fit, group_codes, require_both_classes
from anchorlens.probes.solver import Features, Problems, Solution, solve
from anchorlens.stats import as_array, as_booleans, as_numbers, require_same_order

# Per feature: a standardised row's squared length is d, so one grid suits every width.
STRENGTHS = (1 / 64, 1 / 16, 1 / 4, 1.0, 4.0, 16.0)

Strength = float | Sequence[float] | Float[Tensor, " layer"] | None


class Fitted(NamedTuple):
    """Each fold's probes, then the probe of all rows; their strength; out-of-fold logits."""

    weight: Float[Tensor, "layer probe d"]
    bias: Float[Tensor, "layer probe"]
    l2: Float[Tensor, " layer"]
    logits: Float[Tensor, "layer row"]


class Task(NamedTuple):
    """The training rows of some activations, with their labels, folds and candidate strengths."""

    activations: Stored
    rows: Int[np.ndarray, " row"]
    labels: Float[Tensor, "layer row"]
    usable: Bool[Tensor, " layer"]
    fold: Int[Tensor, " row"]
    l2: Float[Tensor, "layer strength"]

    @classmethod
    def of(
        cls,
        activations: Stored,
        labels: ArrayLike,
        groups: ArrayLike | None,
        rows: ArrayLike | None,
        l2: Strength,
        folds: int,
        seed: int,
    ) -> "Task":
        require_same_order(labels=labels, groups=groups, rows=rows)
        indices = row_indices(activations, rows)
        examples, layers, width = activations.shape
        truth = _labels(labels, indices, examples, layers)
        group = group_codes(groups, examples)[indices]
        if truth.ndim == 1 or not len(truth):
            require_both_classes(truth, group)
        columns = truth.reshape(len(truth), -1).T
        usable = torch.tensor([can_fit(column, group) for column in columns]).expand(layers)
        fold = torch.from_numpy(assign_folds(truth, group, folds, seed))
        by_layer = torch.tensor(columns, dtype=torch.float32).expand(layers, -1)
        return cls(activations, indices, by_layer, usable, fold, _strengths(l2, layers, width))

    @torch.no_grad()
    def fit(
        self, cross_validate: bool, tolerance: float, device: torch.device | str | None
    ) -> Fitted:
        """Solve every layer. Without `cross_validate` there are no folds' probes and no logits."""
        if not number(tolerance, "tolerance") > 0:
            raise AnchorlensError(f"The tolerance must be positive, not {tolerance}.")
        device = getattr(self.activations, "device", "cpu") if device is None else device
        chunks = layer_chunks(self.activations, self.rows, device)
        parts = [self._fit_chunk(*chunk, cross_validate, tolerance) for chunk in chunks]
        fitted = Fitted(*(torch.cat(field) for field in zip(*parts, strict=True)))
        for field in (fitted.weight, fitted.bias, fitted.logits):
            field[~self.usable] = torch.nan
        return fitted

    def _fit_chunk(
        self, at: slice, values: Float[Tensor, "layer row d"], validate: bool, tolerance: float
    ) -> Fitted:
        standard, mean, scale = _standardise(values, at)
        # A finer preconditioner pays for itself only when many problems share it.
        features = Features.of(standard, rank=32 if validate else 16)
        labels, l2 = self.labels[at, None].to(values), self.l2[at].to(values)
        solutions, start, logits = [], None, l2[:, :0]
        if validate:
            by_fold, l2, logits = _select(features, labels, l2, self.fold.to(l2.device), tolerance)
            solutions, start = [by_fold], Solution(*(part.mean(1, True) for part in by_fold))
        everything = Problems(labels, torch.ones_like(labels[0]), l2[..., None])
        solutions.append(solve(features, everything, tolerance, start))
        weight, bias = (torch.cat(part, 1) for part in zip(*solutions, strict=True))
        weight = weight / scale
        bias = bias[..., 0] - (weight * mean).sum(-1)
        return Fitted(weight.cpu(), bias.cpu(), l2[:, 0].cpu(), logits.cpu())


def _select(
    features: Features,
    labels: Float[Tensor, "layer 1 row"],
    l2: Float[Tensor, "layer strength"],
    fold: Int[Tensor, " row"],
    tolerance: float,
) -> tuple[Solution, Float[Tensor, "layer 1"], Float[Tensor, "layer row"]]:
    """The folds' probes at the strength of least held-out loss, that strength, and its logits."""
    held_out = F.one_hot(fold).T.to(labels)
    sizes = {"fold": len(held_out), "strength": l2.shape[1]}
    used = repeat(1 - held_out, "fold row -> (strength fold) row", **sizes)
    each_l2 = repeat(l2, "layer strength -> layer (strength fold) 1", **sizes)
    # Ranking the strengths takes half the steps of fitting them; only the winner is finished.
    rough = solve(features, Problems(labels, used, each_l2), 10 * tolerance)
    weight, bias, logits = (
        rearrange(part, "layer (strength fold) n -> layer strength fold n", **sizes)
        for part in (*rough, features.logits(rough))
    )
    loss = F.softplus((logits * held_out).sum(-2) * (1 - 2 * labels)).sum(-1)
    best = torch.arange(len(l2), device=l2.device), loss.argmin(-1)
    winner = Problems(labels, 1 - held_out, l2[best][:, None, None])
    solution = solve(features, winner, tolerance, Solution(weight[best], bias[best]))
    return solution, l2[best][:, None], (features.logits(solution) * held_out).sum(-2)


def _standardise(values: Float[Tensor, "layer row d"], at: slice) -> tuple[Tensor, Tensor, Tensor]:
    """The values with mean 0 and variance 1 over rows, their mean, and their scale."""
    mean = values.mean(1, keepdim=True)
    centred = torch.sub(values, mean, out=values.new_empty(values.shape))
    # Block by block, so that the squares stay in the cache.
    squares = torch.stack([block.square().sum(1) for block in centred.split(64, 1)], 1)
    scale = torch.sqrt(squares.sum(1, keepdim=True) / values.shape[1])
    if len(broken := (~scale.isfinite()).nonzero()):
        raise AnchorlensError(
            f"The activations of layer {at.start + int(broken[0, 0])} are not all finite. "
            "If the model runs in float16, use bfloat16 or float32."
        )
    # A feature that varies only by rounding would be blown up into noise. It gets no weight.
    scale = scale.where(scale > 1e-5 * mean.abs(), torch.inf)
    return centred.div_(scale), mean, scale


def _labels(
    labels: ArrayLike, rows: Int[np.ndarray, " row"], examples: int, layers: int
) -> Bool[np.ndarray, "row ..."]:
    given = as_array(labels, "labels")
    if given.shape not in ((examples,), (examples, layers)):
        raise AnchorlensError(
            f"Labels must have the shape [{examples}] or [{examples}, {layers}] "
            f"to match the activations, not {list(given.shape)}."
        )
    return as_booleans(given[rows], "Every label of a training row")


def _strengths(l2: Strength, layers: int, width: int) -> Float[Tensor, "layer strength"]:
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
