"""Benchmarks on long rows, on questions that share a passage, and beside a user's hook."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import anchorlens as al
from benchmarks.bench import Bench
from benchmarks.by_hand import lengths, peers, sweeps
from benchmarks.by_hand.parts import in_parts
from benchmarks.primitives import TEMPLATES
from benchmarks.table import Benchmark

LENGTHS, MEMORY_LENGTH = (500, 2000, 4000), 8000
# A passage of XQuAD has about five questions, and is as long as ten questions with their answers.
_QUESTIONS, _FACTS = 5, 10
# Small enough that its weights and activations are nothing beside a mask with 8,000² entries.
_TINY = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 400}
# The other libraries' loops are no faster than that of transformers, and these are slow to repeat.
_LOOPS = ("transformers", "expert", "float64")
_ANSWER = al.LogProb("answer")


def long_rows(bench: Bench, _: int | None) -> Iterator[Benchmark]:
    for length in (n for n in LENGTHS if n <= bench.model.cfg.n_ctx):
        al.route(bench.model, length)
        row = _random_row(bench.model, length)
        ours = partial(al.read, bench.model, row, _ANSWER)
        # There is no edit to resume from.
        loops = _loops(bench, row, lengths.log_prob, names=("transformers", "float64"))
        yield Benchmark(f"read, {length} tokens", 1, ours, loops)


def memory(bench: Bench, _: int | None) -> Iterator[Benchmark]:
    """On a tiny Llama. The first of our calls includes the self-check at this length."""
    sizes = _TINY | {"num_hidden_layers": 3, "max_position_embeddings": MEMORY_LENGTH}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, initializer_range=0.2)
        )
    module = module.to(bench.module.device).eval().requires_grad_(False)
    model = al.load_model(copy.deepcopy(module), tokenizer=bench.model.tokenizer)
    al.route(model)
    tiny = replace(bench, module=module, runners={"transformers": peers.Transformers(module)})
    row, label = _random_row(model, MEMORY_LENGTH), f"tiny model, {MEMORY_LENGTH} tokens"
    ours = partial(al.read, model, row, _ANSWER)
    loops = _loops(tiny, row, lengths.log_prob)
    yield Benchmark(f"first read, {label}", 1, ours, loops, first_call=True)
    yield Benchmark(f"read, {label}", 1, ours, loops)

    def attribute() -> Tensor:
        return al.attribute(model, row, al.Ablate("subject", "mlp_out"), _ANSWER).effect

    yield Benchmark(f"attribute, {label}", 1, attribute, _loops(tiny, row, lengths.mlp_attribution))


def passages(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """A passage is made of other questions and their answers."""
    rows = rows or _QUESTIONS
    examples, asked = bench.examples(rows + _FACTS * -(-rows // _QUESTIONS)), []
    for row, example in enumerate(examples[:rows]):
        facts = examples[rows + row // _QUESTIONS * _FACTS :][:_FACTS]
        asked.append(replace(example, context=" ".join(f"{f.question} {f.answer}." for f in facts)))
    batch = al.encode(bench.model, asked, template="{context}\n" + TEMPLATES["bare"])
    al.route(bench.model, int(batch.lengths.max()))

    def ours() -> Tensor:
        return al.sweep(bench.model, batch, al.Knockout("question"), _ANSWER, al.window(5)).effect

    loops = _loops(bench, batch, lengths.question_knockout, bench.model.cfg.n_layers)
    yield Benchmark("window knockout of the question, shared passages", rows, ours, loops)


def users_hook(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """The hook adds a vector to the output of the middle layer's MLP."""
    model, n_layers = bench.model, bench.model.cfg.n_layers
    batch = al.encode(model, bench.examples(rows or 8), template=TEMPLATES["bare"])
    vector = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    vector, layer = vector.to(bench.module.lm_head.weight), n_layers // 2

    def ours() -> Tensor:
        with model.hooks([(f"blocks.{layer}.hook_mlp_out", lambda x, hook: x + vector)]):
            return al.sweep(model, batch, al.Knockout("subject"), _ANSWER, al.window(5)).effect

    loops = {
        name: [partial(lengths.steered, bench.runners[name].module, layer, vector, loop)]
        for name, (loop,) in _loops(bench, batch, sweeps.window_knockout, n_layers).items()
    }
    yield Benchmark("window knockout, with a user's hook", len(batch), ours, loops)


def _random_row(model: Any, length: int) -> al.Batch:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.cfg.d_vocab, (1, length), generator=generator)
    return al.Batch.from_rows(tokens, {"subject": [[5, 6, 7]], "answer": [[-3, -2, -1]]})


def _loops(
    bench: Bench,
    batch: al.Batch,
    loop: Callable[..., Tensor],
    *arguments: Any,
    names: tuple[str, ...] = _LOOPS,
) -> dict[str, list[Callable[[], Tensor]]]:
    over = partial(in_parts, batch=batch, device=bench.module.device)
    return {
        name: [partial(over, partial(loop, runner, *arguments))]
        for name, runner in bench.runners.items()
        if name in names
    }


BENCHMARKS = {
    "long-rows": long_rows,
    "memory": memory,
    "passages": passages,
    "users-hook": users_hook,
}
