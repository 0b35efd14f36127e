"""The one path from questions to graded responses and anchored tokens."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.arguments import instance
from anchorlens.engine import read
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, describe, tokenizer_of
from anchorlens.qa.annotation import mark_questions, mark_responses, to_frame, to_rows, usable
from anchorlens.qa.judge import Judge
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.prompts import Prompt, choose_prompt, response_marks
from anchorlens.qa.responses import ENDLESS, TOO_LONG, passage, respond
from anchorlens.readouts import TokenScores
from anchorlens.tokens.batch import Batch
from anchorlens.tokens.chats import RefusedChatError
from anchorlens.tokens.encoding import Example, encode
from anchorlens.tokens.templates import CONTEXT, Renderer
from anchorlens.tokens.thoughts import after_thought, without_opening
from anchorlens.tokens.tokenizing import Tokenizer

_ADDED = (
    "subject", "response", "response_tokens", "subject_spans", "relation_spans",
    "exact_question_spans", "answer_span", "correct", "graded_by", "abstained", "excluded",
    "token_logits", "token_log_probs", "response_log_probs",
)  # fmt: skip
# Where a row keeps its `Response` on the way; it does not reach the table.
_WRITTEN = "(written)"


@dataclass(frozen=True)
class Answers:
    """A model's answers to some questions.

    Attributes:
        table: Every input row, with `response`, `response_tokens`, `subject`, `subject_spans`,
            `relation_spans`, `exact_question_spans`, `answer_span`, `correct` (null with nothing
            to grade against), `abstained` and `excluded` (a reason, or null). `token_logits` and
            `token_log_probs` are those of the exact answer, `response_log_probs` of all of it.
        batch: The rows that are not excluded, in order, with the anchors of `encode`.
    """

    table: pd.DataFrame
    batch: Batch


def answer(
    model: Model, rows: Any, prompt: Prompt | None = None, judge: Judge | None = None
) -> Answers:
    """Answer questions, find their anchors, and grade the responses.

    Args:
        model: The model to ask.
        rows: A `DataFrame` or `Dataset` as `load` returns; only `question` is needed. Responses,
            labels, subjects and spans in it are used as they are.
        prompt: By default `choose_prompt`'s.
        judge: A language model to find spans and grade, in place of the built-in rules.
    """
    prompt = prompt or choose_prompt(tokenizer_of(model))
    instance(prompt, "prompt", Prompt, "Make one with qa.choose_prompt.")
    records = to_rows(rows)
    mark_questions(records, judge)
    require_passages(usable(records), prompt)
    _add_responses(model, usable(records), prompt)
    mark_responses(records, judge)
    batch = _encode_fitting(model, usable(records), prompt)
    _add_scores(model, usable(records), batch)
    return Answers(_to_table(records, rows), batch)


def encode_answers(model: Model, table: pd.DataFrame, prompt: Prompt) -> Batch:
    """Rebuild `Answers.batch`, token for token, from any rows of a stored `Answers.table`."""
    return _encode(model, usable(to_rows(table)), prompt)


def _to_example(row: Row) -> Example:
    """A row whose question has been marked, with its response if it has one."""
    return Example(
        row["question"],
        row.get("response") or "",
        context=passage(row),
        subject=row["subject_spans"],
        relation=row["relation_spans"],
        exact_question=row["exact_question_spans"],
        exact_answer=row.get("answer_span") if row.get("response") else None,
        answer_tokens=(row.get("response_tokens") or None) if row.get("response") else None,
    )


def _add_responses(model: Model, rows: Sequence[Row], prompt: Prompt) -> None:
    open_rows = [row for row in rows if row.get("response") is None]
    adopt_responses(
        [row for row in rows if row.get("response") is not None], tokenizer_of(model), prompt
    )
    questions = [Example(row["question"], context=passage(row)) for row in open_rows]
    responses = respond(model, questions, prompt)
    for row, response in zip(open_rows, responses, strict=True):
        # A label or span that came without a response describes some other response.
        row.update(correct=None, answer_span=None, excluded=response.problem)
        row.update(response=response.text, response_tokens=response.tokens)
        row[_WRITTEN] = response


def require_passages(rows: Sequence[Row], prompt: Prompt) -> None:
    """Exclude the rows that have no passage, if the prompt has a place for one."""
    lacking = [row for row in rows if CONTEXT in prompt.template.text and not passage(row)]
    if rows and len(lacking) == len(rows):
        raise AnchorlensError(
            f"The prompt holds {CONTEXT}, but no row has a passage. Name its column with "
            "--columns context=NAME, or take it out of the prompt."
        )
    for row in lacking:
        row["excluded"] = "no passage"


def adopt_responses(rows: Sequence[Row], tokenizer: Any, prompt: Prompt) -> None:
    """Take rows' own responses. A thought in one stays among the tokens, but is not the answer."""
    state = response_marks(prompt, tokenizer)
    for row in rows:
        text = row["response"] = str(row["response"])
        # Many a saved response has lost its thought, even where the prompt opens one.
        start = after_thought(text, thinks=state["thinks"])
        if start is None:
            row["excluded"] = ENDLESS
        elif start:
            row["response"] = text[start:].strip()
            row["response_tokens"] = _thought_tokens(row, text, tokenizer, prompt, state["opened"])
            shift, span = text.rfind(row["response"]), row.get("answer_span")
            row["answer_span"] = [at - shift for at in span] if span and span[0] >= shift else None


