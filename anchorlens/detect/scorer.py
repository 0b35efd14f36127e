"""The `default` detector: a stack of probes over layers, tokens and the knockout contrast.

1. Fit a probe at every layer of each view of the activations (`features.VIEWS`).
2. Average each view's layers, weighted towards those with the least out-of-fold loss.
3. Fit a logistic regression on those out-of-fold averages and on the model's own confidence. As
   its inputs come from probes that did not see the row, its output is calibrated.
4. Every step is linear, so multiply them out into one weight for each activation.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens import Probes
from anchorlens.arguments import instance
from anchorlens.detect.evidence import require_same_rows
from anchorlens.detect.features import KNOCKED_OUT, VIEWS, View, confidence, named
from anchorlens.pathways import DEFAULT_POSITION, flipped, probes_at
from anchorlens.pathways.analysis import Probed
from anchorlens.probes import Stored, apply_probes, fit_probes

# Per feature. The average over layers takes out enough noise that a search does no better.
PROBE_STRENGTH = 1 / 4
# In nats per row: a layer whose loss is this much higher gets 1/e of the weight.
TEMPERATURE = 0.025
STACK_STRENGTH = 6.0
_WEIGHT = "weight/"


@dataclass(frozen=True, eq=False)
class Scorer:
    """The fitted parameters of `default`, and the probe whose flip defines the pathway.

    Attributes:
        weights: For each named array of activations.
        confidence_weight: For the summaries of the answer's log-probabilities.
        bias: The intercept.
        probes: The study's probes at the default position.
        layer: The one of them that cross-validation preferred.
    """

    weights: Mapping[str, Float[Tensor, "layer d_model"]]
    confidence_weight: Float[Tensor, " feature"]
    bias: Float[Tensor, ""]
    probes: Probes
    layer: int

    @classmethod
    def fit(cls, data: Probed) -> "Scorer":
        """Fit on the train rows of `Evidence.blind()`."""
        instance(data, "data", Probed, "Pass evidence.blind().")
        pooled, biases, logits = zip(*(_pool(data, signs) for signs in VIEWS), strict=True)
        inputs = torch.column_stack([*logits, confidence(data.examples[data.train])])
        labels, groups = data.correct[data.train], data.examples["group"][data.train]
        stack = fit_probes(inputs[:, None], labels, groups=groups, l2=STACK_STRENGTH)
        shares, rest = stack.weight[0].tensor_split([len(VIEWS)])
        weights: dict[str, Tensor] = {}
        for signs, share, weight in zip(VIEWS, shares, pooled, strict=True):
            for name, sign in signs.items():
                weights[name] = weights.get(name, 0) + sign * share * weight
        bias = stack.bias[0] + shares @ torch.stack(biases)
        return cls(weights, rest.clone(), bias, data.probe.probes, data.probe.best_layer)

    def p_correct(
        self, table: pd.DataFrame, arrays: Mapping[str, Stored]
    ) -> Float[np.ndarray, " example"]:
        """The chance that each answer is right, given its row and its activations."""
        require_same_rows(table, {name: named(arrays, name) for name in self.weights})
        logits = confidence(table) @ self.confidence_weight + self.bias
        for name, weight in sorted(self.weights.items()):
            probes = Probes(weight, weight.new_zeros(len(weight)))
            logits += apply_probes(probes, named(arrays, name)).sum(1)
        return logits.double().sigmoid().numpy()

    def q_anchored(self, arrays: Mapping[str, Stored]) -> Bool[np.ndarray, " example"]:
        """Whether knocking out the exact question tokens flips the verdict of the probe."""
        runs = (named(arrays, name) for name in (DEFAULT_POSITION, KNOCKED_OUT))
        return flipped(*(apply_probes(self.probes, run)[:, self.layer].sigmoid() for run in runs))

    def tensors(self) -> dict[str, Tensor]:
        """Every parameter by name, for safetensors."""
        return {_WEIGHT + name: weight for name, weight in self.weights.items()} | {
            "confidence_weight": self.confidence_weight,
            "bias": self.bias,
            "probe_weight": self.probes.weight,
            "probe_bias": self.probes.bias,
            "layer": torch.tensor(self.layer),
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Scorer":
        """The scorer that gave these `tensors()`."""
        weights = {n.removeprefix(_WEIGHT): t for n, t in tensors.items() if n.startswith(_WEIGHT)}
        probes = probes_at(DEFAULT_POSITION, tensors["probe_weight"], tensors["probe_bias"])
        layer = int(tensors["layer"])
        return cls(weights, tensors["confidence_weight"], tensors["bias"], probes, layer)


def _pool(
    data: Probed, signs: Mapping[str, int]
) -> tuple[Float[Tensor, "layer d_model"], Float[Tensor, ""], Float[Tensor, " row"]]:
    """One view's probes averaged over layers: weight, bias, and the train rows' held-out logits."""
    view = View(data.arrays, signs)
    fit = data.fit(view, data.correct, l2=PROBE_STRENGTH * view.shape[-1], tolerance=1e-3)
    logits = fit.logits(view)[np.flatnonzero(data.train)]
    wrong_side = torch.tensor(np.where(data.correct[data.train], -1, 1))
    share = (-F.softplus(logits * wrong_side[:, None]).mean(0) / TEMPERATURE).softmax(0)
    return share[:, None] * fit.probes.weight, share @ fit.probes.bias, logits @ share
