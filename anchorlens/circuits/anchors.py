"""Splits the tokens of a batch by anchor, so that an edge can be scored and kept at each apart."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import TypeAlias

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.errors import AnchorlensError
from anchorlens.tokens.anchors import Anchor, AnchorLike
from anchorlens.tokens.batch import Batch, require

By: TypeAlias = AnchorLike | Sequence[AnchorLike] | Mapping[str, AnchorLike] | None

#: The name of the tokens that are in none of the anchors.
OTHER = "other"


def named_anchors(by: By) -> dict[str, AnchorLike]:
    """The anchors of `by=`, under their names."""
    if by is None:
        return {}
    listed = [by] if isinstance(by, str | Anchor) else by
    if not isinstance(listed, Mapping | Sequence) or not listed:
        raise AnchorlensError(f"by must be an anchor, or a list or dict of them, not {by!r:.80}.")
    pairs = listed.items() if isinstance(listed, Mapping) else zip(listed, listed, strict=True)
    named = {str(name): anchor for name, anchor in pairs}
    if OTHER in named:
        raise AnchorlensError(
            f"{OTHER!r} names the tokens outside the anchors of by=. Use a dict to rename yours."
        )
    return named


def anchor_index(batch: Batch, anchors: Mapping[str, AnchorLike]) -> Int[Tensor, "batch pos"]:
    """For each token, which of the anchors it is in. Those in none come last."""
    masks = {name: batch.mask(anchor) for name, anchor in anchors.items()}
    for one, other in combinations(masks, 2):
        require(
            ~(masks[one] & masks[other]).any(-1),
            f"The anchors {one!r} and {other!r} of by= overlap",
            "Take one out of the other with & and ~.",
        )
    index = torch.full(batch.tokens.shape, len(masks))
    for number, mask in enumerate(masks.values()):
        index[mask] = number
    return index


def can_attend(
    index: Int[Tensor, "batch pos"], active: Bool[Tensor, "batch pos"], n_anchors: int
) -> Bool[Tensor, "anchor anchor"]:
    """Whether, in some row, an active token of one anchor is at or after one of another."""
    masks = (index == torch.arange(n_anchors)[:, None, None]) & active
    return masks.flatten(1).float() @ (masks.cumsum(-1) > 0).flatten(1).float().T > 0
