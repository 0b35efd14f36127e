"""JSON documents and lists of dicts as tables, whichever way their rows are nested."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from anchorlens.errors import AnchorlensError
from anchorlens.qa.cells import Row
from anchorlens.qa.tables import Table

MAX_KEYS = 1000
# SQuAD keeps paragraphs in articles, and questions in paragraphs.
_NESTED = ("paragraphs", "qas", "questions")


def records_table(read: Callable[[], Iterable[Any]]) -> Table:
    """The table of the records that `read` gives. A record may lack some keys."""
    # "Question" in one row and "question" in the next are one column.
    names: dict[str, str] = {}
    for record in _flat(read()):
        for name in record:
            names.setdefault(str(name).strip().lower(), str(name))
        if len(names) > MAX_KEYS:
            raise AnchorlensError(f"Its rows have over {MAX_KEYS} keys. Give a list of rows.")

    def rows() -> Iterator[list[Any]]:
        for record in _flat(read()):
            cells = {str(name).strip().lower(): cell for name, cell in record.items()}
            yield [cells.get(key) for key in names]

    return Table(list(names.values()), rows)


def _flat(records: Iterable[Any]) -> Iterator[Row]:
    """One record for each question. A nested one also gets the fields of what it is nested in."""
    for record in filter(None, records):
        if isinstance(record, str):
            record = {"question": record}
        if not isinstance(record, Mapping):
            raise AnchorlensError('Each row must be an object, like {"question": "Who?"}.')
        key = next((key for key in _NESTED if _is_rows(record.get(key))), None)
        if key and "question" not in record:
            shared = {name: cell for name, cell in record.items() if name != key}
            yield from (shared | inner for inner in _flat(record[key]))
        elif isinstance(question := record.get("question"), Mapping) and "stem" in question:
            yield {**record, **question, "question": question["stem"]}  # As in ARC's own files.
        else:
            yield dict(record)


def document_records(document: Any) -> list[Any]:
    """The records of a document: a list, a list under a key, or columns as pandas writes them."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    parts = list(document.values())
    if isinstance(document.get("question"), str | dict) and not _are_columns(parts):
        return [document]
    if any(_is_rows(document.get(key)) for key in _NESTED):
        return [document]
    if {"columns", "data"} <= set(document) <= {"columns", "data", "index"}:
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    if _are_columns(parts):
        columns = [part.values() if isinstance(part, dict) else part for part in parts]
        return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    if lists := [part for part in parts if _is_rows(part)]:
        return [record for part in lists for record in part]
    if all(isinstance(part, dict) for part in parts):
        return [{"id": key, **record} for key, record in document.items()]
    return [document]


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _are_columns(parts: list[Any]) -> bool:
    if all(isinstance(part, dict) and all(map(str.isdigit, part)) for part in parts):
        return len({tuple(part) for part in parts}) == 1
    lists = all(isinstance(part, list) for part in parts) and not all(map(_is_rows, parts))
    return lists and len({len(part) for part in parts}) == 1
