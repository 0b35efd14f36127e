"""Pathway Reweighting: strengthen each example's own pathway, then probe.

In the layers up to the probe's, attention from the exact answer to the exact question tokens is
multiplied by 1 + π·α_Q − (1 − π)·α_A, where π is the example's chance of being Q-Anchored.

1. Start from the fitted probe and from small α.
2. Train α and the probe together, by gradients through the frozen model.
3. Read every example under the trained α, and solve for the probe exactly.

Each seed has its own probe. All seeds run in one batch, with a copy of the rows for each, so that
the tokens before the exact answer are computed only once.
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
from anchorlens.detect.evidence import Evidence
from anchorlens.detect.mixture import gate
from anchorlens.errors import AnchorlensError
from anchorlens.pathways.positions import position
from anchorlens.pathways.probing import ProbeData
from anchorlens.probes.stored import one_layer

# There are only two α in each layer, so they need few steps, however many rows there are.
STEPS = 24
MINIBATCH_ROWS = 32
MAX_EPOCHS = 2
# Adam's learning rates. α has only a few steps to move in, while the probe starts out fitted.
ALPHA_RATE = 0.2
PROBE_RATE = 0.001
# Both α start near 0.12, so training starts close to the untouched model.
INITIAL_RAW_ALPHA = -2.0
# Keeps a constant feature from being divided by zero.
MIN_SCALE = 1e-12
# As many as a shard of a study, so that the final reading needs no more memory than other stages.
READ_ROWS = 128


class ReweightedProbe(nn.Module):
    """One seed's trainable parameters: α, and a probe on standardised activations."""

    def __init__(self, data: ProbeData) -> None:
        super().__init__()
        layer, probes = data.probe.best_layer, data.calibrated.probes
        self.data, self.layer = data, layer
        self.pi = torch.tensor(gate(data), dtype=torch.float32)
        self.labels = torch.tensor(data.correct, dtype=torch.float32)
        untouched = one_layer(data.runs[0], layer)[np.flatnonzero(data.train), 0]
        self.scale, self.mean = torch.std_mean(untouched, 0)
        self.l2 = float(data.probe.l2[layer]) / int(data.train.sum())
        self.weight = nn.Parameter(probes.weight[layer] * self.scale)
        self.bias = nn.Parameter(probes.bias[layer] + probes.weight[layer] @ self.mean)
        self.raw_alpha = nn.Parameter(torch.full((2, len(probes.weight)), INITIAL_RAW_ALPHA))

    def factor(self, rows: Int[Tensor, " row"]) -> Float[Tensor, "row layer"]:
        """What the attention of these rows is multiplied by."""
        # α_A stays below 1, so that attention stays positive.
        alpha_q, alpha_a = F.softplus(self.raw_alpha[0]), self.raw_alpha[1].sigmoid()
        pi = self.pi[rows, None]
        return 1 + pi * alpha_q - (1 - pi) * alpha_a

    def log_loss(
        self, values: Float[Tensor, "row d_model"], rows: Int[Tensor, " row"]
    ) -> Float[Tensor, ""]:
        """The probe's summed log loss on these rows, whose activations are `values`."""
        standardised = (values - self.mean) / self.scale.clamp_min(MIN_SCALE)
        logits = standardised @ self.weight + self.bias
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
    """Train the paper's Pathway Reweighting once for each seed, and score every example with it.

    Args:
        model: The model that answered. It is left as it was.
        batch: The tokens of the rows of `evidence`, such as the `batch` of `qa.answer`.
        evidence: The rows and their activations. Only the train rows are fitted on.
        seeds: As for `compare`.
        steps: The most steps of Adam, on 32 rows each. Training also ends after two epochs.

    Returns:
        P(correct) as `[example, seed]`. Pass it to `compare` as `given["pathway_reweighting"]`.

    Raises:
        AnchorlensError: If `batch` and `evidence` have different numbers of rows, or train has too
            few right or wrong answers.

    Example:
        >>> rows = al.load_study("runs/example").examples.query("excluded.isna()")
        >>> answers = al.qa.answer(model, rows.groupby(["split", "correct"]).head(4))
        >>> arrays = al.detect.collect(model, answers.batch)
        >>> evidence = al.detect.Evidence(answers.table, arrays)
        >>> al.detect.reweight(model, answers.batch, evidence, seeds=[0], steps=1).shape
        (16, 1)
    """
    if len(batch) != len(evidence.table):
        raise AnchorlensError(f"The batch has {len(batch)} rows, the table {len(evidence.table)}.")
    if not (seeds := integers(per_row(seeds, "seeds"), "seeds")):
        raise AnchorlensError("Give at least one seed.")
    steps = integer(steps, "steps", least=0)
    probes = [ReweightedProbe(evidence.blind(seed)) for seed in seeds]
    with al.reuse(model, fixed_weights=True):
        # The tokens before the exact answer are the same in each epoch and in the final reading.
        if len(trained_on := minibatches(probes[0].data, steps).unique()):
            prefixes = batch[trained_on].keep(al.Anchor("exact_answer").before)
            al.remember(model, prefixes, last_layer=_layers(probes)[-1])
        train(model, batch, probes, steps)
        chunks = torch.arange(len(batch)).split(READ_ROWS)
        by_seed = torch.cat([_read(model, batch, probes, rows) for rows in chunks], 1)
    pairs = zip(probes, by_seed, strict=True)
    return np.stack([probe.refitted(values[:, None]) for probe, values in pairs], 1)


