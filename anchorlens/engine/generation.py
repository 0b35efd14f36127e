"""Greedy generation, untouched or under an edit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, zip_longest
from typing import Any, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens import ops
from anchorlens.arguments import integer
from anchorlens.edits import Edit
from anchorlens.engine import settings
from anchorlens.engine.cpu import fast_layers
from anchorlens.engine.decoders import CachedDecoder, PlainDecoder, Request
from anchorlens.engine.memory import current_memory
from anchorlens.engine.routes import Route, choose
from anchorlens.engine.running import Layers, bind, checked_batch, edited_layers, prepared
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt, tokenizer_of
from anchorlens.tokens.batch import Batch
from anchorlens.tokens.tokenizing import decode

Stop: TypeAlias = Callable[[str], bool] | str | Sequence[str] | None
#: A token, its logit and its log-probability.
_Choice: TypeAlias = tuple[int, float, float]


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
    """A row as it grows. `chosen` has all its new tokens, an end-of-text token included."""

    room: int
    ends: set[int]
    stops: Callable[[list[int]], bool]
    chosen: list[int] = field(default_factory=list)
    logits: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finished: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.chosen[: len(self.logits)]

    @property
    def open(self) -> bool:
        return not self.finished and len(self.chosen) < self.room

    def extend(self, choices: Sequence[_Choice], guesses: Sequence[int]) -> None:
        """Take the first choice, and the one after each guess for as long as those are right."""
        for (token, logit, log_prob), guess in zip_longest(choices, guesses):
            self.chosen.append(token)
            if token not in self.ends:
                self.logits.append(logit)
                self.log_probs.append(log_prob)
            self.finished = token in self.ends or self.stops(self.chosen)
            if token != guess or not self.open:
                return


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
    batch = checked_batch(adapter, batch, new_tokens=1)
    max_new_tokens = integer(max_new_tokens, "max_new_tokens", least=1)
    room = (adapter.cfg.n_ctx - batch.lengths).clamp(max=max_new_tokens)
    edited = edited_layers(adapter, edit, layers)
    changes = bind(adapter, batch, edit, edited, generating=True) if edit is not None else []
    request = Request(adapter, batch, int(room.max()), changes, edited)
    stops = _stop_rule(model, stop)

    def run(route: Route) -> list[_Row]:
        done: dict[int, _Row] = {}
        with settings.progress_bar("Generating", len(batch)) as bar:
            work = partial(_work, request, route, room, stops, bar.update)
            for indices, some in request.pieces(route).run(work, adapter.device):
                done |= dict(zip(indices.tolist(), some, strict=True))
        return [done[index] for index in range(len(batch))]

    with prepared(adapter):
        # Most rows end long before their room does, so the length that they reach is checked after.
        longest = int((batch.lengths + room).max())
        rows = run(route := choose(adapter, longest, int(batch.lengths.max())))
        reached = batch.lengths + torch.tensor([len(row.chosen) for row in rows])
        if (confirmed := choose(adapter, longest, int(reached.max()))).name != route.name:
            rows = run(route := confirmed)
    # Not its truth value, which is its length, which it may find by copying its vocabulary.
    readable = (tokenizer := adapter.model.tokenizer) is not None
    return Generation(
        tokens=[row.tokens for row in rows],
        text=[decode(tokenizer, row.tokens) if readable else "" for row in rows],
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
    marks: list[Any] = list(stop) if isinstance(stop, list | tuple | set) else [stop]
    if not all(isinstance(mark, str) and mark for mark in marks):
        raise AnchorlensError(
            f"stop takes text, a list of texts or a function of the new text, not {stop!r:.80}."
        )
    return lambda tokens: any(mark in text(tokens) for mark in marks)


def _work(
    request: Request,
    route: Route,
    room: Int[Tensor, " batch"],
    stops: Callable[[list[int]], bool],
    advance: Callable[[float], object],
    indices: Int[Tensor, " row"],
    batch_tokens: int,
) -> list[_Row]:
    """Continue some rows."""
    model, ends = request.model, request.model.end_tokens()
    rows = [_Row(limit, ends, stops) for limit in room[indices].tolist()]
    if route.name == "plain":
        _decode(PlainDecoder(request, indices), rows, advance)
        return rows
    memory = None if request.changes else current_memory(model)
    if memory:
        memory.forget()
    decoder = CachedDecoder(request, indices, batch_tokens)
    with fast_layers(model):
        _decode(decoder, rows, advance)
    if memory:
        decoder.leave(memory, [row.chosen[:-1] for row in rows])
    return rows


def _decode(
    decoder: CachedDecoder | PlainDecoder, rows: list[_Row], advance: Callable[[float], object]
) -> None:
    """Fill the rows in. One that ends leaves the batch."""
    guesses: dict[int, list[int]] = {at: [] for at in range(len(rows))}
    logits = decoder.first()
    while True:
        choices = _choices(logits)
        for at, guess in guesses.items():
            rows[at].extend(list(islice(choices, 1 + len(guess))), guess)
        alive = {at: rows[at] for at in guesses if rows[at].open}
        advance(len(guesses) - len(alive))
        if not alive:
            return
        guesses, inputs = {}, []
        for at, row in alive.items():
            guesses[at] = decoder.guess(at, row.chosen, len(alive), row.room - len(row.chosen) - 1)
            placed = enumerate([row.chosen[-1], *guesses[at]], len(row.chosen) - 1)
            inputs += [(at, index, token) for index, token in placed]
        logits = decoder.next(*torch.tensor(inputs).T)


def _choices(logits: Float[Tensor, "token vocab"]) -> Iterator[_Choice]:
    best, tokens = logits.float().max(-1)
    if not all(map(math.isfinite, largest := best.tolist())):
        raise AnchorlensError(
            "The model's logits are not finite. If it is in float16, use bfloat16 or float32."
        )
    return zip(tokens.tolist(), largest, ops.log_prob(logits, tokens).tolist(), strict=True)
