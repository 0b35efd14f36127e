"""From questions to answers and their activations, a chunk of rows at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import anchorlens as al
from anchorlens import qa
from anchorlens.arguments import per_row
from anchorlens.arrays import require_same_order
from anchorlens.detect.features import collect
from anchorlens.engine.settings import progress_bar
from anchorlens.errors import AnchorlensError
from anchorlens.probes.stored import Stored, to_float32
from anchorlens.qa.responses import Runner

# `reuse` keeps the KV cache of about this many short rows. With no more rows than that, reading
# the activations does not run the prompts again.
CHUNK_ROWS = 256

# These columns describe one particular response, so they are void once it is replaced.
_RESPONSE_COLUMNS = ["response_tokens", "answer_span", "correct", "excluded"]

# Rows of `qa.Answers.table`, and the activations of those that are not excluded.
AnswersAndArrays = tuple[pd.DataFrame, Mapping[str, Stored]]


def question_table(questions: Any, responses: str | Sequence[str] | None = None) -> pd.DataFrame:
    """A table from one question, a list of them or a table, with `responses` as a column."""
    require_same_order(questions=questions, responses=responses)
    if isinstance(questions, str | Path) and os.path.isfile(questions):
        raise AnchorlensError(f"{questions} is a file, not a question. Read it with qa.load.")
    if hasattr(questions, "to_pandas"):
        questions = questions.to_pandas()
    if not isinstance(questions, pd.DataFrame):
        questions = pd.DataFrame({"question": _as_texts(questions, "question")})
    if questions.empty:
        raise AnchorlensError("There are no questions.")
    if responses is None:
        return questions
    if len(texts := _as_texts(responses, "response")) != len(questions):
        raise AnchorlensError(f"There are {len(questions)} questions but {len(texts)} responses.")
    if "response" in questions:
        pairs = zip(questions["response"], texts, strict=True)
        replaced = np.array([isinstance(old, str) and old != new for old, new in pairs])
        stale = questions.filter(items=_RESPONSE_COLUMNS).astype(object)
        questions = questions.assign(**{name: stale[name].mask(replaced) for name in stale})
    return questions.assign(response=texts)


def answer_in_chunks(
    model: Any,
    rows: pd.DataFrame,
    prompt: qa.Prompt,
    judge: "qa.Judge | None",
    read: Callable[[Any, al.Batch], Mapping[str, Stored]] = collect,
    runner: Runner | None = None,
) -> Iterator[AnswersAndArrays]:
    """Answer and grade the rows, and `read` what the detector needs of the usable ones."""
    with progress_bar("Answering", len(rows)) as bar:
        for start in range(0, len(rows), CHUNK_ROWS):
            chunk = rows.iloc[start : start + CHUNK_ROWS]
            with al.reuse(model, fixed_weights=True), al.options(progress=False):
                answers = qa.answer(model, chunk, prompt, judge, runner=runner)
                arrays = read(model, answers.batch) if len(answers.batch) else {}
            bar.update(len(answers.table))
            yield answers.table, arrays


def concat_on_disk(chunks: Iterable[AnswersAndArrays], folder: Path) -> AnswersAndArrays:
    """Join the chunks. Their activations become memory maps of files in `folder`."""
    tables, files = [], {}
    for table, arrays in chunks:
        tables.append(table)
        for name, values in arrays.items():
            path = folder / name.replace("/", ".")
            files[name] = path, values.shape[1:]
            with path.open("ab") as file:
                to_float32(values).numpy().tofile(file)
    return pd.concat(tables, ignore_index=True), {
        name: np.memmap(path, np.float32, "r").reshape(-1, *row_shape)
        for name, (path, row_shape) in files.items()
    }


def _as_texts(given: Any, kind: str) -> list[str]:
    texts = [given] if isinstance(given, str) else per_row(given, f"{kind}s")
    if others := [text for text in texts if not isinstance(text, str)]:
        raise AnchorlensError(f"Each {kind} must be text, not a {type(others[0]).__name__}.")
    return texts
