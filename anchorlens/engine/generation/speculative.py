"""Speculative decoding by prompt lookup: tokens are drafted by copying from earlier in the row.

A pass over a few rows spends its time on reading the weights, so it can verify some draft tokens
at little extra cost. Answers often repeat words of the question, so such drafts are often right.
A draft token is accepted only if the model chooses it, so the text is the same as without drafts.
"""

from collections.abc import Sequence

import torch

from anchorlens.engine.cpu import has_fast_products
from anchorlens.models import Adapter

# A pass over this many tokens takes about a tenth longer than a pass over one.
_CHEAP_TOKENS = 7


def cheap_tokens(model: Adapter) -> int:
    """How many tokens a pass may be filled up to. Other kernels on a CPU pay for each token."""
    fast = has_fast_products(model.device) and model.embedding.dtype == torch.float32
    return _CHEAP_TOKENS if fast or model.device.type == "cuda" else 0


def draft(prompt: Sequence[int], written: Sequence[int], length: int) -> list[int]:
    """Find the previous occurrence of the last token, and copy up to `length` tokens after it."""
    if length < 1:
        return []
    text = [*prompt, *written]
    starts = (at for at in range(len(text) - 1, 0, -1) if text[at - 1] == text[-1])
    start = next(starts, len(text))
    return text[start : start + length]
