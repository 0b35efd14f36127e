"""How a question becomes a prompt."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from anchorlens.arguments import flag, instance
from anchorlens.errors import AnchorlensError
from anchorlens.models.chat_templates import RefusedChatError, is_chat_model, template_source
from anchorlens.tokens.chats import ChatRenderer
from anchorlens.tokens.spans import LocatedText, Span

SLOT = "{question}"
CONTEXT = "{context}"
#: The argument with which most chat templates turn thinking on or off.
THINKING_ARGUMENT = "enable_thinking"
_SLOTS = re.compile(r"(\{question\}|\{context\})")
# What is removed for an example without a passage: the line that holds {context}, or only that slot
# if the question is on the same line.
_CONTEXT_LINE = re.compile(r"^(?!.*\{question\}).*\{context\}.*\n*|\{context\}\s*", re.MULTILINE)
# Arguments that transformers itself reads, so a template need not name them.
_RENDERING_OPTIONS = ("add_generation_prompt", "continue_final_message")
# Takes the place of a question or an answer when only its position matters.
_PLACEHOLDER = "\ue000text\ue000"


@dataclass(frozen=True)
class Template:
    r"""The text around a question.

    Args:
        text: Holds `{question}` once, and may hold `{context}` for a passage. Without that, a
            passage is a paragraph before the text. Every other brace is ordinary text.
        chat: Whether `text` is the user's turn in the tokenizer's own chat template.
        system: An instruction: the system turn of a chat, or else the first paragraph.
        shots: Worked (question, answer) pairs that come before the question. They have no passage.
        arguments: For the chat template, such as `{"reasoning_effort": "low"}`.
        skip_thought: Have a thinking model answer at once. This sets `enable_thinking=False`. If
            the chat template lacks that argument, the prompt is extended to where an answer starts.

    Raises:
        AnchorlensError: If `text` does not hold `{question}` exactly once, or if `arguments` or
            `skip_thought` is given without `chat`.

    Example:
        >>> template = al.Template("Q: {question}\nA:", shots=[("2 + 2?", "4")])
        >>> sums = al.encode(model, [al.Example("3 + 3?", "6")], template=template)
        >>> model.tokenizer.decode(sums.tokens[0])
        '<|endoftext|>Q: 2 + 2?\nA: 4\n\nQ: 3 + 3?\nA: 6'
    """

    text: str = SLOT
    chat: bool = False
    system: str | None = None
    shots: tuple[tuple[str, str], ...] = ()
    _: KW_ONLY
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    skip_thought: bool = False

    def __post_init__(self) -> None:
        instance(self.text, "A template's text", str, r"Write it like 'Q: {question}\nA:'.")
        if self.text.count(SLOT) != 1 or self.text.count(CONTEXT) > 1:
            raise AnchorlensError(
                f"A template must hold {SLOT} exactly once, and {CONTEXT} at most once, "
                f"not {self.text!r}."
            )
        if self.text.endswith("{answer}"):
            raise AnchorlensError("The answer follows a Template by itself; leave {answer} out.")
        instance(self.system or "", "system", str, "Give the instruction as text.")
        instance(self.arguments, "arguments", Mapping, "Give a dict.")  # type: ignore[type-abstract]
        if not flag(self.chat, "chat") and (
            flag(self.skip_thought, "skip_thought") or self.arguments
        ):
            raise AnchorlensError(
                "Template arguments and skip_thought are for the chat template, "
                "which this prompt does not use."
            )
        object.__setattr__(self, "shots", _pairs(self.shots))

    def around(self, tokenizer: Any) -> tuple[str, str]:
        """The prompt's text before and after the question, for an example without a passage."""
        prompt = PromptRenderer(self, tokenizer).render(_PLACEHOLDER)
        return prompt.text[: prompt.question.start], prompt.text[prompt.question.end :]


@dataclass(frozen=True)
class RenderedPrompt:
    """A prompt, perhaps with its answer, and where the user's texts lie in it."""

    text: str
    question: LocatedText
    context: LocatedText | None = None
    answer: LocatedText | None = None


