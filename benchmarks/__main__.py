"""Time anchorlens beside the best hand-written code, and print a table: `python -m benchmarks`."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import transformers
import tyro

import anchorlens as al
from anchorlens import qa
from benchmarks import by_hand, peers
from benchmarks.measure import LinearFlops, product_rate, timed

Work = Literal["cumulative", "window", "patching", "heads", "one-row", "generate"]
Peer = Literal["transformers", "lens", "nnsight", "borrowing", "loop", "lens.patching"]
ROWS = {"cumulative": 128, "window": 32, "patching": 32, "heads": 8, "one-row": 1, "generate": 128}
TEMPLATES = {"chat": "chat", "bare": "Q: {question}\nA:"}
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@dataclass(frozen=True)
class Options:
    """Time anchorlens beside hand-written code that gives the same numbers."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data: str = "popqa"
    """A data set's name or a file, as for `anchorlens study`."""
    work: tuple[Work, ...] = ("cumulative", "window", "patching", "heads", "one-row", "generate")
    prompt: tuple[Literal["chat", "bare"], ...] = ("chat", "bare")
    peers: tuple[Peer, ...] = ("transformers", "lens", "nnsight", "borrowing")
    """The ratio is against the fastest of transformers, lens and nnsight."""
    rows: int | None = None
    """Rows for every kind of work, in place of its usual number."""
    seed: int = 0
    hooked: bool = False
    """Use a HookedTransformer, which needs TransformerLens 3.9."""
    gpu_8b: bool = False
    """Use random bf16 weights in the shape of Llama-3-8B, with the tokenizer of --model."""


def load(options: Options) -> tuple[Any, Any]:
    """The TransformerLens model, and a transformers one with the same weights."""
    if options.gpu_8b:
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        with torch.device("cuda"):
            config = transformers.LlamaConfig(**LLAMA_8B)
            module = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16
            ).eval()
        wrapped, tokenizer = copy.deepcopy(module), al.models.load_tokenizer(options.model)
        wrapped.set_attn_implementation("eager")
        return build_bridge_from_module(
            wrapped, "LlamaForCausalLM", hf_config=wrapped.config, tokenizer=tokenizer
        ), module
    module = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.hooked:
        from transformer_lens import HookedTransformer

        return HookedTransformer.from_pretrained_no_processing(options.model, device="cpu"), module
    return al.load_model(options.model, device="cpu"), module


def examples(options: Options, count: int) -> list[al.Example]:
    """A seeded sample of questions, with their gold answers."""
    rows = qa.load(options.data, limit=2 * count + 8, seed=options.seed).to_pandas()
    rows = rows[rows.excluded.isna()]
    given = "subject" in rows and rows.subject.notna().all()
    subjects = (
        rows.subject if given else [s["subject"] for s in qa.question_spans(list(rows.question))]
    )
    found = zip(rows.question, rows.aliases, subjects, strict=True)
    return [al.Example(q, aliases[0], subject=s) for q, aliases, s in found if len(s)][:count]


