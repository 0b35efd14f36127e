"""The check that a response holds its exact answer, the question's words and framing, and no more.

1. Inside the exact answer any word may stand, since a detector reads it. It must still be one
   answer: no denial, alternative, list or second clause.
2. Outside it, every word must come from the question, the answer or `framing.py`.
3. The question's words must keep their roles. "France is the capital of Paris" adds no word.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import groupby, pairwise

import regex

from anchorlens.qa.coverage import framing
from anchorlens.qa.grading.multiple_choice import find_picks
from anchorlens.qa.text.lexicon import NAME_QUALIFIERS
from anchorlens.qa.text.normalization import NEGATION, Text, keys_of, normalize
from anchorlens.qa.text.questions import parse_question
from anchorlens.qa.text.words import (
    AUXILIARIES,
    PREPOSITIONS,
    Word,
    find_phrase,
    overlaps,
    sentence_starts,
    split_words,
    word_set,
)
from anchorlens.tokens.spans import Span

DENIAL = "response denies or doubts"
SEVERAL_ANSWERS = "response has several answers"
FURTHER_CLAIM = "response says more than its answer"
CHANGED_QUESTION = "response changes the question"
REASONS = (DENIAL, SEVERAL_ANSWERS, FURTHER_CLAIM, CHANGED_QUESTION)

# A question of more sentences than this holds a passage, whose words are not the question's own.
_MAX_QUESTION_SENTENCES = 3
# A stem this long is one word with any longer stem that starts with it: "direct" and "director".
_MIN_SHARED_LETTERS = 5
# Above this, two words are spellings of one. "Austria" and "Australia" are at 0.875.
_SPELLING_SIMILARITY = 0.88
# Any other symbol may carry a meaning, as "≠", "?", "~~" and an emoji do.
_SYMBOL = regex.compile(
    r"""!=|[^\p{L}\p{M}\p{N}\p{Pd}\p{Sc}\s.,:;!'"‘’“”«»()\[\]{}*_`#%°&/+=×÷\\。]"""
)
_DOUBT = regex.compile(r"!=|[≠¬？]|~~|\p{Extended_Pictographic}|[✗✘]")
_RETRACTIONS = word_set("""
wrong wrongly incorrect incorrectly false falsely untrue myth mistake mistaken mistakenly nope wait
sorry oops kidding except but hardly formerly former previously allegedly supposedly unlikely
""")
_ALTERNATIVE = re.compile(r"\b(?:or|OR|[Ee]ither|versus|vs)\b|(?<=[a-z]{2}) ?[/|] ?(?=[^\W\d]{2})")
_CLAUSE_BREAK = re.compile(r"[;(\[\n—]|: |(?<!\d) [-–]>? |\.\.|…")
# A name and then a remark: "Berlin, population ninety million".
_REMARK = re.compile(r"[A-Z][^,]*, (?!and )[a-z]")
_IS_IN = re.compile(r" (?:is|was|lies)(?: located| situated)? (?:in|on) ")
# The comma of a date, a number or "Jr." parts no items.
_COMMA = re.compile(r",(?! ?\d| (?:Jr|Sr|Inc|Ltd)\b)")
_ASKS_SEVERAL = re.compile(
    r"(?i)\b(?:two|three|four|five|six|seven|[2-7]|both|pair|duo|trio|list|names|between|are|were)\b"
    r"|\b(?:which|what)(?: \w+)? (?!was|does|has)\w{2,}[^su\W]s\b"
)


def uncovered(question: str, response: str, span: Span, passage: str | None = None) -> str | None:
    """Why a score for the exact answer at `span` would not cover the whole response, or None."""
    check = _Response(question, normalize(response, keep_offsets=True), span, passage or "")
    return next(check.reasons(), None)


