"""Tells whether a row is far from every row that a detector was fitted on.

1. Take the MLP output of one middle layer, at the subject's and at the exact answer's last token.
2. Sketch it: scale each feature to unit variance, and project on fixed random directions. That is
   linear, so the pass in which the model answers can compute it.
3. A row's distance is one minus its cosine with the nearest train row, averaged over the tokens.
4. The cut comes from the train rows' own distances, each to the rows of other subjects.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from anchorlens.detect.features import get_array
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.pathways.probing import ProbeData
from anchorlens.probes.stored import Stored, one_layer

# These tokens, this share of the depth and this many directions best told arithmetic, code and
# opinions from PopQA with SmolLM2-360M, while they let reworded questions through.
NAMES = ("mlp_out/subject", DEFAULT_POSITION)
DEPTH, DIRECTIONS = 0.45, 256
# The share of rows like the train rows that may lie beyond the cut.
FALSE_ALARMS = 0.005
# One new subject in n + 1 lies beyond the farthest of n, which is too many below this number.
MIN_SUBJECTS = 50
# A detector keeps a sample of at most this many train rows, which take 4 MB.
MAX_ROWS = 4096


def sketch_name(name: str) -> str:
    """The name under which a sketch can take the place of the activations `name`."""
    return f"sketch/{name}"


@dataclass(frozen=True, eq=False)
class Familiarity:
    """The train rows' sketches, and how far from them a familiar row may be.

    Attributes:
        layer: The layer that is read.
        directions: What turns its activations into a sketch.
        rows: The train rows' sketches, of unit length and side by side for the two tokens.
        cut: The greatest distance of a familiar row.
    """

    layer: int
    directions: Float[Tensor, "d_model direction"]
    rows: Float[Tensor, "row feature"]
    cut: float

    @classmethod
    def fit(cls, data: ProbeData) -> "Familiarity | None":
        """Fit on the train rows of `data`, unless they have too few subjects to set a cut."""
        generator = torch.Generator().manual_seed(data.seed)
        train = np.flatnonzero(data.train)
        train = train[torch.randperm(len(train), generator=generator)[:MAX_ROWS].numpy()]
        subjects = torch.tensor(pd.factorize(data.examples["group"].iloc[train])[0])
        if len(subjects.unique()) < MIN_SUBJECTS:
            return None
        arrays = [get_array(data.arrays, name) for name in NAMES]
        _, n_layers, width = arrays[0].shape
        layer = int(DEPTH * n_layers)
        values = [one_layer(array, layer)[train, 0] for array in arrays]
        scale = torch.cat([part - part.mean(0) for part in values]).std(0)
        basis = torch.linalg.qr(torch.randn(width, DIRECTIONS, generator=generator)).Q
        directions = basis / scale.where(scale > 0, 1)[:, None]
        rows = _joined([part @ directions for part in values])
        cosines = (rows @ rows.T).masked_fill(subjects[:, None] == subjects, -1)
        cut = (1 - cosines.amax(1)).quantile(1 - FALSE_ALARMS, interpolation="higher")
        return cls(layer, directions, rows.half(), cut.item())

    def sketch(self, activations: Stored) -> Float[Tensor, "example direction"]:
        """The sketch of one token's activations, of shape `[example, layer, d_model]`."""
        return one_layer(activations, self.layer)[:, 0] @ self.directions

    def distance(self, found: Mapping[str, Stored]) -> Float[Tensor, " example"]:
        """Each row's distance from the train rows. `found` has its activations or its sketches."""
        sketches = [
            found[sketch_name(name)] if sketch_name(name) in found else self.sketch(found[name])
            for name in NAMES
        ]
        return 1 - (_joined(sketches) @ self.rows.float().T).amax(1)

    def tensors(self) -> dict[str, Tensor]:
        """Every field by name, as safetensors stores them."""
        return {field.name: torch.as_tensor(getattr(self, field.name)) for field in fields(self)}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Familiarity | None":
        """The object whose `tensors()` these are, or None if there are none."""
        if not tensors:
            return None
        layer, cut = int(tensors["layer"]), float(tensors["cut"])
        return cls(layer, tensors["directions"], tensors["rows"], cut)


def _joined(sketches: list[Any]) -> Float[Tensor, "example feature"]:
    """Unit vectors whose dot product is the mean of the tokens' cosines."""
    return F.normalize(torch.cat([F.normalize(sketch) for sketch in sketches], 1))
