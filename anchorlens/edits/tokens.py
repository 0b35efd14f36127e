"""What all edits to an anchor's tokens share: finding those tokens, and replacing their values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens import ops
from anchorlens.edits.heads import (
    HeadSelection,
    NeuronSelection,
    choose_heads,
    choose_neurons,
    named_layers,
)
from anchorlens.engine.changes import Change, Context
from anchorlens.engine.layout import Layout
from anchorlens.models import token_site
from anchorlens.tokens.anchors import AnchorLike
from anchorlens.transfers import sent, sent_to, take


@dataclass(frozen=True)
class Where:
    """Tells the function of a `Transform` which tokens it has been given.

    Attributes:
        layer: The layer that is running.
        row: For each token, the number of its row in `batch.rows`.
        index: For each token, its place within the anchor, from 0.

    Example:
        >>> strength = torch.tensor([1.0, 1.0, 0.0])
        >>> edit = al.Transform("subject", lambda x, where: x * strength[where.row, None].to(x))
        >>> (al.read(model, batch, al.KL(), edit=edit, layers=0) > 1e-3).tolist()
        [False, False, True]
    """

    layer: int
    row: Int[Tensor, " token"]
    index: Int[Tensor, " token"]


#: Takes the activations of some of an anchor's tokens, and returns new ones.
TokenFunction: TypeAlias = Callable[[Float[Tensor, "token ..."], Where], Float[Tensor, "..."]]
#: Takes the rows that are about to run, fetches what they need, and returns their function.
PrepareTokens: TypeAlias = Callable[[Int[Tensor, " row"]], TokenFunction]


def token_change(
    context: Context,
    anchor: AnchorLike,
    site: str,
    heads: HeadSelection,
    prepare: PrepareTokens,
    *,
    neurons: NeuronSelection = None,
    new_tokens: bool = True,
) -> Change:
    """The change that passes an anchor's activations through a function.

    Without `new_tokens`, it leaves generated tokens alone even if they belong to the anchor.
    """
    context = named_layers(context, heads, neurons)
    chosen = choose_heads(context, token_site(context.model, site, context.layers), heads)
    chosen_neurons = choose_neurons(context, site, neurons)
    mask = context.mask(anchor, new_tokens=new_tokens)
    index = mask.cumsum(-1) - 1

    def apply(function: TokenFunction, activation: Tensor, at: Layout) -> Tensor:
        tokens = at.tokens(mask)
        if not tokens.any():
            return activation
        old, row = take(activation, tokens), at.row[tokens]
        place = index[row, at.column[tokens]]
        if (generated := at.column[tokens] == mask.shape[1] - 1).any():
            # Generated tokens share one column, so they are counted from the end of their prompt.
            prompt_end = (at.columns[row[generated]] < mask.shape[1] - 1).sum(-1)
            place[generated] += at.position[tokens][generated] - prompt_end
        new = sent_to(function(old, Where(at.layer, row, place)), old)
        if chosen is not None:
            new = torch.where(sent(at.heads(chosen)[tokens][:, :, None], old.device), new, old)
        if chosen_neurons is not None:
            new = torch.where(sent(chosen_neurons[at.layer], old.device), new, old)
        return ops.replace(activation, tokens, new)

    return Change(site, context.layers, mask, lambda rows: partial(apply, prepare(rows)), chosen)
