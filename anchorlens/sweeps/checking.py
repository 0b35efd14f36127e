"""Checks an estimated sweep: runs some of its cells exactly, and infers the error of the others."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens.engine.running import run
from anchorlens.sweeps.curves import EffectCurve
from anchorlens.sweeps.sweeping import SweepSetup

# Errors are mostly where the estimates are large, so those cells are drawn more often. This share
# of the draws is uniform, to find large effects that were estimated as nothing.
_UNIFORM_SHARE = 1 / 3


@dataclass(frozen=True, repr=False, eq=False)
class CheckedCurve(EffectCurve):
    """What `attribute(..., check=n)` returns: an estimate in which some cells are exact.

    A cell is one step of the sweep, for all examples. `curve[rows]` keeps the check. `at` and
    `load_curve` give an ordinary `EffectCurve`, with the same numbers but no report.

    Attributes:
        estimated: What `intervened` was before the checked cells were replaced.
        chance: For each checked cell, the chance that it had of being chosen: 1 for the strongest.
            It is NaN for the others.

    Example:
        >>> edit = al.Knockout("subject")
        >>> found = al.attribute(model, batch, edit, al.LogProb("answer"), check=2)
        >>> int(found.checked.sum()), found.error > 0
        (4, True)
    """

    estimated: Float[Tensor, "example *step"] = field(kw_only=True)
    chance: Float[Tensor, "*step"] = field(kw_only=True)

    @property
    def checked(self) -> Bool[Tensor, "*step"]:
        """The cells that hold exact values."""
        return ~self.chance.isnan()

    @property
    def unchecked(self) -> EffectCurve:
        """The estimate alone, with no cell replaced."""
        return replace(self._plain(), intervened=self.estimated, estimate=True)

    @property
    def error(self) -> float:
        """How far the mean effect of an unchecked cell is from the sweep's: a root mean square.

        It is inferred from the cells that were drawn at random, in the units of `effect`.
        """
        left = ~self.checked & ~self.effect.nanmean(0).isnan()
        return float((self._squared_error() / left.sum().clamp(min=1)).sqrt())

    @property
    def relative_error(self) -> float:
        """The norm of the error that is left in the mean curve, over the norm of that curve."""
        error = self._squared_error()
        return float((error / self.effect.nanmean(0).square().nansum()).sqrt()) if error else 0.0

    def _squared_error(self) -> Float[Tensor, ""]:
        """Summed over the unchecked cells. A cell drawn with chance p stands for 1/p − 1 of them.

        This is Horvitz and Thompson's estimator, which is unbiased whatever the errors are.
        """
        missed = (self.unchecked.effect - self.effect).nanmean(0)
        return (missed.square() * (1 / self.chance - 1)).nansum()

    def _plain(self) -> EffectCurve:
        return EffectCurve(**{f.name: getattr(self, f.name) for f in fields(EffectCurve)})

    def _taken(self, axis: int, index: Any) -> EffectCurve:
        part = self._plain()._taken(axis, index)
        # A part of the cells may hold none of the random ones, and would then report no error.
        if axis:
            return part
        return CheckedCurve(**vars(part), estimated=self.estimated[index], chance=self.chance)

    def __repr__(self) -> str:
        return (
            f"{super().__repr__().removesuffix(')')}, {int(self.checked.sum())} cells exact, "
            f"error of the others {self.error:.2g}, relative error {self.relative_error:.0%})"
        )


def checked(setup: SweepSetup, curve: EffectCurve, n_strongest: int, seed: int) -> CheckedCurve:
    """Replace an estimate's strongest cells, and as many random ones, with the sweep's values."""
    effect = curve.effect.reshape(len(curve), -1)
    chance = choose_cells(effect, n_strongest, seed)
    cells, steps = (~chance.isnan()).nonzero()[:, 0].tolist(), setup.steps()
    # A schedule without a layer axis may repeat its step for each layer.
    index = torch.arange(len(steps)).view(len(setup.workload.edits), -1, len(setup.heads))
    index = index[:, : None if setup.by_layer else 1].flatten()
    results, _ = run(replace(setup.workload, steps=[steps[step] for step in index[cells]]))
    exact = torch.stack([results["", step].flatten() for step in range(len(cells))], dim=1)
    intervened = curve.intervened.reshape(len(curve), -1).clone()
    # A row that lacks a position keeps its gap.
    intervened[:, cells] = exact.masked_fill(intervened[:, cells].isnan(), torch.nan)
    estimate = len(cells) < int((~effect.nanmean(0).isnan()).sum())
    found = replace(curve, intervened=intervened.view_as(curve.intervened), estimate=estimate)
    chance = chance.view(curve.intervened.shape[1:])
    return CheckedCurve(**vars(found), estimated=curve.intervened, chance=chance)


def choose_cells(
    effect: Float[Tensor, "example cell"], n_strongest: int, seed: int
) -> Float[Tensor, " cell"]:
    """The chance that each chosen cell had of being chosen, and NaN for the others."""
    strength, size = effect.nanmean(0).abs(), effect.double().square().nanmean(0).sqrt()
    ranked = strength.argsort(descending=True, stable=True)
    ranked = ranked[~strength[ranked].isnan()]
    chance = torch.full_like(strength, torch.nan)
    if len(ranked) <= 2 * n_strongest:
        return chance.index_fill(0, ranked, 1.0)
    chance[ranked[:n_strongest]] = 1.0
    # In order of size, so that evenly spaced draws cover small and large cells alike.
    rest = ranked[n_strongest:]
    rest = rest[size[rest].argsort(stable=True)]
    weights = (size[rest] / size[rest].mean()).nan_to_num(1.0)
    chances = _chances(weights.lerp(torch.ones_like(weights), _UNIFORM_SHARE), n_strongest)
    offset = torch.rand(
        (), generator=torch.Generator().manual_seed(seed % 2**64), dtype=torch.float64
    )
    drawn = torch.searchsorted(chances.cumsum(0)[:-1], offset + torch.arange(n_strongest))
    chance[rest[drawn]] = chances[drawn].to(chance)
    return chance


def _chances(weights: Float[Tensor, " cell"], n_draws: int) -> Float[Tensor, " cell"]:
    """Chances that add up to `n_draws`. They follow the weights, except that none is above 1."""
    certain = torch.zeros_like(weights, dtype=torch.bool)
    while True:
        chances = weights * (n_draws - certain.sum()) / weights[~certain].sum()
        if not (chances[~certain] > 1).any():
            return chances.masked_fill(certain, 1.0)
        certain |= chances > 1
