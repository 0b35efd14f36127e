"""How each kind of model is asked, and how its answer is told from the rest of what it writes."""

import json
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from jinja2 import TemplateError

from anchorlens.errors import AnchorlensError
from anchorlens.templates import SLOT, Template, as_template

STYLES = ("auto", "short", "chat", "few-shot", "thinking")

# Small models copy a worked answer that fits the question, so none of these is a person, a place
# or a genre: they show the form of an answer and nothing else.
_SHOTS = (
    ("Which gas do plants take in from the air?", "Carbon dioxide"),
    ("How many sides does a hexagon have?", "Six"),
    ("What is the study of earthquakes called?", "Seismology"),
)
_PAIR = f"Q: {SLOT}\nA:"
_BRIEF = "Answer each question in a few words."

_THOUGHT_OPENS = re.compile(r"<think>|\[THINK\]|<\|channel\|>analysis")
_THOUGHT_CLOSES = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>")
# A line that ends in a colon only announces the answer.
_FIRST_LINE = re.compile(r"\s*+((?:[^\n]*:[ \t]*\n\s*+)?+[^\n]*)(\n?)")


@dataclass(frozen=True)
class Prompt:
    """A template, and how far the model may write after it.

    Args:
        template: The text around each question.
        max_new_tokens: The most tokens of a response, with its thought.
        thinking: Whether the model may think before it answers.
    """

    template: Template
    max_new_tokens: int = 32
    thinking: bool = False

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1:
            raise AnchorlensError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")

    def to_json(self) -> str:
        """The prompt as JSON text."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Prompt":
        """The prompt that `to_json` wrote."""
        fields = json.loads(text)
        shots = tuple((asked, answer) for asked, answer in fields["template"]["shots"])
        return cls(**fields | {"template": Template(**fields["template"] | {"shots": shots})})


def choose_prompt(tokenizer: Any, style: str | Template | Prompt = "auto") -> Prompt:
    """The prompt for a model.

    Args:
        tokenizer: The model's tokenizer.
        style: `short` is the chat template with three worked short answers, `chat` the chat
            template alone, `thinking` that with room for a thought, and `few-shot` plain `Q:`/`A:`
            pairs. `auto` takes `thinking`, `short` or `few-shot`, the first that the model is
            made for. Or give your own `Template`, or text that holds `{question}`.
    """
    if isinstance(style, Prompt):
        return style
    if style == "auto":
        style = (
            "thinking" if _thinks(tokenizer) else "short" if tokenizer.chat_template else "few-shot"
        )
    if isinstance(style, Template) or SLOT in style:
        prompt = _own(as_template(style, tokenizer), tokenizer)
    elif style in _PROMPTS:
        prompt = _PROMPTS[style]
    else:
        raise AnchorlensError(
            f"A prompt is one of {', '.join(STYLES)}, or text that holds {SLOT}; not {style!r}."
        )
    return replace(prompt, template=accepted(prompt.template, tokenizer))


def accepted(template: Template, tokenizer: Any) -> Template:
    """The template, with its instruction moved into each question if system turns are refused."""
    try:
        template.around(tokenizer)
    except TemplateError as error:
        if not template.system:
            raise AnchorlensError(
                f"The model's chat template refused the prompt: {error}"
            ) from None
        moved = replace(template, system=None, text=f"{template.system}\n{template.text}")
        return accepted(moved, tokenizer)
    return template


_PROMPTS = {
    "few-shot": Prompt(Template(_PAIR, shots=_SHOTS), 16),
    "short": Prompt(Template(_PAIR, chat=True, system=_BRIEF, shots=_SHOTS), 32),
    "chat": Prompt(Template(chat=True), 64),
    "thinking": Prompt(Template(f"{SLOT}\nAnswer in a few words.", chat=True), 2048, True),
}


def _thinks(tokenizer: Any) -> bool:
    return bool(re.search(r"</?think>|\[THINK\]|<\|channel\|>", str(tokenizer.chat_template)))


def _own(template: Template, tokenizer: Any) -> Prompt:
    thinks = (template.chat and _thinks(tokenizer)) or _THOUGHT_OPENS.search(template.text)
    return replace(_PROMPTS["thinking" if thinks else "chat"], template=template)


def opens_thought(prompt: Prompt, tokenizer: Any) -> bool:
    """Whether the prompt itself ends inside a thought, as DeepSeek-R1's does."""
    return prompt.thinking and after_thought(prompt.template.around(tokenizer)[1]) is None


def after_thought(text: str, opened: bool = False) -> int | None:
    """Where the text after a thought starts: 0 if there is no thought, None if it never ends."""
    start = max((close.end() for close in _THOUGHT_CLOSES.finditer(text)), default=0)
    return None if _THOUGHT_OPENS.search(text, start) or (opened and not start) else start


def first_line(text: str, opened: bool = False) -> tuple[str | None, bool]:
    """The response in generated text (None inside a thought), and whether it is complete."""
    start = after_thought(text, opened)
    line = None if start is None else _FIRST_LINE.match(text, start)
    return (None, False) if line is None else (line[1].strip(), bool(line[2]))
