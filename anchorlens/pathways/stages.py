"""The experiments on the rows of a study: which rows take part, and the tables they give."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens import Batch, Probes, qa, read
from anchorlens.arguments import integer
from anchorlens.errors import AnchorlensError
from anchorlens.models import describe
from anchorlens.pathways import experiments
from anchorlens.pathways.analysis import Analysis
from anchorlens.pathways.positions import DEFAULT_POSITION
from anchorlens.pathways.split import choose_donors, hash_uniform
from anchorlens.pathways.tables import Tables, by_layer, merge_tables, skip, to_array, where
from anchorlens.stats import as_booleans


@dataclass(frozen=True)
class Job:
    """Some rows with their tokens, and what an experiment needs to know of the whole study."""

    model: Any
    rows: pd.DataFrame
    batch: Batch
    examples: pd.DataFrame
    prompt: Any
    analysis: Analysis
    seed: int

    @property
    def probes(self) -> Probes:
        return self.analysis.probes[DEFAULT_POSITION]

    def only(self, mask: ArrayLike) -> "Job":
        chosen = np.flatnonzero(mask).tolist()
        return replace(self, rows=self.rows.iloc[chosen], batch=self.batch[chosen])

    def effects(
        self, name: str, after: Float[Tensor, "example layer"], position: str = DEFAULT_POSITION
    ) -> pd.DataFrame:
        # The untouched run is already stored, beside the knockout.
        lines = where(self.analysis.tables["positions"], position=position, experiment="knockout")
        before = to_array(lines, "before", self.rows["id"], after.shape[1])
        return by_layer(self.rows, experiment=name, position=position, before=before, after=after)


def _random_knockout(job: Job) -> Iterator[Tables]:
    name, spare = "random_knockout", _has(job.batch, "random")
    yield skip(job.rows[~spare], name, "no other tokens in the question")
    if spare.any():
        job = job.only(spare)
        after = experiments.random_knockout(
            job.model, job.batch, job.analysis.probes, seed=job.seed
        )
        lines = {position: job.effects(name, p, position) for position, p in after.items()}
        yield {"effects": lines[DEFAULT_POSITION], "positions": pd.concat(lines.values())}


def _answer_only(job: Job) -> Iterator[Tables]:
    after = experiments.answer_only(job.model, job.batch, job.probes)
    yield {"effects": job.effects("answer_only", after)}


def _token_patching(job: Job) -> Iterator[Tables]:
    donors = choose_donors(job.rows, where(job.examples, split="test"), job.seed)
    donor = qa.encode_answers(job.model, donors, job.prompt)
    for part in (*experiments.PATCHES, "random"):
        fit = _has(job.batch, part) & _has(donor, part)
        yield skip(job.rows[~fit], f"patch_{part}", "no such tokens in the question or its donor")
        if fit.any():
            yield from _patch(job.only(fit), donor[np.flatnonzero(fit).tolist()], part)


def _patch(job: Job, donor: Batch, part: str) -> Iterator[Tables]:
    name, swapped = f"patch_{part}", experiments.swap_tokens(job.batch, donor, part, job.seed)
    # A row's seed is a hash of its tokens.
    same = np.array([a == b for a, b in zip(swapped.seeds(0), job.batch.seeds(0), strict=True)])
    long = ~same & (np.asarray(swapped.lengths) > describe(job.model).n_ctx)
    yield skip(job.rows[same], name, "the donor has the same tokens")
    yield skip(job.rows[long], name, "longer than the context once patched")
    if (fit := ~same & ~long).any():
        job = replace(job, batch=swapped).only(fit)
        yield {"effects": job.effects(name, read(job.model, job.batch, job.probes))}


def _saliency(job: Job) -> Iterator[Tables]:
    correct = job.rows["correct"].to_numpy(bool)
    found = experiments.saliency(job.model, job.batch, job.probes, job.analysis.layer, correct)
    for target, value in found.items():
        yield {"saliency": by_layer(job.rows, target=target, value=value)}


def _window(job: Job) -> Iterator[Tables]:
    curve = experiments.window_sweep(job.model, job.batch, job.probes, job.analysis.layer)
    lines = by_layer(job.rows, experiment="window", before=curve.baseline, after=curve.intervened)
    yield {"sweeps": lines}


def _heads(job: Job) -> Iterator[Tables]:
    curve = experiments.head_sweep(job.model, job.batch, job.probes, job.analysis.layer)
    for head in range(curve.effect.shape[-1]):
        before, after = curve.baseline[..., head], curve.intervened[..., head]
        lines = by_layer(job.rows, experiment="heads", before=before, after=after)
        yield {"sweeps": lines.assign(head=head)}


class Experiment(NamedTuple):
    """How an experiment runs, its default cap on rows, and whether it takes right answers only."""

    run: Callable[[Job], Iterator[Tables]]
    sample: int | None = None
    right_only: bool = False


EXPERIMENTS: dict[str, Experiment] = {
    "random_knockout": Experiment(_random_knockout),
    "answer_only": Experiment(_answer_only),
    "token_patching": Experiment(_token_patching, sample=128, right_only=True),
    "saliency": Experiment(_saliency, sample=64),
    "window": Experiment(_window, sample=32),
    "heads": Experiment(_heads, sample=16),
}


def select_rows(
    name: str, examples: pd.DataFrame, sample: int | None = None, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The test rows that an experiment runs on, and a `skipped` table for the other test rows.

    Args:
        name: One of `EXPERIMENTS`.
        examples: One data set's rows that are not excluded.
        sample: The most rows to take; by default the experiment's own cap. A larger sample holds
            a smaller one.
        seed: Chooses the sample.
    """
    experiment, test = _experiment(name), where(examples, split="test")
    if sample is not None and integer(sample, "sample") < 1:
        raise AnchorlensError(f"The sample for {name} must be at least 1 row, not {sample}.")
    wrong = ~as_booleans(test["correct"], "correct") & experiment.right_only
    rows = test[~wrong]
    rank = hash_uniform(rows["id"], f"sample {seed}").argsort().argsort()
    drawn = rank < (sample or experiment.sample or len(rows))
    left = [skip(test[wrong], name, "wrong answer"), skip(rows[~drawn], name, "outside the sample")]
    return rows[drawn], merge_tables(left)["skipped"]


def run_experiment(
    name: str,
    model: Any,
    rows: pd.DataFrame,
    *,
    examples: pd.DataFrame,
    prompt: Any,
    analysis: Analysis,
    seed: int = 0,
) -> Tables:
    """Run an experiment on some of the rows from `select_rows`, and return the tables it fills.

    `examples` is the whole data set, from which donors come, so the result does not depend on how
    the rows are divided among calls. A row that cannot take part is in `skipped`, with the reason.
    """
    experiment = _experiment(name)
    if rows.empty:
        return {}
    job = Job(model, rows, qa.encode_answers(model, rows, prompt), examples, prompt, analysis, seed)
    return {key: table for key, table in merge_tables(experiment.run(job)).items() if len(table)}


def _experiment(name: str) -> Experiment:
    if name not in EXPERIMENTS:
        raise AnchorlensError(f"Unknown experiment {name!r}. Choose from {', '.join(EXPERIMENTS)}.")
    return EXPERIMENTS[name]


def _has(batch: Batch, part: str) -> np.ndarray:
    """Which rows have tokens for a part of the question, or for the random control."""
    if part == "random":
        return experiments.other_tokens(batch).any(1).numpy()
    return batch.mask(experiments.PATCHES[part], allow_empty=True).any(1).numpy()
