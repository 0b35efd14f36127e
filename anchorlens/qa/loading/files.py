"""Question files as tables. Text stays text: "NA" and "007" are answers."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, filterfalse, islice
from pathlib import Path
from typing import Any, TextIO

import chardet
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading.cells import JSON_DECODER, is_blank
from anchorlens.qa.loading.records import document_records, records_table
from anchorlens.qa.loading.tables import BATCH_ROWS, Table, arrow_rows, distinct

#: How many kinds of column a row would name, were it the header.
Rating = Callable[[Sequence[str]], int]
Opener = Callable[[], TextIO]
#: Rows of cells, each with the number of its first line.
Lines = Iterator[tuple[int, list[Any]]]

JSON = (".json", ".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *JSON, *WORKBOOKS, ".parquet")
#: What the readers raise for a damaged file. They may do so at any row.
READ_ERRORS = (OSError, UnicodeError, RecursionError, pa.ArrowException, CalamineError)
HEADER_WITHIN = 60
# The comma is last because it is the likeliest to be part of a column's name.
_SEPARATORS = "\t;|,"
# Unicode, and the code pages in which Excel saves CSV around the world.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "mac-roman", "gb18030", "big5"]
_ENCODINGS += [f"cp{page}" for page in (932, 949, *range(1250, 1259))]
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")
# MMLU's own files have no header.
_MMLU_COLUMNS = ["question", "A", "B", "C", "D", "answer"]


def read_table(path: Path, rate_header: Rating, sheet: str | None = None) -> Table:
    """Open a file by its suffix."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise AnchorlensError("Save it as CSV, TSV, JSON, JSON Lines, xlsx or Parquet.")
    if suffix == ".parquet":
        file = pq.ParquetFile(path)
        return Table(file.schema_arrow.names, lambda: arrow_rows(file.iter_batches(BATCH_ROWS)))
    if suffix in WORKBOOKS:
        return _workbook_table(path, rate_header, sheet)
    open_text = partial(path.open, encoding=_encoding(path))
    return _json_table(open_text) if suffix in JSON else _separated_table(open_text, rate_header)


def _encoding(path: Path) -> str:
    # Only bytes outside ASCII tell encodings apart, and the first may come late in a large file.
    with path.open("rb") as file:
        blocks = filterfalse(bytes.isascii, iter(partial(file.read, 256), b""))
        sample = b"".join(islice(blocks, 256))
    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    # Read in a code page, a file that is mostly UTF-8 would have every accent garbled.
    text = sample.decode("utf-8", "replace")
    if found and "utf" not in found and 2 * text.count("\ufffd") <= len(re.sub("[\0-~]", "", text)):
        raise AnchorlensError("It mixes UTF-8 with another encoding. Save it as UTF-8.")
    return found or "utf-8"


def _json_table(open_text: Opener) -> Table:
    """One document or a record on each line, as `.json` and `.jsonl` are each used for both."""

    def lines() -> Iterator[Any]:
        with open_text() as file:
            yield from (row for number, line in enumerate(file) for row in _json(line, number))

    with open_text() as file:
        first, second = (next(filter(str.strip, file), "").strip() for _ in range(2))
    if second and first[0] + first[-1] in ("{}", '""'):
        return records_table(lines)
    with open_text() as file:
        values = list(_json(file.read()))
    records = document_records(values[0]) if len(values) == 1 else values
    return records_table(lambda: records)


def _json(text: str, lines_before: int = 0) -> Iterator[Any]:
    """The values in a text. There may be several, as jq writes them."""
    end = 0
    try:
        while start := _NEXT_VALUE.search(text, end):
            value, end = JSON_DECODER.raw_decode(text, start.start())
            yield value
    except json.JSONDecodeError as error:
        line = lines_before + error.lineno
        raise AnchorlensError(f"Line {line} is not valid JSON: {error.msg}.") from None


def _workbook_table(path: Path, rate_header: Rating, sheet: str | None) -> Table:
    with CalamineWorkbook.from_path(path) as book:
        if sheet and sheet not in book.sheet_names:
            raise AnchorlensError(f"Its sheets are: {', '.join(book.sheet_names)}.")
        merges = path.suffix.lower() != ".ods"  # calamine knows them in Excel's formats only.
        tables = {
            name: _sheet_table(
                book.get_sheet_by_name(name, load_merged_cells=merges), merges, rate_header
            )
            for name in ([sheet] if sheet else book.sheet_names)
        }
    # Two known columns make a table of questions. A sheet of notes may have one, as a title.
    ratings = {name: min(2, rate_header(table.names)) for name, table in tables.items()}
    name, *others = [name for name in tables if ratings[name] == max(ratings.values())]
    if others and ratings[name]:
        raise AnchorlensError(
            f"The sheets {name!r} and {others[0]!r} both hold questions. "
            f"Name one, as in {path.name}:{name}."
        )
    return tables[name]


