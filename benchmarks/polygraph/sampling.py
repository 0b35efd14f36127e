"""The estimators that compare several sampled answers: semantic entropy and SAR.

A table of samples has a line for each row, and LM-Polygraph's statistics as its columns.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from lm_polygraph import estimators
from lm_polygraph.stat_calculators import (
    CrossEncoderSimilarityMatrixCalculator,
    SemanticClassesCalculator,
)
from lm_polygraph.utils.generation_parameters import GenerationParameters
from sentence_transformers import CrossEncoder
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import anchorlens as al
from benchmarks.polygraph.answering import StudiedModel
from benchmarks.polygraph.greedy import Statistics, estimate

Pair = tuple[str, str]

PAIRS_IN_A_PASS = 24
SEMANTIC_ENTROPY = {
    "semantic entropy/default": estimators.SemanticEntropy(),
    "semantic entropy/distinct samples": estimators.SemanticEntropy(use_unique_responses=True),
    "semantic entropy/direct": estimators.SemanticEntropy(entropy_estimation="direct"),
    "semantic entropy/counts": estimators.SemanticEntropy(class_probability_estimation="frequency"),
}
SAR = {"SAR/default": estimators.SAR(), "SAR/sentences only": estimators.SentenceSAR()}


def draw(model: StudiedModel, n: int, rows: pd.DataFrame) -> pd.DataFrame:
    """Sample `n` answers to each question, with LM-Polygraph's default settings."""
    prompts, usual = model.prompts(rows), GenerationParameters()
    with al.reuse(model.wrapped, fixed_weights=True):
        tokens = al.generate(
            model.wrapped,
            al.Batch.from_rows(prompts, {}, model.tokenizer),
            max_new_tokens=model.prompt.max_new_tokens,
            stop="\n",
            temperature=usual.temperature,
            top_k=usual.top_k,
            n=n,
        ).tokens
        # LM-Polygraph drops an empty sample too.
        samples = [list(filter(None, tokens[at : at + n])) for at in range(0, len(tokens), n)]
        return describe_samples(model, prompts, samples)


def describe_samples(
    model: StudiedModel, prompts: list[list[int]], samples: list[list[list[int]]]
) -> pd.DataFrame:
    """What `SamplingGenerationCalculator` records about each prompt's samples."""
    pairs = [(p, model.with_end(s)) for p, own in zip(prompts, samples, strict=True) for s in own]
    answers = [range(len(prompt), len(prompt) + len(sample)) for prompt, sample in pairs]
    batch = al.Batch.from_rows([p + s for p, s in pairs], {"answer": answers}, model.tokenizer)
    scores = al.read(model.wrapped, batch, al.TokenScores("answer"))[..., 1]
    log_probs = (row[mask].tolist() for row, mask in zip(scores, batch.mask("answer"), strict=True))
    lines = []
    for own in samples:
        found = [next(log_probs) for _ in own]
        lines.append(
            {
                "sample_tokens": own,
                "sample_texts": [model.tokenizer.decode(tokens) for tokens in own],
                # The end-of-text token counts in a sample's probability, but is not in its list.
                "sample_log_probs": [sum(each) for each in found],
                "sample_log_likelihoods": [f[: len(s)] for f, s in zip(found, own, strict=True)],
            }
        )
    return pd.DataFrame(lines)


@dataclass(frozen=True)
class EntailmentModel:
    """An NLI model, under the attribute names that LM-Polygraph expects of its DeBERTa."""

    name: str
    device = "cpu"
    batch_size = PAIRS_IN_A_PASS

    @cached_property
    def deberta(self) -> Any:
        model = AutoModelForSequenceClassification.from_pretrained(self.name)
        model.config.label2id = {k.upper(): v for k, v in model.config.label2id.items()}
        return model

    @cached_property
    def deberta_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.name)

    @torch.no_grad()
    def entailed(self, pairs: Iterable[Pair]) -> set[Pair]:
        """The pairs whose first text entails the second."""
        tokenize, label = self.deberta_tokenizer, self.deberta.config.label2id["ENTAILMENT"]
        ordered = sorted(set(pairs), key=lambda pair: (len(tokenize(*pair).input_ids), pair))
        found: set[Pair] = set()
        for start in range(0, len(ordered), self.batch_size):
            part = ordered[start : start + self.batch_size]
            logits = self.deberta(**tokenize(part, padding=True, return_tensors="pt")).logits
            found.update(p for p, row in zip(part, logits, strict=True) if row.argmax() == label)
        return found


def semantic_entropy(judge: EntailmentModel, samples: pd.DataFrame) -> pd.DataFrame:
    """Two samples share a class if each entails the other, so most pairs are judged one way."""
    pairs = [
        (a, b)
        for counts in map(Counter[str], samples["sample_texts"])
        for a, b in combinations_with_replacement(sorted(counts), 2)
        if a != b or counts[a] > 1
    ]
    entailed = judge.entailed(pairs)
    entailed |= judge.entailed((b, a) for a, b in entailed if a != b)
    lines = []
    for statistics in map(_statistics, samples.to_dict("records")):
        texts = statistics["sample_texts"][0]
        matrix = np.array([[[(a, b) in entailed for b in texts] for a in texts]])
        statistics |= {"semantic_matrix_classes": matrix, "entailment_id": True}
        statistics |= SemanticClassesCalculator()(statistics, [], None)
        lines.append(estimate(SEMANTIC_ENTROPY, statistics))
    return pd.concat(lines)


class SimilarityModel:
    """A cross-encoder that scores each distinct pair once."""

    def __init__(self, name: str) -> None:
        self.name, self._known = name, dict[Pair, float]()

    @cached_property
    def encoder(self) -> CrossEncoder:
        return CrossEncoder(self.name, device="cpu")

    def predict(self, pairs: Sequence[Pair], batch_size: int) -> Float[np.ndarray, " pair"]:
        if new := sorted(set(pairs) - self._known.keys()):
            self._known.update(
                zip(new, self.encoder.predict(new, batch_size=batch_size), strict=True)
            )
        return np.array([self._known[pair] for pair in pairs])


def sar(encoder: Any, tokenizer: Any, samples: pd.DataFrame) -> pd.DataFrame:
    """SAR, with LM-Polygraph's own calculator. `samples` also has the column `question`."""
    calculator = CrossEncoderSimilarityMatrixCalculator(PAIRS_IN_A_PASS)
    calculator.crossencoder, calculator.crossencoder_setup = encoder, True
    model = SimpleNamespace(tokenizer=tokenizer, device=lambda: "cpu")
    lines = []
    for statistics in map(_statistics, samples.to_dict("records")):
        # Tokens are weighed beside the question alone, as worked examples would drown them. SAR
        # does not read the greedy answer.
        statistics |= {"input_texts": statistics["question"], "greedy_tokens": [[]]}
        lines.append(estimate(SAR, statistics | calculator(statistics, [], model)))
    return pd.concat(lines)


def _statistics(line: dict[Any, Any]) -> Statistics:
    """One row as a batch. Rows that lost an empty sample could not be stacked with the others."""
    return {name: [value] for name, value in line.items()}
