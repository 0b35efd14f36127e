"""Reads activations along fixed directions while a model generates, with no pass of its own."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.engine.hooks import PreparedEdit
from anchorlens.engine.layout import Layout
from anchorlens.models import Adapter, Hook


@dataclass(frozen=True, eq=False)
class Projection:
    """Linear functions of a token's activations at one site: each sums over layers and features.

    Attributes:
        site: Where to read.
        weight: The weights of each function.
        of_layer: A layer, and further functions that read it alone. Their results come last.
    """

    site: str
    weight: Float[Tensor, "layer d_model function"]
    of_layer: tuple[int, Float[Tensor, "d_model further"]] | None = None


class Projector:
    """Computes a projection for the tokens that run. It keeps no activation."""

    kept: Float[Tensor, "slot function"]

    def __init__(self, projection: Projection) -> None:
        self.site, self._weights = projection.site, list(projection.weight.float())
        self._terms: dict[int, list[Tensor]] = defaultdict(list)
        self._n_functions = projection.weight.shape[-1]
        self._layer, further = projection.of_layer or (0, self._weights[0][:, :0])
        self._weights[self._layer] = torch.cat([self._weights[self._layer], further], 1)

    def hooks(self, model: Adapter, edit: PreparedEdit) -> list[Hook]:
        """The hooks that pass each layer's activations to `add`.

        An edit's hooks are attached later than these. So at its layers, this joins the end of it.
        """
        layers, hooks = range(len(self._weights)), []
        model.token_site(self.site, layers)
        for layer in layers:
            if layer in edit:
                edit[layer].append((self.site, self._add_edited))
            else:
                hooks += model.hooks(self.site, layer, partial(self.add, layer))
        return hooks

    def _add_edited(self, activation: Tensor, at: Layout) -> Tensor:
        self.add(at.layer, activation)
        return activation

    def add(self, layer: int, activation: Tensor) -> None:
        """Project a layer's activations. A pass may bring its tokens in several calls, in order."""
        weight = self._weights[layer] = self._weights[layer].to(activation.device)
        self._terms[layer].append(activation.reshape(-1, len(weight)).float() @ weight)

    def keep(self, slots: Int[Tensor, "..."], n_slots: int) -> None:
        """Put what `take` gives in some slots of `kept`. A spare one, -1, is for filler tokens."""
        found = self.take()
        if not hasattr(self, "kept"):
            self.kept = found.new_empty(n_slots + 1, found.shape[1])
        self.kept[slots.flatten()] = found

    def take(self) -> Float[Tensor, "token function"]:
        """The result for the tokens of the pass that has just ended."""
        terms, self._terms, n = self._terms, defaultdict(list), self._n_functions
        parts = [part[:, :n] for calls in terms.values() for part in calls]
        joined = torch.cat([part.to(parts[0].device) for part in parts])
        summed = joined.unflatten(0, (len(terms), -1)).sum(0)
        return torch.cat([summed.cpu(), torch.cat(terms[self._layer])[:, n:].cpu()], 1)
