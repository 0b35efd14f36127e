"""Where questions come from: the built-in set, the hub, a file, or a table in memory."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import pandas as pd

from anchorlens.arguments import flag, integer
from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading.choices import NOTATIONS
from anchorlens.qa.loading.columns import NamedColumns, match_columns, unused_columns
from anchorlens.qa.loading.files import READ_ERRORS, SUFFIXES, WORKBOOKS, read_file
from anchorlens.qa.loading.golds import GoldReader
from anchorlens.qa.loading.records import records_table, unnested
from anchorlens.qa.loading.rows import to_dataset
from anchorlens.qa.loading.tables import RawTable, dataset_table, frame_table

DataSource: TypeAlias = (
    str | os.PathLike[str] | datasets.Dataset | pd.DataFrame | Sequence[Mapping[str, Any]]
)

ATLAS = Path(__file__).parent / "data" / "atlas.tsv"
#: Short names for hub data sets, each as `owner/name:config:split`.
HUB = {
    "popqa": "akariasai/PopQA::test",
    "triviaqa": "mandarjoshi/trivia_qa:unfiltered.nocontext:validation",
    "hotpotqa": "hotpotqa/hotpot_qa:distractor:validation",
    "nq": "google-research-datasets/nq_open::validation",
}
DEFAULT_SOURCE = "atlas"
SOURCES = (DEFAULT_SOURCE, *HUB)
# Test splits come after validation because their answers are often withheld.
_SPLITS = ("validation", "dev", "test", "train")
# A loaded `Dataset` keeps the roles of its source's columns in its description, after this prefix.
_ROLES_PREFIX = "Columns by role: "


def load(
    source: DataSource,
    *,
    columns: NamedColumns | None = None,
    limit: int | None = None,
    seed: int = 0,
    need_answers: bool = True,
) -> datasets.Dataset:
    """Load questions into one schema. A row that cannot be used stays, with a reason.

    Args:
        source: A built-in name (`atlas`, `popqa`, `triviaqa`, `hotpotqa` or `nq`), a hub data set
            as `owner/name[:config[:split]]`, a `Dataset`, a `DataFrame`, a list of dicts, or a
            file. A file is CSV, TSV, JSON, JSON Lines, Parquet or a workbook, and
            `book.xlsx:Sheet` names a sheet.
        columns: The columns that have unusual names, by role, as in `{"question": "Frage"}`. `None`
            in place of a name ignores a column that would be recognised. `answer`, `options` and
            `distractors` may have a list of names. `{"context": "context"}` adds the passages of
            `hotpotqa`.
        limit: Take a random sample of this size. A larger sample starts with the smaller one.
        seed: The seed of that sample.
        need_answers: Whether the rows must have gold answers or labels.

    Returns:
        A `Dataset` with the columns `id`, `question`, `aliases` (the gold answers) and `excluded`
        (a reason, or null). If the source has them, it also has `options`, `context`, `subject`,
        `relation`, `subject_id`, `popularity`, `response`, `correct`, `subject_spans`,
        `exact_question_spans` and `answer_span`. A multiple-choice `question` ends with a line for
        each option, and its `aliases` hold the right option's text.

    Raises:
        AnchorlensError: If the source cannot be read, lacks a needed column, or can be read in two
            ways. The message names the cause and a remedy.

    Example:
        >>> quiz = [{"question": "Which is liquid?", "choices": ["Iron", "Mercury"], "answer": 1}]
        >>> row = al.qa.load(quiz)[0]
        >>> row["question"].splitlines(), row["aliases"]
        (['Which is liquid?', 'A. Iron', 'B. Mercury'], ['Mercury'])
    """
    limit = None if limit is None else integer(limit, "The limit", least=1)
    seed, need_answers = integer(seed, "seed"), flag(need_answers, "need_answers")
    named = dict(columns or {})
    if isinstance(source, str) and source.lower() == "hotpotqa":
        named.setdefault("context", None)  # The paper asks these questions closed-book.
    where = source if isinstance(source, str | os.PathLike) else type(source).__name__
    try:
        table = unnested(_read(source, named))
        if not table.head:
            raise AnchorlensError("It has no rows.")
        roles = match_columns(table, named, need_answers)
        golds = GoldReader(table, roles, next((role for role in named if role in NOTATIONS), None))
        rows = to_dataset(table, roles, golds, limit, seed, need_answers)
    except AnchorlensError as error:
        raise AnchorlensError(f"{where}: {error}") from None
    except READ_ERRORS as error:
        raise AnchorlensError(f"{where}: It cannot be read: {error}") from None
    if unused := unused_columns(table, roles):
        roles["unused"] = unused
    rows.info.description = _ROLES_PREFIX + json.dumps(roles)
    return rows


def columns_used(rows: datasets.Dataset) -> dict[str, list[str]]:
    """Tell which column of a source played which role.

    Args:
        rows: A `Dataset` that `load` returned.

    Returns:
        The source's column names by role, with the roles named as in `load`'s `columns`. Any
        other columns are listed last, under `unused`.

    Raises:
        AnchorlensError: If `rows` did not come from `load`.

    Example:
        >>> rows = al.qa.load([{"Query": "Capital of Peru?", "Gold": "Lima", "Level": "easy"}])
        >>> al.qa.columns_used(rows)
        {'question': ['Query'], 'answer': ['Gold'], 'unused': ['Level']}
    """
    description = getattr(getattr(rows, "info", None), "description", "")
    if not description.startswith(_ROLES_PREFIX):
        raise AnchorlensError("Only a Dataset that qa.load returned knows the columns it used.")
    return json.loads(description.removeprefix(_ROLES_PREFIX))


def dataset_name(source: DataSource) -> str:
    """Returns a short name for a `source` of `load`, as tables and legends show it.

    Example:
        >>> al.qa.dataset_name("data/my_quiz.csv"), al.qa.dataset_name("allenai/ai2_arc:ARC-Easy")
        ('my_quiz', 'ai2_arc-ARC-Easy')
    """
    if not isinstance(source, str | os.PathLike):
        return getattr(getattr(source, "info", None), "dataset_name", None) or "data"
    path = Path(source)
    return path.stem if path.suffix.lower() in SUFFIXES else path.name.strip(":").replace(":", "-")


def name_sources(data: Any) -> dict[str, Any]:
    """The sources by name, from one source, a list of them, or a dict that already names them."""
    # A DatasetDict is a dict too, but it holds the splits of one source.
    if type(data) is dict:
        return {str(name): source for name, source in data.items()}
    named: dict[str, Any] = {}
    # A list of dicts is the rows of one source.
    several = isinstance(data, list | tuple) and not any(type(row) is dict for row in data)
    for source in data if several else [data]:
        if isinstance(source, str) and source in [s for s in named.values() if isinstance(s, str)]:
            raise AnchorlensError(f"{source} is given twice as data. Give it once.")
        stem = dataset_name(source)
        names = (stem if n == 1 else f"{stem}-{n}" for n in count(1))
        named[next(name for name in names if name not in named)] = source
    return named


def _read(source: Any, named: NamedColumns) -> RawTable:
    if isinstance(source, pd.DataFrame):
        return frame_table(source)
    if isinstance(source, datasets.DatasetDict):
        source = source[next((split for split in _SPLITS if split in source), next(iter(source)))]
    if isinstance(source, datasets.Dataset):
        return dataset_table(source)
    if isinstance(source, list | tuple):
        return records_table(lambda: source)
    if not isinstance(source, str | os.PathLike):
        raise AnchorlensError("Give a name, a file, a Dataset, a DataFrame or a list of dicts.")
    name, sheet = os.fspath(source), None
    if Path(name.rpartition(":")[0]).suffix.lower() in WORKBOOKS:
        name, _, sheet = name.rpartition(":")
    path = ATLAS if name.lower() == DEFAULT_SOURCE else Path(name).expanduser()
    if path.is_file():
        return read_file(path, named, sheet)
    return _read(_download(HUB.get(name.lower(), name)), named)


def _download(spec: str) -> datasets.Dataset | datasets.DatasetDict:
    name, config, split, *_ = [*spec.split(":"), "", ""]
    path = Path(name)
    is_id = len(path.parts) == 2 and name[0].isalnum() and path.suffix.lower() not in SUFFIXES
    if not is_id and not path.is_dir():
        raise AnchorlensError(
            "There is no such file. "
            f"Give a path, a hub id (owner/name) or one of {', '.join(SOURCES)}."
        )
    try:
        return datasets.load_dataset(name, config or None, split=split or None)
    # The hub client, its HTTP library and the builders share no error class.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise AnchorlensError(
            f"It is not a file, and the Hugging Face hub did not give {name} ({cause}). "
            "Check the name and the connection, or give a local copy."
        ) from error
