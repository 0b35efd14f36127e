"""The baseline methods of the comparison."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from anchorlens import stats
from anchorlens.pathways.probing import ProbeData
from anchorlens.probes.folds import assign_folds
from anchorlens.probes.stored import one_layer

# `plain_probe`'s fits are slow. So one fold ranks the layers, and only this many of the best are
# cross-validated on all folds.
FINALISTS = 5


class MethodScores(NamedTuple):
    """A score for each example, higher where it is likelier right, and the layer that was read."""

    scores: Float[np.ndarray, " example"]
    layer: int | None = None


def token_scores(table: pd.DataFrame) -> dict[str, Float[np.ndarray, " example"]]:
    """The mean, minimum and maximum of the exact answer tokens' logits and probabilities."""
    kinds = {"logit": table["token_logits"], "probability": table["token_log_probs"].map(np.exp)}
    return {
        f"{kind}_{reduce.__name__}": rows.map(reduce).to_numpy(float)
        for kind, rows in kinds.items()
        for reduce in (np.mean, np.min, np.max)
    }


def answer_length(data: ProbeData) -> MethodScores:
    """The response's length alone."""
    return MethodScores(data.answer_length)


def question_only(data: ProbeData) -> MethodScores:
    """`probe` at the prompt's last token, before any answer."""
    activations = data.arrays["question_only"]
    fit = data.fit(activations, data.correct)
    return MethodScores(fit.predict(activations)[:, fit.best_layer].numpy(), fit.best_layer)


def probe(data: ProbeData) -> MethodScores:
    """The standardised, regularised probe at the layer that cross-validation prefers."""
    fit = data.calibrated
    return MethodScores(fit.predict(data.runs[0])[:, fit.best_layer].numpy(), fit.best_layer)


def plain_probe(data: ProbeData) -> MethodScores:
    """The published recipe: scikit-learn's default logistic regression on unscaled activations."""
    activations, train, labels = data.runs[0], data.train, data.correct[data.train]
    fold = assign_folds(labels, data.examples["group"][train], seed=data.seed)

    def held_out_auroc(layer: int, folds: Int[np.ndarray, " fold"]) -> float:
        values, scores = one_layer(activations, layer).numpy()[train, 0], np.full(len(fold), np.nan)
        for held_out in (fold == k for k in folds):
            fitted = _fit_sklearn(values[~held_out], labels[~held_out])
            scores[held_out] = fitted.decision_function(values[held_out])
        return float(np.nan_to_num(stats.auroc(scores, labels)))

    folds, layers = np.unique(fold), range(activations.shape[1])
    # numpy and scipy each have a pool of BLAS threads. The two compete for the cores, which can
    # make a fit 40 times slower.
    with threadpool_limits(1, "blas"):
        ranked = sorted(layers, key=lambda layer: -held_out_auroc(layer, folds[-1:]))
        best = max(ranked[:FINALISTS], key=lambda layer: held_out_auroc(layer, folds))
        values = one_layer(activations, best)[:, 0].numpy()
        fitted = _fit_sklearn(values[train], labels)
    # In double precision, because this probe's probabilities would round to ties at 0 and 1.
    return MethodScores(fitted.predict_proba(values.astype(float))[:, 1], best)


def _fit_sklearn(
    values: Float[np.ndarray, "row d"], labels: Bool[np.ndarray, " row"]
) -> LogisticRegression:
    # Stopping unconverged after 100 steps is part of the recipe.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return LogisticRegression().fit(values, labels)
