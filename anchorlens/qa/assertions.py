"""Whether a response asserts the words that it mentions.

It does not if it denies them, takes them back, offers them as one of two guesses, or gives a
number only as a bound. Each test reads a few words on either side of the mention.
"""

import re
from collections.abc import Container, Sequence
from difflib import SequenceMatcher
from itertools import pairwise

from anchorlens.qa.lexicon import VERBS
from anchorlens.qa.numerals import DASHES
from anchorlens.qa.phrases import KINDS, Phrase
from anchorlens.qa.question_parts import QuestionParts
from anchorlens.qa.terms import MONTHS, Term, is_year
from anchorlens.qa.words import ASKING, BE, CONJUNCTIONS, PREPOSITIONS, Span

_REACH = 80
_WORDS = r"[\w\s'’\"“*$(-]*"
_NOT = r"(?: not| never| no longer|n['’]?t|not)"
_DENIES = re.compile(
    rf"""(?s:.*)(?:\b(?:not|never|neither|nor|cannot|isnt|no\ longer|rather\ than|instead\ of
    |(?<!none\ )other\ than|as\ opposed\ to|unlike|i\ doubt|anything\ but)|n['’]t)\b({_WORDS})$""",
    re.I | re.X,
)
_DOUBTS = re.compile(r"(?i)\b(?:think|believe|doubt)\b")
_ENDS_DENIAL = (PREPOSITIONS | CONJUNCTIONS | ASKING | {"just", "only"}) - {
    "in",
    "on",
    "at",
    "by",
    "of",
    "from",
    "to",
    "as",
    "for",
    "that",
}
_DENIED = re.compile(
    r"[\"”'*)]* (?:(?:is|was|are|were|did|does|do|has|would|could|can)"
    rf"(?: \w+ly)?{_NOT}\b({_WORDS})"
    r"|(?:is|was|would be) (?:wrong|incorrect|false|a (?:common )?(?:mistake|misconception))\b)"
)
_CORRECTS = re.compile(
    r"""(?ix)[^.!?\n]{0,40}?(?:[.,;!?…—–(-][\s.]*|\ (?=but))
    (?:(?:(?:oh|no(?=[,.:!—–]|\ wait|\ it)|wait|sorry|oops|actually|i\ mean|i\ meant
            |correction|or\ rather|scratch\ that|make\ that|on\ second\ thoughts?)\b[\s,.:!—–-]+)+
        |(?P<but>but|however,?)\ )"""
)
_GUESS = r"(?:maybe|perhaps|possibly|probably)"
_GUESSES = re.compile(rf"(?i)\b(?:either|{_GUESS}|(?:could|might|may) be)\b")
_OR = (
    rf"(?:[,.]? \(?or\b,?(?: (?:else|{_GUESS}|it (?:could|might|may) be|it is)\b)?|, {_GUESS}| ?/)"
)
_OR_AFTER = re.compile(rf"(?i)[\"”'*%]*{_OR} ?(?:(?:in|on|at|by|the|an?) )*[\"“'*$]*")
_OR_BEFORE = re.compile(_OR_AFTER.pattern + "$")
_LIST_AFTER = re.compile(r"(?:,(?: [\w-]+){1,3}?){1,4},? or ")
_RENAMES = re.compile(r"(?i)\b(?:known as|called|referred to|termed|named|spell?(?:ed|t))\b")

_LOWER = r"more than|greater than|higher than|larger than|over|above|at least|exceeds?|upwards of"
_UPPER = r"less than|fewer than|lower than|smaller than|under|below|at most|up to"
_BOUND = re.compile(
    rf"""(?i)(?:\b(?P<not>not? )?(?:(?P<lower>{_LOWER}|in excess of)|(?P<upper>{_UPPER})"""
    r"""|(?P<later>after|later than)|(?P<earlier>before|prior to|earlier than))(?: or equal to)? """
    r"""|(?<![-=\w])(?P<above>[>≥])=? ?|(?P<below>[<≤])=? ?)[$£€]?$"""
)
_BOUND_AFTER = re.compile(
    r"(?:(?P<lower>\+(?! ?[\d($])| or (?:more|higher|above|over|older|later)\b| at least\W*$)"
    r"|(?P<upper> or (?:less|fewer|lower|below|under|younger|earlier)\b| at most\W*$))"
)
_ASKS_BOUND = re.compile(
    rf"(?i)\b(?:{_LOWER}|{_UPPER}|before|after) (?:how|what|which)\b|\bat (?:least|most)\b"
    r"|\b(?:maximum|minimum|limit|threshold|need|must|required|have to)\b"
)
_VARIES = re.compile(r"\b(?:anywhere|somewhere|rang\w+|var\w+) from $")
_RANGE = re.compile(rf" ?[{DASHES}] ?[$£€]?| to [$£€]?")


