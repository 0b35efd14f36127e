"""How a question becomes a prompt."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from anchorlens.arguments import flag, instance
from anchorlens.errors import AnchorlensError
from anchorlens.tokens.chats import Chat, RefusedChatError, is_chat_model, template_source
from anchorlens.tokens.spans import Placed, Span

SLOT = "{question}"
CONTEXT = "{context}"
#: The argument with which most chat templates turn thinking on or off.
SWITCH = "enable_thinking"
_SLOTS = re.compile(r"(\{question\}|\{context\})")
_CONTEXT_LINE = re.compile(r"^(?!.*\{question\}).*\{context\}.*\n*|\{context\}\s*", re.MULTILINE)
# Stands for a text of which only the place matters.
_STAND_IN = "\ue000text\ue000"


@dataclass(frozen=True)
class Template:
    """The text around a question.

    Args:
        text: Holds `{question}` once, and may hold `{context}` for a passage. Without that, a
            passage is a paragraph before the text. Every other brace is ordinary text.
        chat: Whether `text` is the user's turn in the tokenizer's own chat template.
        system: An instruction: the system turn of a chat, or else the first paragraph.
        shots: Worked (question, answer) pairs that come before the question. They have no passage.
        arguments: For the chat template, such as `{"reasoning_effort": "low"}`.
        skip_thought: Have a thinking model answer at once. This sets `enable_thinking=False`.
            Where the chat template has no such switch, the prompt runs on to the answer's place.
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
        """The prompt's text before the question, and after it, where there is no passage."""
        prompt = Renderer(self, tokenizer).render(_STAND_IN)
        return prompt.text[: prompt.question.start], prompt.text[prompt.question.end :]


@dataclass(frozen=True)
class Rendered:
    """A prompt, perhaps with its answer, and where the user's texts lie in it."""

    text: str
    question: Placed
    context: Placed | None = None
    answer: Placed | None = None


class Renderer:
    """Puts examples into one template."""

    def __init__(self, template: Template, tokenizer: Any) -> None:
        self.template, self.chat, self.runs_on = template, None, False
        if template.chat:
            check_arguments(template.arguments, tokenizer)
            switched = template.skip_thought and SWITCH in template_source(tokenizer)
            switch = {SWITCH: False} if switched else {}
            self.chat = Chat(tokenizer, switch | dict(template.arguments))
            self.runs_on = template.skip_thought and not switched
        self.shots = [(self._fill(asked)[0], answer) for asked, answer in template.shots]

    def render(self, question: str, context: str | None = None, answer: str = "") -> Rendered:
        """The prompt for a question, and the answer after it if there is one."""
        asked, spans = self._fill(question, context)
        text, turn, reply = (
            self._as_chat(asked, answer) if self.chat else self._plain(asked, answer)
        )
        placed = {slot: turn.piece(*span) for slot, span in spans.items()}
        return Rendered(text, placed[SLOT], placed.get(CONTEXT), reply if answer else None)

    def _fill(self, question: str, context: str | None = None) -> tuple[str, dict[str, Span]]:
        """The template's text with its slots filled, and where their values lie."""
        form, values = self.template.text, {SLOT: question, CONTEXT: context or ""}
        if not context:
            form = _CONTEXT_LINE.sub("", form)
        elif CONTEXT not in form:
            form = f"{CONTEXT}\n\n{form}"
        text, spans = "", {}
        for piece in _SLOTS.split(form):
            if piece in values:
                spans[piece] = (len(text), len(text) + len(values[piece]))
            text += values.get(piece, piece)
        return text, spans

    def _plain(self, asked: str, answer: str) -> tuple[str, Placed, Placed]:
        shots = [shot + spaced(shot, reply) for shot, reply in self.shots]
        prompt = "\n\n".join([*filter(None, [self.template.system]), *shots, asked])
        text = prompt + spaced(prompt, answer)
        turn = Placed(asked, len(prompt) - len(asked), asked)
        return text, turn, Placed(answer, len(text) - len(answer), answer)

    def _as_chat(self, asked: str, answer: str) -> tuple[str, Placed, Placed]:
        assert self.chat
        turns = [("system", self.template.system)] if self.template.system else []
        for shot, reply in self.shots:
            turns += [("user", shot), ("assistant", reply)]
        turns.append(("user", asked))
        question = len(turns) - 1
        if answer or self.runs_on:
            turns.append(("assistant", answer or _STAND_IN))
        text, placed = self.chat.place([{"role": role, "content": said} for role, said in turns])
        for (role, said), turn in zip(turns, placed, strict=True):
            # Mistral 7B's template shows the system turn only until the assistant has answered.
            if said.strip() and not turn.shown and not (role == "system" and answer):
                raise RefusedChatError(
                    f"The model's chat template leaves the {role} turn {said!r:.60} out of the "
                    "prompt. Put its text into another turn, or use a plain template."
                )
        if self.runs_on and not answer:
            text = text[: placed[-1].start].rstrip(" ")
        return text, placed[question], placed[-1]


def spaced(prompt: str, answer: str) -> str:
    """An answer as it follows a plain prompt: after a space, unless one of the two brings it."""
    return answer if not answer or prompt[-1].isspace() or answer[0].isspace() else f" {answer}"


def check_arguments(arguments: Mapping[str, Any], tokenizer: Any) -> None:
    """Refuse an argument that the chat template never reads, since Jinja would ignore it."""
    source = template_source(tokenizer)
    for name, value in arguments.items():
        # Templates test for the value false itself, which neither 0 nor "false" is.
        if type(value) is not bool and (name == SWITCH or str(value).lower() in ("true", "false")):
            raise AnchorlensError(f"The argument {name} must be True or False, not {value!r}.")
        if name not in _RENDERING_OPTIONS and not re.search(rf"\b{re.escape(name)}\b", source):
            raise AnchorlensError(f"The model's chat template takes no argument {name!r}.")


_RENDERING_OPTIONS = ("add_generation_prompt", "continue_final_message")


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
