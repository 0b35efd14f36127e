"""A table whose rows are read one at a time, so that a large source need not fit in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import pandas as pd
import pyarrow as pa

from anchorlens.qa.loading.cells import Row, is_blank, is_filled

#: The role of a column is decided from its name and this many of its first cells.
HEAD_ROWS = 200
BATCH_ROWS = 256


@dataclass(frozen=True)
class Table:
    """Named columns. Iterating reads the source again and gives each row that holds anything.

    Attributes:
        names: The columns.
        read: Gives the cells of each row, in the order of `names`.
        class_names: What the numbers stand for, in columns that a `Dataset` keeps as classes.
    """

    names: Sequence[str]
    read: Callable[[], Iterable[Sequence[Any]]]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Row]:
        for cells in self.read():
            if not all(map(is_blank, cells)):
                yield dict(zip(self.names, cells, strict=True))

    @cached_property
    def head(self) -> list[Row]:
        """The first rows."""
        return list(islice(self, HEAD_ROWS))

    def first_cells(self, name: str) -> list[Any]:
        """A column's cells in the first rows, without the empty ones."""
        return [row[name] for row in self.head if is_filled(row[name])]


def distinct(names: Iterable[Any]) -> list[str]:
    """Column names in which a repeated one is padded, so that it is refused if it is needed."""
    found: dict[str, None] = {}
    for position, name in enumerate(map(str, names)):
        found[name + " " * position if name in found else name] = None
    return list(found)


def frame_table(frame: pd.DataFrame) -> Table:
    """The rows of a `DataFrame`."""
    return Table(distinct(frame.columns), lambda: frame.itertuples(index=False, name=None))


def dataset_table(dataset: Any) -> Table:
    """The rows of a `Dataset`. Images and audio in it are not decoded."""
    classes = {name: f.names for name, f in dataset.features.items() if hasattr(f, "names")}
    arrow = dataset.with_format("arrow")
    return Table(dataset.column_names, lambda: arrow_rows(arrow.iter(BATCH_ROWS)), classes)


def arrow_rows(batches: Iterable[pa.Table | pa.RecordBatch]) -> Iterator[Sequence[Any]]:
    """The cells of each row in some batches."""
    for batch in batches:
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