class PromptRenderer:
    """Puts examples into one template. Use one for many rows, since it caches the chat's layout."""

    def __init__(self, template: Template, tokenizer: Any) -> None:
        self._template, self._chat = template, None
        # Whether to skip a thought by rendering an answer and cutting the text just before it.
        self._extend_to_answer = False
        if template.chat:
            check_arguments(template.arguments, tokenizer)
            arguments = dict(template.arguments)
            if template.skip_thought and THINKING_ARGUMENT in template_source(tokenizer):
                arguments.setdefault(THINKING_ARGUMENT, False)
            else:
                self._extend_to_answer = template.skip_thought
            self._chat = ChatRenderer(tokenizer, arguments)
        self._shots = [(self._fill(question)[0], answer) for question, answer in template.shots]

    def render(self, question: str, context: str | None = None, answer: str = "") -> RenderedPrompt:
        """The prompt for a question, and the answer after it if there is one."""
        asked, spans = self._fill(question, context)
        render = self._as_chat if self._chat else self._as_plain_text
        text, turn, reply = render(asked, answer)
        slots = {slot: turn.substring(*span) for slot, span in spans.items()}
        return RenderedPrompt(text, slots[SLOT], slots.get(CONTEXT), reply if answer else None)

    def _fill(self, question: str, context: str | None = None) -> tuple[str, dict[str, Span]]:
        """The template's text with its slots filled, and where their values lie."""
        form, values = self._template.text, {SLOT: question, CONTEXT: context or ""}
        if not context:
            form = without_context(form)
        elif CONTEXT not in form:
            form = f"{CONTEXT}\n\n{form}"
        text, spans = "", {}
        for piece in _SLOTS.split(form):
            if piece in values:
                spans[piece] = (len(text), len(text) + len(values[piece]))
            text += values.get(piece, piece)
        return text, spans

    def _as_plain_text(self, asked: str, answer: str) -> tuple[str, LocatedText, LocatedText]:
        """The whole text, and where the filled template and the answer lie in it."""
        shots = [shot + spaced(shot, reply) for shot, reply in self._shots]
        prompt = "\n\n".join([*filter(None, [self._template.system]), *shots, asked])
        text = prompt + spaced(prompt, answer)
        turn = LocatedText(asked, len(prompt) - len(asked), asked)
        return text, turn, LocatedText(answer, len(text) - len(answer), answer)

    def _as_chat(self, asked: str, answer: str) -> tuple[str, LocatedText, LocatedText]:
        """The same for a chat."""
        assert self._chat
        turns = [("system", self._template.system)] if self._template.system else []
        for shot, reply in self._shots:
            turns += [("user", shot), ("assistant", reply)]
        question_index = len(turns)
        turns.append(("user", asked))
        if answer or self._extend_to_answer:
            turns.append(("assistant", answer or _PLACEHOLDER))
        text, located = self._chat.render([{"role": role, "content": said} for role, said in turns])
        for (role, said), turn in zip(turns, located, strict=True):
            # Mistral 7B's template shows the system turn only until the assistant has answered.
            if said.strip() and not turn.shown and not (role == "system" and answer):
                raise RefusedChatError(
                    f"The model's chat template leaves the {role} turn {said!r:.60} out of the "
                    "prompt. Put its text into another turn, or use a plain template."
                )
        if self._extend_to_answer and not answer:
            text = text[: located[-1].start].rstrip(" ")
        return text, located[question_index], located[-1]


def spaced(prompt: str, answer: str) -> str:
    """An answer as it follows a plain prompt: after a space, unless either has one there."""
    return answer if not answer or prompt[-1].isspace() or answer[0].isspace() else f" {answer}"


def check_arguments(arguments: Mapping[str, Any], tokenizer: Any) -> None:
    """Refuse an argument that the chat template never reads, since Jinja would ignore it."""
    source = template_source(tokenizer)
    for name, value in arguments.items():
        # Templates test `is false`, which holds neither for 0 nor for "false".
        if type(value) is not bool and (
            name == THINKING_ARGUMENT or str(value).lower() in ("true", "false")
        ):
            raise AnchorlensError(f"The argument {name} must be True or False, not {value!r}.")
        if name not in _RENDERING_OPTIONS and not re.search(rf"\b{re.escape(name)}\b", source):
            raise AnchorlensError(f"The model's chat template takes no argument {name!r}.")


def as_template(template: Template | str | None, tokenizer: Any) -> Template:
    """Resolve a template: by default a chat model's own, or else a `Q:`/`A:` pair."""
    if template == "chat" or (template is None and is_chat_model(tokenizer)):
        return Template(chat=True)
    if template is None:
        return Template("Q: {question}\nA:")
    if not isinstance(template, str):
        example = "Give a Template, or text that holds {question}. Of a qa.Prompt, give .template."
        return instance(template, "template", Template, example)
    if "{answer}" in (prompt := template.removesuffix("{answer}")):
        raise AnchorlensError("The answer follows the prompt, so {answer} can only end a template.")
    return Template(prompt.rstrip(" "))


def _pairs(shots: Any) -> tuple[tuple[str, str], ...]:
    pairs = list(shots.items() if isinstance(shots, Mapping) else shots or ())
    for pair in pairs:
        if not isinstance(pair, list | tuple) or [isinstance(t, str) for t in pair] != [True, True]:
            raise AnchorlensError(f"shots is a list of (question, answer) pairs, not of {pair!r}.")
    return tuple((question, answer) for question, answer in pairs)


def without_context(text: str) -> str:
    """A template's text without its place for a passage."""
    return _CONTEXT_LINE.sub("", text)
