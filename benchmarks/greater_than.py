"""Hanna et al.'s (2023) greater-than task: which two digits can end "from 1751 to 17"?"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

import anchorlens as al

NOUNS = (
    "war", "siege", "reign", "truce", "treaty", "feud", "revolt", "famine", "drought", "voyage",
    "dynasty", "expedition",
)  # fmt: skip
PROMPT = "The {0} lasted from the year {1}{2:02} to the year {1}".format


@dataclass(frozen=True)
class GreaterThan:
    """Clean prompts, corrupted ones whose year ends in 01, and each clean year's last digits."""

    clean: al.Batch
    corrupted: al.Batch
    years: Int[Tensor, " row"]
    digits: Int[Tensor, " 100"]

    @classmethod
    def of(
        cls, model: Any, clean: Sequence[str], corrupted: Sequence[str], years: Sequence[int]
    ) -> "GreaterThan":
        digits = [_tokens(model, f"{n:02}")[-1] for n in range(100)]
        batches = (al.encode_text(model, list(texts)) for texts in (clean, corrupted))
        return cls(*batches, torch.tensor(list(years)), torch.tensor(digits))

    @classmethod
    def generate(cls, model: Any, rows: int, seed: int) -> "GreaterThan":
        """Random rows, of years that are split into tokens as the year 01 of their century is."""
        rng, drawn = random.Random(seed), []
        while len(drawn) < rows:
            noun, century, year = rng.choice(NOUNS), rng.randint(11, 17), rng.randint(2, 98)
            own, first = (_tokens(model, f" {century}{n:02}") for n in (year, 1))
            if len(own) == len(first) > 1 and own[0] == first[0]:
                drawn.append((PROMPT(noun, century, year), PROMPT(noun, century, 1), year))
        return cls.of(model, *zip(*drawn, strict=True))

    def score(
        self, logits: Float[Tensor, "row vocab"], rows: Int[Tensor, " row"]
    ) -> Float[Tensor, " row"]:
        """The probability of the years after each row's own, less that of the others."""
        signs = torch.where(torch.arange(100) > self.years[rows, None], 1, -1)
        return (logits.softmax(-1)[:, self.digits] * signs.to(logits.device)).sum(-1)

    @property
    def readout(self) -> al.Metric:
        def probability_difference(logits: Tensor, batch: al.Batch) -> Tensor:
            return self.score(logits[batch.mask("all.last")], batch.rows)

        return al.Metric(probability_difference, at="all.last")


def _tokens(model: Any, text: str) -> list[int]:
    return model.tokenizer.encode(text, add_special_tokens=False)
