"""The ways in which a response can give a gold answer. Each finds the terms that give it."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import product

from anchorlens.qa.phrases import BROAD, KINDS, QUALIFIERS, TITLES, Phrase
from anchorlens.qa.terms import MONTHS, Term


def find(said: Phrase, gold: Phrase, partly: bool) -> Iterator[Sequence[int]]:
    """Every set of the response's terms that amounts to the gold answer, or `partly` does."""
    yield from _verbatim(said, gold)
    if not any(t.key in said.places or t.value or len(t.key) > 4 for t in gold.content):
        return
    if any(t.key in MONTHS for t in gold.content) and any(map(_is_year, gold.content)):
        yield from _date(said, gold)
    elif sum(map(_is_year, gold.content)) == 2 and partly:
        yield from _period(said, gold)
    elif _numbers(gold.content):
        yield from _quantity(said, gold)
    else:
        yield from _name(said, gold, partly)
    yield from _paraphrase(said, gold, partly)


def _verbatim(said: Phrase, gold: Phrase) -> Iterator[range]:
    """The same terms in a row, however they are spaced: "gall bladder" is "gallbladder"."""
    for spelling in (0, 1):
        target, pieces = "".join(gold.spellings[spelling]), said.spellings[spelling]
        for start, end in _runs(pieces, target):
            same = _numbers(said.terms[start:end]) == _numbers(gold.terms)
            if same and not _qualified(said, start) and not _is_accident(said, start, end):
                yield range(start, end)


def _runs(pieces: list[str], target: str) -> Iterator[tuple[int, int]]:
    for start in [i for i, piece in enumerate(pieces) if target.startswith(piece)]:
        spelled, end = pieces[start], start + 1
        while spelled != target and target.startswith(spelled) and end < len(pieces):
            spelled, end = spelled + pieces[end], end + 1
        if spelled == target:
            yield start, end


def _numbers(terms: Sequence[Term]) -> list[str]:
    return [t.key for t in terms if t.value is not None]


def _qualified(said: Phrase, i: int) -> bool:
    is_name = said.joined(i) and said.is_name(i - 1) and said.is_name(i)
    return is_name and said.terms[i - 1].key in QUALIFIERS


def _is_accident(said: Phrase, start: int, end: int) -> bool:
    """Whether a code or title such as "IN", "US" or "It" has met an ordinary small word."""
    found = said.terms[start:end]
    if len(found) == len(said.terms) or not all(t.word.is_function for t in found):
        return False
    opens = re.search(r"(?:^|[.!?:\n])\s*$", said.text[: found[0].start][-20:]) is not None
    return len(found) < 3 and (not found[-1].word.is_capital or (opens and len(found) == 1))


def _is_year(term: Term) -> bool:
    return term.value is not None and 100 < term.value < 2200 and term.word.text.isdigit()


def _date(said: Phrase, gold: Phrase) -> Iterator[list[int]]:
    """The right year, with no other month or day beside it."""
    known = {t.key for t in gold.content}
    has_day = any(t.value is not None and t.value <= 31 for t in gold.content)
    for year in filter(_is_year, gold.content):
        for i in said.places.get(year.key, []):
            near = [t for t in said.terms[max(i - 3, 0) : i] if t.key != "of"][-2:]
            months = [t for t in near if t.key in MONTHS]
            days = [t for t in near if months and has_day and t.value and t.value <= 31]
            if all(t.key in known for t in months + days):
                yield [i]


def _period(said: Phrase, gold: Phrase) -> Iterator[list[int]]:
    """Either year of a season such as 1979-80, in a response that names no other year."""
    first, last = sorted(t.value or 0 for t in gold.content if _is_year(t))
    years = [i for i, term in enumerate(said.terms) if _is_year(term)]
    if last - first <= 1 and years and all(said.terms[i].key in gold.places for i in years):
        yield years


def _quantity(said: Phrase, gold: Phrase) -> Iterator[list[int]]:
    """The gold answer's leading number, perhaps rounded, with its unit or with none."""
    number, *unit = gold.content
    if number.value is None or _numbers(unit) or any(t.word.is_capital for t in unit):
        return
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
        if not _alike(term.key, last.key) or _is_foreign(said, end, +1, gold):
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
        if is_variant and not _qualified(said, i):
            yield i


