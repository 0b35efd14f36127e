"""From text and character spans to tokens and anchors."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from anchorlens.arguments import flag, instance, integer, integers, per_row
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model, bos_tokens, input_device, tokenizer_of
from anchorlens.models.chat_templates import ChatMessage, template_source
from anchorlens.tokens.anchors import BOS
from anchorlens.tokens.batch import Batch
from anchorlens.tokens.chats import ChatRenderer, as_messages
from anchorlens.tokens.spans import LocatedText, Part, Span, is_span, locate, locate_outside
from anchorlens.tokens.tables import is_table, table_rows
from anchorlens.tokens.templates import (
    CONTEXT,
    PromptRenderer,
    RenderedPrompt,
    Template,
    as_template,
    check_arguments,
)
from anchorlens.tokens.thoughts import after_thought, mentions_thought
from anchorlens.tokens.tokenizing import Tokenized, Tokenizer

if TYPE_CHECKING:
    from pandas import DataFrame

T = TypeVar("T")


@dataclass(frozen=True)
class Example:
    """A question and an answer, with the parts that matter.

    Each part is a substring, a `(start, end)` span of characters, a compiled regular expression, or
    a list of these. A substring means its first occurrence as whole words, or failing that its
    first occurrence. An expression means its first match. If it has groups, it means the last
    group of that match.

    Args:
        question: The question, without any prompt around it; or the start of a sentence, to
            be encoded with `template="{question}"`.
        answer: The answer. Leave it out to encode the prompt alone, for generation.
        context: A passage that the question is about.
        subject: Part of the question.
        relation: Part of the question.
        exact_question: Part of the question; by default the subject and the relation.
        exact_answer: Part of the answer; by default all of it.
        answer_tokens: Token ids that the model generated, to be used as they are. `answer` then
            means its last occurrence in their text, so a thought may come before it.

    Example:
        >>> example = al.Example("Who wrote Emma?", "It was Jane Austen", exact_answer="Austen")
        >>> row = al.encode(model, [example])
        >>> model.tokenizer.decode(row.tokens[row.mask("exact_answer")])
        ' Austen'
    """

    question: str
    answer: str = ""
    _: KW_ONLY
    context: str | None = None
    subject: Part | None = None
    relation: Part | None = None
    exact_question: Part | None = None
    exact_answer: Part | None = None
    answer_tokens: Sequence[int] | None = None


@dataclass(frozen=True)
class Turn:
    """An anchor for `encode_text`: the content of one turn of a chat, or a part of that content.

    Args:
        index: The turn's place in the chat. Negative ones count from the end.
        part: A part of the content, given as in `Example`. By default all of it.

    Example:
        >>> tokenizer = al.models.load_tokenizer("gpt2")  # GPT-2 has no chat template of its own.
        >>> tokenizer.chat_template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
        >>> chatty = al.load_model("gpt2", tokenizer=tokenizer)
        >>> chat = [{"role": "user", "content": "Rome?"}, {"role": "assistant", "content": "Old"}]
        >>> row = al.encode_text(chatty, [chat], {"reply": al.Turn(-1)})
        >>> tokenizer.decode(row.tokens[row.mask("reply")])
        'Old'
    """

    index: int
    part: Part | None = None


#: A row's token ids, and the positions of each anchor.
_EncodedRow: TypeAlias = tuple[list[int], dict[str, list[int]]]


def encode(
    model: Model,
    examples: "Sequence[Example] | DataFrame",
    *,
    template: Template | str | None = None,
    prepend_bos: bool | None = None,
) -> Batch:
    r"""Put examples into prompts, and find their anchors.

    A row has the tokens of its whole text, up to the end of the answer. Under a chat template
    that text is what `apply_chat_template` gives for the conversation.

    Args:
        model: Gives the tokenizer.
        examples: One for each row. Or a DataFrame whose columns are named as the fields of
            `Example`, in any letter case. Its other columns and its index are ignored, an empty
            cell leaves its field out, and a whole number is taken as text.
        template: A `Template`, or text that holds `{question}`. By default a chat model's own
            template, and a `Q:`/`A:` pair for a base model.
        prepend_bos: Whether rows start with the BOS token. By default a chat does if its template
            says so, and plain text does if TransformerLens would add one.

    Returns:
        A batch on the model's device, with the anchors `bos`, `prompt`, `question`, `subject`,
        `relation`, `exact_question`, `answer` and `exact_answer`, and `context` if an example has
        a passage. An anchor is empty in the rows that do not give it.

    Raises:
        AnchorlensError: If a part does not occur in its text, or the chat template refuses the
            conversation. The message names the row.

    Example:
        >>> rows = al.encode(model, [al.Example("Where is Lima?", "Peru", subject="Lima")])
        >>> model.tokenizer.decode(rows.tokens[0])
        '<|endoftext|>Q: Where is Lima?\nA: Peru'
        >>> model.tokenizer.decode(rows.tokens[rows.mask("subject")])
        ' Lima'
        >>> table = pd.DataFrame({"Question": ["Where is Lima?"], "Answer": ["Peru"]})
        >>> torch.equal(al.encode(model, table).tokens, rows.tokens)
        True
    """
    if is_table(examples):
        cells = table_rows(examples, [field.name for field in fields(Example)])
        examples = [Example(row.pop("question", ""), **row) for row in cells]
    tokenizer = Tokenizer(tokenizer_of(model))
    template = as_template(template, tokenizer.wrapped)
    renderer, examples = PromptRenderer(template, tokenizer.wrapped), per_row(examples, "examples")
    thinks, with_bos = _thinks(tokenizer), _bos_rule(model, prepend_bos)

    def render(example: Example) -> RenderedPrompt:
        _check_example(example, template)
        answer = (example.answer or "") if example.answer_tokens is None else ""
        return renderer.render(example.question, example.context, answer)

    def find_anchors(example: Example, prompt: RenderedPrompt, tokens: Tokenized) -> _EncodedRow:
        return with_bos(_example_anchors(tokenizer, example, prompt, tokens), template.chat)

    prompts = _for_rows(render, examples)
    texts = [
        (p.text, _asked(p) + [_after_thought(a, thinks) for a in [p.answer] if a]) for p in prompts
    ]
    rows = _for_rows(find_anchors, examples, prompts, tokenizer.encode(texts))
    for _, anchors in rows:
        anchors["prompt"] = sorted({*anchors[BOS], *anchors["prompt"]})
    return _to_batch(rows, model)


def encode_text(
    model: Model,
    texts: Sequence[str | Sequence[ChatMessage]],
    anchors: Mapping[str, "Part | Turn | Sequence[Part | Turn]"] | None = None,
    *,
    prepend_bos: bool | None = None,
    template_arguments: Mapping[str, Any] | None = None,
) -> Batch:
    """Tokenise any texts or chats, and find anchors in them.

    Args:
        model: Gives the tokenizer.
        texts: Strings, or chats as `apply_chat_template` takes them: lists of
            `{"role": ..., "content": ...}`.
        anchors: For each name, a part as in `Example` or a `Turn`, to serve for every row; or a
            list with an entry for each row, which may itself be a list of pieces.
        prepend_bos: As for `encode`.
        template_arguments: For the chat template, such as `{"enable_thinking": False}`.

    Returns:
        A batch on the model's device, with those anchors, and `bos`.

    Raises:
        AnchorlensError: If a part does not occur in its text, or the chat template refuses a
            conversation. The message names the row.

    Example:
        >>> texts = ["Rome is in Italy", "Paris is in France"]
        >>> cities = al.encode_text(model, texts, {"verb": "is", "city": ["Rome", "Paris"]})
        >>> cities
        Batch(2 rows, ... positions, anchors: bos, verb, city)
        >>> model.tokenizer.decode(cities.tokens[cities.mask("city")])
        'RomeParis'
    """
    texts, tokenizer = per_row(texts, "texts"), Tokenizer(tokenizer_of(model))
    named = {} if anchors is None else anchors
    instance(named, "anchors", Mapping, "Give a dict from names to parts.")  # type: ignore[type-abstract]
    columns = {name: _for_each_row(name, parts, len(texts)) for name, parts in named.items()}
    has_chats = not all(isinstance(text, str) for text in texts)
    if template_arguments and not has_chats:
        raise AnchorlensError("template_arguments are for chats, and these texts are all strings.")
    check_arguments(template_arguments or {}, tokenizer.wrapped)
    renderer = cache(partial(ChatRenderer, tokenizer.wrapped, template_arguments))
    thinks, with_bos = has_chats and _thinks(tokenizer), _bos_rule(model, prepend_bos)

    def render(given: Any) -> tuple[tuple[str, list[Span]], list[LocatedText]]:
        if isinstance(given, str):
            return (given, []), []
        messages = as_messages(given)
        text, turns = renderer().render(messages)
        literal = [
            _after_thought(turn, thinks) if message["role"] == "assistant" else turn.span
            for message, turn in zip(messages, turns, strict=True)
        ]
        return (text, literal), turns

    def find_anchors(tokens: Tokenized, turns: list[LocatedText], *parts: Any) -> _EncodedRow:
        contents = [turn.span for turn in turns]
        found = {
            name: tokens.covering(_locate_in_chat(tokens.text, turns, part), contents)
            for name, part in zip(columns, parts, strict=True)
        }
        return with_bos((tokens.ids, found), bool(turns))

    rendered = _for_rows(render, texts)
    tokens, turns = tokenizer.encode([text for text, _ in rendered]), [t for _, t in rendered]
    return _to_batch(_for_rows(find_anchors, tokens, turns, *columns.values()), model)


def _asked(prompt: RenderedPrompt) -> list[Span]:
    return [text.span for text in (prompt.question, prompt.context) if text]


def _example_anchors(
    tokenizer: Tokenizer, example: Example, prompt: RenderedPrompt, tokens: Tokenized
) -> _EncodedRow:
    asked, answer = _asked(prompt), prompt.answer
    prompt_length = len(tokens.ids)
    if example.answer_tokens is not None:
        tokens, answer = _append_generated(tokenizer, tokens, example)
    whole = exact = []
    if answer:
        tokens = tokens.until(answer.end)
        whole = tokens.covering([answer.span])
        exact = tokens.covering(answer.spans(example.exact_answer)) or whole
    anchors = {"prompt": list(range(min([prompt_length, *whole[:1]])))}
    for name, spans in _question_spans(prompt, example).items():
        anchors[name] = tokens.covering(spans, asked) if spans else []
    return tokens.ids, anchors | {"answer": whole, "exact_answer": exact}


def _check_example(example: Example, template: Template) -> None:
    if not isinstance(example, Example):
        raise AnchorlensError(f"Expected an Example, not {example!r}. For texts use encode_text.")
    optional = [text for text in (example.answer, example.context) if text is not None]
    if not all(isinstance(text, str) for text in [example.question, *optional]):
        raise AnchorlensError("The question, the answer and the context must be text.")
    if not example.question.strip():
        raise AnchorlensError("The question is empty.")
    if example.context and not example.context.strip():
        raise AnchorlensError("The context is only spaces. Leave it out.")
    if CONTEXT in template.text and not example.context:
        raise AnchorlensError(f"The template holds {CONTEXT}, but the example has no context.")
    if not (example.answer or "").strip() and (example.answer or example.exact_answer is not None):
        raise AnchorlensError("The answer is empty, so it can have no tokens or parts.")
    if not example.answer and example.answer_tokens is not None:
        raise AnchorlensError("answer_tokens needs answer too: the part of their text to anchor.")


def _question_spans(prompt: RenderedPrompt, example: Example) -> dict[str, list[Span]]:
    question = prompt.question
    in_question = locate(question.text, example.subject)
    # A subject such as a title may hold any word, so the relation is looked for outside it first.
    relation = question.spans(locate_outside(question.text, example.relation, in_question))
    subject = question.spans(in_question)
    context = {"context": [prompt.context.span]} if prompt.context else {}
    return context | {
        "question": [question.span],
        "subject": subject,
        "relation": relation,
        "exact_question": question.spans(example.exact_question) or subject + relation,
    }


def _append_generated(
    tokenizer: Tokenizer, prompt: Tokenized, example: Example
) -> tuple[Tokenized, LocatedText]:
    """The prompt followed by the tokens that the model wrote, and the answer's place in them."""
    tail = tokenizer.decode(integers(example.answer_tokens, "answer_tokens"), example.answer)
    start = tail.text.rfind(example.answer)
    if start < 0:
        raise AnchorlensError(f"answer_tokens read {tail.text!r}, without {example.answer!r}.")
    return prompt + tail, LocatedText(example.answer, len(prompt.text) + start, example.answer)


