"""Splits any edit into one edit for each token of its anchor, for `each_position`.

It works on an edit's `Change`s, so no edit needs to know of it. Each part hides the other tokens
from the change's function, and starts its branch at its own token.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor
from torch.nn.functional import pad

from anchorlens import ops
from anchorlens.engine.changes import Apply, Change, wrapped
from anchorlens.engine.layout import Layout
from anchorlens.errors import AnchorlensError
from anchorlens.tokens.batch import Batch, ragged
from anchorlens.tokens.display import token_text


def split_by_position(
    edits: Sequence[Sequence[Change]], batch: Batch, queries: bool
) -> tuple[list[list[Change]], Shaped[np.ndarray, "example edit position"]]:
    """The changes for each edit and position in turn, and the text of the token that they edit.

    The text is `None` where a row's anchor has ended. With `queries`, edits to attention edges are
    split by their queries, and not by their keys.
    """
    if queries:
        edits = [[replace(change, keys=None) for change in changes] for changes in edits]
    anchors = [_anchor(changes) for changes in edits]
    width = max(int(anchor.sum(-1).max()) for anchor in anchors)
    if not width:
        raise AnchorlensError("The edit touches no token of the batch, so it has no positions.")
    parts, texts = [], np.full((len(batch), len(edits), width), None)
    text = cache(partial(token_text, batch.tokenizer))
    for edit, (changes, anchor) in enumerate(zip(edits, anchors, strict=True)):
        shared = [replace(change, prepare=_keeping_last(change.prepare)) for change in changes]
        for position in range(width):
            token = pad(anchor & (anchor.cumsum(-1) == position + 1), (0, 1))
            parts.append([_limited(change, token) for change in shared])
        for row, ids in enumerate(ragged(batch.tokens, anchor)):
            texts[row, edit, : len(ids)] = [text(token_id) for token_id in ids]
    return parts, texts


def _anchor(changes: Sequence[Change]) -> Bool[Tensor, "batch pos"]:
    """The tokens that any of the changes acts on."""
    masks = [change.touched if change.keys is None else change.keys for change in changes]
    return torch.stack(masks).any(0)[:, :-1]


def _keeping_last(prepare: Callable[[Tensor], Apply]) -> Callable[[Tensor], Apply]:
    """All positions prepare the same rows in turn, so this runs their donors only once."""
    kept: dict[tuple[int, ...], Apply] = {}

    def once(rows: Int[Tensor, " row"]) -> Apply:
        if (key := tuple(rows.tolist())) not in kept:
            kept.clear()
            kept[key] = prepare(rows)
        return kept[key]

    return once


def _limited(change: Change, token: Bool[Tensor, "batch column"]) -> Change:
    """The part of a change that acts on one token of each row."""
    if change.keys is None:
        touched, limit = change.touched & token, _at_token
    else:
        key = change.keys & token
        touched, limit = change.touched & (ops.after(key) | (key & change.self_edge)), _from_key
    return replace(
        change, touched=touched, prepare=lambda rows: wrapped(limit, change.prepare(rows), token)
    )


def _at_token(apply: Apply, token: Bool[Tensor, "batch column"], x: Tensor, at: Layout) -> Tensor:
    active = at.tokens(token)
    return apply(x, replace(at, active=active)) if active.any() else x


def _from_key(apply: Apply, token: Bool[Tensor, "batch column"], x: Tensor, at: Layout) -> Tensor:
    row = at.row[:, :, None]
    edges = token[row, at.columns[row, at.key_position[:, None]]]
    return torch.where(edges[:, None].to(x.device), apply(x, at), x)
