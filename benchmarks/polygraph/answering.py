"""The study's model, and the tokens that it read and wrote."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
from transformers import AutoModelForCausalLM, AutoTokenizer

import anchorlens as al


@dataclass(frozen=True)
class StudiedModel:
    """The model of a `study.json`, on the CPU. Its weights are loaded when they are first used."""

    info: Mapping[str, Any]

    @cached_property
    def prompt(self) -> al.qa.Prompt:
        return al.qa.Prompt.from_json(json.dumps(self.info["prompt"]))

    @cached_property
    def tokenizer(self) -> Any:
        return self._load(AutoTokenizer)

    @cached_property
    def module(self) -> Any:
        """The transformers model. Only eager attention gives the patterns that RAUQ reads."""
        dtype = self.info["model"]["dtype"]
        return self._load(AutoModelForCausalLM, dtype=dtype, attn_implementation="eager")

    @cached_property
    def wrapped(self) -> Any:
        """The same weights, for anchorlens."""
        return al.load_model(self.module, tokenizer=self.tokenizer)

    def answers(self, rows: pd.DataFrame) -> al.Batch:
        return al.qa.encode_answers(self.wrapped, rows, self.prompt)

    def prompts(self, rows: pd.DataFrame) -> list[list[int]]:
        return self.answers(rows).to_rows("answer.before")[0]

    def with_end(self, tokens: Sequence[int]) -> list[int]:
        """A response with its end-of-text token, which LM-Polygraph scores and a study drops.

        A response that was cut at a line break or at the length limit has none.
        """
        ids = [int(token) for token in tokens]
        cut = len(ids) >= self.prompt.max_new_tokens or "\n" in self.tokenizer.decode(ids[-1:])
        return ids if cut else [*ids, self.tokenizer.eos_token_id]

    def _load(self, kind: Any, **options: Any) -> Any:
        settings = self.info["settings"]
        return kind.from_pretrained(settings["model"], revision=settings["revision"], **options)
