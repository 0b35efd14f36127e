"""Anchors say which tokens, by name, without knowing any batch."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.nn.functional import pad

from anchorlens import ops
from anchorlens.errors import AnchorlensError

_PROPERTIES = {"first": ops.first, "last": ops.last, "before": ops.before, "after": ops.after}
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **_PROPERTIES,
    "~": operator.invert,
    "|": operator.or_,
    "&": operator.and_,
}


@dataclass(frozen=True, repr=False)
class Anchor:
    """A named set of tokens in each row, or an expression over such sets.

    `Anchor("all")` is every token of a row. `Anchor("generated")` is the tokens that `generate`
    adds, both while it runs and in `Generation.batch`. Combine anchors with `|`, `&` and `~`. You
    can pass a string wherever an anchor is taken, and the string may end in properties:
    `"subject.last"`.

    Args:
        name: The name of one of a batch's anchors, "all" or "generated".
        operands: The anchors that an expression combines. The operators set this; leave it out.

    Raises:
        AnchorlensError: If it is given several names, or is used with `or`, `and` or `not`.

    Example:
        >>> rest = al.Anchor("question") & ~al.Anchor("subject")
        >>> model.tokenizer.decode(batch.tokens[0, batch.mask(rest)[0]])
        'The capital of is'
        >>> batch.mask("subject").sum(-1), batch.mask("subject.last").sum(-1)
        (tensor([1, 1, 2]), tensor([1, 1, 1]))
    """

    name: str
    operands: tuple["Anchor", ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not all(isinstance(a, Anchor) for a in self.operands):
            raise AnchorlensError("Anchor takes one name. Join several as Anchor('a') | 'b'.")

    def __bool__(self) -> bool:
        raise AnchorlensError("Combine anchors with |, & and ~, not with `or`, `and` and `not`.")

    @property
    def first(self) -> "Anchor":
        """Its first token."""
        return Anchor("first", (self,))

    @property
    def last(self) -> "Anchor":
        """Its last token."""
        return Anchor("last", (self,))

    @property
    def before(self) -> "Anchor":
        """All tokens before its first. The one just before is `.before.last`."""
        return Anchor("before", (self,))

    @property
    def after(self) -> "Anchor":
        """All tokens after its last. The one just after is `.after.first`."""
        return Anchor("after", (self,))

    def __invert__(self) -> "Anchor":
        return Anchor("~", (self,))

    def __or__(self, other: "AnchorLike") -> "Anchor":
        return Anchor("|", (self, as_anchor(other)))

    def __and__(self, other: "AnchorLike") -> "Anchor":
        return Anchor("&", (self, as_anchor(other)))

    __ror__ = __or__
    __rand__ = __and__

    def __str__(self) -> str:
        match self.operands:
            case (left, right):
                return f"({left} {self.name} {right})"
            case (inner,):
                return f"(~{inner})" if self.name == "~" else f"{inner}.{self.name}"
        return self.name

    def __repr__(self) -> str:
        return f"Anchor({str(self)!r})"

    def resolve(
        self, masks: dict[str, Bool[Tensor, "batch column"]], real: Bool[Tensor, "batch column"]
    ) -> Bool[Tensor, "batch column"]:
        """Evaluate the expression on named masks. It never selects outside `real`.

        The masks have one more column than the tokens, which stands for tokens that are generated
        later. Those are never an anchor's first or last token.
        """
        if self.name == GENERATED:
            later = pad(torch.zeros_like(real[:, :-1]), (0, 1), value=True)
            return masks.get(GENERATED, later) | later
        if self.operands == (Anchor(GENERATED),) and self.name != "~" and GENERATED not in masks:
            if self.name == "before":
                return pad(real[:, :-1], (0, 1))
            raise AnchorlensError(
                f"Anchor {str(self)!r} is known only once the tokens have been generated. Use it "
                "on Generation.batch. The token that predicts the first of them is 'prompt.last'."
            )
        if self.operands:
            operands = [operand.resolve(masks, real) for operand in self.operands]
            if self.name in _PROPERTIES:
                operands = [pad(operands[0][:, :-1], (0, 1))]
            return _OPERATIONS[self.name](*operands) & real
        if self.name in masks:
            return masks[self.name]
        stem, _, suffix = self.name.rpartition(".")
        if stem and suffix in _PROPERTIES:
            return Anchor(suffix, (Anchor(stem),)).resolve(masks, real)
        raise AnchorlensError(f"Unknown anchor {self.name!r}. This batch has: {', '.join(masks)}.")


AnchorLike: TypeAlias = Anchor | str

#: The name of the anchor that `encode` and `encode_text` give to a row's BOS token.
BOS = "bos"
#: The name of the anchor of generated tokens, which every batch has.
GENERATED = "generated"
#: The final token of each row.
FINAL = Anchor("all").last


def as_anchor(anchor: AnchorLike) -> Anchor:
    """Accept an anchor or its name."""
    if not isinstance(anchor, Anchor | str):
        raise AnchorlensError(
            f"An anchor is a name or an Anchor, not a {type(anchor).__name__}. "
            "Join several as Anchor('a') | 'b', and name a mask with batch.with_anchors(name=mask)."
        )
    return Anchor(anchor) if isinstance(anchor, str) else anchor
