"""Edits that replace the activations of an anchor's tokens."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import Literal, TypeAlias, get_args

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens import ops
from anchorlens.arguments import instance, integer, number, one_of
from anchorlens.edits import donors
from anchorlens.edits.base import Change, Context, Edit
from anchorlens.edits.heads import Heads
from anchorlens.edits.layout import Layout
from anchorlens.errors import AnchorlensError
from anchorlens.models import token_site
from anchorlens.tokens.anchors import BOS, AnchorLike
from anchorlens.tokens.batch import Batch, require_same_rows

Mode: TypeAlias = Literal["zero", "mean", "resample", "noise"]


@dataclass(frozen=True)
class Where:
    """The layer, and for each token its number in `batch.rows` and its index within the anchor."""

    layer: int
    row: Int[Tensor, " token"]
    index: Int[Tensor, " token"]


Replace: TypeAlias = Callable[[Float[Tensor, "token ..."], Where], Float[Tensor, "..."]]
#: Given the rows that are about to run, fetches what they need and gives the replacing function.
Replacer: TypeAlias = Callable[[Int[Tensor, " row"]], Replace]


def token_change(
    context: Context,
    anchor: AnchorLike,
    site: str,
    heads: Heads,
    replacer: Replacer,
    new_tokens: bool = True,
) -> Change:
    """The change that passes an anchor's activations through a function."""
    chosen = context.heads(token_site(context.model, site, context.layers), heads)
    mask = context.mask(anchor, new_tokens=new_tokens)
    index = mask.cumsum(-1) - 1

    def apply(replace: Replace, activation: Tensor, at: Layout) -> Tensor:
        slots = at.tokens(mask)
        if not slots.any():
            return activation
        old, row = activation[slots], at.row[slots]
        new = replace(old, Where(at.layer, row, index[row, at.column[slots]])).to(old)
        if chosen is not None:
            new = torch.where(at.heads(chosen)[slots][:, :, None].to(old.device), new, old)
        return ops.replace(activation, slots, new)

    return Change(site, mask, lambda rows: partial(apply, replacer(rows)), chosen)


@dataclass(frozen=True)
class Patch(Edit):
    """Give an anchor the activations that it has in a donor, row for row.

    Args:
        anchor: The tokens to overwrite.
        donor: The batch to take activations from.
        site: Where to patch.
        align: What to do if the two spans differ in length. `strict` refuses. `start` and `end`
            pair tokens from that side and leave the rest alone. `mean` gives each token the mean of
            the donor's.
        heads: As for `Knockout`.
        donor_anchor: The donor's tokens; by default `anchor`.
    """

    anchor: AnchorLike
    donor: Batch
    site: str = "resid_pre"
    _: KW_ONLY
    align: donors.Align = "strict"
    heads: Heads = None
    donor_anchor: AnchorLike | None = None

    @property
    def label(self) -> str:
        return f"Patch of {self.site} at {self.anchor}"

    def changes(self, context: Context) -> list[Change]:
        require_same_rows(context.batch, self.donor)
        source = self.donor.mask(self.anchor if self.donor_anchor is None else self.donor_anchor)
        target = context.batch.mask(self.anchor)
        index = donors.align(target, source, self.align)
        lend = donors.Lender(context, self.site, self.donor, source, mean=self.align == "mean")
        replacer = _borrow(lend, torch.arange(len(self.donor)), index)
        change = token_change(context, self.anchor, self.site, self.heads, replacer, False)
        redundant = lend.own_values(target, index)
        return [dataclasses.replace(change, redundant=redundant, held=len(context.layers))]


