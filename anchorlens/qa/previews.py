"""A look at the prompts and anchors of a few rows, before a long run."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from html import escape
from itertools import groupby
from typing import Any

from torch import nn

from anchorlens.arguments import integer
from anchorlens.models import tokenizer_of
from anchorlens.qa.annotation import mark_responses, to_frame, to_rows, update, usable
from anchorlens.qa.answers import answer, prepare
from anchorlens.qa.judge import Judge
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.printing import printable
from anchorlens.qa.prompts import Prompt, choose_prompt
from anchorlens.qa.responses import has_response, passage
from anchorlens.tokens.spans import split_at_spans
from anchorlens.tokens.templates import PromptRenderer

_BRACKETS = {"subject": "[{}]", "relation": "<{}>", "exact answer": "[{}]"}
_COLOURS = {"subject": "#e69f0066", "relation": "#56b4e966", "exact answer": "#009e7366"}
# Some data sets list dozens of aliases.
_ALIASES_SHOWN = 5

# A text in parts, each with the name of its anchor or None.
_Segments = list[tuple[str, str | None]]


@dataclass(frozen=True)
class Preview:
    """Rows as the model will see them. Print it, or show it in a notebook.

    Attributes:
        prompt: The whole prompt of the first row.
        rows: The rows, with their spans and, where there are any, responses and grades.

    Example:
        >>> rows = pd.DataFrame({"question": ["What is the capital of Peru?"]})
        >>> al.qa.preview(model.tokenizer, rows).rows[0]["subject"]
        'Peru'
    """

    prompt: str
    rows: list[Row]

    def __str__(self) -> str:
        lines = ["Prompt of the first row:", *(f"  | {line}" for line in self.prompt.split("\n"))]
        lines += ["", "Anchors: [subject] <relation> in a question, [exact answer] in a response."]
        for row in self.rows:
            lines += ["", *(f"{label:>8}  {_as_text(segments)}" for label, segments in _lines(row))]
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        legend = " ".join(_as_html([(name, name)]) for name in _COLOURS)
        rows = (
            "<br>".join(f"<b>{label}</b> {_as_html(segments)}" for label, segments in _lines(row))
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
        model: A model, or only its tokenizer. A model also answers the rows.
        rows: A `Dataset` or `DataFrame`, as for `answer`.
        prompt: How to ask. By default it is that of `choose_prompt`.
        judge: A language model to find spans and grade, in place of the built-in rules.
        limit: How many rows to show.

    Returns:
        A `Preview` to print, or to show in a notebook.

    Example:
        >>> rows = al.qa.load([{"question": "What is the capital of Peru?", "answer": "Lima"}])
        >>> print(al.qa.preview(model.tokenizer, rows))
        Prompt of the first row:
        ...
        question  What is the <capital> of [Peru]?
            gold  Lima
    """
    has_weights, table = isinstance(model, nn.Module), to_frame(rows)[: integer(limit, "limit", 1)]
    tokenizer = tokenizer_of(model) if has_weights else model
    prompt = prompt or choose_prompt(tokenizer)
    if has_weights:
        rows = to_rows(answer(model, table, prompt, judge).table)
    else:
        rows = prepare(to_rows(table), tokenizer, prompt, judge)
        rows = update(rows, partial(mark_responses, judge=judge), where=has_response)
    first = next(iter(usable(rows) or rows), {})
    return Preview(prompt_text(first, tokenizer, prompt), rows)


def prompt_text(row: Row, tokenizer: Any, prompt: Prompt) -> str:
    """All that the model is given for a row."""
    question = row.get("question") or ""
    if not question.strip():
        return "".join(prompt.template.around(tokenizer))
    return PromptRenderer(prompt.template, tokenizer).render(question, passage(row)).text


def _lines(row: Row) -> Iterator[tuple[str, _Segments]]:
    asked = {"subject": row.get("subject_spans"), "relation": row.get("relation_spans")}
    yield "question", _segments(row["question"] or "", asked)
    if row.get("response"):
        span = row.get("answer_span")
        yield "response", _segments(row["response"], {"exact answer": span and [span]})
    if row.get("aliases"):
        yield "gold", [(" | ".join(row["aliases"][:_ALIASES_SHOWN]), None)]
    if row.get("excluded"):
        yield "excluded", [(row["excluded"], None)]
    elif row.get("correct") is not None:
        yield "graded", [("right" if row["correct"] else "wrong", None)]


def _segments(text: str, spans: dict[str, Any]) -> _Segments:
    pieces = split_at_spans(text, {name: found or [] for name, found in spans.items()})
    runs = groupby(pieces, key=lambda piece: piece[1])
    return [("".join(part for part, _ in run), name) for name, run in runs]


def _as_text(segments: _Segments) -> str:
    return "".join(_BRACKETS[name].format(text) if name else text for text, name in segments)


def _as_html(segments: _Segments) -> str:
    return "".join(
        f'<span style="background:{_COLOURS[name]}">{escape(text)}</span>' if name else escape(text)
        for text, name in segments
    )