def _thinks(tokenizer: Tokenizer) -> bool:
    return mentions_thought(template_source(tokenizer.wrapped))


def _after_thought(turn: LocatedText, thinks: bool) -> Span:
    """The part of an assistant's turn that is only text. A thought's marks stay special tokens."""
    return turn.start + (after_thought(turn.shown, thinks=thinks) or 0), turn.end


def _locate_in_chat(text: str, turns: list[LocatedText], part: Any) -> list[Span]:
    if isinstance(part, list | tuple) and not is_span(part):
        return [span for piece in part for span in _locate_in_chat(text, turns, piece)]
    if isinstance(part, Turn):
        if not -len(turns) <= integer(part.index, "A turn's index") < len(turns):
            raise AnchorlensError(f"There is no turn {part.index} among {len(turns)}.")
        turn = turns[part.index]
        return [turn.span] if part.part is None else turn.spans(part.part)
    # A substring is looked for in the turns' contents first, and then in the template's own text.
    contents = [(0, 0), *sorted(turn.span for turn in turns), (len(text), len(text))]
    gaps = [(end, start) for (_, end), (start, _) in pairwise(contents) if end < start]
    return locate_outside(text, part, gaps if turns else [])


def _for_each_row(name: str, parts: Any, n_rows: int) -> list[Any]:
    if isinstance(parts, str | re.Pattern | Turn) or is_span(parts):
        return [parts] * n_rows
    if len(listed := per_row(parts, f"Anchor {name!r}")) != n_rows:
        raise AnchorlensError(f"Anchor {name!r} has {len(listed)} entries for {n_rows} texts.")
    return listed


