"""Gates: weights on the differences that edits make. Their gradients estimate the effects."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.engine.changes import Apply, Change
from anchorlens.engine.layout import Layout
from anchorlens.errors import AnchorlensError
from anchorlens.models.adapters.sites import EDGE_SITES
from anchorlens.transfers import sent_to


def gated(change: Change, gate: Float[Tensor, "batch layer head"]) -> list[Change]:
    """Changes that add `gate` times the difference which `change` would make."""
    pending: list[Tensor] = []

    def record_difference(apply: Apply, x: Tensor, at: Layout) -> Tensor:
        pending.append(difference(change.site, x.detach(), apply(x.detach(), at)).detach())
        return x

    def adding(rows: Int[Tensor, " row"]) -> Apply:
        # The gradient of an index is as large as what it indexes, so these rows are cut out once.
        rows = rows.sort().values
        by_layer = gate[rows].unbind(1)

        def add_difference(x: Tensor, at: Layout) -> Tensor:
            weight = by_layer[at.layer][torch.searchsorted(rows, at.row.contiguous())]
            return x + spread(weight, change.site, x) * pending.pop().to(x)

        return add_difference

    return [
        replace(change, prepare=lambda rows: partial(record_difference, change.prepare(rows))),
        replace(change, site=gated_site(change.site), prepare=adding),
    ]


def gated_site(site: str) -> str:
    """Where an edit's difference is added. A score of -inf has no finite one; its pattern does."""
    return "pattern" if site == "scores" else site


def is_residual(change: Change) -> bool:
    """Whether a change is to the residual stream itself."""
    return change.site.startswith("resid")


def difference(site: str, x: Tensor, edited: Tensor) -> Tensor:
    """What an edit at `site` changes at its `gated_site`."""
    return _pattern(edited) - _pattern(x) if site == "scores" else edited - x


def _pattern(scores: Tensor) -> Tensor:
    # Padding on the left can have nothing to attend to, and a softmax of only -inf is NaN.
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)


def spread(weight: Float[Tensor, "sequence query head"], site: str, x: Tensor) -> Tensor:
    """A weight for each token and head, in a shape that multiplies the activation `x`."""
    if site in EDGE_SITES:
        weight = rearrange(weight, "seq query head -> seq head query")
    return sent_to(weight if x.ndim == 3 else weight[..., None], x)


def total(values: Sequence[Tensor]) -> Float[Tensor, ""]:
    """The sum of a readout over the rows of some runs, whose gradient is that of each row."""
    if values[0].ndim != 1:
        raise AnchorlensError("attribute needs a readout that gives one number for each example.")
    return torch.cat(list(values)).sum()
