"""The relative Mahalanobis distance, fitted to tell right answers from wrong ones.

All of LM-Polygraph's estimators that learn from train rows measure a density. This one takes two
sets of embeddings, so it can use the labels: the right answers are its train set, and the wrong
ones (or all) its background. A few dozen right answers cannot give the covariance of a whole
residual stream, so it gets their principal components.
"""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from lm_polygraph.estimators import PPLMDSeq, RelativeMahalanobisDistanceSeq
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import anchorlens as al
from anchorlens.probes.folds import assign_folds
from benchmarks.polygraph.answering import StudiedModel
from benchmarks.polygraph.greedy import Statistics, estimate

Mask = Bool[np.ndarray, " row"]
States = Mapping[str, Float[np.ndarray, "row layer d_model"]]

POSITIONS = {
    "answer": "exact_answer.last",
    "before": "exact_answer.before.last",
    "final": "all.last",
}
# Neighbouring layers differ little, so every second one is tried.
LAYER_STEP = 2
COMPONENTS = (2, 4, 8, 16, 32)


class Candidate(NamedTuple):
    """One way to set the estimator up, with every row's embedding."""

    name: str
    embeddings: Float[np.ndarray, "row component"]
    background: Mask

    def statistics(self, correct: Mask, fitted: Mask, scored: Mask) -> Statistics:
        return {
            "train_embeddings_decoder": self.embeddings[fitted & correct],
            "background_train_embeddings_decoder": self.embeddings[fitted & self.background],
            "embeddings_decoder": self.embeddings[scored],
        }


def read_states(model: StudiedModel, rows: pd.DataFrame) -> States:
    """The residual stream at each of `POSITIONS`."""
    layers = range(0, model.info["model"]["n_layers"], LAYER_STEP)
    readouts = {name: al.Activations("resid_post", at, layers) for name, at in POSITIONS.items()}
    states = al.read(model.wrapped, model.answers(rows), readouts)
    return {name: values.float().numpy() for name, values in states.items()}


# The estimator compares its fp32 distances with 1e100, for a normalisation that we do not use.
@np.errstate(over="ignore")
def score(rows: pd.DataFrame, states: States) -> pd.DataFrame:
    """Scores for one data set's test rows. Cross-validation on its train rows picks the setup."""
    train = (rows["split"] == "train").to_numpy()
    correct = rows["correct"].to_numpy() & train
    fold = np.full(len(rows), -1)
    fold[train] = assign_folds(correct[train], rows["group"][train])

    def cross_validate(candidate: Candidate) -> float:
        aurocs = []
        for held_out in (fold == k for k in np.unique(fold[train])):
            statistics = candidate.statistics(correct, train & ~held_out, held_out)
            distance = RelativeMahalanobisDistanceSeq()(statistics)
            aurocs.append(al.stats.auroc(-distance, correct[held_out]))
        return float(np.nan_to_num(aurocs, nan=0.5).mean())

    best = max(_candidates(states, train, correct), key=cross_validate)
    print(f"{rows['dataset'].iloc[0]}: the Mahalanobis distance reads {best.name}")
    log_probs = rows["response_log_probs"]
    statistics = best.statistics(correct, train, ~train) | {
        "train_greedy_log_likelihoods": list(log_probs[train]),
        "greedy_log_likelihoods": list(log_probs[~train]),
    }
    forms: dict[str, Any] = {
        "relative Mahalanobis distance/alone": RelativeMahalanobisDistanceSeq(),
        "relative Mahalanobis distance/with perplexity": PPLMDSeq(md_type="RMD"),
    }
    return estimate(forms, statistics)


def _candidates(states: States, train: Mask, correct: Mask) -> Iterator[Candidate]:
    backgrounds = {"wrong": train & ~correct, "all": train}
    for position, values in states.items():
        for index, layer in enumerate(values.swapaxes(0, 1)):
            projection = make_pipeline(StandardScaler(), PCA(max(COMPONENTS), random_state=0))
            components = projection.fit(layer[train]).transform(layer)
            for size, background in product(COMPONENTS, backgrounds):
                name = (
                    f"{size} components of layer {index * LAYER_STEP} at {POSITIONS[position]}, "
                    f"against {background} answers"
                )
                yield Candidate(name, components[:, :size], backgrounds[background])
