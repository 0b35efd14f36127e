"""Whether a study's input rows are still those behind a run's `examples` table.

This protects a finished run whose shards have been deleted. The table holds a digest of each input
row. One that was written without digests is compared with the input cell by cell.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens.qa.annotation import to_rows
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.prompts import after_thought
from anchorlens.study.storage.folder import DroppedRowsError, OtherRunError

DIGEST = "input_digest"

# What a study without digests did with its input. It copied some columns, filled the gaps in
# others, and excluded rows for these reasons of its own.
_COPIED = ("question", "context", "aliases", "relation", "subject_id", "popularity")
_FILLED = ("subject", "subject_spans", "exact_question_spans", "excluded")
_OF_RESPONSE = ("correct", "answer_span")
_OWN_REASONS = (
    "empty question", "question too long", "subject not in the question", "abstained",
    "empty response", "response too long", "longer than the context", "thought never ended",
)  # fmt: skip


def check_keeps_examples(folder: Path, tables: Mapping[str, pd.DataFrame]) -> None:
    """Refuse a study that lacks or has changed any input row of the finished run in `folder`.

    Args:
        folder: The run folder.
        tables: The study's rows by data set, indexed by their digests.
    """
    try:
        examples = pd.read_parquet(folder / "examples.parquet")
        datasets = [(str(name), held) for name, held in examples.groupby("dataset", sort=False)]
    except (OSError, ValueError, KeyError):
        holds = "a run with no shards and no readable examples.parquet to compare the rows with"
        raise OtherRunError(folder, holds) from None
    for number, (name, held) in enumerate(datasets):
        if name not in tables:
            kept = False
        elif DIGEST in held:
            kept = bool(held[DIGEST].isin(tables[name].index).all())
        else:
            # The order of the columns is that of the first data set.
            dropped = set() if number else _input_columns(list(held)) - set(tables[name])
            kept = not dropped and _has_rows(tables[name], held)
        if not kept:
            raise DroppedRowsError(folder, name)


def _input_columns(columns: list[str]) -> set[str]:
    """The columns that must have come with the input, since a study adds its own after them."""
    given = columns[: columns.index("response_tokens")]
    for added in ("response", "subject"):
        given = given[:-1] if given[-1] == added else given
    return set(given) - {"dataset"}


def _has_rows(table: pd.DataFrame, held: pd.DataFrame) -> bool:
    given = {row["id"]: row for row in to_rows(table)}
    return all(
        row["id"] in given and all(_agreements(given[row["id"]], row)) for row in to_rows(held)
    )


def _agreements(given: Row, held: Row) -> Iterator[bool]:
    """For each cell of an input row, whether it can have led to the held row."""
    yield from (_cell(given, name) == _cell(held, name) for name in _COPIED)
    yield from (_cell(given, name) in (None, _cell(held, name)) for name in _FILLED)
    yield bool(given.get("excluded")) or held["excluded"] in (None, *_OWN_REASONS)
    if not given.get("subject") and held["subject"]:
        words = (held["question"][start:end] for start, end in held["subject_spans"] or [])
        yield held["subject"] == " ".join(words)
    if (response := given.get("response")) is None:
        # Only a response that the model wrote has tokens.
        yield not held["response"] or held["response_tokens"] is not None
    elif response != held["response"] and (start := after_thought(response)):
        yield response[start:].strip() == held["response"]
        yield given.get("correct") in (None, held["correct"])
    else:
        yield response == held["response"]
        yield from (_cell(given, name) in (None, _cell(held, name)) for name in _OF_RESPONSE)


def _cell(row: Row, name: str) -> Any:
    """A cell, with None for every kind of gap."""
    return None if row.get(name) in ("", []) else row.get(name)
