"""Edits along directions in a site's activations: adding a vector, and removing a subspace."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import ops
from anchorlens.arguments import number
from anchorlens.edits.base import Edit
from anchorlens.edits.heads import HeadSelection, NeuronSelection, named_layers, store_selections
from anchorlens.edits.tokens import Where, token_change
from anchorlens.engine.changes import Change, Context
from anchorlens.errors import AnchorlensError, reraised_as
from anchorlens.models import token_site
from anchorlens.readouts.activations import AnyArray
from anchorlens.tokens.anchors import AnchorLike


@dataclass(frozen=True, eq=False)
class Add(Edit):
    """Steer: add `strength * vector` to each of an anchor's tokens.

    In `generate` it also applies to new tokens that belong to the anchor. `backward` can train the
    vector and the strength.

    Args:
        anchor: The tokens to steer.
        vector: `[d_model]`, or `[layer, d_model]` with a vector for each of the model's layers. It
            is not normalised. At other sites it is as wide as what `Activations` reads there.
        site: Where to add it.
        strength: A number, or a `[batch]` tensor with one for each row.
        heads: As for `Knockout`. Only these heads get their part of the vector.
        neurons: As for `Ablate`.

    Raises:
        AnchorlensError: If `vector` or `strength` is not made of numbers. When it is applied, if
            either has another shape or is not finite.

    Example:
        The difference between two subjects moves Peru's row towards Japan's answer:

        >>> subjects = al.read(model, batch, al.Activations("resid_pre", "subject"))
        >>> steer = al.Add("subject", subjects[1] - subjects[0]).at(4)
        >>> tokyo_over_lima = al.LogitDiff(" Tokyo", " Lima")
        >>> [al.read(model, batch[0], tokyo_over_lima, edit=e).item() > 0 for e in (None, steer)]
        [False, True]
    """

    anchor: AnchorLike
    vector: AnyArray
    site: str = "resid_pre"
    strength: float | Tensor = 1
    _: KW_ONLY
    heads: HeadSelection = None
    neurons: NeuronSelection = None

    def __post_init__(self) -> None:
        store_selections(self)
        object.__setattr__(self, "vector", as_tensor(self.vector, "vector"))
        if not isinstance(self.strength, Tensor):
            strength = number(self.strength, "strength, unless it is a [batch] tensor,")
            object.__setattr__(self, "strength", strength)

    @property
    def label(self) -> str:
        return f"Addition to {self.site} at {self.anchor}"

    def changes(self, context: Context) -> list[Change]:
        context = named_layers(context, self.heads, self.neurons)
        model, n_rows, strength = context.model, len(context.batch), torch.as_tensor(self.strength)
        shape = model.n_layers, model.width(token_site(model, self.site, context.layers))
        if self.vector.shape not in (shape, shape[1:], (1, shape[1])):
            raise AnchorlensError(
                f"vector has shape {list(self.vector.shape)}. At {self.site!r} it must be "
                f"[{shape[1]}], or {list(shape)} with a vector for each of the model's layers."
            )
        if strength.shape not in ((), (1,), (n_rows,)):
            raise AnchorlensError(
                f"strength has shape {list(strength.shape)}; it must be a number or [batch], "
                f"here [{n_rows}]."
            )
        if not (self.vector.isfinite().all() and strength.isfinite().all()):
            raise AnchorlensError("vector and strength must be finite.")

        def add(x: Tensor, where: Where) -> Tensor:
            flat = _at_least_float32(x.flatten(1))
            scale = strength.to(flat).expand(n_rows)[where.row, None]
            return (flat + scale * self.vector.expand(shape)[where.layer].to(flat)).view_as(x)

        return [
            token_change(
                context, self.anchor, self.site, self.heads, lambda _: add, neurons=self.neurons
            )
        ]


@dataclass(frozen=True, eq=False)
class Project(Edit):
    """Remove a subspace from an anchor's activations, by orthogonal projection.

    In `generate` it also applies to new tokens that belong to the anchor. `backward` can train the
    directions.

    Args:
        anchor: The tokens to edit.
        directions: Vectors that span the subspace: `[d_model]`, `[direction, d_model]` or
            `[layer, direction, d_model]`. They need not be orthogonal, of unit length or
            independent. At a site with heads they span all the heads, concatenated as in
            `Activations`; or they are `d_head` wide, and apply within each head.
        site: Where to edit.
        heads: As for `Knockout`. It needs directions that are `d_head` wide.

    Raises:
        AnchorlensError: When it is applied, if the directions have another shape, are not finite
            or are all zero. `[layer, d_model]` could mean two things, so it is refused: write
            `directions[:, None]` for one direction at each layer, or `directions[None]` for all
            of them at every layer.

    Example:
        >>> subjects = al.Activations("resid_post", "subject")
        >>> mean = al.read(model, batch, subjects).mean(0)
        >>> edit = al.Project("all", mean[:, None], "resid_post")
        >>> left = al.read(model, batch, subjects, edit=edit)
        >>> bool(torch.cosine_similarity(left, mean, dim=-1).abs().max() < 1e-4)
        True
    """

    anchor: AnchorLike
    directions: AnyArray
    site: str = "resid_pre"
    _: KW_ONLY
    heads: HeadSelection = None

    def __post_init__(self) -> None:
        store_selections(self)
        object.__setattr__(self, "directions", as_tensor(self.directions, "directions"))

    @property
    def label(self) -> str:
        return f"Projection of {self.site} at {self.anchor}"

    def changes(self, context: Context) -> list[Change]:
        context = named_layers(context, self.heads)
        subspace = Subspace(context, self.site, self.directions, self.heads)

        def remove(x: Tensor, where: Where) -> Tensor:
            return subspace.replace(x, torch.zeros_like(x), where.layer)

        change = token_change(context, self.anchor, self.site, self.heads, lambda _: remove)
        return [subspace.limit(change)]


class Subspace:
    """The span of some directions at each layer, checked against a model's site."""

    def __init__(
        self, context: Context, site: str, directions: Tensor, heads: HeadSelection
    ) -> None:
        model, shape = context.model, list(directions.shape)
        n_layers, width = model.n_layers, model.width(token_site(model, site, context.layers))
        widths = sorted({width, width // (model.n_heads(site) or 1)})
        fits = 1 <= len(shape) <= 3 and shape[-1] in widths
        if not fits or (len(shape) == 3 and shape[0] not in (1, n_layers)):
            raise AnchorlensError(
                f"directions has shape {shape}. At {site!r} it must be [d], [direction, d] or "
                f"[{n_layers} layers, direction, d], where d is {' or '.join(map(str, widths))}."
            )
        if len(shape) == 2 and shape[0] == n_layers > 1:
            raise AnchorlensError(
                f"directions has shape {shape}, and the model has {n_layers} layers. Write "
                "directions[:, None] for one direction at each layer, or directions[None] for all "
                "of them at every layer."
            )
        self._spans_heads = shape[-1] > widths[0]
        if self._spans_heads and heads is not None:
            raise AnchorlensError(
                f"These directions span all the heads. With heads=, make them {widths[0]} wide."
            )
        if not directions.isfinite().all():
            raise AnchorlensError("directions must be finite.")
        self._directions = directions
        self._layers = {layer for layer in context.layers if self._at(layer).any()}
        if not self._layers:
            raise AnchorlensError(
                f"The directions are zero at layers {list(context.layers)}, so nothing is edited."
            )
        self._cached_basis: Callable[[int, torch.device], Tensor] = cache(self._basis)

    def replace(
        self, x: Float[Tensor, "token *feature"], new: Float[Tensor, "token *feature"], layer: int
    ) -> Float[Tensor, "token *feature"]:
        """Activations that equal `new` within a layer's subspace, and `x` outside it."""
        # Directions that are being trained change between the passes of one list of hooks.
        find_basis = self._basis if self._directions.requires_grad else self._cached_basis
        basis = find_basis(layer if self._directions.ndim == 3 else 0, x.device)
        old, new = (_at_least_float32(y).reshape(-1, basis.shape[1]) for y in (x, new))
        return (old + ops.project(new - old, basis)).view_as(x)

    def limit(self, change: Change) -> Change:
        """A change without the layers that have no direction, and the heads it cannot separate."""
        layers = tuple(layer for layer in change.layers if layer in self._layers)
        return replace(change, layers=layers, heads=None if self._spans_heads else change.heads)

    def _at(self, layer: int) -> Float[Tensor, "direction d"]:
        by_layer = self._directions[(None,) * (3 - self._directions.ndim)]
        return by_layer[layer if len(by_layer) > 1 else 0]

    def _basis(self, layer: int, device: torch.device) -> Float[Tensor, "rank d"]:
        return ops.orthonormal_basis(self._at(layer)).to(device)


def as_tensor(given: Any, name: str) -> Float[Tensor, "..."]:
    """A tensor, an array or a list of either as a tensor of floats. It keeps its graph."""
    with reraised_as(f"{name} must be a tensor or an array", TypeError, ValueError, RuntimeError):
        if isinstance(given, list | tuple) and given and hasattr(given[0], "shape"):
            given = torch.stack([torch.as_tensor(part) for part in given])
        tensor = torch.as_tensor(given)
    return tensor if tensor.is_floating_point() else tensor.float()


def _at_least_float32(x: Float[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
    return x.to(torch.promote_types(x.dtype, torch.float32))
