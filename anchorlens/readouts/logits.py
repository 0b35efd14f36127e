"""Readouts of what the model predicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens import ops
from anchorlens.arguments import integer, per_row
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter
from anchorlens.models.direct_paths import can_pick_logits, n_logits, pick_logits
from anchorlens.readouts.base import LOGITS, Reading, Readout
from anchorlens.tokens.anchors import FINAL, GENERATED, Anchor, AnchorLike
from anchorlens.tokens.batch import Batch, require
from anchorlens.tokens.tokenizing import Tokenizer, decode

#: A token's id or text, or one for each row.
TokenPerRow: TypeAlias = int | str | Sequence[int | str] | Tensor


@dataclass(frozen=True)
class LogProb(Readout):
    """The log-probability of an anchor: the sum over its tokens, each given what precedes it.

    Args:
        anchor: The tokens to score.

    Raises:
        AnchorlensError: When it is read, if the anchor holds a row's first token.

    Example:
        >>> probability = al.read(model, batch, al.LogProb("answer")).exp()
        >>> ((0 < probability) & (probability < 1)).tolist()
        [True, True, True]
    """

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
    """The logit and the log-probability of each of an anchor's tokens: `[example, pos, 2]`.

    Positions outside the anchor hold NaN.

    Args:
        anchor: The tokens to score.

    Example:
        >>> logits, log_probs = al.read(model, batch, al.TokenScores("answer")).unbind(-1)
        >>> torch.allclose(log_probs.nansum(-1), al.read(model, batch, al.LogProb("answer")))
        True
    """

    probabilistic = False

    def measure(self, reading: Reading) -> Float[Tensor, "row pos 2"]:
        logits, ids = reading.values, _next_tokens(reading)
        scores = torch.stack([ops.pick(logits, ids), ops.log_prob(logits, ids)], dim=-1)
        return reading.spread(scores, fill=torch.nan).roll(1, dims=1)


def _next_tokens(reading: Reading) -> Int[Tensor, " token"]:
    ids = reading.batch.tokens[reading.rows].roll(-1, dims=1)[reading.mask]
    return checked_ids(ids, reading)


def checked_ids(ids: Int[Tensor, " token"], reading: Reading) -> Int[Tensor, " token"]:
    """Check that there is a logit for each id. On CUDA, a missing one would end the process."""
    model = None if reading.site == LOGITS else reading.model
    count = reading.values.shape[-1] if model is None else n_logits(model)
    if outside := ids[(ids < 0) | (ids >= count)].tolist():
        raise AnchorlensError(f"The model has {count} logits, so none for token {outside[0]}.")
    return ids


@dataclass(frozen=True, eq=False)
class LogitDiff(Readout):
    """The logit of one next token less that of another, averaged over the tokens of `at`.

    Args:
        correct: A token id or the text of one token, for all rows or in a list with one for each.
            Text is tokenised as it would be in that place, so write the space before a word.
        wrong: Likewise.
        at: Where the prediction is made. By default that is the token before the answer in a row
            to which `encode` gave one, and otherwise the final token.

    Raises:
        AnchorlensError: When it is read, if a text is not one token, or both tokens are the same.

    Example:
        >>> (al.read(model, batch[:2], al.LogitDiff(" Lima", " Tokyo")) > 0).tolist()
        [True, False]
    """

    correct: TokenPerRow
    wrong: TokenPerRow
    at: AnchorLike | None = None
    probabilistic = False

    @property
    def label(self) -> str:
        return "logit difference"

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        mask = _prediction_mask(batch, self.at)
        correct, wrong = self._tables(batch, mask)
        require(((correct != wrong) | ~mask).all(-1), "LogitDiff compares a token with itself")
        return mask

    def measure(self, reading: Reading) -> Float[Tensor, " row"]:
        return reading.mean(self.differences(reading))

    def differences(self, reading: Reading) -> Float[Tensor, " token"]:
        """Returns the difference at each token of `reading`.

        If that holds the residual stream and not the logits, just two logits are computed.
        """
        if reading.site == LOGITS:
            correct, wrong = (ops.pick(reading.values, ids) for ids in self.compared(reading))
        else:
            assert reading.model is not None
            correct, wrong = pick_logits(reading.model, reading.values, self.compared(reading))
        return correct - wrong

    def compared(self, reading: Reading) -> Int[Tensor, "2 token"]:
        """Returns the ids of the correct and the wrong token, at each token of `reading`."""
        if (key := ("tokens", self)) not in reading.memo:
            reading.memo[key] = self._tables(
                reading.batch, _prediction_mask(reading.batch, self.at)
            )
        sides = (table[reading.rows][reading.mask] for table in reading.memo[key])
        return torch.stack([checked_ids(ids, reading) for ids in sides])

    def _tables(self, batch: Batch, mask: Bool[Tensor, "batch pos"]) -> list[Tensor]:
        return [_token_ids(side, batch, mask) for side in (self.correct, self.wrong)]


def difference_site(model: Adapter) -> str:
    """The site from which a `LogitDiff` is cheapest, in a model that passed `check_unembedding`."""
    return "resid_post" if can_pick_logits(model) else LOGITS


def _prediction_mask(batch: Batch, at: AnchorLike | None) -> Bool[Tensor, "batch pos"]:
    """The tokens of `at`; by default the one that predicts a row's answer, or else its last."""
    # An `answer` that the user named says nothing of where the prediction is wanted.
    ours = any(
        {"prompt", made, "answer"} <= batch.anchors.keys() for made in ("question", GENERATED)
    )
    if at is not None or not ours:
        return batch.mask(FINAL if at is None else at)
    before = batch.mask(Anchor("answer").before.last, allow_empty=True)
    return torch.where(before.any(-1, keepdim=True), before, batch.mask(FINAL))


