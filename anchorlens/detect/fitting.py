"""From a model and its data sets to a fitted `Scorer`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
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

# How many of the built-in questions a fit asks.
BUILT_IN_ROWS = 512


def fit_scorer(
    model: Any, data: Any, prompt: qa.Prompt, judge: "qa.Judge | None", seed: int
) -> tuple[Scorer, dict[str, int]]:
    """The scorer for `Detector.fit`, and how many rows were left out for each reason."""
    if built_in := data is None:
        data = qa.load(qa.DEFAULT_SOURCE, limit=BUILT_IN_ROWS)
    # Every source is read before any is answered, so that a bad one is refused at once.
    tables = {name: question_table(qa.load(source)) for name, source in name_sources(data).items()}
    if not tables:
        raise AnchorlensError("There are no data sets. Leave out `data` to fit without any.")

    def chunks() -> Iterator[AnswersAndArrays]:
        for name, rows in tables.items():
            for table, arrays in answer_in_chunks(model, rows, prompt, judge):
                yield table.assign(dataset=name), arrays

    with TemporaryDirectory() as folder:
        table, arrays = concat_on_disk(chunks(), Path(folder))
        excluded, kept = dict(Counter(table["excluded"].dropna())), usable(table)
        if kept.empty:
            raise AnchorlensError(f"No row can be used to fit a detector: {excluded}.")
        scorer = Scorer.fit(Evidence(pooled(kept), arrays).blind(seed))
    # A detector without data is for any factual question, and most are unlike the built-in ones.
    return replace(scorer, familiarity=None) if built_in else scorer, excluded


def pooled(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of several data sets as the train rows of one, grouped by subject across them."""
    if "subject_id" in table:
        # Identifiers of subjects mean nothing outside their own data set.
        table = table.assign(subject_id=table["dataset"] + table["subject_id"].astype("string"))
    return table.assign(dataset="", group=split_by_subject(table)["group"], split="train")
