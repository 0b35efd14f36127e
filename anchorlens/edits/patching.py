"""Activation patching and ablation."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, partial
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from anchorlens.arguments import instance, integer, number, one_of
from anchorlens.edits.base import Edit
from anchorlens.edits.directions import Subspace, as_tensor
from anchorlens.edits.donors import Alignment, DonorActivations, align_spans
from anchorlens.edits.heads import (
    HeadSelection,
    NeuronSelection,
    choose_neurons,
    named_layers,
    store_selections,
)
from anchorlens.edits.patterns import patch_pattern, zero_pattern
from anchorlens.edits.tokens import PrepareTokens, TokenFunction, Where, token_change
from anchorlens.engine.changes import Change, Context
from anchorlens.errors import AnchorlensError
from anchorlens.readouts.activations import AnyArray
from anchorlens.tokens.anchors import BOS, AnchorLike
from anchorlens.tokens.batch import Batch, require_same_rows

AblationMode: TypeAlias = Literal["zero", "mean", "resample", "noise"]

# Causal tracing (Meng et al. 2022) adds noise of three standard deviations.
_NOISE_SCALE = 3.0


@dataclass(frozen=True)
class Patch(Edit):
    """Give an anchor the activations that it has in a donor batch, row for row.

    Args:
        anchor: The tokens to overwrite.
        donor: The batch to take activations from.
        site: Where to patch. At `pattern`, the anchor's tokens attend as they do in the donor, key
            for key. Each must then be at the same position in both rows.
        align: What to do if the two spans differ in length. `strict` refuses. `start` and `end`
            pair tokens from that side and leave the rest alone. `mean` gives each token the mean of
            the donor's.
        heads: As for `Knockout`.
        neurons: As for `Ablate`.
        donor_anchor: The donor's tokens; by default `anchor`.
        directions: Patch only the subspace that these span, and leave the rest of each activation
            as it is. They are given as for `Project`.

    Raises:
        AnchorlensError: When it is applied, if the donor has another number of rows, if spans
            differ in length and `align` is `strict`, or if patterns differ in length.

    Example:
        Give Peru's row the subject of Japan's, and the model prefers Tokyo:

        >>> tokyo_over_lima = al.LogitDiff(" Tokyo", " Lima")
        >>> patch = al.Patch("subject", batch[1])
        >>> [al.read(model, batch[0], tokyo_over_lima, edit=e).item() > 0 for e in (None, patch)]
        [False, True]
    """

    anchor: AnchorLike
    donor: Batch
    site: str = "resid_pre"
    _: KW_ONLY
    align: Alignment = "strict"
    heads: HeadSelection = None
    neurons: NeuronSelection = None
    donor_anchor: AnchorLike | None = None
    directions: AnyArray | None = None

    def __post_init__(self) -> None:
        store_selections(self)
        if self.site == "pattern" and (self.align == "mean" or self.directions is not None):
            raise AnchorlensError(
                "A pattern is patched key for key, so it takes neither align='mean' nor "
                "directions=. The site 'q' takes both."
            )
        if self.directions is not None:
            object.__setattr__(self, "directions", as_tensor(self.directions, "directions"))
            if self.neurons is not None:
                raise AnchorlensError("Give neurons= or directions=, not both.")

    @property
    def label(self) -> str:
        kind = "Patch" if self.directions is None else "Subspace patch"
        return f"{kind} of {self.site} at {self.anchor}"

    def changes(self, context: Context) -> list[Change]:
        require_same_rows(context.batch, self.donor)
        context = named_layers(context, self.heads, self.neurons)
        source = self.donor.mask(self.anchor if self.donor_anchor is None else self.donor_anchor)
        target = context.batch.mask(self.anchor)
        index = align_spans(target, source, self.align)
        donor = DonorActivations(context, self.site, self.donor, source, mean=self.align == "mean")
        if self.site == "pattern":
            choose_neurons(context, self.site, self.neurons)
            change = patch_pattern(donor, self.anchor, index, self.heads)
        else:
            change = self._token_change(context, donor.copier(torch.arange(len(self.donor)), index))
        return [replace(change, redundant=donor.redundant(target, index), from_donor=True)]

    def _token_change(self, context: Context, copier: PrepareTokens) -> Change:
        change = partial(
            token_change, context, self.anchor, self.site, self.heads, new_tokens=False
        )
        if self.directions is None:
            return change(copier, neurons=self.neurons)
        subspace = Subspace(context, self.site, self.directions, self.heads)

        def copy_within(copy: TokenFunction, x: Tensor, where: Where) -> Tensor:
            return subspace.replace(x, copy(x, where), where.layer)

        return subspace.limit(change(lambda rows: partial(copy_within, copier(rows))))


@dataclass(frozen=True)
class Ablate(Edit):
    """Remove the information in an anchor's activations.

    Args:
        anchor: The tokens to ablate.
        site: Where to ablate. At `pattern` the mode must be `zero`, and the anchor's tokens then
            attend to nothing.
        mode: `zero`, the default, writes zeros. `mean` writes the mean over the anchor's tokens in
            `reference`. `resample` writes those of another row, drawn from `reference`. `noise`
            adds Gaussian noise.
        reference: The batch that `mean` and `resample` draw on. If it has no anchors but `bos`,
            all of its tokens are used.
        heads: As for `Knockout`.
        neurons: At `mlp_post`, the neurons to edit; by default all. A list applies at every layer;
            `{5: [20, 131]}` or `[(5, 20), (5, 131)]` names neurons by layer.
        scale: The standard deviation of the noise, by default 3. With a `reference`, the unit is
            the standard deviation there. Without one, it is each token's own root mean square.
        seed: Seeds the random draws. A row's draws depend only on this and on its own tokens.

    Raises:
        AnchorlensError: If `mean` or `resample` has no `reference`, or if `reference` or `scale`
            is given without a `mode`.

    Example:
        >>> edit = al.Ablate("subject", "mlp_out", mode="mean", reference=batch)
        >>> curve = al.sweep(model, batch, edit, al.LogProb("answer"))
        >>> curve.effect.mean(0).argmin().item()  # The first MLP matters most.
        0
    """

    anchor: AnchorLike
    site: str = "resid_pre"
    _: KW_ONLY
    mode: AblationMode | None = None
    reference: Batch | None = None
    heads: HeadSelection = None
    neurons: NeuronSelection = None
    scale: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        store_selections(self)
        if self.mode is None and (self.reference is not None or self.scale is not None):
            raise AnchorlensError(
                "Without mode= an ablation writes zeros, and has no use for reference= or scale=. "
                "Add mode='mean', 'resample' or 'noise'."
            )
        mode = one_of("zero" if self.mode is None else self.mode, "mode", get_args(AblationMode))
        scale = number(_NOISE_SCALE if self.scale is None else self.scale, "scale", least=0)
        object.__setattr__(self, "mode", mode)
        object.__setattr__(self, "scale", scale)
        integer(self.seed, "seed")
        if self.site == "pattern" and mode != "zero":
            raise AnchorlensError(
                f"Patterns differ in length, so mode={mode!r} has no meaning at 'pattern'. Use "
                "mode='zero' or a Patch there, or ablate the site 'q' or 'z'."
            )
        if self.reference is not None:
            instance(self.reference, "reference", Batch, "Give the batch to draw on.")
        elif self.mode in ("mean", "resample"):
            raise AnchorlensError(
                f"mode={self.mode!r} needs reference=, a Batch to draw on, "
                "so that results do not depend on which rows run together."
            )

    @property
    def label(self) -> str:
        return f"{str(self.mode).capitalize()} ablation of {self.site} at {self.anchor}"

    def changes(self, context: Context) -> list[Change]:
        context = named_layers(context, self.heads, self.neurons)
        if self.site == "pattern":
            choose_neurons(context, self.site, self.neurons)
            return [zero_pattern(context, self.anchor, self.heads)]
        # Draws are made for the batch's own tokens, so they cannot extend to generated ones.
        fixed = self.mode in ("zero", "mean")
        prepare = self._prepare(context)
        change = token_change(
            context,
            self.anchor,
            self.site,
            self.heads,
            prepare,
            neurons=self.neurons,
            new_tokens=fixed,
        )
        return [replace(change, from_donor=self.mode == "resample")]

    def _prepare(self, context: Context) -> PrepareTokens:
        if self.mode == "zero":
            return lambda _: lambda x, _: torch.zeros_like(x)
        if self.mode == "noise":
            return self._noise(context)
        donor = self._reference(context)
        if self.mode == "mean":
            mean, _ = donor.moments()
            return lambda _: lambda x, where: mean[where.layer]
        drawn = donor.draw_rows(self.seed)
        # A longer span repeats the drawn one, so that no token is left as it was.
        width = int(context.batch.mask(self.anchor).sum(-1).max())
        return donor.copier(drawn, torch.arange(width) % donor.mask.sum(-1)[drawn, None])

    def _noise(self, context: Context) -> PrepareTokens:
        seeds = context.batch.seeds(self.seed)
        counts, scale = context.batch.mask(self.anchor).sum(-1).tolist(), self.scale or 0.0
        deviation = None if self.reference is None else self._reference(context).moments()[1]

        def add_noise(x: Tensor, where: Where) -> Tensor:
            @cache
            def draw(row: int) -> Tensor:
                generator = torch.Generator().manual_seed(seeds[row] + where.layer)
                return torch.randn(counts[row], *x.shape[1:], generator=generator)

            pairs = zip(where.row.tolist(), where.index.tolist(), strict=True)
            noise = torch.stack([draw(row)[index] for row, index in pairs]).to(x.device)
            if deviation is None:
                return x + scale * x.float().square().mean(-1, keepdim=True).sqrt() * noise
            return x + scale * deviation[where.layer] * noise

        return lambda _: add_noise

    def _reference(self, context: Context) -> DonorActivations:
        assert self.reference is not None
        anchor = self.anchor if self.reference.anchors.keys() - {BOS} else "all"
        return DonorActivations(context, self.site, self.reference, self.reference.mask(anchor))
