"""The words of a question that matter: what it is about, and what it asks about that.

The subject is a question's quoted titles and capitalised names. If it has none, the subject is the
numbers of a calculation, or else its noun phrases. The exact question adds the other content words.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from anchorlens.qa.spans.noun_phrases import noun_phrases
from anchorlens.qa.text.lexicon import NAME_CONNECTORS, SENTENCE_OPENERS, VAGUE_WORDS, VERBS
from anchorlens.qa.text.normalization import Text
from anchorlens.qa.text.questions import parse_question
from anchorlens.qa.text.words import (
    MONTHS,
    WH_WORDS,
    Word,
    find_phrase,
    join_spans,
    overlaps,
    split_words,
)
from anchorlens.tokens.spans import Span

_YEAR = re.compile(r"1\d{3}|20\d\d")
_QUOTED = re.compile(r"""(?<!\w)(?:"+([^"]{1,120})"|“([^“”]{1,120})”|['‘](\S.{0,80}?)['’](?!\w))""")
_PROPER_ADJECTIVE = re.compile(r"US|U\.S\.?|[A-Z][a-z]+(?:ican|ian|ean|oman|ish|ese|pic|fic)")
_NOT_NAMES = frozenset(["tv", "bc", "ad", "cd", "cds", "dvd"])
_RANKING = re.compile(r"\w{3,}est|first|second|third|fourth|last|most|more|least|all|one|\d+\w*")
_NUMBER = re.compile(r"\d+(\.\d+)?")
# "Square root" and "divided" say what is done with numbers. More words than this have a topic.
_MAX_OPERATION_WORDS = 3
# A title has at most this many lower-case words in a row, as "Lord of the Rings" does.
_MAX_CONNECTORS = 2
# The dot after a word this short, such as "Prof.", may be an abbreviation's.
_MAX_ABBREVIATION_LETTERS = 4
# A longer number after a name is a year, and not part of the name as in "Halo 3".
_MAX_SEQUEL_DIGITS = 3


def question_spans(questions: Iterable[str]) -> list[dict[str, list[Span]]]:
    """Find the subject and the exact question words of free-form English questions.

    Args:
        questions: The questions. The options of a multiple-choice question are left out.

    Returns:
        For each question, `subject` and `exact_question` as lists of `(start, end)` spans of
        characters. The subject is what the question names. The exact question adds the words that
        say what is asked about it.

    Example:
        >>> al.qa.question_spans(["What is the capital of Peru?"])
        [{'subject': [(23, 27)], 'exact_question': [(12, 19), (23, 27)]}]
    """
    return list(map(_spans, [questions] if isinstance(questions, str) else questions))


def named_spans(
    question: str, subject: str | Sequence[Span], relation: str | None
) -> tuple[list[Span], list[Span]]:
    """Find a given subject and relation in a question. The subject is empty if it is not there.

    A relation is often put in other words: "place of birth" is asked as "In what city was X
    born?". It is then all the content words outside the subject.
    """
    question = parse_question(question).stem
    relations = find_phrase(question, relation or "")
    if isinstance(subject, str):
        # A title can be any word, even "Who" or "director", so its last occurrence is taken.
        found = find_phrase(question, subject)
        subject = ([span for span in found if not overlaps(span, relations[:1])] or found)[-1:]
    spans = [(start, end) for start, end in subject]
    literal = [span for span in relations if not overlaps(span, spans)]
    rest = [w for w in split_words(question) if _is_content(w) and not overlaps(w.span, spans)]
    return spans, literal[:1] or _join(question, rest)


def _spans(question: str) -> dict[str, list[Span]]:
    stem = parse_question(question).stem
    words = split_words(stem)
    subject = set(_names(Text(stem, words)) or _subject_without_names(words))
    exact = subject | set(filter(_is_content, words)) | _between_names(words, subject)
    return {"subject": _join(stem, subject), "exact_question": _join(stem, exact)}


