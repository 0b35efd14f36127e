"""Asking a model questions and taking its responses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.engine import generate
from anchorlens.models import Model, describe, tokenizer_of
from anchorlens.qa.prompts import Prompt, first_line, response_marks
from anchorlens.tokens.encoding import Example, encode

TOO_LONG = "longer than the context"
ENDLESS = "thought never ended"
# A question must leave at least this much of the context, or its answer would be cut short.
_LEAST_ROOM = 16


@dataclass(frozen=True)
class Response:
    """What a model said, or why it said nothing.

    Attributes:
        text: The response, without any thought.
        tokens: All that the model wrote.
        scores: The logit and log-probability of each of those tokens.
        start: The position of the first of them, which is the length of the prompt.
        problem: A reason to exclude the row.
    """

    text: str = ""
    tokens: list[int] | None = None
    scores: Float[Tensor, "token 2"] | None = None
    start: int = 0
    problem: str | None = None


def passage(row: Mapping[str, Any]) -> str | None:
    """A row's passage, if it has one."""
    context = row.get("context")
    return None if context is None or not str(context).strip() else str(context)


def respond(model: Model, questions: Sequence[Example], prompt: Prompt) -> list[Response]:
    """The greedy response to each question: its first line, after any thought."""
    if not questions:
        return []
    responses = [Response(problem=TOO_LONG)] * len(questions)
    batch = encode(model, questions, template=prompt.template)
    room = describe(model).n_ctx - batch.lengths
    if not (rows := (room >= min(prompt.max_new_tokens, _LEAST_ROOM)).nonzero().flatten().tolist()):
        return responses
    state, starts = response_marks(prompt, tokenizer_of(model)), batch.lengths.tolist()
    written = generate(
        model,
        batch[rows],
        max_new_tokens=prompt.max_new_tokens,
        stop=lambda text: first_line(text, **state)[1],
    )
    for n, row in enumerate(rows):
        text, _ = first_line(written.text[n], **state)
        scores = torch.stack([written.logits[n], written.log_probs[n]], dim=1)
        problem = ENDLESS if text is None else None
        responses[row] = Response(text or "", written.tokens[n], scores, starts[row], problem)
    return responses
