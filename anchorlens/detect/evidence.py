"""What detectors are fitted on: graded rows and their activations."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool

from anchorlens.errors import AnchorlensError
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.pathways.probing import ProbeData
from anchorlens.pathways.tables import check_examples
from anchorlens.probes import Stored

CONFIDENCE_COLUMNS = ["token_logits", "token_log_probs", "response_log_probs"]
# The only columns that a fit sees. Gold answers are not among them.
_FIT_COLUMNS = ["response", *CONFIDENCE_COLUMNS, "group", "split"]


@dataclass(frozen=True)
class Evidence:
    """One data set's graded rows with their activations. Detectors are fitted and tested on it.

    Attributes:
        table: The rows of `qa.Answers.table` that are not excluded, with the further columns
            `id`, `dataset`, `group` and `split`.
        arrays: The result of `collect`, with a row for each row of `table`. The arrays may stay on
            disk.

    Raises:
        AnchorlensError: If a column or a grade is missing, train and test share a group, or an
            array has another number of rows.

    Example:
        >>> rows = al.load_study("runs/example").examples.query("excluded.isna()")
        >>> answers = al.qa.answer(model, rows.groupby(["split", "correct"]).head(4))
        >>> arrays = al.detect.collect(model, answers.batch)
        >>> evidence = al.detect.Evidence(answers.table, arrays)
        >>> bool(evidence.blind().correct[evidence.test].any())  # A fit sees no test label.
        False
    """

    table: pd.DataFrame
    arrays: Mapping[str, Stored]

    def __post_init__(self) -> None:
        check_examples(self.table, "question", *_FIT_COLUMNS)
        if (self.table.groupby("group")["split"].nunique() > 1).any():
            raise AnchorlensError("Train and test share a group. Use pathways.split_by_subject.")
        require_same_rows(self.table, self.arrays)

    @property
    def test(self) -> Bool[np.ndarray, " example"]:
        """A mask of the test rows, which nothing is fitted on."""
        return (self.table["split"] != "train").to_numpy()

    def blind(self, seed: int = 0) -> ProbeData:
        """Returns the data for a fit, such as `Scorer.fit`, with the test rows' labels hidden.

        `seed` assigns the train rows to cross-validation folds.
        """
        train_labels = self.table["correct"].to_numpy(bool) & ~self.test
        table = self.table[_FIT_COLUMNS].assign(correct=train_labels)
        return ProbeData(table, self.arrays, DEFAULT_POSITION, seed)


def require_same_rows(table: pd.DataFrame, arrays: Mapping[str, Stored]) -> None:
    """Refuse activations that do not have a row for each row of the table."""
    if not isinstance(arrays, Mapping):
        raise AnchorlensError("arrays is a dict of activations by name. See detect.collect.")
    for name, array in arrays.items():
        if array.shape[0] != len(table):
            raise AnchorlensError(
                f"The table has {len(table)} rows, but {name!r} has {array.shape[0]}."
            )
