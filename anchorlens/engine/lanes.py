"""Tokens of a forest on their way through the layers."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.edits import Layout
from anchorlens.engine.forest import Forest
from anchorlens.engine.job import SiteFunction, layer_hooks, must_fire
from anchorlens.engine.tiles import Call, Store, Tiles
from anchorlens.models import Adapter, BlockRunner


def embed(
    model: Adapter, tokens: Int[Tensor, "tile query"], position: Int[Tensor, "tile query"]
) -> Float[Tensor, "tile query d_model"]:
    """The input of the first block for some tiles."""
    return model.embed(tokens.flatten(), position.flatten()).unflatten(0, tokens.shape)


def unembed(model: Adapter, hidden: Float[Tensor, "token d_model"]) -> Float[Tensor, "token vocab"]:
    """The logits for some outputs of the last block, in fp32."""
    with model.head_in_float32():
        return model.unembed(hidden).float()


def run_calls(
    model: Adapter,
    run_block: BlockRunner,
    layer: int,
    hidden: Float[Tensor, "tile query d_model"],
    calls: Sequence[Call],
    store: Store,
    functions: Callable[[Call], Iterable[SiteFunction]],
) -> Float[Tensor, "tile query d_model"]:
    """Put tiles through one block, with the hooks that `functions` gives for each call."""
    outputs = []
    sizes = [call.tiles.stop - call.tiles.start for call in calls]
    for call, part in zip(calls, hidden.split(sizes), strict=True):
        hooks = layer_hooks(model, layer, functions(call))
        with must_fire(model, hooks):
            outputs.append(run_block(layer, part, call.attention, partial(store.exchange, call)))
    if not store.tensors:
        raise NotImplementedError(f"block {layer} keeps no keys and values")
    return torch.cat(outputs) if outputs[1:] else outputs[0]


class Lane:
    """Tiles of a forest's tokens. Each joins at its run's first layer and leaves after its last.

    A token whose tile joins early just repeats the untouched run until its own edit begins.

    Attributes:
        live: The tiles that are running.
        hidden: Their residual stream.
    """

    def __init__(self, forest: Forest, tokens: Int[Tensor, "3 token"]) -> None:
        self.forest, n_rows = forest, len(forest.rows)
        run, row, position = tokens
        self.tiles = Tiles(forest.paths.flatten(0, 1), run * n_rows + row, position)
        self._run, self._row = self.tiles.path // n_rows, self.tiles.path % n_rows
        self._starts = forest.starts[self._run].amin(1).tolist()
        self._stops = forest.stops[self._run].amax(1).cummax(0).values.tolist()
        self._place = torch.empty(forest.n_slots + 1, dtype=torch.long)
        self._place[self.tiles.slot.flatten()] = torch.arange(self.tiles.slot.numel())

        self.edited = bool(run.any())
        self._edit = torch.tensor([step.edit if step else -1 for step in forest.runs])[self._run]
        heads = [step.head if step else -1 for step in forest.runs]
        self._head = None if None in heads else torch.tensor(heads)[self._run]
        self.live, self.hidden = range(0), torch.empty(0)

    def advance(self, layer: int, trunk: "Lane") -> None:
        """Drop the tiles that have been read, and start those that begin at this layer."""
        was, stop = self.live, bisect_right(self._starts, layer)
        now = range(min(stop, bisect_left(self._stops, layer)), stop)
        parts = [self.hidden[now.start - was.start :]] if now.start < was.stop else []
        if (new := slice(max(was.stop, now.start), stop)).start < stop:
            row, position = self._row[new], self.tiles.position[new]
            if layer == 0:
                parts.append(
                    embed(self.forest.job.model, self.forest.tokens[row, position], position)
                )
            else:
                parts.append(
                    trunk.hidden.flatten(0, 1)[trunk._place[self.forest.paths[0, row, position]]]
                )
        self.live = now
        if parts:
            self.hidden = torch.cat(parts) if parts[1:] else parts[0]

    def layout(self, call: Call, layer: int) -> Layout:
        """Where the tokens of a call are in the batch."""
        return self.tiles.layout(call, layer, self.forest.rows, self.forest.columns)

    def step_layouts(self, call: Call, layer: int) -> dict[int, Layout]:
        """For each edit that a step applies to a token of a call, a layout with those live."""
        applies = [bool(step and layer in step.layers) for step in self.forest.runs]
        if not (self.edited and any(applies)):
            return {}
        live, edit = torch.tensor(applies)[self._run[call.tiles]], self._edit[call.tiles]
        head = None if self._head is None else self._head[call.tiles]
        return {
            index: replace(self.layout(call, layer), live=live & (edit == index), head=head)
            for index in edit[live].unique().tolist()
        }
