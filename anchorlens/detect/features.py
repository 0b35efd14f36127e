"""What the default detector reads: activations from two passes, and the model's own confidence."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import Activations, Anchor, Batch, read
from anchorlens.detect.evidence import in_memory
from anchorlens.errors import AnchorlensError
from anchorlens.pathways import DEFAULT_POSITION, POSITIONS, read_knockout
from anchorlens.probes import Stored

KNOCKED_OUT = f"knockout/{DEFAULT_POSITION}"
UNTOUCHED = {
    DEFAULT_POSITION: POSITIONS[DEFAULT_POSITION],
    "mlp_out/final": POSITIONS["mlp_out/final"],
    "mlp_out/subject": Activations("mlp_out", Anchor("subject").last),
}
#: The inputs that get a probe at every layer, each a signed sum of named activations.
VIEWS: tuple[Mapping[str, int], ...] = (
    *({name: 1} for name in (*UNTOUCHED, KNOCKED_OUT)),
    {DEFAULT_POSITION: 1, KNOCKED_OUT: -1},
)


def collect(
    model: Any, batch: Batch, have: Container[str] = ()
) -> dict[str, Float[Tensor, "example layer d_model"]]:
    """Read the activations that the default detector needs, other than those named in `have`.

    Inside `reuse`, after `qa.answer`, the knockout is the only pass that costs much.
    """
    have = [have] if isinstance(have, str) else have
    wanted = {name: readout for name, readout in UNTOUCHED.items() if name not in have}
    arrays = read(model, batch, wanted) if wanted else {}
    return (
        arrays if KNOCKED_OUT in have else arrays | read_knockout(model, batch, [DEFAULT_POSITION])
    )


def named(arrays: Mapping[str, Stored], name: str) -> Stored:
    """The activations of that name."""
    if name not in arrays:
        raise AnchorlensError(f"The activations {name!r} are missing. See detect.collect.")
    return arrays[name]


@dataclass(frozen=True)
class View:
    """A signed sum of stored activations, computed as it is read."""

    arrays: Mapping[str, Stored]
    signs: Mapping[str, int]

    @property
    def shape(self) -> Any:
        return named(self.arrays, next(iter(self.signs))).shape

    def __getitem__(self, index: Any) -> Any:
        return sum(
            sign * in_memory(named(self.arrays, name)[index]) for name, sign in self.signs.items()
        )


def confidence(table: pd.DataFrame) -> Float[Tensor, "example feature"]:
    """Summaries of the logits and log-probabilities of each row's answer, and its lengths."""
    columns = table["token_logits"], table["token_log_probs"], table["response_log_probs"]
    return torch.tensor(
        [_summaries(*map(np.asarray, row)) for row in zip(*columns, strict=True)]
    ).float()


def _summaries(logits: np.ndarray, exact: np.ndarray, whole: np.ndarray) -> list[float]:
    log_probs = np.array(
        [exact[0], exact.min(), exact.mean(), exact.sum(), whole.mean(), whole.sum()]
    )
    # The log of surprise spreads out confident answers, and reins in very unlikely ones.
    surprise = np.log(1e-3 - log_probs.clip(-1e4, 0))
    sizes = np.log([len(exact), len(whole)])
    return [*surprise, *sizes, logits[0], logits.min(), logits.mean(), logits.max()]
