"""Run at the shapes of the paper's models, on random weights, and print time and peak memory.

    python scripts/llama_shapes.py 1b     # the whole study on a few rows, fp32: 5 GB of weights
    python scripts/llama_shapes.py 3b     # a sweep in bf16: 6.4 GB
    python scripts/llama_shapes.py 8b     # a sweep in bf16: 16 GB

The real weights are gated. Random ones say nothing about pathways, but show that the shapes, the
grouped heads and the rotary scaling run. The tokenizer is SmolLM2's, whose ids all fit.
"""

import argparse
import resource
import sys
import tempfile
import time
from typing import Any

import torch
from transformer_lens.model_bridge.sources import build_bridge_from_module
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import anchorlens as al
from anchorlens import qa

SCALED = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA_3_2 = {"rope_parameters": SCALED, "max_position_embeddings": 131_072}
LLAMA_3_2 |= {"tie_word_embeddings": True, "intermediate_size": 8192}
LLAMA_3 = {"rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0}}
LLAMA_3 |= {"max_position_embeddings": 8192, "intermediate_size": 14_336}
SHAPES = {
    "1b": LLAMA_3_2 | {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32},
    "3b": LLAMA_3_2 | {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24},
    "8b": LLAMA_3 | {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32},
}
TEMPLATE = "Q: {question}\nA:"


def random_llama(shape: str, dtype: torch.dtype) -> Any:
    """A bridge over random weights, made directly in `dtype` so that no second copy is held."""
    config = LlamaConfig(vocab_size=128_256, num_key_value_heads=8, **SHAPES[shape])
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    print(f"{module.num_parameters() / 1e9:.2f}B parameters in {dtype}")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    # Ids past the tokenizer's own have no text, so they must never be the likeliest.
    module.lm_head.weight.data[len(tokenizer) :] = 0
    return build_bridge_from_module(
        module.eval(),
        type(module).__name__,
        hf_config=config,
        tokenizer=tokenizer,
        model_name=shape,
    )


def whole_study(model: Any, rows: int) -> None:
    """Every stage. Random weights get nothing right, so one data set brings its own responses."""
    table = qa.load("atlas", limit=rows).to_pandas().drop(columns="excluded")
    responses = table["aliases"].str[0].where(table.index % 2 == 0, "Gotham")
    data = {"given": table.assign(response=responses), "generated": table[:4]}
    settings = {"prompt": TEMPLATE, "max_new_tokens": 3, "sample": {"heads": 1, "window": 4}}
    with tempfile.TemporaryDirectory() as out:
        study = al.run_study(model, data, out=out, **settings)
        if empty := [name for name, found in study.tables.items() if found.empty]:
            raise SystemExit(f"Empty tables: {empty}")
        print(study, study.info["seconds"], sep="\n")


def one_sweep(model: Any) -> None:
    """Window knockout of the subject, with the answer's log-probability as the readout."""
    pairs = {"Peru": "Lima", "Burkina Faso": "Ouagadougou"}
    examples = [al.Example(f"What is the capital of {s}?", a, subject=s) for s, a in pairs.items()]
    batch = al.encode(model, examples, template=TEMPLATE)
    effect = al.sweep(
        model, batch, al.Knockout("subject"), al.LogProb("answer"), al.window(5)
    ).effect
    if not (effect.isfinite().all() and effect.any()):
        raise SystemExit(f"No finite effect: {effect}")
    print(f"effect {tuple(effect.shape)} in {effect.dtype}, largest {effect.abs().max():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--rows", type=int, default=32, help="Rows of the 1b study.")
    arguments = parser.parse_args()
    whole = arguments.shape == "1b"
    model = random_llama(arguments.shape, torch.float32 if whole else torch.bfloat16)
    start = time.perf_counter()
    if whole:
        whole_study(model, arguments.rows)
    else:
        one_sweep(model)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"{time.perf_counter() - start:.0f} s, peak memory {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
