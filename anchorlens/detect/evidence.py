"""What detectors are fitted on: graded rows and their activations."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens.errors import AnchorlensError
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.pathways.analysis import Probed
from anchorlens.probes import Stored

# The only columns that a fit sees. Gold answers are not among them.
_VISIBLE = ("response", "token_logits", "token_log_probs", "response_log_probs", "group", "split")


@dataclass(frozen=True)
class Evidence:
    """One data set's rows that are not excluded, with their activations.

    Attributes:
        table: Rows of `qa.Answers.table`, with `id`, `dataset`, `group` and `split`.
        arrays: The result of `collect`, row for row. The arrays may stay on disk.
    """

    table: pd.DataFrame
    arrays: Mapping[str, Stored]

    def __post_init__(self) -> None:
        if missing := [
            c for c in ("id", "dataset", "question", "correct", *_VISIBLE) if c not in self.table
        ]:
            raise AnchorlensError(f"The table lacks the columns {', '.join(missing)}.")
        if self.table["correct"].isna().any():
            raise AnchorlensError("Every row must be graded. Leave out the excluded rows.")
        if (self.table.groupby("group")["split"].nunique() > 1).any():
            raise AnchorlensError("Train and test share a group. Use pathways.split_by_subject.")
        for name, array in self.arrays.items():
            if array.shape[0] != len(self.table):
                raise AnchorlensError(
                    f"The table has {len(self.table)} rows, but {name!r} has {array.shape[0]}."
                )

    @property
    def test(self) -> Bool[np.ndarray, " example"]:
        """The rows that nothing is fitted on."""
        return (self.table["split"] != "train").to_numpy()

    def blind(self, seed: int = 0) -> Probed:
        """What a method is given: every row's inputs, and the labels of train alone."""
        known = self.table["correct"].to_numpy(bool) & ~self.test
        table = self.table[list(_VISIBLE)].assign(correct=known)
        return Probed(table, self.arrays, DEFAULT_POSITION, seed)


def one_layer(activations: Stored, layer: int) -> Float[Tensor, "example 1 d"]:
    """One layer of stored activations, in memory."""
    rows = np.arange(activations.shape[0])
    return torch.as_tensor(activations[rows, layer : layer + 1]).float()
