"""Text as terms that compare equal when they mean the same: "Twenty-one cats" and "21 cat"."""

import re
from functools import lru_cache
from typing import NamedTuple

import snowballstemmer

from anchorlens.qa.words import ARTICLES, Word, split_words

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_SMALL_RANKS = (
    "zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth "
    "thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ROMAN = "ii iii iv v vi vii viii ix x xi xii xiii xiv xv xvi xvii xviii xix xx"
_VALUES = {
    **{word: n for names in (_SMALL, _SMALL_RANKS) for n, word in enumerate(names.split())},
    **{word: 10 * n for n, word in enumerate(_TENS.split(), 2)},
    **{word[:-1] + "ieth": 10 * n for n, word in enumerate(_TENS.split(), 2)},
    **{word: n for n, word in enumerate(_ROMAN.split(), 2) if len(word) > 1},
    "twice": 2,
}
_SCALES = {"hundred": 1e2, "thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_MONTHS = "january february march april may june july august september october november december"
MONTHS = _MONTHS.split()
_SHORT = {month[:3]: month for month in MONTHS} | {
    "sept": "september", "st": "saint", "mt": "mount", "dr": "doctor", "jr": "junior",
    "jnr": "junior", "ave": "avenue",
    "bce": "bc", "ce": "ad", "km": "kilometer", "kilometre": "kilometer", "metre": "meter",
    "ft": "feet", "foot": "feet", "kg": "kilogram", "lb": "pound", "lbs": "pound",
}  # fmt: skip
_NUMERAL = re.compile(r"(\d{1,15}(?:\.\d+)?)(st|nd|rd|th|[a-z]*)")


class Term(NamedTuple):
    """One word or one number: its compared form, its place, and the word that it starts with."""

    key: str
    start: int
    end: int
    word: Word
    value: float | None = None


@lru_cache(maxsize=2**14)
def to_terms(text: str) -> tuple[Term, ...]:
    """The terms of a text, without articles. The "A" of "vitamin A" is none."""
    terms: list[Term] = []
    words = split_words(text)
    for i, word in enumerate(words):
        is_letter = word.text == "A" and (i > 0 or len(words) == 1)
        if word.key in ARTICLES and not is_letter and len(words) > 1:
            continue
        if (
            word.key == "and"
            and 0 < i < len(words) - 1
            and _is_one_number(words[i - 1], words[i + 1])
        ):
            continue
        for term in _read(text, word):
            if terms and (value := _compound(text, terms[-1], term)) is not None:
                last = terms.pop()
                term = _number(value, last.word)._replace(end=term.end)
            terms.append(term)
    return tuple(terms)


@lru_cache(maxsize=2**16)
def stem(key: str) -> str:
    """A folded word without its ending, so that plurals and tenses match."""
    key = _SHORT.get(key) or (len(key) > 4 and _SHORT.get(key.removesuffix("s"))) or key
    if key in MONTHS or len(key) <= 3:
        return key
    return snowballstemmer.stemmer("english").stemWord(key)


def _is_one_number(before: Word, after: Word) -> bool:
    """Whether an "and" between two words is that of "two hundred and six"."""
    return before.key in _SCALES and after.key in _VALUES


def _read(text: str, word: Word) -> list[Term]:
    if word.key in _VALUES:
        return [_number(_VALUES[word.key], word)]
    if word.key in _SCALES:
        return [_number(_SCALES[word.key], word)]
    if not (numeral := _NUMERAL.fullmatch(word.key)):
        return [Term(stem(word.key), word.start, word.end, word)]
    negative = re.fullmatch(r"[\s(]?[-−]", text[max(word.start - 2, 0) : word.start])
    number = _number(float(numeral[1]) * (-1 if negative else 1), word)
    if numeral[2] in ("", "st", "nd", "rd", "th"):
        return [number]
    if numeral[2] == "s":  # The 1960s are not 1960.
        return [number._replace(key=word.key)]
    return [number, Term(stem(numeral[2]), word.start, word.end, word)]


def _number(value: float, word: Word) -> Term:
    return Term(f"{value:.15g}", word.start, word.end, word, float(value))


def _compound(text: str, last: Term, term: Term) -> float | None:
    """The value of "twenty-one" or "3 million", if the two terms are one number."""
    if last.value is None or term.value is None or not term.word.key.isalpha():
        return None
    if text[last.end : term.start] not in (" ", "-", " and "):
        return None
    if term.word.key in _SCALES:
        below = last.value % term.value
        return last.value - below + below * term.value if below else None
    room = 10 if term.value < 10 else 100
    spelled = last.word.key.isalpha() and last.value >= 20
    return last.value + term.value if spelled and last.value % room == 0 else None


def spell_dates(text: str) -> str:
    """Write 1969-07-20 and 7/20/1969 as 20 july 1969, and 1939-45 as 1939-1945."""
    text = re.sub(r"\b(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)\b", _spell_date, text)
    return re.sub(r"\b(1\d|20)(\d\d)[-–/](\d\d)\b(?![-–/])", r"\1\2-\1\3", text)


def _spell_date(found: re.Match[str]) -> str:
    first, second, third = int(found[1]), int(found[3]), int(found[4])
    if first > 999:
        year, month, day = first, second, third
    elif first == second or max(first, second) > 12:
        year, month, day = third, min(first, second), max(first, second)
    else:
        return found[0]  # 01/02/2024 could be either, so it matches only as written.
    is_date = year > 999 and 1 <= month <= 12 and 1 <= day <= 31
    return f"{day} {MONTHS[month - 1]} {year}" if is_date else found[0]
