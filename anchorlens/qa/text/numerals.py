"""The values of numbers in digits and in words, with their signs and fractions."""

import re
from collections.abc import Sequence
from functools import lru_cache

from anchorlens.qa.text.words import Word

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
    "half": 0.5,
}
_SCALES = {
    "dozen": 12, "hundred": 1e2, "thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12
}  # fmt: skip
_PARTS = {"half": 2, "quarter": 4} | {w: n for n, w in enumerate(_SMALL_RANKS.split()) if n > 2}
_DIGITS = re.compile(r"(\d{1,15}(?:\.\d+)?|\d{1,3}[/⁄]\d{1,3})(?:st|nd|rd|th|([a-z]*))")
#: The hyphen, the dashes and the minus signs, for a character class.
DASHES = r"\-‐‑‒–—−－"
_SIGN = re.compile(
    rf"(?:(?<![\w{DASHES})%°”.,!?])(?<!\w[\"'*])[{DASHES}]|\b(?:minus|negative) )[$£€]?$", re.I
)
_SUBTRACTS = re.compile(rf"(?:[\d)] *[{DASHES}]|\d (?:\w+ )?minus )[$£€]?$")


@lru_cache(maxsize=2**16)
def read_number(key: str) -> tuple[float, str] | None:
    """The value of a folded word and the letters that follow its digits, if it is a number."""
    if (value := _VALUES.get(key, _SCALES.get(key))) is not None:
        return value, ""
    if not (found := _DIGITS.fullmatch(key)):
        return None
    top, *bottom = map(float, re.split("[/⁄]", found[1]))
    if bottom and (not bottom[0] or top % bottom[0] == 0):  # "4/4" and "20/20" are not 1.
        return None
    return top / bottom[0] if bottom else top, found[2] or ""


def sign_start(text: str, start: int) -> int:
    """Where the minus sign of the number at `start` begins, or `start` if it has none."""
    reach = max(start - 24, 0)
    found = _SIGN.search(text, reach, start)
    return found.start() if found and not _SUBTRACTS.search(text, reach, start) else start


def extend(text: str, value: float, words: Sequence[Word], i: int) -> tuple[float, int] | None:
    """The value of a number that goes on with word `i`, and how many more words that takes.

    This joins "twenty-one", "3 million", "two hundred and six", "two thirds" and "2 1/2".
    """
    last, word = words[i - 1], words[i]
    if text[last.end : word.start] not in (" ", "-", "\xa0", ""):
        return None
    keys = [w.key for w in words[i : i + 3]]
    is_spelled = last.key.isalpha()
    if keys == ["and", "a", "half"]:
        return value + 0.5, 3
    if keys[0] == "a" and value == 0.5 and keys[1:] and keys[1] in _SCALES:
        return value * _SCALES[keys[1]], 2
    if keys[0] == "and" and last.key in _SCALES and keys[1:] and keys[1] in _VALUES:
        return value + _VALUES[keys[1]], 2
    if word.key in _SCALES:
        below = value % _SCALES[word.key]
        return (value - below + below * _SCALES[word.key], 1) if below else None
    part = _PARTS.get(word.key if value == 1 else word.key[:-1], 0)
    if is_spelled and value < part and last.key not in _PARTS and last.key != "first":
        return value / part, 1
    if (number := read_number(word.key)) is None:
        return None
    if re.search("[/⁄]", word.key):
        return (value + number[0], 1) if last.key.isdigit() and number[0] < 1 else None
    fits = value >= 20 and value % (10 if number[0] < 10 else 100) == 0 and number[0] >= 1
    return (value + number[0], 1) if is_spelled and word.key.isalpha() and fits else None
