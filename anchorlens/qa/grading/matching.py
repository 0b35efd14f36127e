"""Finding a gold answer in a response: word for word, or as the same number or date."""

import re
from collections.abc import Iterator, Sequence

from anchorlens.qa.grading import names
from anchorlens.qa.grading.overlap import overlap_matches
from anchorlens.qa.text.lexicon import BROAD_NOUNS
from anchorlens.qa.text.normalization import LEFT, RIGHT, Text, keys_of, normalize
from anchorlens.qa.text.numbers import is_day
from anchorlens.qa.text.words import MONTHS, Word

_LEADING_NAME = re.compile(r"(?:[Tt]he )?([A-Z][a-z]+(?: [A-Z][a-z]+){1,3}) (as|of|in|at|from) ")
_COUNT_WORDS = {"none": 0, "once": 1, "thrice": 3}
_ONE_UNIT = re.compile(r"(?i)an? (?:second|minute|hour|day|week|month|year|decade|century|mile)")
_PLACE_AND_REGION = re.compile(r"[A-Z][\w. ]+, ([A-Z]\w+(?: [A-Z]\w+)?)")
# Only the start of a long gold answer is read as a place, which bounds the cost of the pattern.
_MAX_PLACE_CHARS = 80
# Another place this few words before a region lies in it, as in "Dallas in the state of Texas".
_PLACE_WORDS = 4
# Enough characters before a word to hold "answer is: " or the end of a sentence.
_LEAD_CHARS = 20
# This many stopwords in a row, as in "Me and You", are unlikely to match by accident.
_MIN_STOPWORD_TITLE = 3
# Whole numbers below this are years or counts. They must be exact, whereas others may be rounded.
_MIN_ROUNDED = 3000


def find_matches(
    response: Text, gold: Text, question: Text, partial: bool
) -> Iterator[Sequence[int]]:
    """Every match of a gold answer. With `partial`, a part of it may stand for the whole."""
    yield from exact_matches(response, gold)
    if len(gold.words) == 1 and "many" in question.text:
        yield from _count_matches(response, gold.words[0])
    if partial or len(gold.words) == 1:
        yield from names.adjective_matches(response, gold, question)
    # The other rules need a shared word, a number to round or a word that could be misspelled.
    if not any(
        word.key in response.positions or word.value or len(word.key) >= names.MIN_FUZZY_LETTERS
        for word in gold.content
    ):
        return
    years = [word for word in gold.content if word.is_year]
    if years and any(word.key in MONTHS for word in gold.content):
        yield from _date_matches(response, gold, years)
    elif len(years) == 2 and partial:
        yield from _season_matches(response, gold, years)
    elif any(word.is_number for word in gold.content):
        yield from _quantity_matches(response, gold)
    elif not gold.is_sentence or not (gold.is_negated or gold.has_auxiliary):
        yield from names.name_matches(response, gold, partial)
    if partial:
        yield from _leading_name_matches(response, gold, question)
    if partial and "where" in question.positions:
        yield from _region_matches(response, gold, question)
    yield from overlap_matches(response, gold, question, partial)


def exact_matches(response: Text, gold: Text) -> Iterator[range]:
    """The same words in a row, however they are spaced: "gall bladder" is "gallbladder"."""
    for (letters, word_at), (target, _) in zip(response.unspaced, gold.unspaced, strict=True):
        at = letters.find(target)
        while at >= 0:
            start, stop = word_at.get(at), word_at.get(at + len(target))
            if start is None or stop is None:  # It starts or ends inside a word.
                at = letters.find(target, at + 1)
                continue
            if not _means_something_else(response, start, stop, gold):
                yield range(start, stop)
            at = letters.find(target, at + len(target))


def _means_something_else(response: Text, start: int, stop: int, gold: Text) -> bool:
    """Whether words with the gold answer's letters are another number, name or word."""
    numbers = [word.key for word in response.words[start:stop] if word.is_number]
    count = response.words[start - 1].value if response.is_joined(start) else None
    return bool(
        numbers != [gold.words[i].key for i in gold.numbers]  # "1, 2" is not "12".
        or (count not in (None, 1) and _ONE_UNIT.fullmatch(gold.text))  # "six weeks" for "a week"
        or names.has_qualifier(response, start)
        or _are_plain_stopwords(response, start, stop)
    )


