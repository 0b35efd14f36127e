"""Speculative decoding by prompt lookup: tokens are drafted by copying from earlier in the row.

A pass over a few rows spends its time on reading the weights, so it can verify some draft tokens
at little extra cost. Answers often repeat words of the question, so such drafts are often right.
A draft token is accepted only if the model chooses it, so the text is the same as without drafts.
"""

from collections.abc import Sequence
from os.path import commonprefix

import torch

from anchorlens.engine.cpu import has_fast_products
from anchorlens.models import Adapter

# On a CPU, a pass over this many tokens takes less time than two passes over one.
_CHEAP_TOKENS = 7
# In answers, a draft's first token is right about 3 times in 10 after a match of one token, 6 after
# a match of two, and 9 after one of four. So the first kind of match gets only a short draft.
_LONGEST_MATCH, _CAUTIOUS_DRAFT = 4, 2


def cheap_tokens(model: Adapter) -> int:
    """How many tokens a pass may be filled up to. Other kernels on a CPU pay for each token."""
    fast = has_fast_products(model.device) and model.embedding.dtype == torch.float32
    return _CHEAP_TOKENS if fast or model.device.type == "cuda" else 0


def draft(prompt: Sequence[int], written: Sequence[int], length: int) -> list[int]:
    """Find the best earlier match for the end of a row, and copy up to `length` tokens after it."""
    if length < 1:
        return []
    text = [*prompt, *written]
    end = text[: -_LONGEST_MATCH - 1 : -1]

    def matching(start: int) -> int:
        return len(commonprefix([text[max(0, start - _LONGEST_MATCH) : start][::-1], end]))  # type: ignore[list-item]

    starts = [at for at in range(len(text) - 1, 0, -1) if text[at - 1] == end[0]]
    start = max(starts, key=matching, default=len(text))
    return text[start : start + (length if matching(start) > 1 else min(length, _CAUTIOUS_DRAFT))]
