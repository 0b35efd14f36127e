"""Tokens with named anchors."""

from collections.abc import Mapping, Sequence
from copy import copy
from hashlib import blake2b
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Int, Integer, Shaped
from torch import Tensor
from torch.nn.functional import pad

from anchorlens import ops
from anchorlens.arguments import instance, integer, integers, per_row
from anchorlens.errors import AnchorlensError, error_summary
from anchorlens.tokens import display
from anchorlens.tokens.anchors import Anchor, AnchorLike, as_anchor

_MaskLike: TypeAlias = Shaped[Tensor | np.ndarray, "batch pos"] | Sequence[Sequence[int]]

# Seven bytes always fit the signed 64-bit integer that torch takes as a seed.
_SEED_BYTES = 7
# An error names this many rows, and counts the rest.
_ROWS_NAMED = 5


class Batch:
    """Rows of tokens, padded on either side, with a mask for each named anchor.

    Args:
        tokens: Token ids, as a tensor, a numpy array or nested lists.
        anchors: For each name, a mask of the tokens that it covers.
        attention_mask: Which tokens are real. By default all: it is never guessed from a pad id.
        tokenizer: Lets the batch show its tokens as text, in Jupyter and in `print(batch)`.

    Attributes:
        rows: The number of each row: 0, 1, 2 and so on in a new batch. A row keeps its number in
            `batch[...]`, and metrics, transforms and losses are given that number.

    Raises:
        AnchorlensError: If the shapes differ, a row is empty or has padding in its middle, or an
            anchor covers padding.

    Example:
        >>> tokens = model.to_tokens(["I like Paris", "I like Rome"])
        >>> own = al.Batch(tokens, {"city": (torch.arange(4) == 3).expand(2, 4)})
        >>> own
        Batch(2 rows, 4 positions, anchors: city)
        >>> own[1].keep("city").tokens.shape
        torch.Size([1, 1])
    """

    def __init__(
        self,
        tokens: Integer[Tensor | np.ndarray, "batch pos"] | Sequence[Sequence[int]],
        anchors: Mapping[str, _MaskLike],
        attention_mask: _MaskLike | None = None,
        tokenizer: Any = None,
    ) -> None:
        tokens = _as_tensor("tokens", tokens)
        if tokens.ndim != 2 or tokens.is_floating_point() or tokens.dtype == torch.bool:
            raise AnchorlensError(
                f"tokens must be integers of shape [batch, pos], not {tokens.dtype} "
                f"of shape {list(tokens.shape)}."
            )
        self.tokens, self.rows = tokens.long(), torch.arange(len(tokens))
        given = torch.ones_like(self.tokens) if attention_mask is None else attention_mask
        self.attention_mask = self._as_mask("attention_mask", given).long()
        instance(anchors, "anchors", Mapping, "Give a dict from names to masks.")  # type: ignore[type-abstract]
        if taken := [name for name in anchors if name == "all" or not isinstance(name, str)]:
            raise AnchorlensError(f"An anchor's name is any text but 'all', so not {taken[0]!r}.")
        self.anchors = {name: self._as_mask(f"Anchor {name!r}", m) for name, m in anchors.items()}
        self.tokenizer = tokenizer
        real = self.real
        require(real.any(-1), "There are no tokens")
        if not real.all():
            require((real | ops.before(real) | ops.after(real)).all(-1), "There is padding mid-row")
            for name, mask in self.anchors.items():
                require((real | ~mask.cpu()).all(-1), f"Anchor {name!r} covers padding")

    def _as_mask(self, name: str, given: _MaskLike) -> Bool[Tensor, "batch pos"]:
        mask = _as_tensor(name, given).to(self.tokens.device)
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
        """A batch from lists of token ids, which are padded on the right.

        Each anchor has a list of positions for each row. Negative positions count from
        the end of their own row.
        """
        if any(isinstance(row, int) for row in tokens):
            raise AnchorlensError("tokens is a list of rows. Put a single row in a list.")
        flat, lengths = _flattened(tokens, "tokens")
        if not len(lengths):
            raise AnchorlensError("There are no rows to make a batch of.")
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(real.shape, dtype=np.int64)
        ids[real] = flat
        masks = {name: _positions_to_mask(name, at, lengths) for name, at in anchors.items()}
        return cls(ids, masks, real, tokenizer)

    @classmethod
    def concat(cls, batches: Sequence["Batch"]) -> "Batch":
        """The rows of several batches, numbered anew, with the anchors that all of them have."""
        if isinstance(batches, Batch) or not (batches := per_row(batches, "batches")):
            raise AnchorlensError("concat takes a list of one or more batches.")
        tokens, anchors = zip(*(batch.to_rows() for batch in batches), strict=True)
        shared = [name for name in anchors[0] if all(name in other for other in anchors)]
        return cls.from_rows(
            [row for part in tokens for row in part],
            {name: [row for part in anchors for row in part[name]] for name in shared},
            batches[0].tokenizer,
        ).to(batches[0].tokens.device)

    def to_rows(
        self, anchor: AnchorLike = "all"
    ) -> tuple[list[list[int]], dict[str, list[list[int]]]]:
        """The tokens of `anchor`, and each anchor's positions among them, for `from_rows`."""
        kept = self.mask(anchor)
        position = kept.cumsum(-1) - 1
        masks = {name: mask.cpu() & kept for name, mask in self.anchors.items()}
        return ragged(self.tokens.cpu(), kept), {n: ragged(position, m) for n, m in masks.items()}

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: Any) -> "Batch":
        """Some rows, by index, slice, list or mask. The padding stays as it is."""
        if isinstance(rows, str | Anchor):
            raise AnchorlensError("batch[...] takes rows. For tokens, use batch.keep(anchor).")
        index = chosen_rows(rows, len(self))
        part = copy(self)
        part.tokens, part.attention_mask = self.tokens[index], self.attention_mask[index]
        part.rows, part.anchors = self.rows[index], {n: m[index] for n, m in self.anchors.items()}
        return part

    def numbered(self, rows: Int[Tensor, " batch"] | Sequence[int] | None = None) -> "Batch":
        """The same batch with other `rows`; by default 0, 1, 2 and so on."""
        batch = copy(self)
        batch.rows = torch.arange(len(self)) if rows is None else torch.as_tensor(rows).cpu()
        if batch.rows.shape != self.rows.shape:
            raise AnchorlensError(f"rows needs one number for each of the {len(self)} rows.")
        return batch

    def to(self, device: str | torch.device) -> "Batch":
        """The same batch on a device. `mask` and `rows` stay on the CPU, to index any tensor."""
        batch = copy(self)
        batch.tokens, batch.attention_mask = self.tokens.to(device), self.attention_mask.to(device)
        batch.anchors = {name: mask.to(device) for name, mask in self.anchors.items()}
        return batch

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
        mask = self._resolve(anchor)[:, :-1].contiguous()
        if not allow_empty:
            require(mask.any(-1), f"Anchor {str(anchor)!r} is empty")
        return mask

    def covers_new_tokens(self, anchor: AnchorLike) -> Bool[Tensor, " batch"]:
        """Whether a token added to each row would belong to the anchor, as with `~` or `.after`."""
        return self._resolve(anchor)[:, -1]

    def _resolve(self, anchor: AnchorLike) -> Bool[Tensor, "batch column"]:
        real = pad(self.real, (0, 1), value=True)
        masks = {name: pad(mask.cpu(), (0, 1)) for name, mask in self.anchors.items()}
        return as_anchor(anchor).resolve({"all": real, **masks}, real)

    def with_anchors(self, **anchors: _MaskLike) -> "Batch":
        """The same tokens with more anchors."""
        batch = Batch(self.tokens, {**self.anchors, **anchors}, self.attention_mask, self.tokenizer)
        return batch.numbered(self.rows)

    def keep(self, anchor: AnchorLike) -> "Batch":
        """A batch of only the tokens of an anchor. The other anchors move with their tokens."""
        kept = Batch.from_rows(*self.to_rows(anchor), self.tokenizer)
        return kept.numbered(self.rows).to(self.tokens.device)

    def seeds(self, seed: int) -> list[int]:
        """A random seed for each row that depends on `seed` and its tokens, but on no other row."""
        rows, seed = ragged(self.tokens.cpu(), self.real), integer(seed, "seed")
        keys = (repr((seed, row)).encode() for row in rows)
        return [int.from_bytes(blake2b(key, digest_size=_SEED_BYTES).digest()) for key in keys]

    def __repr__(self) -> str:
        (rows, width), names = self.tokens.shape, display.escaped(", ".join(self.anchors))
        return f"Batch({rows} rows, {width} positions, anchors: {names})"

    def __str__(self) -> str:
        shown = self[: display.MAX_ROWS]
        if not len(shown):
            return repr(self)
        rows = display.batch_text(*shown.to_rows(), self.tokenizer, shown.rows.tolist(), len(self))
        return f"{self!r}\n{rows}"

    def _repr_html_(self) -> str:
        shown = self[: display.MAX_ROWS]
        return display.batch_html(*shown.to_rows(), self.tokenizer, n_rows=len(self))


