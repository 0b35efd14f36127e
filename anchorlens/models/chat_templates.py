"""A tokenizer's chat template: rendering it, and what it shows about the model.

To find the template's own text, a conversation is rendered with a marker in place of each turn.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import PurePath
from typing import Any, TypeAlias

from anchorlens.errors import AnchorlensError

#: One turn of a conversation, as `apply_chat_template` takes it.
ChatMessage: TypeAlias = Mapping[str, Any]

#: Takes the place of a turn's content. Its private-use characters occur in no template.
MARKER = "\ue000{}\ue001"
MARKER_PATTERN = re.compile(MARKER.format(r"(\d+)"))

# Some templates write today's date into the prompt, which would change results overnight.
# They are given this date instead, which is the one that Llama 3's template falls back on.
_DATE, _DATE_STRING = datetime(2024, 7, 26), "26 Jul 2024"
_DATE_FIELDS = [f"%{letter}" for letter in "aAbBdHIjmMpSwyY"]

# Words in a model's name.
_TUNED_WORDS = {"instruct", "chat", "it", "sft", "dpo"}
_BASE_WORDS = {"base", "pt"}


class RefusedChatError(AnchorlensError):
    """The chat template cannot render a conversation."""


def template_source(tokenizer: Any) -> str:
    """The Jinja text of a tokenizer's chat template; empty if it has none."""
    source = getattr(tokenizer, "chat_template", None) or ""
    return source.get("default", "") if isinstance(source, Mapping) else source


def render_chat(tokenizer: Any, messages: Sequence[ChatMessage], /, **arguments: Any) -> str:
    """The conversation as the model reads it. Unless the assistant spoke last, its turn is opened.

    `arguments` go to `apply_chat_template`, as `enable_thinking=False` does.
    """
    defaults = {
        "add_generation_prompt": messages[-1]["role"] != "assistant",
        "chat_template": _with_fixed_date(template_source(tokenizer)),
        "date_string": _DATE_STRING,
    }
    try:
        return tokenizer.apply_chat_template(list(messages), tokenize=False, **defaults | arguments)
    except Exception as error:  # A template is a program, and can fail in any way.
        problem = f"The model's chat template refused the conversation: {str(error).rstrip('.')}."
        if any(message["role"] == "system" for message in messages):
            problem += " If it takes no system turn, put that text into the first user turn."
        raise RefusedChatError(problem) from None


def is_chat_model(tokenizer: Any) -> bool:
    """Whether the model was tuned on its chat template. Some base models ship a template too."""
    source = template_source(tokenizer)
    name = PurePath(getattr(tokenizer, "name_or_path", "")).name
    words = set(re.split(r"[-_. ]", name.lower()))
    if not source or words & _TUNED_WORDS:
        return bool(source)
    # Not all of Qwen's base models say so in their names. They show it by an EOS token that their
    # template never writes.
    has_base_eos = getattr(tokenizer, "eos_token", None) == "<|endoftext|>"
    never_written = "<|im_end|>" in source and not re.search(r"eos_token|<\|endoftext\|>", source)
    return not (words & _BASE_WORDS or (has_base_eos and never_written))


def end_of_turn(tokenizer: Any) -> set[int]:
    """The token that the chat template puts after an answer but not after a thought, if any.

    A model's config does not always list it among the tokens that end generation.
    """
    after_thought, after_answer = _text_after_thought_and_answer(tokenizer)
    added = tokenizer.added_tokens_decoder if after_answer else {}
    for token in tokenizer.encode(after_answer, add_special_tokens=False):
        if token in added and added[token].content.strip() not in after_thought:
            return {token}
    return set()


def closing_tag(tokenizer: Any) -> str:
    """The tag that follows an answer, such as `</assistant>`. It may be several tokens."""
    _, after_answer = _text_after_thought_and_answer(tokenizer)
    tag = re.match(r"\s*(<[^<>\s]+>)", after_answer)
    return tag[1] if tag else ""


def _text_after_thought_and_answer(tokenizer: Any) -> tuple[str, str]:
    if not template_source(tokenizer):
        return "", ""

    def text_after_each_marker(*messages: ChatMessage) -> list[str]:
        return MARKER_PATTERN.split(render_chat(tokenizer, messages))[2::2]

    question = {"role": "user", "content": "?"}
    answer = {"role": "assistant", "content": MARKER.format(1)}
    thought = dict.fromkeys(["reasoning_content", "thinking"], MARKER.format(0))
    try:
        texts = text_after_each_marker(question, answer | thought)
        if texts and not texts[-1]:  # GLM ends a turn only by starting the next.
            texts[-1:] = text_after_each_marker(question, answer, question)[-1:] or [""]
    except RefusedChatError:
        return "", ""
    return "".join(texts[:-1]), "".join(texts[-1:])


@lru_cache(maxsize=16)
def _with_fixed_date(source: str) -> str:
    """The template, with a Jinja macro in place of the function that reads the clock."""
    if "strftime_now" not in source:
        return source
    fields = {field: _DATE.strftime(field) for field in _DATE_FIELDS}
    fields |= {field.replace("%", "%-"): text.lstrip("0") for field, text in fields.items()}
    fields |= {"%F": _DATE.strftime("%Y-%m-%d"), "%T": "00:00:00", "%e": fields["%d"]}
    filters = "".join(f"|replace({field!r}, {text!r})" for field, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
