"""The senders, receivers and edges of a model, as far as a readout."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Bool
from torch import Tensor

from anchorlens.engine.hooks import SITE_ORDER
from anchorlens.engine.workload import Workload
from anchorlens.models.adapters.sites import KV_SITES
from anchorlens.models.decomposition import HEAD_INPUTS, Decomposition
from anchorlens.readouts import LOGITS

INPUT, READOUT = "input", "readout"
_STREAM_SITES = ("resid_pre", "resid_mid", "resid_post")


@dataclass(frozen=True)
class Receivers:
    """The receivers at one site of one layer. Each has an edge from the first `n_senders`."""

    site: str
    layer: int
    rows: slice
    n_senders: int


@dataclass(frozen=True)
class Graph:
    """Numbers senders and receivers in the order in which the model reaches them.

    Attributes:
        layer, site: Where the readout reads. Later components are left out.
    """

    n_heads: int
    n_kv_heads: int
    has_mlp: bool
    parallel: bool
    layer: int
    site: str

    @classmethod
    def of(cls, workload: Workload, parts: Decomposition) -> "Graph":
        """The graph that ends at the one readout of a workload."""
        (bound,), model = workload.readouts.values(), workload.model
        heads = model.cfg.n_heads, model.n_heads("k") or 1
        return cls(*heads, parts.has_mlp, parts.parallel, bound.layers[-1], bound.site)

    def heads(self, layer: int) -> slice:
        """The senders that are the heads of a layer. Its MLP comes next."""
        start = 1 + layer * (self.n_heads + self.has_mlp)
        return slice(start, start + self.n_heads)

    @cached_property
    def senders(self) -> list[str]:
        """The name of each sender."""
        names = [INPUT]
        for layer in range(self.layer + 1):
            names += [f"a{layer}.h{head}" for head in range(self.n_heads)]
            names += [f"m{layer}"] * self.has_mlp
        return names

    @cached_property
    def groups(self) -> dict[tuple[str, int], Receivers]:
        """The receivers, by site and layer. The logits read `resid_post` of the last layer."""
        last = "resid_post" if self.site == LOGITS else self.site
        sites = [*HEAD_INPUTS, *["mlp_in"] * self.has_mlp]
        places = [(site, layer) for layer in range(self.layer + 1) for site in sites]
        end = self.layer, SITE_ORDER.index(last)
        places = [(site, k) for site, k in places if (k, SITE_ORDER.index(site)) <= end]
        groups, start = {}, 0
        for site, layer in places + [(last, self.layer)] * (last in _STREAM_SITES):
            size = self.n_heads if site == "q" else self.n_kv_heads if site in KV_SITES else 1
            heads = self.heads(layer)
            n_senders = {
                "resid_mid": heads.stop,
                "mlp_in": heads.start if self.parallel else heads.stop,
                "resid_post": heads.stop + self.has_mlp,
            }.get(site, heads.start)
            groups[site, layer] = Receivers(site, layer, slice(start, start + size), n_senders)
            start += size
        return groups

    @cached_property
    def receivers(self) -> list[str]:
        """The name of each receiver. Keys and values are numbered by key-value head."""
        names = []
        for (site, layer), group in self.groups.items():
            if site in HEAD_INPUTS:
                size = group.rows.stop - group.rows.start
                names += [f"a{layer}.h{head}<{site}>" for head in range(size)]
            elif site == "mlp_in":
                names.append(f"m{layer}")
            else:
                names.append(LOGITS if self.site == LOGITS else READOUT)
        return names

    @cached_property
    def edges(self) -> Bool[Tensor, "receiver sender"]:
        """Which edges exist."""
        edges = torch.zeros(len(self.receivers), len(self.senders), dtype=torch.bool)
        for group in self.groups.values():
            edges[group.rows, : group.n_senders] = True
        return edges

    @cached_property
    def feeds(self) -> Bool[Tensor, "receiver sender"]:
        """The components that each receiver is an input of. Grouped heads share their keys."""
        feeds = torch.zeros_like(self.edges)
        for (site, layer), group in self.groups.items():
            if site in HEAD_INPUTS:
                size = group.rows.stop - group.rows.start
                shared = torch.eye(size, dtype=torch.bool).repeat_interleave(
                    self.n_heads // size, 1
                )
                feeds[group.rows, self.heads(layer)] = shared
            elif site == "mlp_in":
                feeds[group.rows, self.heads(layer).stop] = True
        return feeds

    @cached_property
    def read(self) -> Bool[Tensor, " receiver"]:
        """The receivers that reach the readout by no further edge, as an MLP does its probe."""
        read, last = torch.zeros(len(self.receivers), dtype=torch.bool), list(self.groups)[-1][0]
        # Scores, patterns and outputs depend on all that their heads have read.
        by_all = last in HEAD_INPUTS and self.site not in HEAD_INPUTS
        for site in HEAD_INPUTS if by_all else [last]:
            read[self.groups[site, self.layer].rows] = True
        return read

    def connected(
        self, kept: Bool[Tensor, "anchor receiver sender"], sees: Bool[Tensor, "anchor anchor"]
    ) -> Bool[Tensor, "anchor receiver sender"]:
        """The kept edges that lie on a path from the input to the readout.

        `sees[a, b]` says whether tokens of anchor `a` may attend to those of `b`. Only keys and
        values lead from one anchor to another.
        """
        kept, same = kept.clone(), torch.eye(len(kept), dtype=torch.bool)
        reached, needed = torch.zeros(2, len(kept), len(self.senders), dtype=torch.bool)
        reached[:, 0] = True
        steps = [(g, sees if g.site in KV_SITES else same) for g in self.groups.values()]
        for group, across in steps:
            kept[:, group.rows] &= reached[:, None]
            reached |= _any_path(across, kept[:, group.rows].any(-1), self.feeds[group.rows])
        for group, across in reversed(steps):
            used = _any_path(across.T, needed, self.feeds[group.rows].T) | self.read[group.rows]
            kept[:, group.rows] &= used[:, :, None]
            needed |= kept[:, group.rows].any(1)
        return kept


def _any_path(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    """The product of three boolean matrices."""
    return first.float() @ second.float() @ third.float() > 0
