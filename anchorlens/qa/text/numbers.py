"""The values of numbers in digits and in words, and one spelling for dates.

A general parser of number words does not serve here. Grading also needs fractions ("two thirds"),
digits before a scale ("2.5 million"), signs, and the offsets of each number in the text.
"""

import re
from collections.abc import Sequence
from functools import lru_cache

from anchorlens.qa.text.words import MONTHS, Word, stem

_CARDINALS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_ORDINALS = (
    "zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth "
    "thirteenth fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_ROMAN = "ii iii iv v vi vii viii ix x xi xii xiii xiv xv xvi xvii xviii xix xx"
_VALUES = {
    **{word: n for names in (_CARDINALS, _ORDINALS) for n, word in enumerate(names.split())},
    **{word: 10 * n for n, word in enumerate(_TENS.split(), 2)},
    **{word[:-1] + "ieth": 10 * n for n, word in enumerate(_TENS.split(), 2)},
    **{word: n for n, word in enumerate(_ROMAN.split(), 2) if len(word) > 1},
    "twice": 2,
    "half": 0.5,
}
_SCALES = {
    "dozen": 12, "hundred": 1e2, "thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12
}  # fmt: skip
_MONEY_SCALES = {"k": 1e3, "m": 1e6, "bn": 1e9}
_DENOMINATORS = {"half": 2, "quarter": 4} | {w: n for n, w in enumerate(_ORDINALS.split()) if n > 2}
_DIGITS = re.compile(r"(\d{1,15}(?:\.\d+)?|\d{1,3}[/⁄]\d{1,3})(?:st|nd|rd|th|([a-z]*))")
#: The hyphen, the dashes and the minus signs, for a character class.
DASHES = r"\-‐‑‒–—−－"
_SIGN = re.compile(
    rf"(?:(?<![\w{DASHES})%°”.,!?])(?<!\w[\"'*])[{DASHES}]|\b(?:minus|negative) )[$£€]?$", re.I
)
_SUBTRACTION = re.compile(rf"(?:[\d)] *[{DASHES}]|\d (?:\w+ )?minus )[$£€]?$")
# Enough characters before a number to hold a subtraction such as "12 apples minus $".
_SIGN_CHARS = 24
_MAY_BE_DATE = re.compile(r"\d[-–—/.]\d")
_LAST_DAY = 31


def read_number(text: str, words: Sequence[Word], i: int) -> tuple[list[Word], int] | None:
    """Read the number that starts at word `i`, if one does.

    Returns:
        The number as one word with its sign and value, followed by any unit that touches its
        digits ("5km"), and the index of the first word after it.
    """
    first = words[i]
    if (parsed := _word_value(first.folded)) is None:
        return None
    value, unit = parsed
    i += 1
    while not unit and i < len(words) and (longer := _extend(text, value, words, i)):
        value, i = longer
    if unit in _MONEY_SCALES and text[first.start - 1 : first.start] in ("$", "£", "€"):
        value, unit = value * _MONEY_SCALES[unit], ""
    start = sign_start(text, first.start)
    if start < first.start:
        value = -value + 0.0  # Adding zero turns -0 into 0.
    is_decade = unit == "s" and value % 10 == 0  # The 1960s are not 1960.
    key = first.folded if is_decade else f"{value:.15g}"
    number = Word(first.text, start, words[i - 1].end, first.folded, key, float(value))
    return ([number] if unit in ("", "s") else [number, first._replace(key=stem(unit))]), i


def sign_start(text: str, start: int) -> int:
    """Where the minus sign of the number at `start` begins, or `start` if it has none."""
    window = max(start - _SIGN_CHARS, 0), start
    sign = _SIGN.search(text, *window)
    return sign.start() if sign and not _SUBTRACTION.search(text, *window) else start


@lru_cache(maxsize=2**16)
def _word_value(folded: str) -> tuple[float, str] | None:
    """The value of one word and the letters that follow its digits, if it is a number."""
    if (value := _VALUES.get(folded, _SCALES.get(folded))) is not None:
        return value, ""
    if not (found := _DIGITS.fullmatch(folded)):
        return None
    top, *bottom = map(float, re.split("[/⁄]", found[1]))
    if bottom and (not bottom[0] or top % bottom[0] == 0):  # "4/4" and "20/20" are not 1.
        return None
    return top / bottom[0] if bottom else top, found[2] or ""


def _extend(text: str, value: float, words: Sequence[Word], i: int) -> tuple[float, int] | None:
    """If a number goes on with word `i`, its new value and the index of the next word to read."""
    if text[words[i - 1].end : words[i].start] not in (" ", "-", "\xa0", ""):
        return None
    previous, word, *later = (w.folded for w in words[i - 1 : i + 3])
    if [word, *later] == ["and", "a", "half"]:
        return value + 0.5, i + 3
    if word == "a" and value == 0.5 and later and later[0] in _SCALES:  # half a million
        return value * _SCALES[later[0]], i + 2
    if word == "and" and previous in _SCALES and later and later[0] in _VALUES:  # hundred and six
        return value + _VALUES[later[0]], i + 2
    if word in _SCALES:  # In "two thousand three hundred", only the three is multiplied.
        below = value % _SCALES[word]
        return (value - below + below * _SCALES[word], i + 1) if below else None
    denominator = _DENOMINATORS.get(word if value == 1 else word[:-1], 0)
    is_cardinal = previous.isalpha() and previous not in _DENOMINATORS and previous != "first"
    if is_cardinal and value < denominator:  # two thirds
        return value / denominator, i + 1
    if (parsed := _word_value(word)) is None:
        return None
    added = parsed[0]
    if re.search("[/⁄]", word):  # 2 1/2
        fits = previous.isdigit() and added < 1
    else:  # twenty-one
        has_room = value >= 20 and value % (10 if added < 10 else 100) == 0
        fits = previous.isalpha() and word.isalpha() and has_room and added >= 1
    return (value + added, i + 1) if fits else None


def is_day(word: Word) -> bool:
    """Whether a word is a number that could be a day of a month."""
    return bool(word.value and word.value <= _LAST_DAY)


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
        return found[0]  # 01/02/2024 could be either, so it is left as written.
    is_date = year > 999 and 1 <= month <= 12 and 1 <= day <= _LAST_DAY
    return f"{day} {MONTHS[month - 1]} {year}" if is_date else found[0]