def _stands_alone(said: Phrase, i: int, gold: Phrase) -> bool:
    """Whether a bare surname, or a name without its title, is enough."""
    if said.terms[i].key in BROAD or _is_foreign(said, i, -1, gold):
        return False
    is_whole = len(said.content) == 1
    of_something = said.joined(i + 1) and said.terms[i + 1].key == "of"
    is_plain = len(gold.content) == len(gold.terms) or gold.content[0].key in TITLES
    return is_plain and not of_something and (is_whole or said.terms[i].word.is_capital)


def _is_foreign(said: Phrase, i: int, side: int, gold: Phrase) -> bool:
    """Whether the neighbour of term `i` on one side makes it part of some other name."""
    if (other := said.beside(i, side)) is None:
        return False
    is_name = said.is_name(i + side) or (side > 0 and other.key in KINDS and other.word.is_capital)
    return is_name and other.key not in gold.places


def _same_person(said: list[str], gold: list[str]) -> bool:
    """Whether two lists of given names share one, counting initials and short forms."""
    if any(len(one) > 1 and _same_given(one, other) for one in said for other in gold):
        return True
    return bool(gold) and (_same_given(said[0], gold[0]) or said[0] == "".join(g[0] for g in gold))


def _alike(one: str, other: str, least: float = 0.8) -> bool:
    if one == other or one[0] != other[0] or min(len(one), len(other)) < 5:
        return one == other
    return SequenceMatcher(None, one, other).ratio() >= least


def _same_given(one: str, other: str) -> bool:
    """Whether one given name could be the other, or its initial or short form."""
    return one.startswith(other) or other.startswith(one) or _alike(one, other)


def _paraphrase(said: Phrase, gold: Phrase, partly: bool) -> Iterator[list[int]]:
    """The words of a name in another order, or enough words of a description."""
    places = {term: _place(said, term) for term in gold.content}
    missing = [term for term, place in places.items() if place is None]
    found = [place for place in places.values() if place is not None]
    is_one_word = len(gold.terms) == 1 and gold.terms[0].key in said.places
    if is_one_word or _numbers(missing) or (missing and not partly):
        return
    if all(term.word.is_capital or term.value is not None for term in gold.content):
        clash = any(_is_foreign(said, i, side, gold) for i in found for side in (-1, 1))
        if not clash and (not missing or _is_part(said, found, missing)):
            yield found
    elif not missing or _is_enough(said, gold, found):
        yield found


def _telling(said: Phrase, found: list[int]) -> int:
    return sum(said.terms[i].key not in BROAD and said.terms[i].value is None for i in found)


def _is_part(said: Phrase, found: list[int], missing: list[Term]) -> bool:
    """Whether the response is two or more words of a longer name, and nothing else."""
    is_other = any(term.key in QUALIFIERS for term in missing)
    return _telling(said, found) > 1 and len(found) == len(said.content) and not is_other


def _is_enough(said: Phrase, gold: Phrase, found: list[int]) -> bool:
    """Whether most of a description is there, or half with no other word in place of the rest."""
    telling, share = _telling(said, found), len(found) / len(gold.content)
    if telling > 1 and (share >= 0.6 or len(found) == len(said.content)):
        return True
    return telling > 0 and (share >= 0.5 or telling > 2) and not _replaces(said, gold, found)


def _replaces(said: Phrase, gold: Phrase, found: list[int]) -> bool:
    """Whether the response has "field hockey" where the gold answer has "ice hockey"."""
    for i, side in product(found, (-1, 1)):
        for j in gold.places.get(said.terms[i].key, []):
            theirs, ours = gold.beside(j, side), said.beside(i, side)
            if theirs and ours and theirs.key not in said.places:
                return True
    return False


def _place(said: Phrase, term: Term) -> int | None:
    if term.key in said.places:
        return said.places[term.key][0]
    if len(term.key) < 8 or term.value is not None:
        return None
    return next((i for i, t in enumerate(said.terms) if _same_root(t, term)), None)


def _same_root(one: Term, other: Term) -> bool:
    """As "mitochondria" and "mitochondrion" have. Names that close are often different places."""
    if one.key[:8] != other.key[:8] or (one.word.is_capital and other.word.is_capital):
        return False
    root = max(len(one.key), len(other.key)) - 2
    return one.key[:root] == other.key[:root]
