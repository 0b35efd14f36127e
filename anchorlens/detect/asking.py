"""From questions to answers and activations, a shard at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

import anchorlens as al
from anchorlens import qa
from anchorlens.arguments import per_row
from anchorlens.detect.evidence import in_memory
from anchorlens.detect.features import collect
from anchorlens.engine.settings import progress_bar
from anchorlens.errors import AnchorlensError
from anchorlens.stats import require_same_order

# As many rows as `reuse` remembers the generation of.
SHARD_ROWS = 256

# What a table may hold about its responses, which is not true of other responses.
_OF_RESPONSE = ["response_tokens", "answer_span", "correct", "excluded"]

Shard = tuple[pd.DataFrame, Mapping[str, Tensor]]


def as_rows(questions: Any, responses: str | Sequence[str] | None = None) -> pd.DataFrame:
    """A table from one question, a list of them, or a table; with `responses` as a column."""
    require_same_order(questions=questions, responses=responses)
    if isinstance(questions, str | Path) and os.path.isfile(questions):
        raise AnchorlensError(f"{questions} is a file, not a question. Read it with qa.load.")
    if hasattr(questions, "to_pandas"):
        questions = questions.to_pandas()
    if not isinstance(questions, pd.DataFrame):
        questions = pd.DataFrame({"question": _texts(questions, "question")})
    if questions.empty:
        raise AnchorlensError("There are no questions.")
    if responses is None:
        return questions
    if len(texts := _texts(responses, "response")) != len(questions):
        raise AnchorlensError(f"There are {len(questions)} questions but {len(texts)} responses.")
    if "response" in questions:
        pairs = zip(questions["response"], texts, strict=True)
        replaced = np.array([isinstance(old, str) and old != new for old, new in pairs])
        stale = questions.filter(items=_OF_RESPONSE).astype(object)
        questions = questions.assign(**{name: stale[name].mask(replaced) for name in stale})
    return questions.assign(response=texts)


def ask(
    model: Any, rows: pd.DataFrame, prompt: qa.Prompt, judge: "qa.Judge | None" = None
) -> Iterator[Shard]:
    """Each shard's `Answers.table`, and the activations of its rows that are not excluded."""
    with progress_bar("Answering", len(rows)) as bar:
        for start in range(0, len(rows), SHARD_ROWS):
            with al.reuse(model), al.options(progress=False):
                answers = qa.answer(model, rows.iloc[start : start + SHARD_ROWS], prompt, judge)
                arrays = collect(model, answers.batch) if len(answers.batch) else {}
            bar.update(len(answers.table))
            yield answers.table, arrays


def spill(shards: Iterator[Shard], folder: Path) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Join shards, with their activations in files under `folder` rather than in memory."""
    tables, shapes = [], {}
    for table, arrays in shards:
        tables.append(table)
        for name, values in arrays.items():
            shapes[name] = values.shape[1:]
            with (folder / name.replace("/", ".")).open("ab") as file:
                in_memory(values).numpy().tofile(file)
    return pd.concat(tables, ignore_index=True), {
        name: np.memmap(folder / name.replace("/", "."), np.float32, "r").reshape(-1, *shape)
        for name, shape in shapes.items()
    }


def _texts(given: Any, kind: str) -> list[str]:
    texts = [given] if isinstance(given, str) else per_row(given, f"{kind}s")
    if others := [text for text in texts if not isinstance(text, str)]:
        raise AnchorlensError(f"Each {kind} must be text, not a {type(others[0]).__name__}.")
    return texts
