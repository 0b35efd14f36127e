"""A table of any origin as rows in one schema, each usable or excluded for a reason."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from datasets import Dataset, Features, List, Value

from anchorlens.errors import AnchorlensError
from anchorlens.qa import cells
from anchorlens.qa.cells import Row
from anchorlens.qa.files import Table
from anchorlens.qa.words import Span, find_phrase, has_words

_TEXT, _SPANS = Value("string"), List(List(Value("int64")))
_SCHEMA: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "id": (_TEXT, cells.as_text),
    "question": (_TEXT, cells.as_text),
    "aliases": (List(_TEXT), cells.as_aliases),
    "excluded": (_TEXT, cells.as_reason),
    "subject": (_TEXT, cells.as_name),
    "relation": (_TEXT, lambda cell: cells.as_name(cell) or None),
    "subject_id": (_TEXT, lambda cell: cells.as_name(cell) or None),
    "popularity": (Value("float64"), cells.as_number),
    "response": (_TEXT, cells.as_text),
    "correct": (Value("bool"), cells.as_label),
    "subject_spans": (_SPANS, cells.as_spans),
    "exact_question_spans": (_SPANS, cells.as_spans),
    "answer_span": (List(Value("int64")), cells.as_spans),
}
_SPANS_OF = {
    "question": ("subject_spans", "exact_question_spans"),
    "response": ("answer_span",),
}


def to_dataset(
    table: Table, columns: dict[str, list[str]], pick: Callable[[int], list[int]], graded: bool
) -> Dataset:
    """Parse the rows that `pick` chooses, given how many there are."""
    raw = {name: table[name][:] for names in columns.values() for name in names}
    questions = raw[columns["question"][0]]
    filled = [
        i
        for i, question in enumerate(questions)
        if not _is_empty(question) or not all(_is_empty(column[i]) for column in table.values())
    ]
    if not filled:
        raise AnchorlensError("It has no rows.")
    for name in columns.get("popularity", []):
        cells.check_points(raw[name])
    given = raw[columns["id"][0]] if "id" in columns else [None] * len(questions)
    ids = _unique([cells.as_name(given[i]) for i in filled])
    rows = [
        _checked(_parse(raw, columns, filled[n]), graded) | {"id": ids[n]}
        for n in pick(len(filled))
    ]
    features = Features({role: kind for role, (kind, _) in _SCHEMA.items() if role in rows[0]})
    return Dataset.from_dict({role: [row[role] for row in rows] for role in features}, features)


def _is_empty(cell: Any) -> bool:
    return cells.is_missing(cell) or (isinstance(cell, str) and not cell.strip())


def _checked(row: Row, graded: bool) -> Row:
    misplaced = [_settle_spans(row, text) for text in _SPANS_OF if text in row]
    reasons = [row["excluded"], _problem(row, graded), *misplaced]
    return row | {"excluded": next(filter(None, reasons), None)}


def _unique(given: list[str]) -> list[str]:
    """The given ids, with the row's position for a missing one and a count on a repeated one."""
    taken, seen, ids = set(given), Counter[str](), []
    for position, name in enumerate(given):
        unique = stem = name or str(position)
        seen[stem] += 1
        if seen[stem] > 1 or not name:
            while unique in taken:
                unique = f"{stem}#{seen[stem]}"
                seen[stem] += unique in taken
        taken.add(unique)
        ids.append(unique)
    return ids


def _parse(raw: Table, columns: dict[str, list[str]], index: int) -> Row:
    row: Row = {"aliases": [], "excluded": None}
    for role, names in columns.items():
        for name in names:
            try:
                value = _SCHEMA[role][1](raw[name][index])
            except AnchorlensError as error:
                raise AnchorlensError(f"Row {index + 1}, column {name!r}: {error}.") from None
            row[role] = list(dict.fromkeys(row[role] + value)) if role == "aliases" else value
    return row


def _settle_spans(row: Row, column: str) -> str | None:
    """Tidy a text and move its spans with it. Returns what is wrong with them, if anything."""
    typed = row[column]
    row[column], problem = cells.as_name(typed), None
    for role in _SPANS_OF[column]:
        if row.get(role):
            spans = _within(typed, row[role])
            problem = problem or (None if spans else f"{role} not in the {column}")
            row[role] = (spans[0] if role == "answer_span" else spans) if spans else None
    return problem


def _within(typed: str, given: list[Span] | str) -> list[Span]:
    text = cells.as_name(typed)
    if isinstance(given, str):
        return find_phrase(text, cells.as_name(given))[:1]
    if not all(0 <= start < end <= len(typed) and typed[start:end].strip() for start, end in given):
        return []
    ends = [len(cells.as_name(typed[:end])) for _, end in given]
    sizes = [len(cells.as_name(typed[start:end])) for start, end in given]
    return [(end - size, end) for end, size in zip(ends, sizes, strict=True)]


def _problem(row: Row, graded: bool) -> str | None:
    if not row["question"]:
        return "empty question"
    if row.get("subject") == "" and not row.get("subject_spans"):
        return "empty subject"
    if graded and row.get("correct") is None and not any(map(has_words, row["aliases"])):
        return "no gold answer"
    return None
