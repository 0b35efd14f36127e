"""Goes through the stored stages of a study, shares them out, and keeps track of the work left."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from anchorlens.engine.cpu import release_memory
from anchorlens.study import budget
from anchorlens.study.collection import PromptedModel, collect, is_collected
from anchorlens.study.dataset import stored_datasets
from anchorlens.study.progress import Progress
from anchorlens.study.publish import publish
from anchorlens.study.sanity_checks import FEWEST_CHECKED_ROWS, check_accuracy
from anchorlens.study.settings import Settings
from anchorlens.study.stages import STAGES, Stages, Task
from anchorlens.study.storage.folder import FORMAT, read_info
from anchorlens.study.storage.shards import Shard, read_plan
from anchorlens.study.time_left import Work
from anchorlens.study.workers import Workers

T = TypeVar("T")


class StudyRunner:
    """The stored steps of a study, as one of its workers goes through them.

    Args:
        folder: The run folder, with its plan of shards.
        header: The run's header.
        settings: Its settings.
        prompted: Gives the model. It is called only by the steps that need one.
        tables: The rows of each data set. Shards that are stored do not need them.
        workers: The processes that share the work.
        redo: Stages to run again even if they are stored.
    """

    def __init__(
        self,
        folder: Path,
        header: dict[str, Any],
        settings: Settings,
        prompted: Callable[[], PromptedModel],
        tables: Mapping[str, pd.DataFrame],
        workers: Workers,
        redo: Sequence[str] = (),
    ) -> None:
        self.folder, self.header, self.settings, self.workers = folder, header, settings, workers
        self.prompted, self.tables = prompted, tables
        # An older format has other checks and another summary under the same keys.
        self.is_older = read_info(folder)["format"] < FORMAT
        self.redo = {*redo, *(("probes", "summary") if self.is_older else ())}
        self.plan = read_plan(folder)
        self.datasets = [Stages(d, prompted) for d in stored_datasets(folder, self.plan, settings)]
        #: The shards that were still to collect at the start.
        self.missing = [s for s in self.plan if not is_collected(s.stage_cache(folder), settings)]
        self.costs = {
            stages.data.name: budget.StageCosts(
                settings,
                sum(len(shard.rows) for shard in stages.data.shards),
                budget.row_tokens(tables[stages.data.name]) if tables else 1,
                bool(tables) and budget.has_passages(tables[stages.data.name]),
                *(header["model"][size] for size in ("n_layers", "n_heads", "d_model")),
            )
            for stages in self.datasets
        }

    def run(self, show_progress: bool, publish_again: bool = False) -> None:
        """Do all that is not stored yet, and publish the results."""
        leading = {name: self._leading(name) for name in self.costs}
        first = [shard for shard in self.missing if shard in leading[shard.dataset]]
        rest = [shard for shard in self.missing if shard not in first]
        report = Work(budget.SECONDS, [sum(c.of("report") for c in self.costs.values())])
        with Progress(show_progress and self.workers.is_main, self._earlier_paces()) as progress:
            unanswered = {shard.dataset for shard in self.missing}
            progress.expect({"answers": self._answering(rest), "report": report})
            progress.expect(self._outlook(STAGES, unanswered))
            self._collect(progress, "first_answers", first)
            # With only a few rows left, stopping would save nothing.
            if sum(len(shard.rows) for shard in rest) >= FEWEST_CHECKED_ROWS:
                self._check_accuracy(leading)
            self._collect(progress, "answers", rest)
            for index, stage in enumerate(STAGES, 1):
                self._run_stage(progress, stage)
                if stage == "probes":
                    progress.expect(self._outlook(STAGES[index:], unanswered=set()))
            progress.begin("report", report)
            if self.workers.is_main:
                publish(
                    self.folder, self.header, self.datasets, again=publish_again or self.is_older
                )
            self.workers.barrier()

    def _leading(self, dataset: str) -> list[Shard]:
        """A data set's first shard, and the next ones while there are too few rows to judge by."""
        shards = [shard for shard in self.plan if shard.dataset == dataset]
        earlier = accumulate((len(shard.rows) for shard in shards), initial=0)
        return [
            shard
            for shard, rows in zip(shards, earlier, strict=False)
            if rows < FEWEST_CHECKED_ROWS
        ]

    def _check_accuracy(self, leading: Mapping[str, Sequence[Shard]]) -> None:
        answers = {
            name: pd.concat(s.stage_cache(self.folder).tables("answer")["answers"] for s in shards)
            for name, shards in leading.items()
        }
        check_accuracy(answers, self.settings.min_accuracy)

    def _collect(self, progress: Progress, stage: str, shards: Sequence[Shard]) -> None:
        progress.begin(stage, self._answering(shards))
        for shard in self._share(progress, shards):
            rows = self.tables[shard.dataset].loc[list(shard.rows)]
            collect(self.prompted(), shard.stage_cache(self.folder), rows, self.settings)

    def _run_stage(self, progress: Progress, stage: str) -> None:
        todo = [pair for stages in self.datasets for pair in self._tasks_left(stages, stage)]
        progress.begin(stage, self._work(budget.unit(stage), [cost for _, cost in todo]))
        for task, _ in self._share(progress, todo):
            task.run(again=stage in self.redo)

    def _share(self, progress: Progress, todo: Sequence[T]) -> Iterator[T]:
        """This worker's parts of a stage. They are counted as `_work` lists them."""
        # Nobody starts until all have listed what is left, so that all share out the same list.
        self.workers.barrier()
        for part in self.workers.split(todo):
            yield part
            release_memory()
            progress.finish_part()
        self.workers.barrier()
        if todo:
            progress.finish_part()

    def _work(self, unit: str, costs: Sequence[float]) -> Work:
        """This worker's parts of a stage, and as one more part its wait for the busiest worker."""
        own = self.workers.split(costs)
        return Work(unit, [*own, self.workers.largest_share(costs) - sum(own)] if costs else [])

    def _answering(self, shards: Sequence[Shard]) -> Work:
        return self._work(budget.TOKENS, [self._shard_cost(shard) for shard in shards])

    def _shard_cost(self, shard: Shard) -> float:
        return self.costs[shard.dataset].answering(len(shard.rows))

    def _tasks_left(self, stages: Stages, stage: str) -> list[tuple[Task, float]]:
        """A data set's tasks in one stage that are still to run, each with its cost."""
        tasks, cost = list(stages.tasks(stage)), self.costs[stages.data.name].of(stage)
        return [(task, cost / len(tasks)) for task in tasks if stage in self.redo or not task.done]

    def _outlook(self, later: Sequence[str], unanswered: set[str]) -> dict[str, Work]:
        """The work in later stages.

        A data set's tasks can be listed only once it has its answers and its probes. Until then,
        all its stages count as still to do.
        """
        costs: dict[str, list[float]] = {stage: [] for stage in later}
        # Copies, because `Stages` remembers what it read of the probes, and those may be redone.
        for stages in map(replace, self.datasets):
            name = stages.data.name
            listed = name not in unanswered and all(task.done for task in stages.probes())
            for stage in later:
                if listed:
                    costs[stage] += [cost for _, cost in self._tasks_left(stages, stage)]
                else:
                    costs[stage] += self.costs[name].parts(stage)
        return {stage: self._work(budget.unit(stage), parts) for stage, parts in costs.items()}

    def _earlier_paces(self) -> dict[str, float]:
        """The seconds for each unit of cost. For tokens, only a run that resumes has a guess."""
        missing = set(self.missing)
        stored = [shard for shard in self.plan if shard not in missing]
        if not stored:
            return {budget.SECONDS: 1}
        timings = (shard.stage_cache(self.folder).seconds.items() for shard in stored)
        seconds = sum(s for timing in timings for stage, s in timing if stage not in STAGES)
        return {budget.SECONDS: 1, budget.TOKENS: seconds / sum(map(self._shard_cost, stored))}
