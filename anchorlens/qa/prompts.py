"""How each kind of model is asked, and how its answer is told from the rest of what it writes."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import nn

from anchorlens.arguments import flag, instance, integer
from anchorlens.errors import AnchorlensError
from anchorlens.models import tokenizer_of
from anchorlens.models.chat_templates import (
    RefusedChatError,
    closing_tag,
    is_chat_model,
    template_source,
)
from anchorlens.tokens.templates import (
    SLOT,
    THINKING_ARGUMENT,
    PromptRenderer,
    Template,
    as_template,
)
from anchorlens.tokens.thoughts import after_thought, ends_in_thought, mentions_thought

STYLES = ("auto", "short", "chat", "few-shot", "thinking")

# Small models copy a worked answer that fits the question, so none of these is a person, a place
# or a genre: they show the form of an answer and nothing else.
_SHOTS = (
    ("Which gas do plants take in from the air?", "Carbon dioxide"),
    ("How many sides does a hexagon have?", "Six"),
    ("What is the study of earthquakes called?", "Seismology"),
)
_QA_TEXT = f"Q: {SLOT}\nA:"
_BE_BRIEF = "Answer each question in a few words."

# A line that ends in a colon only announces the answer.
_FIRST_LINE = re.compile(r"\s*+((?:[^\n]*:[ \t]*\n\s*+)?+[^\n]*)(\n?)")


@dataclass(frozen=True)
class Prompt:
    """A template, and how far the model may write after it. `choose_prompt` makes one.

    Args:
        template: The text around each question.
        max_new_tokens: The most tokens that a response may have, including its thought.
        thinking: Whether the model may think before it answers.

    Raises:
        AnchorlensError: If an argument has another type, or `max_new_tokens` is below 1.

    Example:
        >>> prompt = al.qa.Prompt(al.Template("Question: {question} Answer:"), max_new_tokens=8)
        >>> al.qa.Prompt.from_json(prompt.to_json()) == prompt
        True
    """

    template: Template
    max_new_tokens: int = 32
    thinking: bool = False

    def __post_init__(self) -> None:
        instance(self.template, "template", Template, "Write Template(text), or see choose_prompt.")
        tokens = integer(self.max_new_tokens, "max_new_tokens", least=1)
        object.__setattr__(self, "max_new_tokens", tokens)
        object.__setattr__(self, "thinking", flag(self.thinking, "thinking"))

    def to_json(self) -> str:
        """Returns the prompt as JSON. That identifies a run, so unused options are left out."""
        fields = asdict(self)
        for option in ("arguments", "skip_thought"):
            if not fields["template"][option]:
                del fields["template"][option]
        return json.dumps(fields)

    @classmethod
    def from_json(cls, text: str) -> "Prompt":
        """Returns the prompt from the `text` that `to_json` wrote."""
        fields = json.loads(text)
        return cls(**fields | {"template": Template(**fields["template"])})


# The budgets of new tokens are for a few words, a sentence or two, and a thought.
_PROMPTS = {
    "few-shot": Prompt(Template(_QA_TEXT, shots=_SHOTS), 16),
    "short": Prompt(Template(_QA_TEXT, chat=True, system=_BE_BRIEF, shots=_SHOTS), 32),
    "chat": Prompt(Template(chat=True), 64),
    "thinking": Prompt(Template(f"{SLOT}\nAnswer in a few words.", chat=True), 2048, True),
}


def choose_prompt(
    tokenizer: Any,
    style: str | Template | Prompt = "auto",
    template_arguments: Mapping[str, Any] | None = None,
) -> Prompt:
    """Choose how to ask a model.

    Args:
        tokenizer: The model's tokenizer, or the model.
        style: `few-shot` is three plain `Q:`/`A:` pairs. `short` is the chat template with those
            pairs as turns, and no thought. `chat` is the chat template alone, and `thinking` adds
            room for a thought. `auto` takes `thinking` for a model that thinks, `short` for other
            chat models, and `few-shot` for base models. You can also give your own `Template`, or
            text that holds `{question}`.
        template_arguments: Arguments of the chat template, such as `{"reasoning_effort": "low"}`.

    Returns:
        The prompt, for `answer` and the other functions that ask the model.

    Raises:
        AnchorlensError: If the style is unknown, or needs a chat template that the model lacks.

    Example:
        >>> prompt = al.qa.choose_prompt(model)  # GPT-2 is a base model.
        >>> prompt.template.text.splitlines(), len(prompt.template.shots), prompt.max_new_tokens
        (['Q: {question}', 'A:'], 3, 16)
    """
    tokenizer = tokenizer_of(tokenizer) if isinstance(tokenizer, nn.Module) else tokenizer
    arguments = template_arguments or {}
    if isinstance(style, Prompt):
        return replace(style, template=_with_arguments(style.template, arguments))
    if style == "auto":
        style = auto_style(tokenizer, arguments)
    if isinstance(style, Template) or (isinstance(style, str) and SLOT in style):
        template = _with_arguments(as_template(style, tokenizer), arguments)
        prompt = _prompt_for_template(template, tokenizer)
    elif style in STYLES:
        prompt = _prompt_for_style(style, tokenizer, arguments)
    else:
        raise AnchorlensError(
            f"A prompt is one of {', '.join(STYLES)}, or text that holds {SLOT}; not {style!r}."
        )
    return replace(prompt, template=place_instruction(prompt.template, tokenizer))


def place_instruction(template: Template, tokenizer: Any) -> Template:
    """The template, with its instruction in the system turn or else before each question.

    Some chat templates refuse a system turn, and some drop it once the assistant has answered.
    """
    try:
        template.around(tokenizer)
        answered = PromptRenderer(template, tokenizer).render("?", answer="!").text
        if (template.system or "").strip() in answered:
            return template
    except RefusedChatError:
        if not template.system:
            raise
    moved = replace(template, system=None, text=f"{template.system}\n{template.text}")
    return place_instruction(moved, tokenizer)


def auto_style(tokenizer: Any, arguments: Mapping[str, Any]) -> str:
    """The style that `auto` stands for."""
    if not is_chat_model(tokenizer):
        return "few-shot"
    return "thinking" if _thinks(Template(chat=True, arguments=arguments), tokenizer) else "short"


def _prompt_for_style(style: str, tokenizer: Any, arguments: Mapping[str, Any]) -> Prompt:
    prompt, source = _PROMPTS[style], template_source(tokenizer)
    template = _with_arguments(prompt.template, arguments)
    if style == "chat":
        return _prompt_for_template(template, tokenizer)
    if style == "short" and mentions_thought(source):
        template = replace(template, skip_thought=True)
    if style == "thinking" and THINKING_ARGUMENT in source and not _thinks(template, tokenizer):
        template = replace(template, arguments={THINKING_ARGUMENT: True, **arguments})
    return replace(prompt, template=template)


def _with_arguments(template: Template, arguments: Mapping[str, Any]) -> Template:
    return replace(template, arguments={**template.arguments, **arguments})


def _thinks(template: Template, tokenizer: Any) -> bool:
    """Whether the model will think under a template. Some have a switch that starts at off."""
    source = template_source(tokenizer)
    if not template.chat or template.skip_thought or not mentions_thought(source):
        return False
    if THINKING_ARGUMENT not in source:
        return True
    bare = Template(chat=True, arguments=template.arguments)
    return bare.around(tokenizer) != _with_arguments(bare, {THINKING_ARGUMENT: False}).around(
        tokenizer
    )


def _prompt_for_template(template: Template, tokenizer: Any) -> Prompt:
    """A prompt with this template, and with room for a thought if the model will have one."""
    thinks = _thinks(template, tokenizer) or mentions_thought(template.text)
    return replace(_PROMPTS["thinking" if thinks else "chat"], template=template)


def response_marks(prompt: Prompt, tokenizer: Any) -> dict[str, Any]:
    """The arguments with which `first_line` reads the responses to a prompt."""
    template = prompt.template
    thinks = prompt.thinking or (template.chat and mentions_thought(template_source(tokenizer)))
    opened = thinks and ends_in_thought(template.around(tokenizer)[1])
    tag = closing_tag(tokenizer) if template.chat else ""
    return {"opened": opened, "thinks": thinks, "tag": tag}


def first_line(
    text: str, opened: bool = False, thinks: bool = True, tag: str = ""
) -> tuple[str | None, bool]:
    """The response in generated text (None inside a thought), and whether it is complete.

    `opened` and `thinks` are as for `after_thought`. A closing `tag` ends the response too.
    """
    if (start := after_thought(text, opened, thinks)) is None:
        return None, False
    said, closed, _ = text[start:].partition(tag) if tag else (text[start:], "", "")
    line = _FIRST_LINE.match(said)
    assert line
    return line[1].strip(), bool(line[2] or closed)