def is_asserted(
    said: Phrase, found: Sequence[int], gold: Phrase, question: QuestionParts, golds: Container[str]
) -> bool:
    """Whether a response stands by a match of a gold answer. `golds` has every alias's keys."""
    span, asked = _whole_mention(said, found, golds), question.asked
    return not (
        (not gold.is_negated and is_denied(said, span, asked))
        or _is_corrected(said, span, asked, golds)
        or _announces_another(said, asked, golds)
        or _is_hedged(said, span, asked, golds)
        or _is_bound(said, said.span(found), gold, question)
    )


def _whole_mention(said: Phrase, found: Sequence[int], golds: Container[str]) -> Span:
    """A match with the rest of its name or date. "Not Jane Austen" denies "Austen" too."""
    ends = [min(found), max(found)]
    for n, side in enumerate((-1, +1)):
        edge = ends[n]
        for i in range(edge + side, edge + 9 * side, side):
            if not 0 <= i < len(said.terms) or said.sentences[i] != said.sentences[edge]:
                break
            term = said.terms[i]
            is_part = said.joined(i + (side < 0)) and said.is_name(i) and said.is_name(i - side)
            is_date = side < 0 and is_year(said.terms[edge]) and edge - i < 3
            is_date &= term.key in MONTHS or (term.value or 32) < 32
            if term.word.key in ("or", "nor", "not", "neither") or not (
                term.key in golds or is_part or is_date
            ):
                break
            if not term.word.is_function:
                ends[n] = i
    return said.span(ends)


def before(said: Phrase, position: int) -> str:
    """The few words that stand before a place in a response."""
    return said.text[max(position - _REACH, 0) : position]


def is_denied(said: Phrase, span: Span, asked: Phrase) -> bool:
    """Whether the response says "It isn't X" or "X is not the capital"."""
    start, end = span
    if found := _DENIES.match(before(said, start)):
        between = said.within(start - len(found[1]), start)
        # "A country that is not in the EU is Norway" only repeats the question's own negation.
        is_repeated = asked.is_negated and any(not t.word.is_function for t in between)
        is_repeated |= "not what" in asked.text
        ends = _ENDS_DENIAL if _DOUBTS.search(found[0]) else _ENDS_DENIAL | BE - {"be", "been"}
        if not is_repeated and all(_is_link(t, asked) and t.word.key not in ends for t in between):
            return True
    if (found := _DENIED.match(said.text, end, end + _REACH)) is None:
        return False
    if found[1] is None:
        return not re.search(r"(?i)\b(?:wrong|incorrect|false|mistaken)\b", asked.text)
    rest = said.within(*found.span(1))
    if asked.is_negated and any(not t.word.is_function and t.key in asked.places for t in rest):
        return False
    if not asked.terms and found[1].startswith(" the "):
        return True
    words = [t.word.key for t in rest]
    return all(_is_link(t, asked) for t in rest[: words.index("but") if "but" in words else None])


def _is_link(term: Term, asked: Phrase) -> bool:
    return (
        not asked.lacks(term)
        or term.word.key in VERBS
        or term.key in KINDS
        or term.word.text == "A"
    )


def _is_corrected(said: Phrase, span: Span, asked: Phrase, golds: Container[str]) -> bool:
    """Whether another answer takes its place, as in "X. No, wait, Y" or "X, but it is Y"."""
    if (found := _CORRECTS.match(said.text, span[1], span[1] + _REACH)) is None:
        return False
    first = said.index(found.end())
    later = said.terms[first : first + 12]
    n = next((n for n, t in enumerate(later) if asked.lacks(t) and t.key != "now"), None)
    if n is None or later[n].key in golds or said.sentences[first] != said.sentences[first + n]:
        return False
    mention = said.within(*span)
    if found["but"]:
        links = [t for t in later[:n] if t.word.key not in ("actually", "really", "now")]
        is_claim = bool(links) and (links[-1].word.key in BE or links[-1].word.key == "it")
        is_claim &= not any(t.word.key in ("that", "which", "who") for t in later[n : n + 3])
        return is_claim and bool(mention) and _same_kind(mention[-1], later[n])
    is_last = said.beside(first + n, +1) is None
    return bool(mention) and (_same_kind(mention[-1], later[n]) or (is_last and n < 3))


