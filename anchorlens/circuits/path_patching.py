"""Path patching (Wang et al. 2022): a patch that only some later components see.

The sender is patched as by `Patch`, but the pass goes on with its own activation. What the patch
would have added to the residual stream is kept, and added to the input of each receiver. That takes
one pass. The engine starts it at the first receiver, since nothing below that changes.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache, partial, reduce
from operator import or_
from typing import Any, Literal, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens import ops
from anchorlens.arguments import check_layers, one_of
from anchorlens.circuits.runs import without_filler
from anchorlens.edits import Patch
from anchorlens.edits.heads import HeadSelection, choose_heads
from anchorlens.engine.changes import Apply, Change, Context, PathHooks, SenderPath
from anchorlens.engine.hooks import SITE_ORDER
from anchorlens.engine.layout import Layout
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter
from anchorlens.models.decomposition import HEAD_INPUTS, Decomposition, decompose
from anchorlens.readouts import LOGITS

_SENDER_SITES = ("z", "attn_out", "mlp_out", "resid_pre")
#: For each site and layer that receives, its heads that do. An MLP and the logits have none.
_Receivers: TypeAlias = dict[tuple[str, int], list[int]]

# An entry lasts as long as the changes that use it, and keeps alive the objects whose ids it has.
_fetches: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


@dataclass(frozen=True)
class PathPatch(Patch):
    """Patch only the direct path from a component to some receivers.

    The receivers read the residual stream as if the sender's output were the donor's. Everything
    else, the MLPs in between included, sees the sender's own output. What the receivers then write
    goes on to all later layers.

    The sender is at the layers that the edit applies at, so a sweep moves it and leaves the
    receivers in place. A sender that comes after all of them has no effect.

    Args:
        anchor: The tokens at which the sender writes and the receivers read.
        donor: The batch to take the sender's output from.
        site: The sender: `z` for heads, `attn_out` for all of a layer's, `mlp_out` for an MLP, or
            `resid_pre` at layer 0 for the embedding.
        to: The receivers: heads by layer, as `[(9, 9), (10, 0)]` or `{9: [9, 6]}`, or `"logits"`.
            With `to_site="mlp_in"`, the layers of MLPs.
        to_site: Which input of the receivers: `q`, `k` or `v`, a list of those, or `mlp_in`. At `k`
            and `v`, heads are key-value heads.
        align: As for `Patch`.
        heads: The senders at `z`, as for `Knockout`.
        donor_anchor: As for `Patch`.
        directions: As for `Patch`.

    Raises:
        AnchorlensError: As `Patch` does. When it is applied, also if no sender comes before a
            receiver, or if the model's blocks cannot be split into heads and MLPs.

    Example:
        Which head writes the capital straight into the logits?

        >>> path = al.PathPatch("answer.before.last", batch[1], to="logits")
        >>> curve = al.sweep(model, batch[0], path, al.LogitDiff(" Lima", " Tokyo"), al.each_head())
        >>> divmod(curve.effect.argmin().item(), 12)
        (9, 8)
    """

    site: str = "z"
    _: KW_ONLY
    to: HeadSelection | Literal["logits"]
    to_site: str | Iterable[str] = "q"

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(self.site, "sender site", _SENDER_SITES)
        if isinstance(self.to, Iterator):
            object.__setattr__(self, "to", tuple(self.to))
        if self.to_site != "mlp_in":
            several = isinstance(self.to_site, Iterable) and not isinstance(self.to_site, str)
            sites = list(self.to_site) if several else [self.to_site]
            if not sites or not all(site in HEAD_INPUTS for site in sites):
                raise AnchorlensError(
                    f"to_site is 'q', 'k', 'v', a list of those, or 'mlp_in'; not {sites!r:.80}."
                )
            object.__setattr__(self, "to_site", tuple(dict.fromkeys(sites)))
        if isinstance(self.to, str) and (self.to != LOGITS or self.to_site != ("q",)):
            raise AnchorlensError(
                "to must be heads such as [(9, 9)], or else 'logits' with no to_site."
            )

    @property
    def label(self) -> str:
        sites = self.to_site if isinstance(self.to_site, str) else ", ".join(self.to_site)
        to = LOGITS if isinstance(self.to, str) else sites
        return f"Path patch to {to} from {self.site} at {self.anchor}"

    def changes(self, context: Context) -> list[Change]:
        (change,), model = super().changes(context), context.model
        parts, receivers = decompose(model), self._receivers(context)
        if self.site == "resid_pre" and change.layers != (0,):
            raise AnchorlensError(
                "resid_pre is a sender only at layer 0, where it is the embedding. Add .at(0)."
            )
        senders = {
            place: [k for k in change.layers if _sends(parts, (self.site, k), place)]
            for place in receivers
        }
        if not any(senders.values()):
            raise AnchorlensError(
                f"No path leads from {self.site} at layers {list(change.layers)} to the receivers, "
                "so nothing would happen. They must come after the sender."
            )
        receivers = {place: heads for place, heads in receivers.items() if senders[place]}

        def start() -> tuple[PathHooks, "partial[Tensor]"]:
            carrier = _Carrier(model, parts, change.touched, receivers, senders)
            return carrier.hooks(), partial(carrier.send, self.site)

        layers = frozenset([0, *(layer for _, layer in receivers)])
        path = SenderPath(tuple(receivers), layers, start)
        return [replace(change, prepare=self._shared(context, change), path=path)]

    def _shared(self, context: Context, change: Change) -> Callable[[Tensor], Apply]:
        """The paths of one call that have the same sender share one run of the donor."""
        objects = context.model, context.batch, self.donor, self.directions
        anchor = self.anchor if self.donor_anchor is None else self.donor_anchor
        masks = change.touched, self.donor.mask(anchor), change.heads
        contents = (mask is not None and mask.numpy().tobytes() for mask in masks)
        key = (*map(id, objects), *contents, self.site, self.align, change.layers)
        fetch = lru_cache(maxsize=1)(lambda rows: change.prepare(torch.tensor(rows)))
        fetch = _fetches.setdefault(key, fetch)
        return lambda rows: fetch(tuple(rows.tolist()))

    def _receivers(self, context: Context) -> _Receivers:
        n_layers, to = context.model.n_layers, self.to
        if isinstance(to, str):
            return {("resid_post", n_layers - 1): []}
        if self.to_site == "mlp_in" and to is not None:
            context.model.check_site("mlp_in")
            return {("mlp_in", layer): [] for layer in check_layers(to, n_layers)}  # type: ignore[arg-type]
        # A bare list would mean those heads of every layer, and (9, 6) is easily meant as one head.
        listed = getattr(to, "tolist", lambda: to)()
        pairs = isinstance(listed, Iterable) and all(isinstance(x, list | tuple) for x in listed)
        if not (pairs or isinstance(to, Mapping)):
            raise AnchorlensError(
                f"to={to!r:.80} does not name heads by layer. Write [(layer, head), ...], "
                "{layer: [head, ...]} or 'logits'."
            )
        anywhere = replace(context, layers=tuple(range(n_layers)))
        return {
            (site, layer): chosen.nonzero()[:, 0].tolist()
            for site in self.to_site
            for layer, chosen in enumerate(choose_heads(anywhere, site, to))  # type: ignore[arg-type]
            if chosen.any()
        }


def _sends(parts: Decomposition, sender: tuple[str, int], receiver: tuple[str, int]) -> bool:
    """Whether what is written at one site and layer is part of what is read at another."""
    if parts.parallel and receiver[0] == "mlp_in":
        receiver = "q", receiver[1]
    return (sender[1], SITE_ORDER.index(sender[0])) < (receiver[1], SITE_ORDER.index(receiver[0]))


@dataclass
class _HeadInputs:
    """The stream that the heads of the running block read, and what paths have made of it."""

    resid: Tensor
    patched: dict[tuple[str, int], Tensor] = field(default_factory=dict)


# A head's norm acts on the sum of all that it receives, so the paths of one call share this.
_head_inputs: WeakKeyDictionary[Adapter, _HeadInputs] = WeakKeyDictionary()


class _Carrier:
    """Holds what the senders of one path have sent, from their layers to those of the receivers.

    A token is known by an id, which counts through the runs, the rows and the columns.
    """

    def __init__(
        self,
        model: Adapter,
        parts: Decomposition,
        anchor: Bool[Tensor, "batch column"],
        receivers: _Receivers,
        senders: dict[tuple[str, int], list[int]],
    ) -> None:
        self.model, self.heads, self.anchor = model, parts.heads, anchor
        self.receivers, self.senders = receivers, senders
        # For each sender's layer: sorted ids, and what it adds to the stream at each.
        self.sent: dict[int, tuple[Int[Tensor, " id"], Float[Tensor, "id d_model"]]] = {}

    def hooks(self) -> PathHooks:
        attending = sorted({layer for site, layer in self.receivers if site in HEAD_INPUTS})
        return [
            ("resid_pre", 0, self._forget),
            *(("block_in", layer, self._enter_block) for layer in attending),
            *((site, layer, partial(self._receive, site)) for site, layer in self.receivers),
        ]

    def send(self, site: str, patch: Apply, x: Tensor, at: Layout) -> Tensor:
        """Keep what a patch would add to the stream, and leave the activation as it is."""
        tokens = without_filler(at.tokens(self.anchor), self._ids(at))
        if not tokens.any() or not any(at.layer in layers for layers in self.senders.values()):
            return x
        ids, sent = self._ids(at)[tokens], patch(x, at)[tokens].float() - x[tokens]
        if site == "z":
            heads = self.heads[at.layer]
            sent = heads.output_change(x[tokens], heads.output(sent)[:, None])[:, 0]
        # On the plain route, each sample of a prompt has its own copy of the prompt's tokens.
        ids, index, copies = ids.unique(return_inverse=True, return_counts=True)
        sent = ops.sum_rows(sent, index, len(ids)) / copies.to(sent)[:, None]
        if at.layer in self.sent:
            ids, sent = map(torch.cat, zip(self.sent[at.layer], (ids, sent), strict=True))
        ids, index = ids.unique(return_inverse=True)
        self.sent[at.layer] = ids, ops.sum_rows(sent, index, len(ids))
        return x

    def _forget(self, x: Tensor, at: Layout) -> Tensor:
        """A pass begins. On the plain route, the one before it held the same tokens."""
        for layer, (ids, sent) in self.sent.items():
            others = ~torch.isin(ids, self._ids(at))
            self.sent[layer] = ids[others], sent[others]
        return x

    def _enter_block(self, x: Tensor, at: Layout) -> Tensor:
        _head_inputs[self.model] = _HeadInputs(x)
        return x

    def _receive(self, site: str, x: Tensor, at: Layout) -> Tensor:
        ids, layers = self._ids(at), self.senders[site, at.layer]
        arriving = [self._arriving(ids, *self.sent[k]) for k in layers if k in self.sent]
        tokens = reduce(or_, (found for found, _ in arriving), torch.zeros_like(at.active))
        if not tokens.any():
            return x
        index = torch.cat([found[tokens].nonzero()[:, 0] for found, _ in arriving])
        sent = torch.cat([values.to(x.device) for _, values in arriving])
        change = ops.sum_rows(sent, index, int(tokens.sum()))
        if site not in HEAD_INPUTS:
            return ops.replace(x, tokens, x[tokens] + change)
        inputs, new = _head_inputs[self.model], x[tokens].float()
        for head in self.receivers[site, at.layer]:
            resid, one = inputs.patched.get((site, head), inputs.resid), slice(head, head + 1)
            new[:, one] += self.heads[at.layer].input_change(
                site, resid[tokens], change[:, None], one
            )
            inputs.patched[site, head] = ops.replace(resid, tokens, resid[tokens] + change)
        return ops.replace(x, tokens, new)

    def _arriving(
        self,
        ids: Int[Tensor, "sequence query"],
        known: Int[Tensor, " id"],
        sent: Float[Tensor, "id d_model"],
    ) -> tuple[Bool[Tensor, "sequence query"], Float[Tensor, "token d_model"]]:
        """The tokens to which one layer has sent something, and what it has sent."""
        # A branch that starts above a sender takes what that sent in the untouched run, which is
        # something if the path is the `under` of a sweep.
        wanted = torch.where(torch.isin(ids, known), ids, ids % self.anchor.numel())
        found = torch.isin(wanted, known)
        return found, sent[torch.searchsorted(known, wanted[found])]

    def _ids(self, at: Layout) -> Int[Tensor, "sequence query"]:
        in_run = at.row * self.anchor.shape[1] + at.column
        return in_run if at.run is None else in_run + at.run * self.anchor.numel()
