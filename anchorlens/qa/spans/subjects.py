"""The words of a question that matter: what it is about, and what it asks about that."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from anchorlens.qa.spans.names import YEAR, is_cased, names
from anchorlens.qa.spans.nouns import noun_phrases
from anchorlens.qa.text.lexicon import VAGUE
from anchorlens.qa.text.question_parts import split_question
from anchorlens.qa.text.words import Word, find_phrase, join_spans, split_words, touches
from anchorlens.tokens.tokenizing import Span

_RANKS = re.compile(r"\w{3,}est|first|second|third|fourth|last|most|more|least|all|one|\d+\w*")
_NUMBER = re.compile(r"\d+(\.\d+)?")
# "Square root" and "divided" say what is done with numbers. More words than this have a topic.
_OPERATION_WORDS = 3


def question_spans(questions: Iterable[str]) -> list[dict[str, list[Span]]]:
    """Find the subject and the exact question words of free-form English questions.

    Returns:
        For each question, `subject` and `exact_question` as lists of `(start, end)` spans of
        characters. The subject is what the question names; the exact question adds the words that
        say what is asked about it. The options of a multiple-choice question are in neither.
    """
    return [
        _spans(question) for question in ([questions] if isinstance(questions, str) else questions)
    ]


def _spans(question: str) -> dict[str, list[Span]]:
    question = split_question(question).stem
    words = split_words(question)
    subject = set(names(question, words) or _unnamed(question, words))
    exact = subject | set(filter(_is_telling, words)) | _between(words, subject)
    return {"subject": _join(question, subject), "exact_question": _join(question, exact)}


def _unnamed(question: str, words: list[Word]) -> list[Word]:
    """The subject of a question that shows no names."""
    phrases = noun_phrases(words)
    if words and words[0].is_capital and is_cased(words):
        if operands := _operands(words):
            return operands
        # Nothing here is a title, or it would have capitals, so only the nouns are kept.
        phrases = [w for w in phrases if _is_telling(w) and not _RANKS.fullmatch(w.key)] or phrases
    return phrases or [word for word in words if not word.is_function][-1:] or words[-1:]


def _operands(words: list[Word]) -> list[Word]:
    """The numbers of a question that has little else, such as "What is 14 times 15?"."""
    numbers = [word for word in words if _NUMBER.fullmatch(word.key)]
    others = sum(map(_is_telling, words)) - len(numbers)
    is_dated = len(numbers) == 1 and YEAR.fullmatch(numbers[0].key)
    return numbers if others <= _OPERATION_WORDS and not is_dated else []


def _between(words: list[Word], subject: set[Word]) -> set[Word]:
    """Small words from one capitalised name to the next, which may be the middle of one title."""
    runs = [list(run) for _, run in groupby(words, subject.__contains__)]
    return {
        word
        for before, run in pairwise(runs[:-1])
        if before[-1].is_capital and len(run) <= 2 and run[0].key not in ("or", "by")
        for word in run
    }


def _is_telling(word: Word) -> bool:
    return not word.is_function and word.key not in VAGUE


def _join(question: str, words: Iterable[Word]) -> list[Span]:
    return join_spans(question, [(word.start, word.end) for word in words])


def named_spans(
    question: str, subject: str | Sequence[Span], relation: str | None
) -> tuple[list[Span], list[Span]]:
    """Find a given subject and relation in a question. The subject is empty if it is not there.

    A relation is often put in other words: "place of birth" is asked as "In what city was X
    born?". It is then all the telling words outside the subject.
    """
    question = split_question(question).stem
    asking = find_phrase(question, relation or "")
    if isinstance(subject, str):
        # A title can be any word, even "Who" or "director", and the question's frame comes first.
        places = find_phrase(question, subject)
        apart = [place for place in places if not asking or not _overlap(place, asking[0])]
        subject = (apart or places)[-1:]
    spans = [(start, end) for start, end in subject]
    literal = [place for place in asking if not any(_overlap(place, span) for span in spans)]
    rest = [
        word for word in split_words(question) if _is_telling(word) and not touches(word, spans)
    ]
    return spans, literal[:1] or _join(question, rest)


def _overlap(one: Span, other: Span) -> bool:
    return one[0] < other[1] and other[0] < one[1]
