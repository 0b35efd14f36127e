"""Parts of a user's text, as spans of characters: in that text, and in a prompt made from it."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Integral
from os.path import commonprefix
from typing import Any, TypeAlias

from anchorlens.errors import AnchorlensError

Span: TypeAlias = tuple[int, int]
#: Part of a text: a substring, a `(start, end)` span of characters, a pattern, or a list of these.
Part: TypeAlias = str | Span | re.Pattern[str] | Sequence[str | Span | re.Pattern[str]]


@dataclass(frozen=True)
class Placed:
    """A user's text within a prompt.

    Attributes:
        text: As the user gave it.
        start: The character of the prompt at which it starts.
        shown: As the prompt has it. A chat template may trim it, or reformat a thought in it.
    """

    text: str
    start: int
    shown: str

    @property
    def end(self) -> int:
        """The character of the prompt after its last."""
        return self.start + len(self.shown)

    def spans(self, part: Part | None) -> list[Span]:
        """Where a part of the text lies in the prompt."""
        return [self._moved(*span) for span in locate(self.text, part)]

    def piece(self, start: int, end: int) -> "Placed":
        """Some characters of the text, with their own place in the prompt."""
        first, last = self._moved(start, end)
        shown = self.shown[first - self.start : last - self.start]
        return Placed(self.text[start:end], first, shown)

    def _moved(self, start: int, end: int) -> Span:
        if self.shown == self.text:
            return self.start + start, self.start + end
        # A thought comes first, so it is the ends of the two texts that agree.
        text, shown = self.text.rstrip(), self.shown.rstrip()
        agreed_from = len(text) - common_ending(text, shown)
        shift = self.start + len(shown) - len(text)
        if min(end, len(text)) > max(start, agreed_from):
            return shift + start if start >= agreed_from else self.start, shift + min(
                end, len(text)
            )
        wanted = self.text[start:end].strip()
        if not wanted or wanted not in shown:
            raise AnchorlensError(f"The chat template leaves {wanted!r:.80} out of the prompt.")
        found = self.start + shown.index(wanted)
        return found, found + len(wanted)


def common_ending(one: str, other: str) -> int:
    """How many characters two texts share at their ends."""
    return len(commonprefix([one[::-1], other[::-1]]))


def locate(text: str, part: Part | None) -> list[Span]:
    """The character spans of a part of a text."""
    if part is None:
        return []
    if isinstance(part, str):
        start = _find(text, part)
        return [(start, start + len(part))]
    pieces: Any = _match(text, part) if isinstance(part, re.Pattern) else part
    if isinstance(pieces, Mapping | bytes) or not hasattr(pieces, "__len__"):
        raise AnchorlensError(f"{part!r} is neither text nor a (start, end) span of characters.")
    if not is_span(pieces):
        return [span for piece in pieces for span in locate(text, piece)]
    start, end = map(int, pieces)
    if not 0 <= start < end <= len(text):
        raise AnchorlensError(f"The span {(start, end)} does not lie within {text!r}.")
    return [(start, end)]


def locate_apart(text: str, part: Part | None, taken: Sequence[Span]) -> list[Span]:
    """Like `locate`, but prefers an occurrence that lies outside the spans `taken`."""
    if isinstance(part, list | tuple) and not is_span(part):
        return [span for piece in part for span in locate_apart(text, piece, taken)]
    # A line break ends the match of a pattern such as ".*" where the free text ends.
    free, blank = text, "\n" if isinstance(part, re.Pattern) else "\0"
    for start, end in taken:
        free = free[:start] + blank * (end - start) + free[end:]
    if isinstance(part, re.Pattern):
        return locate(free if part.search(free) else text, part)
    return locate(free if isinstance(part, str) and part in free else text, part)


def is_span(part: Any) -> bool:
    """Whether a value is a pair of integers."""
    if isinstance(part, Mapping | Set) or not hasattr(part, "__len__") or len(part) != 2:
        return False
    return all(isinstance(end, Integral) and not isinstance(end, bool) for end in part)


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
