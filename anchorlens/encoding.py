"""From text and character spans to tokens and anchors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, TypeAlias

from anchorlens.batch import Batch
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, bos_tokens, tokenizer_of
from anchorlens.templates import Template, as_template, chat_frame
from anchorlens.tokenizing import Span, Tokenized, Tokenizer

#: Part of a text: a substring, a `(start, end)` span of characters, a pattern, or a list of these.
Part: TypeAlias = str | Span | re.Pattern[str] | Sequence[str | Span | re.Pattern[str]]


@dataclass(frozen=True)
class Example:
    """A question and an answer, with the parts that matter.

    Each part is a substring, a `(start, end)` span of characters, a compiled regular expression, or
    a list of these. A substring means its first occurrence as whole words, or failing that its
    first occurrence. An expression means its first match, or the last group of that if it has one.

    Args:
        question: The question, without any prompt around it; or the start of a sentence, to
            be encoded with `template="{question}"`.
        answer: The answer. Leave it out to encode the prompt alone, for generation.
        subject: Part of the question.
        relation: Part of the question.
        exact_question: Part of the question; by default the subject and the relation.
        exact_answer: Part of the answer; by default all of it.
        answer_tokens: Token ids that the model generated, to be used as they are. `answer` is then
            its last occurrence in their text, so a thought may precede it.
    """

    question: str
    answer: str = ""
    _: KW_ONLY
    subject: Part | None = None
    relation: Part | None = None
    exact_question: Part | None = None
    exact_answer: Part | None = None
    answer_tokens: Sequence[int] | None = None


@dataclass(frozen=True)
class Turn:
    """The content of one turn of a chat, by index, or a part of that content."""

    index: int
    part: Part | None = None


def encode(
    model: Model, examples: Sequence[Example], *, template: Template | str | None = None
) -> Batch:
    """Put examples into prompts, and find their anchors.

    Args:
        model: Gives the tokenizer.
        examples: One for each row.
        template: A `Template`, or text that holds `{question}`. By default the model's chat
            template, or a `Q:`/`A:` pair if it has none.

    Returns:
        A batch with the anchors `prompt`, `question`, `subject`, `relation`, `exact_question`,
        `answer` and `exact_answer`. An anchor is empty in the rows that do not give it.
    """
    if isinstance(examples, Example):
        raise AnchorlensError("examples is a list with an entry for each row; put this in a list.")
    tokenizer = Tokenizer(tokenizer_of(model))
    template = as_template(template, tokenizer.wrapped)
    before, after = template.around(tokenizer.wrapped)
    start = [] if template.chat else bos_tokens(model, before)
    rows = []
    for row, example in enumerate(examples):
        with _naming(row):
            rows.append(_encode_example(tokenizer, example, before, after, start))
    return _batch(rows, tokenizer)


def encode_text(
    model: Model,
    texts: Sequence[str | Sequence[Mapping[str, str]]],
    anchors: Mapping[str, "Part | Turn | Sequence[Part | Turn]"] | None = None,
) -> Batch:
    """Tokenise any texts or chats, and find anchors in them.

    Args:
        model: Gives the tokenizer.
        texts: Strings, or chats as lists of `{"role": ..., "content": ...}`.
        anchors: For each name, a part as in `Example` or a `Turn`, to serve for every row; or a
            list with an entry for each row, which may itself be a list of pieces.
    """
    if isinstance(texts, str):
        raise AnchorlensError("texts is a list with an entry for each row; put the text in a list.")
    tokenizer = Tokenizer(tokenizer_of(model))
    columns = {name: _per_row(name, parts, len(texts)) for name, parts in (anchors or {}).items()}
    rows = []
    for row, text in enumerate(texts):
        with _naming(row):
            rendered, turns = _render(tokenizer.wrapped, text)
            start = bos_tokens(model, rendered) if isinstance(text, str) else []
            tokens = tokenizer.encode(rendered, literal=turns, start=start)
            spans = {n: _locate_in_chat(rendered, turns, c[row]) for n, c in columns.items()}
            rows.append((tokens, spans))
    return _batch(rows, tokenizer)


def locate(text: str, part: Part | None, offset: int = 0) -> list[Span]:
    """The character spans of a part of a text, moved along by `offset`."""
    if part is None:
        return []
    if isinstance(part, str):
        start = _find(text, part)
        return [(offset + start, offset + start + len(part))]
    pieces: Any = _match(text, part) if isinstance(part, re.Pattern) else part
    if not hasattr(pieces, "__len__"):
        raise AnchorlensError(f"{part!r} is neither text nor a (start, end) span of characters.")
    if not _is_span(pieces):
        return [span for piece in pieces for span in locate(text, piece, offset)]
    if not 0 <= pieces[0] < pieces[1] <= len(text):
        raise AnchorlensError(f"The span {tuple(pieces)} does not lie within {text!r}.")
    return [(offset + int(pieces[0]), offset + int(pieces[1]))]


def _find(text: str, piece: str) -> int:
    if not piece.strip():
        raise AnchorlensError("An anchor's text is empty.")
    if whole_words := re.search(rf"(?<!\w){re.escape(piece)}(?!\w)", text):
        return whole_words.start()
    if piece not in text:
        raise AnchorlensError(f"{piece!r} does not occur in {text!r}.")
    return text.index(piece)


def _match(text: str, pattern: re.Pattern[str]) -> Span:
    if not (found := pattern.search(text)):
        raise AnchorlensError(f"{pattern.pattern!r} does not match in {text!r}.")
    return found.span(found.lastindex or 0)


def _is_span(part: Any) -> bool:
    return len(part) == 2 and all(isinstance(end, Integral) for end in part)


_Row: TypeAlias = tuple[Tokenized, dict[str, list[Span]]]


def _encode_example(
    tokenizer: Tokenizer, example: Example, before: str, after: str, start: list[int]
) -> _Row:
    if not isinstance(example, Example):
        raise AnchorlensError(f"Expected an Example, not {example!r}. For texts use encode_text.")
    if not (isinstance(example.question, str) and isinstance(example.answer or "", str)):
        raise AnchorlensError("The question and the answer must be text.")
    question, prompt = example.question, before + example.question + after
    if not question.strip():
        raise AnchorlensError("The question is empty.")
    asked = (len(before), len(before) + len(question))
    tokens = tokenizer.encode(prompt, literal=[asked], start=start)
    tokens, answer = _append_answer(tokenizer, tokens, example)
    subject = locate(question, example.subject, asked[0])
    relation = _locate_apart(question, example.relation, subject, asked[0])
    whole = [(answer, answer + len(example.answer))] if example.answer else []
    return tokens, {
        "prompt": [(-1, len(prompt))],  # From -1, to take in a BOS token, which covers no text.
        "question": [asked],
        "subject": subject,
        "relation": relation,
        "exact_question": locate(question, example.exact_question, asked[0]) or subject + relation,
        "answer": whole,
        "exact_answer": locate(example.answer, example.exact_answer, answer) or whole,
    }


def _locate_apart(text: str, part: Part | None, taken: list[Span], offset: int) -> list[Span]:
    """Like `locate`, but prefers an occurrence outside `taken`, as a title may hold any word."""
    rest = text
    for start, end in taken:
        rest = rest[: start - offset] + "\0" * (end - start) + rest[end - offset :]
    return locate(rest if isinstance(part, str) and part in rest else text, part, offset)


def _append_answer(
    tokenizer: Tokenizer, prompt: Tokenized, example: Example
) -> tuple[Tokenized, int]:
    """The prompt followed by the answer, and the character at which the answer starts."""
    if not example.answer:
        return prompt, len(prompt.text)
    if example.answer_tokens is None:
        tail = tokenizer.continuation(prompt.text, example.answer)
    else:
        tail = tokenizer.decode(example.answer_tokens, example.answer)
    start = tail.text.rfind(example.answer)
    if start < 0:
        raise AnchorlensError(f"answer_tokens read {tail.text!r}, without {example.answer!r}.")
    return prompt + tail.until(start + len(example.answer)), len(prompt.text) + start


def _render(tokenizer: Any, text: str | Sequence[Mapping[str, str]]) -> tuple[str, list[Span]]:
    """The text as the model reads it, and where the content of each turn lies."""
    if isinstance(text, str):
        return text, []
    pieces = chat_frame(tokenizer, [turn["role"] for turn in text])
    rendered, turns = pieces[0], []
    for turn, piece in zip(text, pieces[1:], strict=True):
        turns.append((len(rendered), len(rendered) + len(turn["content"])))
        rendered += turn["content"] + piece
    return rendered, turns


def _locate_in_chat(text: str, turns: list[Span], part: Part | Turn) -> list[Span]:
    if isinstance(part, Turn):
        if not -len(turns) <= part.index < len(turns):
            raise AnchorlensError(f"There is no turn {part.index} among {len(turns)}.")
        start, end = turns[part.index]
        return [(start, end)] if part.part is None else locate(text[start:end], part.part, start)
    # A substring means what was said, not the same word in the template's own text.
    said = "".join(c if any(s <= i < e for s, e in turns) else "\0" for i, c in enumerate(text))
    return locate(said if isinstance(part, str) and part in said else text, part)


def _per_row(name: str, parts: Any, n_rows: int) -> list[Any]:
    if isinstance(parts, str | re.Pattern | Turn) or _is_span(parts):
        return [parts] * n_rows
    if len(parts) != n_rows:
        raise AnchorlensError(f"Anchor {name!r} has {len(parts)} entries for {n_rows} texts.")
    return list(parts)


@contextmanager
def _naming(row: int) -> Iterator[None]:
    try:
        yield
    except AnchorlensError as error:
        raise AnchorlensError(f"In row {row}: {error}") from None


def _batch(rows: list[_Row], tokenizer: Tokenizer) -> Batch:
    names = rows[0][1] if rows else ()
    anchors = {name: [tokens.covering(spans[name]) for tokens, spans in rows] for name in names}
    return Batch.from_rows([tokens.ids for tokens, _ in rows], anchors, tokenizer.wrapped)
