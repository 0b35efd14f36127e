"""LM-Polygraph's own calculators, from the prompt to the score, for one question at a time.

They give the cost of each method, and check the cheaper route of `greedy` and `sampling`. A
check takes a table of one row, and gives its CPU seconds and the largest gap between the routes.
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

import pandas as pd
import torch
from lm_polygraph import WhiteboxModel
from lm_polygraph.stat_calculators import (
    GreedyProbsCalculator,
    SamplingGenerationCalculator,
    SemanticClassesCalculator,
    SemanticMatrixCalculator,
)

from anchorlens.study import Study
from benchmarks.polygraph import greedy, sampling
from benchmarks.polygraph.answering import StudiedModel

T = TypeVar("T")


class _SamePrompt(WhiteboxModel):
    """Takes prompts as token ids, and allows answers of one token, as a study does."""

    def tokenize(self, texts: list[list[int]]) -> dict[str, torch.Tensor]:
        tokens = torch.tensor(texts)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    def generate(self, **args: Any) -> Any:
        return super().generate(**args | {"min_new_tokens": 0})


def answer(model: StudiedModel, row: pd.DataFrame) -> pd.DataFrame:
    """The greedy answer: alone, with attention patterns, and with hidden states."""
    asked = _arguments(model, row)
    line = {}
    line["plain"], _ = _timed(lambda: GreedyProbsCalculator(False)(*asked))
    line["states"], _ = _timed(lambda: GreedyProbsCalculator(False, True)(*asked))
    line["attention"], statistics = _timed(lambda: GreedyProbsCalculator()(*asked))
    gap = _gap(greedy.score_statistics(model, statistics), greedy.score(model, row))
    return pd.DataFrame([line | {"gap": gap}])


def sample(model: StudiedModel, n: int, row: pd.DataFrame) -> pd.DataFrame:
    """Its samples too, which both routes then judge."""
    asked = _arguments(model, row)
    torch.manual_seed(0)
    seconds, statistics = _timed(lambda: SamplingGenerationCalculator(n)(*asked))
    cheap = sampling.describe_samples(model, model.prompts(row), statistics["sample_tokens"])
    own = pd.DataFrame(statistics)[cheap.columns]
    gap = _gap(*(_log_probs(samples) for samples in (own, cheap)))
    return own.assign(question=row["question"].item(), seconds=seconds, gap=gap)


def semantic_entropy(judge: sampling.EntailmentModel, samples: pd.DataFrame) -> pd.DataFrame:
    # The cheap route goes first, so that loading the model is not timed.
    cheap = sampling.semantic_entropy(judge, samples)
    statistics: dict[Any, Any] = samples.to_dict("list")
    seconds, matrices = _timed(lambda: SemanticMatrixCalculator(judge)(statistics, [], None))
    statistics |= SemanticClassesCalculator()(statistics | matrices, [], None)
    own = greedy.estimate(sampling.SEMANTIC_ENTROPY, statistics)
    return pd.DataFrame([{"seconds": seconds, "gap": _gap(own, cheap)}])


def sar(
    similarity: sampling.SimilarityModel, tokenizer: Any, samples: pd.DataFrame
) -> pd.DataFrame:
    cheap = sampling.sar(similarity, tokenizer, samples)
    seconds, own = _timed(lambda: sampling.sar(similarity.encoder, tokenizer, samples))
    return pd.DataFrame([{"seconds": seconds, "gap": _gap(own, cheap)}])


def detector_seconds(model: StudiedModel, study: Study, rows: pd.DataFrame) -> float:
    """The mean time that our detector takes to answer one of these questions and score it."""
    score = partial(study.detector().score, model.wrapped)
    questions = [rows.filter(["question", "context"]).iloc[[i]] for i in range(len(rows))]
    score(questions[0])  # The first call also checks the model.
    return fmean(_timed(partial(score, question))[0] for question in questions)


def _arguments(model: StudiedModel, row: pd.DataFrame) -> tuple[Any, ...]:
    whitebox = _SamePrompt(model.module, model.tokenizer)
    return {}, model.prompts(row), whitebox, model.prompt.max_new_tokens


def _timed(work: Callable[[], T]) -> tuple[float, T]:
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def _log_probs(samples: pd.DataFrame) -> pd.DataFrame:
    """Those of a row's whole samples, and of all their tokens."""
    whole, tokens = samples[["sample_log_probs", "sample_log_likelihoods"]].iloc[0]
    return pd.DataFrame([*whole, *(value for each in tokens for value in each)])


def _gap(own: pd.DataFrame, cheap: pd.DataFrame) -> float:
    return float(abs(own.to_numpy() - cheap.to_numpy()).max())
