"""Spans and grades for rows of questions and responses. What a row already has is kept.

A row is a dict, and no function changes one. Each step computes some cells for the rows that are
not yet excluded, and `update` returns new rows with those cells. To exclude a row, a step gives it
a reason in the cell `excluded`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.errors import AnchorlensError
from anchorlens.qa.grading.grades import grade
from anchorlens.qa.grading.refusals import is_abstention
from anchorlens.qa.judge import Judge, decide, grade_by_rules
from anchorlens.qa.loading.cells import Row, as_aliases, is_list, is_missing
from anchorlens.qa.loading.columns import RANKS, name_key
from anchorlens.qa.loading.exclusions import question_problem, response_problem
from anchorlens.qa.spans.entities import answer_spans
from anchorlens.qa.spans.subjects import named_spans, question_spans
from anchorlens.qa.text.words import outside

_REFUSED = {"excluded": "refused by the judge"}


def to_frame(table: Any) -> pd.DataFrame:
    """A `DataFrame` or `Dataset` as a `DataFrame`, unless it has columns that need `load`."""
    frame = table.to_pandas() if hasattr(table, "to_pandas") else pd.DataFrame(table)
    for role in {"context", "options"} - set(frame.columns):
        if missed := [name for name in frame.columns if name_key(name) in RANKS[role][0]]:
            raise AnchorlensError(
                f"The model would not be shown the column {missed[0]!r}. Pass the table through "
                "qa.load(table, need_answers=False) first, or drop that column."
            )
    return frame


def to_rows(table: Any) -> list[Row]:
    """The rows of a `DataFrame` or `Dataset` as plain Python values, with None for every gap."""
    frame = to_frame(table)
    if "question" not in frame:
        raise AnchorlensError(f"The rows need a question column; they have {list(frame.columns)}.")
    return [{name: _plain(cell) for name, cell in row.items()} for row in frame.to_dict("records")]


def _plain(cell: Any) -> Any:
    if is_list(cell):
        return [_plain(part) for part in cell]
    if is_missing(cell):
        return None
    return cell.item() if isinstance(cell, np.generic) else cell


def usable(rows: Sequence[Row]) -> list[Row]:
    """The rows that have not been excluded."""
    return [row for row in rows if not row.get("excluded")]


def update(
    rows: Sequence[Row],
    step: Callable[[list[Row]], Iterable[Row]],
    where: Callable[[Row], Any] = lambda row: True,
) -> list[Row]:
    """New rows, with the cells that `step` gives for the usable rows that `where` picks."""
    picked = {i: row for i, row in enumerate(rows) if not row.get("excluded") and where(row)}
    cells = dict(zip(picked, step(list(picked.values())), strict=True)) if picked else {}
    return [row | cells.get(i, {}) for i, row in enumerate(rows)]


def update_each(rows: Sequence[Row], step: Callable[[Row], Row]) -> list[Row]:
    """As `update`, for a step that takes one row at a time."""
    return update(rows, partial(map, step))


def mark_questions(rows: Sequence[Row], judge: Judge | None = None) -> list[Row]:
    """The rows with their subject, relation and exact question spans, or a reason to exclude."""
    rows = update_each(rows, lambda row: {"excluded": question_problem(row)})
    rows = update(rows, partial(_find_subjects, judge), where=lambda row: not _subject(row))
    return update_each(rows, _question_anchors)


def mark_responses(rows: Sequence[Row], judge: Judge | None = None) -> list[Row]:
    """The rows with their answer span and grade, or a reason to exclude them.

    `graded_by` says where a grade came from: `judge`, `rules`, or `data` if the row brought it.
    """
    rows = [row | {"graded_by": _grade_origin(row)} for row in rows]
    rows = update_each(rows, _check_response)
    rows = update(rows, partial(_find_answers, judge), where=lambda row: not row.get("answer_span"))
    return update(rows, partial(_grade, judge), where=_needs_grade)


def _subject(row: Row) -> Any:
    return row.get("subject_spans") or row.get("subject")


def _find_subjects(judge: Judge | None, rows: list[Row]) -> Iterator[Row]:
    judgments = decide(judge, "question_spans", question_spans, *_columns(rows, "question"))
    for row, (spans, _, refused) in zip(rows, judgments, strict=True):
        if refused:
            yield _REFUSED
            continue
        # A relation that the row names takes the place of the exact question that was found.
        exact = row.get("exact_question_spans")
        if not exact and not row.get("relation"):
            exact = spans["exact_question"]
        yield {"subject_spans": spans["subject"], "exact_question_spans": exact}


def _question_anchors(row: Row) -> Row:
    question = row["question"]
    subject, relation = named_spans(question, _subject(row) or [], row.get("relation"))
    if not subject:
        return {"excluded": "subject not in the question"}
    if exact := row.get("exact_question_spans"):
        relation = outside(question, exact, subject)
    return {
        "subject": row.get("subject") or " ".join(question[start:end] for start, end in subject),
        "subject_spans": list(map(list, subject)),
        "relation_spans": list(map(list, relation)),
        "exact_question_spans": list(map(list, exact or sorted(subject + relation))),
    }


def _grade_origin(row: Row) -> str | None:
    return None if row.get("correct") is None else row.get("graded_by") or "data"


def _check_response(row: Row) -> Row:
    abstained = not row.get("answer_span") and _abstains(row)
    return {"abstained": abstained, "excluded": "abstained" if abstained else response_problem(row)}


def _abstains(row: Row) -> bool:
    """Whether a response abstains. "Unknown" does not, if that is the title being asked for."""
    response, question, aliases = row["response"], row["question"], as_aliases(row.get("aliases"))
    return is_abstention(response, question) and not grade(response, aliases, question)


def _find_answers(judge: Judge | None, rows: list[Row]) -> Iterator[Row]:
    judgments = decide(judge, "answer_span", answer_spans, *_columns(rows, "question", "response"))
    for row, (span, _, refused) in zip(rows, judgments, strict=True):
        yield _REFUSED if refused else {"answer_span": list(span or (0, len(row["response"])))}


def _needs_grade(row: Row) -> bool:
    return row.get("correct") is None and bool(as_aliases(row.get("aliases")))


def _grade(judge: Judge | None, rows: list[Row]) -> Iterator[Row]:
    passages, questions, responses = _columns(rows, "context", "question", "response")
    aliases = [as_aliases(row["aliases"]) for row in rows]
    judgments = decide(judge, "grade", grade_by_rules, passages, questions, aliases, responses)
    for correct, by, refused in judgments:
        yield _REFUSED if refused else {"correct": correct, "graded_by": by}


def _columns(rows: Sequence[Row], *names: str) -> list[list[Any]]:
    return [[row.get(name) for row in rows] for name in names]
