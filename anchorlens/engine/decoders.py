"""The next token's logits for rows that grow, on either route."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchorlens.edits import Change
from anchorlens.engine.batching import Pieces
from anchorlens.engine.drafts import cheap_tokens, draft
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
from anchorlens.engine.plain import Pass, passing, plain_pieces, whole_rows
from anchorlens.engine.routes import Route
from anchorlens.engine.settings import call_tokens
from anchorlens.engine.tiles import Call, Store, Tiles
from anchorlens.engine.tree import Tree, by_prefix
from anchorlens.models import Adapter
from anchorlens.tokens.batch import Batch, ragged

# Keys and values that a piece may hold, for each batch token: 1.5 GB in all on a CPU.
_CACHE_BYTES = 1.5 * 2**20


@dataclass(frozen=True)
class Request:
    """A batch to continue, perhaps under an edit at some layers."""

    model: Adapter
    batch: Batch
    max_new_tokens: int
    changes: Sequence[Change] = ()
    layers: tuple[int, ...] = ()
    last_layer: int | None = None

    @property
    def depth(self) -> int:
        """How many layers run."""
        return self.model.n_layers if self.last_layer is None else self.last_layer + 1

    def columns(
        self, start: Int[Tensor, " batch"], n_positions: int
    ) -> Int[Tensor, "batch position"]:
        """The batch's column for each position after `start`, or the one that means "generated"."""
        real = self.batch.real
        column = start[:, None] + torch.arange(n_positions)
        end = real.int().argmax(-1) + self.batch.lengths
        return column.masked_fill(column >= end[:, None], real.shape[1])

    def pieces(self, route: Route) -> Pieces:
        """As many rows at a time as their keys, values and logits allow."""
        model, batch = self.model, self.batch
        if route.name == "plain":
            return plain_pieces(model, batch, self.max_new_tokens)
        order, added = by_prefix(ragged(batch.tokens, batch.real))
        slots = (batch.lengths if self.changes else added) + self.max_new_tokens
        slot_bytes = 2 * self.depth * model.width("k") * model.embedding.element_size()
        # Each row also holds its logits, and each slot its view of the row.
        cost = slots * (slot_bytes + 8 * batch.lengths) + 12 * model.cfg.d_vocab
        return Pieces(order, cost, _CACHE_BYTES)


class CachedDecoder:
    """Runs each token once, and keeps its keys and values at every layer that runs."""

    def __init__(self, request: Request, rows: Int[Tensor, " row"], batch_tokens: int) -> None:
        self.request, self.model, self.rows = request, request.model, rows
        self.batch_tokens, self.lengths = batch_tokens, request.batch.lengths[rows]
        batch, changes, room = request.batch, request.changes, request.max_new_tokens
        self.prompts = ragged(batch.tokens[rows], batch.real[rows])
        self.tree = Tree.of(
            self.prompts, first_touched(changes, batch)[rows].tolist() if changes else None
        )
        # Each row has a slot for each new token. Late ones come last, and most are never touched.
        self.slots = len(self.tree) + torch.arange(room * len(rows)).view(room, len(rows)).T
        self.paths = torch.nn.functional.pad(self.tree.paths, (0, room), value=-1)
        self.paths.scatter_(1, self.lengths[:, None] + torch.arange(room), self.slots)
        self.columns = request.columns(batch.real.int().argmax(-1), self.paths.shape[1])
        self.applies = prepare(changes, rows)
        self.run_block = self.model.block_runner(min(self.paths.shape[1], self.model.cfg.n_ctx))
        self.cheap_tokens = cheap_tokens(self.model)
        capacity = len(self.tree) + self.slots.numel()
        self.stores = [Store(capacity, zeroed=False) for _ in range(request.depth)]

    def run_prompts(self) -> Float[Tensor, "row d_model"]:
        """The last layer's output at the end of each prompt."""
        tree = self.tree
        tokens = pad_sequence([torch.tensor(prompt) for prompt in self.prompts], True)
        hidden = self._run(tree.row, tree.position, tokens[tree.row, tree.position])
        return hidden[self.paths[torch.arange(len(self.rows)), self.lengths - 1]]

    def guess(self, row: int, written: Sequence[int], n_rows: int, limit: int) -> list[int]:
        """Up to `limit` tokens that may come next, if a pass over `n_rows` has room for them."""
        return draft(self.prompts[row], written, min(self.cheap_tokens // n_rows - 1, limit))

    def first(self) -> Float[Tensor, "row vocab"]:
        """The logits after each prompt."""
        return unembed(self.model, self.run_prompts())

    def next(
        self, row: Int[Tensor, " token"], index: Int[Tensor, " token"], token: Int[Tensor, " token"]
    ) -> Float[Tensor, "token vocab"]:
        """The logits after tokens that are put at an index among their rows' new ones."""
        return unembed(self.model, self._run(row, self.lengths[row] + index, token))

    def leave(self, memory: Memory, new_tokens: Sequence[Sequence[int]]) -> None:
        """Hand the keys and values over: those of the prompts, and of new tokens that have run."""
        nodes = self.tree.nodes
        ends = self.paths[torch.arange(len(self.rows)), self.lengths - 1].tolist()
        for node, tokens, slots in zip(ends, new_tokens, self.slots.tolist(), strict=True):
            for token, slot in zip(tokens, slots, strict=False):
                node = nodes.setdefault((node, token), slot)
        memory.nodes, memory.stores = nodes, self.stores

    def _run(self, row: Tensor, position: Tensor, tokens: Tensor) -> Float[Tensor, "token d_model"]:
        tiles = Tiles(self.paths[:, : int(position.max()) + 1], row, position)
        calls = tiles.calls(0, len(tiles), call_tokens(self.batch_tokens, self.model.device))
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
        self.tokens = torch.nn.functional.pad(batch.tokens[rows], room)
        self.real = torch.nn.functional.pad(batch.real[rows], room)
        self.end = self.real.int().argmax(-1) + batch.lengths[rows]
        self.columns = request.columns(
            torch.zeros(len(batch), dtype=torch.long), self.real.shape[1]
        )
        self.applies = prepare(request.changes, rows)

    def guess(self, row: int, written: Sequence[int], n_rows: int, limit: int) -> list[int]:
        """No guesses: here a later token can change how positions are scaled."""
        return []

    def first(self) -> Float[Tensor, "row vocab"]:
        """The logits after each prompt."""
        return self._run()

    def next(
        self, row: Int[Tensor, " token"], _: Int[Tensor, " token"], token: Int[Tensor, " token"]
    ) -> Float[Tensor, "token vocab"]:
        """Add one token to each of some rows, and give the logits after it."""
        self.tokens[row, self.end[row]], self.real[row, self.end[row]] = token, True
        self.end[row] += 1
        return self._run()[row]

    def _run(self) -> Float[Tensor, "row vocab"]:
        batch, hooks = self.request.batch, []
        width = max(int(self.end.max()), batch.tokens.shape[1])
        for layer in self.request.layers:
            layout = whole_rows(layer, self.rows, self.columns, range(width))
            hooks += layer_hooks(self.model, layer, placed(self.applies, layout))
        with must_fire(self.model, hooks), passing(Pass(batch, self.rows, self.columns)):
            logits = self.model.forward(self.tokens[:, :width], self.real[:, :width])
        return logits[torch.arange(len(self.rows)), self.end - 1]
