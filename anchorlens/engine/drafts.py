"""Guesses at a row's next tokens, which a pass over a few rows can check at little extra cost.

Such a pass spends its time on reading the weights, not on its tokens. Answers often repeat words
of the question, so the guess is what followed the row's last token before. A guess counts only
if it is the token that the model then chooses, so the text is the same as without.
"""

from collections.abc import Sequence

import torch

from anchorlens.engine.cpu import has_fast_products
from anchorlens.models import Adapter

# A pass over this many tokens takes about a tenth longer than a pass over one.
_CHEAP_TOKENS = 8


def cheap_tokens(model: Adapter) -> int:
    """How many tokens a pass may be filled up to. Other kernels on a CPU pay for each token."""
    fast = has_fast_products(model.device) and model.embedding.dtype == torch.float32
    return _CHEAP_TOKENS if fast or model.device.type == "cuda" else 0


def draft(prompt: Sequence[int], written: Sequence[int], length: int) -> list[int]:
    """Up to `length` tokens that followed the last written token where it last stood before."""
    if length < 1:
        return []
    text = [*prompt, *written]
    starts = (at for at in range(len(text) - 1, 0, -1) if text[at - 1] == text[-1])
    start = next(starts, len(text))
    return text[start : start + length]
