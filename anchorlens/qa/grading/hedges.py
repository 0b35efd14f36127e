"""Answers that a response does not commit to: one of several guesses, or the limit of a range."""

import re
from difflib import SequenceMatcher
from itertools import pairwise

from anchorlens.qa.text.normalization import CONTEXT_CHARS, RIGHT, Text, same_kind
from anchorlens.qa.text.numbers import DASHES
from anchorlens.qa.text.questions import ParsedQuestion
from anchorlens.tokens.spans import Span

_MAYBE = r"(?:maybe|perhaps|possibly|probably)"
_GUESSING = re.compile(rf"(?i)\b(?:either|{_MAYBE}|(?:could|might|may) be)\b")
# What stands between two guesses: "or", ", maybe", "/".
_OR = (
    rf"(?:[,.]? \(?or\b,?(?: (?:else|{_MAYBE}|it (?:could|might|may) be|it is)\b)?|, {_MAYBE}| ?/)"
)
_OR_AFTER = re.compile(rf"(?i)[\"”'*%]*{_OR} ?(?:(?:in|on|at|by|the|an?) )*[\"“'*$]*")
_OR_BEFORE = re.compile(_OR_AFTER.pattern + "$")
_LIST_AFTER = re.compile(r"(?:,(?: [\w-]+){1,3}?){1,4},? or ")
_ALSO_CALLED = re.compile(r"(?i)\b(?:known as|called|referred to|termed|named|spell?(?:ed|t))\b")
# Above this similarity, a word in brackets is another spelling, as in "Ghent (or Gent)".
_SPELLING_SIMILARITY = 0.75
# The words this near an "A or B" show whether it is the whole answer or part of a longer remark.
_WORDS_BEFORE, _WORDS_AFTER = 6, 3

# The words that make a number a limit, before it ("over 47") or after it ("47 or more").
_LOWER = (
    r"more than|greater than|higher than|larger than|over|above|at least|exceeds?|upwards of"
    r"|a minimum of"
)
_UPPER = r"less than|fewer than|lower than|smaller than|under|below|at most|up to|a maximum of"
_BOUND_BEFORE = re.compile(
    rf"""(?i)(?:\b(?P<not>not? )?(?:(?P<lower>{_LOWER}|in excess of)|(?P<upper>{_UPPER})"""
    r"""|(?P<later>after|later than)|(?P<earlier>before|prior to|earlier than))(?: or equal to)? """
    r"""|(?<![-=>\w])(?P<above>[>≥])=? ?|(?<!<)(?P<below>[<≤])=? ?)[$£€]?$"""
)
_BOUND_AFTER = re.compile(
    r"(?:(?P<lower>\+(?! ?[\d($])| or (?:more|higher|above|over|older|later)\b| at least\W*$)"
    r"|(?P<upper> or (?:less|fewer|lower|below|under|younger|earlier)\b| at most\W*$))"
)
# To these questions, a limit is an answer.
_ASKS_BOUND = re.compile(
    rf"(?i)\b(?:{_LOWER}|{_UPPER}|before|after) (?:how|what|which)\b|\bat (?:least|most)\b"
    r"|\b(?:maximum|minimum|limit|threshold)\b"
)
_ASKS_MINIMUM = re.compile(r"(?i)\b(?:need|must|required|have to)\b")
_PART_OF_PERIOD = re.compile(r"(?i)(?<!early.to.)(?<!mid.to.)\b(early|mid|late)[ -]$")
_VARIES_FROM = re.compile(r"\b(?:anywhere|somewhere|rang\w+|var\w+) from $")
_RANGE = re.compile(rf" ?[{DASHES}] ?[$£€]?| to [$£€]?")
# A range that starts above this is a period of years. Below, "150-200" is more likely a count.
_MIN_PERIOD_START = 1000


def is_one_of_several(response: Text, span: Span, question: Text, gold_keys: set[str]) -> bool:
    """Whether the words in a span are one of several guesses. Another alias is not a guess."""
    (start, end), words = span, response.words
    first, last = response.index_at(start), response.index_at(end) - 1
    if first > last or "either" in question.positions:  # "Name either star" invites two names.
        return False
    is_number = words[first].is_number
    unit = response.adjacent(last, RIGHT) if words[last].is_number else None
    # Each pair is a word of this answer and the word across the "or" from it.
    pairs = [
        (first if is_number else last, response.index_at(found.end()))
        for offset in {end, unit.end if unit else end}
        for pattern in (_OR_AFTER, _LIST_AFTER)
        if (found := pattern.match(response.text, offset, offset + CONTEXT_CHARS))
    ]
    if found := _OR_BEFORE.search(response.before(start)):
        j = response.index_at(start - len(found[0])) - 1
        is_unit = is_number and j > 0 and not words[j].is_number and words[j - 1].is_number
        pairs.append((first, j - 1 if is_unit else j))
    return any(
        _are_alternatives(response, i, j, question)
        for i, j in pairs
        if 0 <= j < len(words) and words[j].key not in gold_keys
    )


