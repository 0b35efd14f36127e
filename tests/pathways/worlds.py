"""Constructed activations in which the truth about every row is known."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from anchorlens import pathways
from anchorlens.pathways.bands import LayerSummary

LAYERS, WIDTH = 2, 8
EVIDENCE, SPARE, MARK = np.eye(WIDTH)[:3]


@dataclass
class World:
    examples: pd.DataFrame
    arrays: dict

    def analyse(self, checks=(), **options):
        return pathways.analyse(self.examples, self.arrays, positions=[], checks=checks, **options)

    def summary(self, checks=()):
        return pathways.summarize({"examples": self.examples, **self.analyse(checks).tables})

    def reading(self, checks=()):
        """The curves at the last layer, and the densities at whichever layer was chosen."""
        return LayerSummary(self.summary(checks).query("layer == 1 or x.notna()"), 1)

    def statuses(self, checks=()):
        found = pathways.findings(self.summary(checks))
        return {(each.source, each.figure): each.status for each in found if each.measured}


def world(
    *,
    rows=1200,
    right=0.4,
    signal=1.5,
    dependent=0.0,
    lost=1.0,
    shift=0.0,
    moved=False,
    mark=0.0,
    seed=0,
):
    """One direction holds `signal` for a right answer and its negative for a wrong one.

    A `dependent` share of rows, drawn regardless of the label, has that evidence from the question:
    knockout takes away `lost` times it, or with `moved` puts it in another direction. Knockout also
    pushes every row by `shift` towards "wrong", and jitters it. `mark` makes dependence visible in
    the untouched activations.
    """
    rng = np.random.default_rng(seed)
    correct, depends = rng.random(rows) < right, rng.random(rows) < dependent
    evidence = (signal * np.where(correct, 1, -1))[:, None, None]
    chosen = depends[:, None, None]
    noise = rng.normal(size=(3, rows, LAYERS, WIDTH))
    before = noise[0] + evidence * EVIDENCE + mark * chosen * MARK
    after = before + chosen * evidence * (moved * SPARE - lost * EVIDENCE) - shift * EVIDENCE
    after = after + 0.1 * noise[1] * bool(shift or dependent)
    examples = pd.DataFrame({"id": np.arange(rows).astype(str), "dataset": "made"}).assign(
        question=lambda table: "Question " + table["id"],
        subject=[f"subject {row // 2}" for row in range(rows)],
        response=["x" * size for size in rng.integers(1, 9, rows)],
        correct=correct,
        depends=depends,
        excluded=None,
    )
    names = (pathways.DEFAULT_POSITION, f"knockout/{pathways.DEFAULT_POSITION}", "question_only")
    arrays = {
        name: torch.tensor(values, dtype=torch.float32)
        for name, values in zip(names, (before, after, noise[2]), strict=True)
    }
    return World(examples.join(pathways.split_by_subject(examples)), arrays)