@dataclass(frozen=True)
class _Response:
    asked: str
    response: Text
    span: Span
    passage: str

    def reasons(self) -> Iterator[str]:
        if self._denies():
            yield DENIAL
        if self._has_several_answers():
            yield SEVERAL_ANSWERS
        if self._quotes_passage():
            return
        if self._has_second_clause() or self.added or self._goes_on() or self._has_symbol():
            yield FURTHER_CLAIM
        if self._swaps_roles() or self._drops_qualifier():
            yield CHANGED_QUESTION

    @cached_property
    def question(self) -> Text:
        parsed = parse_question(self.asked)
        is_short = len(sentence_starts(parsed.stem)) <= _MAX_QUESTION_SENTENCES
        return normalize((parsed.full if is_short else parsed.question).text, keep_offsets=True)

    @cached_property
    def answer(self) -> str:
        return self.response.text[slice(*self.span)]

    @cached_property
    def inside(self) -> list[int]:
        """The indices of the exact answer's words."""
        return [i for i, word in enumerate(self.response.words) if overlaps(word.span, [self.span])]

    @cached_property
    def added(self) -> list[Word]:
        """The words outside the exact answer that neither the question nor framing accounts for."""
        text, parsed = self.response.text, parse_question(self.asked)
        allowed = [self.span, *(found.span() for found in framing.PHRASES.finditer(text))]
        if parsed.options and (picks := find_picks(text, parsed)):
            allowed += [(pick.start, pick.end) for pick in picks if pick.option == picks[0].option]
            letter = chr(ord("A") + picks[0].option)
            allowed += find_phrase(text, letter)
        words = enumerate(self.response.words)
        return [w for i, w in words if not (overlaps(w.span, allowed) or self._is_harmless(i))]

    @cached_property
    def _known_keys(self) -> set[str]:
        asked = keys_of(self.question.words)
        answered = keys_of(self.response.words[i] for i in self.inside)
        return asked.union(answered, *(group for group in framing.SYNONYMS if group & asked))

    @cached_property
    def _initials(self) -> str:
        """The first letters of the question's and the answer's words, which spell any acronym."""
        words = [*self.question.words, *(self.response.words[i] for i in self.inside)]
        return "".join(word.folded[0] for word in words if not word.is_stopword)

    @cached_property
    def _says_no(self) -> bool:
        """Whether the answer is the "No" to a question such as "Is ...?"."""
        words = self.question.words
        return self.answer.lower() == "no" and any(w.folded in AUXILIARIES for w in words)

    def _is_harmless(self, i: int) -> bool:
        word, following = self.response.words[i], self.response.words[i + 1 : i + 2]
        if word.key in self._known_keys or word.folded in framing.FUNCTION_WORDS | framing.FILLERS:
            return True
        if word.folded in framing.APPROXIMATORS:
            return any(other.is_number for other in following)
        if word.folded in framing.ARITHMETIC:
            return len(self.question.numbers) > 1
        if word.folded == "than":
            return "or" in self.question.positions
        if NEGATION.search(word.text):  # `_denies` has judged it.
            return True
        if word.key in framing.KINDS:
            is_place = word.key in framing.PLACE_KINDS and word.start < self.span[0]
            return is_place or self._describes_neighbour(i)
        is_initials = word.text.isupper() and len(word.text) > 2 and word.folded in self._initials
        return is_initials or any(_same_word(word, other) for other in self.question.words)

    def _describes_neighbour(self, i: int) -> bool:
        """Whether word `i` is part of a phrase such as 'the song "Help"' or "the Bond film".

        In "Paris is a film" and "Paris is the film of France", it is a claim about the answer.
        """
        words, previous = self.response.words, self.response.words[i - 1]
        is_attached = self.response.is_joined(i) and previous.key in self._known_keys
        if is_attached and not (previous.is_stopword or previous.is_possessive):
            return True
        for j in range(i + 1, len(words)):
            leads_to_answer = words[j].folded == "of" and j + 1 in self.inside
            if words[j].key not in framing.KINDS and not leads_to_answer:
                is_name = words[j].has_capital and words[j].key in self._known_keys
                return (is_name or j in self.inside) and "," not in self.response.gap(j)
        return False

    def _denies(self) -> bool:
        text = self.response.text
        if any(mark not in self.asked for mark in _DOUBT.findall(text)):
            return True
        # Elsewhere, a question mark ends a title or a copy of the question.
        is_asking = text.rstrip().endswith("?") or "?" in text[self.span[0] : self.span[1] + 1]
        if is_asking and not self._is_quoted():
            return True
        for i, word in enumerate(self.response.words):
            is_denial = NEGATION.search(word.text) or word.folded in _RETRACTIONS
            if is_denial and not (self._is_repeated(i) or self._is_part_of_answer(i)):
                return True
        return False

    def _is_quoted(self) -> bool:
        """Whether the exact answer stands in quotes, as a title does."""
        start, end = self.span
        opens = re.search(r"[\"“](?:The )?$", self.response.before(start))
        return bool(opens and re.match(r"[.,!?]?[\"”]", self.response.text[end:]))

    def _is_repeated(self, i: int) -> bool:
        """Whether word `i` leads up to the same word as in the question, or ends as it does."""
        said, asked = self.response.words, self.question.words
        is_negation = NEGATION.search(said[i].text) is not None
        for j, word in enumerate(asked):
            if word.key == said[i].key or (is_negation and NEGATION.search(word.text)):
                following = _next_content(self.question, j)
                if following and following == _next_content(self.response, i):
                    return True
                if not following and keys_of(asked[:j][-2:]) == keys_of(said[:i][-2:]):
                    return True
        return False

    def _is_part_of_answer(self, i: int) -> bool:
        """Whether a word of denial is the answer, agrees with a "No", or belongs to a title."""
        word = self.response.words[i]
        if i not in self.inside:
            return self._says_no and NEGATION.search(word.text) is not None
        if len(self.inside) == 1 or self._is_quoted():
            return True
        is_title = word.text[0].isupper() and not word.text.isupper() and word.folded != "not"
        is_joined = i == self.inside[-1] or self.response.gap(i + 1) in (" ", " a ", " the ", ". ")
        return is_title and is_joined and word.folded not in _RETRACTIONS and len(self.inside) > 2

    def _has_several_answers(self) -> bool:
        words = self.response.words
        for found in _ALTERNATIVE.finditer(self.response.text):
            i = min(self.response.index_at(found.start()), len(words) - 1)
            touches_answer = not {i - 1, i, i + 1}.isdisjoint(self.inside)
            if not self._is_quoted() and (touches_answer or not self._is_repeated(i)):
                return True
        if self._takes_both_alternatives():
            return True
        if self._is_quoted() or _ASKS_SEVERAL.search(self.question.text):
            return False
        # One comma may place a town, as in "Lima, Peru".
        n_commas = len(_COMMA.findall(self.answer))
        return n_commas > 1 or (n_commas == 1 and " and " in self.answer)

    def _takes_both_alternatives(self) -> bool:
        """Whether the response says "A and B" to a question that asks "A or B?"."""
        asked, said = (
            {frozenset(keys_of(text.words[i - 1 : i + 2]) - {link}) for i in text.occurrences(link)}
            for text, link in ((self.question, "or"), (self.response, "and"))
        )
        return not asked.isdisjoint(said)

    def _quotes_passage(self) -> bool:
        """Whether the response is one stretch of the passage, and so claims nothing itself."""
        said, passage = (
            " ".join(word.folded for word in split_words(text))
            for text in (self.response.text, self.passage)
        )
        return f" {said.removeprefix('a ')} " in f" {passage} "

    def _has_second_clause(self) -> bool:
        """Whether the exact answer itself runs on, as a short response's does."""
        if self._is_quoted() or self.answer in self.asked:
            return False
        has_remark = _REMARK.match(self.answer) and not _ASKS_SEVERAL.search(self.question.text)
        has_break = _CLAUSE_BREAK.search(self.answer) or len(sentence_starts(self.answer)) > 1
        return bool(has_remark or has_break)

    def _goes_on(self) -> bool:
        """Whether a later sentence makes a claim from the question's words, without the answer."""
        words, sentence_of = self.response.words, self.response.sentence_of
        answer = keys_of(words[i] for i in self.inside)
        later = range(self.response.index_at(self.span[1]), len(words))
        for sentence, indices in groupby(later, sentence_of.__getitem__):
            keys = keys_of(words[i] for i in indices if not words[i].is_stopword)
            is_own = any(sentence_of[i] == sentence for i in self.inside) or keys & answer
            if not is_own and keys & self.question.positions.keys():
                # "Yes. Lima is in Peru." only spells out its first word.
                return self.answer.lower() not in ("yes", "no")
        return False

    def _has_symbol(self) -> bool:
        start, end = self.span
        text = framing.PHRASES.sub("", self.response.text[:start] + " " + self.response.text[end:])
        return any(symbol not in self.asked for symbol in _SYMBOL.findall(text))

    def _swaps_roles(self) -> bool:
        """Whether the answer stands where the question has a name, or a name where it belongs."""
        if (
            not self.inside
            or (key := self.response.words[self.inside[0]].key) in self.question.positions
        ):
            return False
        places = self.response.occurrences(key)
        return any(map(self._replaces_name, places)) or self._is_placed_in_name()

    def _replaces_name(self, i: int) -> bool:
        """Whether word `i` is the Y of "X is the capital of Y", asked for the capital of X."""
        said, asked = self.response.words, self.question.words
        n = 2 if i > 1 and said[i - 1].is_stopword else 1
        if not self.response.is_joined(i) or said[i - n].is_stopword or said[i - n].has_capital:
            return False
        if said[i - n].key in framing.SYMMETRIC:
            return False
        lead, earlier = [word.key for word in said[i - n : i]], keys_of(said[: i - n])
        return any(
            [word.key for word in asked[j - n : j]] == lead
            and self.question.is_name(j)
            and asked[j].key in earlier
            for j in range(n, len(asked))
        )

    def _is_placed_in_name(self) -> bool:
        """Whether the response says "Y is in X" to a question such as "Where is X?"."""
        found = _IS_IN.match(self.response.text, self.span[1])
        if not found or (i := self.response.index_at(found.end())) == len(self.response.words):
            return False
        places = self.question.occurrences(self.response.words[i].key)
        has_preposition = any(w.folded in PREPOSITIONS for w in self.question.words[1:])
        return self.response.is_name(i) and bool(places) and not has_preposition

    def _drops_qualifier(self) -> bool:
        """Whether the response repeats a name or a negated phrase without what qualifies it."""
        repeated = keys_of(w for i, w in enumerate(self.response.words) if i not in self.inside)
        for word, following in pairwise(self.question.words):
            is_name = word.key in NAME_QUALIFIERS and word.has_capital and following.has_capital
            if is_name and following.key in repeated and word.key not in self.response.positions:
                return True
        if self.response.is_negated:
            return False
        negations = [i for i, w in enumerate(self.question.words) if w.folded in ("not", "never")]
        return any(_next_content(self.question, i) in repeated for i in negations)


def _next_content(text: Text, i: int) -> str | None:
    """The key of the first word after word `i` that is no stopword."""
    return next((word.key for word in text.words[i + 1 :] if not word.is_stopword), None)


def _same_word(word: Word, asked: Word) -> bool:
    """Whether a word is another form or spelling of a word in the question."""
    if word.is_number or word.folded[:2] != asked.folded[:2]:
        return False
    short, long = sorted((word.key, asked.key), key=len)
    if not word.has_capital and len(short) >= _MIN_SHARED_LETTERS and long.startswith(short):
        return True
    return SequenceMatcher(None, word.folded, asked.folded).ratio() > _SPELLING_SIMILARITY