@dataclass(frozen=True)
class Ablate(Edit):
    """Remove what an anchor's activations say.

    Args:
        anchor: The tokens to ablate.
        site: Where to ablate.
        mode: `zero`, the default, writes zeros. `mean` writes the mean over the anchor's tokens in
            `reference`. `resample` writes those of another row, drawn from `reference`. `noise`
            adds Gaussian noise.
        reference: The batch that `mean` and `resample` draw on. If it has no anchors but `bos`,
            all of its tokens serve.
        heads: As for `Knockout`.
        scale: The standard deviation of the noise, by default 3. With a `reference`, it is in
            units of the standard deviation there; without, of each token's own root mean square.
        seed: With each row's tokens, fixes its random draws, whatever rows are beside it.
    """

    anchor: AnchorLike
    site: str = "resid_pre"
    _: KW_ONLY
    mode: Mode | None = None
    reference: Batch | None = None
    heads: Heads = None
    scale: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.mode is None and (self.reference is not None or self.scale is not None):
            raise AnchorlensError(
                "Without mode= an ablation writes zeros, and has no use for reference= or scale=. "
                "Add mode='mean', 'resample' or 'noise'."
            )
        mode = one_of("zero" if self.mode is None else self.mode, "mode", get_args(Mode))
        scale = number(3.0 if self.scale is None else self.scale, "scale", least=0)
        object.__setattr__(self, "mode", mode)
        object.__setattr__(self, "scale", scale)
        integer(self.seed, "seed")
        if self.reference is not None:
            instance(self.reference, "reference", Batch, "Give the batch to draw on.")
        if self.mode in ("mean", "resample") and self.reference is None:
            raise AnchorlensError(
                f"mode={self.mode!r} needs reference=, a Batch to draw on, "
                "so that results do not depend on which rows run together."
            )

    @property
    def label(self) -> str:
        return f"{str(self.mode).capitalize()} ablation of {self.site} at {self.anchor}"

    def changes(self, context: Context) -> list[Change]:
        modes = {"zero": _zero, "mean": _mean, "resample": _resample, "noise": _noise}
        # Draws are made for the batch's own tokens, so they cannot extend to generated ones.
        new_tokens = self.mode in ("zero", "mean")
        replacer = modes[str(self.mode)](self, context)
        change = token_change(context, self.anchor, self.site, self.heads, replacer, new_tokens)
        return [dataclasses.replace(change, held=len(context.layers) * (self.mode == "resample"))]


def _zero(edit: Ablate, context: Context) -> Replacer:
    return lambda _: lambda x, _: torch.zeros_like(x)


def _mean(edit: Ablate, context: Context) -> Replacer:
    mean, _ = _lender(edit, context).moments()
    return lambda _: lambda x, where: mean[where.layer]


def _resample(edit: Ablate, context: Context) -> Replacer:
    lend = _lender(edit, context)
    drawn = donors.draw_other_rows(context.batch, lend, edit.seed)
    # A longer span goes round the drawn one again, so that no token is left as it was.
    width = int(context.batch.mask(edit.anchor).sum(-1).max())
    return _borrow(lend, drawn, torch.arange(width) % lend.mask.sum(-1)[drawn, None])


def _noise(edit: Ablate, context: Context) -> Replacer:
    seeds, counts = context.batch.seeds(edit.seed), context.batch.mask(edit.anchor).sum(-1).tolist()
    scale = edit.scale or 0.0
    spread = None if edit.reference is None else _lender(edit, context).moments()[1]

    def add_noise(x: Tensor, where: Where) -> Tensor:
        @cache
        def draw(row: int) -> Tensor:
            generator = torch.Generator().manual_seed(seeds[row] + where.layer)
            return torch.randn(counts[row], *x.shape[1:], generator=generator)

        pairs = zip(where.row.tolist(), where.index.tolist(), strict=True)
        noise = torch.stack([draw(row)[index] for row, index in pairs]).to(x.device)
        if spread is None:
            return x + scale * x.float().square().mean(-1, keepdim=True).sqrt() * noise
        return x + scale * spread[where.layer] * noise

    return lambda _: add_noise


def _lender(edit: Ablate, context: Context) -> donors.Lender:
    assert edit.reference is not None
    anchor = edit.anchor if edit.reference.anchors.keys() - {BOS} else "all"
    return donors.Lender(context, edit.site, edit.reference, edit.reference.mask(anchor))


def _borrow(
    lend: donors.Lender, donor_row: Int[Tensor, " batch"], donor_index: Int[Tensor, "batch index"]
) -> Replacer:
    """Give each token a donor token's activation; one whose index is negative keeps its own."""

    def replacer(rows: Int[Tensor, " row"]) -> Replace:
        fetch = lend.fetch(donor_row[rows])

        def replace(x: Tensor, where: Where) -> Tensor:
            index = donor_index[where.row, where.index]
            new = fetch(where.layer, donor_row[where.row], index.clamp(min=0)).to(x)
            return torch.where((index >= 0).to(x.device).view(-1, *[1] * (x.ndim - 1)), new, x)

        return replace

    return replacer
