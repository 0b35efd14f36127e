"""Tokens with named anchors."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from anchorlens import display, ops
from anchorlens.anchors import AnchorLike, as_anchor
from anchorlens.errors import AnchorlensError


class Batch:
    """Rows of tokens, padded on either side, with a mask for each named anchor.

    Args:
        tokens: Token ids.
        anchors: For each name, which tokens it covers.
        attention_mask: Which tokens are real. By default all: it is never guessed from a pad id.
        tokenizer: Lets the batch show its tokens as text in Jupyter.
    """

    def __init__(
        self,
        tokens: Int[Tensor, "batch pos"],
        anchors: Mapping[str, Bool[Tensor, "batch pos"]],
        attention_mask: Int[Tensor, "batch pos"] | Bool[Tensor, "batch pos"] | None = None,
        tokenizer: Any = None,
    ) -> None:
        self.tokens = tokens = torch.as_tensor(tokens)
        if tokens.ndim != 2 or tokens.is_floating_point():
            raise AnchorlensError(
                f"tokens must be integers of shape [batch, pos], not {tokens.dtype} "
                f"of shape {list(tokens.shape)}."
            )
        given = torch.ones_like(tokens) if attention_mask is None else attention_mask
        self.attention_mask = self._as_mask("attention_mask", given).long()
        self.anchors = {name: self._as_mask(f"Anchor {name!r}", m) for name, m in anchors.items()}
        self.tokenizer = tokenizer
        real = self.real
        require(real.any(-1), "There are no tokens")
        require((real | ops.before(real) | ops.after(real)).all(-1), "There is padding mid-row")
        for name, mask in self.anchors.items():
            require((real | ~mask.cpu()).all(-1), f"Anchor {name!r} covers padding")

    def _as_mask(self, name: str, given: Tensor) -> Bool[Tensor, "batch pos"]:
        mask = torch.as_tensor(given, device=self.tokens.device)
        if mask.shape != self.tokens.shape:
            raise AnchorlensError(
                f"{name} has shape {list(mask.shape)}, but tokens has {list(self.tokens.shape)}."
            )
        if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
            raise AnchorlensError(f"{name} must be a mask of true and false, or of ones and zeros.")
        return mask.bool()

    @classmethod
    def from_rows(
        cls,
        tokens: Sequence[Sequence[int]],
        anchors: Mapping[str, Sequence[Sequence[int]]],
        tokenizer: Any = None,
    ) -> "Batch":
        """Pad lists of token ids on the right. Each anchor is a list of positions for each row."""
        if not len(tokens):
            raise AnchorlensError("There are no rows to make a batch of.")
        ids = pad_sequence([torch.tensor(row, dtype=torch.long) for row in tokens], True)
        real = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in tokens])[:, None]
        masks = {name: torch.zeros_like(real) for name in anchors}
        for name, positions in anchors.items():
            rows = [row for row, chosen in enumerate(positions) for _ in chosen]
            masks[name][rows, [position for chosen in positions for position in chosen]] = True
        return cls(ids, masks, real, tokenizer)

    @classmethod
    def concat(cls, batches: Sequence["Batch"]) -> "Batch":
        """The rows of several batches, with the anchors that all of them have."""
        tokens, anchors = zip(*(batch.to_rows() for batch in batches), strict=True)
        shared = [name for name in anchors[0] if all(name in other for other in anchors)]
        return cls.from_rows(
            [row for part in tokens for row in part],
            {name: [row for part in anchors for row in part[name]] for name in shared},
            batches[0].tokenizer,
        )

    def to_rows(
        self, anchor: AnchorLike = "all"
    ) -> tuple[list[list[int]], dict[str, list[list[int]]]]:
        """What `from_rows` takes, for the tokens of `anchor`."""
        kept = self.mask(anchor)
        position = kept.cumsum(-1) - 1
        masks = {name: mask.cpu() & kept for name, mask in self.anchors.items()}
        return ragged(self.tokens.cpu(), kept), {n: ragged(position, m) for n, m in masks.items()}

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Any) -> "Batch":
        """Some rows, by index, slice, list or mask. The padding stays as it is."""
        rows = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
        index = torch.tensor(np.arange(len(self))[rows]).reshape(-1)
        anchors = {name: mask[index] for name, mask in self.anchors.items()}
        return Batch(self.tokens[index], anchors, self.attention_mask[index], self.tokenizer)

    @property
    def real(self) -> Bool[Tensor, "batch pos"]:
        """Which tokens are not padding, on the CPU."""
        return self.attention_mask.cpu().bool()

    @property
    def lengths(self) -> Int[Tensor, " batch"]:
        """How many real tokens each row has."""
        return self.real.sum(-1)

    def mask(self, anchor: AnchorLike, *, allow_empty: bool = False) -> Bool[Tensor, "batch pos"]:
        """The tokens of an anchor, on the CPU. A row that has none is an error unless allowed."""
        mask = self._resolve(anchor, extra=0)
        if not allow_empty:
            require(mask.any(-1), f"Anchor {str(anchor)!r} is empty")
        return mask

    def covers_new_tokens(self, anchor: AnchorLike) -> Bool[Tensor, " batch"]:
        """Whether a token added to each row would belong to the anchor, as with `~` or `.after`."""
        return self._resolve(anchor, extra=1)[:, -1]

    def _resolve(self, anchor: AnchorLike, extra: int) -> Bool[Tensor, "batch pos"]:
        named = {"all": self.real, **self.anchors}
        masks = {name: pad(mask.cpu(), (0, extra)) for name, mask in named.items()}
        return as_anchor(anchor).resolve(masks, pad(self.real, (0, extra), value=True))

    def with_anchors(self, **anchors: Bool[Tensor, "batch pos"]) -> "Batch":
        """The same tokens with more anchors."""
        return Batch(self.tokens, self.anchors | anchors, self.attention_mask, self.tokenizer)

    def keep(self, anchor: AnchorLike) -> "Batch":
        """Only the tokens of an anchor, closed up, with the anchors moved along."""
        return Batch.from_rows(*self.to_rows(anchor), self.tokenizer)

    def seeds(self, seed: int) -> list[int]:
        """A random seed for each row that depends on its tokens, and not on its company."""
        rows = ragged(self.tokens.cpu(), self.real)
        digests = (hashlib.blake2b(repr((seed, row)).encode(), digest_size=7) for row in rows)
        return [int.from_bytes(digest.digest()) for digest in digests]

    def __repr__(self) -> str:
        rows, width = self.tokens.shape
        return f"Batch({rows} rows, {width} positions, anchors: {', '.join(self.anchors)})"

    def _repr_html_(self) -> str:
        shown = self[: display.MAX_ROWS]
        return display.batch_html(*shown.to_rows(), self.tokenizer, n_rows=len(self))


def ragged(values: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"]) -> list[list[int]]:
    """The masked values of each row, as lists."""
    return [row.tolist() for row in values[mask].split(mask.sum(-1).tolist())]


def require(holds: Bool[Tensor, " batch"], problem: str, remedy: str = "") -> None:
    """Raise an error that names the rows where a condition fails."""
    if not holds.all():
        rows = (~holds).nonzero().flatten().tolist()
        named = ", ".join(map(str, rows[:5])) + (f" and {len(rows) - 5} more" if rows[5:] else "")
        raise AnchorlensError(
            f"{problem} in row{'s' if rows[1:] else ''} {named}. {remedy}".strip()
        )


def require_same_rows(batch: Batch, donor: Batch) -> None:
    """Donors give row for row."""
    if len(donor) != len(batch):
        raise AnchorlensError(
            f"The donor has {len(donor)} rows and the batch {len(batch)}; they pair row for row."
        )
