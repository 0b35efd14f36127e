"""Token ids together with the characters that each one covers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from operator import eq
from os.path import commonprefix
from threading import Lock
from typing import Any

from anchorlens.errors import AnchorlensError
from anchorlens.tokens.spans import Span

# How SentencePiece and byte-level vocabularies write a space.
_SPACE_MARKS = "▁Ġ"
# A tokenizer keeps `split_special_tokens` as its own state, which another thread could change.
_ENCODING_LOCK = Lock()
# A long generated text is searched for a token boundary in steps of this many tokens.
_DECODE_STRIDE = 16
# The tokenizer's threads share this many texts at a time. Their spans take much memory.
_TEXTS_AT_ONCE = 1024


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
        n = len([start for start, _ in self.spans if start < end])
        return Tokenized(self.text[: self.spans[n - 1][1]], self.ids[:n], self.spans[:n])

    def covering(self, spans: Sequence[Span], within: Sequence[Span] = ()) -> list[int]:
        """The positions of the tokens that overlap any of the spans.

        `within` gives the user's texts in a prompt, such as the question. Tokens on their edges
        that belong to the template are left out.
        """
        hits = [
            (i, s, e) for a, b in spans for i, (s, e) in enumerate(self.spans) if s < b and a < e
        ]
        on_edges = {
            i
            for first, last in within
            for i, s, e in hits
            if (s < first or last < e) and self._belongs_to_template(i, first, last)
        }
        return sorted({hit[0] for hit in hits} - on_edges)

    def _belongs_to_template(self, position: int, first: int, last: int) -> bool:
        """Whether a token that is not inside a user's text overlaps it, but is the template's.

        Llama 3's single token for `?\\n` does. A token belongs to the user if it holds a letter or
        digit of theirs, or if all that it holds of the template is a leading space.
        """
        start, end = self.spans[position]
        if end <= first or last <= start:
            return False
        users_part = self.text[max(start, first) : min(end, last)]
        only_a_space = end <= last and self.text[start:first] == " "
        return not (only_a_space or any(map(str.isalnum, users_part)))


class Tokenizer:
    """Wraps a Hugging Face tokenizer, to add no BOS token and to track each token's characters."""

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

    def encode(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> Iterator[Tokenized]:
        """Tokenise texts. Each comes with the spans in which `<|im_end|>` is only text."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            found = self._encode_together([text for text, _ in some], literal=False)
            for (text, literal), tokens in zip(some, found, strict=True):
                quotes = literal and any(self._special.search(text, *span) for span in literal)
                yield self._encode_in_pieces(text, literal) if quotes else tokens

    def _encode_in_pieces(self, text: str, literal: Sequence[Span]) -> Tokenized:
        # Cut at the special tokens outside `literal`. The pieces alternate between text and those.
        marks = [found.span() for found in self._special.finditer(text)]
        cuts = [at for s, e in marks if not _overlaps(s, e, literal) for at in (s, e)]
        tokens = Tokenized("", [], [])
        for index, (start, end) in enumerate(pairwise([0, *cuts, len(text)])):
            piece, is_text = text[start:end], index % 2 == 0
            tokens += self.inside(piece) if is_text and start else self._encode(piece, is_text)
        return tokens

    def following(self, prompt: str, text: str) -> list[int]:
        """The tokens that a text has after a prompt that is tokenised already."""
        before, both = (self._encode(prompt + tail, literal=False).ids for tail in ("", text))
        prompt_unchanged = both[: len(before)] == before
        return both[len(before) :] if prompt_unchanged else self.inside(text, literal=False).ids

    def inside(self, text: str, literal: bool = True) -> Tokenized:
        """Tokenise part of a text, without the space that SentencePiece puts at a start."""
        lead, both = (self._encode(f"\n{tail}", literal) for tail in ("", text))
        n = len(lead.ids)
        if both.ids[:n] != lead.ids:
            return self._encode(text, literal)
        return Tokenized(text, both.ids[n:], [(s - 1, e - 1) for s, e in both.spans[n:]])

    def decode(self, ids: Sequence[int], part: str) -> Tokenized:
        """The text of generated tokens. All the tokens that share a character cover it.

        Finding one token's span takes one decoding. To save time on a long thought, the tokens
        well before the last occurrence of `part` all get the same span.
        """
        ids = [int(token) for token in ids]
        text = decode(self.wrapped, ids)
        n_skipped, start = self._tokens_within(ids, text[: max(text.rfind(part) - 1, 0)])
        spans = [(0, start)] * n_skipped
        for n in range(n_skipped + 1, len(ids) + 1):
            so_far = decode(self.wrapped, ids[:n])
            n_agreeing = len(commonprefix([so_far, text]))
            # With byte fallback, half a character garbles the whole ones just before it too.
            end = max(start, n_agreeing)
            ends_mid_character = len(so_far) > n_agreeing
            spans.append((start, end + 1 if ends_mid_character else end))
            start = end
        return Tokenized(text, ids, spans)

    def _tokens_within(self, ids: list[int], text: str) -> tuple[int, int]:
        """A large number of tokens that spell out a prefix of `text`, and that prefix's length."""
        for n in range(len(ids) - _DECODE_STRIDE, 0, -_DECODE_STRIDE):
            if text.startswith(so_far := decode(self.wrapped, ids[:n])):
                return n, len(so_far)
        return 0, 0

    def _encode(self, text: str, literal: bool) -> Tokenized:
        return self._encode_together([text], literal)[0]

    def _encode_together(self, texts: list[str], literal: bool) -> list[Tokenized]:
        backend = self.wrapped.backend_tokenizer
        with _ENCODING_LOCK:
            # As in transformers, each call sets this state for itself.
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = literal
            found = backend.encode_batch(texts, add_special_tokens=False)
        return [self._mended(t, f.ids, f.offsets) for t, f in zip(texts, found, strict=True)]

    def _mended(self, text: str, ids: list[int], spans: list[Span]) -> Tokenized:
        if any(starmap(eq, spans)) or not self._spaces.isdisjoint(ids):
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
