"""Asking a model questions and taking its responses."""

from collections.abc import Sequence
from dataclasses import dataclass

from anchorlens.encoding import Example, encode
from anchorlens.engine import generate
from anchorlens.models import Model, describe
from anchorlens.qa.prompts import Prompt, first_line, opens_thought
from anchorlens.tokenizing import decode

TOO_LONG = "longer than the context"
ENDLESS = "thought never ended"


@dataclass(frozen=True)
class Response:
    """What a model said, with all the tokens that it wrote, or why it said nothing."""

    text: str = ""
    tokens: list[int] | None = None
    problem: str | None = None


def respond(model: Model, questions: Sequence[str], prompt: Prompt) -> list[Response]:
    """The greedy response to each question: its first line, after any thought."""
    responses = [Response(problem=TOO_LONG)] * len(questions)
    if not questions:
        return responses
    n_ctx, opened = describe(model).n_ctx, opens_thought(prompt, model.tokenizer)
    budget = min(prompt.max_new_tokens, n_ctx // 2)
    batch = encode(model, [Example(question) for question in questions], template=prompt.template)
    if not (fitting := (batch.lengths + budget <= n_ctx).nonzero().flatten().tolist()):
        return responses
    written = generate(
        model, batch[fitting], max_new_tokens=budget, stop=lambda text: first_line(text, opened)[1]
    )
    for row, tokens in zip(fitting, written.tokens, strict=True):
        text, _ = first_line(decode(model.tokenizer, tokens), opened)
        responses[row] = Response(text or "", list(tokens), ENDLESS if text is None else None)
    return responses
