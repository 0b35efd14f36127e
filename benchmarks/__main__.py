"""Time anchorlens beside the best hand-written code, and print a table: `python -m benchmarks`."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
import tyro

import anchorlens as al
from benchmarks import (
    attribution,
    calls,
    circuits,
    edits,
    features,
    lengths,
    maps,
    primitives,
    readouts,
    release,
    sampling,
    study,
)
from benchmarks.bench import LLAMA_8B, Bench, pretrained, random_llama
from benchmarks.measure import product_rate
from benchmarks.table import BASELINES, Table

Work = Literal[
    "cumulative", "window", "patching", "heads", "one-row", "attribution", "generate",
    "positions", "queries", "layer-edits", "attention-edits", "held-edits", "readouts",
    "several-readouts", "sampling", "steering", "one-row-generation", "integrated", "circuits",
    "edges", "paths", "long-rows", "memory", "passages", "users-hook",
    "probes", "score", "spans", "bootstrap", "startup", "study", "calls", "growth",
]  # fmt: skip
Peer = Literal[
    "transformers", "lens", "nnsight", "sklearn",
    "expert", "loop", "lens.patching", "plain", "float64",
]  # fmt: skip
MODULES = (features, maps, edits, readouts, sampling, attribution, circuits, lengths)
BENCHMARKS = {name: work for module in MODULES for name, work in module.BENCHMARKS.items()}


@dataclass(frozen=True)
class Options:
    """Time anchorlens beside hand-written code that gives the same numbers."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data: str = "popqa"
    """A data set's name or a file. The probes and the study use the built-in questions."""
    work: tuple[Work, ...] = get_args(Work)
    prompt: tuple[Literal["chat", "bare"], ...] = ("chat", "bare")
    peers: tuple[Peer, ...] = (*BASELINES, "expert")
    """Ratios are against the fastest of the first four or, with none of those, of the rest."""
    rows: int | None = None
    """Rows for every kind of work, in place of its usual number."""
    at_least: float = 2.0
    """Repeat work until it has taken this many seconds. The fastest run counts."""
    rounds: int = 1
    """Let ours and the peers take this many turns, on a machine whose speed drifts."""
    count_flops: bool = False
    """Run our work once more, to give its rate as a share of the machine's best."""
    release: str | None = None
    """A git revision. Time only the default study's stages, beside those of that revision."""
    singly: bool = False
    """Sweep and generate for one row at a time."""
    seed: int = 0
    hooked: bool = False
    """Use a HookedTransformer, which needs TransformerLens 3.9."""
    gpu_8b: bool = False
    """Sweep and generate on random bf16 weights in Llama-3-8B's shape, with --model's tokenizer."""


def main(options: Options) -> None:
    if options.gpu_8b and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    if options.release:
        release.race(options.release, options.model, options.rows)
        return
    if options.gpu_8b:
        tokenizer = al.models.load_tokenizer(options.model)
        models = random_llama(LLAMA_8B, tokenizer, "cuda", torch.bfloat16)
    else:
        models = pretrained(options.model, options.hooked)
    bench = Bench.of(*models, options.peers, options.data, options.seed)
    like, width = bench.module.lm_head.weight, bench.model.cfg.d_model
    usual, rate = (product_rate(width, like, fastest) for fastest in (False, True))
    print(f"{options.model} on {options.data}, {torch.get_num_threads()} threads")
    print(f"Matrix products: {rate / 1e9:.0f} GFLOP/s at best, {usual / 1e9:.0f} by default\n")
    rate = rate if options.count_flops else 0
    table = Table(options.peers, bench.multipliers(), options.at_least, rate, options.rounds)
    table.start()
    for work in options.work:
        if work in primitives.ROWS:
            for prompt in options.prompt:
                table.run(primitives.contest(bench, work, prompt, options.rows, options.singly))
        elif options.gpu_8b:
            continue  # Random weights give no right answers.
        elif work == "study":
            study.race(bench, options.rows, table)
        elif work == "calls":
            calls.race(bench, options.rows, table)
        elif work == "growth":
            calls.growth(bench, options.rows)
        else:
            for benchmark in BENCHMARKS[work](bench, options.rows):
                table.run(benchmark)


if __name__ == "__main__":
    with al.options(progress=False):
        main(tyro.cli(Options))
