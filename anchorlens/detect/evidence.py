"""What detectors are fitted on: graded rows and their activations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens.errors import AnchorlensError
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.pathways.analysis import Probed
from anchorlens.pathways.tables import check_examples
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
        check_examples(self.table, "question", *_VISIBLE)
        if (self.table.groupby("group")["split"].nunique() > 1).any():
            raise AnchorlensError("Train and test share a group. Use pathways.split_by_subject.")
        require_same_rows(self.table, self.arrays)

    @property
    def test(self) -> Bool[np.ndarray, " example"]:
        """The rows that nothing is fitted on."""
        return (self.table["split"] != "train").to_numpy()

    def blind(self, seed: int = 0) -> Probed:
        """What a method is given: every row's inputs, and the labels of train alone."""
        known = self.table["correct"].to_numpy(bool) & ~self.test
        table = self.table[list(_VISIBLE)].assign(correct=known)
        return Probed(table, self.arrays, DEFAULT_POSITION, seed)


def require_same_rows(table: pd.DataFrame, arrays: Mapping[str, Stored]) -> None:
    """Refuse activations that do not have a row for each row of the table."""
    if not isinstance(arrays, Mapping):
        raise AnchorlensError("arrays is a dict of activations by name. See detect.collect.")
    for name, array in arrays.items():
        if array.shape[0] != len(table):
            raise AnchorlensError(
                f"The table has {len(table)} rows, but {name!r} has {array.shape[0]}."
            )


def one_layer(activations: Stored, layer: int) -> Float[Tensor, "example 1 d"]:
    """One layer of stored activations, in memory."""
    rows = np.arange(activations.shape[0])
    return in_memory(activations[rows, layer : layer + 1])


def in_memory(values: Any) -> Float[Tensor, "*shape"]:
    """Part of some stored activations, in fp32 on the CPU, where detectors are fitted."""
    return torch.as_tensor(values).detach().to("cpu", torch.float32)
