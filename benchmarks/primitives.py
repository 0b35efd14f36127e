"""Benchmarks in sweeps, attribution and generation."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch

import anchorlens as al
from benchmarks.bench import Bench
from benchmarks.by_hand import generation, gradients, sweeps
from benchmarks.by_hand.parts import in_parts
from benchmarks.table import Benchmark

ROWS = {
    "cumulative": 128,
    "window": 32,
    "patching": 32,
    "heads": 8,
    "one-row": 4,
    "attribution": 32,
    "generate": 128,
}
TEMPLATES = {"chat": "chat", "bare": "Q: {question}\nA:"}
NEW_TOKENS = 16


def contest(bench: Bench, work: str, prompt: str, rows: int | None, singly: bool) -> Benchmark:
    """With `singly`, each row has a call of its own, and the times add up."""
    examples, label = bench.examples(rows or ROWS[work]), f"{work}, {prompt}"
    if work != "one-row" and not singly:
        return _benchmark(bench, label, work, examples, TEMPLATES[prompt])
    work = "window" if work == "one-row" else work
    each = [_benchmark(bench, label, work, [example], TEMPLATES[prompt]) for example in examples]
    peers = {
        name: [partial(_joined, form) for form in zip(*(c.peers[name] for c in each), strict=True)]
        for name in each[0].peers
    }
    return Benchmark(f"{label}, singly", len(each), partial(_joined, [c.ours for c in each]), peers)


def _joined(runs: Sequence[Callable[[], Any]]) -> Any:
    results = [run() for run in runs]
    return list(chain(*results)) if isinstance(results[0], list) else torch.cat(results)


def _benchmark(
    bench: Bench, label: str, work: str, examples: list[al.Example], template: str
) -> Benchmark:
    model = bench.model
    if work == "generate":
        prompts = al.encode(
            model, [al.Example(row.question) for row in examples], template=template
        )
        ends = list(al.models.adapt(model).end_tokens())
        peers = {"transformers": generation.forms(bench.module, prompts, NEW_TOKENS, ends)}

        def ours() -> Any:
            return al.generate(model, prompts, max_new_tokens=NEW_TOKENS).tokens

    else:
        batch = al.encode(model, examples, template=template)
        # The donor has other subject tokens. Which ones does not matter for the time.
        other = batch.tokens + batch.anchors["subject"] * 7
        donor = al.Batch(other % model.cfg.d_vocab, batch.anchors, batch.attention_mask)
        arguments, loops = _sweep(bench, work, donor)
        over = partial(in_parts, batch=batch, device=bench.module.device, donor=donor)
        peers = {name: [partial(over, loop)] for name, loop in loops.items()}

        def ours() -> Any:
            run = al.attribute if work == "attribution" else al.sweep
            return run(model, batch, *arguments).effect

    plain = al.options(route="plain")(ours)
    return Benchmark(label, len(examples), ours, peers | {"plain": [plain]})


def _sweep(bench: Bench, work: str, donor: al.Batch) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Our arguments for a sweep, and each peer's loop over a part of the batch."""
    cfg, runners = bench.model.cfg, bench.runners
    knockout, answer = al.Knockout("subject"), al.LogProb("answer")
    by_head = al.Patch("all", donor, "z"), answer, al.each_head()

    def on_each(loop: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        return {name: partial(loop, runner, *arguments) for name, runner in runners.items()}

    if work == "cumulative":
        weight = torch.randn(cfg.n_layers, cfg.d_model, generator=torch.Generator().manual_seed(0))
        probes = al.Probes(
            weight / cfg.d_model, torch.zeros(cfg.n_layers), "mlp_out", "answer.last"
        )
        slow = {"loop": partial(sweeps.layer_loop, runners["lens"], probes)}
        return (knockout, probes, al.cumulative()), on_each(sweeps.two_passes, probes) | slow
    if work == "window":
        return (knockout, answer, al.window(5)), on_each(sweeps.window_knockout, cfg.n_layers)
    if work == "attribution":
        loop = partial(gradients.head_attribution, runners["transformers"], cfg.n_heads)
        return by_head, {"transformers": loop}
    slow = {"lens.patching": partial(sweeps.lens_patching, bench.model, work == "heads")}
    if work == "heads":
        return by_head, on_each(sweeps.head_patching, cfg.n_heads, cfg.d_head) | slow
    return (al.Patch("subject", donor), answer), on_each(sweeps.layer_patching) | slow
