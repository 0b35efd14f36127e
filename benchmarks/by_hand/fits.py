"""Probes from scikit-learn, with our objective, folds and tolerance."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from joblib import Parallel, delayed
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from anchorlens.probes.fit import TOLERANCE


def probes(
    values: Float[np.ndarray, "row layer d"],
    labels: Bool[np.ndarray, "row ..."],
    l2: Sequence[float],
    fold: Int[np.ndarray, " train"] | None = None,
    train: Bool[np.ndarray, " row"] | slice = slice(None),
    tolerance: float = TOLERANCE,
    parallel: bool = True,
) -> Float[np.ndarray, "row layer"]:
    """P(correct) from a probe at each layer. With folds, the strengths are tried warm-started.

    Each fit has one thread, which is far faster than several, and each core takes some layers.
    """
    by_layer = np.broadcast_to(labels.reshape(len(labels), -1), values.shape[:2])
    fits = (
        delayed(_probe)(values[:, at], by_layer[:, at], l2, fold, train, tolerance)
        for at in range(values.shape[1])
    )
    with threadpool_limits(1, "blas"):
        return np.stack(Parallel(torch.get_num_threads() if parallel else 1)(fits), 1)


def _probe(
    values: Float[np.ndarray, "row d"],
    labels: Bool[np.ndarray, " row"],
    l2: Sequence[float],
    fold: Int[np.ndarray, " train"] | None,
    train: Bool[np.ndarray, " row"] | slice,
    tolerance: float,
) -> Float[np.ndarray, " row"]:
    if np.bincount(labels[train], minlength=2).min() < 5:
        return np.full(len(labels), np.nan)
    standard = StandardScaler().fit(values[train]).transform(values)
    path, shared = sorted(1 / strength for strength in l2), {"tol": tolerance, "max_iter": 1000}
    if fold is None:
        solver = LogisticRegression(C=path[0], **shared)
    else:
        folds = PredefinedSplit(fold)
        solver = LogisticRegressionCV(Cs=path, cv=folds, scoring="neg_log_loss", **shared)
    with warnings.catch_warnings(action="ignore"):
        return solver.fit(standard[train], labels[train]).predict_proba(standard)[:, 1]
