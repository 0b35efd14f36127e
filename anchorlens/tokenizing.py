"""Token ids together with the characters that each one covers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from os.path import commonprefix
from typing import Any, TypeAlias

from anchorlens.errors import AnchorlensError

Span: TypeAlias = tuple[int, int]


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

    def covering(self, spans: Sequence[Span]) -> list[int]:
        """The positions of the tokens that overlap any of the spans."""
        hits = (i for a, b in spans for i, (s, e) in enumerate(self.spans) if s < b and a < e)
        return sorted(set(hits))


class Tokenizer:
    """A Hugging Face tokenizer that adds no token of its own and keeps track of characters."""

    def __init__(self, wrapped: Any) -> None:
        if not wrapped.is_fast:
            raise AnchorlensError(
                "This tokenizer cannot say which characters a token covers. Use a fast one, "
                "or make a Batch from your own tokens and masks."
            )
        self.wrapped = wrapped
        special = [t.content for t in wrapped.added_tokens_decoder.values() if t.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "$^")

    def encode(self, text: str, literal: Sequence[Span], start: list[int]) -> Tokenized:
        """Tokenise `text` after the ids `start`. Inside `literal`, `<|im_end|>` is only text."""
        unsafe = [end for span in literal if self._special.search(text, *span) for end in span]
        tokens = Tokenized("", start, [(0, 0)] * len(start))
        for index, (begin, end) in enumerate(pairwise([0, *unsafe, len(text)])):
            tokens += self._encode(text[begin:end], literal=index % 2 == 1)
        return tokens

    def continuation(self, prompt: str, text: str) -> Tokenized:
        """Tokenise `text` as the model would write it after `prompt`, with a space if need be."""
        text = text if prompt[-1].isspace() or text[0].isspace() else " " + text
        # SentencePiece marks the start of a text as it would a space, so give it a start.
        lead = self._encode(prompt[-1], literal=True)
        both = self._encode(prompt[-1] + text, literal=True)
        n = len(lead.ids)
        if both.ids[:n] != lead.ids:
            return self._encode(text, literal=True)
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
        found = self.wrapped(
            text,
            add_special_tokens=False,
            return_offsets_mapping=True,
            split_special_tokens=literal,
            verbose=False,
        )
        # Some tokenizers trim spaces from offsets, which leaves a token of spaces covering nothing.
        spans = [(s - 1, e) if s == e > 0 else (s, e) for s, e in found["offset_mapping"]]
        return Tokenized(text, found["input_ids"], spans)


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """The text of tokens, exactly, with special tokens and spacing as they are."""
    return tokenizer.decode(ids, clean_up_tokenization_spaces=False)
