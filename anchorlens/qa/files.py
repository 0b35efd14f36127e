"""Question files as tables. Text stays text: "NA" and "007" are answers."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import chardet
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from anchorlens.errors import AnchorlensError
from anchorlens.qa.cells import is_blank
from anchorlens.qa.records import document_records, records_table
from anchorlens.qa.tables import BATCH_ROWS, Table, arrow_rows, distinct

#: How many kinds of column a row would name, were it the header.
Rating = Callable[[Sequence[str]], int]
#: Rows of cells, each with the number of its first line.
Lines = Iterable[tuple[int, list[Any]]]

SEPARATED = (".csv", ".tsv", ".tab", ".txt")
JSON = (".json", ".jsonl", ".ndjson")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (*SEPARATED, *JSON, *WORKBOOKS, ".parquet")
#: What the readers raise for a damaged file. They may do so at any row.
READ_ERRORS = (OSError, UnicodeDecodeError, pa.ArrowException, CalamineError)
HEADER_WITHIN = 30
# Unicode, and the code pages in which Excel saves CSV around the world.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "mac-roman", "gb18030", "big5"]
_ENCODINGS += [f"cp{page}" for page in (932, 949, *range(1250, 1259))]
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
        blocks = iter(partial(file.read, 256), b"")
        sample = b"".join(islice((block for block in blocks if not block.isascii()), 256))
    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
    text = sample.decode("utf-8", "replace")
    if found and "utf" not in found and 2 * text.count("\ufffd") <= len(re.sub("[\0-~]", "", text)):
        raise AnchorlensError("It mixes UTF-8 with another encoding. Save it as UTF-8.")
    return found or "utf-8"


def _workbook_table(path: Path, rate_header: Rating, sheet: str | None) -> Table:
    with CalamineWorkbook.from_path(path) as book:
        if sheet and sheet not in book.sheet_names:
            raise AnchorlensError(f"Its sheets are: {', '.join(book.sheet_names)}.")
        names = [sheet] if sheet else book.sheet_names
        sheets = {name: _sheet_rows(book, name, path.suffix.lower() != ".ods") for name in names}
    headers = {name: _header(enumerate(rows, 1), rate_header) for name, rows in sheets.items()}
    ratings = {name: rate_header(header) for name, (_, header) in headers.items()}
    # Two known columns make a table of questions. A sheet of notes may have one, as a title.
    name, *others = [name for name in names if ratings[name] >= min(2, max(ratings.values()))]
    if others and ratings[name]:
        raise AnchorlensError(
            f"The sheets {name!r} and {others[0]!r} both hold questions. "
            f"Name one, as in {path.name}:{name}."
        )
    line, header = headers[name]
    return _grid_table(header, lambda: enumerate(sheets[name][line:], line + 1), "Name its column")


def _sheet_rows(book: CalamineWorkbook, name: str, knows_merges: bool) -> list[list[Any]]:
    """The cells as a spreadsheet shows them, where 0.1 + 0.2 is 0.3."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=knows_merges)
    rows: list[list[Any]] = [
        [float(f"{cell:.15g}") if isinstance(cell, float) else cell for cell in row]
        for row in sheet.to_python(skip_empty_area=False)
    ]
    # A passage that is merged over the rows of its questions belongs to each of them.
    filled = [not all(map(is_blank, row)) for row in rows]
    for (top, column), (bottom, _) in sheet.merged_cell_ranges if knows_merges else []:
        for index in range(top + 1, min(bottom + 1, len(rows))):
            if filled[index] and column < len(rows[index]):
                rows[index][column] = rows[top][column]
    return rows


def _separated_table(open_text: Callable[[], TextIO], rate_header: Rating) -> Table:
    csv.field_size_limit(2**31 - 1)  # The module has one limit for the process, at first 128 kB.
    with open_text() as file:
        lines = list(islice(file, 2 * HEADER_WITHIN))
    if _is_mmlu(lines):
        return _grid_table(_MMLU_COLUMNS, partial(_rows, open_text, 1), "Check its quotes")
    split = (next(csv.reader([line], **_dialect(line))) for line in lines)
    start, _ = _header(enumerate(split, 1), rate_header)
    dialect = _dialect(lines[start - 1] if lines else "")
    if dialect["delimiter"] == "\t" and not _is_quoted(_rows(open_text, start, **dialect)):
        dialect["quoting"] = csv.QUOTE_NONE
    read = partial(_rows, open_text, start, **dialect)
    _, header = next(read(), (start, []))
    return _grid_table(
        _bare(header), read, f"Put text that holds {dialect['delimiter']!r} in quotes"
    )


