"""Computes the next token's logits for rows that grow, on either route."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from anchorlens.engine import cpu
from anchorlens.engine.batching import MicroBatches
from anchorlens.engine.changes import Change, first_touched
from anchorlens.engine.generation.projection import Projector
from anchorlens.engine.generation.speculative import cheap_tokens, draft
from anchorlens.engine.hooks import SiteHook, layer_hooks, prepare, site_hooks
from anchorlens.engine.packed.blocks import embed, run_layer, unembed
from anchorlens.engine.packed.kv_cache import KVCache, LayerCache
from anchorlens.engine.packed.packing import BlockCall, PackedBatch
from anchorlens.engine.packed.prefix_tree import PrefixTree, sort_by_prefix
from anchorlens.engine.plain import PlainPass
from anchorlens.engine.workload import first_column
from anchorlens.models import Adapter
from anchorlens.tokens.batch import Batch, ragged

# The bytes that a micro-batch may hold for each of `batch_tokens`: 1.5 GB in all on a CPU.
_CACHE_BYTES = 1.5 * 2**20


def cached_microbatches(
    model: Adapter, batch: Batch, new_tokens: int, depth: int, edited: bool = False, n: int = 1
) -> MicroBatches:
    """As many samples at a time as their keys, values and logits allow. Each row has `n`."""
    order, tree_nodes = sort_by_prefix(batch)
    slots = torch.full((len(batch), n), new_tokens)
    slots[:, 0] += batch.lengths if edited else tree_nodes
    slot_bytes = 2 * depth * model.width("k") * model.embedding.element_size()
    # Each slot also holds int64 indices into its row, and each row three fp32 copies of its logits.
    cost = slots * (slot_bytes + 8 * batch.lengths[:, None]) + 3 * 4 * model.cfg.d_vocab
    samples = order[:, None] * n + torch.arange(n)
    return MicroBatches(samples.flatten(), cost.flatten(), _CACHE_BYTES)


class CachedDecoder:
    """Runs each token once, and keeps its keys and values for the first `depth` layers.

    `rows` may name a row several times in succession. Its samples then share all of its prompt,
    and their new tokens for as long as those agree.
    """

    projector: Projector | None = None

    def __init__(
        self,
        model: Adapter,
        batch: Batch,
        rows: Int[Tensor, " row"],
        changes: Sequence[Change],
        new_tokens: int,
        batch_tokens: int,
        depth: int,
    ) -> None:
        self.model, self.rows, self.lengths = model, rows, batch.lengths[rows]
        self.max_tokens = cpu.tokens_per_call(batch_tokens, model.device)
        self.prompts = ragged(batch.tokens[rows], batch.real[rows])
        distinct, self.prompt_of, n_samples = rows.unique_consecutive(True, True)
        self.first_sample = n_samples.cumsum(0) - n_samples
        edited_from = first_touched(changes, batch)[distinct].tolist() if changes else None
        distinct_prompts = [self.prompts[at] for at in self.first_sample.tolist()]
        self.tree = tree = PrefixTree(distinct_prompts, edited_from)
        # Each row has a slot for each new token. Late ones come last, and most are never touched.
        slots = len(tree) + torch.arange(new_tokens * len(rows)).view(new_tokens, len(rows)).T
        self.paths = pad(tree.paths[self.prompt_of], (0, new_tokens), value=-1)
        self.paths.scatter_(1, self.lengths[:, None] + torch.arange(new_tokens), slots)
        self.columns = _columns(batch, first_column(batch), self.paths.shape[1])
        self.edit = prepare(changes, distinct)
        self.run_block = model.block_runner(min(self.paths.shape[1], model.cfg.n_ctx))
        self.cheap_tokens = cheap_tokens(model)
        n_slots = len(tree) + slots.numel()
        self.layers = [LayerCache(n_slots, zeroed=False) for _ in range(depth)]
        self._projected: Float[Tensor, "slot function"] | None = None

    def prefill(self) -> Float[Tensor, "prompt d_model"]:
        """Run the prompts. Returns the last layer's output at the end of each distinct one."""
        row, position = self.first_sample[self.tree.row], self.tree.position
        tokens = pad_sequence([torch.tensor(prompt) for prompt in self.prompts], batch_first=True)
        ends = self.paths[self.first_sample, self.lengths[self.first_sample] - 1]
        return self._run(row, position, tokens[row, position])[ends]

    def draft(self, row: int, written: Sequence[int], n_rows: int, limit: int) -> list[int]:
        """Up to `limit` tokens that may come next, if a pass over `n_rows` has room for them."""
        return draft(self.prompts[row], written, min(self.cheap_tokens // n_rows - 1, limit))

    def first(self) -> Float[Tensor, "row vocab"]:
        """The logits after each prompt."""
        return unembed(self.model, self.prefill())[self.prompt_of]

    def next(
        self, row: Int[Tensor, " token"], index: Int[Tensor, " token"], token: Int[Tensor, " token"]
    ) -> Float[Tensor, "token vocab"]:
        """The logits after some tokens. `index` is each one's place among its row's new tokens."""
        position = self.lengths[row] + index
        # A draft token's slot may be written again, so no other sample can rely on it.
        if len(self.first_sample) == len(self.rows) or len(row.unique()) < len(row):
            return unembed(self.model, self._run(row, position, token))
        texts = torch.stack([self.prompt_of[row], self.paths[row, position - 1], token], 1).numpy()
        _, *found = np.unique(texts, axis=0, return_index=True, return_inverse=True)
        run, same_as = (torch.from_numpy(x).flatten() for x in found)
        self.paths[row, position] = self.paths[row, position][run][same_as]
        return unembed(self.model, self._run(row[run], position[run], token[run]))[same_as]

    def save(self, cache: KVCache, written: Sequence[Sequence[int]]) -> None:
        """Put the keys and values in a cache: the prompts', and those of the tokens `written`."""
        nodes = self.tree.nodes
        for prompt, tokens, path in zip(self.prompts, written, self.paths.tolist(), strict=True):
            node, *slots = path[len(prompt) - 1 :]
            for token, slot in zip(tokens, slots, strict=False):
                node = nodes.setdefault((node, token), slot)
        cache.nodes, cache.layers = nodes, self.layers

    def projected(self, row: int, n_new: int) -> Float[Tensor, "pos function"]:
        """What `projector` found at a row's prompt and its first `n_new` tokens."""
        assert self._projected is not None
        return self._projected[self.paths[row, : self.lengths[row] + n_new]]

    def _run(self, row: Tensor, position: Tensor, tokens: Tensor) -> Float[Tensor, "token d_model"]:
        packed = PackedBatch(self.paths[:, : int(position.max()) + 1], row, position)
        calls = packed.calls(range(len(packed)), self.max_tokens)
        hidden = embed(self.model, tokens[packed.index], packed.position)
        for layer, cache in enumerate(self.layers):
            hooks = partial(self._hooks, packed, layer)
            hidden = run_layer(self.model, self.run_block, layer, hidden, calls, cache, hooks)
        if self.projector:
            found = self.projector.take()
            if self._projected is None:
                self._projected = found.new_empty(self.layers[0].n_slots + 1, found.shape[1])
            self._projected[packed.slot.flatten()] = found
        return hidden.flatten(0, 1)[: len(tokens)]

    def _hooks(self, packed: PackedBatch, layer: int, call: BlockCall) -> list[SiteHook]:
        if layer not in self.edit:
            return []
        return site_hooks(self.edit, packed.layout(call, layer, self.rows, self.columns))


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
        self.tokens = pad(batch.tokens[rows], (0, new_tokens))
        self.real = pad(batch.real[rows], (0, new_tokens))
        self.end = (first_column(batch) + batch.lengths)[rows]
        columns = _columns(batch, torch.zeros_like(batch.lengths), self.real.shape[1])
        self.plain_pass = PlainPass(batch, rows, columns)
        self.edit = prepare(changes, rows.unique_consecutive())

    def draft(self, row: int, written: Sequence[int], n_rows: int, limit: int) -> list[int]:
        """No drafts: on this route a later token can change how positions are scaled."""
        return []

    def first(self) -> Float[Tensor, "row vocab"]:
        """The logits after each row as it stands."""
        width, hooks = max(int(self.end.max()), self.prompt_width), []
        for layer in self.edit:
            layout = self.plain_pass.layout(layer, range(width))
            hooks += layer_hooks(self.model, layer, site_hooks(self.edit, layout))
        with self.plain_pass.hooked(self.model, hooks):
            logits = self.model.forward(self.tokens[:, :width], self.real[:, :width])
        if self.projector:
            self._projected = self.projector.take().unflatten(0, (-1, width))
        return logits[torch.arange(len(logits)), self.end - 1]

    def projected(self, row: int, _: int) -> Float[Tensor, "pos function"]:
        """What `projector` found at a row's tokens, in the last pass."""
        return self._projected[row][self.real[row, : self._projected.shape[1]].cpu()]

    def next(
        self, row: Int[Tensor, " token"], _: Int[Tensor, " token"], token: Int[Tensor, " token"]
    ) -> Float[Tensor, "token vocab"]:
        """Add one token to each of some rows, and return the logits after it."""
        self.tokens[row, self.end[row]], self.real[row, self.end[row]] = token, True
        self.end[row] += 1
        return self.first()[row]


def _columns(
    batch: Batch, start: Int[Tensor, " batch"], n_positions: int
) -> Int[Tensor, "batch position"]:
    """The batch's column for each position after `start`. New tokens get the one past its last."""
    column, end = start[:, None] + torch.arange(n_positions), first_column(batch) + batch.lengths
    return column.masked_fill(column >= end[:, None], batch.tokens.shape[1])
