"""Reading activations that are spread over the shards, without holding them all in memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from safetensors import safe_open
from torch import Tensor


class DiskArray:
    """The tensors called `name` in several safetensors files, joined along their first axis.

    Its shape is `[example, layer, d_model]`. Index it with `[rows]` or `[rows, layers]` to read
    that part from disk as an fp32 tensor.
    """

    def __init__(self, name: str, files: Sequence[Path]) -> None:
        self._name, self._files = name, files
        shapes = [self._shape_in(file) for file in files]
        self._first_rows = np.cumsum([0, *(shape[0] for shape in shapes)])
        self.shape = (int(self._first_rows[-1]), *shapes[0][1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Float[Tensor, "example ..."]:
        rows, layers = index if isinstance(index, tuple) else (index, slice(None))
        rows = np.arange(len(self))[rows if isinstance(rows, slice) else np.asarray(rows)]
        row_shape = torch.empty(self.shape[1:], device="meta")[layers].shape
        out = torch.empty(len(rows), *row_shape)
        shard_of_row = np.searchsorted(self._first_rows, rows, side="right") - 1
        for shard in np.unique(shard_of_row):
            here = np.flatnonzero(shard_of_row == shard)
            # The file is memory-mapped. Closing it after each read releases its pages.
            with safe_open(self._files[shard], "pt") as file:
                part = file.get_tensor(self._name)[:, layers]
                out[here] = part[rows[here] - self._first_rows[shard]].float()
        return out

    def _shape_in(self, path: Path) -> list[int]:
        with safe_open(path, "pt") as file:
            return file.get_slice(self._name).get_shape()