def _are_plain_stopwords(response: Text, start: int, stop: int) -> bool:
    """Whether a code or title such as "IN", "US" or "It" has matched an ordinary stopword."""
    words = response.words[start:stop]
    if len(words) == len(response.words) or not all(word.is_stopword for word in words):
        return False
    lead = response.before(words[0].start, _LEAD_CHARS)
    if re.search(r"(?i)(?:answer(?: is)?:? |[\"“])$", lead) and not response.is_joined(stop):
        return False
    only_opens_sentence = len(words) == 1 and re.search(r"(?:^|[.!?:\n])\s*$", lead) is not None
    return len(words) < _MIN_STOPWORD_TITLE and (only_opens_sentence or not words[-1].has_capital)


def _leading_name_matches(response: Text, gold: Text, question: Text) -> Iterator[range]:
    """The name that a description starts with, as in "Ann Lee as Mia" or "Cape Town in 1920"."""
    if not (found := _LEADING_NAME.match(gold.text)) or gold.has_auxiliary:
        return
    name, preposition = normalize(found[1]), found[2]
    if not question.lacks_any(word for word in name.words if word.key not in BROAD_NOUNS):
        return
    for match in exact_matches(response, name):
        if not (
            (response.is_joined(match.stop) and response.words[match.stop].key == preposition)
            or names.is_in_other_name(response, match[0], LEFT, gold)
            or names.is_in_other_name(response, match[-1], RIGHT, gold)
        ):
            yield match


def _region_matches(response: Text, gold: Text, question: Text) -> Iterator[range]:
    """The "Texas" of "Austin, Texas", in a response that names no other place before it."""
    found = _PLACE_AND_REGION.fullmatch(gold.text[:_MAX_PLACE_CHARS])
    if found and (match := next(exact_matches(response, normalize(found[1])), None)):
        before = range(max(match.start - _PLACE_WORDS, 0), match.start)
        if not question.lacks_any(response.words[i] for i in before if response.is_name(i)):
            yield match


def _count_matches(response: Text, gold: Word) -> Iterator[list[int]]:
    """The first count of a response, if it is the gold answer's. "Once" is 1, and "none" is 0."""
    for i, word in enumerate(response.words):
        count = _COUNT_WORDS.get(word.folded, word.value)
        if count is not None and not word.is_year:
            is_count = word.is_number or not response.is_joined(i + 1)  # Not in "Once he left".
            if is_count and count == _COUNT_WORDS.get(gold.folded, gold.value):
                yield [i]
            return


def _date_matches(response: Text, gold: Text, years: list[Word]) -> Iterator[list[int]]:
    """The year of a date, if the two words before it give no other month or day."""
    has_day = any(map(is_day, gold.content))
    for i in (i for year in years for i in response.positions.get(year.key, [])):
        before = [w for w in response.words[max(i - 3, 0) : i] if w.key != "of"][-2:]
        months = [word for word in before if word.key in MONTHS]
        days = list(filter(is_day, before)) if months and has_day else []
        if keys_of(months + days) <= keys_of(gold.content):
            yield [i]


def _season_matches(response: Text, gold: Text, gold_years: list[Word]) -> Iterator[list[int]]:
    """Either year of a season such as 1979-80, in a response that names no other year."""
    first, last = sorted(year.value or 0 for year in gold_years)
    years = [i for i in response.numbers if response.words[i].is_year]
    if last - first <= 1 and years and all(response.words[i].key in gold.positions for i in years):
        yield years


def _quantity_matches(response: Text, gold: Text) -> Iterator[list[int]]:
    """The gold answer's leading number, perhaps rounded, with its unit or with none."""
    number, *unit = gold.content
    if not number.is_number or any(word.is_number or word.has_capital for word in unit):
        return
    units = set() if "or" in gold.positions else keys_of(unit)  # "16 or older" has no unit.
    for i in response.numbers:
        if _equal_or_rounded(response.words[i], number):
            has_unit = response.is_joined(i + 1) and not response.words[i + 1].is_stopword
            if not units or not has_unit or response.words[i + 1].key in units:
                yield [i]


def _equal_or_rounded(number: Word, gold: Word) -> bool:
    """Whether two numbers are equal, or agree in the two or more significant digits they share."""
    is_decade = number.key.endswith("s")
    if number.key == gold.key or not number.value or not gold.value or is_decade:
        return number.key == gold.key
    if gold.value.is_integer() and abs(gold.value) < _MIN_ROUNDED:
        return False
    digits = min(len(re.sub(r"e.*|\D", "", word.key).strip("0")) for word in (number, gold))
    return digits > 1 and f"{number.value:.{digits}g}" == f"{gold.value:.{digits}g}"
