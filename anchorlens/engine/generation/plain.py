"""Computes the next token's logits for rows that grow, with the model's ordinary forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from anchorlens.engine import settings
from anchorlens.engine.changes import Change
from anchorlens.engine.generation.decoders import batch_columns
from anchorlens.engine.generation.projection import Projector
from anchorlens.engine.hooks import layer_hooks, prepare, site_hooks
from anchorlens.engine.plain import PlainPass
from anchorlens.engine.workload import first_column
from anchorlens.models import Adapter
from anchorlens.models.adapters.checks import own_cache_works
from anchorlens.tokens.batch import Batch


def can_use_own_cache(model: Adapter, batch: Batch, new_tokens: int) -> bool:
    """Whether `OwnCacheDecoder` serves. Who asks for the plain route gets whole rows."""
    fits = batch.tokens.shape[1] + new_tokens <= model.stable_length
    return settings.current.get().route != "plain" and fits and own_cache_works(model)


class PlainDecoder:
    """Runs whole rows again for every token."""

    projector: Projector | None = None

    def __init__(
        self,
        model: Adapter,
        batch: Batch,
        rows: Int[Tensor, " row"],
        changes: Sequence[Change],
        new_tokens: int,
    ) -> None:
        self.model, self.prompt_width = model, batch.tokens.shape[1]
        self.edit = prepare(changes, rows.unique_consecutive())
        self._lay_out(batch, rows, new_tokens)

    def _lay_out(self, batch: Batch, rows: Int[Tensor, " row"], new_tokens: int) -> None:
        """Place the prompts, with room for the new tokens."""
        self.tokens = pad(batch.tokens[rows], (0, new_tokens))
        self.real = pad(batch.real[rows], (0, new_tokens))
        self.end = (first_column(batch) + batch.lengths)[rows]
        columns = batch_columns(batch, torch.zeros_like(batch.lengths), self.real.shape[1])
        self.plain_pass = PlainPass(batch, rows, columns)

    def draft(self, row: int, written: Sequence[int], n_rows: int, limit: int) -> list[int]:
        """No drafts: a user's hook would see them, and they can change how positions are scaled."""
        return []

    def first(self) -> Float[Tensor, "row vocab"]:
        """The logits after each row as it stands."""
        width = max(int(self.end.max()), self.prompt_width)
        with self._edited(range(width)):
            logits = self.model.forward(self.tokens[:, :width], self.real[:, :width])
        return logits[torch.arange(len(logits)), self.end - 1]

    def next(
        self, row: Int[Tensor, " token"], _: Int[Tensor, " token"], token: Int[Tensor, " token"]
    ) -> Float[Tensor, "token vocab"]:
        """Add one token to each of some rows, and return the logits after it."""
        self.tokens[row, self.end[row]], self.real[row, self.end[row]] = token, True
        self.end[row] += 1
        return self.first()[row]

    def slots(self, row: int) -> Int[Tensor, " pos"]:
        """Where `projector` keeps each of a row's tokens."""
        return row * self.real.shape[1] + self.real[row].nonzero()[:, 0].cpu()

    @contextmanager
    def _edited(self, positions: range) -> Iterator[None]:
        """Surrounds a pass over some positions of every row."""
        hooks = []
        for layer in self.edit:
            layout = self.plain_pass.layout(layer, positions)
            hooks += layer_hooks(self.model, layer, site_hooks(self.edit, layout))
        with self.plain_pass.hooked(self.model, hooks):
            yield
        if self.projector:
            slots = torch.arange(self.real.numel()).view(self.real.shape)
            self.projector.keep(slots[:, positions], slots.numel())


class OwnCacheDecoder(PlainDecoder):
    """Makes the passes of the model's own `generate`, so a user's hooks see what they do there.

    The first pass has the prompts, padded on the left. Each later one has one token of every row,
    even of those that have ended.
    """

    def _lay_out(self, batch: Batch, rows: Int[Tensor, " row"], new_tokens: int) -> None:
        # The padding after a row moves round to its start.
        width, end = self.prompt_width, first_column(batch) + batch.lengths
        rolled = (torch.arange(width) + end[:, None]) % width
        self.tokens = pad(batch.tokens[rows].gather(1, rolled[rows]), (0, new_tokens))
        self.real = pad(batch.real[rows].gather(1, rolled[rows]), (0, new_tokens), value=True)
        self.plain_pass = PlainPass(batch, rows, pad(rolled, (0, new_tokens), value=width))
        self.cache, self.n_cached = self.model.new_cache(len(rows)), 0

    def first(self) -> Float[Tensor, "row vocab"]:
        """The logits after each prompt."""
        return self._run(self.prompt_width)

    def next(
        self, row: Int[Tensor, " token"], _: Int[Tensor, " token"], token: Int[Tensor, " token"]
    ) -> Float[Tensor, "token vocab"]:
        """Add one token to each of some rows, and return the logits after it."""
        self.tokens[row, self.n_cached] = token
        return self._run(self.n_cached + 1)[row]

    def _run(self, stop: int) -> Float[Tensor, "row vocab"]:
        start, self.n_cached = self.n_cached, stop
        self.plain_pass = replace(self.plain_pass, n_cached=start)
        tokens, real = self.tokens[:, start:stop], self.real[:, :stop]
        with self._edited(range(start, stop)):
            return self.model.next_logits(tokens, real, self.cache)
