"""Which scores a detector withholds, because they would not hold for the whole response.

A withheld row is excluded like any other, so it is never answered. `abstention` keeps its bound
if the held-out rows lose the same scores as new rows do, so both go through `withheld`.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Bool
from numpy.typing import ArrayLike

from anchorlens.detect.scorer import Scorer
from anchorlens.probes import Stored
from anchorlens.qa.annotation import to_rows
from anchorlens.qa.coverage import rules
from anchorlens.qa.responses import passage

UNFAMILIAR = "unlike the questions of the fit"
# A further claim can only make a response less likely to be right. Below this score, the response
# is probably wrong whatever else it says, and the score is kept to say so.
PROBABLY_WRONG = 0.25


def unfamiliar(
    scorer: Scorer, rows: pd.DataFrame, found: Mapping[str, Stored]
) -> Bool[np.ndarray, " example"]:
    """Whether each row is unlike those of the fit. `found` has its activations or sketches."""
    if scorer.familiarity is None:
        return np.zeros(len(rows), bool)
    return (scorer.familiarity.distance(found) > scorer.familiarity.cut).numpy()


def withheld(rows: pd.DataFrame, scores: ArrayLike, unfamiliar: ArrayLike | None) -> pd.Series:
    """For usable rows of `qa.Answers.table`, the reason to withhold each one's score, or None."""
    # A run that was saved with a detector of format 1 marks no row as unfamiliar.
    far = (
        np.zeros(len(rows)) if unfamiliar is None else np.nan_to_num(np.asarray(unfamiliar, float))
    )
    texts, reasons = to_rows(rows.filter(["question", "context", "response", "answer_span"])), []
    for row, score, is_far in zip(texts, np.asarray(scores), far, strict=True):
        start, end = row["answer_span"]
        reason = rules.uncovered(row["question"], row["response"], (start, end), passage(row))
        if reason == rules.FURTHER_CLAIM and score < PROBABLY_WRONG and not is_far:
            reason = None
        reasons.append(reason or (UNFAMILIAR if is_far else None))
    return pd.Series(reasons, rows.index, object)


def withheld_in_run(examples: pd.DataFrame, scores: pd.DataFrame) -> pd.Series:
    """`withheld` by id, for one method's lines of a run's `scores` on one data set."""
    rows = examples.set_index("id").loc[scores["id"]]
    return withheld(rows, scores["score"], scores.get("unfamiliar"))


def without_verdicts(rows: pd.DataFrame) -> pd.DataFrame:
    """A table that may have been scored before, without the reasons that `withheld` gave then."""
    if "excluded" not in rows:
        return rows
    excluded = rows["excluded"].astype(object)
    return rows.assign(excluded=excluded.mask(excluded.isin([*rules.REASONS, UNFAMILIAR])))
