"""A look at the prompts and anchors of a few rows, before a long run."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any

from torch import nn

from anchorlens.arguments import integer
from anchorlens.models import tokenizer_of
from anchorlens.qa.annotation import mark_questions, mark_responses, to_frame, to_rows, usable
from anchorlens.qa.answers import adopt_responses, answer, require_passages
from anchorlens.qa.judge import Judge
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.printing import printable
from anchorlens.qa.prompts import Prompt, choose_prompt
from anchorlens.qa.responses import passage
from anchorlens.tokens.templates import Renderer

_BRACKETS = {"subject": "[{}]", "relation": "<{}>", "exact answer": "[{}]"}
_COLOURS = {"subject": "#e69f0066", "relation": "#56b4e966", "exact answer": "#009e7366"}

_Pieces = list[tuple[str, str | None]]


@dataclass(frozen=True)
class Preview:
    """Rows as the model will see them. Print it, or show it in a notebook.

    Attributes:
        prompt: The whole prompt of the first row.
        rows: The rows, with their spans and, where there are any, responses and grades.
    """

    prompt: str
    rows: list[Row]

    def __str__(self) -> str:
        lines = ["Prompt of the first row:", *(f"  | {line}" for line in self.prompt.split("\n"))]
        lines += ["", "Anchors: [subject] <relation> in a question, [exact answer] in a response."]
        for row in self.rows:
            lines += ["", *(f"{label:>8}  {_as_text(pieces)}" for label, pieces in _lines(row))]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        legend = " ".join(_as_html([(name, name)]) for name in _COLOURS)
        rows = (
            "<br>".join(f"<b>{label}</b> {_as_html(pieces)}" for label, pieces in _lines(row))
            for row in self.rows
        )
        body = f"<pre>{escape(self.prompt)}</pre>" + "".join(f"<p>{p}</p>" for p in [legend, *rows])
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def preview(
    model: Any,
    rows: Any,
    prompt: Prompt | None = None,
    judge: Judge | None = None,
    *,
    limit: int = 5,
) -> Preview:
    """Show the prompt and the anchors of the first rows.

    Args:
        model: A model, which also answers the rows; or only its tokenizer, which needs no weights.
        rows: A `Dataset` or `DataFrame`, as for `answer`.
        prompt: By default `choose_prompt`'s.
        judge: As for `answer`.
        limit: How many rows to show.
    """
    has_weights, rows = isinstance(model, nn.Module), to_frame(rows)[: integer(limit, "limit", 1)]
    tokenizer = tokenizer_of(model) if has_weights else model
    prompt = prompt or choose_prompt(tokenizer)
    if has_weights:
        records = to_rows(answer(model, rows, prompt, judge).table)
    else:
        records = _mark(to_rows(rows), tokenizer, prompt, judge)
    shown = next(iter(usable(records) or records), {})
    return Preview(prompt_text(shown, tokenizer, prompt), records)


def prompt_text(row: Row, tokenizer: Any, prompt: Prompt) -> str:
    """All that the model is given for a row."""
    question = row.get("question") or ""
    if not question.strip():
        return "".join(prompt.template.around(tokenizer))
    return Renderer(prompt.template, tokenizer).render(question, passage(row)).text


def _mark(rows: list[Row], tokenizer: Any, prompt: Prompt, judge: Judge | None) -> list[Row]:
    mark_questions(rows, judge)
    require_passages(usable(rows), prompt)
    answered = [row for row in usable(rows) if row.get("response") is not None]
    adopt_responses(answered, tokenizer, prompt)
    mark_responses(answered, judge)
    return rows


def _lines(row: Row) -> Iterator[tuple[str, _Pieces]]:
    asked = {"relation": row.get("relation_spans"), "subject": row.get("subject_spans")}
    yield "question", _pieces(row["question"] or "", asked)
    if row.get("response"):
        span = row.get("answer_span")
        yield "response", _pieces(row["response"], {"exact answer": span and [span]})
    if row.get("aliases"):
        yield "gold", [(" | ".join(row["aliases"][:5]), None)]
    if row.get("excluded"):
        yield "excluded", [(row["excluded"], None)]
    elif row.get("correct") is not None:
        yield "graded", [("right" if row["correct"] else "wrong", None)]


def _pieces(text: str, spans: dict[str, Any]) -> _Pieces:
    names = {i: name for name, found in spans.items() for a, b in found or [] for i in range(a, b)}
    runs = groupby(range(len(text)), names.get)
    return [("".join(text[i] for i in run), name) for name, run in runs]


def _as_text(pieces: _Pieces) -> str:
    return "".join(_BRACKETS[name].format(text) if name else text for text, name in pieces)


def _as_html(pieces: _Pieces) -> str:
    return "".join(
        f'<span style="background:{_COLOURS[name]}">{escape(text)}</span>' if name else escape(text)
        for text, name in pieces
    )
