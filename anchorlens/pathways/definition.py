"""What defines an experiment, and what it is given when it runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens import Batch, EffectCurve, Probes, qa
from anchorlens.drawing.chart import Chart
from anchorlens.models import Model
from anchorlens.pathways.claims import Claim
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.positions import DEFAULT_POSITION
from anchorlens.pathways.probing import Analysis, ProbeData
from anchorlens.pathways.tables import Tables, by_layer, skip, to_array, where

Check = Callable[[ProbeData], Iterable[tuple[str, ArrayLike]]]
FollowUp = Callable[[Model, pd.DataFrame, qa.Prompt], Any]


@dataclass(frozen=True)
class Sample:
    """The rows that an experiment runs on. Its methods turn results into lines to store.

    Attributes:
        model: The model under study.
        rows: The rows, as lines of the `examples` table.
        batch: Their tokens, row for row.
        examples: The whole data set.
        prompt: How the model was asked.
        analysis: The probes that were fitted on train, and the chosen layer.
        seed: For any random choice.
    """

    model: Model
    rows: pd.DataFrame
    batch: Batch
    examples: pd.DataFrame
    prompt: qa.Prompt
    analysis: Analysis
    seed: int

    @property
    def test(self) -> Bool[np.ndarray, " example"]:
        """Which rows are test rows. All are, unless the experiment fits probes of its own."""
        return (self.rows["split"] == "test").to_numpy()

    @property
    def probes(self) -> Probes:
        """The probes at the default position."""
        return self.analysis.probes[DEFAULT_POSITION]

    def only(self, chosen: Bool[np.ndarray, " example"]) -> Self:
        """The sample with just these rows."""
        indices = np.flatnonzero(chosen).tolist()
        return replace(self, rows=self.rows.iloc[indices], batch=self.batch[indices])

    def skipped(self, name: str, left_out: Bool[np.ndarray, " example"], reason: str) -> Tables:
        """Record that some test rows take no part."""
        return skip(self.rows[left_out & self.test], name, reason)

    def checks(self, values: Mapping[str, ArrayLike]) -> Tables:
        """Record the test rows of named arrays `[example, layer]`."""
        lines = [
            by_layer(self.rows[self.test], check=name, value=np.asarray(value)[self.test])
            for name, value in values.items()
        ]
        return {"checks": pd.concat(lines).dropna(subset="value")}

    def effects(
        self, name: str, after: Float[Tensor, "example layer"], position: str = DEFAULT_POSITION
    ) -> Tables:
        """Record each layer's P(correct) after an intervention, beside the untouched one."""
        stored = where(self.analysis.tables["positions"], position=position, experiment="knockout")
        before = to_array(stored, "before", self.rows["id"], after.shape[1])
        lines = by_layer(self.rows, experiment=name, position=position, before=before, after=after)
        return {"effects" if position == DEFAULT_POSITION else "positions": lines}

    def sweep(self, name: str, curve: EffectCurve) -> Tables:
        """Record a sweep by layer, or by layer and head."""
        if "head" not in curve.axes:
            before, after = curve.baseline, curve.intervened
            return {"sweeps": by_layer(self.rows, experiment=name, before=before, after=after)}
        heads = zip(curve.baseline.unbind(-1), curve.intervened.unbind(-1), strict=True)
        lines = (
            by_layer(self.rows, experiment=name, before=before, after=after).assign(head=head)
            for head, (before, after) in enumerate(heads)
        )
        return {"sweeps": pd.concat(lines)}


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """All that the study, the report, `--skip` and `--dry-run` know of one experiment.

    An experiment gets its data in one of three ways, or else from the knockout alone.

    Attributes:
        run: Runs the model on a sample of test rows, and yields lines for the run's tables.
        own_probes: Whether `run` fits probes. It then gets train rows too, and all in one call.
        check: Works on stored activations, and yields named arrays: `[example, layer]` for the
            `checks` table, or `[layer]` for a column of `layers`.
        ask: Takes the model, some rows and the prompt, and returns True or False for each row.
            That becomes a column of `examples`, under the experiment's name.
        prompt: Derives the prompt that `ask` uses, so that a dry run can try it.
        sample: The most rows that `run` takes by default, or None for all.
        right_only: Whether `run` takes only the rows that were answered rightly.
        needs_passage: Whether it takes only rows with a passage. A data set with none is left out.
        passes: What one row costs, in forward passes, given the model's layers and heads.
        curves: Yields its curves for the summary. Each also knows the rows behind its points.
        every_position: Whether those exist at every probe position, or only at the default one.
        claims: What is claimed of the curves.
        figures: The figures of the curves, by name.
    """

    run: Callable[[Sample], Iterable[Tables]] | None = None
    own_probes: bool = False
    check: Check | None = None
    ask: FollowUp | None = None
    prompt: Callable[[qa.Prompt, Model], qa.Prompt] | None = None
    sample: int | None = None
    right_only: bool = False
    needs_passage: bool = False
    passes: Callable[[int, int], float] = lambda n_layers, n_heads: 0
    curves: Callable[[HeldOutRows], Iterable[Curve]] = lambda rows: ()
    every_position: bool = False
    claims: Sequence[Claim] = ()
    figures: Mapping[str, Chart] = field(default_factory=dict)
