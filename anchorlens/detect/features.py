"""What the default detector reads: activations from two passes, and the model's own confidence."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from anchorlens import Activations, Anchor, Batch, read
from anchorlens.detect.evidence import CONFIDENCE_COLUMNS
from anchorlens.errors import AnchorlensError
from anchorlens.pathways import DEFAULT_POSITION, POSITIONS, read_knockout
from anchorlens.probes.stored import Stored, to_float32

SITE = "mlp_out"
KNOCKED_OUT = f"knockout/{DEFAULT_POSITION}"
UNTOUCHED = {
    DEFAULT_POSITION: POSITIONS[DEFAULT_POSITION],
    "mlp_out/final": POSITIONS["mlp_out/final"],
    "mlp_out/subject": Activations(SITE, Anchor("subject").last),
}


class View(NamedTuple):
    """An input of the detector: a signed sum of named activations, and its weight in the prior."""

    signs: Mapping[str, int]
    share: float


# These were chosen by cross-validation on train rows, with SmolLM2-360M. No view of attention
# outputs, the residual stream, neurons or other tokens was more than 0.005 AUROC better there.
ONE_PASS_VIEWS = (
    View({DEFAULT_POSITION: 1}, 1.0),
    View({"mlp_out/final": 1}, 1.0),
    View({"mlp_out/subject": 1}, 0.5),
)
# `default` also reads what the knockout takes away.
VIEWS = (*ONE_PASS_VIEWS, View({DEFAULT_POSITION: 1, KNOCKED_OUT: -1}, 0.5))
# Surprisal is held within about this range, in nats, so that its logarithm is finite even for a
# probability of 1 or 0. Saved detectors depend on both numbers.
MIN_SURPRISAL, MAX_SURPRISAL = 1e-3, 1e4


def collect(
    model: Any, batch: Batch, have: Container[str] = ()
) -> dict[str, Float[Tensor, "example layer d_model"]]:
    """Read the activations that the default detector needs.

    This takes one untouched pass and one under knockout. Inside the same `reuse` as `qa.answer`,
    only the knockout costs much.

    Args:
        model: The model that answered.
        batch: The `batch` of the result of `qa.answer`.
        have: The names of activations that you already hold. They are not read again.

    Returns:
        The other activations by name, each of shape `[example, layer, d_model]`.

    Raises:
        AnchorlensError: If `batch` lacks an anchor that `qa.answer` gives.

    Example:
        >>> rows = pd.DataFrame({"question": ["What is the capital of Peru?"], "response": "Lima"})
        >>> list(al.detect.collect(model, al.qa.answer(model, rows).batch))
        ['mlp_out/answer', 'mlp_out/final', 'mlp_out/subject', 'knockout/mlp_out/answer']
    """
    have = [have] if isinstance(have, str) else have
    missing = {name: readout for name, readout in UNTOUCHED.items() if name not in have}
    arrays = read(model, batch, missing) if missing else {}
    if KNOCKED_OUT not in have:
        arrays |= read_knockout(model, batch, [DEFAULT_POSITION])
    return arrays


def get_array(arrays: Mapping[str, Stored], name: str) -> Stored:
    """`arrays[name]`, or an error that says where to get it."""
    if name not in arrays:
        raise AnchorlensError(f"The activations {name!r} are missing. See detect.collect.")
    return arrays[name]


class SignedSum:
    """A signed sum of stored activations. Only the part that is indexed is ever computed."""

    def __init__(self, arrays: Mapping[str, Stored], signs: Mapping[str, int]) -> None:
        self.terms = [(sign, get_array(arrays, name)) for name, sign in signs.items()]
        self.shape = self.terms[0][1].shape

    def __getitem__(self, index: Any) -> Any:
        return sum(sign * to_float32(array[index]) for sign, array in self.terms)


def confidence_features(table: pd.DataFrame) -> Float[Tensor, "example feature"]:
    """Twelve numbers for each row, from the logits, log-probabilities and length of its answer."""
    rows = zip(*(table[column] for column in CONFIDENCE_COLUMNS), strict=True)
    return torch.tensor([_row_features(*row) for row in rows]).float()


def _row_features(*columns: ArrayLike) -> list[float]:
    logits, exact, response = map(np.asarray, columns)
    log_probs = [exact[0], exact.min(), exact.mean(), exact.sum(), response.mean(), response.sum()]
    # The logarithm spreads out confident answers, and draws in very unlikely ones.
    log_surprisals = np.log(MIN_SURPRISAL - np.clip(log_probs, -MAX_SURPRISAL, 0))
    log_lengths = np.log([len(exact), len(response)])
    return [*log_surprisals, *log_lengths, logits[0], logits.min(), logits.mean(), logits.max()]
