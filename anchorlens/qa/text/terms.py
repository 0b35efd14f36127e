"""Text as terms that compare equal when they mean the same: "Twenty-one cats" and "21 cat"."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import snowballstemmer

from anchorlens.qa.text.numerals import extend, read_number, sign_start
from anchorlens.qa.text.words import ARTICLES, BE, Word, split_words

_MONTHS = "january february march april may june july august september october november december"
MONTHS = _MONTHS.split()
_SHORT = {month[:3]: month for month in MONTHS} | {
    "sept": "september", "st": "saint", "mt": "mount", "dr": "doctor", "jr": "junior",
    "jnr": "junior", "ltd": "limited", "ave": "avenue",
    "bce": "bc", "ce": "ad", "km": "kilometer", "kilometre": "kilometer", "metre": "meter",
    "ft": "feet", "foot": "feet", "kg": "kilogram", "lb": "pound", "lbs": "pound",
    "ml": "milliliter", "mg": "milligram", "mm": "millimeter",
    "hr": "hour", "hrs": "hour", "yr": "year", "yrs": "year", "cm": "centimeter",
    "centimetre": "centimeter", "litre": "liter", "colour": "color", "centre": "center",
    "grey": "gray", "vapour": "vapor", "sulphur": "sulfur", "aluminium": "aluminum",
    "northwestern": "northwest", "northeastern": "northeast", "southwestern": "southwest",
    "southeastern": "southeast",
}  # fmt: skip
_MONEY_SCALES = {"k": 1e3, "m": 1e6, "bn": 1e9}
_MAY_BE_DATE = re.compile(r"\d[-–—/.]\d")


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
    i = 0
    while i < len(words):
        word, i = words[i], i + 1
        if (number := read_number(word.key)) is None:
            if word.key not in ARTICLES or len(words) == 1 or _is_letter(text, words, i - 1):
                terms.append(Term(stem(word.key), word.start, word.end, word))
            continue
        value, suffix = number
        while not suffix and i < len(words) and (longer := extend(text, value, words, i)):
            value, i = longer[0], i + longer[1]
        if suffix in _MONEY_SCALES and text[word.start - 1 : word.start] in ("$", "£", "€"):
            value, suffix = value * _MONEY_SCALES[suffix], ""
        start = sign_start(text, word.start)
        if start < word.start:
            value = -value + 0.0
            while terms and terms[-1].start >= start:  # The word "minus" is part of the number.
                terms.pop()
        is_decade = suffix == "s" and value % 10 == 0  # The 1960s are not 1960.
        key = word.key if is_decade else f"{value:.15g}"
        terms.append(Term(key, start, words[i - 1].end, word, float(value)))
        if suffix not in ("", "s"):
            terms.append(Term(stem(suffix), word.start, word.end, word))
    return tuple(terms)


def numbers_of(terms: Iterable[Term]) -> list[str]:
    """The keys of the terms that are numbers."""
    return [term.key for term in terms if term.value is not None]


def is_year(term: Term) -> bool:
    """Whether a term is a number that could be a year."""
    return term.value is not None and 100 < term.value < 2200 and term.word.text.isdigit()


def same_kind(one: Term, other: Term) -> bool:
    """Whether two terms are both names, both years or both other numbers."""
    if one.value is not None or other.value is not None:
        return None not in (one.value, other.value) and is_year(one) == is_year(other)
    return one.word.is_capital and other.word.is_capital


def _is_letter(text: str, words: list[Word], i: int) -> bool:
    """Whether a capital "A" is a letter. Only where it opens the text can it be an article."""
    word = words[i]
    return word.text == "A" and (i > 0 or text[word.end] in ".)," or words[1].key in BE)


@lru_cache(maxsize=2**16)
def stem(key: str) -> str:
    """A folded word without its ending, so that plurals and tenses match."""
    key = _SHORT.get(key) or (len(key) > 4 and _SHORT.get(key.removesuffix("s"))) or key
    if key in MONTHS or len(key) <= 3:
        return key
    return snowballstemmer.stemmer("english").stemWord(key)


def spell_dates(text: str) -> str:
    """Write 1969-07-20 and 7/20/1969 as 20 july 1969, and 1939-45 as 1939-1945."""
    if not _MAY_BE_DATE.search(text):
        return text
    text = re.sub(r"\b(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)\b", _spell_date, text)
    return re.sub(r"\b(1\d|20)(\d\d)[-–—/](\d\d)\b(?![-–/])", r"\1\2-\1\3", text)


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
