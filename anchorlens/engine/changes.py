"""All that the engine knows of an edit: given a `Context`, it returns a list of `Change`s."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias, runtime_checkable

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.arguments import check_layers, instance
from anchorlens.engine.layout import Layout
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter
from anchorlens.tokens.anchors import AnchorLike
from anchorlens.tokens.batch import Batch

Layers: TypeAlias = int | Iterable[int] | None
#: Takes an activation and its layout, and returns the edited activation.
Apply: TypeAlias = Callable[[Tensor, Layout], Tensor]


class EdgeMask(partial[Tensor]):
    """Marks a function of attention scores that does nothing but hide some edges.

    It may be given the attention mask in place of the scores, so that those are never computed.
    """


def wrapped(wrapper: Callable[..., Tensor], apply: Apply, *args: Any) -> Callable[..., Tensor]:
    """`partial(wrapper, apply, *args)`, for a wrapper that leaves an `EdgeMask` one."""
    return (EdgeMask if isinstance(apply, EdgeMask) else partial)(wrapper, apply, *args)


#: The hooks of an edit: the site and layer of each, and its function.
PathHooks: TypeAlias = list[tuple[str, int, Apply]]


@dataclass(frozen=True, eq=False)
class SenderPath:
    """Carries what a change does to a few later activations, and hides it from all others.

    Attributes:
        receivers: The sites and layers that it alters, whichever layers a step edits.
        layers: The layers at which it has hooks.
        start: Called when some rows are about to run. It returns the path's hooks, and a function
            that takes the place of the change's own and is given that as its first argument.
    """

    receivers: tuple[tuple[str, int], ...]
    layers: frozenset[int]
    start: Callable[[], tuple[PathHooks, Callable[[Apply, Tensor, Layout], Tensor]]]


@dataclass(frozen=True)
class Change:
    """What an edit does at one site of one batch.

    Attributes:
        site: The site that it hooks.
        layers: The layers at which it may apply. A step of a sweep chooses among them.
        touched: The tokens whose activations it alters. Those before them need not run again.
        prepare: Takes the rows that are about to run, fetches what they need, and returns the
            function that edits an activation.
        heads: The heads that it applies to at each layer, if the site has heads.
        redundant: Touched tokens to which it gives just what the untouched model has there.
        from_donor: Whether `prepare` fetches donor activations for the touched tokens.
        keys: If it edits the attention edges to some tokens, those tokens. A sweep by position
            then takes them one at a time, and not the touched ones.
        self_edge: Whether those edges include a key's edge to itself.
        path: If only some receivers see the change, the path to them.
    """

    site: str
    layers: tuple[int, ...]
    touched: Bool[Tensor, "batch column"]
    prepare: Callable[[Int[Tensor, " row"]], Apply]
    heads: Bool[Tensor, "layer head"] | None = None
    redundant: Bool[Tensor, "batch pos"] | None = None
    from_donor: bool = False
    keys: Bool[Tensor, "batch column"] | None = None
    self_edge: bool = False
    path: SenderPath | None = None


@dataclass(frozen=True)
class Context:
    """The model, the batch and the layers that an edit is applied to.

    `generating` says whether tokens will be added to the rows.
    """

    model: Adapter
    batch: Batch
    layers: tuple[int, ...]
    generating: bool = False

    def mask(self, anchor: AnchorLike, *, new_tokens: bool = True) -> Bool[Tensor, "batch column"]:
        """An anchor's tokens, and a last column that says whether generated tokens belong to it."""
        beyond = self.batch.covers_new_tokens(anchor) & new_tokens
        mask = self.batch.mask(anchor, allow_empty=self.generating and bool(beyond.all()))
        return torch.cat([mask, beyond[:, None]], dim=1)


@runtime_checkable
class EditLike(Protocol):
    """The part of `anchorlens.Edit` that the engine calls."""

    def changes(self, context: Context) -> list[Change]:
        """What the edit does to a model and a batch."""


def bind(edit: EditLike, context: Context) -> list[Change]:
    """Check that the user gave an edit, and return its changes."""
    instance(edit, "The edit", EditLike, "Give one such as Knockout('subject'). Join edits with +.")  # type: ignore[type-abstract]
    return edit.changes(context)


def edited_layers(model: Adapter, edit: EditLike | None, layers: Layers) -> tuple[int, ...]:
    """The layers at which an optional edit applies."""
    if edit is None and layers is not None:
        raise AnchorlensError("Layers were given for an edit to apply at, but there is no edit.")
    return () if edit is None else check_layers(layers, model.n_layers)


def first_touched(
    changes: Iterable[Change], batch: Batch, skip_redundant: bool = False
) -> Int[Tensor, " batch"]:
    """The position of the first token that any change alters; the row's length if none does."""
    touched = torch.zeros_like(batch.real)
    for change in changes:
        skipped = change.redundant if skip_redundant else None
        touched |= change.touched[:, :-1] if skipped is None else change.touched[:, :-1] & ~skipped
    return ((touched.cumsum(-1) == 0) & batch.real).sum(-1)
