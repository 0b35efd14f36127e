"""The method `default`: a stacked ensemble of probes over layers, tokens and the knockout.

1. Fit a probe at every layer of each view of the activations (`features.VIEWS`).
2. Average each view's probes over layers, with more weight where the out-of-fold loss is lower.
3. Stack: fit a logistic regression on those averages and on the model's own confidence. Its inputs
   come from probes that did not see the row, so its output is calibrated.
4. Every step is linear, so multiply them out into one weight for each activation.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens import Probes
from anchorlens.arguments import instance
from anchorlens.detect.familiarity import Familiarity
from anchorlens.detect.features import (
    KNOCKED_OUT,
    UNTOUCHED,
    VIEWS,
    SignedSum,
    confidence_features,
    get_array,
)
from anchorlens.detect.linear import LinearScore, linear_fields, with_prefix
from anchorlens.errors import AnchorlensError
from anchorlens.pathways import DEFAULT_POSITION, flipped, probes_at
from anchorlens.pathways.probing import ProbeData
from anchorlens.probes import Stored, apply_probes, fit_probes

# The probes' L2 strength, as a multiple of their width. Averaging over layers removes enough noise
# that a search for the strength does no better.
PROBE_STRENGTH = 1 / 4
# Looser than the default, to save steps. What error is left in each probe is averaged over layers.
PROBE_TOLERANCE = 1e-3
# In nats per row. A layer whose loss is this much higher gets 1/e of the weight.
TEMPERATURE = 0.025
# The L2 strength of the stacking regression, whose inputs are strongly correlated.
STACK_STRENGTH = 6.0
_ONE_PASS_PREFIX = "one_pass/"
_FAMILIARITY_PREFIX = "familiarity/"


@dataclass(frozen=True, eq=False)
class Scorer(LinearScore):
    """The fitted parameters of the method `default`. It scores stored activations, with no model.

    It also holds the probe whose flip under knockout defines an answer's pathway.

    Attributes:
        weights: The weights for each named array of activations.
        confidence_weight: The weights for the summaries of the answer's logits and
            log-probabilities.
        bias: The intercept.
        probes: The study's probes at the default position.
        layer: The layer of those probes that cross-validation chose.
        one_pass: The method `one_pass`, which reads no knockout. Format 1 did not have it.
        familiarity: Tells the rows that are unlike those it was fitted on. Without it, none is.

    Example:
        >>> rows = al.load_study("runs/example").examples.query("excluded.isna()")
        >>> answers = al.qa.answer(model, rows.groupby(["split", "correct"]).head(4))
        >>> arrays = al.detect.collect(model, answers.batch)
        >>> evidence = al.detect.Evidence(answers.table, arrays)
        >>> scorer = al.detect.Scorer.fit(evidence.blind())
        >>> scorer.p_correct(answers.table, arrays).shape, scorer.q_anchored(arrays).dtype
        ((16,), dtype('bool'))
    """

    probes: Probes
    layer: int
    one_pass: LinearScore | None = None
    familiarity: Familiarity | None = None

    @classmethod
    def fit(cls, data: ProbeData) -> "Scorer":
        """Returns a scorer fitted on the train rows of `data`, which is from `Evidence.blind`.

        Raises:
            AnchorlensError: If activations are missing, or train has too few right or wrong
                answers.
        """
        instance(data, "data", ProbeData, "Pass evidence.blind().")
        averages = [_average_probe(data, signs) for signs in VIEWS]
        one_pass = LinearScore(*_stack(data, averages[: len(UNTOUCHED)]))
        probe, familiarity = data.probe, Familiarity.fit(data)
        return cls(*_stack(data, averages), probe.probes, probe.best_layer, one_pass, familiarity)

    def q_anchored(self, arrays: Mapping[str, Stored]) -> Bool[np.ndarray, " example"]:
        """Returns whether each answer is Q-Anchored, given its `arrays` from `collect`.

        It is Q-Anchored if knocking out the exact question tokens flips the probe's verdict.
        """
        runs = (get_array(arrays, name) for name in (DEFAULT_POSITION, KNOCKED_OUT))
        return flipped(*(apply_probes(self.probes, run)[:, self.layer].sigmoid() for run in runs))

    def for_one_pass(self) -> LinearScore:
        """Returns `one_pass`, or raises `AnchorlensError` if this scorer has none."""
        if self.one_pass is None:
            raise AnchorlensError(
                "This detector has format 1, which always needs the knockout pass. For "
                "pathway=False, fit it again, or run `anchorlens analyse` on its run."
            )
        return self.one_pass

    def tensors(self) -> dict[str, Tensor]:
        """Returns every parameter by name, as safetensors stores them."""
        one_pass = self.one_pass.tensors() if self.one_pass else {}
        familiarity = self.familiarity.tensors() if self.familiarity else {}
        return super().tensors() | {
            "probe_weight": self.probes.weight,
            "probe_bias": self.probes.bias,
            "layer": torch.tensor(self.layer),
            **{_ONE_PASS_PREFIX + name: tensor for name, tensor in one_pass.items()},
            **{_FAMILIARITY_PREFIX + name: tensor for name, tensor in familiarity.items()},
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Scorer":
        """Returns the scorer whose `tensors()` these are."""
        probes = probes_at(DEFAULT_POSITION, tensors["probe_weight"], tensors["probe_bias"])
        of_one_pass = with_prefix(tensors, _ONE_PASS_PREFIX)
        one_pass = LinearScore(*linear_fields(of_one_pass)) if of_one_pass else None
        familiarity = Familiarity.from_tensors(with_prefix(tensors, _FAMILIARITY_PREFIX))
        return cls(*linear_fields(tensors), probes, int(tensors["layer"]), one_pass, familiarity)


def _stack(data: ProbeData, averages: list) -> tuple:
    view_weights, view_biases, view_logits = zip(*averages, strict=True)
    inputs = torch.column_stack([*view_logits, confidence_features(data.examples[data.train])])
    labels, groups = data.correct[data.train], data.examples["group"][data.train]
    stack = fit_probes(inputs[:, None], labels, groups=groups, l2=STACK_STRENGTH)
    coefficients, confidence_weight = stack.weight[0].tensor_split([len(averages)])
    weights: dict[str, Tensor] = {}
    for signs, coefficient, weight in zip(VIEWS, coefficients, view_weights, strict=False):
        for name, sign in signs.items():
            weights[name] = weights.get(name, 0) + sign * coefficient * weight
    bias = stack.bias[0] + coefficients @ torch.stack(view_biases)
    return weights, confidence_weight.clone(), bias


def _average_probe(
    data: ProbeData, signs: Mapping[str, int]
) -> tuple[Float[Tensor, "layer d_model"], Float[Tensor, ""], Float[Tensor, " row"]]:
    """One view's probes averaged over layers: weight, bias, and the train rows' held-out logits."""
    view = SignedSum(data.arrays, signs)
    l2 = PROBE_STRENGTH * view.shape[-1]
    fit = data.fit(view, data.correct, l2=l2, tolerance=PROBE_TOLERANCE)
    logits = fit.logits(view)[np.flatnonzero(data.train)]
    label_signs = torch.tensor(np.where(data.correct[data.train], 1, -1))
    log_loss = F.softplus(-label_signs[:, None] * logits).mean(0)
    share = (-log_loss / TEMPERATURE).softmax(0)
    return share[:, None] * fit.probes.weight, share @ fit.probes.bias, logits @ share
