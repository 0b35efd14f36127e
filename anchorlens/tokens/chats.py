"""Conversations under a tokenizer's own chat template.

The text is always that of `apply_chat_template` on the real conversation. Markers in the place of
the turns' contents serve only to find where each content has gone.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from os.path import commonprefix
from pathlib import PurePath
from typing import Any, TypeAlias

from anchorlens.errors import AnchorlensError
from anchorlens.tokens.spans import Placed, common_ending

Message: TypeAlias = Mapping[str, Any]

# Some templates write today's date into the prompt, which would change results overnight.
# This is the date that Llama 3's falls back on.
_DATE = datetime(2024, 7, 26)
_DATE_FIELDS = [f"%{letter}" for letter in "aAbBdHIjmMpSwyY"]
_MARKER = "\ue000{}\ue001"
_MARKED = re.compile(_MARKER.format(r"(\d+)"))
_TRIMS = (str, str.strip, str.rstrip, str.lstrip)

_TUNED_NAMES = {"instruct", "chat", "it", "sft", "dpo"}
_BASE_NAMES = {"base", "pt"}


class RefusedChatError(AnchorlensError):
    """The chat template cannot render a conversation."""


class Chat:
    """Renders conversations.

    Args:
        tokenizer: Has the chat template.
        arguments: More arguments for `apply_chat_template`, such as `enable_thinking`.
    """

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any] | None = None) -> None:
        if not (source := template_source(tokenizer)):
            raise AnchorlensError(
                "This model's tokenizer has no chat template. "
                r"Use a plain one, such as 'Q: {question}\nA:'."
            )
        self.tokenizer = tokenizer
        self._arguments = {"chat_template": _with_fixed_date(source), **(arguments or {})}
        self._arguments.setdefault("date_string", "26 Jul 2024")
        self._frames: dict[tuple[str, ...], list[str]] = {}

    def text(self, messages: Sequence[Message]) -> str:
        """The conversation as the model reads it. Unless the assistant spoke last, it is next."""
        opens_turn = {"add_generation_prompt": messages[-1]["role"] != "assistant"}
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, **opens_turn | self._arguments
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            has_system = any(message["role"] == "system" for message in messages)
            remedy = " If it takes no system turn, put that text into the first user turn."
            raise RefusedChatError(
                f"The model's chat template refused the conversation: {str(error).rstrip('.')}."
                + remedy * has_system
            ) from None

    def place(self, messages: Sequence[Message]) -> tuple[str, list[Placed]]:
        """The conversation's text, and where the content of each turn lies in it."""
        text = self.text(messages)
        turns = self._follow_frame(text, messages)
        return text, turns or [self._probe(text, messages, at) for at in range(len(messages))]

    def frame(self, *roles: str) -> list[str]:
        """The template's own text around turns with these roles, between the turns' indices."""
        if roles not in self._frames:
            marked = [{"role": r, "content": _MARKER.format(i)} for i, r in enumerate(roles)]
            self._frames[roles] = _MARKED.split(self.text(marked))
        return self._frames[roles]

    def _follow_frame(self, text: str, messages: Sequence[Message]) -> list[Placed] | None:
        """The usual case, which needs no further rendering: contents are copied, or trimmed."""
        if any(len(m) != 2 or not isinstance(m.get("content"), str) for m in messages):
            return None
        first, *rest = self.frame(*(message["role"] for message in messages))
        turns, at = {}, len(first)
        for index, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
            content = messages[index]["content"]
            forms = (trim(content) for trim in _TRIMS)
            shown = next((form for form in forms if text.startswith(form + following, at)), None)
            if shown is None:
                return None
            turns[index], at = Placed(content, at, shown), at + len(shown) + len(following)
        whole = text.startswith(first) and at == len(text) and len(turns) == len(messages)
        return [turns[index] for index in range(len(messages))] if whole else None

    def _probe(self, text: str, messages: Sequence[Message], index: int) -> Placed:
        """A turn's place is where the text differs from that with a marker for this turn."""
        marked, marker = list(messages), _MARKER.format(index)
        if content := _content(messages[index]):
            marked[index] = _with_content(messages[index], marker)
        before, found, after = self.text(marked).partition(marker)
        if not found:
            return Placed(content, 0, "")
        start = len(commonprefix([text, before]))
        return Placed(content, start, text[start : len(text) - common_ending(text[start:], after)])


