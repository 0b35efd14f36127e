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
from anchorlens.detect.familiarity import Familiarity, sketch_name
from anchorlens.detect.features import SITE, UNTOUCHED
from anchorlens.engine.generation.projection import Projection
from anchorlens.qa.responses import Runner

_Tokens = tuple[int, ...]


class Recorder(Runner):
    """Runs the model for `qa.answer`, and computes the terms of a `LinearScore` in those passes.

    `weights` are the score's own, by the name of the activations that they read. With a
    `familiarity`, its sketch of the same tokens is recorded too.
    """

    def __init__(
        self,
        weights: Mapping[str, Float[Tensor, "layer d_model"]],
        familiarity: Familiarity | None = None,
    ) -> None:
        self.weights, self.familiarity = weights, familiarity
        of_layer = (familiarity.layer, familiarity.directions) if familiarity else None
        self.projection = Projection(SITE, torch.stack(list(weights.values()), -1), of_layer)
        self._width = 1 + (of_layer[1].shape[1] if of_layer else 0)
        # Every term at each token that `generate` ran, by those tokens.
        self._generated: dict[_Tokens, Float[Tensor, "pos term"]] = {}
        # The terms that were read at an anchor, by the tokens up to it and the term's index.
        self._read: dict[tuple[_Tokens, int], Float[Tensor, " value"]] = {}

    def generate(self, model: Any, prompts: Batch, **options: Any) -> Generation:
        written = self._generate(model, prompts, **options)
        rows = zip(prompts.to_rows()[0], written.tokens, written.projected, strict=True)
        self._generated |= {(*old, *new)[: len(terms)]: terms for old, new, terms in rows}
        return written

    def token_scores(self, model: Any, batch: Batch) -> Float[Tensor, "row pos 2"]:
        return self._run(model, batch, scores=TokenScores("answer"))["scores"]

    def terms(self, model: Any, batch: Batch) -> dict[str, Float[Tensor, "example ..."]]:
        """The terms and sketches of the rows just answered. What was recorded is then dropped."""
        terms = self._recorded(batch)
        # The model never reads the token at which it was stopped. If a probe needs it, it runs now.
        if (missing := terms[..., 0].isnan().any(1)).any():
            self._run(model, batch[missing])
            terms = self._recorded(batch)
        self._generated, self._read = {}, {}
        by_name = dict(zip(self.weights, terms.unbind(1), strict=True))
        sketches = {sketch_name(name): values[:, 1:] for name, values in by_name.items()}
        return {name: values[:, 0] for name, values in by_name.items()} | sketches

    def _generate(self, model: Any, prompts: Batch, **options: Any) -> Generation:
        return generate(model, prompts, project=self.projection, **options)

    def _run(self, model: Any, batch: Batch, **readouts: Any) -> dict[str, Tensor]:
        """One pass, which records the terms and measures some other readouts."""
        found = read(model, batch, {name: UNTOUCHED[name] for name in self.weights} | readouts)
        for term, (name, weight) in enumerate(self.weights.items()):
            values = (found[name].flatten(1) @ weight.flatten())[:, None]
            if self.familiarity:
                values = torch.cat([values, self.familiarity.sketch(found[name])], 1)
            keys = [(tokens, term) for tokens in _prefixes(batch, name)]
            self._read.update(zip(keys, values, strict=True))
        return found

    def _recorded(self, batch: Batch) -> Float[Tensor, "example term value"]:
        """Each term and then its token's sketch, as far as they are computed, and otherwise NaN."""
        generated = sorted(self._generated)

        def find(tokens: _Tokens, term: int) -> Float[Tensor, " value"]:
            # In sorted order, a sequence that starts with `tokens` comes right after them.
            at = bisect_left(generated, tokens)
            if at < len(generated) and generated[at][: len(tokens)] == tokens:
                values = self._generated[generated[at]][len(tokens) - 1]
                return torch.cat([values[term, None], values[len(self.weights) :]])
            return self._read.get((tokens, term), torch.full([self._width], torch.nan))

        prefixes = zip(*(_prefixes(batch, name) for name in self.weights), strict=True)
        found = [find(tokens, term) for row in prefixes for term, tokens in enumerate(row)]
        return torch.stack(found).unflatten(0, (len(batch), -1))


def _prefixes(batch: Batch, name: str) -> list[_Tokens]:
    """Each row's tokens, up to and including the one at which the named activations are read."""
    upto = batch.mask(UNTOUCHED[name].anchor).flip(1).cumsum(1).flip(1).bool() & batch.real
    return [tuple(row[kept].tolist()) for row, kept in zip(batch.tokens.cpu(), upto, strict=True)]
