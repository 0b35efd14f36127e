"""A table of any origin as rows in one schema, each usable or excluded for a reason."""

from array import array
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pyarrow as pa
from datasets import Dataset, Features, List, Value

from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading import cells
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.loading.choices import with_options
from anchorlens.qa.loading.columns import Roles
from anchorlens.qa.loading.golds import Golds, in_column
from anchorlens.qa.loading.tables import Table
from anchorlens.qa.text.words import Span, find_phrase, has_words

Parsers = Mapping[str, Callable[[Any], Any]]

_TEXT, _SPANS = Value("string"), List(List(Value("int64")))
# The type of each column, and how its cells are read. `Golds` reads the two that have no parser.
_SCHEMA: dict[str, tuple[Any, Callable[[Any], Any] | None]] = {
    "id": (_TEXT, cells.as_text),
    "question": (_TEXT, cells.as_text),
    "aliases": (List(_TEXT), None),
    "excluded": (_TEXT, cells.as_reason),
    "options": (List(_TEXT), None),
    "context": (_TEXT, cells.as_passage),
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
_SAME_DIGITS = str.maketrans("0123456789", "1" * 10)


def to_dataset(
    table: Table, roles: Roles, golds: Golds, pick: Callable[[int], list[int]], graded: bool
) -> Dataset:
    """Parse the rows that `pick` chooses, given how many there are.

    The table is read twice, so that only the chosen rows are held. What the first pass decides
    rests on all rows, and so a row is read in the same way in every sample.
    """
    id_hashes, decimal_mark = _survey(table, roles, golds)
    parsers = {role: parse for role, (_, parse) in _SCHEMA.items() if parse and role in roles}
    if "popularity" in roles:
        parsers["popularity"] = partial(cells.as_number, decimal_mark=decimal_mark)
    rows: dict[int, Row] = {position: {} for position in pick(len(id_hashes))}
    wanted_ids, given_ids = {id_hashes[position] for position in rows}, {}
    for position, (raw, id_hash) in enumerate(zip(table, id_hashes, strict=False)):
        if id_hash in wanted_ids:
            given_ids[position] = _given_id(raw, roles)
        if position in rows:
            try:
                rows[position] = _parse(raw, roles, parsers, golds, graded)
            except AnchorlensError as error:
                raise _in_row(position, error) from None
    ids = _unique(given_ids)
    parsed = [row | {"id": ids[position]} for position, row in rows.items()]
    features = Features({role: kind for role, (kind, _) in _SCHEMA.items() if role in parsed[0]})
    return Dataset(pa.Table.from_pylist(parsed, features.arrow_schema))


def _survey(table: Table, roles: Roles, golds: Golds) -> tuple["array[int]", str]:
    """A hash for each row that is equal where ids could clash, and popularity's decimal mark."""
    id_hashes, numbers = array("q"), dict[str, str]()
    for position, raw in enumerate(table):
        try:
            id_hashes.append(hash((_given_id(raw, roles) or str(position)).partition("#")[0]))
            golds.survey(raw)
        except AnchorlensError as error:
            raise _in_row(position, error) from None
        for name in roles.get("popularity", []):
            # One number of each shape, such as 1,111.1, is enough to show the decimal mark.
            if isinstance(raw[name], str) and (text := raw[name].strip()):
                numbers.setdefault(text[0] + text[1:].translate(_SAME_DIGITS), text)
    golds.settle()
    return id_hashes, cells.find_decimal_mark(numbers.values())


def _in_row(position: int, error: AnchorlensError) -> AnchorlensError:
    return AnchorlensError(f"Row {position + 1}, {error}.")


def _given_id(raw: Row, roles: Roles) -> str:
    return cells.as_name(raw[roles["id"][0]]) if "id" in roles else ""


def _unique(given: dict[int, str]) -> dict[int, str]:
    """The given ids, with the row's position for a missing one and a count on a repeated one."""
    taken, seen, ids = set(given.values()), Counter[str](), {}
    for position, name in given.items():
        unique = stem = name or str(position)
        seen[stem] += 1
        if seen[stem] > 1 or not name:
            while unique in taken:
                unique = f"{stem}#{seen[stem]}"
                seen[stem] += unique in taken
        taken.add(unique)
        ids[position] = unique
    return ids


def _parse(raw: Row, roles: Roles, parsers: Parsers, golds: Golds, graded: bool) -> Row:
    row: Row = {"excluded": None}
    for role, parse in parsers.items():
        with in_column(*roles[role]):
            row[role] = parse(raw[roles[role][0]])
    row["aliases"], options, problem = golds.read(raw)
    if golds.has_options:
        row["options"] = options or None
    if options and row["question"].strip():
        row["question"] = with_options(row["question"], options)
    misplaced = [_settle_spans(row, text) for text in _SPANS_OF if text in row]
    reasons = [row["excluded"], problem, _problem(row, graded), *misplaced]
    return row | {"excluded": next(filter(None, reasons), None)}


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
    if row["question"].lower().removesuffix(":") in ("total", "totals", "grand total"):
        return "row of totals"
    if row.get("subject") == "" and not row.get("subject_spans"):
        return "empty subject"
    if graded and row.get("correct") is None and not any(map(has_words, row["aliases"])):
        return "no gold answer"
    return None
