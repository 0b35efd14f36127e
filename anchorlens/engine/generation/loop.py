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
from anchorlens.engine import settings
from anchorlens.engine.changes import Context, EditLike, Layers, bind, edited_layers
from anchorlens.engine.cpu import fast_layers
from anchorlens.engine.generation.decoders import CachedDecoder, PlainDecoder, cached_microbatches
from anchorlens.engine.packed.kv_cache import current_cache
from anchorlens.engine.plain import plain_microbatches
from anchorlens.engine.routing import Route, choose_route
from anchorlens.engine.running import ready_to_run
from anchorlens.engine.workload import checked_batch
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt, tokenizer_of
from anchorlens.tokens.batch import Batch
from anchorlens.tokens.tokenizing import decode

StopRule: TypeAlias = Callable[[str], bool] | str | Sequence[str] | None
#: A token, its logit and its log-probability.
_ScoredToken: TypeAlias = tuple[int, float, float]


@dataclass(frozen=True)
class Generation:
    """What `generate` returns. Each list has an entry for each row.

    Attributes:
        tokens: The new token ids. They include the one that met `stop`, but no end-of-text token.
        text: Their text, uncut. Empty if the model has no tokenizer.
        logits: The logit of each of those tokens.
        log_probs: The log-probability of each.
        finished: Whether the row ended by itself or by `stop`, rather than at the length limit.
        route: How the model was run.

    Example:
        >>> written = al.generate(model, batch.keep("answer.before"), max_new_tokens=2)
        >>> [len(tokens) for tokens in written.tokens], written.finished
        ([2, 2, 2], [False, False, False])
    """

    tokens: list[list[int]]
    text: list[str]
    logits: list[Float[Tensor, " _token"]] = field(repr=False)
    log_probs: list[Float[Tensor, " _token"]] = field(repr=False)
    finished: list[bool]
    route: Route = field(repr=False)


@dataclass
class _Continuation:
    """The new tokens of one row. `chosen` has all of them, an end-of-text token included."""

    limit: int
    end_tokens: set[int]
    should_stop: Callable[[list[int]], bool]
    chosen: list[int] = field(default_factory=list)
    logits: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finished: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.chosen[: len(self.logits)]

    @property
    def growing(self) -> bool:
        return not self.finished and len(self.chosen) < self.limit

    def extend(self, choices: Sequence[_ScoredToken], draft: Sequence[int]) -> None:
        """Take the first choice, and one more for as long as the draft agrees with the choices."""
        for (token, logit, log_prob), drafted in zip_longest(choices, draft):
            self.chosen.append(token)
            if token not in self.end_tokens:
                self.logits.append(logit)
                self.log_probs.append(log_prob)
            self.finished = token in self.end_tokens or self.should_stop(self.chosen)
            if token != drafted or not self.growing:
                return


