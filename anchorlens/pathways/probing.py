"""The probes of one data set: fitted on train, and applied before and after the knockout."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from anchorlens import Probes, stats
from anchorlens.pathways.positions import position
from anchorlens.pathways.tables import Grid, Tables
from anchorlens.probes import CrossFit, Stored, cross_fit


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
    """One data set's activations at one position. No row is scored by a probe that saw it."""

    examples: pd.DataFrame
    arrays: Mapping[str, Stored]
    position: str
    seed: int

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
    def probe(self) -> CrossFit:
        """The probes of whether an answer is right, on the untouched activations."""
        readout = position(self.position)
        return self.fit(self.runs[0], self.correct, site=readout.site, anchor=readout.anchor)

    @cached_property
    def p_correct(self) -> list[Grid]:
        """What those probes say before and after the knockout."""
        return [self.probe.predict(run).numpy() for run in self.runs]

    def fit(self, activations: Stored, labels: ArrayLike, **options: Any) -> CrossFit:
        """Fit other probes, on the same train rows and folds."""
        shared = {"groups": self.examples["group"], "rows": self.train, "seed": self.seed}
        return cross_fit(activations, labels, **shared | options)

    def scores(self, activations: Stored, labels: ArrayLike) -> Grid:
        """Fit other probes, and return their logits for every row."""
        return self.fit(activations, labels).logits(activations).numpy()
