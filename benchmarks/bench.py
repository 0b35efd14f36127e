"""The model in each library's form, and the questions to time it on."""

import copy
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
import transformers

import anchorlens as al
from anchorlens import qa
from benchmarks.by_hand import peers

LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


@dataclass(frozen=True)
class Bench:
    """A TransformerLens model, a transformers one with the same weights, and the peers on them."""

    model: Any
    module: Any
    runners: dict[str, Any]
    data: str
    seed: int

    @classmethod
    def of(cls, model: Any, module: Any, wanted: tuple[str, ...], data: str, seed: int) -> "Bench":
        module.requires_grad_(False)
        runners = {
            "transformers": peers.Transformers(module),
            "lens": peers.Lens(model),
            "tuned": peers.Tuned(module),
        }
        if "nnsight" in wanted:
            runners["nnsight"] = peers.NNsight(copy.deepcopy(module))
        if "float64" in wanted:
            runners["float64"] = peers.Transformers(copy.deepcopy(module).double())
        with torch.no_grad():
            for runner in runners.values():
                runner.run(peers.Pass(torch.ones(2, 8, dtype=torch.long, device=module.device)))
        al.route(model)
        return cls(model, module, runners, data, seed)

    def questions(self, count: int) -> pd.DataFrame:
        """A seeded sample of usable rows."""
        rows = qa.load(self.data, limit=2 * count + 8, seed=self.seed).to_pandas()
        return rows[rows.excluded.isna()][:count]

    def examples(self, count: int) -> list[al.Example]:
        """Questions that have a subject, with their gold answers."""
        rows = self.questions(count + count // 8 + 4)
        given = "subject" in rows and rows.subject.notna().all()
        subjects = (
            rows.subject
            if given
            else [s["subject"] for s in qa.question_spans(list(rows.question))]
        )
        found = zip(rows.question, rows.aliases, subjects, strict=True)
        return [al.Example(q, aliases[0], subject=s) for q, aliases, s in found if len(s)][:count]


def pretrained(name: str, hooked: bool) -> tuple[Any, Any]:
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if hooked:
        from transformer_lens import HookedTransformer

        return HookedTransformer.from_pretrained_no_processing(name, device="cpu"), module
    return al.load_model(name, device="cpu"), module


def random_8b(tokenizer: str) -> tuple[Any, Any]:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    with torch.device("cuda"):
        config = transformers.LlamaConfig(**LLAMA_8B)
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    wrapped = copy.deepcopy(module)
    wrapped.set_attn_implementation("eager")
    named = {"hf_config": wrapped.config, "tokenizer": al.models.load_tokenizer(tokenizer)}
    return build_bridge_from_module(wrapped, "LlamaForCausalLM", **named), module
