"""What the hand-written study starts from, and what each of its stages is held against.

A stage is given what our run gave the same stage: rows, grades, anchors, split and probes. So by
hand it costs nothing to grade, find spans, store, bootstrap or report.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

import anchorlens as al
from anchorlens import pathways, qa
from anchorlens.pathways.probing import ProbeData
from anchorlens.pathways.tables import to_array, where
from anchorlens.study.collection import PromptedModel
from anchorlens.study.dataset import stored_datasets
from anchorlens.study.results import Study
from anchorlens.study.settings import Settings
from anchorlens.study.stages import Stages
from anchorlens.study.storage.shards import read_plan
from benchmarks.by_hand.peers import Transformers


class Stage(NamedTuple):
    """Our stages that do the same work, what they found, and the ways to find it by hand."""

    ours: tuple[str, ...]
    rows: int
    expected: Any
    forms: list[Callable[[], Any]]


@dataclass(frozen=True)
class Given:
    """Our finished study of one data set, with its model and the peer's copy of that."""

    study: Study
    model: Any
    peer: Transformers

    @cached_property
    def prompt(self) -> qa.Prompt:
        return qa.choose_prompt(self.model.tokenizer)

    @cached_property
    def stages(self) -> Stages:
        folder, settings = self.study.folder, Settings(**self.study.info["settings"])
        (cohort,) = stored_datasets(folder, read_plan(folder), settings)
        return Stages(cohort, lambda: PromptedModel(self.model, self.prompt))

    @property
    def kept(self) -> pd.DataFrame:
        return self.stages.data.kept

    @property
    def probed(self) -> ProbeData:
        return ProbeData(self.kept, self.stages.data.arrays, pathways.DEFAULT_POSITION, seed=0)

    @property
    def test(self) -> pd.DataFrame:
        return where(self.kept, split="test")

    @property
    def probes(self) -> al.Probes:
        return self.stages.analysis.probes[pathways.DEFAULT_POSITION]

    @property
    def layer(self) -> int:
        return self.stages.analysis.layer

    @property
    def n_layers(self) -> int:
        return len(self.probes.bias)

    def sample(self, experiment: str) -> pd.DataFrame:
        return pathways.select_rows(experiment, self.kept)[0]

    def encode(self, rows: pd.DataFrame) -> al.Batch:
        return qa.encode_answers(self.model, rows, self.prompt)

    def array(self, name: str) -> Float[np.ndarray, "row layer d_model"]:
        stored = self.stages.data.arrays[name]
        return np.asarray(stored[np.arange(len(self.kept)), 0 : self.n_layers])

    def found(
        self, table: str, column: str, rows: pd.DataFrame, **lines: Any
    ) -> Float[np.ndarray, "row layer"]:
        return to_array(where(self.study.tables[table], **lines), column, rows["id"], self.n_layers)
