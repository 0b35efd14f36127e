"""What every edit is: a value that, given a model and a batch, yields changes to activations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.edits.heads import Heads, choose_heads
from anchorlens.edits.layout import Layout
from anchorlens.models import Adapter, Hook, Model
from anchorlens.readouts import Readout
from anchorlens.tokens.anchors import AnchorLike
from anchorlens.tokens.batch import Batch

Apply: TypeAlias = Callable[[Tensor, Layout], Tensor]


@dataclass(frozen=True)
class Change:
    """An edit's work at one site of one batch.

    Attributes:
        site: Where it hooks.
        touched: The tokens whose activations it alters. Those before them need not run again.
        prepare: Given the rows that are about to run, fetches what they need and gives the hook.
        heads: The heads that it applies to at each layer, if the site has heads.
        redundant: Touched tokens to which it gives just what the untouched model has there.
        held: How many activations `prepare` fetches for each touched token.
    """

    site: str
    touched: Bool[Tensor, "batch column"]
    prepare: Callable[[Int[Tensor, " row"]], Apply]
    heads: Bool[Tensor, "layer head"] | None = None
    redundant: Bool[Tensor, "batch pos"] | None = None
    held: int = 0


@dataclass(frozen=True)
class Context:
    """What an edit may draw on.

    Attributes:
        model: The model.
        batch: The rows to edit.
        layers: Every layer at which the edit will be applied.
        read: Reads another batch on the untouched model.
        generating: Whether tokens will be added to the rows.
    """

    model: Adapter
    batch: Batch
    layers: tuple[int, ...]
    read: Callable[[Batch, Readout], Tensor]
    generating: bool = False

    def mask(self, anchor: AnchorLike, *, new_tokens: bool = True) -> Bool[Tensor, "batch column"]:
        """An anchor's tokens, and a last column that says whether generated tokens belong to it."""
        beyond = self.batch.covers_new_tokens(anchor) & new_tokens
        mask = self.batch.mask(anchor, allow_empty=self.generating and bool(beyond.all()))
        return torch.cat([mask, beyond[:, None]], dim=1)

    def heads(self, site: str, heads: Heads) -> Bool[Tensor, "layer head"] | None:
        """Which of a site's heads are chosen at each layer, if it has heads."""
        return choose_heads(self.model, site, heads, self.layers)


class Edit(ABC):
    """Something done to the model's activations. `a + b` does both."""

    @abstractmethod
    def changes(self, context: Context) -> list[Change]:
        """Check the edit against a model and a batch, and say what it does to them."""

    @property
    def label(self) -> str:
        """Names the edit in figures."""
        return type(self).__name__

    def hooks(
        self, model: Model, batch: Batch, layers: int | Iterable[int] | None = None
    ) -> list[Hook]:
        """Ordinary `fwd_hooks` that apply the edit to `batch.tokens`, by default at all layers."""
        from anchorlens.engine import edit_hooks

        return edit_hooks(model, batch, self, layers)

    def __add__(self, other: "Edit") -> "Edit":
        return _Both(self, other) if isinstance(other, Edit) else NotImplemented


@dataclass(frozen=True)
class _Both(Edit):
    first: Edit
    second: Edit

    def changes(self, context: Context) -> list[Change]:
        return self.first.changes(context) + self.second.changes(context)

    @property
    def label(self) -> str:
        return f"{self.first.label} + {self.second.label}"
