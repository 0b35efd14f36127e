"""The adapter for `TransformerBridge`, whose blocks take the arguments that transformers gives.

Those arguments differ by family and by layer, so they are not built here. They are recorded from a
forward pass in which the blocks do nothing. Each later call of a block takes the rows that it needs
from the recorded masks and rotary tables, and puts the engine's KV cache in place of transformers'.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapters.base import (
    Adapter,
    Attend,
    Attention,
    BlockRunner,
    CacheUpdate,
    Hook,
    StopForward,
)
from anchorlens.models.adapters.checks import recurrent_layers
from anchorlens.models.adapters.fusing import stand_ins
from anchorlens.models.adapters.masks import additive_mask, allowed, only_last_rows, window_of
from anchorlens.models.adapters.shortcuts import past_idle_wrappers
from anchorlens.models.adapters.shorter_forms import shorter_forms
from anchorlens.models.adapters.sites import EDGE_SITES, hook_name
from anchorlens.models.modules import Model, overridden
from anchorlens.transfers import sent, take


class BridgeAdapter(Adapter):
    """The adapter for `TransformerBridge`."""

    # Set once a recorded pass has shown that `embed` need not start a pass of its own.
    _only_looks_up = False

    def __init__(self, model: Model) -> None:
        if "blocks" not in model._modules:
            raise AnchorlensError(
                "This model is not one stack of decoder blocks, so it has no layers to sweep."
            )
        super().__init__(model)

    @property
    def _inner_model(self) -> Any:
        return self.model.original_model

    @property
    def needs_trials(self) -> bool:  # type: ignore[override]
        return self.device.type != "meta"

    @cached_property
    def edits_edges(self) -> bool:  # type: ignore[override]
        return all(_computes_attention(getattr(b, "attn", None)) for b in self.model.blocks)

    @cached_property
    def reads_patterns(self) -> bool:  # type: ignore[override]
        config = self._inner_model.config.get_text_config()
        return self.edits_edges or config._attn_implementation == "eager"

    @property
    def embedding(self) -> Float[Tensor, "vocab d_embed"]:
        return self._inner_model.get_input_embeddings().weight

    @property
    def stable_length(self) -> int:
        rope = getattr(self._inner_model.config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        return self.cfg.n_ctx

    def embed(
        self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]
    ) -> Float[Tensor, "token d_model"]:
        if self._only_looks_up:
            return self._inner_model.get_input_embeddings()(sent(tokens[None], self.device))[0]
        inputs = {"input_ids": tokens[:, None], "position_ids": positions[:, None]}
        hidden, *_ = self._record_arguments(1, inputs, use_cache=False)[0][0]
        return hidden[:, 0]

    def block_runner(self, length: int) -> BlockRunner:
        # A second, padded row makes transformers build the mask even where it could do without.
        length = max(length, 2)
        real = torch.ones(2, length, dtype=torch.long)
        real[1, 0] = 0
        positions = torch.arange(length)[None]
        inputs = {"input_ids": real, "attention_mask": real, "position_ids": positions}
        with only_last_rows(self._inner_model):
            recorded = self._record_arguments(self.n_layers, inputs, use_cache=True)
        self._only_looks_up = self._is_lookup(real, recorded[0][0][0])
        blocks = list(self.model.blocks)
        # TransformerLens 3.9 looks for the cache under the name that transformers used to give it.
        needs_layer_past = not hasattr(blocks[0].attn, "_kv_cache_from_kwargs")
        overrides = []
        if self._inner_model.config.model_type == "gpt_neo":
            pairs = zip(blocks, recorded, strict=True)
            overrides = [_move_neo_window_to_mask(block, kwargs) for block, (_, kwargs) in pairs]

        def run(layer: int, hidden: Tensor, attention: Attention, update: CacheUpdate) -> Tensor:
            (_, *args), kwargs = recorded[layer]
            cache = _transformers_cache(update, attention.attend)
            for_call = partial(_argument_for_call, length, attention, hidden.dtype, cache)
            kwargs = {name: for_call(value) for name, value in kwargs.items()}
            if needs_layer_past and "past_key_values" not in kwargs:
                kwargs["layer_past"] = cache
            with overridden(overrides[layer]) if overrides else nullcontext():
                output = blocks[layer](hidden, *map(for_call, args), **kwargs)
            return output if isinstance(output, Tensor) else output[0]

        return run

    def _is_lookup(self, tokens: Int[Tensor, "row pos"], hidden: Tensor) -> bool:
        """Whether the first block's input is just the tokens' embeddings, with nothing added."""
        found = self._inner_model.get_input_embeddings()(tokens.to(self.device))
        alike = (found.dtype, found.device) == (hidden.dtype, hidden.device)
        return alike and torch.equal(found, hidden) and bool(found[0, -1].any())

    def _record_arguments(
        self, n_blocks: int, inputs: dict[str, Tensor], use_cache: bool
    ) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
        """The positional and keyword arguments that transformers gives to the first blocks."""
        recorded = []

        def record(*args: Any, **kwargs: Any) -> Tensor:
            recorded.append((args, kwargs))
            if len(recorded) == n_blocks:
                raise StopForward
            return args[0]

        blocks = islice(self.model.blocks, n_blocks)
        with overridden({block: {"forward": record} for block in blocks}), suppress(StopForward):
            inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
            self._inner_model.base_model(**inputs, use_cache=use_cache)
        return recorded

    def unembed(self, hidden: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        logits = self.model.unembed(self.model.ln_final(hidden[None]))[0]
        return self.model.adapter.apply_output_logits_transform(logits)

    def new_cache(self, n_rows: int) -> Any:
        from transformers import DynamicCache

        # Given the config, it has room for recurrent states, but drops keys outside a window.
        config = self._inner_model.config if recurrent_layers(self) else None
        return DynamicCache(config=config)

    def _cache_arguments(
        self, cache: Any, mask: Int[Tensor, "batch pos"], n_new: int
    ) -> dict[str, Any]:
        positions = self._position_arguments(mask)["position_ids"][:, -n_new:]
        cached = {"past_key_values": cache, "use_cache": True}
        return {"attention_mask": mask, "position_ids": positions, **cached}

    def _position_arguments(self, mask: Int[Tensor, "batch pos"]) -> dict[str, Tensor]:
        return {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}

    def end_tokens(self) -> set[int]:
        config = getattr(self._inner_model, "generation_config", None)
        ends = getattr(config, "eos_token_id", None)
        return super().end_tokens() | set([ends] if isinstance(ends, int) else ends or [])

    def check_site(self, site: str, layers: Sequence[int] | None = None) -> None:
        super().check_site(site, layers)
        if site in EDGE_SITES and not self.edits_edges:
            raise AnchorlensError(
                "TransformerLens leaves this model's attention to transformers, so edits to "
                "attention edges would not take effect. Edit the sites q, k, v or z instead."
            )

    def _hook_name(self, site: str, layer: int) -> str:
        if site != "mlp_in":
            return super()._hook_name(site, layer)
        # `hook_mlp_in` fires only if the user has set a flag. These hold the same, and always fire.
        direct = vars(self.model.blocks[layer]).get("mlp_reads_resid_directly")
        return f"blocks.{layer}.{'mlp' if direct else 'ln2'}.hook_in"

    @cached_property
    def n_neurons(self) -> int:  # type: ignore[override]
        # The config may give the width of an expert, or a setting that the family does not use.
        for layer in range(self.n_layers):
            if self.has_site("mlp_post", layer):
                parts = self.model.blocks[layer].mlp._modules
                projection = parts.get("out", parts.get("dense_out"))
                # GPT-2's Conv1D calls it `nx`.
                widths = (getattr(projection, name, None) for name in ("in_features", "nx"))
                return next(filter(None, widths), self.cfg.d_mlp)
        return self.cfg.d_mlp

    def hooks(self, site: str, layer: int, change: Callable[[Tensor], Tensor | None]) -> list[Hook]:
        if site != "resid_mid":
            return super().hooks(site, layer, change)
        # What the bridge's own resid_mid hook returns reaches the MLP but not the residual stream.
        # So these hooks write the attention output that adds up to the wanted resid_mid.
        block_inputs: list[Tensor] = []

        def change_attn_out(attn_out: Tensor) -> Tensor | None:
            resid_pre = block_inputs.pop().to(attn_out.device)
            resid_mid = change(resid_pre + attn_out)
            return None if resid_mid is None else resid_mid - resid_pre

        # The first norm's input, where there is one, comes after every hook on resid_pre.
        norm_input = f"blocks.{layer}.ln1.hook_in"
        entry = norm_input if norm_input in self._hook_points else hook_name("resid_pre", layer)
        return [
            (entry, lambda activation, hook: block_inputs.append(activation)),
            *super().hooks("attn_out", layer, change_attn_out),
        ]

    @contextmanager
    def shortcuts(self) -> Iterator[None]:
        with (
            past_idle_wrappers(self.model, self.fused),
            overridden(shorter_forms(self.all_modules)),
        ):
            yield

    @cached_property
    def multipliers(self) -> set[nn.Module]:
        # With processed weights, a gated MLP reads its linear layers' weights and never calls them.
        mlps = (block._modules.get("mlp") for block in self.model.blocks)
        processed = {mlp for mlp in mlps if mlp and vars(mlp).get("_use_processed_weights")}
        return super().multipliers | processed


def _computes_attention(attention: Any) -> bool:
    """Whether the bridge computes a layer's attention itself, or leaves it to transformers."""
    by_class = type(attention).__name__ != "AttentionBridge"
    return getattr(attention, "computes_attention_itself", by_class)


