"""Computes the next token's logits for rows that grow, on the packed route."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from anchorlens.engine.batching import MicroBatches, within_free_memory
from anchorlens.engine.changes import Change, first_touched
from anchorlens.engine.generation.projection import Projector
from anchorlens.engine.generation.speculative import cheap_tokens, draft
from anchorlens.engine.hooks import SiteHook, prepare, site_hooks
from anchorlens.engine.packed.attention import kernel_for
from anchorlens.engine.packed.blocks import embed, run_layer, unembed
from anchorlens.engine.packed.kv_cache import KVCache, LayerCache
from anchorlens.engine.packed.packing import BlockCall, PackedBatch
from anchorlens.engine.packed.prefix_tree import PrefixTree, sort_by_prefix
from anchorlens.engine.workload import first_column
from anchorlens.models import Adapter, Attention
from anchorlens.models.adapters.sites import EDGE_SITES
from anchorlens.tokens.batch import Batch, ragged

# The bytes that a micro-batch may hold for each of `batch_tokens`: 1.5 GB in all on a CPU.
_CACHE_BYTES = 1.5 * 2**20
# On fewer keys, a step's attention takes less time than handing it to the fused kernel does.
_FEW_KEYS = 128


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
    return MicroBatches(samples.flatten(), cost.flatten(), within_free_memory(_CACHE_BYTES, model))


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
        self.batch_tokens = batch_tokens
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
        self.columns = batch_columns(batch, first_column(batch), self.paths.shape[1])
        self.edit = prepare(changes, distinct)
        self.run_block = model.block_runner(min(self.paths.shape[1], model.cfg.n_ctx))
        on_edges = (site in EDGE_SITES for hooks in self.edit.values() for site, _ in hooks)
        self.fused = model.fused and not any(on_edges)
        self.cheap_tokens = cheap_tokens(model)
        n_slots = len(tree) + slots.numel()
        self.layers = [LayerCache(n_slots, zeroed=False) for _ in range(depth)]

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
        if len(self.rows) == 1:
            return unembed(self.model, self._run_alone(position, token))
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

    def slots(self, row: int) -> Int[Tensor, " pos"]:
        """Where `projector` keeps each of a row's tokens."""
        return self.paths[row]

    def _run(self, row: Tensor, position: Tensor, tokens: Tensor) -> Float[Tensor, "token d_model"]:
        packed = PackedBatch(self.paths[:, : int(position.max()) + 1], row, position)
        calls = packed.calls(range(len(packed)), self.batch_tokens, self.model.device, self.fused)
        hidden = embed(self.model, tokens[packed.index], packed.position)
        for layer, cache in enumerate(self.layers):
            hooks = partial(self._hooks, packed, layer)
            hidden = run_layer(self.model, self.run_block, layer, hidden, calls, cache, hooks)
        if self.projector:
            self.projector.keep(packed.slot, self.layers[0].n_slots)
        return hidden.flatten(0, 1)[: len(tokens)]

    def _run_alone(
        self, position: Int[Tensor, " token"], tokens: Int[Tensor, " token"]
    ) -> Float[Tensor, "token d_model"]:
        """`_run` for a lone row. Its slots are its positions, so nothing is packed or gathered."""
        if self.edit:
            return self._run(torch.zeros_like(position), position, tokens)
        new = slice(int(position[0]), int(position[-1]) + 1)
        keys = torch.arange(new.stop)[None]
        attention = Attention(position[None], keys, (keys <= position[:, None])[None])
        if self.fused and new.stop > _FEW_KEYS:
            attention = replace(attention, attend=kernel_for(attention, []))
        hidden = self.model.embed(tokens, position)[None]
        for layer, cache in enumerate(self.layers):
            hidden = self.run_block(layer, hidden, attention, partial(_append, cache, new))
        if self.projector:
            self.projector.keep(position, self.layers[0].n_slots)
        return hidden[0]

    def _hooks(self, packed: PackedBatch, layer: int, call: BlockCall) -> list[SiteHook]:
        if layer not in self.edit:
            return []
        return site_hooks(self.edit, packed.layout(call, layer, self.rows, self.columns))


def _append(cache: LayerCache, new: slice, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Store a lone row's new keys and values, and return views of all that it has."""
    all_keys, all_values = cache.tensors
    all_keys[new], all_values[new] = keys, values
    return all_keys[None, : new.stop], all_values[None, : new.stop]


def batch_columns(
    batch: Batch, start: Int[Tensor, " batch"], n_positions: int
) -> Int[Tensor, "batch position"]:
    """The batch's column for each position after `start`. New tokens get the one past its last."""
    column, end = start[:, None] + torch.arange(n_positions), first_column(batch) + batch.lengths
    return column.masked_fill(column >= end[:, None], batch.tokens.shape[1])
