"""Which heads or neurons an edit applies to."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool
from torch import Tensor

from anchorlens.arguments import check_layers, integers
from anchorlens.engine.changes import Context
from anchorlens.errors import AnchorlensError

#: The same heads at every layer; or heads by layer, as a dict or as `(layer, head)` pairs.
HeadSelection: TypeAlias = (
    int | Iterable[int] | Mapping[int, int | Iterable[int]] | Iterable[tuple[int, int]] | None
)
#: Neurons are named as heads are.
NeuronSelection: TypeAlias = HeadSelection


def choose_heads(
    context: Context, site: str, heads: HeadSelection
) -> Bool[Tensor, "layer head"] | None:
    """The chosen heads of each layer, if the site has heads."""
    count = context.model.n_heads(site)
    if count is None and heads is not None:
        raise AnchorlensError(
            f"The site {site!r} has no heads. Those that do are q, k, v, pattern and z."
        )
    if count is None:
        return None
    if heads is None:
        return torch.ones(context.model.n_layers, count, dtype=torch.bool)
    units = "key-value heads" if site in ("k", "v") else "heads"
    return _mask(context, heads, "head", count, f"at {site!r}: it has {count} {units}")


def choose_neurons(
    context: Context, site: str, neurons: NeuronSelection
) -> Bool[Tensor, "layer neuron"] | None:
    """The chosen neurons of each layer, if any were named."""
    if neurons is None:
        return None
    if site != "mlp_post":
        raise AnchorlensError(f"The site {site!r} has no neurons. They are at the site 'mlp_post'.")
    count = context.model.width(site)
    return _mask(context, neurons, "neuron", count, f"at {site!r}: it has {count} neurons")


def named_layers(
    context: Context, heads: HeadSelection, neurons: NeuronSelection = None
) -> Context:
    """The context without the layers in which no head or neuron is chosen."""
    unit, given = ("head", heads) if neurons is None else ("neuron", neurons)
    if given is None:
        return context
    by_layer = _by_layer(context, given, unit)
    return replace(context, layers=tuple(k for k in context.layers if k in by_layer))


def store_selections(edit: Any) -> None:
    """Replace an edit's one-use iterators, such as `heads=zip(...)`, with their entries."""
    for name in ("heads", "neurons"):
        if isinstance(given := getattr(edit, name, None), Iterator):
            object.__setattr__(edit, name, tuple(given))


def _mask(
    context: Context, given: Any, unit: str, count: int, where: str
) -> Bool[Tensor, "layer unit"]:
    chosen = torch.zeros(context.model.n_layers, count, dtype=torch.bool)
    for layer, indices in _by_layer(context, given, unit).items():
        if outside := [index for index in indices if not 0 <= index < count]:
            raise AnchorlensError(f"No {unit} {outside[0]} {where}.")
        chosen[layer, indices] = True
    return chosen


def _by_layer(context: Context, given: Any, unit: str) -> dict[int, list[int]]:
    """The heads or neurons of each layer that has any."""
    n_layers, named = context.model.n_layers, _pairs(given, unit)
    if not named:
        raise AnchorlensError(f"No {unit}s were given, so nothing would happen.")
    if named[0][0] is None:
        return {layer: [index for _, index in named] for layer in range(n_layers)}
    by_layer: dict[int, list[int]] = {}
    for layer, index in named:
        by_layer.setdefault(check_layers(layer, n_layers)[0], []).append(index)
    if outside := sorted(by_layer.keys() - set(context.layers)):
        raise AnchorlensError(
            f"{unit}s= names layer {outside[0]}, but the edit applies only at layers "
            f"{list(context.layers)}. Leave layers= and .at() out."
        )
    return by_layer


def _pairs(given: Any, unit: str) -> list[tuple[int | None, int]]:
    """Each head or neuron with its layer, or with None for every layer."""
    name = f"{unit}s"
    if isinstance(given, Mapping):
        layers = zip(integers(list(given), f"The keys of {name}"), given.values(), strict=True)
        return [(layer, index) for layer, some in layers for index in integers(some, name)]
    if hasattr(given, "columns"):
        raise AnchorlensError(f"{name} cannot be a table. Give list(zip(its layers, its {name})).")
    plain = given.tolist() if hasattr(given, "tolist") else given
    plain = list(plain) if isinstance(plain, Iterable) and not isinstance(plain, str) else [plain]
    if plain and all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in plain):
        pairs = (integers(pair, f"A (layer, {unit}) pair") for pair in plain)
        return [(layer, index) for layer, index in pairs]
    listed = integers(plain, f"{name}, unless it is a dict or (layer, {unit}) pairs,")
    if len(set(listed)) < len(listed):
        raise AnchorlensError(
            f"{name}={given!r:.80} names a {unit} twice. List {unit} numbers, not a mask; "
            f"write one {unit} of one layer as [(layer, {unit})]."
        )
    return [(None, index) for index in listed]
