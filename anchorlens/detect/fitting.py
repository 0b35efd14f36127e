"""From a model and its data sets to a fitted `Scorer`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from anchorlens import qa
from anchorlens.detect.answering import (
    AnswersAndArrays,
    answer_in_chunks,
    concat_on_disk,
    question_table,
)
from anchorlens.detect.evidence import Evidence
from anchorlens.detect.scorer import Scorer
from anchorlens.errors import AnchorlensError
from anchorlens.pathways import split_by_subject
from anchorlens.pathways.tables import usable
from anchorlens.qa.loading.sources import name_sources
from anchorlens.tokens.templates import CONTEXT

# A fit asks this many built-in questions, unless the user's usable rows are as many. More of them
# add little, and beside that many labels they add nothing.
BUILT_IN_ROWS = 256
# The names of the user's data sets are text, so none can be this.
_BUILT_IN = -1


def fit_scorer(
    model: Any,
    data: Any,
    prompt: qa.Prompt,
    judge: "qa.Judge | None",
    seed: int,
    built_in: int | None,
) -> tuple[Scorer, dict[str, int]]:
    """The scorer for `Detector.fit`, and how many rows were left out for each reason."""
    sources = {} if data is None else name_sources(data)
    if data is not None and not sources:
        raise AnchorlensError("There are no data sets. Leave out `data` to fit without any.")
    if not sources and built_in == 0:
        raise AnchorlensError("Without `data`, a fit needs built-in questions, so built_in > 0.")
    # Every source is read before any is answered, so that a bad one is refused at once.
    tables = {name: question_table(qa.load(source)) for name, source in sources.items()}
    excluded: Counter[str] = Counter()

    def answer(name: str | int, rows: pd.DataFrame) -> Iterator[AnswersAndArrays]:
        prefix = "built-in question: " if name == _BUILT_IN else ""
        for table, arrays in answer_in_chunks(model, rows, prompt, judge):
            excluded.update(prefix + reason for reason in table["excluded"].dropna())
            yield table.assign(dataset=name), arrays

    def chunks() -> Iterator[AnswersAndArrays]:
        for name, rows in tables.items():
            yield from answer(name, rows)
        n_usable = sum(map(len, tables.values())) - excluded.total()
        # Built-in questions must not hide that nothing was learnt from the user's.
        if tables and not n_usable:
            return
        limit = built_in
        if limit is None:
            wanted = not tables or (n_usable < BUILT_IN_ROWS and _can_add(tables.values(), prompt))
            limit = BUILT_IN_ROWS if wanted else 0
        if limit:
            yield from answer(_BUILT_IN, qa.load(qa.DEFAULT_SOURCE, limit=limit).to_pandas())

    with TemporaryDirectory() as folder:
        table, arrays = concat_on_disk(chunks(), Path(folder))
        if (kept := usable(table)).empty:
            raise AnchorlensError(f"No row can be used to fit a detector: {dict(excluded)}.")
        evidence = Evidence(pooled(kept).assign(split="train"), arrays)
        is_built_in = (kept["dataset"] == _BUILT_IN).to_numpy()
        return Scorer.fit(evidence.blind(seed), is_built_in), dict(excluded)


def _can_add(tables: Iterable[pd.DataFrame], prompt: qa.Prompt) -> bool:
    """Whether built-in questions may join the user's.

    They have no passages, so a prompt that needs one cannot ask them. And if the user's questions
    include any of them, then the rows that the user has held out are likely to be among them too.
    """
    built_in = qa.load(qa.DEFAULT_SOURCE)["question"][:]
    shared = any(table["question"].isin(built_in).any() for table in tables)
    return CONTEXT not in prompt.template.text and not shared


def pooled(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of several data sets as those of one, grouped by subject across them."""
    if "subject_id" in table:
        # Identifiers of subjects mean nothing outside their own data set.
        own = table["dataset"].astype("string") + "/" + table["subject_id"].astype("string")
        table = table.assign(subject_id=own)
    return table.assign(dataset="", group=split_by_subject(table)["group"])
