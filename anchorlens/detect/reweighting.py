"""Pathway Reweighting: strengthen each example's own pathway, then probe.

In the layers up to the probe's, attention from the exact answer to the exact question tokens is
multiplied by 1 + π·α_Q − (1 − π)·α_A, where π is the example's chance of being Q-Anchored.

1. Start from the fitted probe and from small α.
2. Train α and the probe together, by gradients through the frozen model.
3. Read every example under the trained α, and solve for the probe exactly.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

import anchorlens as al
from anchorlens.arguments import integer, integers, per_row
from anchorlens.detect.comparison import SEEDS
from anchorlens.detect.evidence import Evidence, one_layer
from anchorlens.detect.mixture import gate
from anchorlens.errors import AnchorlensError
from anchorlens.pathways.analysis import Probed
from anchorlens.pathways.positions import position

# Two scalars a layer need few steps, however many rows there are.
STEPS = 24
STEP_ROWS = 32
EPOCHS = 2
# As many as a shard of a study, so that this stage needs no more memory than the others.
READ_ROWS = 128
ALPHA_RATE = 0.2
PROBE_RATE = 0.001


class Reweighted(nn.Module):
    """The strengths α, and a probe on standardised activations under them."""

    def __init__(self, data: Probed) -> None:
        super().__init__()
        layer, probes = data.probe.best_layer, data.probe.probes
        self.data, self.layer = data, layer
        self.pi = torch.tensor(gate(data), dtype=torch.float32)
        self.labels = torch.tensor(data.correct, dtype=torch.float32)
        untouched = one_layer(data.runs[0], layer)[np.flatnonzero(data.train), 0]
        self.scale, self.mean = torch.std_mean(untouched, 0)
        self.l2 = float(data.probe.l2[layer]) / int(data.train.sum())
        self.weight = nn.Parameter(probes.weight[layer] * self.scale)
        self.bias = nn.Parameter(probes.bias[layer] + probes.weight[layer] @ self.mean)
        self.raw_alpha = nn.Parameter(torch.full((2, len(probes.weight)), -2.0))

    def factor(self, rows: Int[Tensor, " row"]) -> Float[Tensor, "row layer"]:
        # α_A stays below 1, so that attention stays positive.
        alpha_q, alpha_a = F.softplus(self.raw_alpha[0]), self.raw_alpha[1].sigmoid()
        pi = self.pi[rows, None]
        return 1 + pi * alpha_q - (1 - pi) * alpha_a

    def log_loss(
        self, values: Float[Tensor, "row d_model"], rows: Int[Tensor, " row"]
    ) -> Float[Tensor, ""]:
        standard = (values - self.mean) / self.scale.clamp_min(1e-12)
        logits = standard @ self.weight + self.bias
        return F.binary_cross_entropy_with_logits(logits, self.labels[rows], reduction="sum")

    def refitted(self, values: Float[Tensor, "example 1 d_model"]) -> Float[np.ndarray, " example"]:
        """P(correct) from a probe that is solved exactly on activations under the trained α."""
        return self.data.fit(values, self.data.correct).predict(values)[:, 0].numpy()


def reweight(
    model: Any,
    batch: al.Batch,
    evidence: Evidence,
    *,
    seeds: Sequence[int] = SEEDS,
    steps: int = STEPS,
) -> Float[np.ndarray, "example seed"]:
    """Train Pathway Reweighting once per seed, and give its P(correct) for every example.

    Args:
        model: The model that answered. It is left as it was.
        batch: The tokens of the rows of `evidence`.
        evidence: Only its train rows are fitted on.
        seeds: As for `compare`, which takes the result as `given["pathway_reweighting"]`.
        steps: The most steps of Adam, on 32 rows each. Training also ends after two epochs.
    """
    if len(batch) != len(evidence.table):
        raise AnchorlensError(f"The batch has {len(batch)} rows, the table {len(evidence.table)}.")
    if not (seeds := integers(per_row(seeds, "seeds"), "seeds")):
        raise AnchorlensError("Give at least one seed.")
    steps = integer(steps, "steps", least=0)
    nets = [Reweighted(evidence.blind(seed)) for seed in seeds]
    with al.reuse(model, fixed_weights=True):
        _remember(model, batch, nets, steps)
        train(model, batch, nets, steps)
        shards = torch.arange(len(batch)).split(READ_ROWS)
        parts = [_read(model, batch, nets, rows) for rows in shards]
    by_net = zip(nets, torch.cat(parts, 1), strict=True)
    return np.stack([net.refitted(values[:, None]) for net, values in by_net], 1)


def _remember(model: Any, batch: al.Batch, nets: Sequence[Reweighted], steps: int) -> None:
    """What precedes the exact answer is the same in each epoch and in the final reading."""
    if len(rows := minibatches(nets[0].data, steps).unique()):
        starts = batch[rows].keep(al.Anchor("exact_answer").before)
        al.remember(model, starts, last_layer=_depths(nets)[-1])


@torch.no_grad()
def _read(
    model: Any, batch: al.Batch, nets: Sequence[Reweighted], rows: Int[Tensor, " row"]
) -> Float[Tensor, "net row d_model"]:
    """Each net's own layer, under its trained α."""
    values = al.read(model, **_together(batch, nets, rows)).unflatten(0, (len(nets), -1))
    return values[range(len(nets)), :, [_depths(nets).index(net.layer) for net in nets]]


