"""Spans of characters: finding a part in the user's text, and in a prompt that holds the text."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from os.path import commonprefix
from typing import Any, TypeAlias

from anchorlens.errors import AnchorlensError

Span: TypeAlias = tuple[int, int]
#: Part of a text: a substring, a `(start, end)` span of characters, a pattern, or a list of these.
Part: TypeAlias = str | Span | re.Pattern[str] | Sequence[str | Span | re.Pattern[str]]

_WORD = re.compile(r"\w")


@dataclass(frozen=True)
class LocatedText:
    """A user's text, and where it lies in a prompt.

    Attributes:
        text: As the user gave it.
        start: The index in the prompt of its first character.
        shown: As the prompt has it. A chat template may trim it, or reformat a thought in it.
    """

    text: str
    start: int
    shown: str

    @property
    def end(self) -> int:
        """The index in the prompt just after its last character."""
        return self.start + len(self.shown)

    @property
    def span(self) -> Span:
        """Where the whole text lies in the prompt."""
        return self.start, self.end

    def spans(self, part: Part | None) -> list[Span]:
        """Where a part of the text lies in the prompt."""
        return [self._in_prompt(*span) for span in locate(self.text, part)]

    def substring(self, start: int, end: int) -> "LocatedText":
        """`text[start:end]`, with its own place in the prompt."""
        first, last = self._in_prompt(start, end)
        shown = self.shown[first - self.start : last - self.start]
        return LocatedText(self.text[start:end], first, shown)

    def _in_prompt(self, start: int, end: int) -> Span:
        if self.shown == self.text:
            return self.start + start, self.start + end
        # A reformatted thought comes first in a turn, so the two texts are aligned at their ends.
        text, shown = self.text.rstrip(), self.shown.rstrip()
        suffix_start = len(text) - common_suffix_length(text, shown)
        shift, last = self.start + len(shown) - len(text), min(end, len(text))
        if last > max(start, suffix_start):
            first = shift + start if start >= suffix_start else self.start
            return first, shift + last
        # The span lies wholly in the part that the template changed, so search for its text.
        wanted = self.text[start:end].strip()
        if not wanted or wanted not in shown:
            raise AnchorlensError(f"The chat template leaves {wanted!r:.80} out of the prompt.")
        found = self.start + shown.index(wanted)
        return found, found + len(wanted)


def split_at_spans(text: str, spans: Mapping[str, Iterable[Span]]) -> list[tuple[str, str | None]]:
    """Cut a text at the edges of named spans, to highlight them.

    Each piece comes with the first name that has a span covering it, or with `None`.
    """
    named = [(name, start, end) for name, found in spans.items() for start, end in found]
    edges = {int(edge) for _, *span in named for edge in span if 0 < edge < len(text)}
    return [
        (text[left:right], next((name for name, start, end in named if start <= left < end), None))
        for left, right in pairwise(sorted({0, len(text), *edges}))
    ]


def common_suffix_length(one: str, other: str) -> int:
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


def locate_outside(text: str, part: Part | None, taken: Sequence[Span]) -> list[Span]:
    """Like `locate`, but prefers an occurrence that lies outside the spans `taken`."""
    if part is None:
        return []
    if isinstance(part, list | tuple) and not is_span(part):
        return [span for piece in part for span in locate_outside(text, piece, taken)]
    # The taken spans are blanked out. For a pattern the blank is a line break, which ends ".*".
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
    if (first := text.find(piece)) < 0:
        raise AnchorlensError(f"{piece!r} does not occur in {text!r}.")
    # Compiling an expression for each piece would take longer than tokenising its row.
    at = first
    while at >= 0 and ((at and _WORD.match(text, at - 1)) or _WORD.match(text, at + len(piece))):
        at = text.find(piece, at + 1)
    return first if at < 0 else at


def _match(text: str, pattern: re.Pattern[str]) -> Span:
    if not (found := pattern.search(text)):
        raise AnchorlensError(f"{pattern.pattern!r} does not match in {text!r}.")
    return found.span(found.lastindex or 0)
