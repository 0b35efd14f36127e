"""Greedy generation, untouched or under an edit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens import ops
from anchorlens.batch import Batch, ragged
from anchorlens.edits import Edit
from anchorlens.engine import settings
from anchorlens.engine.batching import Pieces
from anchorlens.engine.decoders import CachedDecoder, PlainDecoder, Request
from anchorlens.engine.memory import memory_of
from anchorlens.engine.plain import plain_pieces
from anchorlens.engine.routes import Route, choose
from anchorlens.engine.running import Layers, bind, check_batch, edited_layers, prepared
from anchorlens.engine.tree import by_prefix
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt, tokenizer_of
from anchorlens.tokenizing import decode

Stop: TypeAlias = Callable[[str], bool] | str | Sequence[str] | None

# Keys and values that a piece may hold, for each batch token: 1.5 GB in all on a CPU.
_CACHE_BYTES = 1.5 * 2**20


@dataclass(frozen=True)
class Generation:
    """What a model wrote, with an entry for each row.

    Attributes:
        tokens: The new token ids: with the one that met `stop`, without an end-of-text token.
        text: Their text, uncut. Empty if the model has no tokenizer.
        logits: The logit of each of those tokens.
        log_probs: Its log-probability.
        finished: Whether the row ended by itself or by `stop`, rather than by running out of room.
        route: How the model was run.
    """

    tokens: list[list[int]]
    text: list[str]
    logits: list[Float[Tensor, " token"]] = field(repr=False)
    log_probs: list[Float[Tensor, " token"]] = field(repr=False)
    finished: list[bool]
    route: Route = field(repr=False)


@dataclass
class _Row:
    room: int
    tokens: list[int] = field(default_factory=list)
    logits: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finished: bool = False


def generate(
    model: Model,
    batch: Batch,
    *,
    max_new_tokens: int = 32,
    stop: Stop = None,
    edit: Edit | None = None,
    layers: Layers = None,
) -> Generation:
    """Continue each row greedily, with a key-value cache.

    Args:
        model: The model.
        batch: Any number of prompts, such as `encode` gives for examples without an answer.
        max_new_tokens: A row also ends where the model's context does.
        stop: Strings that end a row, or a function of its new text that says whether to.
        edit: Generate under this edit. New tokens belong to `all` and to anchors made with `~` or
            `.after`, so a `Knockout` hides its keys from them too. Patches, resampling and noise
            apply to the batch's own tokens only.
        layers: Where the edit applies; by default at every layer.
    """
    adapter = adapt(model)
    check_batch(adapter, batch, new_tokens=1)
    if max_new_tokens < 1:
        raise AnchorlensError(f"max_new_tokens must be at least 1, not {max_new_tokens}.")
    room = (adapter.cfg.n_ctx - batch.lengths).clamp(max=max_new_tokens)
    edited = edited_layers(adapter, edit, layers)
    changes = bind(adapter, batch, edit, edited, generating=True) if edit else []
    request = Request(adapter, batch, int(room.max()), changes, edited)

    with prepared(adapter), settings.progress_bar("Generating", len(batch)) as bar:
        route = choose(adapter, int((batch.lengths + room).max()))
        work = partial(_work, request, route, room, _stop_rule(model, stop), bar.update)
        done: dict[int, _Row] = {}
        for indices, some in _pieces(request, route).run(work, adapter.device):
            done |= dict(zip(indices.tolist(), some, strict=True))
    rows = [done[index] for index in range(len(batch))]
    # Not its truth value, which is its length, which it may find by copying its vocabulary.
    readable = model.tokenizer is not None
    return Generation(
        tokens=[row.tokens for row in rows],
        text=[decode(model.tokenizer, row.tokens) if readable else "" for row in rows],
        logits=[torch.tensor(row.logits) for row in rows],
        log_probs=[torch.tensor(row.log_probs) for row in rows],
        finished=[row.finished for row in rows],
        route=route,
    )


def _stop_rule(model: Model, stop: Stop) -> Callable[[list[int]], bool]:
    if not stop:
        return lambda _: False
    text = partial(decode, tokenizer_of(model))
    if callable(stop):
        return lambda tokens: stop(text(tokens))
    marks = [stop] if isinstance(stop, str) else stop
    return lambda tokens: any(mark in text(tokens) for mark in marks)


def _pieces(request: Request, route: Route) -> Pieces:
    model, batch = request.model, request.batch
    if route.name == "plain":
        return plain_pieces(model, batch, request.max_new_tokens)
    order, added = by_prefix(ragged(batch.tokens.cpu(), batch.real))
    slots = (batch.lengths if request.changes else added) + request.max_new_tokens
    slot_bytes = 2 * model.n_layers * model.width("k") * model.embedding.element_size()
    # Each row also holds its logits, and each slot its view of the row.
    cost = slots * (slot_bytes + 8 * batch.lengths) + 12 * model.cfg.d_vocab
    return Pieces(order, cost, _CACHE_BYTES)


def _work(
    request: Request,
    route: Route,
    room: Int[Tensor, " batch"],
    stops: Callable[[list[int]], bool],
    advance: Callable[[float], object],
    indices: Int[Tensor, " row"],
    batch_tokens: int,
) -> list[_Row]:
    """Continue some rows. One that ends leaves the batch."""
    model, ends = request.model, request.model.end_tokens()
    rows = [_Row(limit) for limit in room[indices].tolist()]
    decoder = (
        CachedDecoder(request, indices, batch_tokens, memory_of(model.model))
        if route.name == "engine"
        else PlainDecoder(request, indices)
    )
    alive, logits = torch.arange(len(rows)), decoder.first()
    while True:
        best, tokens = logits.float().max(-1)
        chosen = zip(
            alive.tolist(),
            tokens.tolist(),
            best.tolist(),
            ops.log_prob(logits, tokens).tolist(),
            strict=True,
        )
        going = torch.tensor([_extend(rows[i], ends, stops, *choice) for i, *choice in chosen])
        advance(int((~going).sum()))
        if not going.any():
            return rows
        alive = alive[going]
        logits = decoder.next(alive, tokens.cpu()[going])


def _extend(
    row: _Row,
    ends: set[int],
    stops: Callable[[list[int]], bool],
    token: int,
    logit: float,
    log_prob: float,
) -> bool:
    """Add a token to a row, and say whether the row goes on."""
    if token not in ends:
        row.tokens.append(token)
        row.logits.append(logit)
        row.log_probs.append(log_prob)
    row.finished = token in ends or stops(row.tokens)
    return not row.finished and len(row.tokens) < row.room