def generate(
    model: Model,
    batch: Batch,
    *,
    max_new_tokens: int = 32,
    stop: StopRule = None,
    edit: EditLike | None = None,
    layers: Layers = None,
) -> Generation:
    """Continue each row greedily, with a KV cache.

    Args:
        model: The model.
        batch: Any number of prompts, such as `encode` gives for examples without an answer.
        max_new_tokens: The most tokens to add. A row also ends where the model's context does.
        stop: Strings that end a row, or a function of its new text that says whether to end it.
        edit: An `Edit` to generate under. New tokens belong to `all` and to anchors made with `~`
            or `.after`, so a `Knockout` hides its keys from them too. Patches, resampling and noise
            apply to the batch's own tokens only.
        layers: Where the edit applies; by default at every layer.

    Returns:
        The new tokens of each row, with their text and their scores.

    Raises:
        AnchorlensError: If a prompt fills the model's context, or the logits are not finite.

    Example:
        >>> prompts = al.encode_text(model, ["One, two, three,"])
        >>> al.generate(model, prompts, stop=",").text
        [' four,']
    """
    adapter = adapt(model)
    batch = checked_batch(adapter, batch, new_tokens=1)
    max_new_tokens = integer(max_new_tokens, "max_new_tokens", least=1)
    limits = (adapter.cfg.n_ctx - batch.lengths).clamp(max=max_new_tokens)
    context = Context(adapter, batch, edited_layers(adapter, edit, layers), generating=True)
    changes = [] if edit is None else bind(edit, context)
    should_stop, most, depth = _stop_rule(model, stop), int(limits.max()), adapter.n_layers

    def continue_rows(
        route: Route, bar: Any, rows: Int[Tensor, " row"], batch_tokens: int
    ) -> list[_Continuation]:
        ends = adapter.end_tokens()
        found = [_Continuation(limit, ends, should_stop) for limit in limits[rows].tolist()]
        if route.name == "plain":
            _decode(PlainDecoder(adapter, batch, rows, changes, most), found, bar.update)
            return found
        # Only untouched keys and values may be reused. The old ones go first, to make room.
        if cache := None if changes else current_cache(adapter):
            cache.clear()
        decoder = CachedDecoder(adapter, batch, rows, changes, most, batch_tokens, depth)
        with fast_layers(adapter):
            _decode(decoder, found, bar.update)
        if cache:
            decoder.save(cache, [row.chosen[:-1] for row in found])
        return found

    def continue_all(route: Route) -> list[_Continuation]:
        if route.name == "plain":
            microbatches = plain_microbatches(adapter, batch, most)
        else:
            microbatches = cached_microbatches(adapter, batch, most, depth, edited=bool(changes))
        done: dict[int, _Continuation] = {}
        with settings.progress_bar("Generating", len(batch)) as bar:
            for rows, found in microbatches.run(partial(continue_rows, route, bar), adapter.device):
                done.update(zip(rows.tolist(), found, strict=True))
        return [done[row] for row in range(len(batch))]

    with ready_to_run(adapter):
        # Most rows end long before their limit, so the length that they reach is checked after.
        longest = int((batch.lengths + limits).max())
        route = choose_route(adapter, longest, int(batch.lengths.max()))
        rows = continue_all(route)
        reached = batch.lengths + torch.tensor([len(row.chosen) for row in rows])
        confirmed = choose_route(adapter, longest, int(reached.max()))
        if confirmed.name != route.name:
            route, rows = confirmed, continue_all(confirmed)
    # A tokenizer's truth value is its length, which it may find by copying its vocabulary.
    readable = (tokenizer := adapter.model.tokenizer) is not None
    return Generation(
        tokens=[row.tokens for row in rows],
        text=[decode(tokenizer, row.tokens) if readable else "" for row in rows],
        logits=[torch.tensor(row.logits) for row in rows],
        log_probs=[torch.tensor(row.log_probs) for row in rows],
        finished=[row.finished for row in rows],
        route=route,
    )


def _stop_rule(model: Model, stop: StopRule) -> Callable[[list[int]], bool]:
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


def _decode(
    decoder: CachedDecoder | PlainDecoder,
    rows: list[_Continuation],
    advance: Callable[[float], object],
) -> None:
    """Extend the rows until all have ended. A row that ends leaves the batch."""
    drafts: dict[int, list[int]] = {at: [] for at in range(len(rows))}
    logits = decoder.first()
    while True:
        choices = _greedy(logits)
        for at, draft in drafts.items():
            rows[at].extend(list(islice(choices, 1 + len(draft))), draft)
        growing = {at: rows[at] for at in drafts if rows[at].growing}
        advance(len(drafts) - len(growing))
        if not growing:
            return
        drafts, inputs = {}, []
        for at, row in growing.items():
            written = len(row.chosen)
            drafts[at] = decoder.draft(at, row.chosen, len(growing), row.limit - written - 1)
            numbered = enumerate([row.chosen[-1], *drafts[at]], written - 1)
            inputs += [(at, index, token) for index, token in numbered]
        logits = decoder.next(*torch.tensor(inputs).T)


def _greedy(logits: Float[Tensor, "token vocab"]) -> Iterator[_ScoredToken]:
    best, tokens = logits.float().max(-1)
    if not all(map(math.isfinite, largest := best.tolist())):
        raise AnchorlensError(
            "The model's logits are not finite. If it is in float16, use bfloat16 or float32."
        )
    return zip(tokens.tolist(), largest, ops.log_prob(logits, tokens).tolist(), strict=True)
