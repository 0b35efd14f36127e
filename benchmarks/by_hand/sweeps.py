"""Sweeps as hand-written loops over a peer's passes."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

import anchorlens as al
from benchmarks.by_hand.parts import Part
from benchmarks.by_hand.peers import Pass


def answer_log_prob(
    peer: Any, part: Part, hidden: Float[Tensor, "row pos d_model"]
) -> Float[Tensor, " row"]:
    return _summed(part, peer.logits(hidden[part.anchors["answer"].roll(-1, 1)]))


def _summed(part: Part, logits: Float[Tensor, "token vocab"]) -> Float[Tensor, " row"]:
    answer, precise = part.anchors["answer"], torch.promote_types(logits.dtype, torch.float32)
    picked = logits.log_softmax(-1, dtype=precise).gather(1, part.tokens[answer][:, None])[:, 0]
    return picked.new_zeros(answer.shape).masked_scatter(answer, picked).sum(-1)


def _score(peer: Any, part: Part, **edit: Any) -> Float[Tensor, " row"]:
    return answer_log_prob(peer, part, peer.run(Pass(part.tokens, **edit))[0])


def windows(n_layers: int) -> list[range]:
    """Five layers around each layer."""
    return [range(max(0, k - 2), min(n_layers, k + 3)) for k in range(n_layers)]


def two_passes(peer: Any, probes: al.Probes, part: Part) -> Float[Tensor, "row layer"]:
    """A cumulative curve from one untouched pass, and one with the edit in every layer."""
    keep, everywhere = ("mlp_out", partial(part.last, "answer")), range(len(probes.bias))
    passes = (
        Pass(part.tokens, keep=keep),
        Pass(part.tokens, part.edges("subject"), everywhere, keep=keep),
    )
    before, after = (probes(torch.stack(peer.run(work)[1], 1)) for work in passes)
    return after - before


def layer_loop(peer: Any, probes: al.Probes, part: Part) -> Float[Tensor, "row layer"]:
    """A cumulative curve from a pass for each layer, stopping at that layer."""
    keep = ("mlp_out", partial(part.last, "answer"))
    before = peer.run(Pass(part.tokens, keep=keep))[1]
    after = [
        peer.run(Pass(part.tokens, part.edges("subject"), range(k + 1), keep=keep, stop=k + 1))[1][
            k
        ]
        for k in range(len(before))
    ]
    return probes(torch.stack(after, 1)) - probes(torch.stack(before, 1))


def window_knockout(peer: Any, n_layers: int, part: Part) -> Float[Tensor, "row layer"]:
    before, edges = _score(peer, part), part.edges("subject")
    return torch.stack(
        [_score(peer, part, hidden_edges=edges, layers=w) - before for w in windows(n_layers)], 1
    )


def _patching(peer: Any, part: Part, site: str, places: list[Tensor]) -> Float[Tensor, "row step"]:
    _, donor = peer.run(Pass(part.donor, keep=(site, lambda x: x)))
    before = _score(peer, part)
    after = [
        _score(peer, part, layers=[layer], write=(site, partial(torch.where, place, values)))
        for layer, values in enumerate(donor)
        for place in places
    ]
    return torch.stack(after, 1) - before[:, None]


def layer_patching(peer: Any, part: Part) -> Float[Tensor, "row layer"]:
    return _patching(peer, part, "resid_pre", [part.anchors["subject"][:, :, None]])


def head_patching(
    peer: Any, n_heads: int, d_head: int, part: Part
) -> Float[Tensor, "row layer head"]:
    heads = torch.eye(n_heads, dtype=torch.bool, device=part.tokens.device).repeat_interleave(
        d_head, 1
    )
    return _patching(peer, part, "z", list(heads)).unflatten(1, (-1, n_heads))


def lens_patching(model: Any, by_head: bool, part: Part) -> Float[Tensor, "row ..."]:
    """The same two sweeps through `transformer_lens.patching`."""
    from transformer_lens import patching

    rows: list[Tensor] = []

    def metric(logits: Tensor) -> Tensor:
        rows.append(_summed(part, logits[part.anchors["answer"].roll(-1, 1)]))
        return rows[-1].mean()

    def at_subject(x: Tensor, _: Any, donor: Tensor) -> Tensor:
        return torch.where(part.anchors["subject"][:, :, None], donor, x)

    logits, cache = model(part.tokens), model.run_with_cache(part.donor)[1]
    metric(logits)
    if by_head:
        patching.get_act_patch_attn_head_out_all_pos(model, part.tokens, cache, metric)
    else:
        patching.generic_activation_patch(
            model, part.tokens, cache, metric, at_subject, "resid_pre", ("layer",)
        )
    effect = torch.stack(rows[1:], 1) - rows[0][:, None]
    return effect.unflatten(1, (model.cfg.n_layers, -1)) if by_head else effect
