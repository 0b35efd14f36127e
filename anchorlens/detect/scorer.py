"""The methods `default` and `one_pass`, which differ only in whether they read the knockout.

1. Start from a fixed score of the model's own confidence, which needs no label.
2. If the built-in questions were asked, let them move it a little.
3. Let the user's labels move it, the further the more of them there are.

Steps 2 and 3 are each one logistic regression on all layers at once (`regression`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from anchorlens import Probes
from anchorlens.arguments import instance
from anchorlens.detect.familiarity import Familiarity
from anchorlens.detect.features import KNOCKED_OUT, ONE_PASS_VIEWS, VIEWS, View, get_array
from anchorlens.detect.linear import LinearScore, linear_fields, with_prefix
from anchorlens.detect.regression import update
from anchorlens.errors import AnchorlensError
from anchorlens.pathways import DEFAULT_POSITION, flipped, probes_at
from anchorlens.pathways.probing import ProbeData
from anchorlens.probes import Stored, apply_probes
from anchorlens.probes.folds import can_fit, require_both_classes

# The constants here and in `regression` were chosen by cross-validation on train rows, with
# SmolLM2-360M. The first score weighs three log-surprisals of `confidence_features` equally: of the
# exact answer's least likely token, of the exact answer, and of the response.
CONFIDENCE = LinearScore({}, -0.45 * torch.eye(12)[[1, 3, 5]].sum(0), torch.tensor(-1.3))
# In squared logits. It is small because little of what the built-in questions teach carries over.
BUILT_IN_VARIANCE = 0.4
# The variance for a user's labels is this multiple of the square root of their number.
VARIANCE_GROWTH = 1 / 3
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
        probes: The study's probes at the default position. There are none if the model got too few
            of the built-in questions right, or too few wrong.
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

    probes: Probes | None
    layer: int | None
    one_pass: LinearScore | None = None
    familiarity: Familiarity | None = None

    @classmethod
    def fit(cls, data: ProbeData, built_in: Bool[np.ndarray, " example"] | None = None) -> "Scorer":
        """Returns a scorer fitted on the train rows of `data`, which is from `Evidence.blind`.

        `built_in` marks the rows that are built-in questions, and not of the kind to be scored.

        Raises:
            AnchorlensError: If activations are missing. Without built-in questions, also if train
                has too few right or wrong answers.
        """
        instance(data, "data", ProbeData, "Pass evidence.blind().")
        general = data.train & (False if built_in is None else built_in)
        labels, groups = data.correct[data.train], data.examples["group"][data.train]
        if not general.any():
            require_both_classes(labels, groups)
        own = data.train & ~general
        default, one_pass = (
            from_labels(from_built_in(data, general, views), data, own, views)
            for views in (VIEWS, ONE_PASS_VIEWS)
        )
        probe = data.probe if can_fit(labels, groups) else None
        probes, layer = (probe.probes, probe.best_layer) if probe else (None, None)
        # The built-in questions do not say what the user's will be like.
        own_rows = data.examples.assign(split=np.where(own, "train", "test"))
        familiarity = Familiarity.fit(replace(data, examples=own_rows))
        return cls(*linear_fields(default.tensors()), probes, layer, one_pass, familiarity)

    def q_anchored(self, arrays: Mapping[str, Stored]) -> Bool[np.ndarray, " example"]:
        """Returns whether each answer is Q-Anchored, given its `arrays` from `collect`.

        It is Q-Anchored if knocking out the exact question tokens flips the probe's verdict.

        Raises:
            AnchorlensError: If this scorer has no `probes`.
        """
        if self.probes is None:
            raise AnchorlensError("A pathway needs a fit on both right and wrong answers.")
        runs = (get_array(arrays, name) for name in (DEFAULT_POSITION, KNOCKED_OUT))
        return flipped(*(apply_probes(self.probes, run)[:, self.layer].sigmoid() for run in runs))

    def for_one_pass(self) -> LinearScore:
        """Returns `one_pass`, or raises `AnchorlensError` if this scorer has none."""
        if self.one_pass is None:
            raise AnchorlensError(
                "This detector is from an earlier release, and needs the knockout pass. For "
                "pathway=False, fit it again, or run `anchorlens analyse` on its run."
            )
        return self.one_pass

    def tensors(self) -> dict[str, Tensor]:
        """Returns every parameter by name, as safetensors stores them."""
        tensors = super().tensors()
        if self.probes is not None:
            tensors |= {"probe_weight": self.probes.weight, "probe_bias": self.probes.bias}
            tensors["layer"] = torch.tensor(self.layer)
        parts = {_ONE_PASS_PREFIX: self.one_pass, _FAMILIARITY_PREFIX: self.familiarity}
        for prefix, part in parts.items():
            tensors |= {prefix + name: t for name, t in part.tensors().items()} if part else {}
        return tensors

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Scorer":
        """Returns the scorer whose `tensors()` these are."""
        probes = layer = None
        if "layer" in tensors:
            probes = probes_at(DEFAULT_POSITION, tensors["probe_weight"], tensors["probe_bias"])
            layer = int(tensors["layer"])
        of_one_pass = with_prefix(tensors, _ONE_PASS_PREFIX)
        one_pass = LinearScore(*linear_fields(of_one_pass)) if of_one_pass else None
        familiarity = Familiarity.from_tensors(with_prefix(tensors, _FAMILIARITY_PREFIX))
        return cls(*linear_fields(tensors), probes, layer, one_pass, familiarity)


def from_built_in(
    data: ProbeData, rows: Bool[np.ndarray, " example"], views: Sequence[View]
) -> LinearScore:
    """The score before any label of the user's. `rows` are the built-in questions, if any."""
    if not rows.any():
        return CONFIDENCE
    # Calibrating on them would make it too sure of questions of other kinds.
    return update(CONFIDENCE, data, np.flatnonzero(rows), views, BUILT_IN_VARIANCE, calibrate=False)


def from_labels(
    prior: LinearScore, data: ProbeData, rows: Bool[np.ndarray, " example"], views: Sequence[View]
) -> LinearScore:
    """The score after the labels of `rows`, if any."""
    if not rows.any():
        return prior
    variance = VARIANCE_GROWTH * float(np.sqrt(rows.sum()))
    return update(prior, data, np.flatnonzero(rows), views, variance)