def _token_ids(
    given: TokenPerRow, batch: Batch, mask: Bool[Tensor, "batch pos"]
) -> Int[Tensor, "batch pos"]:
    """At each position of the mask, the id of its row's token."""
    listed: Any = given
    if isinstance(given, Tensor | np.ndarray):
        listed = np.squeeze(given.tolist()).tolist()
    one = isinstance(listed, Integral | str)
    listed = [listed] * len(batch) if one else per_row(listed, "Each side of LogitDiff")
    if len(listed) != len(batch):
        raise AnchorlensError(f"LogitDiff has {len(listed)} tokens for {len(batch)} rows.")
    if any(isinstance(token, str) for token in listed):
        if batch.tokenizer is None:
            raise AnchorlensError("This batch has no tokenizer, so give LogitDiff token ids.")
        find = cache(partial(_token_after, Tokenizer(batch.tokenizer)))
    ids = []
    for row, previous in zip(
        mask.nonzero()[:, 0].tolist(), batch.tokens[mask].tolist(), strict=True
    ):
        if isinstance(token := listed[row], str):
            ids.append(find(previous, token))
        else:
            ids.append(integer(token, "A token of LogitDiff that is not text"))
    return torch.zeros(mask.shape, dtype=torch.long).masked_scatter(mask, torch.tensor(ids))


def _token_after(tokenizer: Tokenizer, previous: int, text: str) -> int:
    ids = tokenizer.following(decode(tokenizer.wrapped, [previous]) or "\n", text)
    if len(ids) != 1:
        raise AnchorlensError(f"{text!r} is {len(ids)} tokens. LogitDiff needs one; try LogProb.")
    return ids[0]


@dataclass(frozen=True)
class KL(Readout):
    """KL(untouched ‖ edited) of the next-token distribution, averaged over the tokens of `at`.

    Args:
        at: Where the prediction is made. By default that is where the answer is predicted, or else
            the final token, as for `LogitDiff`.

    Example:
        >>> (al.read(model, batch, al.KL(), edit=al.Knockout("subject")) > 0.1).tolist()
        [True, True, True]
    """

    at: AnchorLike | None = None

    compares = True
    probabilistic = False

    @property
    def label(self) -> str:
        return "KL divergence (nats)"

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return _prediction_mask(batch, self.at)

    def measure(self, reading: Reading) -> Float[Tensor, " row"]:
        return reading.mean(ops.kl_divergence(reading.untouched(), reading.values))
