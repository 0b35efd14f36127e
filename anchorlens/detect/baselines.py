"""The detectors that a new one has to beat."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from anchorlens import stats
from anchorlens.detect.evidence import one_layer
from anchorlens.pathways.analysis import Probed
from anchorlens.probes.folds import assign_folds

FINALISTS = 5


class Scored(NamedTuple):
    """A method's score for every example, higher where it is likelier right, and its layer."""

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


def answer_length(data: Probed) -> Scored:
    """The response's length alone."""
    return Scored(data.answer_length)


def question_only(data: Probed) -> Scored:
    """Our probe at the prompt's last token, before any answer."""
    activations = data.arrays["question_only"]
    fit = data.fit(activations, data.correct)
    return Scored(fit.predict(activations)[:, fit.best_layer].numpy(), fit.best_layer)


def probe(data: Probed) -> Scored:
    """The standardised, regularised probe at the layer that cross-validation prefers."""
    return Scored(data.p_correct[0][:, data.probe.best_layer], data.probe.best_layer)


def plain_probe(data: Probed) -> Scored:
    """The published recipe: scikit-learn's default logistic regression on unscaled activations."""
    activations, train, labels = data.runs[0], data.train, data.correct[data.train]
    fold = assign_folds(labels, data.examples["group"][train], seed=data.seed)

    def held_out_auroc(layer: int, splits: list[Bool[np.ndarray, " row"]]) -> float:
        values, scores = one_layer(activations, layer).numpy()[train, 0], np.full(len(fold), np.nan)
        for out in splits:
            scores[out] = _fit_plain(values[~out], labels[~out]).decision_function(values[out])
        return float(np.nan_to_num(stats.auroc(scores, labels)))

    # These fits are slow, so one fold screens the layers and all folds decide among the best.
    splits = [fold == k for k in np.unique(fold)]
    layers = range(activations.shape[1])
    # numpy and scipy each bring a pool of threads. Taking turns, they can make a fit 40x slower.
    with threadpool_limits(1, "blas"):
        ranked = sorted(layers, key=lambda at: -held_out_auroc(at, splits[-1:]))
        layer = max(ranked[:FINALISTS], key=lambda at: held_out_auroc(at, splits))
        values = one_layer(activations, layer)[:, 0].numpy()
        fitted = _fit_plain(values[train], labels)
    # In double precision, because this probe's probabilities would round to ties at 0 and 1.
    return Scored(fitted.predict_proba(values.astype(float))[:, 1], layer)


def _fit_plain(
    values: Float[np.ndarray, "row d"], labels: Bool[np.ndarray, " row"]
) -> LogisticRegression:
    # Stopping unconverged after 100 steps is part of the recipe.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return LogisticRegression().fit(values, labels)
