"""Reads the fields of examples from a table, without importing the table's library."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from anchorlens.errors import AnchorlensError

# A float holds every whole number below this exactly.
_LARGEST_WHOLE = 2**53


def is_table(given: Any) -> bool:
    """Whether it is a DataFrame, an Arrow table or a `datasets.Dataset`."""
    has_columns = hasattr(given, "columns") or hasattr(given, "column_names")
    return has_columns and not isinstance(given, Mapping)


def table_rows(table: Any, fields: Sequence[str]) -> list[dict[str, Any]]:
    """For each row in order, its cells in the columns named as `fields`, less the empty ones.

    The first field must have a column.
    """
    names = list(table.column_names if hasattr(table, "column_names") else table.columns)
    columns = {}
    for field in fields:
        found = [n for n in names if re.sub(r"[\s-]+", "_", str(n).strip().lower()) == field]
        if len(found) > 1:
            raise AnchorlensError(f"The columns {found} could each be the {field}. Keep just one.")
        if found:
            column = table[found[0]]
            columns[field] = column.to_pylist() if hasattr(column, "to_pylist") else list(column)
    if fields[0] not in columns:
        raise AnchorlensError(
            f"The table has no column {fields[0]!r}, only {names!r:.200}. Name its columns as the "
            f"fields of Example: {', '.join(fields)}."
        )
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [{name: _value(cell) for name, cell in row.items() if _filled(cell)} for row in rows]


def _filled(cell: Any) -> bool:
    if isinstance(cell := _plain(cell), str | list | tuple):
        return bool(cell.strip() if isinstance(cell, str) else cell)
    return cell is not None and type(cell).__name__ != "NAType" and cell == cell


def _value(cell: Any) -> Any:
    """A column of years is read as numbers, and as floats if it has a gap. They were text."""
    whole = type(cell := _plain(cell)) is float and cell.is_integer() and abs(cell) < _LARGEST_WHOLE
    return str(int(cell)) if whole or type(cell) is int else cell


def _plain(cell: Any) -> Any:
    """A cell with Python's lists and numbers in place of numpy's, which Parquet files give."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return [_plain(part) for part in cell] if isinstance(cell, list) else cell
