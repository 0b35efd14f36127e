"""Where a thinking model's thought begins and ends."""

import re

# For each family, the text that opens a thought, and the text after which the answer starts.
_MARKS = {
    "<think>": "</think>",  # Qwen, DeepSeek, GLM and most others
    "[THINK]": "[/THINK]",  # Mistral
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
    "<|channel>thought": "<channel|>",  # Gemma 4
    "to=self<|message|>": "to=user<|message|>",  # Muse
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "<seed:think>": "</seed:think>",  # Seed-OSS
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command A
}
_OPENS = re.compile("|".join(map(re.escape, _MARKS)))
_CLOSES = re.compile("|".join(map(re.escape, _MARKS.values())))
_STARTS_WITH_THOUGHT = re.compile(rf"\s*(?:{_OPENS.pattern})\s*")


def mentions_thought(text: str) -> bool:
    """Whether a template has any mark of a thought."""
    return bool(_OPENS.search(text) or _CLOSES.search(text))


def ends_in_thought(text: str) -> bool:
    """Whether a prompt leaves a thought open, as DeepSeek-R1's does."""
    return bool(_OPENS.search(text, _last_close(text)))


def without_opening(text: str) -> str:
    """A response without the mark with which it opens a thought."""
    opening = _STARTS_WITH_THOUGHT.match(text)
    return text[opening.end() :] if opening else text


def after_thought(text: str, opened: bool = False, thinks: bool = True) -> int | None:
    """Where a response goes on after its thought: 0 if it has none, None if that never ends.

    Args:
        text: The response. A thought can open only at its start; later the mark is just text.
        opened: Whether the prompt has opened the thought.
        thinks: Whether this is a thinking model. For one that is, a closing mark alone ends a
            thought. For any other, only text with both marks is a thought.
    """
    opened = opened or bool(_STARTS_WITH_THOUGHT.match(text))
    start = _last_close(text) if opened or thinks else 0
    return None if opened and thinks and not start else start


def _last_close(text: str) -> int:
    return max((close.end() for close in _CLOSES.finditer(text)), default=0)