def _sheet_table(sheet: CalamineSheet, merges: bool, rate_header: Rating) -> Table:
    # A spreadsheet shows 15 digits, so that 0.1 + 0.2 is 0.3.
    rows: list[list[Any]] = [
        [float(f"{cell:.15g}") if isinstance(cell, float) else cell for cell in row]
        for row in sheet.to_python(skip_empty_area=False)
    ]
    # A passage that is merged over the rows of its questions belongs to each of them.
    filled = [not all(map(is_blank, row)) for row in rows]
    for (top, column), (bottom, _) in (sheet.merged_cell_ranges if merges else None) or []:
        for index in range(top + 1, min(bottom + 1, len(rows))):
            if filled[index] and column < len(rows[index]):
                rows[index][column] = rows[top][column]
    start = _header_position(rows, rate_header)
    return _grid_table(lambda: enumerate(rows[start:], start + 1), "Name its column")


def _separated_table(open_text: Opener, rate_header: Rating) -> Table:
    csv.field_size_limit(2**31 - 1)  # The module has one limit for the process, at first 128 kB.
    with open_text() as file:
        lines = list(islice(file, HEADER_WITHIN)) or [""]
    rows = list(islice(filter(None, csv.reader(lines)), 5))
    if rows and all(len(row) == len(_MMLU_COLUMNS) and row[-1] in set("ABCD") for row in rows):
        read = partial(_rows, open_text, 0)
        return _grid_table(lambda: chain([(0, _MMLU_COLUMNS)], read()), "Check its quotes")
    start = _header_position([re.split(f"[{_SEPARATORS}]", line) for line in lines], rate_header)
    separator = _separator(lines[start])
    # Spaces that open a cell are kept, since spans count them, unless the header has them too.
    is_padded = f"{separator} " in lines[start]
    read = partial(_rows, open_text, start, delimiter=separator, skipinitialspace=is_padded)
    if separator == "\t" and _has_stray_quotes(read()):
        read = partial(read, quoting=csv.QUOTE_NONE)
    return _grid_table(read, f"Put text that holds {separator!r} in quotes")


def _separator(header: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(header[:1000], _SEPARATORS).delimiter
    except csv.Error:  # A file of one column keeps the commas in its questions.
        return "\t"


def _rows(open_text: Opener, start: int, **dialect: Any) -> Lines:
    with open_text() as file:
        reader, line = csv.reader(islice(file, start, None), strict=True, **dialect), start + 1
        try:
            for cells in reader:
                yield line, cells
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise AnchorlensError(f"Check the quotes in line {line}: {error}.") from None


def _has_stray_quotes(rows: Lines) -> bool:
    """Whether quotes break a TSV or join its rows. Many programs write them as ordinary text."""
    try:
        for _, cells in rows:
            lines = "\t".join(cells).split("\n")
            could_be_rows = len(lines) > 1 and all("\t" in line for line in lines if line.strip())
            if could_be_rows and any(re.search(r"\S\t", cell) for cell in cells):
                return True
    except AnchorlensError:
        return True
    return False


def _header_position(rows: Sequence[list[Any]], rate_header: Rating) -> int:
    """The first of the rows that name the most columns, which passes over titles and notes."""
    names = [list(filter(None, _bare(row))) for row in rows[:HEADER_WITHIN]]
    ratings = [rate_header(row) for row in names]
    if not any(ratings):  # The refusal will list the first row that has several cells.
        ratings = [min(2, len(row)) for row in names]
    return ratings.index(max(ratings)) if ratings else 0


def _bare(cells: Iterable[Any]) -> list[str]:
    return [str(cell).strip(' \t\n\xa0"\ufeff') for cell in cells]


def _grid_table(read: Callable[[], Lines], remedy: str) -> Table:
    """The cells under the names in the first row. Files that were joined repeat that row."""
    header = _bare(next(read(), (0, []))[1])
    named = [i for i, name in enumerate(header) if name]
    if not named:
        return Table([], list)
    first, width = named[0], named[-1] + 1

    def rows() -> Iterator[list[Any]]:
        for line, cells in read():
            if not all(map(is_blank, cells[width:])):
                raise AnchorlensError(
                    f"Line {line} has more cells than the header ({', '.join(header[:width])}). "
                    f"{remedy}."
                )
            cells = cells[:width] + [""] * (width - len(cells))
            is_header = header[first] in str(cells[first]) and _bare(cells) == header[:width]
            if not is_header and cells[0] != "```":  # A copied table may keep its code fence.
                yield [cells[i] for i in named]

    return Table(distinct(header[i] for i in named), rows)
