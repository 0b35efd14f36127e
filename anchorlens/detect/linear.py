"""A score that is linear in some activations and in the model's own confidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens import Probes
from anchorlens.detect.evidence import require_same_rows
from anchorlens.detect.features import confidence_features, get_array
from anchorlens.probes import Stored, apply_probes

_WEIGHT_PREFIX = "weight/"


@dataclass(frozen=True, eq=False)
class LinearScore:
    """The log-odds that an answer is right, as a sum of one term for each array of activations.

    Attributes:
        weights: The weights for each named array of activations.
        confidence_weight: The weights for the summaries of the answer's logits and
            log-probabilities.
        bias: The intercept.
    """

    weights: Mapping[str, Float[Tensor, "layer d_model"]]
    confidence_weight: Float[Tensor, " feature"]
    bias: Float[Tensor, ""]

    def p_correct(
        self, table: pd.DataFrame, arrays: Mapping[str, Stored]
    ) -> Float[np.ndarray, " example"]:
        """Returns the chance that each answer is right.

        `table` holds rows of `qa.Answers.table`, and `arrays` their activations from `collect`.
        """
        require_same_rows(table, {name: get_array(arrays, name) for name in self.weights})
        return self.logits(table, arrays).double().sigmoid().numpy()

    def logits(
        self, table: pd.DataFrame, arrays: Mapping[str, Stored], rows: ArrayLike | None = None
    ) -> Float[Tensor, " example"]:
        """Returns the log-odds for a `table`, whose activations are those `rows` of `arrays`."""
        terms = {}
        for name, weight in self.weights.items():
            probes = Probes(weight, weight.new_zeros(len(weight)))
            terms[name] = apply_probes(probes, get_array(arrays, name), rows).sum(1)
        return self.combine(table, terms)

    def combine(
        self, table: pd.DataFrame, terms: Mapping[str, Tensor]
    ) -> Float[Tensor, " example"]:
        """Returns the log-odds for a `table` from its `terms`: each array times its weights."""
        logits = confidence_features(table) @ self.confidence_weight + self.bias
        for name in sorted(self.weights):
            logits += terms[name]
        return logits

    def tensors(self) -> dict[str, Tensor]:
        """Returns every parameter by name, as safetensors stores them."""
        weights = {_WEIGHT_PREFIX + name: weight for name, weight in self.weights.items()}
        return weights | {"confidence_weight": self.confidence_weight, "bias": self.bias}


def weighted_sum(scores: Sequence[LinearScore], factors: Sequence[float]) -> LinearScore:
    """The score whose log-odds are the sum of those of `scores`, each times its factor."""
    total: dict[str, Tensor] = {}
    for score, factor in zip(scores, factors, strict=True):
        for name, tensor in score.tensors().items():
            total[name] = total.get(name, 0) + factor * tensor
    return LinearScore(*linear_fields(total))


def linear_fields(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """The fields of the `LinearScore` whose `tensors()` these are."""
    return with_prefix(tensors, _WEIGHT_PREFIX), tensors["confidence_weight"], tensors["bias"]


def with_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, by the rest of their names."""
    return {name[len(prefix) :]: t for name, t in tensors.items() if name.startswith(prefix)}
