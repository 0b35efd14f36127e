"""Token ids together with the characters that each one covers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from threading import Lock
from typing import Any

from anchorlens.errors import AnchorlensError
from anchorlens.tokens.spans import Span

# How SentencePiece and byte-level vocabularies write a space.
_SPACE_MARKS = "▁Ġ"
# A tokenizer keeps `split_special_tokens` as its own state, which another thread could change.
_ENCODING = Lock()


@dataclass(frozen=True)
class Tokenized:
    """A text, its tokens, and a span of characters for each token."""

    text: str
    ids: list[int]
    spans: list[Span]

    def __add__(self, other: "Tokenized") -> "Tokenized":
        shift = len(self.text)
        moved = [(start + shift, end + shift) for start, end in other.spans]
        return Tokenized(self.text + other.text, self.ids + other.ids, self.spans + moved)

    def until(self, end: int) -> "Tokenized":
        """Without the tokens that start at or after a character."""
        n = sum(start < end for start, _ in self.spans)
        return Tokenized(self.text[: self.spans[n - 1][1]], self.ids[:n], self.spans[:n])

    def covering(self, spans: Sequence[Span], within: Sequence[Span] = ()) -> list[int]:
        """The positions of the tokens that overlap any of the spans.

        `within` gives the user's texts in a prompt, such as the question. A token that reaches
        across the edge of one belongs to the template, as Llama 3's one token for `?\\n` does,
        unless it has a letter or digit of the user's, or all it has of the template is a space.
        """
        hits = {i for a, b in spans for i, (s, e) in enumerate(self.spans) if s < b and a < e}
        return sorted(i for i in hits if not any(self._shared(i, *text) for text in within))

    def _shared(self, position: int, first: int, last: int) -> bool:
        start, end = self.spans[position]
        if (first <= start and end <= last) or end <= first or last <= start:
            return False
        own = self.text[max(start, first) : min(end, last)]
        only_a_space = end <= last and self.text[start:first] == " "
        return not (only_a_space or any(map(str.isalnum, own)))


class Tokenizer:
    """A Hugging Face tokenizer that adds no token of its own and keeps track of characters."""

    def __init__(self, wrapped: Any) -> None:
        if not getattr(wrapped, "is_fast", False):
            raise AnchorlensError(
                "This tokenizer cannot say which characters a token covers. Use a fast one, "
                "or make a Batch from your own tokens and masks."
            )
        self.wrapped = wrapped
        special = [t.content for t in wrapped.added_tokens_decoder.values() if t.special]
        longest_first = sorted(special, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._spaces = {wrapped.backend_tokenizer.token_to_id(mark) for mark in _SPACE_MARKS}

    def encode(self, text: str, literal: Sequence[Span] = ()) -> Tokenized:
        """Tokenise a text. Inside the spans `literal`, `<|im_end|>` is only text."""
        if not any(self._special.search(text, *span) for span in literal):
            return self._encode(text, literal=False)
        marks = [found.span() for found in self._special.finditer(text)]
        cuts = [at for s, e in marks if not _overlaps(s, e, literal) for at in (s, e)]
        tokens = Tokenized("", [], [])
        for index, (start, end) in enumerate(pairwise([0, *cuts, len(text)])):
            piece, between = text[start:end], index % 2 == 0
            tokens += self.inside(piece) if between and start else self._encode(piece, between)
        return tokens

    def following(self, prompt: str, text: str) -> list[int]:
        """The tokens that a text has after a prompt that is tokenised already."""
        before, both = (self._encode(prompt + tail, literal=False).ids for tail in ("", text))
        clean = both[: len(before)] == before
        return both[len(before) :] if clean else self.inside(text, literal=False).ids

    def inside(self, text: str, literal: bool = True) -> Tokenized:
        """Tokenise part of a text, without the space that SentencePiece puts at a start."""
        lead, both = (self._encode(f"\n{tail}", literal) for tail in ("", text))
        n = len(lead.ids)
        if both.ids[:n] != lead.ids:
            return self._encode(text, literal)
        return Tokenized(text, both.ids[n:], [(s - 1, e - 1) for s, e in both.spans[n:]])

    def decode(self, ids: Sequence[int], part: str) -> Tokenized:
        """The text of generated tokens. All the tokens that share a character cover it.

        Tokens well before the last occurrence of `part` share one span, as each takes a decoding.
        """
        ids = [int(token) for token in ids]
        text = decode(self.wrapped, ids)
        skipped, start = self._boundary_in(ids, text[: max(text.rfind(part) - 1, 0)])
        spans = [(0, start)] * skipped
        for n in range(skipped + 1, len(ids) + 1):
            so_far = decode(self.wrapped, ids[:n])
            end = len(commonprefix([so_far, text]))
            # With byte fallback, half a character garbles the whole ones just before it too.
            spans.append((start, max(start, end) + (len(so_far) > end)))
            start = max(start, end)
        return Tokenized(text, ids, spans)

    def _boundary_in(self, ids: list[int], text: str) -> tuple[int, int]:
        """A number of tokens that spell out much of the start of `text`, and their length."""
        for n in range(len(ids) - 16, 0, -16):
            if text.startswith(so_far := decode(self.wrapped, ids[:n])):
                return n, len(so_far)
        return 0, 0

    def _encode(self, text: str, literal: bool) -> Tokenized:
        with _ENCODING:
            found = self.wrapped(
                text,
                add_special_tokens=False,
                return_offsets_mapping=True,
                split_special_tokens=literal,
                verbose=False,
            )
        ids, spans = found["input_ids"], list(found["offset_mapping"])
        for at, (start, end) in enumerate(spans):
            if start == end > 0:
                # Some tokenizers trim spaces from offsets, so a token of spaces covers nothing.
                spans[at] = (start - 1, end)
            elif ids[at] in self._spaces and text[start:end].strip(f" {_SPACE_MARKS}"):
                # A space that the tokenizer added is given the offsets of the next character.
                spans[at] = (start, start)
        return Tokenized(text, ids, spans)


def _overlaps(start: int, end: int, spans: Sequence[Span]) -> bool:
    return any(start < last and first < end for first, last in spans)


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of tokens, exactly, with special tokens and spacing as they are."""
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
