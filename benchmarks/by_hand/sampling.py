"""Samples and steered text from transformers' `generate`. No row ends before the length limit."""

from typing import Any

import torch
from torch import Tensor

import anchorlens as al


def generate(module: Any, prompts: al.Batch, new_tokens: int, **options: Any) -> list[list[int]]:
    """All prompts in one batch, padded on the left."""
    real = prompts.real.flip(1)
    tokens = torch.zeros_like(real, dtype=torch.long)
    tokens[real] = prompts.tokens.cpu()[prompts.real]
    output = module.generate(
        tokens.to(module.device),
        attention_mask=real.long().to(module.device),
        max_new_tokens=new_tokens,
        eos_token_id=None,
        pad_token_id=0,
        **options,
    )
    return output[:, real.shape[1] :].tolist()


def sample(
    module: Any, prompts: al.Batch, new_tokens: int, n: int, **options: Any
) -> list[list[int]]:
    """`n` samples of each prompt. By default transformers would keep only the top 50 tokens."""
    options = {"do_sample": True, "num_return_sequences": n, "top_k": 0} | options
    return generate(module, prompts, new_tokens, **options)


def steer(
    module: Any,
    prompts: al.Batch,
    new_tokens: int,
    vector: Tensor,
    layer: int,
    prompt_too: bool = False,
) -> list[list[int]]:
    """Greedy text, with a vector added to a block's input at each new token."""

    def add(_: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return (args[0] + vector, *args[1:]) if prompt_too or args[0].shape[1] == 1 else None

    blocks = getattr(module.base_model, "layers", None) or module.base_model.h
    with blocks[layer].register_forward_pre_hook(add):
        return generate(module, prompts, new_tokens, do_sample=False)
