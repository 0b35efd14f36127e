"""The one path from questions to graded responses and anchored tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from anchorlens.arguments import instance
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, describe, tokenizer_of
from anchorlens.qa import annotation, responses
from anchorlens.qa.annotation import to_frame, to_rows, update, update_each, usable
from anchorlens.qa.judge import Judge
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.prompts import Prompt, choose_prompt
from anchorlens.qa.responses import GENERATED, TOO_LONG, Runner, has_response, passage
from anchorlens.tokens.batch import Batch
from anchorlens.tokens.encoding import Example, encode
from anchorlens.tokens.templates import CONTEXT

_ADDED_COLUMNS = (
    "subject", "response", "response_tokens", "subject_spans", "relation_spans",
    "exact_question_spans", "answer_span", "correct", "graded_by", "abstained", "excluded",
    "token_logits", "token_log_probs", "response_log_probs",
)  # fmt: skip


@dataclass(frozen=True)
class Answers:
    """A model's answers to some questions, as `answer` returns them.

    Attributes:
        table: Every input row, with these columns added. `response` and `response_tokens` are what
            the model said. `subject`, `subject_spans`, `relation_spans`, `exact_question_spans` and
            `answer_span` place the anchors. `correct` is the grade, or null with nothing to grade
            against, and `graded_by` says who gave it. `abstained` is true where the model declined,
            and `excluded` is a reason or null. `token_logits` and `token_log_probs` are those of
            the exact answer's tokens, and `response_log_probs` those of the whole response.
        batch: The rows that are not excluded, in order, with the anchors of `encode`.

    Example:
        >>> rows = pd.DataFrame({"question": ["Where is Lima?", "?"], "response": "Peru"})
        >>> answers = al.qa.answer(model, rows)
        >>> answers.table["excluded"].tolist(), len(answers.batch)
        ([None, 'empty question'], 1)
    """

    table: pd.DataFrame
    batch: Batch


def answer(
    model: Model,
    rows: Any,
    prompt: Prompt | None = None,
    judge: Judge | None = None,
    *,
    runner: Runner | None = None,
) -> Answers:
    """Answer questions, find their anchors, and grade the responses.

    Args:
        model: The model to ask.
        rows: A `DataFrame` or `Dataset` as `load` returns. Only `question` is needed. Any
            responses, labels, subjects and spans in it are used as they are.
        prompt: How to ask. By default it is that of `choose_prompt`.
        judge: A language model to find spans and grade, in place of the built-in rules.
        runner: Runs the model. A `Detector` passes its own, which reads probes in the same passes.

    Returns:
        A table of all rows, and a batch of those that can be used.

    Raises:
        AnchorlensError: If `rows` has no questions, or has passages or options that have not been
            through `load`. Also if the prompt holds `{context}` and no row has a passage.

    Example:
        >>> rows = al.qa.load([{"question": "What is the capital of France?", "answer": "Paris"}])
        >>> row = al.qa.answer(model, rows).table.iloc[0]
        >>> print(row["subject"], row["response"], row["correct"])
        France Paris True
    """
    tokenizer = tokenizer_of(model)
    prompt = prompt or choose_prompt(tokenizer)
    instance(prompt, "prompt", Prompt, "Make one with qa.choose_prompt.")
    table = to_frame(rows)
    rows = prepare(to_rows(table), tokenizer, prompt, judge)
    generate = partial(responses.generate_responses, model, prompt, runner=runner)
    rows = update(rows, generate, where=lambda row: not has_response(row))
    rows = annotation.mark_responses(rows, judge)
    rows, batch = _encode_fitting(model, rows, prompt)
    rows = update(rows, partial(_token_scores, model, batch, runner or Runner()))
    return Answers(_with_added_columns(table, rows), batch)


def encode_answers(model: Model, table: pd.DataFrame, prompt: Prompt) -> Batch:
    """Rebuild `Answers.batch`, token for token, from a stored table.

    Args:
        model: The model that answered.
        table: Any rows of an `Answers.table`.
        prompt: The prompt with which they were answered.

    Returns:
        A batch of the rows that are not excluded.

    Example:
        >>> prompt = al.qa.choose_prompt(model)
        >>> answers = al.qa.answer(model, pd.DataFrame({"question": ["Where is Lima?"]}), prompt)
        >>> rebuilt = al.qa.encode_answers(model, answers.table, prompt)
        >>> torch.equal(rebuilt.tokens, answers.batch.tokens)
        True
    """
    return _encode(model, to_rows(table), prompt)


def prepare(rows: list[Row], tokenizer: Any, prompt: Prompt, judge: Judge | None) -> list[Row]:
    """The rows after the steps that need no model: question spans, passages and given responses."""
    rows = require_passages(annotation.mark_questions(rows, judge), prompt)
    return update(rows, partial(responses.given_responses, tokenizer, prompt), where=has_response)


def require_passages(rows: Sequence[Row], prompt: Prompt) -> list[Row]:
    """The rows, with those excluded that have no passage if the prompt has a place for one."""
    if CONTEXT not in prompt.template.text:
        return list(rows)
    if usable(rows) and not any(map(passage, usable(rows))):
        raise AnchorlensError(
            f"The prompt holds {CONTEXT}, but no row has a passage. Name its column with "
            "--columns context=NAME, or take it out of the prompt."
        )
    return update_each(rows, lambda row: {} if passage(row) else {"excluded": "no passage"})


def _encode(model: Model, rows: Sequence[Row], prompt: Prompt) -> Batch:
    if examples := [_to_example(row) for row in usable(rows)]:
        return encode(model, examples, template=prompt.template)
    # A batch takes its anchors from its rows, so an empty one is cut from another.
    return encode(model, [Example("?", context="?")], template=prompt.template)[:0]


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


def _encode_fitting(model: Model, rows: list[Row], prompt: Prompt) -> tuple[list[Row], Batch]:
    """The rows, with those excluded whose tokens cannot be used, and the batch of the others."""
    batch = _encode(model, rows, prompt)
    rows = update(rows, lambda _: _token_problems(batch, describe(model).n_ctx))
    return rows, batch if len(usable(rows)) == len(batch) else _encode(model, rows, prompt)


def _token_problems(batch: Batch, n_ctx: int) -> Iterator[Row]:
    # A subject that is all punctuation can share its one token with the template's text.
    subject, exact = (batch.mask(a, allow_empty=True).any(1) for a in ("subject", "exact_question"))
    for length, has_tokens in zip(batch.lengths.tolist(), (subject & exact).tolist(), strict=True):
        if length > n_ctx:
            yield {"excluded": TOO_LONG}
        else:
            yield {"excluded": None if has_tokens else "subject has no token"}


def _token_scores(model: Model, batch: Batch, runner: Runner, rows: list[Row]) -> Iterator[Row]:
    """The logits and log-probabilities of each response. Only given responses need a pass."""
    given_scores = {}
    if given := [i for i, row in enumerate(rows) if GENERATED not in row]:
        part = batch[given]
        results = zip(runner.token_scores(model, part), part.mask("answer"), strict=True)
        given_scores = dict(zip(given, (scores[mask] for scores, mask in results), strict=True))
    whole, exact = batch.mask("answer"), batch.mask("exact_answer")
    for i, (row, length) in enumerate(zip(rows, batch.lengths.tolist(), strict=True)):
        if GENERATED in row:
            # The batch drops what was generated after the answer. A thought comes before it.
            start, scores = row[GENERATED]
            scores = scores[: length - start][-int(whole[i].sum()) :]
        else:
            scores = given_scores[i]
        logits, log_probs = scores[exact[i][whole[i]]].T.tolist()
        yield {
            "token_logits": logits,
            "token_log_probs": log_probs,
            "response_log_probs": scores[:, 1].tolist(),
        }


def _with_added_columns(table: pd.DataFrame, rows: Sequence[Row]) -> pd.DataFrame:
    added = {
        name: pd.Series([row.get(name) for row in rows], table.index, dtype=object)
        for name in _ADDED_COLUMNS
    }
    table = table.assign(**added)
    return table.astype({"correct": "boolean"}).assign(abstained=table["abstained"].eq(True))