def _thought_tokens(
    row: Row, text: str, tokenizer: Any, prompt: Prompt, opened: bool
) -> list[int] | None:
    """The tokens of a thought and its answer after the prompt, as the template would write them."""
    if prompt.template.skip_thought:
        return None
    render = partial(Renderer(prompt.template, tokenizer).render, row["question"], passage(row))
    asked, written = render().text, without_opening(text) if opened else text
    # Some templates drop a thought, and gpt-oss's refuses one. It then stays as it was written.
    with suppress(RefusedChatError):
        whole = render(text)
        if whole.answer and whole.text.startswith(asked) and after_thought(whole.answer.shown):
            written = whole.text[len(asked) : whole.answer.end]
    return Tokenizer(tokenizer).following(asked, written)


def _encode(model: Model, rows: Sequence[Row], prompt: Prompt) -> Batch:
    if not rows:  # A batch takes its anchors from its rows, so an empty one is cut from another.
        return encode(model, [Example("?", context="?")], template=prompt.template)[:0]
    return encode(model, [_to_example(row) for row in rows], template=prompt.template)


def _encode_fitting(model: Model, rows: Sequence[Row], prompt: Prompt) -> Batch:
    batch = _encode(model, rows, prompt)
    fits = batch.lengths <= describe(model).n_ctx
    # A subject that is all punctuation can share its one token with the template's text.
    named = (batch.mask(name, allow_empty=True).any(1) for name in ("subject", "exact_question"))
    anchored = torch.logical_and(*named)
    for row, fit, has_tokens in zip(rows, fits.tolist(), anchored.tolist(), strict=True):
        row["excluded"] = TOO_LONG if not fit else None if has_tokens else "subject has no token"
    return batch if (fits & anchored).all() else _encode(model, usable(rows), prompt)


def _add_scores(model: Model, rows: Sequence[Row], batch: Batch) -> None:
    if not rows:
        return
    whole, exact = batch.mask("answer"), batch.mask("exact_answer")
    given = _read_scores(model, batch, [i for i, row in enumerate(rows) if _WRITTEN not in row])
    for i, (row, length) in enumerate(zip(rows, batch.lengths.tolist(), strict=True)):
        # Generation has scored its own tokens already, and the answer is the last of those kept.
        scores = given[i] if i in given else row[_WRITTEN].scores[: length - row[_WRITTEN].start]
        scores = scores[-int(whole[i].sum()) :]
        row["token_logits"], row["token_log_probs"] = scores[exact[i][whole[i]]].T.tolist()
        row["response_log_probs"] = scores[:, 1].tolist()


def _read_scores(
    model: Model, batch: Batch, rows: list[int]
) -> dict[int, Float[Tensor, "token 2"]]:
    if not rows:
        return {}
    some = batch[rows]
    scores = read(model, some, TokenScores("answer"))
    return {row: s[mask] for row, s, mask in zip(rows, scores, some.mask("answer"), strict=True)}


def _to_table(records: Sequence[Row], source: Any) -> pd.DataFrame:
    table = to_frame(source)
    for name in _ADDED:
        table[name] = pd.Series([row.get(name) for row in records], table.index, dtype=object)
    return table.astype({"correct": "boolean"}).assign(abstained=table["abstained"].eq(True))