def contest(
    work: str, model: Any, runners: dict[str, Any], rows: list[al.Example], template: str
) -> tuple[Callable[[], Any], dict[str, Callable[[], Any]]]:
    """Our way to do some work, and each peer's."""
    cfg, module = model.cfg, runners["transformers"].module
    if work == "generate":
        prompts = al.encode(model, [al.Example(row.question) for row in rows], template=template)
        theirs = partial(
            by_hand.generate, module, prompts, 16, [*al.models.adapt(model).end_tokens()]
        )
        return lambda: al.generate(model, prompts, max_new_tokens=16).tokens, {
            "transformers": theirs
        }

    batch = al.encode(model, rows, template=template)
    donor = al.Batch(
        batch.tokens + batch.anchors["subject"] * 7, batch.anchors, batch.attention_mask
    )
    weight = torch.randn(cfg.n_layers, cfg.d_model, generator=torch.Generator().manual_seed(0))
    probes = al.Probes(weight / cfg.d_model, torch.zeros(cfg.n_layers), "mlp_out", "answer.last")
    knockout, answer = al.Knockout("subject"), al.LogProb("answer")
    ours, loop = {
        "cumulative": (
            (knockout, probes, al.cumulative()),
            lambda p: partial(by_hand.two_passes, p, probes),
        ),
        "window": (
            (knockout, answer, al.window(5)),
            lambda p: partial(by_hand.window_knockout, p, cfg.n_layers),
        ),
        "patching": (
            (al.Patch("subject", donor), answer),
            lambda p: partial(by_hand.layer_patching, p),
        ),
        "heads": (
            (al.Patch("all", donor, "z"), answer, al.each_head()),
            lambda p: partial(by_hand.head_patching, p, cfg.n_heads, cfg.d_head),
        ),
    }["window" if work == "one-row" else work]
    loops = {name: loop(runner) for name, runner in runners.items()}
    if work == "cumulative":
        loops["loop"] = partial(by_hand.layer_loop, peers.Lens(model), probes)
    if work in ("patching", "heads"):
        loops["lens.patching"] = partial(by_hand.lens_patching, model, work == "heads")
    in_parts = partial(by_hand.in_parts, batch=batch, donor=donor, device=module.device)
    return lambda: al.sweep(model, batch, *ours).effect, {
        n: partial(in_parts, f) for n, f in loops.items()
    }


def difference(ours: Any, theirs: list[Any]) -> str:
    if isinstance(ours, list):
        return f"{sum(a != b for a, b in zip(ours, theirs[0], strict=True))} rows"
    return f"{max(float((ours - other).abs().max()) for other in theirs):.0e}"


def main(options: Options) -> None:
    if options.gpu_8b and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    os.environ["TQDM_DISABLE"] = "1"
    model, module = load(options)
    runners = {
        "transformers": peers.Transformers(module),
        "lens": peers.Lens(model),
        "borrowing": peers.Borrowing(module),
    }
    if "nnsight" in options.peers:
        runners["nnsight"] = peers.NNsight(copy.deepcopy(module))
    for runner in runners.values():
        timed(
            partial(
                runner.run, peers.Pass(torch.ones(2, 8, dtype=torch.long, device=module.device))
            ),
            0,
        )
    usual, rate = (product_rate(model.cfg.d_model, module.lm_head.weight, f) for f in (False, True))
    print(f"{options.model} on {options.data}, {torch.get_num_threads()} threads")
    print(f"Matrix products: {rate / 1e9:.0f} GFLOP/s at best, {usual / 1e9:.0f} by default\n")
    columns = [
        "work",
        "prompt",
        "rows",
        "ours",
        *options.peers,
        "ratio",
        "difference",
        "MB ours / peer",
        "of best rate",
    ]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")

    for work in options.work:
        rows = examples(options, options.rows or ROWS[work])
        for prompt in options.prompt:
            run, loops = contest(work, model, runners, rows, TEMPLATES[prompt])
            al.route(model)
            with al.options(progress=False):
                with LinearFlops() as flops:
                    run()
                ours = timed(run)
            theirs = {name: timed(loops[name]) for name in options.peers if name in loops}
            rivals = [
                t for name, t in theirs.items() if name in ("transformers", "lens", "nnsight")
            ]
            best = min(rivals or theirs.values(), key=lambda timing: timing.seconds)
            cells = [work, prompt, len(rows), f"{ours.seconds:.2f} s"]
            cells += [
                f"{theirs[name].seconds:.2f} s" if name in theirs else "" for name in options.peers
            ]
            cells += [
                f"{best.seconds / ours.seconds:.1f}x",
                difference(ours.result, [timing.result for timing in theirs.values()]),
                f"{ours.megabytes:.0f} / {best.megabytes:.0f}",
                f"{flops.total / ours.seconds / rate:.0%}",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options))
