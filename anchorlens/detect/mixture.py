"""Mixture-of-Probes: an expert for each pathway, gated by a probe that predicts the pathway."""

import numpy as np
from jaxtyping import Bool, Float

from anchorlens.detect.baselines import Scored
from anchorlens.detect.evidence import one_layer
from anchorlens.pathways import flipped
from anchorlens.pathways.analysis import Probed
from anchorlens.probes.folds import can_fit


def mixture_of_probes(data: Probed) -> Scored:
    """π·p_Q + (1 − π)·p_A, with π from `gate`."""
    return _mix(data, gate(data), _q_anchored(data))


def mixture_random_gate(data: Probed) -> Scored:
    """The same experts, under a π drawn uniformly for each example."""
    noise = np.random.default_rng(data.seed).random(len(data.train))
    return _mix(data, noise, _q_anchored(data))


def mixture_no_split(data: Probed) -> Scored:
    """The same gate, over experts trained on random parts of train of the pathways' sizes."""
    shuffled = _q_anchored(data)
    shuffled[data.train] = np.random.default_rng(data.seed).permutation(shuffled[data.train])
    return _mix(data, gate(data), shuffled)


def gate(data: Probed) -> Float[np.ndarray, " example"]:
    """π = P(Q-Anchored) from untouched activations; the share in train if a pathway is too rare."""
    q_anchored = _q_anchored(data)
    share = np.full(len(q_anchored), q_anchored[data.train].mean())
    return _predict(data, q_anchored, data.train, otherwise=share)


def _q_anchored(data: Probed) -> Bool[np.ndarray, " example"]:
    return flipped(*data.p_correct)[:, data.probe.best_layer]


def _mix(
    data: Probed, weight: Float[np.ndarray, " example"], first: Bool[np.ndarray, " example"]
) -> Scored:
    # A pathway with too few right or wrong answers for an expert is left to the common probe.
    common = data.p_correct[0][:, data.probe.best_layer]
    one, other = (
        _predict(data, data.correct, data.train & part, common) for part in (first, ~first)
    )
    return Scored(weight * one + (1 - weight) * other, data.probe.best_layer)


def _predict(
    data: Probed,
    labels: Bool[np.ndarray, " example"],
    rows: Bool[np.ndarray, " example"],
    otherwise: Float[np.ndarray, " example"],
) -> Float[np.ndarray, " example"]:
    if not can_fit(labels[rows], data.examples["group"][rows]):
        return otherwise
    values = one_layer(data.runs[0], data.probe.best_layer)
    return data.fit(values, labels, rows=rows).predict(values)[:, 0].numpy()
