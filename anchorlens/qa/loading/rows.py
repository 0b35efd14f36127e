"""A table of any origin as rows in one schema, each usable or excluded for a reason."""

from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, List, Value

from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading import cells
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.loading.choices import with_options
from anchorlens.qa.loading.columns import Roles
from anchorlens.qa.loading.exclusions import gold_problem, question_problem
from anchorlens.qa.loading.golds import GoldReader, in_column
from anchorlens.qa.loading.tables import RawTable
from anchorlens.qa.text.words import Span, find_phrase

_TEXT, _SPANS = Value("string"), List(List(Value("int64")))
# The type and the parser of each column. `GoldReader` reads the two that have no parser.
_SCHEMA: dict[str, tuple[Any, Callable[..., Any] | None]] = {
    "id": (_TEXT, cells.as_text),
    "question": (_TEXT, cells.as_text),
    "aliases": (List(_TEXT), None),
    "excluded": (_TEXT, cells.as_reason),
    "options": (List(_TEXT), None),
    "context": (_TEXT, cells.as_passage),
    "subject": (_TEXT, cells.as_clean_text),
    "relation": (_TEXT, lambda cell: cells.as_clean_text(cell) or None),
    "subject_id": (_TEXT, lambda cell: cells.as_clean_text(cell) or None),
    "popularity": (Value("float64"), cells.as_number),
    "response": (_TEXT, cells.as_text),
    "correct": (Value("bool"), cells.as_label),
    "subject_spans": (_SPANS, cells.as_spans),
    "exact_question_spans": (_SPANS, cells.as_spans),
    "answer_span": (List(Value("int64")), cells.as_spans),
}
# The columns of character spans in each column of text.
_SPANS_IN = {"question": ("subject_spans", "exact_question_spans"), "response": ("answer_span",)}
_SAME_DIGITS = str.maketrans("0123456789", "1" * 10)


def to_dataset(
    table: RawTable, roles: Roles, golds: GoldReader, limit: int | None, seed: int, need_gold: bool
) -> Dataset:
    """Parse all rows, or a random sample of `limit` of them.

    The table is read twice, so that only the sample is held in memory. The first pass looks at all
    rows to choose the decimal mark and the golds' notation. A row therefore reads the same in every
    sample.
    """
    id_hashes, decimal_mark = _first_pass(table, roles, golds)
    sample = _sample(len(id_hashes), limit, seed)
    # A row's id depends on the rows whose ids could clash with it, even those outside the sample.
    wanted, wanted_hashes = set(sample), {id_hashes[position] for position in sample}
    rows, given_ids = {}, {}
    for position, (raw, id_hash) in enumerate(zip(table, id_hashes, strict=False)):
        if id_hash in wanted_hashes:
            given_ids[position] = _given_id(raw, roles)
        if position in wanted:
            try:
                rows[position] = _parse(raw, roles, golds, decimal_mark, need_gold)
            except AnchorlensError as error:
                raise _in_row(position, error) from None
    ids = _unique_ids(given_ids)
    parsed = [rows[position] | {"id": ids[position]} for position in sample]
    features = Features({role: kind for role, (kind, _) in _SCHEMA.items() if role in parsed[0]})
    return Dataset(pa.Table.from_pylist(parsed, features.arrow_schema))


def _sample(count: int, limit: int | None, seed: int) -> list[int]:
    if limit is None:
        return list(range(count))
    # NumPy promises that this generator's stream never changes, so neither does the sample.
    return np.random.RandomState(seed % 2**32).permutation(count)[:limit].tolist()


def _first_pass(table: RawTable, roles: Roles, golds: GoldReader) -> tuple["array[int]", str]:
    """A hash for each row that is equal where ids could clash, and popularity's decimal mark."""
    id_hashes, numbers = array("q"), dict[str, str]()
    for position, raw in enumerate(table):
        try:
            id_hashes.append(hash((_given_id(raw, roles) or str(position)).partition("#")[0]))
            golds.count(raw)
        except AnchorlensError as error:
            raise _in_row(position, error) from None
        for name in roles.get("popularity", []):
            # One number of each shape, such as 1,111.1, is enough to show the decimal mark.
            if isinstance(raw[name], str) and (text := raw[name].strip()):
                numbers.setdefault(text[0] + text[1:].translate(_SAME_DIGITS), text)
    golds.choose_notation()
    return id_hashes, cells.find_decimal_mark(numbers.values())


def _in_row(position: int, error: AnchorlensError) -> AnchorlensError:
    return AnchorlensError(f"Row {position + 1}, {error}.")


def _given_id(raw: Row, roles: Roles) -> str:
    return cells.as_clean_text(raw[roles["id"][0]]) if "id" in roles else ""


def _unique_ids(given: dict[int, str]) -> dict[int, str]:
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


def _parse(raw: Row, roles: Roles, golds: GoldReader, decimal_mark: str, need_gold: bool) -> Row:
    row: Row = {"excluded": None}
    for role, (_, parse) in _SCHEMA.items():
        if parse and role in roles:
            with in_column(*roles[role]):
                cell = raw[roles[role][0]]
                row[role] = parse(cell, decimal_mark) if role == "popularity" else parse(cell)
    row["aliases"], options, options_problem = golds.read(raw)
    if golds.has_options:
        row["options"] = options or None
    if options and row["question"].strip():
        row["question"] = with_options(row["question"], options)
    row, span_problems = _with_clean_texts(row)
    reasons = [row["excluded"], options_problem, question_problem(row, loading=True)]
    reasons += [need_gold and gold_problem(row), *span_problems]
    return row | {"excluded": next(filter(None, reasons), None)}


def _with_clean_texts(row: Row) -> tuple[Row, list[str]]:
    """The row with a clean question and response, and with its spans moved to match them.

    A span that is not in its text is dropped, and gives a reason to exclude the row.
    """
    clean, problems = dict(row), []
    for column in filter(row.__contains__, _SPANS_IN):
        clean[column] = cells.as_clean_text(row[column])
        for role in filter(row.get, _SPANS_IN[column]):
            if spans := _moved_spans(row[column], row[role]):
                clean[role] = spans[0] if role == "answer_span" else spans
            else:
                clean[role] = None
                problems.append(f"{role} not in the {column}")
    return clean, problems


def _moved_spans(typed: str, given: list[Span] | str) -> list[Span]:
    """Where some words, or some spans of a text as it was typed, stand in the clean text."""
    if isinstance(given, str):
        return find_phrase(cells.as_clean_text(typed), cells.as_clean_text(given))[:1]
    if not all(0 <= start < end <= len(typed) and typed[start:end].strip() for start, end in given):
        return []
    ends = [len(cells.as_clean_text(typed[:end])) for _, end in given]
    sizes = [len(cells.as_clean_text(typed[start:end])) for start, end in given]
    return [(end - size, end) for end, size in zip(ends, sizes, strict=True)]
