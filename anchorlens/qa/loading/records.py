"""JSON documents and lists of dicts as tables, whichever way their questions are nested."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading.cells import Row, is_list, is_missing, lower_keys, transposed, unpack
from anchorlens.qa.loading.tables import RawTable

# SQuAD keeps paragraphs in articles, and questions in paragraphs.
_NESTING_KEYS = ("qas", "questions", "paragraphs")


def document_records(document: Any) -> list[Any]:
    """The records of a document: a list, a list under a key, or columns as pandas writes them."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    parts = list(document.values())
    if {"columns", "data"} <= set(document) <= {"columns", "data", "index"}:
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    if _are_columns(parts):
        return pd.DataFrame(document, dtype=object).to_dict("records")
    if lower_keys(document).keys() & {"question", *_NESTING_KEYS}:
        return [document]
    if all(isinstance(part, dict) for part in parts):
        return [{"id": key, **record} for key, record in document.items()]
    return [record for part in parts if _is_records(part) for record in part] or [document]


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _are_columns(parts: list[Any]) -> bool:
    """Whether the parts are lists of one length, or dicts with the same row numbers as keys."""
    if all(isinstance(part, dict) and all(map(str.isdigit, part)) for part in parts):
        return len({tuple(part) for part in parts}) == 1
    lists = all(isinstance(part, list) for part in parts) and not all(map(_is_records, parts))
    return lists and len({len(part) for part in parts}) == 1


def records_table(read: Callable[[], Iterable[Any]]) -> RawTable:
    """The table of the questions in the records that `read` gives. Some may lack some keys."""
    # "Question" in one row and "question" in the next are one column.
    names: dict[str, str] = {}
    for record in _flat_records(read()):
        for name in map(str, record):
            names.setdefault(name.strip().lower(), name)

    def rows() -> Iterator[Row]:
        for record in map(lower_keys, _flat_records(read())):
            yield {name: record.get(key) for key, name in names.items()}

    return RawTable(list(names.values()), rows)


def unnested(table: RawTable) -> RawTable:
    """A table with one row for each question, for a source that kept JSON's nesting."""
    is_nested = any(_nested_questions(row) is not None for row in table.head)
    return records_table(lambda: table) if is_nested else table


def _flat_records(records: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
    for record in filter(None, records):
        if isinstance(record, str):
            record = {"question": record}
        if not isinstance(record, Mapping):
            raise AnchorlensError('Each row must be an object, like {"question": "Who?"}.')
        nested = _nested_questions(record)
        yield from [record] if nested is None else nested


def _nested_questions(record: Mapping[str, Any]) -> list[Row] | None:
    """The questions nested in a record, each with the fields around it. None if it is flat."""
    question = record.get("question")
    if isinstance(question, str) and re.match(r"""(?s)\{.*['"]stem['"]:""", question):
        question = unpack(question)
    if isinstance(question, Mapping) and "stem" in question:  # As in ARC's own files.
        return [{**record, **question, "question": question["stem"]}]
    fields = lower_keys(record)
    key = next((key for key in _NESTING_KEYS if is_list(fields.get(key))), None)
    if key is None or not is_missing(fields.get("question")):
        return None
    items = fields[key]
    has_questions = any(isinstance(item, Mapping) and item.keys() & _NESTING_KEYS for item in items)
    if key == "paragraphs" and not has_questions:
        return None  # These are the passage of one question.
    if any(isinstance(item, str) for item in items):  # RACE has lists of options and answers too.
        items = transposed({name: cell for name, cell in fields.items() if is_list(cell)})
    shared = {name: cell for name, cell in fields.items() if name not in (key, "id")}
    return [{**shared, **row} for row in _flat_records(items)]
