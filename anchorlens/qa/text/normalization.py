"""`Text`, the tokenised form of a response, a gold answer or a question.

`normalize` makes words equal when they mean the same. "The twenty-one Cats" and "21 cat" both
become two words with the keys "21" and "cat".
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, count
from operator import attrgetter

from anchorlens.qa.text import lexicon
from anchorlens.qa.text.numbers import read_number, spell_dates
from anchorlens.qa.text.words import ARTICLES, BE, DO, Word, sentence_starts, split_words, stem
from anchorlens.tokens.spans import Span

#: The step from a word's index to that of its neighbour.
LEFT, RIGHT = -1, 1
#: How many characters on either side of an answer can change its meaning: about one clause.
CONTEXT_CHARS = 80
#: Long words that share this many first letters may be forms of one word.
PREFIX_LETTERS = 8
# A word can occur thousands of times in a text that loops, so only its first places are compared.
_MAX_OCCURRENCES = 8

#: The words that announce a final answer.
ANSWER_MARKER = re.compile(
    r"""(?ix) \#\#\#\# | \\boxed\{(?:\\text\{)?
    | \b(?:answer|(?:correct|right|best)\ (?:option|choice|one))
        (?:\ to\ (?:the|this|your)\ question)?\**(?:\ is\b|\ would\ be\b|\ must\ be\b|\ ?[:=]):?
    | \bfinal\ answer(?=\ *\n)"""
)
NEGATION = re.compile(
    r"\b(?:not(?! only| just)|no|never|neither|nor|cannot|nothing|none|nobody)\b|n['’]t\b", re.I
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
# Each kind of markup, and what takes its place.
_MARKUP = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"(?i)<answer>\s*", "\nAnswer: "),
        (r"(?i)</answer>", "\n"),
        (r"(?<![\w*)])(\*{1,3}|_{1,2})(?=[^\s*_])([^*_\n]{1,300})(?<=\S)\1(?![\w*(])", r"\2"),
        (r"`+|\\(?=[$%])", ""),
        (r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]{0,80})\}", r"\1"),
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3}(?!\d))", ","),
    ]
]


@dataclass(frozen=True)
class Text:
    """A string and its words. `i` is the index of a word, and `offset` that of a character."""

    text: str
    words: Sequence[Word]

    @cached_property
    def positions(self) -> dict[str, list[int]]:
        """For each key, the indices of the words that have it."""
        return _index(word.key for word in self.words)

    @cached_property
    def prefix_positions(self) -> dict[str, list[int]]:
        """The same, by the first letters of each key."""
        return _index(word.key[:PREFIX_LETTERS] for word in self.words)

    @cached_property
    def content(self) -> list[Word]:
        """The content words."""
        return [w for w in self.words if w.key not in lexicon.APPROXIMATORS and _has_meaning(w)]

    @cached_property
    def numbers(self) -> list[int]:
        """The indices of the numbers."""
        return [i for i, word in enumerate(self.words) if word.is_number]

    @cached_property
    def sentence_of(self) -> list[int]:
        """For each word, the number of its sentence, counted from 1."""
        starts = sentence_starts(self.text)
        return [bisect_right(starts, word.start) for word in self.words]

    @cached_property
    def unspaced(self) -> list[tuple[str, dict[int, int]]]:
        """The words run together, once stemmed and once not, and the word at each offset there."""
        stemmed = [word.key for word in self.words]
        whole = [w.folded if w.folded.isalpha() and not w.is_number else w.key for w in self.words]
        return [
            ("".join(keys), dict(zip(accumulate(map(len, keys), initial=0), count())))
            for keys in (stemmed, whole)
        ]

    @cached_property
    def announced_index(self) -> int | None:
        """The index of the word after the last "The answer is", if the text has one."""
        markers = list(ANSWER_MARKER.finditer(self.text))
        return self.index_at(markers[-1].end()) if markers else None

    @cached_property
    def is_negated(self) -> bool:
        """Whether the text holds a negation."""
        return NEGATION.search(self.text) is not None

    @cached_property
    def has_auxiliary(self) -> bool:
        """Whether the text holds a verb such as "is" or "can", outside a title."""
        return any(word.text in BE or word.text in DO for word in self.words)

    @cached_property
    def is_sentence(self) -> bool:
        """Whether a gold answer is a sentence rather than a name or a short description."""
        if len(self.words) > 2 and self.has_auxiliary:
            return True
        lower = [word for word in self.words if not word.has_capital]
        inner = [w for w in lower if w.text.isalpha() and not w.is_stopword and w != self.words[-1]]
        has_verb = any(word.folded in lexicon.VERBS for word in lower)
        has_verb_ending = any(word.text.endswith(("s", "ed")) for word in inner)
        return self.text[:1].isupper() and len(lower) > 1 and (has_verb or has_verb_ending)

    def occurrences(self, key: str) -> list[int]:
        """The indices of the first few words that have a key."""
        return self.positions.get(key, [])[:_MAX_OCCURRENCES]

    def lacks(self, word: Word) -> bool:
        """Whether a word of another text has a meaning that this text does not hold."""
        is_absent = word.key not in self.positions and word.key not in lexicon.ANSWER_FILLERS
        return is_absent and _has_meaning(word)

    def lacks_any(self, words: Iterable[Word]) -> bool:
        """Whether this text `lacks` any of the words."""
        return any(map(self.lacks, words))

    def index_at(self, offset: int) -> int:
        """The index of the first word that starts at an offset or after it."""
        return bisect_left(self.words, offset, key=attrgetter("start"))

    def words_in(self, start: int, end: int) -> Sequence[Word]:
        """The words that start between two offsets."""
        return self.words[self.index_at(start) : self.index_at(end)]

    def words_around(self, first: int, last: int, before: int, after: int) -> Sequence[Word]:
        """The words from index `first` to `last`, and so many more before and after them."""
        return self.words[max(first - before, 0) : last + after + 1]

    def span(self, indices: Sequence[int]) -> Span:
        """The characters from the first of some words to the last."""
        return self.words[min(indices)].start, self.words[max(indices)].end

    def before(self, offset: int, length: int = CONTEXT_CHARS) -> str:
        """The characters that lead up to an offset."""
        return self.text[max(offset - length, 0) : offset]

    def gap(self, i: int) -> str:
        """What stands between word `i` and the one before it. Each end of the text is a "."."""
        is_inside = 0 < i < len(self.words)
        return self.text[self.words[i - 1].end : self.words[i].start] if is_inside else "."

    def is_joined(self, i: int) -> bool:
        """Whether only a space, a hyphen or an initial's dot parts word `i` from the one before."""
        gap = self.gap(i)
        return gap in (" ", "-", "\xa0") or (gap == ". " and len(self.words[i - 1].text) == 1)

    def adjacent(self, i: int, side: int) -> Word | None:
        """The word that is joined to word `i` on its `LEFT` or `RIGHT`, unless it is a stopword."""
        if self.is_joined(max(i, i + side)) and _has_meaning(self.words[i + side]):
            return self.words[i + side]
        return None

    def is_name(self, i: int) -> bool:
        """Whether word `i` could be part of a name."""
        word = self.words[i]
        return word.has_capital and not word.is_stopword and word.key not in lexicon.TITLES


