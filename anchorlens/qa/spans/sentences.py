"""A response as words: which are new, which form names, and where its clauses break."""

import re
from dataclasses import dataclass
from functools import cached_property

from anchorlens.qa.text.lexicon import CONNECTORS, FILLERS, VERBS
from anchorlens.qa.text.numerals import sign_start
from anchorlens.qa.text.terms import stem
from anchorlens.qa.text.words import ARTICLES, BE, DO, Word, split_words
from anchorlens.tokens.tokenizing import Span

_SHORT = 5


@dataclass(frozen=True)
class Sentence:
    """A response that has words, and the question that it answers."""

    question: str
    text: str

    @cached_property
    def words(self) -> list[Word]:
        """The words, without the numbers of a numbered list."""
        numbers = {found.start(1) for found in re.finditer(r"(?m)^ *(\d\d?)[.)] +\S", self.text)}
        words = split_words(self.text)
        return [word for word in words if word.start not in numbers] or words

    @cached_property
    def asked(self) -> set[str]:
        """The stems of the question's words."""
        return {stem(word.key) for word in split_words(self.question)}

    @cached_property
    def new(self) -> list[bool]:
        """For each word, whether it says something that the question did not."""
        return [not _is_filler(word) and stem(word.key) not in self.asked for word in self.words]

    def gap(self, i: int) -> str:
        """What stands between word `i` and the one before it."""
        inside = 0 < i < len(self.words)
        return self.text[self.words[i - 1].end : self.words[i].start] if inside else "."

    def is_name(self, i: int) -> bool:
        """Whether word `i` could be part of a name or a number."""
        word = self.words[i]
        return (word.is_capital and not word.is_function) or word.key[:1].isdigit()

    def breaks(self, i: int) -> bool:
        """Whether a new clause, line or aside starts at word `i`."""
        return bool(re.search(r"[.:;!?]\S*\s|\n|\(", self.gap(i))) and not self._after_initial(i)

    def splits(self, i: int) -> bool:
        """Whether a cut before word `i` would split a name or a hyphenated word."""
        if self.gap(i) != " " and not self._after_initial(i):
            return self.gap(i) == "-"
        pair = self.words[i - 1 : i + 1]
        is_owner = pair[0].text.endswith(("'s", "’s"))
        return not is_owner and all(word.is_capital and not word.is_function for word in pair)

    def span(self, first: int, last: int) -> Span:
        """The characters from one word to another, with the sign or unit of a number."""
        start, end = self.words[first].start, self.words[last].end
        if self.text[start].isdigit():
            has_unit = start > 0 and re.compile(r"(?<!\w)[$£€#]").match(self.text, start - 1)
            start = min(sign_start(self.text, start), start - bool(has_unit))
        return start, end + (self.text[end : end + 1] in ("%", "°"))

    def plain_answer(self) -> Span | None:
        """The answer, where it takes no model to see it."""
        words = self.words
        if re.match(r"(?i)\W*(?:yes[,.;:!]|no[,;:!]|no\.\s+\D)", self.text):
            return self.span(0, 0)
        if self._is_bare() and not self._locates():
            return self.span(int(words[0].text in ARTICLES and len(words) > 1), len(words) - 1)
        return self._only_new_name()

    def _is_bare(self) -> bool:
        """Whether the response is an answer and nothing else."""
        if not 1 < len(self.words) <= _SHORT:
            return len(self.words) == 1
        small = [word.key for word in self.words if not word.is_capital]
        has_verb = any(
            key in BE | DO or (key in VERBS and stem(key) in self.asked) for key in small
        )
        has_break = re.search(r"(?:[:!?]\s|\n|\w{4}\. )\W*\w", self.text.strip())
        return not (has_verb or has_break or self.words[0].text.lower() in ("it's", "it’s"))

    def _locates(self) -> bool:
        """Whether the response repeats a name and then places it, as "Kanpur, India" does."""
        first = next((i for i, is_new in enumerate(self.new) if is_new), 0)
        follows = (
            re.search(r"(?:,| in)(?: the)? $", self.text[: self.words[first].start]) is not None
        )
        return follows and self.words[0].is_capital and self._only_new_name() is not None

    def _only_new_name(self) -> Span | None:
        """The one name or number that the response adds to the words of the question."""
        new = [i for i, is_new in enumerate(self.new) if is_new]
        if not new or not all(self._goes_on(i) for i in range(new[0] + 1, new[-1] + 1)):
            return None
        first, last = new[0], new[-1]
        while self.splits(first):
            first -= 1
        while self.splits(last + 1):  # Mexico City, though the question holds "City".
            last += 1
        is_name = self.is_name(first) and self.is_name(last) and last - first < _SHORT
        return self.span(first, last) if is_name or first == len(self.words) - 1 else None

    def _goes_on(self, i: int) -> bool:
        """Whether word `i` could go on with the name, number or date before it."""
        gap, word = self.gap(i), self.words[i]
        is_date = gap == ", " and word.key.isdigit() and self.words[i - 1].key[:1].isdigit()
        is_part = self.is_name(i) or word.key in CONNECTORS
        return is_part and (gap in (" ", "-") or is_date or self._after_initial(i))

    def _after_initial(self, i: int) -> bool:
        before = self.words[i - 1]
        return self.gap(i) == ". " and before.is_capital and len(before.text) <= 2


def _is_filler(word: Word) -> bool:
    return word.is_function or word.key == "answer" or word.text in FILLERS
