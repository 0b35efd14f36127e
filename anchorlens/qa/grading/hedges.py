"""Answers that a response offers only as one of several guesses."""

import re
from collections.abc import Container
from difflib import SequenceMatcher

from anchorlens.qa.text.phrases import REACH, Phrase
from anchorlens.qa.text.terms import same_kind
from anchorlens.qa.text.words import Span

_GUESS = r"(?:maybe|perhaps|possibly|probably)"
_GUESSES = re.compile(rf"(?i)\b(?:either|{_GUESS}|(?:could|might|may) be)\b")
_OR = (
    rf"(?:[,.]? \(?or\b,?(?: (?:else|{_GUESS}|it (?:could|might|may) be|it is)\b)?|, {_GUESS}| ?/)"
)
_OR_AFTER = re.compile(rf"(?i)[\"”'*%]*{_OR} ?(?:(?:in|on|at|by|the|an?) )*[\"“'*$]*")
_OR_BEFORE = re.compile(_OR_AFTER.pattern + "$")
_LIST_AFTER = re.compile(r"(?:,(?: [\w-]+){1,3}?){1,4},? or ")
_RENAMES = re.compile(r"(?i)\b(?:known as|called|referred to|termed|named|spell?(?:ed|t))\b")


def is_hedged(said: Phrase, span: Span, asked: Phrase, golds: Container[str]) -> bool:
    """Whether it is one of several guesses. A second name for the gold answer is no guess."""
    start, end = span
    first, last = said.index(start), said.index(end) - 1
    if first > last or "either" in asked.places:  # "Name either star" invites two names.
        return False
    is_number = said.terms[first].value is not None
    unit = said.beside(last, +1) if said.terms[last].value is not None else None
    pairs = [
        (first if is_number else last, said.index(found.end()))
        for position in {end, unit.end if unit else end}
        for pattern in (_OR_AFTER, _LIST_AFTER)
        if (found := pattern.match(said.text, position, position + REACH))
    ]
    if found := _OR_BEFORE.search(said.before(start)):
        other = said.index(start - len(found[0])) - 1
        has_unit = other > 0 and said.terms[other].value is None and is_number
        pairs.append((first, other - (has_unit and said.terms[other - 1].value is not None)))
    return any(
        _is_rival(said, ours, other, asked)
        for ours, other in pairs
        if 0 <= other < len(said.terms) and said.terms[other].key not in golds
    )


def _is_rival(said: Phrase, i: int, j: int, asked: Phrase) -> bool:
    ours, other = said.terms[i], said.terms[j]
    left, right = sorted((i, j))
    lead = said.before(said.terms[left].start).rpartition(". ")[2]
    link = said.text[said.terms[left].end : said.terms[right].start]
    if other.word.is_function or _RENAMES.search(lead):
        return False
    if ours.value is not None and other.value is not None:
        return (link.strip(" $£€") == "or" or same_kind(ours, other)) and _same_unit(
            said, left, right
        )
    if _GUESSES.search(lead + link):
        return True
    if "(" in link and SequenceMatcher(None, ours.key, other.key).ratio() > 0.75:  # Ghent (or Gent)
        return False
    # Among other words, "a handbag or purse" is more often one thing than two.
    near = said.terms[max(left - 6, 0) : left] + said.terms[right + 1 : right + 4]
    extra = [term for term in near if asked.lacks(term) and not term.word.is_function]
    if same_kind(ours, other):
        is_acronym = ours.word.text.isupper() != other.word.text.isupper()
        return not is_acronym and all(t.word.is_capital for t in extra)
    return not extra and link.strip() not in (", or", ", or the")


def _same_unit(said: Phrase, left: int, right: int) -> bool:
    """Whether two numbers measure in one unit. "5 km or 3 miles" is one distance."""
    one, other = (said.beside(i, +1) for i in (left, right))
    signs = {said.text[said.terms[i].end :][:1] == "%" for i in (left, right)}
    is_share = len(signs) > 1 and min(said.terms[i].value or 0 for i in (left, right)) < 1
    return not is_share and (one is None or other is None or one.key == other.key)
