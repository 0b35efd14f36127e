"""Question files to columns of cells. Text stays text: "NA" and "007" are answers."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import webencodings

from anchorlens.errors import AnchorlensError

Table = Mapping[str, Sequence[Any]]
Rating = Callable[[Sequence[str]], int]

SEPARATED = (".csv", ".tsv", ".tab", ".txt")
JSON = (".json", ".jsonl", ".ndjson")
SUFFIXES = (*SEPARATED, *JSON, ".parquet")
HEADER_WITHIN = 30
MAX_KEYS = 1000


def read_table(path: Path, rate_header: Rating) -> Table:
    """Read a file by its suffix. `rate_header` says how many of a row's cells name a column."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise AnchorlensError("Save it as CSV, TSV, JSON, JSON Lines or Parquet.")
    try:
        if suffix == ".parquet":
            return pq.read_table(path).to_pydict()
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        raise AnchorlensError(f"Byte {error.start} is not UTF-8. Save it as UTF-8.") from None
    except (OSError, pa.ArrowException) as error:
        raise AnchorlensError(f"It cannot be read: {error}") from None
    return _json_table(text) if suffix in JSON else _separated_table(text, rate_header)


def _separated_table(text: str, rate_header: Rating) -> Table:
    separator, header = _find_header(text, rate_header)
    # Spaces that open a cell are kept, since spans count them, unless the header has them too.
    dialect = {"delimiter": separator, "skipinitialspace": any(c[:1] == " " for c in header)}
    try:
        rows = list(_rows(text, strict=True, **dialect))
    except AnchorlensError:
        if separator != "\t":
            raise
        # Many programs write TSV with no quoting, where a question may well open with a quote.
        rows = list(_rows(text, quoting=csv.QUOTE_NONE, **dialect))
    names = _bare(header)
    start = next((i for i, (_, cells) in enumerate(rows) if _bare(cells) == names), 0)
    body = [row for row in rows[start + 1 :] if _bare(row[1]) != names]
    return _by_column(names, body, separator)


def _bare(cells: Sequence[str]) -> list[str]:
    return [cell.strip().strip('"').strip() for cell in cells]


def _find_header(text: str, rate_header: Rating) -> tuple[str, list[str]]:
    """The separator and row that name the most columns, which passes over titles and notes."""
    candidates = []
    # Tab comes first, so that a file of one column keeps the commas in its questions.
    for separator in "\t,;|":
        with suppress(AnchorlensError):
            for _, cells in islice(_rows(text, delimiter=separator), HEADER_WITHIN):
                candidates.append((rate_header(_bare(cells)), separator, cells))
    if not candidates:
        raise AnchorlensError("It has no rows.")
    _, separator, header = max(candidates, key=lambda c: (c[0], 0 if c[0] else len(c[2])))
    return separator, header


def _rows(text: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the number of its first line."""
    reader = csv.reader(io.StringIO(text, newline=None), **dialect)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise AnchorlensError(f"Check the quotes in line {line}: {error}.") from None


def _by_column(names: list[str], rows: list[tuple[int, list[str]]], separator: str) -> Table:
    width = max((i + 1 for i, name in enumerate(names) if name), default=0)
    for line, cells in rows:
        if any(cell.strip() for cell in cells[width:]):
            raise AnchorlensError(
                f"Line {line} has more cells than the header ({', '.join(names[:width])}). "
                f"Put quotes around text that holds {separator!r}."
            )
    table: dict[str, list[str]] = {}
    for i, name in enumerate(names):
        # A repeated name is padded rather than lost, so that it is refused if it is needed.
        while name in table:
            name += " "
        table[name] = [cells[i] if i < len(cells) else "" for _, cells in rows]
    return {name: cells for name, cells in table.items() if name.strip()}


def _json_table(text: str) -> Table:
    values = list(_json_values(text))
    records = _records(values[0]) if len(values) == 1 else values
    records = [{"question": r} if isinstance(r, str) else r for r in records if r]
    if not all(isinstance(record, dict) for record in records):
        raise AnchorlensError('Each row must be an object, as in {"question": ..., "answer": ...}.')
    if not records:
        raise AnchorlensError("It has no rows.")
    # "Question" in one row and "question" in the next are one column.
    names = {key.strip().lower(): key for record in reversed(records) for key in record}
    if len(names) > MAX_KEYS:
        raise AnchorlensError(f"Its rows have over {MAX_KEYS} different keys. Give a list of rows.")
    records = [{key.strip().lower(): cell for key, cell in record.items()} for record in records]
    return {name: [record.get(key) for record in records] for key, name in names.items()}


def _json_values(text: str) -> Iterator[Any]:
    """One value or many in a row, as `.json` and `.jsonl` are each used for the other."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)
    next_value, position = re.compile(r"[^\s,\ufeff]"), 0
    while start := next_value.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise AnchorlensError(f"Line {error.lineno} is not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise AnchorlensError("Its JSON is nested too deeply to be questions.") from None
        yield value


def _records(document: Any) -> list[Any]:
    """The rows of a document: a list, a list under a key, or columns as pandas writes them."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    parts = list(document.values())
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