def _bos_rule(model: Model, asked: bool | None) -> Callable[[_EncodedRow, bool], _EncodedRow]:
    """A function that adds or removes a row's BOS token, and gives it an anchor."""
    bos, plain_text_has_one = tokenizer_of(model).bos_token_id, bool(bos_tokens(model, ""))
    if asked is not None and flag(asked, "prepend_bos") and bos is None:
        raise AnchorlensError("This tokenizer has no BOS token to prepend.")

    def with_bos(row: _EncodedRow, chat: bool) -> _EncodedRow:
        (ids, anchors), present = row, row[0][:1] == [bos]
        wanted = (present or (plain_text_has_one and not chat)) if asked is None else asked
        if wanted and not present:
            ids, anchors = [bos, *ids], {name: [p + 1 for p in at] for name, at in anchors.items()}
        elif present and not wanted:
            ids, anchors = ids[1:], {name: [p - 1 for p in at if p] for name, at in anchors.items()}
        return ids, {BOS: [0] if wanted else [], **anchors}

    return with_bos


def _for_rows(function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    """Map a function over the rows, and name the row in an error."""
    done: list[T] = []
    try:
        for cells in zip(*columns, strict=True):
            done.append(function(*cells))
    except AnchorlensError as error:
        raise AnchorlensError(f"In row {len(done)}: {error}") from None
    return done


def _to_batch(rows: list[_EncodedRow], model: Model) -> Batch:
    names = max((anchors for _, anchors in rows), key=len, default={})
    anchors = {name: [found.get(name, []) for _, found in rows] for name in names}
    batch = Batch.from_rows([ids for ids, _ in rows], anchors, tokenizer_of(model))
    return batch.to(input_device(model))
