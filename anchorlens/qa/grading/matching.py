"""The ways in which a response can give a gold answer. Each finds the terms that give it."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice

from anchorlens.qa.grading.derived import derived
from anchorlens.qa.grading.paraphrases import paraphrases
from anchorlens.qa.text.phrases import BROAD, QUALIFIERS, TITLES, Phrase
from anchorlens.qa.text.terms import MONTHS, Term, is_year, numbers_of

_LEADING_NAME = re.compile(r"(?:[Tt]he )?([A-Z][a-z]+(?: [A-Z][a-z]+){1,3}) (as|of|in|at|from) ")
_COUNTS = {"none": 0, "once": 1, "thrice": 3}
_ONE_UNIT = re.compile(r"(?i)an? (?:second|minute|hour|day|week|month|year|decade|century|mile)")


def find(said: Phrase, gold: Phrase, asked: Phrase, partly: bool) -> Iterator[Sequence[int]]:
    """Every set of the response's terms that amounts to the gold answer, or `partly` does."""
    yield from verbatim(said, gold)
    if len(gold.terms) == 1 and "many" in asked.text:
        yield from _count_in_words(said, gold.terms[0])
    if partly or len(gold.terms) == 1:
        yield from derived(said, gold, asked)
    if not any(t.key in said.places or t.value or len(t.key) > 4 for t in gold.content):
        return
    if any(t.key in MONTHS for t in gold.content) and any(map(is_year, gold.content)):
        yield from _date(said, gold)
    elif sum(map(is_year, gold.content)) == 2 and partly:
        yield from _period(said, gold)
    elif numbers_of(gold.content):
        yield from _quantity(said, gold)
    elif not gold.is_statement or not (gold.is_negated or gold.has_auxiliary):
        yield from _name(said, gold, partly)
    if partly:
        yield from _leading_name(said, gold, asked)
    if partly and "where" in asked.places:
        yield from _region(said, gold, asked)
    yield from paraphrases(said, gold, asked, partly)


def verbatim(said: Phrase, gold: Phrase) -> Iterator[range]:
    """The same terms in a row, however they are spaced: "gall bladder" is "gallbladder"."""
    for n, (text, target) in enumerate(zip(said.spellings, gold.spellings, strict=True)):
        at = text.find(target)
        while at >= 0:
            starts = said.spelling_starts[n]
            start, end = starts.get(at), starts.get(at + len(target))
            if start is None or end is None:
                at = text.find(target, at + 1)
                continue
            same = numbers_of(said.terms[start:end]) == numbers_of(gold.terms)
            same &= not _is_counted(said, start, gold)
            if same and not said.is_qualified(start) and not _is_accident(said, start, end):
                yield range(start, end)
            at = text.find(target, at + len(target))


def _count_in_words(said: Phrase, gold: Term) -> Iterator[list[int]]:
    """Where the first count of a response is "once" for 1, or "none" for 0."""
    count = _COUNTS.get(gold.word.key, gold.value)
    counts = {
        i: _COUNTS.get(t.word.key, t.value) for i, t in enumerate(said.terms) if not is_year(t)
    }
    first = next((i for i, value in counts.items() if value is not None), None)
    if first is not None and counts[first] == count:
        is_count = said.terms[first].value is not None or not said.joined(first + 1)
        yield from [[first]] if is_count else []  # "Once he left" counts nothing.


def _is_counted(said: Phrase, i: int, gold: Phrase) -> bool:
    """Whether the response has "six weeks" where the gold answer is "a week"."""
    count = said.terms[i - 1].value if said.joined(i) else None
    return count not in (None, 1) and _ONE_UNIT.fullmatch(gold.text) is not None


def _is_accident(said: Phrase, start: int, end: int) -> bool:
    """Whether a code or title such as "IN", "US" or "It" has met an ordinary small word."""
    found = said.terms[start:end]
    if len(found) == len(said.terms) or not all(t.word.is_function for t in found):
        return False
    lead = said.text[max(found[0].start - 20, 0) : found[0].start]
    if re.search(r"(?i)(?:answer(?: is)?:? |[\"“])$", lead) and not said.joined(end):
        return False
    opens = re.search(r"(?:^|[.!?:\n])\s*$", lead) is not None
    return len(found) < 3 and (not found[-1].word.is_capital or (opens and len(found) == 1))


def _leading_name(said: Phrase, gold: Phrase, asked: Phrase) -> Iterator[range]:
    """The name that a description starts with, as in "Ann Lee as Mia" or "Cape Town in 1920"."""
    if not (found := _LEADING_NAME.match(gold.text)) or gold.has_auxiliary:
        return
    name = Phrase.of(found[1])
    if any(asked.lacks(term) and term.key not in BROAD for term in name.terms):
        for run in verbatim(said, name):
            goes_on = said.joined(run.stop) and said.terms[run.stop].key == found[2]
            is_longer = said.is_foreign(run[0], -1, gold) or said.is_foreign(run[-1], +1, gold)
            if not (goes_on or is_longer):
                yield run


def _region(said: Phrase, gold: Phrase, asked: Phrase) -> Iterator[range]:
    """The "Texas" of "Austin, Texas", in a response that names no other place before it."""
    if found := re.fullmatch(r"[A-Z][\w. ]+, ([A-Z]\w+(?: [A-Z]\w+)?)", gold.text[:80]):
        for run in islice(verbatim(said, Phrase.of(found[1])), 1):
            near = range(max(run.start - 4, 0), run.start)
            if not any(said.is_name(i) and asked.lacks(said.terms[i]) for i in near):
                yield run


