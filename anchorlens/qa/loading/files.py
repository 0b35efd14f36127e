"""Question files as tables, with one function for each format.

chardet finds the encoding, `csv` the separator and the cells, and calamine reads workbooks. Cells
stay text, because "NA", "007" and "1.10" are answers.
"""

import csv
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, count, filterfalse, islice
from pathlib import Path
from typing import Any

import chardet
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading.cells import JSON_DECODER, is_blank
from anchorlens.qa.loading.columns import NamedColumns, count_roles, header_position
from anchorlens.qa.loading.records import document_records, records_table
from anchorlens.qa.loading.tables import NumberedRows, RawTable, arrow_rows, table_under_header

CSV = (".csv", ".tsv", ".tab", ".txt")
JSON = (".json", ".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (*CSV, *JSON, *WORKBOOKS, ".parquet")
#: What the readers raise for a damaged file. They may do so at any row.
READ_ERRORS = (OSError, UnicodeError, RecursionError, pa.ArrowException, CalamineError)

# The header is looked for in this many rows, which leaves room for a page of notes above it.
_HEADER_WITHIN = 60
# In order of preference. The comma is last because it is the likeliest to be in a column's name.
_SEPARATORS = "\t;|,"
# Unicode, and the code pages in which Excel saves CSV around the world.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "mac-roman", "gb18030", "big5"]
_ENCODINGS += [f"cp{page}" for page in (932, 949, *range(1250, 1259))]
# chardet is shown this many blocks of this many bytes, which keeps it fast on a large file.
_SAMPLE_BLOCKS = _BLOCK_BYTES = 256
_JSON_VALUE_START = re.compile(r"[^\s,\ufeff]")
# MMLU's own files have no header.
_MMLU_COLUMNS = ["question", "A", "B", "C", "D", "answer"]


def read_file(path: Path, named: NamedColumns, sheet: str | None = None) -> RawTable:
    """Open a file by its suffix. The names in `named` help to find the header."""
    suffix = path.suffix.lower()
    if suffix in CSV:
        return _csv_table(path, _encoding(path), named)
    if suffix in JSON:
        return _json_table(path, _encoding(path))
    if suffix in WORKBOOKS:
        return _workbook_table(path, named, sheet)
    if suffix == ".parquet":
        file = pq.ParquetFile(path)
        return RawTable(file.schema_arrow.names, partial(arrow_rows, file.iter_batches))
    raise AnchorlensError("Save it as CSV, TSV, JSON, JSON Lines, xlsx or Parquet.")


def _encoding(path: Path) -> str:
    # Only bytes outside ASCII tell encodings apart, and the first may come late in a large file.
    with path.open("rb") as file:
        blocks = filterfalse(bytes.isascii, iter(partial(file.read, _BLOCK_BYTES), b""))
        sample = b"".join(islice(blocks, _SAMPLE_BLOCKS))
    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    # Read in a code page, a file that is mostly UTF-8 would have every accent garbled.
    accents = re.sub("[\0-~]", "", sample.decode("utf-8", "replace"))
    if found and "utf" not in found and accents.count("\ufffd") <= len(accents) / 2:
        raise AnchorlensError("It mixes UTF-8 with another encoding. Save it as UTF-8.")
    return found or "utf-8"


def _lines(path: Path, encoding: str, start: int = 0) -> Iterator[str]:
    with path.open(encoding=encoding) as file:
        yield from islice(file, start, None)


def _csv_table(path: Path, encoding: str, named: NamedColumns) -> RawTable:
    # `csv` gives line numbers for errors, and takes rows of any length. Like the readers of pandas,
    # Arrow and DuckDB it joins the rows of a TSV that has stray quotes, so that is checked below.
    csv.field_size_limit(2**31 - 1)  # The module has one limit for the process, at first 128 kB.
    lines = list(islice(_lines(path, encoding), _HEADER_WITHIN)) or [""]
    read = partial(_csv_rows, path, encoding)
    if _is_mmlu(lines):
        return table_under_header(lambda: chain([(0, _MMLU_COLUMNS)], read(0)), "Check its quotes")
    start = header_position([re.split(f"[{_SEPARATORS}]", line) for line in lines], named)
    separator = _separator(lines[start])
    # Spaces that open a cell are kept, since spans count them, unless the header has them too.
    is_padded = f"{separator} " in lines[start]
    read = partial(read, start, delimiter=separator, skipinitialspace=is_padded)
    if separator == "\t" and _has_stray_quotes(read()):
        read = partial(read, quoting=csv.QUOTE_NONE)
    return table_under_header(read, f"Put text that holds {separator!r} in quotes")


def _is_mmlu(lines: list[str]) -> bool:
    # Only the first few rows are tested, because the last of these lines may end inside a cell.
    rows = list(islice(filter(None, csv.reader(lines)), 5))
    return bool(rows) and all(len(r) == len(_MMLU_COLUMNS) and r[-1] in set("ABCD") for r in rows)


def _separator(header: str) -> str:
    # Only the header is sniffed, since questions and lists of aliases are full of commas and bars.
    # Its start is enough, and the sniffer's patterns are slow on a very long line.
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(header[:1000], _SEPARATORS).delimiter
    except csv.Error:  # A file of one column keeps the commas in its questions.
        return "\t"


def _csv_rows(path: Path, encoding: str, start: int, **dialect: Any) -> NumberedRows:
    reader, line = csv.reader(_lines(path, encoding, start), strict=True, **dialect), start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise AnchorlensError(f"Check the quotes in line {line}: {error}.") from None


def _has_stray_quotes(rows: NumberedRows) -> bool:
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


def _json_table(path: Path, encoding: str) -> RawTable:
    """One document, or a record on each line. People use `.json` and `.jsonl` for both."""
    lines = partial(_lines, path, encoding)
    first = list(islice(filter(None, map(str.strip, lines())), 2))
    if len(first) == 2 and first[0][0] + first[0][-1] in ("{}", '""'):
        return records_table(lambda: chain.from_iterable(map(_json_values, lines(), count())))
    values = list(_json_values(path.read_text(encoding)))
    records = document_records(values[0]) if len(values) == 1 else values
    return records_table(lambda: records)


def _json_values(text: str, lines_before: int = 0) -> Iterator[Any]:
    """The values in a text. There may be several, as jq writes them."""
    end = 0
    try:
        while start := _JSON_VALUE_START.search(text, end):
            value, end = JSON_DECODER.raw_decode(text, start.start())
            yield value
    except json.JSONDecodeError as error:
        line = lines_before + error.lineno
        raise AnchorlensError(f"Line {line} is not valid JSON: {error.msg}.") from None


def _workbook_table(path: Path, named: NamedColumns, sheet: str | None) -> RawTable:
    with CalamineWorkbook.from_path(path) as book:
        if sheet and sheet not in book.sheet_names:
            raise AnchorlensError(f"Its sheets are: {', '.join(book.sheet_names)}.")
        merges = path.suffix.lower() != ".ods"  # calamine knows them in Excel's formats only.
        names = [sheet] if sheet else book.sheet_names
        tables = {name: _sheet_table(book, name, merges, named) for name in names}
    # Two known columns make a table of questions. A sheet of notes may have one, as a title.
    scores = {name: min(2, count_roles(tables[name].names, named)) for name in names}
    best, *others = [name for name in names if scores[name] == max(scores.values())]
    if others and scores[best]:
        raise AnchorlensError(
            f"The sheets {best!r} and {others[0]!r} both hold questions. "
            f"Name one, as in {path.name}:{best}."
        )
    return tables[best]


def _sheet_table(book: CalamineWorkbook, name: str, merges: bool, named: NamedColumns) -> RawTable:
    sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
    # A spreadsheet shows 15 digits, so that 0.1 + 0.2 is 0.3.
    rows: list[list[Any]] = [
        [float(f"{cell:.15g}") if isinstance(cell, float) else cell for cell in row]
        for row in sheet.to_python(skip_empty_area=False)
    ]
    # A passage that is merged over the rows of its questions belongs to each of them.
    for (top, column), (bottom, _) in (merges and sheet.merged_cell_ranges) or []:
        for row in rows[top + 1 : bottom + 1]:
            if column < len(row) and not all(map(is_blank, row)):
                row[column] = rows[top][column]
    start = header_position(rows[:_HEADER_WITHIN], named)
    return table_under_header(lambda: enumerate(rows[start:], start + 1), "Name its column")
