"""The response of each row, which the model writes or the row brings, without any thought."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.engine import Generation, generate, read
from anchorlens.models import Model, describe, tokenizer_of
from anchorlens.models.chat_templates import RefusedChatError
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.prompts import Prompt, first_line, response_marks
from anchorlens.readouts import TokenScores
from anchorlens.tokens.batch import Batch
from anchorlens.tokens.encoding import Example, encode
from anchorlens.tokens.templates import PromptRenderer
from anchorlens.tokens.thoughts import after_thought, without_opening
from anchorlens.tokens.tokenizing import Tokenizer

TOO_LONG = "longer than the context"
#: The cell with a generated response's first position, and the logit and log-probability of each of
#: its tokens. It saves a second pass over the response, and does not reach the table.
GENERATED = "(generated)"
_ENDLESS_THOUGHT = "thought never ended"
# A prompt must leave this many tokens of the context free, or its answer would be cut short.
_MIN_FREE_TOKENS = 16


class Runner:
    """The two ways in which answering runs a model. A subclass may read more from those passes."""

    def generate(self, model: Model, prompts: Batch, **options: Any) -> Generation:
        """Write the responses that the rows lack."""
        return generate(model, prompts, **options)

    def token_scores(self, model: Model, batch: Batch) -> Float[Tensor, "row pos 2"]:
        """The logits and log-probabilities of the responses that the rows bring."""
        return read(model, batch, TokenScores("answer"))


def passage(row: Row) -> str | None:
    """A row's passage, if it has one."""
    context = row.get("context")
    return None if context is None or not str(context).strip() else str(context)


def has_response(row: Row) -> bool:
    """Whether a row has a response, even an empty one."""
    return row.get("response") is not None


def generate_responses(
    model: Model, prompt: Prompt, rows: Sequence[Row], runner: Runner | None = None
) -> list[Row]:
    """The cells of the greedy response to each row. It is the first line after any thought."""
    # A label or span that came without a response describes some other response.
    empty = {"response": "", "response_tokens": None, "correct": None, "answer_span": None}
    cells: list[Row] = [empty | {"excluded": TOO_LONG} for _ in rows]
    questions = [Example(row["question"], context=passage(row)) for row in rows]
    batch = encode(model, questions, template=prompt.template)
    starts = batch.lengths.tolist()
    last_start = describe(model).n_ctx - min(prompt.max_new_tokens, _MIN_FREE_TOKENS)
    if not (fitting := [i for i, start in enumerate(starts) if start <= last_start]):
        return cells
    marks = response_marks(prompt, tokenizer_of(model))
    generated = (runner or Runner()).generate(
        model,
        batch[fitting],
        max_new_tokens=prompt.max_new_tokens,
        stop=lambda text: first_line(text, **marks)[1],
    )
    for n, i in enumerate(fitting):
        text, _ = first_line(generated.text[n], **marks)
        cells[i] = empty | {
            "response": text or "",
            "response_tokens": generated.tokens[n],
            "excluded": _ENDLESS_THOUGHT if text is None else None,
            GENERATED: (starts[i], torch.stack([generated.logits[n], generated.log_probs[n]], 1)),
        }
    return cells


def given_responses(tokenizer: Any, prompt: Prompt, rows: Sequence[Row]) -> Iterator[Row]:
    """The cells of each row's own response. A thought in it stays among the tokens only."""
    marks = response_marks(prompt, tokenizer)
    for row in rows:
        text = str(row["response"])
        # Many a saved response has lost its thought, even where the prompt opens one.
        start = after_thought(text, thinks=marks["thinks"])
        if not start:
            yield {"response": text, "excluded": _ENDLESS_THOUGHT if start is None else None}
            continue
        response, span = text[start:].strip(), row.get("answer_span")
        shift = text.rfind(response)
        yield {
            "response": response,
            "response_tokens": _thought_tokens(row, text, tokenizer, prompt, marks["opened"]),
            "answer_span": [at - shift for at in span] if span and span[0] >= shift else None,
        }


def _thought_tokens(
    row: Row, text: str, tokenizer: Any, prompt: Prompt, opened: bool
) -> list[int] | None:
    """The tokens of a thought and its answer after the prompt, as the template would write them."""
    if prompt.template.skip_thought:
        return None
    render = partial(
        PromptRenderer(prompt.template, tokenizer).render, row["question"], passage(row)
    )
    asked, written = render().text, without_opening(text) if opened else text
    # Some templates drop a thought, and gpt-oss's refuses one. It then stays as it was written.
    with suppress(RefusedChatError):
        whole = render(text)
        if whole.answer and whole.text.startswith(asked) and after_thought(whole.answer.shown):
            written = whole.text[len(asked) : whole.answer.end]
    return Tokenizer(tokenizer).following(asked, written)