def _date(said: Phrase, gold: Phrase) -> Iterator[list[int]]:
    """The right year, with no other month or day beside it."""
    known = {t.key for t in gold.content}
    has_day = any(t.value is not None and t.value <= 31 for t in gold.content)
    for year in filter(is_year, gold.content):
        for i in said.places.get(year.key, []):
            near = [t for t in said.terms[max(i - 3, 0) : i] if t.key != "of"][-2:]
            months = [t for t in near if t.key in MONTHS]
            days = [t for t in near if months and has_day and t.value and t.value <= 31]
            if all(t.key in known for t in months + days):
                yield [i]


def _period(said: Phrase, gold: Phrase) -> Iterator[list[int]]:
    """Either year of a season such as 1979-80, in a response that names no other year."""
    first, last = sorted(t.value or 0 for t in gold.content if is_year(t))
    years = [i for i, term in enumerate(said.terms) if is_year(term)]
    if last - first <= 1 and years and all(said.terms[i].key in gold.places for i in years):
        yield years


def _quantity(said: Phrase, gold: Phrase) -> Iterator[list[int]]:
    """The gold answer's leading number, perhaps rounded, with its unit or with none."""
    number, *unit = gold.content
    if number.value is None or numbers_of(unit) or any(t.word.is_capital for t in unit):
        return
    unit = [] if any(t.key == "or" for t in gold.terms) else unit  # "16 or older" has no unit.
    units = {t.key for t in unit}
    for i, term in enumerate(said.terms):
        if term.value is not None and _rounds(term, number):
            has_unit = said.joined(i + 1) and not said.terms[i + 1].word.is_function
            if not unit or not has_unit or said.terms[i + 1].key in units:
                yield [i]


def _rounds(one: Term, other: Term) -> bool:
    """Whether two numbers are equal, or are measurements of which one rounds to the other."""
    if one.key == other.key or not one.value or not other.value or one.key[-1] == "s":
        return one.key == other.key
    if other.value.is_integer() and abs(other.value) < 3000:  # Years and counts are exact.
        return False
    digits = min(len(re.sub(r"e.*|\D", "", t.key).strip("0")) for t in (one, other))
    return digits > 1 and f"{one.value:.{digits}g}" == f"{other.value:.{digits}g}"


def _name(said: Phrase, gold: Phrase, partly: bool) -> Iterator[range]:
    """A shorter or longer form of a name: its last word, beside nothing that contradicts it."""
    parts = [t for t in gold.content if t.key not in TITLES]
    if len(gold.terms) == 1 and partly:
        yield from (range(i, i + 1) for i in _misspelled(said, gold))
    if not parts or len(gold.content) < 2 or not parts[-1].word.is_capital or "," in gold.text:
        return
    *given, last = parts
    if len(last.key) < 3 or any(t.key in QUALIFIERS for t in parts):
        return
    for end, term in enumerate(said.terms):
        if not _alike(term.key, last.key) or said.is_foreign(end, +1, gold):
            continue
        start = end
        while said.joined(start) and said.is_name(start - 1) and end - start < 4:
            start -= 1
        others = said.terms[start:end]
        if others and _same_person([t.key for t in others], [t.key for t in given]):
            yield range(start, end + 1)
        elif not others and term.key == last.key and partly and _stands_alone(said, end, gold):
            yield range(end, end + 1)


def _misspelled(said: Phrase, gold: Phrase) -> Iterator[int]:
    """Where one long word has a letter more or less inside it, as "Colman" and "Coleman" do."""
    key = gold.terms[0].key
    for i, term in enumerate(said.terms):
        is_variant = term.key != key and term.key[-1] == key[-1] and _alike(term.key, key, 0.9)
        if is_variant and not said.is_qualified(i):
            yield i


def _stands_alone(said: Phrase, i: int, gold: Phrase) -> bool:
    """Whether a bare surname, or a name without its title, is enough."""
    if said.terms[i].key in BROAD or said.is_foreign(i, -1, gold):
        return False
    is_whole = len(said.content) == 1
    of_something = said.joined(i + 1) and said.terms[i + 1].key == "of"
    is_plain = len(gold.content) == len(gold.terms) or gold.content[0].key in TITLES
    # "The Earth orbits the Sun" ends in a name, but that is no surname.
    is_plain &= not re.fullmatch(r"[a-z]{2,}(?:s|ed)", gold.content[-2].word.text)
    return is_plain and not of_something and (is_whole or said.terms[i].word.is_capital)


def _same_person(said: list[str], gold: list[str]) -> bool:
    """Whether two lists of given names share one, counting initials and short forms."""
    if any(len(one) > 1 and _same_given(one, other) for one in said for other in gold):
        return True
    initials = ["".join(name[0] for name in names) for names in (said, gold)]
    return bool(gold) and (
        _same_given(said[0], gold[0]) or said[0] == initials[1] or gold[0] == initials[0]
    )


def _alike(one: str, other: str, least: float = 0.8) -> bool:
    if one == other or one[0] != other[0] or min(len(one), len(other)) < 5:
        return one == other
    return SequenceMatcher(None, one, other).ratio() >= least


def _same_given(one: str, other: str) -> bool:
    """Whether one given name could be the other, or its initial or short form."""
    return one.startswith(other) or other.startswith(one) or _alike(one, other)