def _transformers_cache(update_cache: CacheUpdate, attend: Attend | None) -> Any:
    """An object that serves as transformers' cache, whose keys are `[batch, head, pos, d_head]`."""

    def update(keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = update_cache(keys.transpose(1, 2), values.transpose(1, 2))
        keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        return stand_ins(keys, values, attend) if attend else (keys, values)

    return SimpleNamespace(update=update)


def _argument_for_call(
    length: int, attention: Attention, dtype: torch.dtype, cache: Any, value: Any
) -> Any:
    """An argument that was recorded for `length` positions, for the tokens of one call."""
    if id(value) in attention.memo:
        return attention.memo[id(value)]
    if isinstance(value, tuple):
        return tuple(_argument_for_call(length, attention, dtype, cache, item) for item in value)
    if not isinstance(value, Tensor):
        return cache if hasattr(value, "get_seq_length") else value
    if value.ndim < 2 or length not in value.shape[1:]:
        return value
    # What is left is a mask, or a table with an entry for each position, such as rotary angles.
    attention.memo[id(value)] = (
        additive_mask(attention, window_of(value), dtype, value.device)
        if value.ndim == 4
        else take(value[0], attention.position)
    )
    return attention.memo[id(value)]


def _move_neo_window_to_mask(block: nn.Module, kwargs: dict[str, Any]) -> dict[nn.Module, Any]:
    """Add GPT-Neo's window to a block's recorded mask, and return the override that turns it off.

    GPT-Neo applies its window by a key's index. The engine's keys are not in order of position.
    """
    attention: Any = next(m for m in block.modules() if type(m).__name__ == "GPTNeoSelfAttention")
    mask = kwargs["attention_mask"]
    window = attention.bias[..., mask.shape[-1] - 1, None, : mask.shape[-1]].to(mask.device)
    kwargs["attention_mask"] = window & allowed(mask)
    return {attention: {"bias": _AllTrueMask()}}


class _AllTrueMask:
    """A mask of any size that allows every key."""

    def __getitem__(self, _: Any) -> Tensor:
        return torch.tensor(True)
