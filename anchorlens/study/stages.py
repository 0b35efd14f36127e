"""The stages after collection, as tasks. Each is a thin call into `pathways` or `detect`.

A task's key is made from the keys of what it reads, so a stage is redone exactly when one of its
inputs has changed. Listing the tasks computes nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import pandas as pd
import torch

from anchorlens import detect, pathways, qa
from anchorlens.detect.comparison import SEEDS
from anchorlens.errors import AnchorlensError
from anchorlens.files import digest
from anchorlens.pathways.analysis import CALIBRATED
from anchorlens.pathways.definition import FollowUp
from anchorlens.pathways.registry import FOLLOW_UPS, SAMPLED
from anchorlens.pathways.tables import skip
from anchorlens.study.collection import PromptedModel, answers_key, positions, sample_sizes
from anchorlens.study.dataset import Dataset
from anchorlens.study.storage.cache import Outputs, StageCache

_FOLLOW_UPS: dict[str, FollowUp] = {**FOLLOW_UPS, "p_true": qa.p_true}
#: In the order in which they run.
STAGES: tuple[str, ...] = (
    "probes",
    *_FOLLOW_UPS,
    *SAMPLED,
    *("pathway_reweighting", "detectors", "summary"),
)


@dataclass(frozen=True)
class Task:
    """One stored step. `open` reads its manifest anew, since another process may have run it."""

    stage: str
    key: str
    open: Callable[[], StageCache]
    compute: Callable[[], Outputs]

    @property
    def done(self) -> bool:
        return self.open().has(self.stage, self.key)

    def run(self, again: bool = False) -> None:
        store = self.open()
        if again:
            store.forget(self.stage)
        store.run(self.stage, self.key, self.compute)
        store.commit()

    def tables(self) -> dict[str, pd.DataFrame]:
        return self.open().tables(self.stage)

    def tensors(self) -> dict[str, torch.Tensor]:
        return self.open().tensors(self.stage)


@dataclass(frozen=True)
class Stages:
    """The tasks of one data set. `prompted` is called only by those that need the model."""

    data: Dataset
    prompted: Callable[[], PromptedModel]

    def tasks(self, stage: str) -> Iterator[Task]:
        """The tasks of one of `STAGES`, or none if that stage is left out."""
        if stage in _FOLLOW_UPS:
            return self.follow_up(stage)
        if stage in SAMPLED:
            return self.experiment(stage)
        others = {
            "probes": self.probes,
            "pathway_reweighting": self.reweighting,
            "detectors": self.detectors,
            "summary": self.summary,
        }
        return others[stage]()

    def probes(self) -> Iterator[Task]:
        yield self._probes

    def follow_up(self, name: str) -> Iterator[Task]:
        """A second prompt about each test row. It is stored with the row's shard."""
        if self._runs(name):
            for shard, rows in self.data.test_rows():
                store = partial(shard.stage_cache, self.data.folder)
                yield Task(name, answers_key(rows), store, partial(self._ask_again, name, rows))

    def experiment(self, name: str) -> Iterator[Task]:
        """One of `SAMPLED`, in pieces no larger than a shard unless it fits probes of its own."""
        if self._runs(name):
            rows, size = self._selected[name][0], self.data.settings.shard_rows
            size = max(len(rows), 1) if SAMPLED[name].own_probes else size
            for index, start in enumerate(range(0, len(rows), size)):
                part = rows[start : start + size]
                inputs = [*self._probe_settings, part["id"].tolist()]
                yield self._task(name, partial(self._experiment, name, part), inputs, index)

    def reweighting(self) -> Iterator[Task]:
        if self._runs("pathway_reweighting"):
            yield self._task("pathway_reweighting", self._reweight)

    def detectors(self) -> Iterator[Task]:
        if self._runs("detectors"):
            inputs = [task.key for task in (*self.follow_up("p_true"), *self.reweighting())]
            yield self._task("detectors", self._compare, inputs)

    def summary(self) -> Iterator[Task]:
        if not self.problem:
            tasks = [
                *self._table_tasks(),
                *(t for name in FOLLOW_UPS for t in self.follow_up(name)),
            ]
            yield self._task("summary", self._summarize, [(t.stage, t.key) for t in tasks])

    @cached_property
    def problem(self) -> str | None:
        """Why no probe could be fitted to this data set, if none could."""
        store = self._probes.open()
        if store.tensor_files("probes"):
            return None
        return str(store.tables("probes")["problem"]["message"].iloc[0])

    @cached_property
    def analysis(self) -> pathways.Analysis:
        """The stored probes, with their tables."""
        stored = self._probes.tensors()
        probes = {
            name: pathways.probes_at(name, stored[f"weight/{name}"], stored[f"bias/{name}"])
            for name in positions(self.data.settings)
        }
        return pathways.Analysis(probes, int(stored["layer"]), self._probes.tables())

    @cached_property
    def scorer(self) -> detect.Scorer | None:
        """The stored parameters of the `default` detector, if that stage ran."""
        stored = (task.tensors() for task in self.detectors())
        return next(map(detect.Scorer.from_tensors, stored), None)

    def evidence(self) -> detect.Evidence:
        """What the detectors are fitted and tested on."""
        return detect.Evidence(self.data.kept, self.data.arrays)

    def tables(self) -> dict[str, pd.DataFrame]:
        """`examples`, and the tables of the probes and experiments."""
        examples = self.data.examples
        if self.problem:
            return {"examples": examples}
        left_out = [{"skipped": skipped} for _, skipped in self._selected.values()]
        for name in filter(self._runs, FOLLOW_UPS):
            found = self.data.asked_again(name)
            examples = examples.assign(**{name: examples["id"].map(found).astype("boolean")})
            silent = examples[examples["id"].isin(found.index[found.isna()])]
            left_out.append(skip(silent, name, "no response"))
        parts = [*(task.tables() for task in self._table_tasks()), *left_out]
        return {"examples": examples, **pathways.merge_tables(parts)}

    def _runs(self, experiment: str) -> bool:
        return experiment in self.data.settings.experiments and not self.problem

    def _task(
        self, stage: str, compute: Callable[[], Outputs], inputs: object = None, piece: int = 0
    ) -> Task:
        store = partial(self.data.store, f"{stage}-{piece}" if piece else stage)
        return Task(stage, digest(self.data.key, inputs), store, compute)

    def _table_tasks(self) -> list[Task]:
        return [self._probes, *(t for name in SAMPLED for t in self.experiment(name))]

    @cached_property
    def _probes(self) -> Task:
        checks = [name for name in pathways.CHECKS if name in self.data.settings.experiments]
        return self._task("probes", partial(self._fit, checks), [*self._probe_settings, checks])

    @property
    def _probe_settings(self) -> list[object]:
        """What the probes depend on. `calibrated` adds nothing, so format 1's keys stay valid."""
        settings = self.data.settings
        return [
            positions(settings),
            *([] if settings.verdict == CALIBRATED else [settings.verdict]),
        ]

    def _fit(self, checks: Sequence[str]) -> Outputs:
        data, settings = self.data, self.data.settings
        try:
            analysis = pathways.analyse(
                data.kept,
                data.arrays,
                positions=positions(settings),
                checks=checks,
                seed=settings.seed,
                verdict=settings.verdict,
            )
        except AnchorlensError as error:
            return {"problem": pd.DataFrame({"message": [str(error)]})}
        weights = {f"weight/{name}": probes.weight for name, probes in analysis.probes.items()}
        biases = {f"bias/{name}": probes.bias for name, probes in analysis.probes.items()}
        return {**weights, **biases, "layer": torch.tensor(analysis.layer), **analysis.tables}

    @cached_property
    def _selected(self) -> dict[str, tuple[pd.DataFrame, pd.DataFrame]]:
        """For each experiment that runs, the rows it takes and the `skipped` lines of the rest."""
        sizes, seed = sample_sizes(self.data.settings), self.data.settings.seed
        names = filter(self._runs, SAMPLED)
        return {n: pathways.select_rows(n, self.data.kept, sizes[n], seed) for n in names}

    def _ask_again(self, name: str, rows: pd.DataFrame) -> Outputs:
        prompted = self.prompted()
        values = _FOLLOW_UPS[name](prompted.model, rows, prompted.prompt)
        return {name: rows[["id"]].assign(**{name: values})}

    def _experiment(self, name: str, rows: pd.DataFrame) -> Outputs:
        prompted = self.prompted()
        return pathways.run_experiment(
            name,
            prompted.model,
            rows,
            examples=self.data.kept,
            prompt=prompted.prompt,
            analysis=self.analysis,
            seed=self.data.settings.seed,
        )

    def _reweight(self) -> Outputs:
        prompted = self.prompted()
        batch = qa.encode_answers(prompted.model, self.data.kept, prompted.prompt)
        scores = detect.reweight(prompted.model, batch, self.evidence(), seeds=self._seeds())
        return {"scores": torch.as_tensor(scores)}

    def _compare(self) -> Outputs:
        given = {t.stage: t.tensors()["scores"].numpy() for t in self.reweighting()}
        if self._runs("p_true"):
            given["p_true"] = self.data.kept["id"].map(self.data.asked_again("p_true")).to_numpy()
        comparison = detect.compare(self.evidence(), given=given, seeds=self._seeds())
        tables = {"detectors": comparison.detectors, "scores": comparison.scores}
        return {**tables, **comparison.scorer.tensors()}

    def _seeds(self) -> tuple[int, ...]:
        return tuple(self.data.settings.seed + seed for seed in SEEDS)

    def _summarize(self) -> Outputs:
        return {"summary": pathways.summarize(self.tables(), self.data.settings.seed)}