def _are_alternatives(response: Text, i: int, j: int, question: Text) -> bool:
    """Whether words `i` and `j` are two answers, rather than two names for one thing."""
    words, (left, right) = response.words, sorted((i, j))
    answer, other = words[i], words[j]
    lead = response.before(words[left].start).rpartition(". ")[2]
    link = response.text[words[left].end : words[right].start]
    if other.is_stopword or _ALSO_CALLED.search(lead):
        return False
    if answer.is_number and other.is_number:
        is_pair = link.strip(" $£€") == "or" or same_kind(answer, other)
        return is_pair and _same_unit(response, left, right)
    if _GUESSING.search(lead + link):
        return True
    if "(" in link and SequenceMatcher(None, answer.key, other.key).ratio() > _SPELLING_SIMILARITY:
        return False
    # Among other words, "a handbag or purse" is more often one thing than two.
    near = [*words[max(left - _WORDS_BEFORE, 0) : left], *words[right + 1 :][:_WORDS_AFTER]]
    extra = [word for word in near if question.lacks(word) and not word.is_stopword]
    if same_kind(answer, other):
        is_acronym = answer.text.isupper() != other.text.isupper()
        return not is_acronym and all(word.has_capital for word in extra)
    return not extra and link.strip() not in (", or", ", or the")


def _same_unit(response: Text, left: int, right: int) -> bool:
    """Whether two numbers have one unit. "5 km or 3 miles" and "0.5 or 50%" are each one value."""
    numbers = response.words[left], response.words[right]
    n_percentages = sum(response.text.startswith("%", number.end) for number in numbers)
    if n_percentages == 1 and min(number.value or 0 for number in numbers) < 1:
        return False
    one, other = response.adjacent(left, RIGHT), response.adjacent(right, RIGHT)
    return one is None or other is None or one.key == other.key


def is_bound(response: Text, span: Span, gold: Text, parsed: ParsedQuestion) -> bool:
    """Whether a number is only a limit or one end of a range, and the gold answer is not."""
    numbers = [i for i in range(*map(response.index_at, span)) if response.words[i].is_number]
    if not numbers:
        return False
    i = numbers[0]
    number, side = response.words[i], _bound_side(response, i)
    for j in gold.occurrences(number.key)[:1]:
        parts = {_part_of_period(response, i), _part_of_period(gold, j)}
        if len(parts - {None}) > 1:  # The late 1970s are not the early 1970s.
            return True
        if number.start > span[0]:  # "Ships under 200 tonnes" are not those over 200.
            return {side, _bound_side(gold, j)} == {"lower", "upper"}
    if number.start > span[0]:
        return False
    if side is None:
        return len(numbers) == 1 and _is_end_of_range(response, i)
    # The gold answer or a passage may give the number with the same bound.
    for source in (gold, parsed.full):
        if any(_bound_side(source, j) == side for j in source.occurrences(number.key)):
            return False
    # "At least 18" does say how old one must be, and "more than 18" does not.
    is_minimum = side == "lower" and not response.before(span[0]).endswith("than ")
    question = parsed.question.text
    return not (_ASKS_BOUND.search(question) or (is_minimum and _ASKS_MINIMUM.search(question)))


def _part_of_period(text: Text, i: int) -> str | None:
    """The "early", "mid" or "late" before number `i`, if there is just one."""
    found = _PART_OF_PERIOD.search(text.before(text.words[i].start))
    return found[1].lower() if found else None


def _bound_side(text: Text, i: int) -> str | None:
    """The kind of limit that number `i` is, if it is one: "lower" or "upper"."""
    number = text.words[i]
    if found := _BOUND_AFTER.match(text.text, number.end):
        return found.lastgroup
    if (found := _BOUND_BEFORE.search(text.before(number.start))) is None:
        return None
    if (found["later"] or found["earlier"]) and (not number.is_year or text.adjacent(i, RIGHT)):
        return None  # "After 5 days" is no limit.
    is_lower = bool(found["lower"] or found["later"] or found["above"])
    return "lower" if is_lower != bool(found["not"]) else "upper"


def _is_end_of_range(response: Text, i: int) -> bool:
    """Whether number `i` is an end of "45-47" or "between 45 and 47". Periods are exempt."""
    numbers = [word for word in response.words_around(i, i, before=2, after=2) if word.is_number]
    for low, high in pairwise(numbers):
        least, most = low.value or 0, high.value or 0
        is_period = low.is_year and least > _MIN_PERIOD_START
        if response.words[i] not in (low, high) or most <= least or is_period:
            continue
        link = response.text[low.end : high.start]
        lead = response.before(low.start).lower().rstrip("$£€")
        if lead.endswith("between ") and link.startswith(" and"):
            return True
        # "It went from 8 to 47" is a change, whereas "It varies from 8 to 47" is a range.
        if _RANGE.fullmatch(link) and (not lead.endswith("from ") or _VARIES_FROM.search(lead)):
            return True
    return False