def chosen_rows(rows: Any, n_rows: int) -> Int[Tensor, " row"]:
    """The rows that an index, a slice, a list or a mask chooses."""
    rows = rows.cpu().numpy() if isinstance(rows, Tensor) else rows
    try:
        return torch.tensor(np.arange(n_rows)[rows].copy()).reshape(-1)
    except IndexError as error:
        raise _NoSuchRow(
            f"There are {n_rows} rows. Choose some by index, slice, list, or a mask with an entry "
            f"for each ({error_summary(error)})."
        ) from None


class _NoSuchRow(AnchorlensError, IndexError):
    """It is an `IndexError` too, because that is what ends a `for` loop over the rows."""


def _as_tensor(name: str, given: Any) -> Tensor:
    try:
        # A copy, since torch cannot share a numpy array that is read-only or reversed.
        return torch.as_tensor(given.copy() if isinstance(given, np.ndarray) else given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AnchorlensError(
            f"{name} is not a [batch, pos] array ({error}). For ragged lists use Batch.from_rows."
        ) from None


def _flattened(given: Any, name: str) -> tuple[Int[np.ndarray, " entry"], Int[np.ndarray, " row"]]:
    """The integers of all rows, and how many each row has."""
    rows = per_row(given, name)
    if {*map(type, rows)} != {list} or not {*map(type, chain.from_iterable(rows))} <= {int}:
        rows = [integers(row, f"Each row of {name}") for row in rows]
    try:
        flat = np.fromiter(chain.from_iterable(rows), np.int64)
    except OverflowError:
        raise AnchorlensError(f"A number in {name} is too large.") from None
    return flat, np.fromiter(map(len, rows), np.int64)


def _positions_to_mask(
    name: str, positions: Any, lengths: Int[np.ndarray, " batch"]
) -> Bool[np.ndarray, "batch pos"]:
    if len(positions) != len(lengths):
        raise AnchorlensError(f"Anchor {name!r} needs a list of positions for each row.")
    at, counts = _flattened(positions, f"the positions of {name!r}")
    row, length = np.arange(len(lengths)).repeat(counts), lengths.repeat(counts)
    if len(outside := row[(at < -length) | (at >= length)]):
        inside = np.bincount(outside, minlength=len(lengths)) == 0
        require(torch.from_numpy(inside), f"Anchor {name!r} has a position past the end")
    mask = np.zeros((len(lengths), lengths.max()), dtype=bool)
    mask[row, at % length] = True
    return mask


def ragged(values: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"]) -> list[list[int]]:
    """The masked values of each row, as lists."""
    flat = iter(values[mask].tolist())
    return [list(islice(flat, length)) for length in mask.sum(-1).tolist()]


def require(holds: Bool[Tensor, " batch"], problem: str, remedy: str = "") -> None:
    """Raise an error that names the rows where a condition fails."""
    if not holds.all():
        rows = (~holds).nonzero().flatten().tolist()
        named = ", ".join(map(str, rows[:_ROWS_NAMED]))
        if len(rows) > _ROWS_NAMED:
            named += f" and {len(rows) - _ROWS_NAMED} more"
        noun = "row" if len(rows) == 1 else "rows"
        raise AnchorlensError(f"{problem} in {noun} {named}. {remedy}".strip())


def require_same_rows(batch: Batch, donor: Batch) -> None:
    """Check that both are batches, and that the donor has a row for each row of the batch."""
    instance(batch, "batch", Batch, "Make one with encode or encode_text.")
    instance(donor, "The donor", Batch, "Make a batch of it with encode or encode_text.")
    if len(donor) != len(batch):
        raise AnchorlensError(
            f"The donor has {len(donor)} rows and the batch {len(batch)}; they pair row for row."
        )
