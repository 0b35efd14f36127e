"""Reads a detector's probes from the passes in which the model answers.

The exact answer's tokens are known only once the response is complete. So the probes are applied to
every token as it runs, which leaves a few numbers for each token. The anchors then pick from those.
"""

from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import Batch, Generation, TokenScores, generate, read
from anchorlens.detect.features import SITE, UNTOUCHED
from anchorlens.engine.generation.projection import Projection
from anchorlens.qa.responses import Runner

_Tokens = tuple[int, ...]


class Recorder(Runner):
    """Runs the model for `qa.answer`, and computes the terms of a `LinearScore` in those passes.

    `weights` are the score's own, by the name of the activations that they read.
    """

    def __init__(self, weights: Mapping[str, Float[Tensor, "layer d_model"]]) -> None:
        self.weights = weights
        self.projection = Projection(SITE, torch.stack(list(weights.values()), -1))
        # Every term at each token that `generate` ran, by those tokens.
        self._generated: dict[_Tokens, Float[Tensor, "pos term"]] = {}
        # The terms that were read at an anchor, by the tokens up to it and the term's index.
        self._read: dict[tuple[_Tokens, int], float] = {}

    def generate(self, model: Any, prompts: Batch, **options: Any) -> Generation:
        written = self._generate(model, prompts, **options)
        rows = zip(prompts.to_rows()[0], written.tokens, written.projected, strict=True)
        self._generated |= {(*old, *new)[: len(terms)]: terms for old, new, terms in rows}
        return written

    def token_scores(self, model: Any, batch: Batch) -> Float[Tensor, "row pos 2"]:
        return self._run(model, batch, scores=TokenScores("answer"))["scores"]

    def terms(self, model: Any, batch: Batch) -> dict[str, Float[Tensor, " example"]]:
        """The terms for the rows that were just answered. What was recorded is then dropped."""
        terms = self._recorded(batch)
        # The model never reads the token at which it was stopped. If a probe needs it, it runs now.
        if (missing := terms.isnan().any(1)).any():
            self._run(model, batch[missing])
            terms = self._recorded(batch)
        self._generated, self._read = {}, {}
        return dict(zip(self.weights, terms.T, strict=True))

    def _generate(self, model: Any, prompts: Batch, **options: Any) -> Generation:
        return generate(model, prompts, project=self.projection, **options)

    def _run(self, model: Any, batch: Batch, **readouts: Any) -> dict[str, Tensor]:
        """One pass, which records the terms and measures some other readouts."""
        found = read(model, batch, {name: UNTOUCHED[name] for name in self.weights} | readouts)
        for term, (name, weight) in enumerate(self.weights.items()):
            values = (found[name].flatten(1) @ weight.flatten()).tolist()
            keys = [(tokens, term) for tokens in _prefixes(batch, name)]
            self._read.update(zip(keys, values, strict=True))
        return found

    def _recorded(self, batch: Batch) -> Float[Tensor, "example term"]:
        """The terms as far as they have been computed, and otherwise NaN."""
        generated = sorted(self._generated)

        def find(tokens: _Tokens, term: int) -> float:
            # In sorted order, a sequence that starts with `tokens` comes right after them.
            at = bisect_left(generated, tokens)
            if at < len(generated) and generated[at][: len(tokens)] == tokens:
                return float(self._generated[generated[at]][len(tokens) - 1, term])
            return self._read.get((tokens, term), torch.nan)

        prefixes = zip(*(_prefixes(batch, name) for name in self.weights), strict=True)
        return torch.tensor([[find(p, term) for term, p in enumerate(row)] for row in prefixes])


def _prefixes(batch: Batch, name: str) -> list[_Tokens]:
    """Each row's tokens, up to and including the one at which the named activations are read."""
    upto = batch.mask(UNTOUCHED[name].anchor).flip(1).cumsum(1).flip(1).bool() & batch.real
    return [tuple(row[kept].tolist()) for row, kept in zip(batch.tokens.cpu(), upto, strict=True)]
