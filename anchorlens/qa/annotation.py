"""Spans and grades for rows of questions and responses. What a row already has is kept."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.errors import AnchorlensError
from anchorlens.qa.grading.grades import grade
from anchorlens.qa.grading.refusals import is_abstention
from anchorlens.qa.judge import Decision, Judge
from anchorlens.qa.loading.cells import Row, as_aliases, is_missing
from anchorlens.qa.loading.columns import USUAL_NAMES, key
from anchorlens.qa.spans.entities import answer_spans
from anchorlens.qa.spans.subjects import named_spans, question_spans
from anchorlens.qa.text.words import Span, has_words, outside

#: Far above any factual question or answer, and low enough that no one row can stall a run.
MAX_CHARACTERS = 20_000
#: The same for a passage, which may be a whole article.
MAX_PASSAGE_CHARACTERS = 200_000
REFUSED = "refused by the judge"


def to_frame(table: Any) -> pd.DataFrame:
    """A `DataFrame` or `Dataset` as a `DataFrame` of its own."""
    frame = table.to_pandas() if hasattr(table, "to_pandas") else pd.DataFrame(table).copy()
    for role in {"context", "options"} - set(frame.columns):
        plain_names = {key(name) for name in USUAL_NAMES[role].partition(">")[0].split()}
        if missed := [name for name in frame.columns if key(name) in plain_names]:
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
    if isinstance(cell, np.ndarray | list | tuple):
        return [_plain(part) for part in cell]
    return None if is_missing(cell) else cell.item() if isinstance(cell, np.generic) else cell


def usable(rows: Sequence[Row]) -> list[Row]:
    """The rows that have not been excluded."""
    return [row for row in rows if not row.get("excluded")]


def mark_questions(rows: Sequence[Row], judge: Judge | None = None) -> None:
    """Give each row its subject, relation and exact question spans, or a reason to exclude it."""
    for row in usable(rows):
        row["excluded"] = _question_problem(row)
    unmarked = [r for r in usable(rows) if not r.get("subject") and not r.get("subject_spans")]
    find = judge.decide_question_spans if judge else _by_rules(question_spans)
    for row, found in _accepted(unmarked, find(*_columns(unmarked, "question"))):
        row["subject_spans"] = found.value["subject"]
        if not row.get("exact_question_spans") and not row.get("relation"):
            row["exact_question_spans"] = found.value["exact_question"]
    for row in usable(rows):
        _complete(row)


def _question_problem(row: Row) -> str | None:
    if not has_words(row["question"] or ""):
        return "empty question"
    if len(row["question"]) > MAX_CHARACTERS:
        return "question too long"
    if len(str(row.get("context") or "")) > MAX_PASSAGE_CHARACTERS:
        return "passage too long"
    return "empty subject" if row.get("subject") == "" and not row.get("subject_spans") else None


def _complete(row: Row) -> None:
    question = row["question"]
    subject, relation = named_spans(
        question, row.get("subject_spans") or row.get("subject") or [], row.get("relation")
    )
    if not subject:
        row["excluded"] = "subject not in the question"
        return
    if exact := row.get("exact_question_spans"):
        relation = outside(question, exact, subject)
    row["subject"] = row.get("subject") or " ".join(question[start:end] for start, end in subject)
    row["subject_spans"], row["relation_spans"] = _lists(subject), _lists(relation)
    row["exact_question_spans"] = _lists(exact or sorted(subject + relation))


def mark_responses(rows: Sequence[Row], judge: Judge | None = None) -> None:
    """Give each row its answer span and its grade, or a reason to exclude it.

    `graded_by` says where a grade came from: `judge`, `rules`, or `data` if the row brought it.
    """
    for row in rows:
        row["graded_by"] = None if row.get("correct") is None else row.get("graded_by") or "data"
    for row in usable(rows):
        row["abstained"] = not row.get("answer_span") and _declines(row)
        row["excluded"] = "abstained" if row["abstained"] else _response_problem(row["response"])
    unmarked = [row for row in usable(rows) if not row.get("answer_span")]
    find = judge.decide_answer_spans if judge else _by_rules(answer_spans)
    for row, span in _accepted(unmarked, find(*_columns(unmarked, "question", "response"))):
        row["answer_span"] = list(span.value or (0, len(row["response"])))
    ungraded = [
        r for r in usable(rows) if r.get("correct") is None and as_aliases(r.get("aliases"))
    ]
    responses, questions, contexts = _columns(ungraded, "response", "question", "context")
    aliases = [as_aliases(row["aliases"]) for row in ungraded]
    grades = (
        judge.decide_grades(responses, aliases, questions, contexts)
        if judge
        else _by_rules(partial(map, grade))(responses, aliases, questions)
    )
    for row, graded in _accepted(ungraded, grades):
        row["correct"], row["graded_by"] = graded.value, graded.by


def _by_rules(rule: Callable[..., Iterable[Any]]) -> Callable[..., list[Decision[Any]]]:
    return lambda *columns: [Decision(value, "rules") for value in rule(*columns)]


def _accepted(
    rows: Sequence[Row], decisions: Sequence[Decision[Any]]
) -> Iterator[tuple[Row, Decision[Any]]]:
    """Each row with its decision. A row that the judge refused is excluded instead."""
    for row, decision in zip(rows, decisions, strict=True):
        if decision.refused:
            row["excluded"] = REFUSED
        else:
            yield row, decision


def _declines(row: Row) -> bool:
    """Whether a response abstains. "Unknown" does not, if that is the title being asked for."""
    response, question = row["response"], row["question"]
    aliases = as_aliases(row.get("aliases"))
    return is_abstention(response, question) and not grade(response, aliases, question)


def _response_problem(response: str) -> str | None:
    if len(response) > MAX_CHARACTERS:
        return "response too long"
    return None if has_words(response) else "empty response"


def _columns(rows: Sequence[Row], *names: str) -> list[list[Any]]:
    return [[row.get(name) for row in rows] for name in names]


def _lists(spans: Sequence[Span]) -> list[list[int]]:
    return [list(span) for span in spans]
