"""Benchmarks in sampling, in steered generation, and in sampling and hooks on one row."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

import anchorlens as al
from benchmarks.bench import Bench
from benchmarks.by_hand import sampling
from benchmarks.table import Benchmark, uncompared

PROMPTS, SINGLE_PROMPTS, NEW_TOKENS = 32, 4, 16
SETTINGS = {"n": 8, "temperature": 0.8, "top_p": 0.9}


def samples(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """The two libraries draw other random numbers, so only the samples' lengths are compared."""
    prompts = _prompts(bench, rows)

    def lengths(write: Callable[..., list[list[int]]], model: Any) -> list[int]:
        return [len(tokens) for tokens in write(model, prompts, NEW_TOKENS, **SETTINGS)]

    ours = partial(lengths, generate, bench.model)
    peer = partial(lengths, sampling.sample, bench.module)
    yield Benchmark("eight samples of each prompt", len(prompts), ours, {"transformers": [peer]})


def steering(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    prompts, layer = _prompts(bench, rows), bench.model.cfg.n_layers // 2
    vector = torch.randn(bench.model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    edit = al.Add("generated", vector, "resid_pre")
    ours = partial(generate, bench.model, prompts, NEW_TOKENS, edit=edit, layers=layer)
    vector = vector.to(bench.module.device, bench.module.dtype)
    peer = partial(sampling.steer, bench.module, prompts, NEW_TOKENS, vector, layer)
    yield Benchmark("steered generation", len(prompts), ours, {"transformers": [peer]})


def one_row(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """Each row has a call of its own. The hook is the user's, and steers every token."""
    prompts, layer = _prompts(bench, rows or SINGLE_PROMPTS), bench.model.cfg.n_layers // 2
    vector = torch.randn(bench.model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    vector = vector.to(bench.module.device, bench.module.dtype)

    def each(write: Callable[..., list[list[int]]], model: Any, **options: Any) -> list[list[int]]:
        singles = (prompts[row].keep("all") for row in range(len(prompts)))
        return [write(model, single, NEW_TOKENS, **options)[0] for single in singles]

    drawn = SETTINGS | {"n": 1}
    peer = partial(each, sampling.sample, bench.module, **drawn)
    forms = [peer, partial(peer, prompt_lookup_num_tokens=7)]
    ours = uncompared(partial(each, generate, bench.model, **drawn))
    yield Benchmark("sampling, singly", len(prompts), ours, {"transformers": forms})

    def hooked() -> list[list[int]]:
        adapter = al.models.adapt(bench.model)
        with adapter.attached(adapter.hooks("resid_pre", layer, lambda x: x + vector)):
            return each(generate, bench.model)

    peer = partial(each, sampling.steer, bench.module, vector=vector, layer=layer, prompt_too=True)
    yield Benchmark("generate with a hook, singly", len(prompts), hooked, {"transformers": [peer]})


def generate(model: Any, prompts: al.Batch, new_tokens: int, **options: Any) -> list[list[int]]:
    """Our `generate`, made to write past an end token so that it does the same work as the peer."""
    with mock.patch.object(type(al.models.adapt(model)), "end_tokens", return_value=set()):
        return al.generate(model, prompts, max_new_tokens=new_tokens, **options).tokens


def _prompts(bench: Bench, rows: int | None) -> al.Batch:
    return al.encode(bench.model, list(map(al.Example, bench.questions(rows or PROMPTS).question)))


BENCHMARKS: dict[str, Callable[[Bench, int | None], Iterable[Benchmark]]] = {
    "sampling": samples,
    "steering": steering,
    "one-row-generation": one_row,
}
