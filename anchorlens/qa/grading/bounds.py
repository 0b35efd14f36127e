"""Numbers that a response gives only as a limit or as one end of a range."""

import re
from itertools import pairwise

from anchorlens.qa.text.numerals import DASHES
from anchorlens.qa.text.phrases import Phrase
from anchorlens.qa.text.question_parts import QuestionParts
from anchorlens.qa.text.terms import is_year
from anchorlens.qa.text.words import Span

_LOWER = (
    r"more than|greater than|higher than|larger than|over|above|at least|exceeds?|upwards of"
    r"|a minimum of"
)
_UPPER = r"less than|fewer than|lower than|smaller than|under|below|at most|up to|a maximum of"
_BOUND = re.compile(
    rf"""(?i)(?:\b(?P<not>not? )?(?:(?P<lower>{_LOWER}|in excess of)|(?P<upper>{_UPPER})"""
    r"""|(?P<later>after|later than)|(?P<earlier>before|prior to|earlier than))(?: or equal to)? """
    r"""|(?<![-=>\w])(?P<above>[>≥])=? ?|(?<!<)(?P<below>[<≤])=? ?)[$£€]?$"""
)
_BOUND_AFTER = re.compile(
    r"(?:(?P<lower>\+(?! ?[\d($])| or (?:more|higher|above|over|older|later)\b| at least\W*$)"
    r"|(?P<upper> or (?:less|fewer|lower|below|under|younger|earlier)\b| at most\W*$))"
)
_ASKS_BOUND = re.compile(
    rf"(?i)\b(?:{_LOWER}|{_UPPER}|before|after) (?:how|what|which)\b|\bat (?:least|most)\b"
    r"|\b(?:maximum|minimum|limit|threshold)\b"
)
_ASKS_MINIMUM = re.compile(r"(?i)\b(?:need|must|required|have to)\b")
_STAGE = re.compile(r"(?i)(?<!early.to.)(?<!mid.to.)\b(early|mid|late)[ -]$")
_VARIES = re.compile(r"\b(?:anywhere|somewhere|rang\w+|var\w+) from $")
_RANGE = re.compile(rf" ?[{DASHES}] ?[$£€]?| to [$£€]?")


def is_bound(said: Phrase, span: Span, gold: Phrase, question: QuestionParts) -> bool:
    """Whether a number is only a limit or one end of a range, and the gold answer is not."""
    numbers = [i for i in range(*map(said.index, span)) if said.terms[i].value is not None]
    if not numbers:
        return False
    i = numbers[0]
    stages = {_stage(gold, j) for j in gold.places.get(said.terms[i].key, [])[:1]}
    if len((stages | {_stage(said, i)}) - {None}) > 1:  # The late 1970s are not the early 1970s.
        return True
    if said.terms[i].start > span[0]:  # "Ships under 200 tonnes" are not those over 200.
        sides = {_bound(gold, j) for j in gold.places.get(said.terms[i].key, [])[:1]}
        return sides | {_bound(said, i)} == {"lower", "upper"}
    if (side := _bound(said, i)) is None:
        return len(numbers) == 1 and _is_in_range(said, i)
    # The gold answer or a passage may give the number with the same bound.
    for source in (gold, question.whole):
        if any(_bound(source, j) == side for j in source.places.get(said.terms[i].key, [])[:8]):
            return False
    # "At least 18" does say how old one must be, and "more than 18" does not.
    is_minimum = side == "lower" and not said.before(span[0]).endswith("than ")
    asked = question.asked.text
    return not (_ASKS_BOUND.search(asked) or (is_minimum and _ASKS_MINIMUM.search(asked)))


def _stage(phrase: Phrase, i: int) -> str | None:
    """The part of a decade or century that stands before its number, if only one does."""
    found = _STAGE.search(phrase.before(phrase.terms[i].start))
    return found[1].lower() if found else None


def _bound(phrase: Phrase, i: int) -> str | None:
    """The kind of limit that a number is, if it is one: "lower" or "upper"."""
    term = phrase.terms[i]
    if found := _BOUND_AFTER.match(phrase.text, term.end):
        return found.lastgroup
    if (found := _BOUND.search(phrase.text, max(term.start - 40, 0), term.start)) is None:
        return None
    if (found["later"] or found["earlier"]) and (not is_year(term) or phrase.beside(i, +1)):
        return None
    is_lower = bool(found["lower"] or found["later"] or found["above"])
    return "lower" if is_lower != bool(found["not"]) else "upper"


def _is_in_range(said: Phrase, i: int) -> bool:
    """Whether a number is an end of "45-47" or "between 45 and 47". Periods of years are exempt."""
    numbers = [t for t in said.terms[max(i - 2, 0) : i + 3] if t.value is not None]
    for low, high in pairwise(numbers):
        least, most = low.value or 0, high.value or 0
        if said.terms[i] not in (low, high) or most <= least or (is_year(low) and least > 1000):
            continue
        link, lead = said.text[low.end : high.start], said.before(low.start).lower().rstrip("$£€")
        if lead.endswith("between ") and link.startswith(" and"):
            return True
        if _RANGE.fullmatch(link) and (not lead.endswith("from ") or _VARIES.search(lead)):
            return True
    return False
