"""Pathway Reweighting: strengthen each example's own pathway, then probe.

In the layers up to the probe's, attention from the exact answer to the exact question tokens is
multiplied by 1 + π·α_Q − (1 − π)·α_A, where π is the example's chance of being Q-Anchored.

1. Start from the fitted probe and from small α.
2. Train α and the probe together, by gradients through the frozen model.
3. Read every example under the trained α, and solve for the probe exactly.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

import anchorlens as al
from anchorlens.detect.evidence import Evidence, one_layer
from anchorlens.detect.mixture import gate
from anchorlens.errors import AnchorlensError
from anchorlens.pathways.analysis import Probed
from anchorlens.pathways.positions import position

# Two scalars a layer need few steps, however many rows there are.
STEPS = 24
STEP_ROWS = 32
EPOCHS = 2
ALPHA_RATE = 0.2
PROBE_RATE = 0.001


class Reweighted(nn.Module):
    """The strengths α, and a probe on standardised activations under them."""

    def __init__(self, data: Probed) -> None:
        super().__init__()
        layer, probes = data.probe.best_layer, data.probe.probes
        at = position(data.position)
        self.readout = al.Activations(at.site, at.anchor, layers=[layer])
        self.layers = range(layer + 1)
        untouched = one_layer(data.runs[0], layer)[np.flatnonzero(data.train), 0]
        self.scale, self.mean = torch.std_mean(untouched, 0)
        self.l2 = float(data.probe.l2[layer]) / int(data.train.sum())
        self.weight = nn.Parameter(probes.weight[layer] * self.scale)
        self.bias = nn.Parameter(probes.bias[layer] + probes.weight[layer] @ self.mean)
        self.raw_alpha = nn.Parameter(torch.full((2, len(probes.weight)), -2.0))

    def factor(self, pi: Float[Tensor, " row"]) -> Float[Tensor, "row layer"]:
        # α_A stays below 1, so that attention stays positive.
        alpha_q, alpha_a = F.softplus(self.raw_alpha[0]), self.raw_alpha[1].sigmoid()
        return 1 + pi[:, None] * alpha_q - (1 - pi[:, None]) * alpha_a

    def log_loss(
        self, values: Float[Tensor, "row 1 d_model"], labels: Float[Tensor, " row"]
    ) -> Float[Tensor, ""]:
        standard = (values[:, 0].cpu() - self.mean) / self.scale.clamp_min(1e-12)
        logits = standard @ self.weight + self.bias
        return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")


def reweight(
    model: Any,
    batch: al.Batch,
    evidence: Evidence,
    *,
    seeds: Sequence[int] = (0, 1, 2),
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
    return np.stack([_scores(model, batch, evidence.blind(seed), steps) for seed in seeds], 1)


def _scores(model: Any, batch: al.Batch, data: Probed, steps: int) -> Float[np.ndarray, " example"]:
    pi = torch.tensor(gate(data), dtype=torch.float32)
    net = train(model, batch, data, pi, steps)
    edit = _rescale(net.factor(pi).detach())
    values = al.read(model, batch, net.readout, edit=edit, layers=net.layers)
    return data.fit(values, data.correct).predict(values)[:, 0].numpy()


@torch.enable_grad()
def train(
    model: Any, batch: al.Batch, data: Probed, pi: Float[Tensor, " example"], steps: int
) -> Reweighted:
    """Minimise the probe's own objective over the probe and α."""
    net, labels = Reweighted(data), torch.tensor(data.correct, dtype=torch.float32)
    optimiser = torch.optim.Adam([net.weight, net.bias], lr=PROBE_RATE)
    optimiser.add_param_group({"params": [net.raw_alpha], "lr": ALPHA_RATE})
    for rows in _minibatches(data, steps):
        optimiser.zero_grad()
        _add_gradients(model, batch[rows], net, pi[rows], labels[rows])
        optimiser.step()
    return net


def _add_gradients(
    model: Any,
    batch: al.Batch,
    net: Reweighted,
    pi: Float[Tensor, " row"],
    labels: Float[Tensor, " row"],
) -> None:
    def loss(values: Float[Tensor, "row 1 d_model"], rows: Tensor) -> Float[Tensor, ""]:
        return net.log_loss(values, labels[rows]) / len(labels)

    with al.options(progress=False):
        al.backward(model, batch, _rescale(net.factor(pi)), net.readout, loss, layers=net.layers)
    (net.l2 / 2 * net.weight.square().sum()).backward()


def _rescale(factor: Float[Tensor, "row layer"]) -> al.Rescale:
    return al.Rescale("exact_question", "exact_answer", factor)


def _minibatches(data: Probed, steps: int) -> Int[Tensor, "step row"]:
    rng, rows = np.random.default_rng(data.seed), np.flatnonzero(data.train)
    size = min(STEP_ROWS, len(rows))
    shape = min(steps, EPOCHS * len(rows) // size), size
    return torch.from_numpy(np.resize(rng.permutation(rows), shape))
