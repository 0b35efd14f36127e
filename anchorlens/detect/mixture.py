"""Mixture-of-Probes: an expert for each pathway, gated by a probe that predicts the pathway."""

import numpy as np
from jaxtyping import Bool, Float

from anchorlens.detect.baselines import MethodScores, probe
from anchorlens.pathways import flipped
from anchorlens.pathways.probing import ProbeData
from anchorlens.probes.folds import can_fit
from anchorlens.probes.stored import one_layer


def mixture_of_probes(data: ProbeData) -> MethodScores:
    """π·p_Q + (1 − π)·p_A, with π from `gate`."""
    return _mix(data, gate(data), _q_anchored(data))


def mixture_random_gate(data: ProbeData) -> MethodScores:
    """An ablation: the same experts, with π drawn uniformly for each example."""
    noise = np.random.default_rng(data.seed).random(len(data.train))
    return _mix(data, noise, _q_anchored(data))


def mixture_no_split(data: ProbeData) -> MethodScores:
    """An ablation: the same gate, but the train rows are divided between the experts at random."""
    shuffled = _q_anchored(data)
    shuffled[data.train] = np.random.default_rng(data.seed).permutation(shuffled[data.train])
    return _mix(data, gate(data), shuffled)


def gate(data: ProbeData) -> Float[np.ndarray, " example"]:
    """π = P(Q-Anchored), from a probe on the untouched activations.

    If a pathway is too rare to fit that probe, π is the share of Q-Anchored rows in train.
    """
    q_anchored = _q_anchored(data)
    base_rate = np.full(len(q_anchored), q_anchored[data.train].mean())
    return _fit_and_predict(data, q_anchored, data.train, fallback=base_rate)


def _q_anchored(data: ProbeData) -> Bool[np.ndarray, " example"]:
    return flipped(*data.p_correct)[:, data.probe.best_layer]


def _mix(
    data: ProbeData, pi: Float[np.ndarray, " example"], q_anchored: Bool[np.ndarray, " example"]
) -> MethodScores:
    # A pathway with too few right or wrong answers for an expert uses the probe of all rows.
    fallback, layer = probe(data)
    p_q = _fit_and_predict(data, data.correct, data.train & q_anchored, fallback)
    p_a = _fit_and_predict(data, data.correct, data.train & ~q_anchored, fallback)
    return MethodScores(pi * p_q + (1 - pi) * p_a, layer)


def _fit_and_predict(
    data: ProbeData,
    labels: Bool[np.ndarray, " example"],
    rows: Bool[np.ndarray, " example"],
    fallback: Float[np.ndarray, " example"],
) -> Float[np.ndarray, " example"]:
    if not can_fit(labels[rows], data.examples["group"][rows]):
        return fallback
    values = one_layer(data.runs[0], data.probe.best_layer)
    return data.fit(values, labels, rows=rows).predict(values)[:, 0].numpy()
