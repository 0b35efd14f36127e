"""A table whose rows are read one at a time, so that a large source need not fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import Any

import pandas as pd

from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading.cells import Row, is_blank, is_filled

#: Rows of cells, each with the number of the line on which it starts.
NumberedRows = Iterator[tuple[int, list[Any]]]
#: The role of a column is decided from its name and this many of its first cells.
HEAD_ROWS = 200
#: Arrow data is turned into Python values this many rows at a time, to bound the memory.
BATCH_ROWS = 256


@dataclass(frozen=True)
class RawTable:
    """A source's own columns and cells. Iterating reads the source again, and skips blank rows.

    Attributes:
        names: The columns.
        read: Gives the rows, each with a cell for every name.
        class_names: What the numbers stand for, in the `ClassLabel` columns of a `Dataset`.
    """

    names: Sequence[str]
    read: Callable[[], Iterable[Row]]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Row]:
        return (row for row in self.read() if not all(map(is_blank, row.values())))

    @cached_property
    def head(self) -> list[Row]:
        """The first rows."""
        return list(islice(self, HEAD_ROWS))

    def first_cells(self, name: str) -> list[Any]:
        """A column's cells in the first rows, without the empty ones."""
        return [row[name] for row in self.head if is_filled(row[name])]


def _unique_names(names: Iterable[Any]) -> list[str]:
    """Column names, with spaces after a repeated one. It is refused only if it gets a role."""
    found: dict[str, None] = {}
    for position, name in enumerate(map(str, names)):
        found[name + " " * position if name in found else name] = None
    return list(found)


def table_under_header(read: Callable[[], NumberedRows], remedy: str) -> RawTable:
    """The table whose header is the first row. `remedy` is advice for a row that is too long."""
    header = stripped(next(read(), (0, []))[1])
    positions = [i for i, name in enumerate(header) if name]
    if not positions:
        return RawTable([], list)
    columns = dict(zip(_unique_names(filter(None, header)), positions, strict=True))
    first, width = positions[0], positions[-1] + 1

    def rows() -> Iterator[Row]:
        for line, cells in read():
            if not all(map(is_blank, cells[width:])):
                raise AnchorlensError(
                    f"Line {line} has more cells than the header ({', '.join(header[:width])}). "
                    f"{remedy}."
                )
            cells = cells[:width] + [""] * (width - len(cells))
            # Files that were joined repeat the header, and a copied table may keep its code fence.
            is_header = header[first] in str(cells[first]) and stripped(cells) == header[:width]
            if not is_header and cells[0] != "```":
                yield {name: cells[i] for name, i in columns.items()}

    return RawTable(list(columns), rows)


def stripped(cells: Iterable[Any]) -> list[str]:
    """Cells as they would be names, without padding, quotes or a byte-order mark."""
    return [str(cell).strip(' \t\n\xa0"\ufeff') for cell in cells]


def frame_table(frame: pd.DataFrame) -> RawTable:
    """The rows of a `DataFrame`."""
    names, rows = _unique_names(frame.columns), partial(frame.itertuples, index=False, name=None)
    return RawTable(names, lambda: (dict(zip(names, cells, strict=True)) for cells in rows()))


def dataset_table(dataset: Any) -> RawTable:
    """The rows of a `Dataset`. Images and audio in it are not decoded."""
    classes = {name: f.names for name, f in dataset.features.items() if hasattr(f, "names")}
    batches = dataset.with_format("arrow").iter
    return RawTable(dataset.column_names, partial(arrow_rows, batches), classes)


def arrow_rows(batches: Callable[[int], Iterable[Any]]) -> Iterator[Row]:
    """The rows of Arrow data. `batches` gives it in batches of a given size."""
    return (row for batch in batches(BATCH_ROWS) for row in batch.to_pylist())
