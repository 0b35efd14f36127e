"""Work that needs gradients, on transformers, with the weights frozen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

import anchorlens as al
from anchorlens.detect import reweighting
from benchmarks.by_hand.parts import Part, in_parts
from benchmarks.by_hand.peers import Pass, Transformers
from benchmarks.by_hand.sweeps import answer_log_prob

Pattern = Float[Tensor, "row head query key"]


@torch.enable_grad()
def head_attribution(
    peer: Transformers, n_heads: int, part: Part
) -> Float[Tensor, "row layer head"]:
    with torch.no_grad():
        _, donor = peer.run(Pass(part.donor, keep=("z", lambda z: z)))
    hidden, own = peer.run(Pass(part.tokens, keep=("z", Tensor.requires_grad_)))
    slopes = torch.autograd.grad(answer_log_prob(peer, part, hidden).sum(), own)
    effects = [
        ((b - a.detach()) * slope).float().sum(1)
        for a, b, slope in zip(own, donor, slopes, strict=True)
    ]
    return torch.stack(effects, 1).unflatten(2, (n_heads, -1)).sum(-1)


@torch.enable_grad()
def saliency(
    peer: Transformers,
    probes: al.Probes,
    layer: int,
    correct: Float[Tensor, " example"],
    part: Part,
) -> Float[Tensor, "row target layer"]:
    patterns: list[Pattern] = []

    def watch(_: int, pattern: Pattern) -> Pattern:
        patterns.append(pattern.requires_grad_())
        return pattern

    logits = _probe_input(peer, layer, watch, part) @ probes.weight[layer] + probes.bias[layer]
    loss = binary_cross_entropy_with_logits(logits, correct[part.rows], reduction="sum")
    slopes = torch.autograd.grad(loss, patterns)
    flows = torch.stack(
        [(a.detach() * g).abs().sum(1) for a, g in zip(patterns, slopes, strict=True)], 1
    )
    edges = (part.edges("exact_question", queries) for queries in ("exact_answer", None))
    return torch.stack([(flows * chosen).sum((2, 3)) for chosen in edges], 1)


def reweight(
    peer: Transformers,
    batch: al.Batch,
    net: reweighting.ReweightedProbe,
    steps: Int[Tensor, "step row"],
) -> Float[np.ndarray, " example"]:
    """Train and read one seed's Pathway Reweighting. Its parameters and refit are ours."""
    optimiser = torch.optim.Adam([net.weight, net.bias], lr=reweighting.PROBE_RATE)
    optimiser.add_param_group({"params": [net.raw_alpha], "lr": reweighting.ALPHA_RATE})

    def read(rows: Int[Tensor, " row"], part: Part) -> Float[Tensor, "row d_model"]:
        edges, factor = part.edges("exact_question", "exact_answer"), net.factor(rows[part.rows])

        def scale(layer: int, pattern: Pattern) -> Pattern:
            return pattern * torch.where(edges, factor[:, layer, None, None, None], 1)

        return _probe_input(peer, net.layer, scale, part)

    @torch.enable_grad()
    def learn(rows: Int[Tensor, " row"], part: Part) -> Int[Tensor, " row"]:
        (net.log_loss(read(rows, part), rows[part.rows]) / len(rows)).backward()
        return part.rows

    for rows in steps:
        optimiser.zero_grad()
        in_parts(partial(learn, rows), batch[rows], peer.module.device)
        net.weight.grad += net.l2 * net.weight
        optimiser.step()
    values = in_parts(partial(read, torch.arange(len(batch))), batch, peer.module.device)
    return net.refitted(values[:, None])


def _probe_input(
    peer: Transformers, layer: int, change: Callable[[int, Pattern], Pattern], part: Part
) -> Float[Tensor, "row d_model"]:
    keep = ("mlp_out", partial(part.last, "exact_answer"))
    with _open_attention(peer.module, change):
        return peer.run(Pass(part.tokens, keep=keep, stop=layer + 1))[1][layer]


@contextmanager
def _open_attention(module: Any, change: Callable[[int, Pattern], Pattern]) -> Iterator[None]:
    """Attention whose pattern goes through `change`, which a fused kernel does not allow."""

    def attend(block: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        future = q.new_full([q.shape[2]] * 2, -torch.inf).triu(1)
        pattern = (q * q.shape[-1] ** -0.5 @ k.mT + future).softmax(-1)
        return (change(block.layer_idx, pattern) @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("by_hand", attend)
    fused, module.config._attn_implementation = module.config._attn_implementation, "by_hand"
    try:
        yield
    finally:
        module.config._attn_implementation = fused
