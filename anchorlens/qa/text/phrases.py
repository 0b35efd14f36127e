"""A response, question or gold answer as the grader sees it."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from anchorlens.qa.text.lexicon import VERBS
from anchorlens.qa.text.terms import Term, spell_dates, stem, to_terms
from anchorlens.qa.text.words import BE, DO, Span, sentence_starts


def stems(words: str) -> frozenset[str]:
    """The keys of the words of a list that is written with spaces between them."""
    return frozenset(map(stem, words.split()))


# A name is the same without these, and none of them is a name alone.
KINDS = stems(
    "mount lake river sea ocean island isle mountain city town county state province republic "
    "kingdom empire university college company corporation inc ltd club fc team party church "
    "language desert award district region station stadium airport hotel"
)
TITLES = KINDS | stems(
    "sir dame lord lady mr mrs ms doctor professor president king queen prince princess emperor "
    "pope general captain justice senator governor prime minister junior sr"
)
# Alone, these say too little to stand for "horror film" or "punk rock".
BROAD = TITLES | stems(
    "film movie music song album novel fiction literature game series show television tv video "
    "genre style rock pop metal sport player person people group system type form name year day "
    "time area part place country world religion"
)
# With one of these, a name is another name: West Virginia is not Virginia.
QUALIFIERS = stems("north south east west northern new equatorial latin central united")
_CONTINENTS = stems("africa asia europe african asian european")
_HEDGES = stems("approximately roughly nearly almost circa c early late mid least more ad")
# A response may put these around any answer, so they never give another answer.
_FRAME = stems(
    "answer correct right final called named known located situated found based actually indeed "
    "think believe say said would probably likely clearly simply definitely certainly according "
    "passage text context states question itself name option choice best therefore thus hence sure "
    "fact well okay ok im id thats result really"
)
#: The words that announce a final answer.
ANNOUNCES = re.compile(
    r"""(?ix) \#\#\#\# | \\boxed\{(?:\\text\{)?
    | \b(?:answer|(?:correct|right|best)\ (?:option|choice|one))
        (?:\ to\ (?:the|this|your)\ question)?\**(?:\ is\b|\ would\ be\b|\ must\ be\b|\ ?[:=]):?
    | \bfinal\ answer(?=\ *\n)"""
)
#: How many characters on either side of an answer can change what it means.
REACH = 80
#: Words that share this many first letters may have one root.
ROOT = 8
NEGATION = re.compile(
    r"\b(?:not(?! only| just)|no|never|neither|nor|cannot|nothing|none|nobody)\b|n['’]t\b", re.I
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")


@dataclass(frozen=True)
class Phrase:
    """A text and its terms."""

    text: str
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, text: str) -> "Phrase":
        """Read a response, a question or a gold answer."""
        return cls.as_typed(spell_dates(_LATEX_FRACTION.sub(r"\1/\2", text)))

    @classmethod
    def as_typed(cls, text: str) -> "Phrase":
        """Read a text without rewriting its dates, so that the terms keep their places in it."""
        return cls(text, to_terms(text))

    @cached_property
    def content(self) -> list[Term]:
        """The terms that carry meaning."""
        return [t for t in self.terms if t.key not in _HEDGES and not _is_filler(t)]

    @cached_property
    def places(self) -> dict[str, list[int]]:
        """Where each key stands among the terms."""
        places: dict[str, list[int]] = {}
        for i, term in enumerate(self.terms):
            places.setdefault(term.key, []).append(i)
        return places

    @cached_property
    def _pieces(self) -> tuple[list[str], list[str]]:
        whole = [
            t.word.key if t.value is None and t.word.key.isalpha() else t.key for t in self.terms
        ]
        return [term.key for term in self.terms], whole

    @cached_property
    def spellings(self) -> list[str]:
        """The terms run together, without their endings and with them."""
        return ["".join(pieces) for pieces in self._pieces]

    @cached_property
    def spelling_starts(self) -> list[dict[int, int]]:
        """For each spelling, which term starts at each place in it."""
        starts = [accumulate(map(len, pieces), initial=0) for pieces in self._pieces]
        return [{at: i for i, at in enumerate(places)} for places in starts]

    @cached_property
    def roots(self) -> dict[str, list[int]]:
        """Where the long terms stand, by their first letters."""
        roots: dict[str, list[int]] = {}
        for i, term in enumerate(self.terms):
            if len(term.key) >= ROOT:
                roots.setdefault(term.key[:ROOT], []).append(i)
        return roots

    @cached_property
    def sentences(self) -> list[int]:
        """For each term, the number of its sentence."""
        starts = sentence_starts(self.text)
        return [bisect_right(starts, term.start) for term in self.terms]

    @cached_property
    def announcement(self) -> int | None:
        """Where the text goes on after its last "The answer is", if it has one."""
        return max((found.end() for found in ANNOUNCES.finditer(self.text)), default=None)

    @cached_property
    def is_negated(self) -> bool:
        """Whether the text holds a negation."""
        return NEGATION.search(self.text) is not None

    @cached_property
    def has_auxiliary(self) -> bool:
        """Whether the text holds a verb such as "is" or "can", outside a title."""
        return any(term.word.text in BE or term.word.text in DO for term in self.terms)

    @cached_property
    def is_statement(self) -> bool:
        """Whether a gold answer is a sentence rather than a name or a short description."""
        small = [term.word for term in self.terms if not term.word.is_capital]
        if len(self.terms) > 2 and self.has_auxiliary:
            return True
        has_verb = any(word.key in VERBS for word in small) or any(
            word.text.endswith(("s", "ed")) and not word.is_function and word.text.isalpha()
            for word in small
            if word != self.terms[-1].word
        )
        return self.text[:1].isupper() and len(small) > 1 and has_verb

    def span(self, found: Sequence[int]) -> Span:
        """The characters from the first of some terms to the last."""
        return self.terms[min(found)].start, self.terms[max(found)].end

    def before(self, position: int) -> str:
        """The few words that stand before a place in the text."""
        return self.text[max(position - REACH, 0) : position]

    def within(self, start: int, end: int) -> tuple[Term, ...]:
        """The terms that start between two places in the text."""
        return self.terms[self.index(start) : self.index(end)]

    def index(self, position: int) -> int:
        """The number of terms that start before a place in the text."""
        return bisect_left(self.terms, position, key=lambda term: term.start)

    def lacks(self, term: Term) -> bool:
        """Whether a term of another text has a meaning that this text does not hold."""
        return term.key not in self.places and term.key not in _FRAME and not _is_filler(term)

    def joined(self, i: int) -> bool:
        """Whether terms `i - 1` and `i` are neighbours with no punctuation to part them."""
        if not 0 < i < len(self.terms):
            return False
        gap = self.text[self.terms[i - 1].end : self.terms[i].start]
        return gap in (" ", "-", "\xa0") or (gap == ". " and len(self.terms[i - 1].word.text) == 1)

    def beside(self, i: int, side: int) -> Term | None:
        """The term with meaning that is joined to term `i` on its left (-1) or right (+1)."""
        if self.joined(i + (side > 0)) and not _is_filler(self.terms[i + side]):
            return self.terms[i + side]
        return None

    def is_name(self, i: int) -> bool:
        """Whether term `i` could be part of a name."""
        word = self.terms[i].word
        return word.is_capital and not word.is_function and self.terms[i].key not in TITLES

    def is_qualified(self, i: int) -> bool:
        """Whether the word before term `i` makes it another name. East Africa is still Africa."""
        if not (self.joined(i) and self.is_name(i - 1) and self.is_name(i)):
            return False
        qualifier, name = self.terms[i - 1].key, self.terms[i].key
        is_region = name in _CONTINENTS and (qualifier, name) != ("south", "africa")
        return qualifier in QUALIFIERS and not is_region

    def is_foreign(self, i: int, side: int, gold: "Phrase") -> bool:
        """Whether the neighbour of term `i` on one side puts it in a name other than `gold`."""
        if (other := self.beside(i, side)) is None:
            return False
        is_kind = side > 0 and other.key in KINDS and other.word.is_capital
        return (self.is_name(i + side) or is_kind) and other.key not in gold.places


def _is_filler(term: Term) -> bool:
    return term.word.is_function and term.word.text != "A" and term.key not in ("no", "not")
