"""Readouts of what the model predicts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens import ops
from anchorlens.anchors import FINAL, AnchorLike
from anchorlens.batch import Batch, require
from anchorlens.errors import AnchorlensError
from anchorlens.readouts.base import Reading, Readout


@dataclass(frozen=True)
class LogProb(Readout):
    """The log-probability of an anchor: the sum over its tokens, each given what precedes it."""

    anchor: AnchorLike

    @property
    def label(self) -> str:
        return f"log P({self.anchor})"

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        mask = batch.mask(self.anchor)
        require(
            ~(mask & ops.first(batch.real)).any(-1),
            f"Anchor {str(self.anchor)!r} holds the first token, which nothing predicts,",
        )
        return mask.roll(-1, dims=1)

    def measure(self, reading: Reading) -> Float[Tensor, " row"]:
        return reading.sum(ops.log_prob(reading.values, _next_tokens(reading)))


class TokenScores(LogProb):
    """The logit and the log-probability of each of an anchor's tokens, and NaN elsewhere."""

    def measure(self, reading: Reading) -> Float[Tensor, "row pos 2"]:
        logits, ids = reading.values, _next_tokens(reading)
        scores = torch.stack([ops.pick(logits, ids), ops.log_prob(logits, ids)], dim=-1)
        return reading.spread(scores, fill=torch.nan).roll(1, dims=1)


def _next_tokens(reading: Reading) -> Int[Tensor, " token"]:
    ids = reading.batch.tokens[reading.rows].cpu().roll(-1, dims=1)[reading.mask]
    return _predicted(ids, reading)


def _predicted(ids: Int[Tensor, " token"], reading: Reading) -> Int[Tensor, " token"]:
    """Check that there is a logit for each id. On CUDA, a missing one would end the process."""
    n_logits = reading.values.shape[-1]
    if outside := ids[(ids < 0) | (ids >= n_logits)].tolist():
        raise AnchorlensError(f"The model has {n_logits} logits, so none for token {outside[0]}.")
    return ids


@dataclass(frozen=True, eq=False)
class LogitDiff(Readout):
    """The logit of one next token less that of another, averaged over the tokens of `at`.

    Args:
        correct: A token id or the text of one token, for all rows or in a list with one for each.
        wrong: Likewise.
        at: Where the prediction is made; by default at the final token.
    """

    correct: int | str | Sequence[int | str] | Tensor
    wrong: int | str | Sequence[int | str] | Tensor
    at: AnchorLike = FINAL

    @property
    def label(self) -> str:
        return "logit difference"

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        correct, wrong = (_token_ids(side, batch) for side in (self.correct, self.wrong))
        require(correct != wrong, "LogitDiff compares a token with itself")
        return batch.mask(self.at)

    def measure(self, reading: Reading) -> Float[Tensor, " row"]:
        rows = reading.rows[reading.mask.nonzero()[:, 0]]
        correct, wrong = (
            _predicted(_token_ids(side, reading.batch, rows), reading)
            for side in (self.correct, self.wrong)
        )
        return reading.mean(ops.pick(reading.values, correct) - ops.pick(reading.values, wrong))


def _token_ids(
    given: int | str | Sequence[int | str] | Tensor, batch: Batch, rows: Tensor | None = None
) -> Int[Tensor, " row"]:
    listed = given.squeeze().tolist() if hasattr(given, "squeeze") else given
    listed = [listed] * len(batch) if isinstance(listed, int | str) else listed
    if len(listed) != len(batch):
        raise AnchorlensError(f"LogitDiff has {len(listed)} tokens for {len(batch)} rows.")
    chosen = listed if rows is None else [listed[row] for row in rows.tolist()]
    ids = {token: _token_id(token, batch) for token in set(chosen)}
    return torch.tensor([ids[token] for token in chosen])


def _token_id(token: int | str, batch: Batch) -> int:
    if not isinstance(token, str):
        return token
    if batch.tokenizer is None:
        raise AnchorlensError("This batch has no tokenizer, so give LogitDiff token ids.")
    ids = batch.tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1:
        raise AnchorlensError(f"{token!r} is {len(ids)} tokens. LogitDiff needs one; try LogProb.")
    return ids[0]


@dataclass(frozen=True)
class KL(Readout):
    """KL(untouched ‖ edited) of the next-token distribution, averaged over the tokens of `at`."""

    at: AnchorLike = FINAL

    @property
    def label(self) -> str:
        return "KL divergence (nats)"

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return batch.mask(self.at)

    def measure(self, reading: Reading) -> Float[Tensor, " row"]:
        reference = reading.untouched() if reading.untouched else reading.values
        return reading.mean(ops.kl_divergence(reference, reading.values))


@dataclass(frozen=True)
class Metric(Readout):
    """Any function of the logits. A bare function serves as a readout too.

    Args:
        function: Takes `[row, pos, vocab]` logits and the `Batch` of just those rows, and returns
            a value for each row. It is called on a few rows at a time, and `batch.rows` says which.
        at: The tokens whose logits it needs. The others are not computed, and hold zeros.
    """

    function: Callable[[Float[Tensor, "row pos vocab"], Batch], Float[Tensor, "row ..."]]
    at: AnchorLike = "all"

    @property
    def label(self) -> str:
        return getattr(self.function, "__name__", "metric").strip("<>")

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return batch.mask(self.at)

    def measure(self, reading: Reading) -> Float[Tensor, "row ..."]:
        result = self.function(reading.spread(reading.values), reading.batch[reading.rows])
        if not isinstance(result, Tensor) or result.shape[:1] != reading.rows.shape:
            raise AnchorlensError(
                f"{self.label}(logits, batch) must return a tensor with one value for each of the "
                f"{len(reading.rows)} rows that it was given."
            )
        return result.float()


def as_readout(readout: Readout | Callable[..., Tensor]) -> Readout:
    """Accept a readout or a function of `(logits, batch)`."""
    if not isinstance(readout, Readout) and not callable(readout):
        raise AnchorlensError(f"{readout!r} is not a readout. Try LogProb('answer').")
    return readout if isinstance(readout, Readout) else Metric(readout)
