"""`TransformerBridge`: blocks take the arguments that transformers would give them.

Those arguments differ by family and by layer, so they are recorded from a pass in which the blocks
do nothing. Each later call takes the rows that it needs from the recorded masks and rotary tables.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapter import (
    EDGE_SITES,
    Adapter,
    Attention,
    BlockRunner,
    Exchange,
    Hook,
    Model,
    Stop,
)
from anchorlens.models.modules import overridden

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Everything:
    """Stands in for a mask of which any slice allows every key."""

    def __getitem__(self, _: Any) -> Tensor:
        return torch.tensor(True)


class _Cache:
    """Stands in for transformers' cache, whose keys are `[batch, head, pos, d_head]`."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values = self.exchange(keys.transpose(1, 2), values.transpose(1, 2))
        return keys.transpose(1, 2), values.transpose(1, 2)


class BridgeAdapter(Adapter):
    """The adapter for `TransformerBridge`."""

    def __init__(self, model: Model) -> None:
        if "blocks" not in model._modules:
            raise AnchorlensError(
                "This model is not one stack of decoder blocks, so it has no layers to sweep."
            )
        super().__init__(model)

    @property
    def needs_trials(self) -> bool:  # type: ignore[override]
        return self.device.type != "meta"

    @cached_property
    def edits_edges(self) -> bool:  # type: ignore[override]
        return all(_computes_attention(getattr(b, "attn", None)) for b in self.model.blocks)

    @cached_property
    def reads_patterns(self) -> bool:  # type: ignore[override]
        config = self.model.original_model.config.get_text_config()
        return self.edits_edges or config._attn_implementation == "eager"

    @property
    def embedding(self) -> Tensor:
        return self.model.original_model.get_input_embeddings().weight

    @property
    def stable_length(self) -> int:
        config = self.model.original_model.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
        return self.cfg.n_ctx

    def embed(
        self, tokens: Int[Tensor, " token"], positions: Int[Tensor, " token"]
    ) -> Float[Tensor, "token d_model"]:
        inputs = {"input_ids": tokens[:, None], "position_ids": positions[:, None]}
        ((args, _),) = self._record(1, inputs, use_cache=False)
        return args[0][:, 0]

    def block_runner(self, length: int) -> BlockRunner:
        # A second, padded row makes transformers build the mask even where it could do without.
        real = torch.ones(2, length := max(length, 2), dtype=torch.long)
        real[1, 0] = 0
        positions = torch.arange(length)[None]
        inputs = {"input_ids": real, "attention_mask": real, "position_ids": positions}
        recorded = self._record(self.n_layers, inputs, use_cache=True)
        blocks = list(self.model.blocks)
        # TransformerLens 3.9 does not know that transformers has renamed the argument to `cache`.
        needs_old_name = not hasattr(blocks[0].attn, "_kv_cache_from_kwargs")
        neo = self.model.original_model.config.model_type == "gpt_neo"
        index_masks = list(map(_move_mask_to_arguments, blocks, recorded)) if neo else None

        def run(layer: int, hidden: Tensor, attention: Attention, exchange: Exchange) -> Tensor:
            (_, *args), kwargs = recorded[layer]
            fit = partial(_fit, length, attention, hidden.dtype, cache := _Cache(exchange))
            named = {name: fit(value) for name, value in kwargs.items()}
            if needs_old_name and "past_key_values" not in named:
                named["layer_past"] = cache
            with overridden(index_masks[layer]) if index_masks else nullcontext():
                output = blocks[layer](hidden, *map(fit, args), **named)
            return output if isinstance(output, Tensor) else output[0]

        return run

    def _record(
        self, n_blocks: int, inputs: dict[str, Tensor], use_cache: bool
    ) -> list[_Arguments]:
        recorded: list[_Arguments] = []

        def record(*args: Any, **kwargs: Any) -> Tensor:
            recorded.append((args, kwargs))
            if len(recorded) == n_blocks:
                raise Stop
            return args[0]

        blocks = islice(self.model.blocks, n_blocks)
        with overridden({block: {"forward": record} for block in blocks}), suppress(Stop):
            inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
            self.model.original_model.base_model(**inputs, use_cache=use_cache)
        return recorded

    def unembed(self, hidden: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
        logits = self.model.unembed(self.model.ln_final(hidden[None]))[0]
        return self.model.adapter.apply_output_logits_transform(logits)

    def _positions(self, mask: Int[Tensor, "batch pos"]) -> dict[str, Tensor]:
        return {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}

    def end_tokens(self) -> set[int]:
        config = getattr(self.model.original_model, "generation_config", None)
        ends = getattr(config, "eos_token_id", None)
        return super().end_tokens() | set([ends] if isinstance(ends, int) else ends or [])

    def check_site(self, site: str, layers: Sequence[int] | None = None) -> None:
        super().check_site(site, layers)
        if site in EDGE_SITES and not self.edits_edges:
            raise AnchorlensError(
                "TransformerLens leaves this model's attention to transformers, so edits to "
                "attention edges would not take effect. Edit the sites k, v or z instead."
            )

    def hooks(self, site: str, layer: int, change: Callable[[Tensor], Tensor | None]) -> list[Hook]:
        if site != "resid_mid":
            return super().hooks(site, layer, change)
        # What the bridge's own resid_mid hook returns reaches the MLP but not the residual stream,
        # so write the attention output that leads to the wanted sum.
        entered: list[Tensor] = []

        def through_attention(attn_out: Tensor) -> Tensor | None:
            resid_pre = entered.pop().to(attn_out.device)
            target = change(resid_pre + attn_out)
            return None if target is None else target - resid_pre

        # The first norm's input, where there is one, comes after every hook on resid_pre.
        norm = f"blocks.{layer}.ln1.hook_in"
        entry = norm if norm in self._points else f"blocks.{layer}.hook_resid_pre"
        return [
            (entry, lambda activation, hook: entered.append(activation)),
            *super().hooks("attn_out", layer, through_attention),
        ]

    def _multiplies(self, module: nn.Module) -> bool:
        # In compatibility mode, a gated MLP goes past its linear layers to their weights.
        return super()._multiplies(module) or vars(module).get("_use_processed_weights", False)

    def _roots(self) -> list[nn.Module]:
        return [self.model, self.model.original_model]


def _move_mask_to_arguments(block: nn.Module, recorded: _Arguments) -> dict[nn.Module, Any]:
    """GPT-Neo applies its window by a key's index. Add it to the mask, which goes by position.

    Returns:
        What to override so that the block no longer applies it.
    """
    attention: Any = next(m for m in block.modules() if type(m).__name__ == "GPTNeoSelfAttention")
    mask = recorded[1]["attention_mask"]
    allowed = attention.bias[..., : mask.shape[-1], : mask.shape[-1]].to(mask.device)
    recorded[1]["attention_mask"] = allowed & (mask if mask.dtype == torch.bool else mask == 0)
    return {attention: {"bias": _Everything()}}


def _computes_attention(attention: Any) -> bool:
    return getattr(
        attention, "computes_attention_itself", type(attention).__name__ != "AttentionBridge"
    )


def _fit(length: int, attention: Attention, dtype: torch.dtype, cache: _Cache, value: Any) -> Any:
    """A recorded argument, made to suit the tokens of one call."""
    if hasattr(value, "get_seq_length"):
        return cache
    if isinstance(value, tuple):
        return tuple(_fit(length, attention, dtype, cache, item) for item in value)
    if not isinstance(value, Tensor) or value.ndim < 2 or length not in value.shape[1:3]:
        return value
    if id(value) not in attention.memo:
        rows = _mask(value, attention, dtype) if value.ndim == 4 else value[0][attention.position]
        attention.memo[id(value)] = rows
    return attention.memo[id(value)]


def _mask(recorded: Tensor, attention: Attention, dtype: torch.dtype) -> Tensor:
    """The additive mask for a call: what each token may see, within this layer's window."""
    allowed = recorded[0, 0] if recorded.dtype == torch.bool else recorded[0, 0] == 0
    visible = attention.visible.to(allowed.device)
    if not allowed[-1].all():
        visible = visible & allowed[attention.position[:, :, None], attention.key_position[:, None]]
    mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
    return mask[:, None]
