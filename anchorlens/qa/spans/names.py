"""The names and titles that a question shows by its capitals and quotes."""

import re
from itertools import groupby

from anchorlens.qa.text.lexicon import CONNECTORS, OPENERS, VERBS
from anchorlens.qa.text.terms import MONTHS
from anchorlens.qa.text.words import ASKING, Word, touches

YEAR = re.compile(r"1\d{3}|20\d\d")
_QUOTED = re.compile(r"""(?<!\w)(?:"+([^"]{1,120})"|“([^“”]{1,120})”|['‘](\S.{0,80}?)['’](?!\w))""")
_ADJECTIVE = re.compile(r"US|U\.S\.?|[A-Z][a-z]+(?:ican|ian|ean|oman|ish|ese|pic|fic)")
_NOT_NAMES = frozenset(["tv", "bc", "ad", "cd", "cds", "dvd"])


def is_cased(words: list[Word]) -> bool:
    """Whether capitals can mark names. They cannot where every word has one."""
    return len(words) < 2 or any(word.text.islower() for word in words)


def names(question: str, words: list[Word]) -> list[Word]:
    """The words of the quoted titles and capitalised names of a question."""
    if not any(word.is_capital for word in words):
        return []
    quoted = [found.span(found.lastindex or 0) for found in _QUOTED.finditer(question)]
    cased = is_cased(words)
    marks = [
        touches(word, quoted) or (cased and _is_name(question, words, i))
        for i, word in enumerate(words)
    ]
    gaps = [
        list(run) for marked, run in groupby(range(len(words)), marks.__getitem__) if not marked
    ]
    for i in [i for gap in gaps for i in _belonging(question, words, gap)]:
        marks[i] = True
    return [word for word, mark in zip(words, marks, strict=True) if mark]


def _is_name(question: str, words: list[Word], i: int) -> bool:
    word = words[i]
    if (
        not word.is_capital
        or word.key in _NOT_NAMES
        or (word.text == "I" and _is_pronoun(words, i))
    ):
        return False
    if word.key in MONTHS and any(w.key[0].isdigit() for w in words[max(i - 1, 0) : i + 2]):
        return False
    gap = _gap(question, words, i)
    if i == 0 or "?" in gap or ("." in gap and len(words[i - 1].text) > 4):
        return word.key not in OPENERS and not word.key.endswith(("ly", "ed"))
    return not ("," in gap and word.key in ASKING)


def _is_pronoun(words: list[Word], i: int) -> bool:
    return not any(w.is_capital for w in words[max(i - 1, 1) : i] + words[i + 1 : i + 2])


def _gap(question: str, words: list[Word], i: int) -> str:
    return question[words[i - 1].end : words[i].start] if i else ""


def _belonging(question: str, words: list[Word], gap: list[int]) -> list[int]:
    """Of a run of words without capitals, those that belong to the name before or after it."""
    first, last = gap[0], gap[-1]
    follows = _gap(question, words, first) in (" ", "-")
    precedes = last + 1 < len(words) and _gap(question, words, last + 1) in (" ", "-")
    if follows and precedes and len(gap) <= 2 and all(words[i].key in CONNECTORS for i in gap):
        return gap  # Call of Duty
    found = [last] if precedes and YEAR.fullmatch(words[last].key) else []
    if follows and (
        _gap(question, words, first) == "-" or _continues(words[first - 1], words[first])
    ):
        found.append(first)
    return found


def _continues(name: Word, word: Word) -> bool:
    """Whether a word completes a name, as in "Halo 3" and "Korean war"."""
    if word.key.isdigit():
        return len(word.key) < 4
    is_noun = not word.is_function and word.key not in VERBS and not word.key.endswith("ed")
    return is_noun and _ADJECTIVE.fullmatch(name.text) is not None