@torch.enable_grad()
def train(model: Any, batch: al.Batch, probes: Sequence[ReweightedProbe], steps: int) -> None:
    """Minimise each probe's own objective over the probe and α. All see the same minibatches."""
    linear = [parameter for probe in probes for parameter in (probe.weight, probe.bias)]
    optimiser = torch.optim.Adam(linear, lr=PROBE_RATE)
    optimiser.add_param_group({"params": [probe.raw_alpha for probe in probes], "lr": ALPHA_RATE})
    for rows in minibatches(probes[0].data, steps):
        optimiser.zero_grad()
        with al.options(progress=False):
            loss = partial(_loss, probes, rows)
            al.backward(model, **_run_arguments(batch, probes, rows), loss=loss)
        for probe in probes:
            (probe.l2 / 2 * probe.weight.square().sum()).backward()
        optimiser.step()


def minibatches(data: ProbeData, steps: int) -> Int[Tensor, "step row"]:
    """The train rows of each step."""
    rng, rows = np.random.default_rng(data.seed), np.flatnonzero(data.train)
    size = min(MINIBATCH_ROWS, len(rows))
    shape = min(steps, MAX_EPOCHS * len(rows) // size), size
    return torch.from_numpy(np.resize(rng.permutation(rows), shape))


@torch.no_grad()
def _read(
    model: Any, batch: al.Batch, probes: Sequence[ReweightedProbe], rows: Int[Tensor, " row"]
) -> Float[Tensor, "seed row d_model"]:
    """The activations at each probe's own layer, under its trained α."""
    values = al.read(model, **_run_arguments(batch, probes, rows)).unflatten(0, (len(probes), -1))
    return values[range(len(probes)), :, [_layers(probes).index(probe.layer) for probe in probes]]


def _run_arguments(
    batch: al.Batch, probes: Sequence[ReweightedProbe], rows: Int[Tensor, " row"]
) -> dict[str, Any]:
    """The arguments of `read` or `backward` that run a copy of the rows under each probe's α."""
    readout, layers = position(probes[0].data.position), _layers(probes)
    factor = torch.cat([probe.factor(rows) for probe in probes])
    return {
        "batch": batch[rows.repeat(len(probes))].numbered(),
        "edit": al.Rescale("exact_question", "exact_answer", factor),
        "readout": al.Activations(readout.site, readout.anchor, layers=layers),
        "layers": range(layers[-1] + 1),
    }


def _layers(probes: Sequence[ReweightedProbe]) -> list[int]:
    """The layers that any of the probes reads."""
    return sorted({probe.layer for probe in probes})


def _loss(
    probes: Sequence[ReweightedProbe],
    rows: Int[Tensor, " row"],
    values: Float[Tensor, "copy layer d_model"],
    copies: Int[Tensor, " copy"],
) -> Float[Tensor, ""]:
    """The part of the probes' mean log losses that is due to some of the copies of `rows`."""
    owner, example = copies // len(rows), rows[copies % len(rows)]
    losses = []
    for index, probe in enumerate(probes):
        own, layer = owner == index, _layers(probes).index(probe.layer)
        losses.append(probe.log_loss(values[own, layer], example[own]))
    return torch.stack(losses).sum() / len(rows)
