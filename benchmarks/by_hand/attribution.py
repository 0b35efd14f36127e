"""Integrated gradients for a sweep of MLP outputs, on transformers, with the weights frozen."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from benchmarks.by_hand.parts import Part
from benchmarks.by_hand.peers import Pass, Transformers, _blocks
from benchmarks.by_hand.sweeps import answer_log_prob


@torch.enable_grad()
def integrated_mlps(peer: Transformers, part: Part) -> Float[Tensor, "row layer"]:
    """Move the subject's MLP outputs halfway to the donor's, for a group of layers at a time."""
    blocks, subject = _blocks(peer.module.base_model), part.anchors["subject"]
    keep, end = ("mlp_out", lambda x: x[subject[:, : x.shape[1]]]), subject.nonzero()[:, 1].max()
    with torch.no_grad():
        _, donor = peer.run(Pass(part.donor[:, : end + 1], keep=keep))
        _, own = peer.run(Pass(part.tokens, keep=keep))
    shares = torch.full((len(subject), len(blocks)), 0.5, device=subject.device).requires_grad_()

    def move(layer: int, _: Any, __: Any, x: Tensor) -> Tensor:
        share = shares[subject.nonzero()[:, 0], layer, None]
        moved = own[layer] + share * (donor[layer] - own[layer]) + (x - x.detach())[subject]
        return x.index_put((subject,), moved.to(x))

    for group in range(len(blocks).bit_length()):
        layers = range(2**group - 1, min(2 ** (group + 1) - 1, len(blocks)))
        with ExitStack() as handles:
            for layer in layers:
                handles.push(blocks[layer].mlp.register_forward_hook(partial(move, layer)))
            # The write changes nothing. It lets a peer that can resume start at the first layer.
            hidden, _ = peer.run(Pass(part.tokens, layers=layers[:1], write=("resid_pre", _same)))
        answer_log_prob(peer, part, hidden).sum().backward()
    return shares.grad


def _same(x: Tensor) -> Tensor:
    return x
