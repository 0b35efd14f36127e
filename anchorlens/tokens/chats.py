"""Finds the content of each turn in a conversation that the chat template has rendered.

The text is always that of `apply_chat_template` on the real conversation. The conversation is also
rendered with markers in place of the contents, but only to see where each content has gone.
"""

from collections.abc import Mapping, Sequence
from os.path import commonprefix
from typing import Any

from anchorlens.errors import AnchorlensError
from anchorlens.models.chat_templates import (
    MARKER,
    MARKER_PATTERN,
    ChatMessage,
    render_chat,
    template_source,
)
from anchorlens.tokens.spans import LocatedText, common_suffix_length

# What a template may do to a turn's content, if it does no more than copy it.
_TRIMS = (str, str.strip, str.rstrip, str.lstrip)


class ChatRenderer:
    """Renders conversations under one chat template.

    Args:
        tokenizer: Has the chat template.
        arguments: More arguments for `apply_chat_template`, such as `enable_thinking`.
    """

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any] | None = None) -> None:
        if not template_source(tokenizer):
            raise AnchorlensError(
                "This model's tokenizer has no chat template. "
                r"Use a plain one, such as 'Q: {question}\nA:'."
            )
        self._tokenizer, self._arguments = tokenizer, arguments or {}
        self._skeletons: dict[tuple[str, ...], list[str]] = {}

    def render(self, messages: Sequence[ChatMessage]) -> tuple[str, list[LocatedText]]:
        """The conversation's text, and where the content of each turn lies in it."""
        text = self._text(messages)
        turns = self._match_skeleton(text, messages)
        return text, turns or [self._find_turn(text, messages, i) for i in range(len(messages))]

    def _text(self, messages: Sequence[ChatMessage]) -> str:
        return render_chat(self._tokenizer, messages, **self._arguments)

    def _skeleton(self, *roles: str) -> list[str]:
        """The template's own text for turns with these roles: `[text, turn index, text, ...]`."""
        if roles not in self._skeletons:
            marked = [{"role": role, "content": MARKER.format(i)} for i, role in enumerate(roles)]
            self._skeletons[roles] = MARKER_PATTERN.split(self._text(marked))
        return self._skeletons[roles]

    def _match_skeleton(
        self, text: str, messages: Sequence[ChatMessage]
    ) -> list[LocatedText] | None:
        """The quick way, for the usual template that only copies or trims each content."""
        if any(len(m) != 2 or not isinstance(m.get("content"), str) for m in messages):
            return None
        opening, *rest = self._skeleton(*(message["role"] for message in messages))
        turns, start = {}, len(opening)
        for index, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
            content = messages[index]["content"]
            forms = (trim(content) for trim in _TRIMS)
            shown = next((form for form in forms if text.startswith(form + following, start)), None)
            if shown is None:
                return None
            turns[index] = LocatedText(content, start, shown)
            start += len(shown) + len(following)
        matched = text.startswith(opening) and start == len(text) and len(turns) == len(messages)
        return [turns[index] for index in range(len(messages))] if matched else None

    def _find_turn(self, text: str, messages: Sequence[ChatMessage], index: int) -> LocatedText:
        """The general way: put a marker in this turn alone, and see what changes in the text."""
        marked, marker = list(messages), MARKER.format(index)
        if content := _content(messages[index]):
            marked[index] = _with_content(messages[index], marker)
        before, found, after = self._text(marked).partition(marker)
        if not found:
            return LocatedText(content, 0, "")
        start = len(commonprefix([text, before]))
        end = len(text) - common_suffix_length(text[start:], after)
        return LocatedText(content, start, text[start:end])


def as_messages(chat: Any) -> list[ChatMessage]:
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


def _content(message: ChatMessage) -> str:
    """A turn's text. Its content may also be a list of parts, or be missing from a tool call."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def _with_content(message: ChatMessage, text: str) -> ChatMessage:
    if isinstance(message["content"], str):
        return {**message, "content": text}
    others = [part for part in message["content"] if "text" not in part]
    return {**message, "content": [*others, {"type": "text", "text": text}]}