def _announces_another(said: Phrase, asked: Phrase, golds: Container[str]) -> bool:
    """Whether the last "The answer is ..." names something else, in a few words."""
    if said.announcement is None:
        return False
    first = said.index(said.announcement)
    terms = [
        said.terms[i]
        for i in range(first, min(first + 4, len(said.terms)))
        if said.sentences[i] == said.sentences[first]
    ]
    is_name = bool(terms) and terms[0].word.is_capital and asked.lacks(terms[0])
    return is_name and len(terms) < 4 and not any(term.key in golds for term in terms)


def _same_kind(one: Term, other: Term) -> bool:
    """Whether two terms are both names, both years or both other numbers."""
    if one.value is not None or other.value is not None:
        return None not in (one.value, other.value) and is_year(one) == is_year(other)
    return one.word.is_capital and other.word.is_capital


def _is_hedged(said: Phrase, span: Span, asked: Phrase, golds: Container[str]) -> bool:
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
        if (found := pattern.match(said.text, position, position + _REACH))
    ]
    if found := _OR_BEFORE.search(before(said, start)):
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
    lead = before(said, said.terms[left].start).rpartition(". ")[2]
    link = said.text[said.terms[left].end : said.terms[right].start]
    if other.word.is_function or _RENAMES.search(lead):
        return False
    if ours.value is not None and other.value is not None:
        return (link.strip() == "or" or _same_kind(ours, other)) and _same_unit(said, left, right)
    if _GUESSES.search(lead + link):
        return True
    if "(" in link and SequenceMatcher(None, ours.key, other.key).ratio() > 0.75:  # Ghent (or Gent)
        return False
    # Among other words, "a handbag or purse" is more often one thing than two.
    near = said.terms[max(left - 6, 0) : left] + said.terms[right + 1 : right + 4]
    extra = [term for term in near if asked.lacks(term)]
    if _same_kind(ours, other):
        is_acronym = ours.word.text.isupper() != other.word.text.isupper()
        return not is_acronym and all(t.word.is_capital for t in extra)
    return not extra and link.strip() != ", or"


def _same_unit(said: Phrase, left: int, right: int) -> bool:
    """Whether two numbers measure in one unit. "5 km or 3 miles" is one distance."""
    one, other = (said.beside(i, +1) for i in (left, right))
    signs = {said.text[said.terms[i].end :][:1] == "%" for i in (left, right)}
    is_share = len(signs) > 1 and min(said.terms[i].value or 0 for i in (left, right)) < 1
    return not is_share and (one is None or other is None or one.key == other.key)


def _is_bound(said: Phrase, span: Span, gold: Phrase, question: QuestionParts) -> bool:
    """Whether a number is only a limit or one end of a range, and the gold answer is not."""
    numbers = [i for i in range(*map(said.index, span)) if said.terms[i].value is not None]
    if not numbers or said.terms[numbers[0]].start > span[0]:
        return False
    i = numbers[0]
    if (side := _bound(said, i)) is None:
        return len(numbers) == 1 and _is_in_range(said, i)
    # The gold answer or a passage may give the number with the same bound.
    for source in (gold, question.whole):
        if any(_bound(source, j) == side for j in source.places.get(said.terms[i].key, [])[:8]):
            return False
    return _ASKS_BOUND.search(question.asked.text) is None


def _bound(phrase: Phrase, i: int) -> str | None:
    """The kind of limit that a number is, if it is one: "lower" or "upper"."""
    term = phrase.terms[i]
    if found := _BOUND_AFTER.match(phrase.text, term.end):
        return found.lastgroup
    if (found := _BOUND.search(phrase.text, max(term.start - 40, 0), term.start)) is None:
        return None
    if (found["later"] or found["earlier"]) and (not is_year(term) or phrase.beside(i, +1)):
        return None
    if phrase.text[found.start() - 1 : found.start() + 1] == "<<":
        return None
    is_lower = bool(found["lower"] or found["later"] or found["above"])
    return "lower" if is_lower != bool(found["not"]) else "upper"


def _is_in_range(said: Phrase, i: int) -> bool:
    """Whether a number is an end of "45-47" or "between 45 and 47". Periods of years are exempt."""
    numbers = [t for t in said.terms[max(i - 2, 0) : i + 3] if t.value is not None]
    for low, high in pairwise(numbers):
        if (
            said.terms[i] not in (low, high)
            or is_year(low)
            or (high.value or 0) <= (low.value or 0)
        ):
            continue
        link, lead = said.text[low.end : high.start], before(said, low.start).lower().rstrip("$£€")
        if lead.endswith("between ") and link.startswith(" and"):
            return True
        if _RANGE.fullmatch(link) and (not lead.endswith("from ") or _VARIES.search(lead)):
            return True
    return False
