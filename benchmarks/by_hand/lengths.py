"""Work on long rows, and beside a user's hook, as hand-written code on transformers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from benchmarks.by_hand.parts import Part
from benchmarks.by_hand.peers import _blocks
from benchmarks.by_hand.sweeps import _score, windows


def log_prob(peer: Any, part: Part) -> Float[Tensor, " row"]:
    """One pass with causal fused attention, no mask, and logits for the answer alone."""
    return _score(peer, part)


@torch.enable_grad()
def mlp_attribution(peer: Any, part: Part) -> Float[Tensor, "row layer"]:
    """The estimated effect of zeroing the subject's MLP output in each layer."""
    blocks, subject = _blocks(peer.module.base_model), part.anchors["subject"][:, :, None]
    gates = torch.zeros(len(blocks), len(subject), 1, 1, device=subject.device).requires_grad_()
    with ExitStack() as handles:
        for block, gate in zip(blocks, gates, strict=True):

            def gated(_: Any, __: Any, x: Tensor, gate: Tensor = gate) -> Tensor:
                return x - gate * subject * x.detach()

            handles.push(block.mlp.register_forward_hook(gated))
        _score(peer, part).sum().backward()
    return gates.grad.flatten(1).T


def question_knockout(peer: Any, n_layers: int, part: Part) -> Float[Tensor, "row layer"]:
    before, edges = _score(peer, part), part.edges("question")
    after = [_score(peer, part, hidden_edges=edges, layers=w) for w in windows(n_layers)]
    return torch.stack(after, 1) - before[:, None]


def steered(module: Any, layer: int, vector: Tensor, work: Callable[[], Tensor]) -> Tensor:
    """Do some work while a hook adds a vector to one MLP's output."""
    mlp = _blocks(module.base_model)[layer].mlp
    with mlp.register_forward_hook(lambda _, __, x: x + vector):
        return work()
