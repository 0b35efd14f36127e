"""Greedy answers from transformers' `generate`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import anchorlens as al


def forms(
    module: Any, prompts: al.Batch, max_new_tokens: int, ends: list[int]
) -> list[Callable[[], list[list[int]]]]:
    """The variants to time: large and small batches, and for one row, prompt lookup."""
    run = partial(generate, module, prompts, max_new_tokens, ends)
    if len(prompts) == 1:
        return [run, partial(run, prompt_lookup_num_tokens=7)]
    return [run, partial(run, batch_rows=32)] if len(prompts) > 32 else [run]


def line_ends(tokenizer: Any) -> list[int]:
    """The tokens that end a response of one line."""
    return [tokenizer.eos_token_id, *tokenizer.encode("\n", add_special_tokens=False)]


def generate(
    module: Any,
    prompts: al.Batch,
    max_new_tokens: int,
    ends: list[int],
    batch_rows: int = 128,
    **options: Any,
) -> list[list[int]]:
    """In batches sorted by length. Each answer is cut before the token that ends it."""
    answers = {}
    for rows in prompts.lengths.argsort().tensor_split(-(-len(prompts) // batch_rows)):
        real = prompts.real[rows, : prompts.lengths[rows].max()].flip(1)
        tokens = torch.zeros_like(real, dtype=torch.long)
        tokens[real] = prompts.tokens[rows][prompts.real[rows]]
        output = module.generate(
            tokens.to(module.device),
            attention_mask=real.long().to(module.device),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            eos_token_id=ends,
            pad_token_id=ends[0],
            **options,
        )
        written = output[:, real.shape[1] :][:, :max_new_tokens].tolist()
        for row, new in zip(rows.tolist(), written, strict=True):
            answers[row] = new[: min([new.index(end) for end in ends if end in new], default=None)]
    return [answers[row] for row in range(len(prompts))]
