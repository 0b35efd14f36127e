"""`HookedTransformer`: blocks take neither positions nor a full mask.

Its attention works out both from the shape of its input, in two small methods. For the length of a
call those two look them up instead.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapter import Adapter, Attention, BlockRunner, Exchange
from anchorlens.models.modules import overridden


class _CacheEntry:
    """Stands in for one layer's key-value cache."""

    # Attention rotates queries with this length as their offset, and keys with offset 0.
    past_keys = torch.empty(0, 1)

    def __init__(self, exchange: Exchange) -> None:
        self.append = exchange


class HookedAdapter(Adapter):
    """The adapter for `HookedTransformer`."""

    @property
    def embedding(self) -> Tensor:
        return self.model.W_E

    @property
    def stable_length(self) -> int:
        return getattr(self.cfg, "train_seq_length", None) or self.cfg.n_ctx

    def embed(
        self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]
    ) -> Float[Tensor, "token d_model"]:
        hidden = self.model.embed(tokens[None].to(self.device))[0]
        if self.cfg.positional_embedding_type == "standard":
            return hidden + self.model.W_pos[positions]
        return hidden

    def block_runner(self, length: int) -> BlockRunner:
        if (kind := self.cfg.positional_embedding_type) not in ("standard", "rotary"):
            raise NotImplementedError(f"positions are given by {kind}")
        return partial(self._run_block, length)

    def _run_block(
        self, length: int, layer: int, hidden: Tensor, attention: Attention, exchange: Exchange
    ) -> Tensor:
        block = self.model.blocks[layer]
        lookups = {
            "apply_rotary": partial(_rotate, block.attn, attention, length),
            "apply_causal_mask": partial(_mask, block.attn, attention),
        }
        with overridden({block.attn: lookups}):
            return block(
                hidden.to(block.attn.b_O.device), past_kv_cache_entry=_CacheEntry(exchange)
            )

    def check_site(self, site: str, layers: Sequence[int] | None = None) -> None:
        if self.cfg.attn_only and site in ("resid_mid", "mlp_out"):
            raise AnchorlensError(f"This model has no site {site!r}: it has no MLP.")
        super().check_site(site, layers)

    def unembed(self, hidden: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        normed = self.model.ln_final(hidden[None]) if self.cfg.normalization_type else hidden[None]
        logits, cap = self.model.unembed(normed)[0], self.cfg.output_logits_soft_cap or 0
        return cap * torch.tanh(logits / cap) if cap > 0 else logits


def _rotate(
    attn: Any, attention: Attention, length: int, x: Tensor, offset: int, _: None
) -> Tensor:
    if length > len(attn.rotary_cos):
        attn._extend_rotary_embeddings(length)
    position = attention.position if offset else attention.key_position
    turned, rest = x.tensor_split([attn.cfg.rotary_dim], dim=-1)
    cos, sin = attn.rotary_cos[position][:, :, None], attn.rotary_sin[position][:, :, None]
    return torch.cat([turned * cos + attn.rotate_every_two(turned) * sin, rest], dim=-1)


def _mask(attn: Any, attention: Attention, scores: Tensor, *_: Any) -> Tensor:
    window = attn.cfg.window_size if attn.attn_type == "local" else None
    if (key := (window, scores.device)) not in attention.memo:
        hidden = ~attention.visible
        if window:
            hidden |= attention.position[:, :, None] - attention.key_position[:, None] >= window
        attention.memo[key] = hidden[:, None].to(scores.device)
    return scores.masked_fill(attention.memo[key], -torch.inf)
