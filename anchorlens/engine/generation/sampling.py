"""Chooses each next token: greedily, or by a draw that depends on no other row.

1. Random numbers are a hash of the seed, the prompt's tokens, the sample's number and the token's
   place in it. There is no generator whose state could depend on batching or on draft tokens.
2. A token is drawn by the Gumbel-max trick. Rounding changes its result only if the two best
   candidates nearly tie. A cumulative sum would be cheaper, but rounding moves its steps by more
   than the probability of a rare token, so another batch would often give another token.
3. That trick needs a random number for each candidate. So we first draw a block of the vocabulary,
   and then a token in that block, which takes a few hundred numbers in all.
4. `top_p` is applied by rejection, without a sort. If the drawn token lies outside the nucleus, so
   do all tokens that are no likelier. They are dropped, and we draw again from the rest.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Float, Int, UInt64
from torch import Tensor
from torch.nn.functional import pad

from anchorlens import ops
from anchorlens.arguments import integer, number
from anchorlens.engine import settings
from anchorlens.errors import AnchorlensError
from anchorlens.tokens.batch import Batch

#: A token, its logit and its log-probability.
ScoredToken: TypeAlias = tuple[int, float, float]

# Near the square root of a usual vocabulary, which needs the fewest random numbers.
_BLOCK = 256
# Logits are taken this many at a time for each of `batch_tokens`. The few copies that a draw makes
# of them are then 4 MB each on a CPU, and stay in its cache.
_LOGITS_PER_TOKEN = 1024
# `exp` is several times slower where it underflows. No noise lets a weight this small win a draw.
_LEAST_EXPONENT = -80
# The smallest positive number that fp32 holds in full.
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Sampler:
    """The checked arguments of `generate` that say how to choose tokens."""

    temperature: float
    top_p: float
    top_k: int | None
    n: int
    seed: int

    @classmethod
    def of(cls, temperature: Any, top_p: Any, top_k: Any, n: Any, seed: Any) -> "Sampler":
        """Check the arguments. Without a temperature, it samples if another one calls for that."""
        n = integer(n, "n", least=1)
        if temperature is None:
            temperature = 0 if top_p is None and top_k is None and n == 1 else 1
        return cls(
            number(temperature, "temperature", least=0),
            1.0 if top_p is None else number(top_p, "top_p", least=0, most=1),
            None if top_k is None else integer(top_k, "top_k", least=1),
            n,
            integer(seed, "seed"),
        )

    def seeds(self, prompts: Batch) -> list[int]:
        """A seed for each sample of each prompt."""
        by_prompt = np.array(prompts.seeds(self.seed), dtype=np.uint64)
        return _hash(by_prompt[:, None], np.arange(self.n)).flatten().tolist()

    def choose(
        self, logits: Float[Tensor, "token vocab"], places: list[tuple[int, int]]
    ) -> Iterator[ScoredToken]:
        """A token for each row of logits, with its scores before any temperature or truncation.

        `places` has the seed of each token's sample, and its index among that sample's tokens.
        """
        size = max(1, _LOGITS_PER_TOKEN * settings.batch_tokens(logits.device) // logits.shape[1])
        for at in range(0, len(logits), size):
            yield from self._choose(logits[at : at + size].float(), places[at : at + size])

    def _choose(
        self, logits: Float[Tensor, "token vocab"], places: list[tuple[int, int]]
    ) -> Iterator[ScoredToken]:
        best, tokens = (logits.amax(-1), None) if self.temperature else logits.max(-1)
        if not all(map(math.isfinite, best.tolist())):
            raise AnchorlensError(
                "The model's logits are not finite. If it is in float16, use bfloat16 or float32."
            )
        if tokens is None:
            seeds = _hash(*np.array(places, dtype=np.uint64).T)
            tokens = _draw_from_nucleus(self._weights(logits, best), self.top_p, seeds)
        scores = ops.pick(logits, tokens), ops.log_prob(logits, tokens)
        return zip(tokens.tolist(), scores[0].tolist(), scores[1].tolist(), strict=True)

    def _weights(
        self, logits: Float[Tensor, "token vocab"], best: Float[Tensor, " token"]
    ) -> Float[Tensor, "token padded"]:
        """The probabilities after temperature and `top_k`, up to a factor, in whole blocks."""
        weights = (logits - best[:, None]).div_(max(self.temperature, _TINY))
        weights.clamp_(min=_LEAST_EXPONENT).exp_()
        if self.top_k and self.top_k < logits.shape[1]:
            weights.masked_fill_(logits < logits.topk(self.top_k).values[:, -1:], 0)
        missing = -logits.shape[1] % _BLOCK
        return pad(weights, (0, missing)) if missing else weights


def _draw_from_nucleus(
    weights: Float[Tensor, "token padded"], top_p: float, seeds: UInt64[np.ndarray, " token"]
) -> Int[Tensor, " token"]:
    """Draw among the tokens for which all likelier ones have less than `top_p` of the weight."""
    tokens = drawn = _draw(weights, _hash(seeds, 0))
    if top_p == 1:
        return tokens
    # The limit is above zero, so the likeliest token is always accepted.
    limit, pending = (top_p * weights.sum(-1)).clamp(min=_TINY), torch.arange(len(weights))
    for attempt in count(1):
        weights *= weights > ops.pick(weights, drawn)[:, None]
        rejected = (weights.sum(-1) >= limit[pending]).cpu()
        if not rejected.any():
            break
        weights, pending = weights[rejected], pending[rejected]
        tokens[pending] = drawn = _draw(weights, _hash(seeds[pending.numpy()], attempt))
    return tokens


def _draw(
    weights: Float[Tensor, "token padded"], seeds: UInt64[np.ndarray, " token"]
) -> Int[Tensor, " token"]:
    """Draw in proportion to the weights. Dividing by exponential noise is the Gumbel-max trick."""
    blocks = weights.unflatten(-1, (-1, _BLOCK))
    bits = _hash(seeds[:, None], np.arange(_BLOCK + blocks.shape[1]))
    # 52 bits and a half are exact in fp64, and lie strictly between 0 and 1.
    uniform = ((bits >> 12) + 0.5) / 2**52
    noise = torch.from_numpy(-np.log(uniform)).float().to(weights.device)
    block = (blocks.sum(-1) / noise[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(len(blocks)), block]
    return block * _BLOCK + (inside / noise[:, :_BLOCK]).argmax(-1)


def _hash(seeds: UInt64[np.ndarray, "..."], index: np.ndarray | int) -> UInt64[np.ndarray, "..."]:
    """The output number `index` of SplitMix64 (Steele et al. 2014), started from each seed."""
    x = seeds + (np.array(index, dtype=np.uint64, ndmin=1) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
