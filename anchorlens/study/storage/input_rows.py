"""Comparing a study's input rows with the `examples` table of a finished run.

This protects a run whose shards have been deleted. The table holds a digest of each input row.
Version 0.1.0 wrote no digests, so its tables are compared with the input cell by cell.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens.qa.annotation import to_rows
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.prompts import after_thought
from anchorlens.study.storage.folder import OtherRunError

DIGEST_COLUMN = "input_digest"

# What version 0.1.0 did with its input. It copied some columns, filled the empty cells of others,
# and excluded rows for the reasons below.
_COPIED = ("question", "context", "aliases", "relation", "subject_id", "popularity")
_FILLED = ("subject", "subject_spans", "exact_question_spans", "excluded")
_FILLED_FROM_RESPONSE = ("correct", "answer_span")
_EXCLUSIONS = (
    "empty question", "question too long", "subject not in the question", "abstained",
    "empty response", "response too long", "longer than the context", "thought never ended",
)  # fmt: skip


def changed_datasets(folder: Path, tables: Mapping[str, pd.DataFrame]) -> list[str]:
    """The data sets of the run in `folder` that have a row which is missing or changed in `tables`.

    `tables` holds the study's rows by data set, indexed by their digests.
    """
    try:
        examples = pd.read_parquet(folder / "examples.parquet")
        datasets = [(str(name), rows) for name, rows in examples.groupby("dataset", sort=False)]
    except (OSError, ValueError, KeyError):
        holds = "a run with no shards and no readable examples.parquet to compare the rows with"
        raise OtherRunError(folder, holds) from None
    changed = []
    for number, (name, stored) in enumerate(datasets):
        if name not in tables:
            same = False
        elif DIGEST_COLUMN in stored:
            same = bool(stored[DIGEST_COLUMN].isin(tables[name].index).all())
        else:
            # The order of the table's columns shows only which ones the first data set had.
            needed = _input_columns(list(stored)) if number == 0 else set()
            same = needed <= set(tables[name]) and _has_rows(tables[name], stored)
        if not same:
            changed.append(name)
    return changed


def _input_columns(columns: list[str]) -> set[str]:
    """The columns that must have come with the input, since a study adds its own after them."""
    given = columns[: columns.index("response_tokens")]
    for added in ("response", "subject"):
        if given[-1] == added:
            given.pop()
    return set(given) - {"dataset"}


def _has_rows(table: pd.DataFrame, stored: pd.DataFrame) -> bool:
    given = {row["id"]: row for row in to_rows(table)}
    return all(
        row["id"] in given and all(_cell_checks(given[row["id"]], row)) for row in to_rows(stored)
    )


def _cell_checks(given: Row, stored: Row) -> Iterator[bool]:
    """For each cell of the input row `given`, whether version 0.1.0 could turn it into `stored`."""
    yield from (_cell(given, name) == _cell(stored, name) for name in _COPIED)
    yield from (_cell(given, name) in (None, _cell(stored, name)) for name in _FILLED)
    yield bool(given.get("excluded")) or stored["excluded"] in (None, *_EXCLUSIONS)
    if not given.get("subject") and stored["subject"]:
        # The study must have found the subject in the question.
        words = (stored["question"][start:end] for start, end in stored["subject_spans"] or [])
        yield stored["subject"] == " ".join(words)
    if (response := given.get("response")) is None:
        # The model must have written the response. Only such a response has tokens.
        yield not stored["response"] or stored["response_tokens"] is not None
    elif response != stored["response"] and (start := after_thought(response)):
        # The study must have removed a thought from the start of the response.
        yield response[start:].strip() == stored["response"]
        yield given.get("correct") in (None, stored["correct"])
    else:
        yield response == stored["response"]
        yield from (_cell(given, n) in (None, _cell(stored, n)) for n in _FILLED_FROM_RESPONSE)


def _cell(row: Row, name: str) -> Any:
    """A cell's value, or None if it is missing or empty."""
    return None if row.get(name) in ("", []) else row.get(name)
