"""Fit the probes on train, give each row its pathway, and run the checks that need no model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from anchorlens import Probes, stats
from anchorlens.errors import AnchorlensError
from anchorlens.pathways.measures import flipped, question_dependence, verdict
from anchorlens.pathways.positions import DEFAULT_POSITION, POSITIONS, names, position
from anchorlens.pathways.split import hash_uniform
from anchorlens.pathways.tables import (
    Grid,
    Tables,
    best_layer,
    by_layer,
    check_examples,
    merge_tables,
)
from anchorlens.probes import CrossFit, Stored, cross_fit
from anchorlens.probes.folds import can_fit

Scores = Iterator[tuple[str, ArrayLike]]

OTHER_SEEDS = 2


@dataclass(frozen=True)
class Analysis:
    """Probes by position, the default position's layer as chosen inside train, and the tables."""

    probes: Mapping[str, Probes]
    layer: int
    tables: Tables


@dataclass(frozen=True)
class Probed:
    """One data set at one position. Every output for a row is from a probe that did not see it."""

    examples: pd.DataFrame
    arrays: Mapping[str, Stored]
    position: str
    seed: int

    @property
    def correct(self) -> Bool[np.ndarray, " example"]:
        return self.examples["correct"].to_numpy(bool)

    @property
    def train(self) -> Bool[np.ndarray, " example"]:
        return (self.examples["split"] == "train").to_numpy()

    @property
    def runs(self) -> tuple[Stored, Stored]:
        """The activations untouched, and under knockout."""
        return self.arrays[self.position], self.arrays[f"knockout/{self.position}"]

    @property
    def answer_length(self) -> Float[np.ndarray, " example"]:
        """The response's length in characters, with the sign that train favours."""
        length = self.examples["response"].str.len().to_numpy(float)
        longer_is_right = stats.auroc(length[self.train], self.correct[self.train]) > 0.5
        return length if longer_is_right else -length

    @cached_property
    def probe(self) -> CrossFit:
        readout = position(self.position)
        return self.fit(self.runs[0], self.correct, site=readout.site, anchor=readout.anchor)

    @cached_property
    def p_correct(self) -> list[Grid]:
        """Before and after the knockout."""
        return [self.probe.predict(run).numpy() for run in self.runs]

    def fit(self, activations: Stored, labels: ArrayLike, **options: Any) -> CrossFit:
        shared = {"groups": self.examples["group"], "rows": self.train, "seed": self.seed}
        return cross_fit(activations, labels, **shared | options)

    def scores(self, activations: Stored, labels: ArrayLike) -> Grid:
        return self.fit(activations, labels).logits(activations).numpy()

    def tables(self) -> Tables:
        before, after = self.p_correct
        lines = by_layer(self.examples, experiment="knockout", before=before, after=after)
        test = lines[np.repeat(~self.train, before.shape[1])].assign(position=self.position)
        layers = by_layer(
            self.examples[:1], position=self.position, cv_auroc=self.probe.auroc[None]
        )
        effects = lines if self.position == DEFAULT_POSITION else lines[:0]
        return {"effects": effects, "positions": test, "layers": layers}


def _refitted(data: Probed) -> Scores:
    yield "refitted", data.scores(data.runs[1], data.correct)


def _baselines(data: Probed) -> Scores:
    yield "question_only", data.scores(data.arrays["question_only"], data.correct)
    layers = data.runs[0].shape[1]
    yield "answer_length", np.tile(data.answer_length[:, None], layers)
    # Each layer has its own shuffle, so the curve's scatter shows how far luck can go.
    labels = np.tile(data.correct[:, None], layers)
    labels[data.train] = np.random.default_rng(data.seed).permuted(labels[data.train], axis=0)
    yield "shuffled", data.scores(data.runs[0], labels)


def _self_awareness(data: Probed) -> Scores:
    before, q_anchored = data.p_correct[0], flipped(*data.p_correct)
    yield "self_awareness", data.scores(data.runs[0], q_anchored)
    # Flips can crowd either side of the boundary, so each verdict gets its own line in the score.
    judged = verdict(before)
    features = torch.tensor(np.stack([judged, before, judged * before], -1))
    yield "score_alone", data.scores(features, q_anchored)