@torch.enable_grad()
def train(model: Any, batch: al.Batch, nets: Sequence[Reweighted], steps: int) -> None:
    """Minimise each probe's own objective over the probe and α. All see the same minibatches."""
    optimiser = torch.optim.Adam([p for net in nets for p in (net.weight, net.bias)], lr=PROBE_RATE)
    optimiser.add_param_group({"params": [net.raw_alpha for net in nets], "lr": ALPHA_RATE})
    for rows in minibatches(nets[0].data, steps):
        optimiser.zero_grad()
        with al.options(progress=False):
            al.backward(model, **_together(batch, nets, rows), loss=partial(_loss, nets, rows))
        for net in nets:
            (net.l2 / 2 * net.weight.square().sum()).backward()
        optimiser.step()


def _together(
    batch: al.Batch, nets: Sequence[Reweighted], rows: Int[Tensor, " row"]
) -> dict[str, Any]:
    """A run with a copy of some rows for each net. Copies share all that precedes the answer."""
    at, depths = position(nets[0].data.position), _depths(nets)
    factor = torch.cat([net.factor(rows) for net in nets])
    return {
        "batch": batch[rows.repeat(len(nets))].numbered(),
        "edit": al.Rescale("exact_question", "exact_answer", factor),
        "readout": al.Activations(at.site, at.anchor, layers=depths),
        "layers": range(depths[-1] + 1),
    }


def _depths(nets: Sequence[Reweighted]) -> list[int]:
    return sorted({net.layer for net in nets})


def _loss(
    nets: Sequence[Reweighted],
    rows: Int[Tensor, " row"],
    values: Float[Tensor, "copy depth d_model"],
    copies: Int[Tensor, " copy"],
) -> Float[Tensor, ""]:
    losses = []
    for index, net in enumerate(nets):
        own = copies // len(rows) == index
        losses.append(
            net.log_loss(values[own, _depths(nets).index(net.layer)], rows[copies[own] % len(rows)])
        )
    return torch.stack(losses).sum() / len(rows)


def minibatches(data: Probed, steps: int) -> Int[Tensor, "step row"]:
    """The train rows of each step."""
    rng, rows = np.random.default_rng(data.seed), np.flatnonzero(data.train)
    size = min(STEP_ROWS, len(rows))
    shape = min(steps, EPOCHS * len(rows) // size), size
    return torch.from_numpy(np.resize(rng.permutation(rows), shape))