def _is_mmlu(lines: list[str]) -> bool:
    """Whether these are rows of MMLU's own files, which have no header."""
    rows = [cells for cells in islice(csv.reader(lines), 5) if cells]
    return bool(rows) and all(len(r) == len(_MMLU_COLUMNS) and r[-1] in set("ABCD") for r in rows)


def _dialect(header: str) -> dict[str, Any]:
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t;|,")  # A comma is the likeliest to be part of a column's name.
    separator = "\t"  # A file of one column keeps the commas in its questions.
    with suppress(csv.Error):
        separator = sniffer.sniff(header[:1000], "\t;|,").delimiter
    # Spaces that open a cell are kept, since spans count them, unless the header has them too.
    return {"delimiter": separator, "skipinitialspace": f"{separator} " in header}


def _is_quoted(rows: Iterator[tuple[int, list[str]]]) -> bool:
    """Whether quotes in a TSV enclose cells. Many programs write them as any other character."""
    try:
        _, header = next(rows, (0, []))
        return not any(_joins_rows("\t".join(cells), len(header)) for _, cells in rows)
    except AnchorlensError:
        return False


def _joins_rows(text: str, width: int) -> bool:
    """Whether a row is really several, which a stray quote at each end made into one."""
    lines = [line for line in text.split("\n") if line.strip()]
    if len(lines) < 2 or text.count("\t") < width:
        return False
    # Rows may lack their last cells. Lines that open with a tab may be indented code in one cell.
    are_whole = all(line.count("\t") == width - 1 for line in lines)
    return are_whole or all(line.find("\t") > 0 for line in lines)


def _rows(open_text: Callable[[], TextIO], start: int, **dialect: Any) -> Iterator[Any]:
    with open_text() as file:
        reader, line = csv.reader(islice(file, start - 1, None), strict=True, **dialect), start
        try:
            for cells in reader:
                yield line, cells
                line = start + reader.line_num
        except csv.Error as error:
            raise AnchorlensError(f"Check the quotes in line {line}: {error}.") from None


def _header(rows: Lines, rate_header: Rating) -> tuple[int, list[str]]:
    """The first of the rows that name the most columns, which passes over titles and notes."""
    filled = ((line, _bare(cells)) for line, cells in rows if not all(map(is_blank, cells)))
    return max(
        islice(filled, HEADER_WITHIN),
        key=lambda row: (rating := rate_header(row[1]), 0 if rating else sum(map(bool, row[1]))),
        default=(1, []),
    )


def _bare(cells: Sequence[Any]) -> list[str]:
    return [str(cell).strip(' \t\xa0"\ufeff') for cell in cells]


def _grid_table(header: list[str], read: Callable[[], Lines], remedy: str) -> Table:
    """The cells under the header's names. Files that were joined repeat the header."""
    named = [i for i, name in enumerate(header) if name]
    first, width = (named[0], named[-1] + 1) if named else (0, 0)

    def rows() -> Iterator[list[Any]]:
        for line, cells in read():
            if not all(map(is_blank, cells[width:])):
                raise AnchorlensError(
                    f"Line {line} has more cells than the header ({', '.join(header[:width])}). "
                    f"{remedy}."
                )
            if cells == ["```"]:  # The table was copied with its code fence.
                continue
            cells = cells + [""] * (width - len(cells))
            if header[first] not in str(cells[first]) or _bare(cells[:width]) != header[:width]:
                yield [cells[i] for i in named]

    return Table(distinct(header[i] for i in named), rows if named else list)


def _json_table(open_text: Callable[[], TextIO]) -> Table:
    """One document or a record on each line, as `.json` and `.jsonl` are each used for both."""
    values = list(islice(_json_values(open_text), 2))
    if len(values) == 1:
        return records_table(document_records(values[0]).copy)
    return records_table(partial(_json_values, open_text))


def _json_values(open_text: Callable[[], TextIO]) -> Iterator[Any]:
    with open_text() as file:
        for number, line in enumerate(file):
            try:
                values = list(_decode(line, number))
            except AnchorlensError:  # The value may go on over the next lines.
                values = list(_decode(line + file.read(), number))
            yield from values


_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")


def _decode(text: str, lines_before: int) -> Iterator[Any]:
    position = 0
    while start := _NEXT_VALUE.search(text, position):
        try:
            value, position = _DECODER.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            line = lines_before + error.lineno
            raise AnchorlensError(f"Line {line} is not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise AnchorlensError("Its JSON is nested too deeply to be questions.") from None
        yield value
