"""The next token's logits for rows that grow, on either route."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchorlens.batch import Batch, ragged
from anchorlens.edits import Change
from anchorlens.engine.job import (
    SiteFunction,
    first_touched,
    layer_hooks,
    must_fire,
    placed,
    prepare,
)
from anchorlens.engine.lanes import embed, run_calls, unembed
from anchorlens.engine.memory import Memory
from anchorlens.engine.plain import Pass, passing, whole_rows
from anchorlens.engine.tiles import Call, Store, Tiles
from anchorlens.engine.tree import Tree
from anchorlens.models import Adapter


@dataclass(frozen=True)
class Request:
    """A batch to continue, perhaps under an edit at some layers."""

    model: Adapter
    batch: Batch
    max_new_tokens: int
    changes: Sequence[Change] = ()
    layers: tuple[int, ...] = ()

    def columns(
        self, start: Int[Tensor, " batch"], n_positions: int
    ) -> Int[Tensor, "batch position"]:
        """The batch's column for each position after `start`, or the one that means "generated"."""
        real = self.batch.real
        column = start[:, None] + torch.arange(n_positions)
        end = real.int().argmax(-1) + self.batch.lengths
        return column.masked_fill(column >= end[:, None], real.shape[1])


class CachedDecoder:
    """Runs each token once, and keeps its keys and values at every layer."""

    def __init__(
        self, request: Request, rows: Int[Tensor, " row"], batch_tokens: int, memory: Memory | None
    ) -> None:
        self.request, self.model, self.rows, self.batch_tokens = (
            request,
            request.model,
            rows,
            batch_tokens,
        )
        batch, changes = request.batch, request.changes
        self.prompts = ragged(batch.tokens[rows].cpu(), batch.real[rows])
        self.tree = Tree.of(
            self.prompts, first_touched(changes, batch)[rows].tolist() if changes else None
        )
        self.paths = torch.nn.functional.pad(self.tree.paths, (0, request.max_new_tokens), value=-1)
        self.lengths, self.n_slots = batch.lengths[rows], len(self.tree)
        self.columns = request.columns(batch.real.int().argmax(-1), self.paths.shape[1])
        self.applies = prepare(changes, rows)
        self.run_block = self.model.block_runner(min(self.paths.shape[1], self.model.cfg.n_ctx))
        capacity = len(self.tree) + len(rows) * request.max_new_tokens
        self.stores = [Store(capacity, zeroed=False) for _ in range(self.model.n_layers)]
        self.memory = None if changes else memory

    def first(self) -> Float[Tensor, "row vocab"]:
        """The logits after each prompt."""
        tree = self.tree
        tokens = pad_sequence([torch.tensor(prompt) for prompt in self.prompts], True)
        if self.memory:
            self.memory.forget()
        hidden = self._run(tree.row, tree.position, tokens[tree.row, tree.position])
        if self.memory:
            self.memory.nodes, self.memory.stores = tree.nodes, self.stores
        return unembed(
            self.model, hidden[self.paths[torch.arange(len(self.rows)), self.lengths - 1]]
        )

    def next(
        self, alive: Int[Tensor, " row"], tokens: Int[Tensor, " row"]
    ) -> Float[Tensor, "row vocab"]:
        """Add a token to some of the rows, and give the logits after it."""
        position, slots = self.lengths[alive], self.n_slots + torch.arange(len(alive))
        self.paths[alive, position] = slots
        self.lengths[alive] += 1
        self.n_slots += len(alive)
        hidden = self._run(alive, position, tokens)
        if self.memory:
            edges = zip(self.paths[alive, position - 1].tolist(), tokens.tolist(), strict=True)
            for edge, slot in zip(edges, slots.tolist(), strict=True):
                self.memory.nodes.setdefault(edge, slot)
        return unembed(self.model, hidden)

    def _run(self, row: Tensor, position: Tensor, tokens: Tensor) -> Float[Tensor, "token d_model"]:
        tiles = Tiles(self.paths[:, : int(position.max()) + 1], row, position)
        calls = tiles.calls(0, len(tiles), self.batch_tokens)
        hidden = embed(self.model, tokens[tiles.index], tiles.position)
        for layer, store in enumerate(self.stores):
            functions = partial(self._functions, tiles, layer)
            hidden = run_calls(self.model, self.run_block, layer, hidden, calls, store, functions)
        return hidden.flatten(0, 1)[: len(tokens)]

    def _functions(self, tiles: Tiles, layer: int, call: Call) -> list[SiteFunction]:
        if layer not in self.request.layers:
            return []
        return placed(self.applies, tiles.layout(call, layer, self.rows, self.columns))


class PlainDecoder:
    """Runs whole rows again for every token."""

    def __init__(self, request: Request, rows: Int[Tensor, " row"]) -> None:
        self.request, self.model, self.rows = request, request.model, rows
        batch, room = request.batch, (0, request.max_new_tokens)
        self.tokens = torch.nn.functional.pad(batch.tokens[rows].cpu(), room)
        self.real = torch.nn.functional.pad(batch.real[rows], room)
        self.end = self.real.int().argmax(-1) + batch.lengths[rows]
        self.columns = request.columns(
            torch.zeros(len(batch), dtype=torch.long), self.real.shape[1]
        )
        self.applies = prepare(request.changes, rows)

    def first(self) -> Float[Tensor, "row vocab"]:
        """The logits after each prompt."""
        return self._run()

    def next(
        self, alive: Int[Tensor, " row"], tokens: Int[Tensor, " row"]
    ) -> Float[Tensor, "row vocab"]:
        """Add a token to some of the rows, and give the logits after it."""
        self.tokens[alive, self.end[alive]], self.real[alive, self.end[alive]] = tokens, True
        self.end[alive] += 1
        return self._run()[alive]

    def _run(self) -> Float[Tensor, "row vocab"]:
        batch, hooks = self.request.batch, []
        width = max(int(self.end.max()), batch.tokens.shape[1])
        for layer in self.request.layers:
            layout = whole_rows(layer, self.rows, self.columns, range(width))
            hooks += layer_hooks(self.model, layer, placed(self.applies, layout))
        with must_fire(self.model, hooks), passing(Pass(batch, self.rows, self.columns)):
            logits = self.model.forward(self.tokens[:, :width], self.real[:, :width])
        return logits[torch.arange(len(self.rows)), self.end - 1]
