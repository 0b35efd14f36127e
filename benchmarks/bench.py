"""The model in each library's form, and the questions to time it on."""

import copy
import random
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
# The widths of Pythia-14M, as a Llama with four layers and a small vocabulary.
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "vocab_size": 4096,
}
# Each is one token in any usual vocabulary.
FILLERS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "as", "was", "with")


@dataclass(frozen=True)
class Bench:
    """A TransformerLens model, a transformers one with the same weights, and the peers on them.

    `filler` is how many random words follow each question, to make its row long.
    """

    model: Any
    module: Any
    runners: dict[str, Any]
    data: str
    seed: int
    filler: int = 0

    @classmethod
    def of(cls, model: Any, module: Any, wanted: tuple[str, ...], data: str, seed: int) -> "Bench":
        module.requires_grad_(False)
        runners = {
            "transformers": peers.Transformers(module),
            "lens": peers.Lens(model),
            "expert": peers.Expert(module),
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
        rows, draw = rows[rows.excluded.isna()][:count], random.Random(self.seed).choices
        longer = [" ".join([question, *draw(FILLERS, k=self.filler)]) for question in rows.question]
        return rows.assign(question=longer)

    def multipliers(self) -> set[torch.nn.Module]:
        """The modules of all the peers that multiply by weights."""
        held = {runner.module for runner in self.runners.values() if hasattr(runner, "module")}
        modules = (module for each in held for module in each.modules())
        theirs = {m for m in modules if any(w.ndim > 1 for w in m.parameters(recurse=False))}
        return theirs | al.models.adapt(self.model).multipliers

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


def random_llama(
    shape: dict[str, int], tokenizer: Any, device: str, dtype: torch.dtype
) -> tuple[Any, Any]:
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    config = transformers.LlamaConfig(**shape)
    with torch.device(device):
        torch.manual_seed(0)
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    wrapped = copy.deepcopy(module)
    wrapped.set_attn_implementation("eager")
    named = {"hf_config": wrapped.config, "tokenizer": tokenizer}
    return build_bridge_from_module(wrapped, "LlamaForCausalLM", **named), module
