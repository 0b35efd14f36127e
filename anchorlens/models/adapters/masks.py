"""Attention masks for single blocks. None of them takes memory in the square of a row's length."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from anchorlens.models.adapters.base import Attention
from anchorlens.transfers import sent

# The name under which transformers knows `_last_row`, and where a config keeps such a name.
_LAST_ROW, _IMPLEMENTATION = "anchorlens_last_row", "_attn_implementation_internal"


def additive_mask(
    attention: Attention, window: int | None, dtype: torch.dtype, device: torch.device
) -> Float[Tensor, "sequence 1 query key"]:
    """Zero at the visible keys within a window, and the lowest number elsewhere.

    `key_spans` knows which keys each sequence of such a mask has any use for.
    """
    if (key := (window, dtype, device)) not in attention.memo:
        seen, expand = _visible(attention, window)
        values = torch.full(seen.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
        attention.memo[key] = mask = expand(values.masked_fill_(sent(seen, device), 0))[:, None]
        attention.memo["visible", id(mask)] = expand(seen)
    return attention.memo[key]


def is_causal(attention: Attention, mask: Tensor) -> bool:
    """Whether a mask shows consecutive tokens of one row all that comes before them."""
    return attention.consecutive and attention.memo.get((None, mask.dtype, mask.device)) is mask


def key_spans(attention: Attention, mask: Tensor) -> list[slice] | None:
    """For each sequence of an `additive_mask`, the keys from the first to the last that it sees."""
    if (key := ("spans", id(mask))) not in attention.memo:
        if (visible := attention.memo.get(("visible", id(mask)))) is None:
            return None
        used = visible.view(torch.uint8).amax(1)
        starts, stops = used.argmax(1), used.shape[1] - used.flip(1).argmax(1)
        attention.memo[key] = list(map(slice, starts.tolist(), stops.tolist()))
    return attention.memo[key]


def by_diagonal(
    line: Shaped[Tensor, " diagonal"], shape: tuple[int, ...]
) -> Shaped[Tensor, "sequence query key"]:
    """A view in which query `i`, counted over all sequences, has `line[i + j]` at key `j`."""
    return line.as_strided(shape, (shape[1], 1, 1))


def _visible(
    attention: Attention, window: int | None
) -> tuple[Bool[Tensor, "..."], Callable[[Tensor], Tensor]]:
    """The visible keys within a window, and a function that gives them the shape of a mask."""
    position, key_position, visible = attention.position, attention.key_position, attention.visible
    n_queries, n_keys = position.numel(), key_position.shape[1]
    # Copies of the last token may fill the last sequence. A window must not move on for them.
    if attention.consecutive and not (window and position[0, 0] + n_queries > n_keys):
        distance = torch.arange(n_queries + n_keys) + (position[0, 0] - key_position[0, 0])
        line = (distance >= 0) & (distance < (window or n_keys + n_queries))
        return line, lambda x: by_diagonal(x, visible.shape)
    if window:
        visible = visible & (position[:, :, None] - window < key_position[:, None])
    return visible, lambda x: x


def window_of(recorded: Shaped[Tensor, "_ _ _ _"]) -> int | None:
    """How many keys the last query of a transformers mask sees, if not all of them."""
    row = allowed(recorded[0, 0, -1])
    return None if row.all() else int(row.sum())


def allowed(mask: Shaped[Tensor, " *shape"]) -> Shaped[Tensor, " *shape"]:
    """A boolean or additive mask as a boolean one."""
    return mask if mask.dtype == torch.bool else mask == 0


@contextmanager
def only_last_rows(module: Any) -> Iterator[None]:
    """Inside this block, a transformers model builds its masks for the last query alone."""
    from transformers import AttentionMaskInterface

    AttentionMaskInterface.register(_LAST_ROW, _last_row)
    configs = [vars(module.config), vars(module.config.get_text_config())]
    names = [config[_IMPLEMENTATION] for config in configs]
    try:
        for config in configs:
            config[_IMPLEMENTATION] = _LAST_ROW
        yield
    finally:
        for config, name in zip(configs, names, strict=True):
            config[_IMPLEMENTATION] = name


def _last_row(
    *, kv_length: int, mask_function: Callable[..., Tensor], **given: Any
) -> Bool[Tensor, "1 1 1 key"]:
    keys = torch.arange(kv_length, device=given.get("device")).view(1, 1, 1, -1)
    return mask_function(keys[..., :1], keys[..., :1], keys[..., -1:], keys)
