"""The adapter for `HookedTransformer`, whose blocks take neither positions nor a full mask.

Its attention works both out from the shape of its input, in `apply_rotary` and `apply_causal_mask`.
While a block runs, those two methods are replaced by ones that use the engine's positions and mask.
For fused attention, so are the two that multiply by the keys and by the values.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapters.base import Adapter, Attention, BlockRunner, CacheUpdate, Hook
from anchorlens.models.adapters.masks import additive_mask
from anchorlens.models.modules import overridden

# Attention passes the length of the cached keys to `apply_rotary` with its queries, and 0 with its
# keys. A length of one therefore lets `_apply_rotary` tell the two apart.
_PAST_KEYS = torch.empty(0, 1)


class HookedAdapter(Adapter):
    """The adapter for `HookedTransformer`."""

    @property
    def embedding(self) -> Float[Tensor, "vocab d_embed"]:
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

        def run(layer: int, hidden: Tensor, attention: Attention, update: CacheUpdate) -> Tensor:
            block = self.model.blocks[layer]
            cache = SimpleNamespace(past_keys=_PAST_KEYS, append=update)
            methods = {
                "apply_rotary": partial(_apply_rotary, block.attn, attention, length),
                "apply_causal_mask": partial(_apply_mask, block.attn, attention),
            }
            if attention.attend:
                methods |= _fused_methods(block.attn, attention)
            with overridden({block.attn: methods}):
                return block(hidden.to(block.attn.b_O.device), past_kv_cache_entry=cache)

        return run

    def unembed(self, hidden: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        normed = self.model.ln_final(hidden[None]) if self.cfg.normalization_type else hidden[None]
        logits, cap = self.model.unembed(normed)[0], self.cfg.output_logits_soft_cap or 0
        return cap * torch.tanh(logits / cap) if cap > 0 else logits

    def new_cache(self, n_rows: int) -> Any:
        from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

        return TransformerLensKeyValueCache.init_cache(self.cfg, self.cfg.device, n_rows)

    def _cache_arguments(
        self, cache: Any, mask: Int[Tensor, "batch pos"], n_new: int
    ) -> dict[str, Any]:
        return {"attention_mask": mask[:, -n_new:], "past_kv_cache": cache}

    def check_site(self, site: str, layers: Sequence[int] | None = None) -> None:
        if self.cfg.attn_only and site in ("resid_mid", "mlp_in", "mlp_post", "mlp_out"):
            raise AnchorlensError(f"This model has no site {site!r}: it has no MLP.")
        super().check_site(site, layers)

    def hooks(self, site: str, layer: int, change: Callable[[Tensor], Tensor | None]) -> list[Hook]:
        if site != "mlp_in":
            return super().hooks(site, layer, change)
        # The block calls `hook_mlp_in` only if a flag is set. These hooks set it for that long,
        # so they also work as the `fwd_hooks` of a pass that the user makes.
        was_set = True

        def set_flag(_: Tensor) -> None:
            nonlocal was_set
            was_set, self.cfg.use_hook_mlp_in = self.cfg.use_hook_mlp_in, True

        def change_mlp_in(mlp_in: Tensor) -> Tensor | None:
            self.cfg.use_hook_mlp_in &= was_set
            return change(mlp_in)

        hooks = super().hooks
        return [*hooks("attn_out", layer, set_flag), *hooks(site, layer, change_mlp_in)]

    @contextmanager
    def attached(self, hooks: Iterable[Hook]) -> Iterator[None]:
        was_set = self.cfg.use_hook_mlp_in
        try:
            with super().attached(hooks):
                yield
        except BaseException:  # The pass may have stopped between the two hooks of `mlp_in`.
            self.cfg.use_hook_mlp_in = was_set
            raise


def _apply_rotary(
    attn: Any,
    attention: Attention,
    length: int,
    x: Float[Tensor, "sequence pos head d_head"],
    offset: int,
    _: None,
) -> Float[Tensor, "sequence pos head d_head"]:
    if length > len(attn.rotary_cos):
        attn._extend_rotary_embeddings(length)
    if (key := ("positions", x.device)) not in attention.memo:
        attention.memo[key] = attention.position.to(x.device), attention.key_position.to(x.device)
    position = attention.memo[key][0 if offset else 1]
    rotary, rest = x.tensor_split([attn.cfg.rotary_dim], dim=-1)
    cos, sin = attn.rotary_cos[position][:, :, None], attn.rotary_sin[position][:, :, None]
    return torch.cat([rotary * cos + attn.rotate_every_two(rotary) * sin, rest], dim=-1)


def _apply_mask(
    attn: Any, attention: Attention, scores: Float[Tensor, "sequence head query key"], *_: Any
) -> Float[Tensor, "sequence head query key"]:
    return scores.masked_fill(_mask(attn, attention, scores) < 0, -torch.inf)


def _mask(attn: Any, attention: Attention, like: Tensor) -> Float[Tensor, "sequence 1 query key"]:
    window = attn.cfg.window_size if attn.attn_type == "local" else None
    return additive_mask(attention, window, like.dtype, like.device)


def _fused_methods(attn: Any, attention: Attention) -> dict[str, Any]:
    """Methods that keep the queries and keys, and give them to the kernel with the values."""
    if (attn.cfg.attn_scores_soft_cap or 0) > 0 or getattr(attn.cfg, "use_attention_sinks", False):
        raise NotImplementedError("its scores are capped, or it has attention sinks")
    kept: list[Tensor] = []

    def keep(q: Tensor, k: Tensor) -> Tensor:
        kept.extend((q, k))
        return q.new_zeros(1, 1, 1, 1)

    def attend(v: Tensor, _: Tensor) -> Tensor:
        assert attention.attend
        q, k, v = (x.transpose(1, 2) for x in (*kept, v))
        z = attention.attend(q, k, v, _mask(attn, attention, q), 1 / float(attn.attn_scale))
        return attn.hook_z(z.transpose(1, 2).to(v.dtype))

    return {
        "calculate_attention_scores": keep,
        "apply_causal_mask": lambda scores, *_: scores,
        "calculate_z_scores": attend,
    }
