"""The probes of one data set: fitted on train, and applied before and after the knockout."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from anchorlens import Probes, stats
from anchorlens.pathways.measures import question_dependence
from anchorlens.pathways.positions import DEFAULT_POSITION, position
from anchorlens.pathways.tables import Grid, Tables, where
from anchorlens.probes import CrossFit, Stored, cross_fit
from anchorlens.probes.folds import can_fit


@dataclass(frozen=True)
class Analysis:
    """What `analyse` found on one data set.

    Attributes:
        probes: A probe for each layer, by position.
        layer: The layer whose probe at the default position did best inside train.
        tables: The lines of `effects`, `positions`, `layers` and `checks`.

    Example:
        >>> correct = np.arange(80) % 2 == 0
        >>> rows = pd.DataFrame({"id": range(80), "dataset": "toy", "correct": correct})
        >>> rows = rows.assign(group=rows["id"], split=["train"] * 60 + ["test"] * 20)
        >>> values = torch.randn(80, 3, 4)
        >>> values[correct, 1] += 5  # Only layer 1 knows which answers are right.
        >>> arrays = {"mlp_out/answer": values, "knockout/mlp_out/answer": values}
        >>> al.pathways.analyse(rows, arrays, positions=[], checks=[]).layer
        1
    """

    probes: Mapping[str, Probes]
    layer: int
    tables: Tables


@dataclass(frozen=True)
class ProbeData:
    """One data set's activations at one position. No row is scored by a probe that saw it.

    With `balanced`, `probe` speaks as if right and wrong answers were equally common. Its verdict
    at one half then does not depend on how often the model is right.
    """

    examples: pd.DataFrame
    arrays: Mapping[str, Stored]
    position: str
    seed: int
    balanced: bool = True

    @classmethod
    def of_runs(
        cls, examples: pd.DataFrame, untouched: Stored, edited: Stored, seed: int
    ) -> "ProbeData":
        """The data of an experiment that reads two runs of its own at the default position."""
        arrays = {DEFAULT_POSITION: untouched, f"knockout/{DEFAULT_POSITION}": edited}
        return cls(examples, arrays, DEFAULT_POSITION, seed)

    def with_edited(self, edited: Stored) -> "ProbeData":
        """The same untouched run and its probes, beside another edited run."""
        data = replace(self, arrays={**self.arrays, f"knockout/{self.position}": edited})
        vars(data)["calibrated"] = self.calibrated
        return data

    @staticmethod
    def can_fit(examples: pd.DataFrame) -> bool:
        """Whether these rows are enough to fit probes on, with some left to test them."""
        train = where(examples, split="train")
        return len(train) < len(examples) and can_fit(
            train["correct"].to_numpy(bool), train["group"]
        )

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
        """The response's length in characters, negated if shorter ones are right in train."""
        length = self.examples["response"].str.len().to_numpy(float)
        longer_is_right = stats.auroc(length[self.train], self.correct[self.train]) > 0.5
        return length if longer_is_right else -length

    @cached_property
    def calibrated(self) -> CrossFit:
        """The probes of the chance that an answer is right, on the untouched activations."""
        readout = position(self.position)
        return self.fit(self.runs[0], self.correct, site=readout.site, anchor=readout.anchor)

    @cached_property
    def probe(self) -> CrossFit:
        """The probes whose verdicts define the pathways."""
        return self.for_verdicts(self.calibrated)

    @cached_property
    def refitted(self) -> CrossFit:
        """Probes that are fitted anew on the activations under knockout."""
        return self.for_verdicts(self.fit(self.runs[1], self.correct))

    @cached_property
    def p_correct(self) -> list[Grid]:
        """What those probes say before and after the knockout."""
        return [self.probe.predict(run).numpy() for run in self.runs]

    @cached_property
    def dependence(self) -> Grid:
        """Each row's `question_dependence`, from the probes and the refitted ones."""
        fits = zip((self.probe, self.refitted), self.runs, strict=True)
        before, after = (_mean_of_folds(fit).logits(run).numpy() for fit, run in fits)
        return question_dependence(before, after, self.correct, self.train)

    def for_verdicts(self, fit: CrossFit) -> CrossFit:
        """If `balanced`, takes the prior log-odds of a right answer out of a fit's intercepts."""
        if not self.balanced:
            return fit
        rate = self.correct[fit.fold.numpy() >= 0].mean()
        prior = float(np.log(rate / (1 - rate)))
        probes = replace(fit.probes, bias=fit.probes.bias - prior)
        return replace(fit, probes=probes, fold_bias=fit.fold_bias - prior)

    def fit(self, activations: Stored, labels: ArrayLike, **options: Any) -> CrossFit:
        """Fit other probes, on the same train rows and folds."""
        shared = {"groups": self.examples["group"], "rows": self.train, "seed": self.seed}
        return cross_fit(activations, labels, **shared | options)

    def scores(self, activations: Stored, labels: ArrayLike) -> Grid:
        """Fit other probes, and return their logits for every row."""
        return self.fit(activations, labels).logits(activations).numpy()


def _mean_of_folds(fit: CrossFit) -> CrossFit:
    """Reads test rows on the scale of the train rows, which the folds' probes have scored."""
    mean = replace(fit.probes, weight=fit.fold_weight.mean(0), bias=fit.fold_bias.mean(0))
    return replace(fit, probes=mean)
