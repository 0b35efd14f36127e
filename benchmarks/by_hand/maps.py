"""The position by layer map, and a sweep with several readouts, as hand-written loops."""

from functools import partial
from math import ceil
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

import anchorlens as al
from benchmarks.by_hand.parts import _CPU_TOKENS, _CUDA_TOKENS, Part
from benchmarks.by_hand.peers import Expert, Pass
from benchmarks.by_hand.sweeps import _summed, windows


def position_map(
    peer: Any, batch: al.Batch, donor: al.Batch, pair: tuple[int, int]
) -> Float[Tensor, "row position layer"]:
    """Patches `resid_pre`. One pass holds many rows and positions, and unembeds only last tokens.

    Positions before a row first differs from its donor are not run, since their effect is zero.
    """
    device = peer.module.device
    tokens, last = batch.tokens.to(device), (batch.lengths - 1).to(device)

    def score(work: Pass, rows: Int[Tensor, " row"]) -> Float[Tensor, " row"]:
        logits = peer.logits(peer.run(work)[0][torch.arange(len(rows)), last[rows]]).float()
        return logits[:, pair[0]] - logits[:, pair[1]]

    _, clean = peer.run(Pass(donor.tokens.to(device), keep=("resid_pre", lambda x: x)))
    before = score(Pass(tokens), torch.arange(len(batch)))
    effect = torch.zeros(*tokens.shape, len(clean), device=device)
    differs = (batch.tokens != donor.tokens).cumsum(-1).bool().cpu() & batch.real
    cells = differs.nonzero()
    cells = cells[batch.lengths[cells[:, 0]].argsort(stable=True)]
    budget = _CUDA_TOKENS if device.type == "cuda" else _CPU_TOKENS
    for part in cells.tensor_split(ceil(int(batch.lengths[cells[:, 0]].sum()) / budget)):
        (rows, positions), width = part.T, int(batch.lengths[part[:, 0]].max())
        copies = tokens[rows, :width]
        place = (torch.arange(width) == positions[:, None])[:, :, None].to(device)
        if isinstance(peer, Expert):
            peer.run(Pass(copies))  # It resumes from this pass's residual stream.
        for layer, values in enumerate(clean):
            write = "resid_pre", partial(torch.where, place, values[rows, :width])
            after = score(Pass(copies, layers=[layer], write=write), rows)
            effect[rows, positions, layer] = after - before[rows]
    return effect.cpu()


def lens_position_map(
    model: Any, batch: al.Batch, donor: al.Batch, pair: tuple[int, int]
) -> Float[Tensor, "row position layer"]:
    """The same map through `transformer_lens.patching`, with all the rows in each pass."""
    from transformer_lens.patching import get_act_patch_resid_pre

    found: list[Tensor] = []

    def metric(logits: Tensor) -> Tensor:
        final = logits[torch.arange(len(batch)), batch.lengths - 1].float()
        found.append(final[:, pair[0]] - final[:, pair[1]])
        return found[-1].mean()

    _, cache = model.run_with_cache(donor.tokens)
    metric(model(batch.tokens))
    get_act_patch_resid_pre(model, batch.tokens, cache, metric)
    effect = torch.stack(found[1:], 1) - found[0][:, None]
    return effect.unflatten(1, (model.cfg.n_layers, -1)).transpose(1, 2).cpu()


def three_readouts(peer: Any, probes: al.Probes, part: Part) -> Float[Tensor, "row 3 layer"]:
    """A window knockout. Each pass gives the answer's log-probability, a KL and a probe."""
    keep = "mlp_out", partial(part.last, "answer")
    tokens = part.anchors["answer"]
    is_first = al.ops.first(tokens)[tokens]

    def measure(**edit: Any) -> tuple[Tensor, Tensor, list[Tensor]]:
        hidden, outputs = peer.run(Pass(part.tokens, keep=keep, **edit))
        logits = peer.logits(hidden[tokens.roll(-1, 1)])
        first = logits[is_first].float().log_softmax(-1)
        return _summed(part, logits), first, outputs

    (answer, first, outputs), edges, steps = measure(), part.edges("subject"), []
    probe = probes(torch.stack(outputs, 1))
    for k, layers in enumerate(windows(len(probes.bias))):
        new_answer, new_first, later = measure(hidden_edges=edges, layers=layers)
        # A peer that resumes at the edit has no outputs for the layers below it.
        new_probe = probes(torch.stack(outputs[: -len(later)] + later, 1))
        kl = (first.exp() * (first - new_first)).sum(-1)
        steps.append(torch.stack([new_answer - answer, kl, (new_probe - probe)[:, k]], 1))
    return torch.stack(steps, 2)