def _names(question: Text) -> list[Word]:
    """The words of the quoted titles and capitalised names of a question."""
    words = question.words
    if not any(word.has_capital for word in words):
        return []
    quoted = [found.span(found.lastindex or 0) for found in _QUOTED.finditer(question.text)]
    named = {i for i, word in enumerate(words) if overlaps(word.span, quoted)}
    if _capitals_mark_names(words):
        named |= {i for i in range(len(words)) if _is_name(question, i)}
    runs = groupby(range(len(words)), key=lambda i: i in named)
    joining = [i for is_name, run in runs if not is_name for i in _name_parts(question, list(run))]
    return [words[i] for i in sorted(named.union(joining))]


def _capitals_mark_names(words: Sequence[Word]) -> bool:
    """Whether capitals can show which words are names. They cannot if every word has one."""
    return len(words) < 2 or any(word.text.islower() for word in words)


def _is_name(question: Text, i: int) -> bool:
    words, word = question.words, question.words[i]
    if not word.has_capital or word.folded in _NOT_NAMES:
        return False
    if word.text == "I":  # It is a numeral only beside a name. The first word always has a capital.
        beside = [*words[max(i - 1, 1) : i], *words[i + 1 : i + 2]]
        if not any(other.has_capital for other in beside):
            return False
    near = question.words_around(i, i, before=1, after=1)
    if word.folded in MONTHS and any(other.folded[0].isdigit() for other in near):
        return False
    gap = question.gap(i)
    if i == 0 or "?" in gap or ("." in gap and len(words[i - 1].text) > _MAX_ABBREVIATION_LETTERS):
        return word.folded not in SENTENCE_OPENERS and not word.folded.endswith(("ly", "ed"))
    return not ("," in gap and word.folded in WH_WORDS)


def _name_parts(question: Text, run: list[int]) -> list[int]:
    """Of a run of words without capitals, those that belong to the name before or after it."""
    words, first, last = question.words, run[0], run[-1]
    follows_name, precedes_name = (question.gap(i) in (" ", "-") for i in (first, last + 1))
    connects = len(run) <= _MAX_CONNECTORS and all(words[i].folded in NAME_CONNECTORS for i in run)
    if follows_name and precedes_name and connects:
        return run  # Call of Duty
    parts = [last] if precedes_name and _YEAR.fullmatch(words[last].folded) else []
    if follows_name and (question.gap(first) == "-" or _completes(words[first - 1], words[first])):
        parts.append(first)
    return parts


def _completes(name: Word, word: Word) -> bool:
    """Whether a word completes a name, as in "Halo 3" and "Korean war"."""
    if word.folded.isdigit():
        return len(word.folded) <= _MAX_SEQUEL_DIGITS
    is_noun = not (word.is_stopword or word.folded in VERBS or word.folded.endswith("ed"))
    return is_noun and _PROPER_ADJECTIVE.fullmatch(name.text) is not None


def _subject_without_names(words: list[Word]) -> list[Word]:
    """The numbers of a calculation, or else the noun phrases, or else the last content word."""
    phrases = noun_phrases(words)
    if words and words[0].has_capital and _capitals_mark_names(words):
        numbers = [word for word in words if _NUMBER.fullmatch(word.folded)]
        is_year = len(numbers) == 1 and _YEAR.fullmatch(numbers[0].folded)
        n_others = sum(map(_is_content, words)) - len(numbers)
        if numbers and not is_year and n_others <= _MAX_OPERATION_WORDS:
            return numbers  # What is 14 times 15?
        # Nothing here is a title, or it would have capitals, so only the nouns are kept.
        nouns = [w for w in phrases if _is_content(w) and not _RANKING.fullmatch(w.folded)]
        phrases = nouns or phrases
    return phrases or [word for word in words if not word.is_stopword][-1:] or words[-1:]


def _between_names(words: list[Word], subject: set[Word]) -> set[Word]:
    """The few words from one capitalised name to the next, which may be the middle of a title."""
    runs = [list(run) for _, run in groupby(words, key=lambda word: word in subject)]
    between: set[Word] = set()
    for before, run in pairwise(runs[:-1]):
        could_connect = len(run) <= _MAX_CONNECTORS and run[0].folded not in ("or", "by")
        if could_connect and before[-1].has_capital:
            between.update(run)
    return between


def _is_content(word: Word) -> bool:
    return not word.is_stopword and word.folded not in VAGUE_WORDS


def _join(question: str, words: Iterable[Word]) -> list[Span]:
    return join_spans(question, [word.span for word in words])