def _dependence(data: Probed) -> Scores:
    # The midpoints come from the folds' probes. Test rows are read with the mean of those, since
    # the final probe is scaled differently and part of the common shift would remain.
    probe = data.probe
    mean = replace(probe.probes, weight=probe.fold_weight.mean(0), bias=probe.fold_bias.mean(0))
    before, after = (replace(probe, probes=mean).logits(run).numpy() for run in data.runs)
    yield "dependence", question_dependence(before, after, data.correct, data.train)


def _stability(data: Probed) -> Scores:
    """How often a row keeps its pathway when subjects are dealt into train and test anew."""
    groups, same = data.examples["group"], []
    for seed in range(data.seed + 1, data.seed + 1 + OTHER_SEEDS):
        train = hash_uniform(groups, f"split {seed}") >= (~data.train).mean()
        if can_fit(data.correct[train], groups[train]):
            probe = data.fit(data.runs[0], data.correct, rows=train, seed=seed, l2=data.probe.l2)
            same.append(flipped(*map(probe.predict, data.runs)) == flipped(*data.p_correct))
    if same:
        yield "same_pathway", np.mean(same, 0)


CHECKS: dict[str, Callable[[Probed], Scores]] = {
    "refitted": _refitted,
    "baselines": _baselines,
    "self_awareness": _self_awareness,
    "dependence": _dependence,
    "stability": _stability,
}


def analyse(
    examples: pd.DataFrame,
    arrays: Mapping[str, Stored],
    *,
    positions: Iterable[str] = POSITIONS,
    checks: Iterable[str] = CHECKS,
    seed: int = 0,
) -> Analysis:
    """Fit a probe per layer and position on train, and apply it before and after the knockout.

    Args:
        examples: One data set's rows that are not excluded, with `id`, `dataset`, `response`,
            `correct`, `group` and `split`.
        arrays: From `read_untouched` and `read_knockout`, row for row. They may stay on disk.
        positions: Where to probe, beside the default position.
        checks: Which of `CHECKS` to run. They use the default position.
        seed: For folds and shuffles.

    Raises:
        AnchorlensError: If train has too few right or too few wrong answers.
    """
    checks = names(checks, "checks")
    positions = dict.fromkeys([DEFAULT_POSITION, *names(positions, "positions")])
    _validate(examples, arrays, positions, checks)
    probed = {name: Probed(examples, arrays, name, seed) for name in positions}
    parts = [data.tables() for data in probed.values()]
    default = probed[DEFAULT_POSITION]
    test = ~default.train
    for name, value in (scores for check in checks for scores in CHECKS[check](default)):
        parts.append(
            {"checks": by_layer(examples[test], check=name, value=np.asarray(value)[test])}
        )
    tables = {name: table for name, table in merge_tables(parts).items() if len(table)}
    probes = {name: data.probe.probes for name, data in probed.items()}
    return Analysis(probes, best_layer(tables["layers"], DEFAULT_POSITION), tables)


def _validate(
    examples: pd.DataFrame,
    arrays: Mapping[str, Stored],
    positions: Iterable[str],
    checks: list[str],
) -> None:
    if unknown := [check for check in checks if check not in CHECKS]:
        raise AnchorlensError(f"Unknown check {unknown[0]!r}. Choose from {', '.join(CHECKS)}.")
    check_examples(examples, *["response"] * ("baselines" in checks))
    if set(examples["split"]) != {"train", "test"}:
        raise AnchorlensError(
            f"The {len(examples)} usable rows do not fill both train and test. "
            "Use more rows, about more subjects."
        )
    if examples["id"].duplicated().any():
        raise AnchorlensError("Some rows share an id. Give each row its own.")
    if not isinstance(arrays, Mapping):
        raise AnchorlensError("arrays is a dict: read_untouched(...) | read_knockout(...).")
    needed = [f"{run}{name}" for name in positions if position(name) for run in ("", "knockout/")]
    for name in needed + ["question_only"] * ("baselines" in checks):
        if name not in arrays or arrays[name].shape[0] != len(examples):
            raise AnchorlensError(
                f"The activations {name!r} are needed for each of the {len(examples)} examples. "
                "Collect them with read_untouched and read_knockout."
            )
