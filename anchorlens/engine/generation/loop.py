"""Generation, untouched or under an edit."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, zip_longest
from typing import Any, TypeAlias

import torch
from jaxtyping import Int
from torch import Tensor

from anchorlens.arguments import integer
from anchorlens.engine import settings
from anchorlens.engine.changes import Context, EditLike, Layers, bind, edited_layers
from anchorlens.engine.cpu import fast_layers
from anchorlens.engine.generation.decoders import CachedDecoder, cached_microbatches
from anchorlens.engine.generation.plain import OwnCacheDecoder, PlainDecoder, can_use_own_cache
from anchorlens.engine.generation.projection import Projection, Projector
from anchorlens.engine.generation.prompts import Prompts, as_prompts
from anchorlens.engine.generation.result import Generation
from anchorlens.engine.generation.sampling import Sampler, ScoredToken
from anchorlens.engine.packed.kv_cache import current_cache
from anchorlens.engine.plain import plain_microbatches
from anchorlens.engine.routing import Route, choose_route, engine_without_hooks
from anchorlens.engine.running import ready_to_run
from anchorlens.engine.workload import checked_batch
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, adapt, tokenizer_of
from anchorlens.tokens.tokenizing import decode

StopRule: TypeAlias = Callable[[str], bool] | str | Sequence[str] | None

# A sample seldom follows a draft unless the model is copying, which shows in a likely last token.
# Drafts after every token would make open-ended text a tenth slower.
_LEAST_LOG_PROB_TO_DRAFT = math.log(0.5)


@dataclass
class _Continuation:
    """The new tokens of one row. `chosen` has all of them, an end-of-text token included."""

    limit: int
    seed: int
    end_tokens: set[int]
    should_stop: Callable[[list[int]], bool]
    chosen: list[int] = field(default_factory=list)
    logits: list[float] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finished: bool = False
    projected: Tensor | None = None

    @property
    def tokens(self) -> list[int]:
        return self.chosen[: len(self.logits)]

    @property
    def growing(self) -> bool:
        return not self.finished and len(self.chosen) < self.limit

    def extend(self, choices: Sequence[ScoredToken], draft: Sequence[int]) -> None:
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
    batch: Prompts,
    *,
    max_new_tokens: int = 32,
    stop: StopRule = None,
    edit: EditLike | None = None,
    layers: Layers = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    n: int = 1,
    seed: int = 0,
    project: Projection | None = None,
) -> Generation:
    """Continue each prompt, greedily or by sampling, with a KV cache.

    A sample's random draws depend only on `seed`, its prompt's tokens and its number among the `n`.
    They are the same in any batch and under any edit. Equal prompts therefore get equal samples:
    for different ones, use `n`.

    Hooks of your own see what they see in the model's own `generate`: the prompts, padded on the
    left, and then one token of each row at a time. Under `options(route="plain")` they see whole
    rows for every token.

    Args:
        model: The model.
        batch: Any number of prompts: a `Batch`, strings or chats as for `encode_text`, or examples
            as for `encode`. A string is continued as it is, without a chat template. The anchor
            `prompt` is added if it is missing.
        max_new_tokens: The most tokens to add. A row also ends where the model's context does.
        stop: Strings that end a row, or a function of its new text that says whether to end it.
        edit: An `Edit` to generate under. New tokens belong to `generated`, to `all` and to anchors
            made with `~` or `.after`, so a `Knockout` hides its keys from them too. The first new
            token is predicted at `"prompt.last"`, so an edit of `generated` acts from the second
            on. Patches, resampling and noise apply to the batch's own tokens only.
        layers: Where the edit applies; by default at every layer.
        temperature: Divides the logits before sampling; 0 is greedy. By default it is 0, or 1 if
            `top_p`, `top_k` or an `n` above 1 is given. The model's generation config is not used.
        top_p: Sample from the fewest likeliest tokens that have this much probability. It applies
            after `temperature` and `top_k`, as in transformers.
        top_k: Sample from this many of the likeliest tokens.
        n: How many samples to draw for each prompt. They share one pass over the prompt.
        seed: Seeds the draws.
        project: Linear functions of the activations, to compute at each token as it runs. A
            `Detector` reads its probes this way.

    Returns:
        The new tokens of each sample, with their text and their scores. Its `batch` can be swept.

    Raises:
        AnchorlensError: If a prompt fills the model's context, a chat ends with the assistant's
            turn, the edit cannot reach any token, or the logits are not finite.

    Example:
        >>> al.generate(model, ["One, two, three,"], stop=",").text
        [' four,']
        >>> sampled = {"max_new_tokens": 3, "temperature": 0.8, "top_p": 0.9, "n": 2}
        >>> both = al.generate(model, ["I like", "The weather is"], **sampled)
        >>> both.text[2:] == al.generate(model, "The weather is", **sampled).text
        True
    """
    adapter, sampler = adapt(model), Sampler.of(temperature, top_p, top_k, n, seed)
    given = as_prompts(model, batch)
    prompts = checked_batch(adapter, given, new_tokens=1)
    max_new_tokens = integer(max_new_tokens, "max_new_tokens", least=1)
    limits = (adapter.cfg.n_ctx - prompts.lengths).clamp(max=max_new_tokens)
    context = Context(adapter, prompts, edited_layers(adapter, edit, layers), generating=True)
    changes = [] if edit is None else bind(edit, context)
    should_stop, most, depth = _stop_rule(model, stop), int(limits.max()), adapter.n_layers
    if changes and most == 1 and not any(change.touched[:, :-1].any() for change in changes):
        raise AnchorlensError(
            "The edit touches only generated tokens, so it cannot change the first of them. "
            "Raise max_new_tokens, or edit 'prompt.last' too."
        )
    prompt_of = torch.arange(len(prompts)).repeat_interleave(sampler.n)
    seeds = sampler.seeds(prompts)

    def continue_samples(
        route: Route, bar: Any, samples: Int[Tensor, " row"], batch_tokens: int
    ) -> list[_Continuation]:
        rows, ends = prompt_of[samples], adapter.end_tokens()
        starts = zip(limits[rows].tolist(), samples.tolist(), strict=True)
        found = [_Continuation(limit, seeds[at], ends, should_stop) for limit, at in starts]

        def run(decoder: CachedDecoder | PlainDecoder) -> None:
            projector = decoder.projector = Projector(project) if project else None
            with adapter.attached(projector.hooks(adapter, decoder.edit) if projector else []):
                _decode(decoder, sampler, found, bar.update)
            if projector:
                for at, row in enumerate(found):
                    n_run = int(prompts.lengths[rows[at]]) + len(row.chosen) - 1
                    row.projected = projector.kept[decoder.slots(at)[:n_run]]

        if route.name == "plain":
            cached = can_use_own_cache(adapter, prompts, most)
            kind = OwnCacheDecoder if cached else PlainDecoder
            plain = kind(adapter, prompts, rows, changes, most)
            # Shortcuts are taken only where the self-check has tried them.
            tried = cached and engine_without_hooks(adapter, int(prompts.lengths.max()))
            with adapter.marking_foreign_hooks(), fast_layers(adapter) if tried else nullcontext():
                run(plain)
            return found
        # Only untouched keys and values may be reused. The old ones go first, to make room.
        if cache := None if changes else current_cache(adapter):
            cache.clear()
        decoder = CachedDecoder(adapter, prompts, rows, changes, most, batch_tokens, depth)
        with fast_layers(adapter):
            run(decoder)
        if cache:
            decoder.save(cache, [row.chosen[:-1] for row in found])
        return found

    def continue_all(route: Route) -> list[_Continuation]:
        if route.name == "plain":
            microbatches = plain_microbatches(adapter, prompts[prompt_of], most)
        else:
            microbatches = cached_microbatches(
                adapter, prompts, most, depth, edited=bool(changes), n=sampler.n
            )
        done: dict[int, _Continuation] = {}
        with settings.progress_bar("Generating", len(prompt_of)) as bar:
            work = partial(continue_samples, route, bar)
            for samples, found in microbatches.run(work, adapter):
                done.update(zip(samples.tolist(), found, strict=True))
        return [done[sample] for sample in range(len(prompt_of))]

    with ready_to_run(adapter):
        # Most rows end long before their limit, so the length that they reach is checked after.
        longest = int((prompts.lengths + limits).max())
        route = choose_route(adapter, longest, int(prompts.lengths.max()))
        rows, fused = continue_all(route), adapter.fused
        reached = prompts.lengths[prompt_of] + torch.tensor([len(row.chosen) for row in rows])
        confirmed = choose_route(adapter, longest, int(reached.max()))
        if (confirmed.name, adapter.fused) != (route.name, fused):
            route, rows = confirmed, continue_all(confirmed)
    # A tokenizer's truth value is its length, which it may find by copying its vocabulary.
    readable = (tokenizer := adapter.model.tokenizer) is not None
    repeated = given[prompt_of]
    repeated.tokenizer = tokenizer if readable else repeated.tokenizer
    return Generation(
        tokens=[row.tokens for row in rows],
        text=[decode(tokenizer, row.tokens) if readable else "" for row in rows],
        logits=[torch.tensor(row.logits) for row in rows],
        log_probs=[torch.tensor(row.log_probs) for row in rows],
        finished=[row.finished for row in rows],
        route=route,
        prompts=repeated,
        projected=[row.projected for row in rows if row.projected is not None],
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
    sampler: Sampler,
    rows: list[_Continuation],
    advance: Callable[[float], object],
) -> None:
    """Extend the rows until all have ended. A row that ends leaves the batch."""
    drafts: dict[int, list[int]] = {at: [] for at in range(len(rows))}
    logits, places = decoder.first(), [(row.seed, 0) for row in rows]
    while True:
        choices = sampler.choose(logits, places)
        for at, draft in drafts.items():
            rows[at].extend(list(islice(choices, 1 + len(draft))), draft)
        growing = {at: rows[at] for at in drafts if rows[at].growing}
        advance(len(drafts) - len(growing))
        if not growing:
            return
        drafts, inputs = {}, []
        for at, row in growing.items():
            written = len(row.chosen)
            unsure = sampler.temperature and row.log_probs[-1] < _LEAST_LOG_PROB_TO_DRAFT
            room = 0 if unsure else row.limit - written - 1
            drafts[at] = decoder.draft(at, row.chosen, len(growing), room)
            numbered = enumerate([row.chosen[-1], *drafts[at]], written - 1)
            inputs += [(at, index, token) for index, token in numbered]
        logits = decoder.next(*torch.tensor(inputs).T)
        places = [(rows[at].seed, index + 1) for at, index, _ in inputs]
