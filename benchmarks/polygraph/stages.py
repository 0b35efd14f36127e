"""The benchmark's stages. Each stores its results, and holds one large model at a time."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens.engine.cpu import release_memory
from anchorlens.files import digest, slug
from anchorlens.study import Study
from benchmarks.polygraph import greedy, reference, sampling, supervised
from benchmarks.polygraph.answering import StudiedModel
from benchmarks.polygraph.rows import Store

# How many rows are scored between saves. Each part takes at most about a minute on one core.
ANSWERS_AT_ONCE, SAMPLED_AT_ONCE = 256, 24


@dataclass(frozen=True)
class Stages:
    """LM-Polygraph's scores and costs, for rows of the study whose `study.json` is `info`."""

    info: Mapping[str, Any]
    out: Path
    samples: int
    entailment_model: str
    cross_encoder: str

    def supervised(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Scores for the test rows among `rows`, with a fit for each data set."""
        model, parts = StudiedModel(self.info), []

        def fit(own: pd.DataFrame, _: pd.DataFrame) -> pd.DataFrame:
            return supervised.score(own, supervised.read_states(model, own))

        for _, own in rows.groupby("dataset"):
            test = own[own["split"] == "test"]
            name = f"supervised-{digest(own[['split', 'correct']].to_json())}"
            parts.append(self._get(name, test, partial(fit, own), len(test)))
        return pd.concat(parts)

    def greedy(self, rows: pd.DataFrame) -> pd.DataFrame:
        score = partial(greedy.score, StudiedModel(self.info))
        return self._get("greedy", rows, score, ANSWERS_AT_ONCE)

    def semantic_entropy(self, rows: pd.DataFrame) -> pd.DataFrame:
        score = partial(sampling.semantic_entropy, sampling.EntailmentModel(self.entailment_model))
        return self._get(self._judged(self.entailment_model), self._samples(rows), score)

    def sar(self, rows: pd.DataFrame) -> pd.DataFrame:
        score = partial(sampling.sar, *self._similarity())
        return self._get(self._judged(self.cross_encoder), self._samples(rows), score)

    def reference(self, rows: pd.DataFrame) -> tuple[dict[str, float], float]:
        """Each method's CPU seconds for a question, and the largest gap between the two routes."""
        get = partial(self._get, at_once=1)
        answers = get("own-answers", rows, partial(reference.answer, StudiedModel(self.info)))
        draw = partial(reference.sample, StudiedModel(self.info), self.samples)
        samples = get(f"own-{self.samples}-samples", rows, draw)
        del draw
        judge = partial(reference.semantic_entropy, sampling.EntailmentModel(self.entailment_model))
        entropy = get(f"own-{self._judged(self.entailment_model)}", samples, judge)
        judge = partial(reference.sar, *self._similarity())
        sar = get(f"own-{self._judged(self.cross_encoder)}", samples, judge)
        sampled = answers["plain"] + samples["seconds"]
        seconds = {
            "sequence probability": answers["plain"],
            "sequence probability with end token": answers["plain"],
            "RAUQ": answers["attention"],
            "relative Mahalanobis distance": answers["states"],
            "semantic entropy": sampled + entropy["seconds"],
            "SAR": sampled + sar["seconds"],
        }
        gap = max(table["gap"].max() for table in (answers, samples, entropy, sar))
        return {method: each.mean() for method, each in seconds.items()}, gap

    def our_seconds(self, study: Study, rows: pd.DataFrame) -> float:
        """The detector's CPU seconds for a question. It may be refitted, so this is not stored."""
        _free_last_model()
        return reference.detector_seconds(StudiedModel(self.info), study, rows)

    def _samples(self, rows: pd.DataFrame) -> pd.DataFrame:
        draw = partial(sampling.draw, StudiedModel(self.info), self.samples)
        return self._get(f"{self.samples}-samples", rows, draw).join(rows["question"])

    def _similarity(self) -> tuple[sampling.SimilarityModel, Any]:
        return sampling.SimilarityModel(self.cross_encoder), StudiedModel(self.info).tokenizer

    def _judged(self, model: str) -> str:
        return f"{self.samples}-samples-{slug(model)}"

    def _get(
        self,
        name: str,
        rows: pd.DataFrame,
        compute: Callable[[pd.DataFrame], pd.DataFrame],
        at_once: int = SAMPLED_AT_ONCE,
    ) -> pd.DataFrame:
        _free_last_model()
        return Store(self.out).get(name, rows, compute, at_once)


def _free_last_model() -> None:
    gc.collect()  # It is held in reference cycles.
    release_memory()
