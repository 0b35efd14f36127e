"""Which heads an edit applies to."""

from collections.abc import Iterable, Mapping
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


def choose_heads(
    context: Context, site: str, heads: HeadSelection
) -> Bool[Tensor, "layer head"] | None:
    """The chosen heads of each layer, if the site has heads."""
    model, edited = context.model, context.layers
    count = model.n_heads(site)
    if count is None and heads is not None:
        raise AnchorlensError(f"The site {site!r} has no heads. Those that do are q, k, v, pattern and z.")
    if count is None:
        return None
    chosen = torch.full((model.n_layers, count), heads is None)
    if heads is None:
        return chosen
    if not (pairs := _pairs(heads)):
        raise AnchorlensError("No heads were given, so nothing would happen.")
    for layer, head in pairs:
        if not 0 <= head < count:
            kind = "key-value heads" if site in ("k", "v") else "heads"
            raise AnchorlensError(f"No head {head} at {site!r}: it has {count} {kind}.")
        layers = check_layers(layer, model.n_layers)
        if layer is not None and layers[0] not in edited:
            raise AnchorlensError(
                f"heads= names layer {layer}, but the edit applies only at layers {list(edited)}. "
                "Leave layers= out."
            )
        chosen[list(layers), head] = True
    return chosen


def _pairs(heads: Any) -> list[tuple[int | None, int]]:
    """Each head with its layer, or with None for every layer."""
    if isinstance(heads, Mapping):
        layers = zip(integers(list(heads), "The keys of heads"), heads.values(), strict=True)
        return [(layer, head) for layer, some in layers for head in integers(some, "heads")]
    if hasattr(heads, "columns"):
        raise AnchorlensError("heads cannot be a table. Give list(zip(its layers, its heads)).")
    given = heads.tolist() if hasattr(heads, "tolist") else heads
    given = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if given and all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in given):
        pairs = (integers(pair, "A (layer, head) pair") for pair in given)
        return [(layer, head) for layer, head in pairs]
    listed = integers(given, "heads, unless it is a dict or (layer, head) pairs,")
    if len(set(listed)) < len(listed):
        raise AnchorlensError(
            f"heads={heads!r} names a head twice. List head numbers, not a mask; "
            "write one head of one layer as [(layer, head)]."
        )
    return [(None, head) for head in listed]
