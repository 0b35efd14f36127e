"""A response, question or gold answer as the grader sees it."""

from dataclasses import dataclass
from functools import cached_property

from anchorlens.qa.terms import Term, spell_dates, stem, to_terms


def _stems(words: str) -> frozenset[str]:
    return frozenset(map(stem, words.split()))


# A name is the same without these, and none of them is a name alone.
KINDS = _stems(
    "mount lake river sea ocean island isle mountain city town county state province republic "
    "kingdom empire university college company corporation inc ltd club fc team party church "
    "language desert award district region station stadium airport hotel"
)
TITLES = KINDS | _stems(
    "sir dame lord lady mr mrs ms doctor professor president king queen prince princess emperor "
    "pope general captain justice senator governor prime minister junior sr"
)
# Alone, these say too little to stand for "horror film" or "punk rock".
BROAD = TITLES | _stems(
    "film movie music song album novel fiction literature game series show television tv video "
    "genre style rock pop metal sport player person people group system type form name year day "
    "time area part place country world religion"
)
# With one of these, a name is another name: West Virginia is not Virginia.
QUALIFIERS = _stems("north south east west northern new equatorial latin central united")
_HEDGES = _stems("approximately roughly nearly almost circa c early late mid least more ad")


@dataclass(frozen=True)
class Phrase:
    """A text and its terms."""

    text: str
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, text: str) -> "Phrase":
        """Read a response, a question or a gold answer."""
        text = spell_dates(text)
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
    def spellings(self) -> tuple[list[str], list[str]]:
        """Each term without its ending, and with it."""
        whole = [
            t.word.key if t.word.key.isalpha() and t.value is None else t.key for t in self.terms
        ]
        return [term.key for term in self.terms], whole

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


def _is_filler(term: Term) -> bool:
    return term.word.is_function and term.word.text != "A" and term.key not in ("no", "not")