def as_messages(chat: Any) -> list[Message]:
    """Check that a value is a conversation."""
    messages = list(chat) if hasattr(chat, "__len__") and not isinstance(chat, Mapping) else []
    if not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise AnchorlensError(
            f"{chat!r:.80} is neither text nor a chat. A chat is a list of turns, each like "
            "{'role': 'user', 'content': 'Hello'}, and is one entry of the list of rows."
        )
    for message in messages:
        if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
            raise AnchorlensError(f"The turn {dict(message)!r:.80} has no text as its 'content'.")
    return messages


def template_source(tokenizer: Any) -> str:
    """The Jinja text of a tokenizer's chat template; empty if it has none."""
    source = getattr(tokenizer, "chat_template", None) or ""
    return source.get("default", "") if isinstance(source, Mapping) else source


def is_chat_model(tokenizer: Any) -> bool:
    """Whether the model was tuned on its chat template. Some base models ship one too."""
    source = template_source(tokenizer)
    name = PurePath(getattr(tokenizer, "name_or_path", "")).name
    words = set(re.split(r"[-_. ]", name.lower()))
    if not source or words & _TUNED_NAMES:
        return bool(source)
    # Qwen's base models are not all named so, but they do not end their text as they end a turn.
    ends_as_base = getattr(tokenizer, "eos_token", None) == "<|endoftext|>"
    ends_as_turn = "<|im_end|>" in source and not re.search(r"eos_token|<\|endoftext\|>", source)
    return not (words & _BASE_NAMES or (ends_as_base and ends_as_turn))


def end_of_turn(tokenizer: Any) -> set[int]:
    """The token that the chat template puts after an answer, and not after a thought.

    A model's config does not always list it among the tokens that end generation.
    """
    after_thought, ending = _endings(tokenizer)
    added = tokenizer.added_tokens_decoder if ending else {}
    tokens = [t for t in tokenizer.encode(ending, add_special_tokens=False) if t in added]
    return set([t for t in tokens if added[t].content.strip() not in after_thought][:1])


def closing_tag(tokenizer: Any) -> str:
    """The tag that follows an answer, such as `</assistant>`, which need not be one token."""
    tag = re.match(r"\s*(<[^<>\s]+>)", _endings(tokenizer)[1])
    return tag[1] if tag else ""


def _endings(tokenizer: Any) -> tuple[str, str]:
    """The chat template's text after a thought, and after an answer."""
    if not template_source(tokenizer):
        return "", ""
    chat = Chat(tokenizer)
    question = {"role": "user", "content": "?"}
    answer = {"role": "assistant", "content": _MARKER.format(1)}
    thought = dict.fromkeys(["reasoning_content", "thinking"], _MARKER.format(0))
    try:
        _, *texts = _MARKED.split(chat.text([question, answer | thought]))[::2]
        if texts and not texts[-1]:  # GLM ends a turn only by starting the next.
            texts[-1] = _MARKED.split(chat.text([question, answer, question]))[-1]
    except RefusedChatError:
        return "", ""
    return "".join(texts[:-1]), "".join(texts[-1:])


@lru_cache(maxsize=16)
def _with_fixed_date(source: str) -> str:
    """The template, with a macro in the place of the function that reads the clock."""
    if "strftime_now" not in source:
        return source
    fields = {field: _DATE.strftime(field) for field in _DATE_FIELDS}
    fields |= {field.replace("%", "%-"): text.lstrip("0") for field, text in fields.items()}
    fields |= {"%F": _DATE.strftime("%Y-%m-%d"), "%T": "00:00:00", "%e": fields["%d"]}
    filters = "".join(f"|replace({field!r}, {text!r})" for field, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def _content(message: Message) -> str:
    """A turn's text. Its content may also be a list of parts, or be missing from a tool call."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _with_content(message: Message, text: str) -> Message:
    if isinstance(message["content"], str):
        return {**message, "content": text}
    others = [part for part in message["content"] if "text" not in part]
    return {**message, "content": [*others, {"type": "text", "text": text}]}
