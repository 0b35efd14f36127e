"""Edits to the attention edges between two anchors."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

import torch
from einops import rearrange
from jaxtyping import Bool, Real
from torch import Tensor

from anchorlens import ops
from anchorlens.arguments import flag
from anchorlens.edits.base import Edit
from anchorlens.edits.heads import HeadSelection, choose_heads, named_layers, store_selections
from anchorlens.engine.changes import Change, Context, EdgeMask
from anchorlens.engine.layout import Layout
from anchorlens.errors import AnchorlensError
from anchorlens.models import check_edges
from anchorlens.tokens.anchors import AnchorLike, as_anchor
from anchorlens.tokens.batch import require
from anchorlens.transfers import sent


@dataclass(frozen=True)
class Knockout(Edit):
    """Stop tokens from attending to an anchor. By default a token keeps its edge to itself.

    Args:
        keys: The tokens to hide.
        queries: The tokens to hide them from; by default every token outside `keys`, or with
            `self_edge` every token.
        heads: By default all. A list applies at every layer; `{9: [9, 6]}` or `[(9, 9), (9, 6)]`
            names heads by layer.
        renormalize: Mask before the softmax, so that nothing leaks through its denominator. If
            false, set the edges to zero after it.
        self_edge: Also stop a token that is both a query and a key from attending to itself. A
            softmax needs one key, so if a sliding window or another knockout hides all the
            token's other keys, it keeps this one.

    Raises:
        AnchorlensError: When it is applied, if no query of some row comes after a key, if
            `self_edge` would cut all of a token's edges before the softmax, or if the model can
            pass information between tokens by other means than attention.

    Example:
        >>> edit = al.Knockout("subject", "answer.before.last")
        >>> curve = al.sweep(model, batch, edit, al.LogProb("answer"), al.window(5))
        >>> curve.effect.mean(0).argmin().item() > 5  # Late layers fetch the answer.
        True
        >>> own = al.Knockout("answer.before.last", self_edge=True)
        >>> al.sweep(model, batch, own, al.LogProb("answer")).effect.shape
        torch.Size([3, 12])
    """

    keys: AnchorLike
    queries: AnchorLike | None = None
    _: KW_ONLY
    heads: HeadSelection = None
    renormalize: bool = True
    self_edge: bool = False

    def __post_init__(self) -> None:
        store_selections(self)
        flag(self.renormalize, "renormalize")
        flag(self.self_edge, "self_edge")

    @property
    def label(self) -> str:
        return f"Knockout of {self.keys}"

    def changes(self, context: Context) -> list[Change]:
        queries = "all" if self.self_edge and self.queries is None else self.queries
        model_dtype = context.model.embedding.dtype

        def cut(x: Tensor, edges: Tensor, at: Layout) -> Tensor:
            if not self.renormalize:
                return ops.rescale(x, edges, 0.0)
            if not self.self_edge:
                return ops.knock_out(x, edges)
            # A query's own score goes far below any real one, but stays above those of masked keys.
            # Its weight is then exactly zero, unless the query has no other key left.
            floor = max(torch.finfo(x.dtype).min, torch.finfo(model_dtype).min) / 2
            own = edges & at.self_edges
            return torch.where(sent(own, x.device), x.clamp(max=floor), ops.knock_out(x, edges))

        site = "scores" if self.renormalize else "pattern"
        change = edge_change(context, site, self.keys, queries, self.heads, cut, self.self_edge)
        if self.self_edge and self.renormalize:
            other_keys = context.batch.real & ~context.mask(self.keys)[:, :-1]
            require(
                ~(change.touched[:, :-1] & (other_keys.cumsum(-1) == 0)).any(-1),
                "With self_edge=True, a token would have nothing left to attend to",
                "Leave the row's first token out of the keys, or pass renormalize=False.",
            )
        return [change]


@dataclass(frozen=True, eq=False)
class Rescale(Edit):
    """Multiply attention from `queries` to earlier `keys`, after the softmax.

    Args:
        keys: The tokens attended to.
        queries: The tokens that attend; `None` for every token outside `keys`.
        factor: A number, or a `[batch]`, `[batch, layer]` or `[1, layer]` tensor. `backward` can
            train it.
        heads: As for `Knockout`.

    Raises:
        AnchorlensError: If `factor` is not a number or a tensor. When it is applied, if `factor`
            has another shape or is not finite, and where `Knockout` would.

    Example:
        >>> edits = al.Rescale("subject", None, 0.0), al.Knockout("subject", renormalize=False)
        >>> torch.allclose(*(al.read(model, batch, al.LogProb("answer"), edit=e) for e in edits))
        True
    """

    keys: AnchorLike
    queries: AnchorLike | None
    factor: int | float | Real[Tensor, "..."]
    _: KW_ONLY
    heads: HeadSelection = None

    def __post_init__(self) -> None:
        store_selections(self)
        if isinstance(self.factor, str | Mapping | None) or callable(self.factor):
            raise AnchorlensError(f"factor must be a number or a tensor, not {self.factor!r:.80}.")

    @property
    def label(self) -> str:
        return f"Rescaling of {self.keys}"

    def changes(self, context: Context) -> list[Change]:
        if not (factor := torch.as_tensor(self.factor)).isfinite().all():
            raise AnchorlensError("factor must be finite.")
        shape = (len(context.batch), context.model.n_layers)
        if factor.ndim > 2 or any(
            n not in (1, m) for n, m in zip(factor.shape, shape, strict=False)
        ):
            raise AnchorlensError(
                f"factor has shape {list(factor.shape)}; it must be a number, "
                f"[batch] or [batch, layer], here {list(shape)}."
            )

        def scale(pattern: Tensor, edges: Tensor, at: Layout) -> Tensor:
            table = (factor if factor.ndim == 2 else factor.reshape(-1, 1)).expand(shape)
            return ops.rescale(pattern, edges, table[at.row, at.layer][:, None, :, None])

        return [edge_change(context, "pattern", self.keys, self.queries, self.heads, scale)]


def edge_change(
    context: Context,
    site: str,
    keys: AnchorLike,
    queries: AnchorLike | None,
    heads: HeadSelection,
    act: Callable[[Tensor, Bool[Tensor, "sequence #head query key"], Layout], Tensor],
    self_edge: bool = False,
) -> Change:
    """The change that calls `act(scores or pattern, edges, layout)` on edges between anchors.

    At `scores`, `act` may only hide edges, as an `EdgeMask` does.
    """
    check_edges(context.model, site)
    context = named_layers(context, heads)
    queries = ~as_anchor(keys) if queries is None else queries
    key_mask, query_mask = context.mask(keys), context.mask(queries)
    touched = query_mask & ops.after(ops.first(key_mask))
    touched[:, -1] |= query_mask[:, -1] & key_mask[:, -1]
    if self_edge:
        touched |= query_mask & key_mask
    require(
        (touched if context.generating else touched[:, :-1]).any(-1),
        f"No token of {str(queries)!r} comes after a token of {str(keys)!r}",
        "Tokens attend only backwards, so there is no edge to edit.",
    )
    chosen = choose_heads(context, site, heads)
    assert chosen is not None

    def apply(x: Tensor, at: Layout) -> Tensor:
        edges = at.edges(query_mask, key_mask, self_edge)
        if heads is not None or at.head is not None:
            edges = edges & rearrange(at.heads(chosen), "seq query head -> seq head query 1")
        return act(x, edges, at)

    marked = EdgeMask(apply) if site == "scores" else apply
    return Change(
        site, context.layers, touched, lambda _: marked, chosen, keys=key_mask, self_edge=self_edge
    )
