"""The stages of the default study that fit probes, by hand on scikit-learn.

Fits on a single layer, such as the gates and experts of the mixtures, are left out as too small.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from anchorlens import pathways
from anchorlens.detect import baselines, features, regression, scorer
from anchorlens.detect.comparison import SEEDS
from anchorlens.pathways.experiments.stability import OTHER_SEEDS
from anchorlens.pathways.positions import DEFAULT_POSITION, POSITIONS
from anchorlens.pathways.split import hash_uniform
from anchorlens.probes.folds import assign_folds
from anchorlens.probes.training import STRENGTHS
from benchmarks.by_hand import fits
from benchmarks.by_hand.stages import Given, Stage


def probes(given: Given) -> Iterator[Stage]:
    """A probe for each position and layer, and those of the checks."""
    arrays = {
        name: given.array(name) for name in (*POSITIONS, features.KNOCKED_OUT, "question_only")
    }
    default, correct, test = arrays[DEFAULT_POSITION], given.probed.correct, ~given.probed.train
    before, after = (
        given.found("effects", column, given.kept, experiment="knockout")
        for column in ("before", "after")
    )

    def run() -> Float[np.ndarray, "row layer"]:
        found = {name: _fit(given, values, correct) for name, values in arrays.items()}
        _fit(given, default, np.random.default_rng(0).permutation(correct))
        _fit(given, default, pathways.flipped(before, after))
        for seed in range(1, 1 + OTHER_SEEDS):
            train = hash_uniform(given.kept["group"], f"split {seed}") >= test.mean()
            _fit(given, default, correct, seed, train, [1 / 4])
        return found[DEFAULT_POSITION][test, given.layer]

    yield Stage(("probes",), len(correct), before[test, given.layer], [run])


def detectors(given: Given) -> Iterator[Stage]:
    """For each seed: `default` and `one_pass`, our two other probes, and the published one."""
    names = {name for view in features.VIEWS for name in view.signs} | {"question_only"}
    arrays, correct = {name: given.array(name) for name in names}, given.probed.correct

    def one_seed(seed: int) -> Float[np.ndarray, "row layer"]:
        train = given.probed.train
        for views in (features.VIEWS, features.ONE_PASS_VIEWS):
            parts = [sum(k * arrays[name][train] for name, k in v.signs.items()) for v in views]
            first = int(regression.SKIPPED_DEPTH * parts[0].shape[1])
            inputs = scale(np.hstack([part[:, first:].reshape(len(part), -1) for part in parts]))
            variance = scorer.VARIANCE_GROWTH * np.sqrt(len(inputs)) / inputs.shape[1]
            LogisticRegression(C=variance).fit(inputs, correct[train])
        baselines.plain_probe(given.stages.evidence().blind(seed))
        _fit(given, arrays["question_only"], correct, seed)
        return _fit(given, arrays[DEFAULT_POSITION], correct, seed)

    def run() -> Float[np.ndarray, " row"]:
        first, *_ = map(one_seed, SEEDS)
        return first[~given.probed.train, given.layer]

    scores = given.study.scores
    yield Stage(("detectors",), len(correct), scores["score"][scores["method"] == "probe"], [run])


def _fit(
    given: Given,
    values: Float[np.ndarray, "row layer d"],
    labels: np.ndarray,
    seed: int = 0,
    train: np.ndarray | None = None,
    strengths: Sequence[float] = STRENGTHS,
    **options: Any,
) -> Float[np.ndarray, "row layer"]:
    train = given.probed.train if train is None else train
    fold = assign_folds(labels[train], given.kept["group"][train], seed=seed)
    l2 = [values.shape[-1] * strength for strength in strengths]
    return fits.probes(values, labels, l2, fold, train, **options)


STAGES = (probes, detectors)