def normalize(text: str, *, keep_offsets: bool = False) -> Text:
    """Tokenise a text, drop its articles, stem its words and read its numbers.

    Dates and LaTeX fractions are first rewritten in one spelling. `keep_offsets` skips that, so
    that the words' offsets hold for the string that was given.
    """
    if not keep_offsets:
        text = spell_dates(_LATEX_FRACTION.sub(r"\1/\2", text))
    return Text(text, _normalized_words(text))


def without_markup(text: str) -> str:
    """A response without Markdown, LaTeX and tags. The stars of "2*3*4" and a blank "____" stay."""
    for pattern, plain in _MARKUP:
        text = pattern.sub(plain, text)
    return text


def keys_of(words: Iterable[Word]) -> set[str]:
    """The distinct keys of some words."""
    return {word.key for word in words}


def same_kind(one: Word, other: Word) -> bool:
    """Whether two words are both names, both years or both other numbers."""
    if one.is_number or other.is_number:
        return one.is_number and other.is_number and one.is_year == other.is_year
    return one.has_capital and other.has_capital


@lru_cache(maxsize=2**14)
def _normalized_words(text: str) -> tuple[Word, ...]:
    words = split_words(text)
    result: list[Word] = []
    i = 0
    while i < len(words):
        if found := read_number(text, words, i):
            number, i = found
            if result and result[-1].start >= number[0].start:  # "minus" is part of the number.
                result.pop()
            result += number
            continue
        word = words[i]
        if word.folded not in ARTICLES or len(words) == 1 or _is_letter_a(text, words, i):
            result.append(Word(word.text, word.start, word.end, word.folded, stem(word.folded)))
        i += 1
    return tuple(result)


def _is_letter_a(text: str, words: list[Word], i: int) -> bool:
    """Whether word `i` is the "A" of "vitamin A". A capital "A" is an article only at the start."""
    word = words[i]
    return word.text == "A" and (i > 0 or text[word.end] in ".)," or words[1].folded in BE)


def _has_meaning(word: Word) -> bool:
    return not word.is_stopword or word.text == "A" or word.key in ("no", "not")


def _index(keys: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for i, key in enumerate(keys):
        positions.setdefault(key, []).append(i)
    return positions
