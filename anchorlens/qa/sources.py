"""Where questions come from: the built-in set, the hub, a file, or a table in memory."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import datasets
import numpy as np
import pandas as pd

from anchorlens.errors import AnchorlensError
from anchorlens.qa.columns import Named, match_columns, rate_header
from anchorlens.qa.files import SUFFIXES, Table, read_table
from anchorlens.qa.rows import to_dataset
from anchorlens.qa.words import find_phrase

Source: TypeAlias = str | os.PathLike[str] | datasets.Dataset | pd.DataFrame

ATLAS = Path(__file__).parent / "data" / "atlas.tsv"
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


def load(
    source: Source,
    *,
    columns: Mapping[str, str | None] | None = None,
    limit: int | None = None,
    seed: int = 0,
    need_answers: bool = True,
) -> datasets.Dataset:
    """Load questions into one schema. A row that cannot be used stays, with the reason why.

    Args:
        source: `atlas`, `popqa`, `triviaqa`, `hotpotqa` or `nq`; a CSV, TSV, JSON, JSON Lines or
            Parquet file; a hub data set as `owner/name[:config[:split]]`; a `Dataset` or a
            `DataFrame`.
        columns: Columns with unusual names, as in `{"question": "Frage"}`. `None` in place of a
            name ignores a column that would be recognised.
        limit: Take a random sample of this size. A larger sample starts with the smaller one.
        seed: Of that sample.
        need_answers: Whether the rows must have gold answers or labels.

    Returns:
        `id`, `question`, `aliases` and `excluded`, and those that the source has of `subject`,
        `relation`, `subject_id`, `popularity`, `response`, `correct`, `subject_spans`,
        `exact_question_spans` and `answer_span`.
    """
    if limit is not None and limit < 1:
        raise AnchorlensError(f"The limit must be at least 1, not {limit}.")
    named = columns or {}
    try:
        table = _read(source, named)
        found = match_columns(table, named, need_answers)
        if "subject" in found and "subject" not in named and _is_topic(table, found):
            del found["subject"]
        return to_dataset(table, found, partial(_sample, limit=limit, seed=seed), need_answers)
    except AnchorlensError as error:
        where = source if isinstance(source, str | os.PathLike) else type(source).__name__
        raise AnchorlensError(f"{where}: {error}") from None


def dataset_name(source: Source) -> str:
    """A short name for a source, as tables and legends show it."""
    if not isinstance(source, str | os.PathLike):
        return getattr(getattr(source, "info", None), "dataset_name", None) or "data"
    path = Path(source)
    return path.stem if path.suffix.lower() in SUFFIXES else path.name.strip(":").replace(":", "-")


def _sample(count: int, limit: int | None, seed: int) -> list[int]:
    if limit is None:
        return list(range(count))
    # NumPy promises that this generator's stream never changes, so neither does the sample.
    return np.random.RandomState(seed % 2**32).permutation(count)[:limit].tolist()


def _is_topic(table: Table, found: dict[str, list[str]]) -> bool:
    """Whether "subject" means a school subject here, rather than words of the question."""
    subjects, questions = (table[found[role][0]][:200] for role in ("subject", "question"))
    pairs = [(q, s) for q, s in zip(questions, subjects, strict=True) if isinstance(s, str) and s]
    return 4 * sum(bool(find_phrase(str(q), s)) for q, s in pairs) < len(pairs)


def _read(source: Any, named: Named) -> Table:
    if isinstance(source, pd.DataFrame):
        return {str(name): column.tolist() for name, column in source.items()}
    if isinstance(source, datasets.DatasetDict):
        source = source[next((split for split in _SPLITS if split in source), next(iter(source)))]
    if isinstance(source, datasets.Dataset):
        return {name: source.with_format(None)[name] for name in source.column_names}
    if not isinstance(source, str | os.PathLike):
        raise AnchorlensError("Give a name, a file, a Dataset or a DataFrame.")
    name = os.fspath(source)
    path = ATLAS if name.lower() == DEFAULT_SOURCE else Path(name).expanduser()
    if path.is_file():
        return read_table(path, partial(rate_header, named=named))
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
