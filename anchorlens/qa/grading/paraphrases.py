"""A gold answer given in another order, or by enough of its words."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, product

from anchorlens.qa.grading.derived import derived_places
from anchorlens.qa.text.phrases import BROAD, KINDS, NEGATION, QUALIFIERS, ROOT, Phrase
from anchorlens.qa.text.terms import Term, numbers_of, stem

# The share of a sentence's own words that a response must have if it also adds other words.
_MOST_OF_A_STATEMENT = 0.75
_MOST_SENTENCES = 64
# Among more new words than this, one word of a description may be there by chance.
_MOST_AROUND_ONE_WORD = 8
# With more other terms than this between them, the words of a description belong to other things.
_MOST_BETWEEN = 6
_OPPOSITE_PREFIXES = ("un", "in", "il", "im", "ir", "non", "dis")


def paraphrases(said: Phrase, gold: Phrase, asked: Phrase, partly: bool) -> Iterator[list[int]]:
    """The words of a name in another order, or enough words of a description or a sentence."""
    if len(gold.terms) == 1 and gold.terms[0].key in said.places:
        return
    distinct = {term.key: term for term in gold.content}.values()
    places = {term: _places(said, term) for term in distinct}
    if sum(not found for found in places.values()) == 1 < len(places):
        places = {term: found or derived_places(said, term) for term, found in places.items()}
    if not any(places.values()):
        return
    is_name = all(term.word.is_capital or term.value is not None for term in gold.content)
    for chosen in islice(_candidates(said, places, partly), _MOST_SENTENCES):
        missing, found = [term for term in places if term not in chosen], list(chosen.values())
        lost_number = any(key not in asked.places for key in numbers_of(missing))
        if not found or lost_number:
            continue
        if not is_name and (_is_swapped(said, gold, found) or _has_opposite(said, missing)):
            continue
        if is_name:
            accepted = _names(said, gold, asked, found, missing)
        elif gold.is_statement:
            accepted = _states(said, gold, asked, found, missing)
        else:
            accepted = _describes(said, gold, asked, found, missing)
        if accepted:
            yield found


def _candidates(
    said: Phrase, places: dict[Term, list[int]], partly: bool
) -> Iterator[dict[Term, int]]:
    """All of the gold answer's words from anywhere, or some of them from one sentence."""
    if all(places.values()):
        yield {term: found[0] for term, found in places.items()}
        # A word's first place may be in some other name, so try the places that lie together.
        for anchor in min(places.values(), key=len)[:4]:
            yield {t: min(found, key=lambda i: abs(i - anchor)) for t, found in places.items()}
    if partly:
        hits = sorted((i, term) for term, found in places.items() for i in found)
        for _, run in groupby(hits, key=lambda hit: said.sentences[hit[0]]):
            first = {term: i for i, term in reversed(list(run))}
            yield {term: first[term] for term in places if term in first}


def _names(
    said: Phrase, gold: Phrase, asked: Phrase, found: list[int], missing: list[Term]
) -> bool:
    """Whether a response has the words of a name, and none is part of some other name."""
    if all(term.value is not None for term in gold.terms) and "," not in gold.text:
        return found == sorted(found)  # A score of 3-1 is not 1-3.
    for i, side in product(found, (-1, 1)):
        # Asked for rivers, "the Cheyenne River" is the "Cheyenne".
        if said.is_foreign(i, side, gold) and not (
            said.terms[i + side].key in KINDS and said.terms[i + side].key in asked.places
        ):
            return False
    # The question may supply the rest, as it does for the robot "Robert the Robot".
    is_supplied = all(t.key in asked.places and t.key not in QUALIFIERS for t in missing)
    is_supplied &= any(said.is_name(i) and asked.lacks(said.terms[i]) for i in found)
    return not missing or is_supplied or _is_part(said, found, missing)


def _describes(
    said: Phrase, gold: Phrase, asked: Phrase, found: list[int], missing: list[Term]
) -> bool:
    """Whether a response has enough words of a description, beyond those of the question."""
    share = _own_share(gold, asked, missing)
    own = [i for i in found if asked.lacks(said.terms[i])]
    added = {i for i, term in enumerate(said.terms) if gold.lacks(term) and asked.lacks(term)}
    if any(term.key in ("no", "not") for term in missing) or _is_scattered(gold, found):
        return False
    is_divisible = not (gold.is_negated or "and" in gold.places or _lacks_name(gold, missing))
    if is_divisible and not added and _telling(said, own):
        return True  # "Python" is only less exact than "Indian rock python".
    if share < 1 / 3 or (share <= 0.5 and _replaces(said, gold, asked, found)):
        return False
    if share < 1 and len(own) == 1 and _is_by_chance(said, own[0], added):
        return False
    near = said.terms[max(min(found) - 3, 0) : max(found) + 2]
    theirs, ours = _directions(missing), _directions(near)
    if theirs and ours and theirs.isdisjoint(ours):  # Southern China is not northern China.
        return False
    # Asked which drink a band promoted, "Pepsi" is all of "The band promoted Pepsi".
    is_supplied = share == 1 and not _replaces(said, gold, asked, found)
    return not missing or is_supplied or _is_enough(said, gold, asked, found)


def _lacks_name(gold: Phrase, missing: list[Term]) -> bool:
    return gold.content[-1] in missing and gold.content[-1].word.is_capital


def _is_scattered(gold: Phrase, found: list[int]) -> bool:
    return max(found) - min(found) + 1 - len(gold.terms) > _MOST_BETWEEN


def _is_by_chance(said: Phrase, i: int, added: set[int]) -> bool:
    """Whether a lone word of a description is among many others, or is part of another phrase."""
    in_phrase = any(said.beside(i, side) and i + side in added for side in (-1, 1))
    return in_phrase or len(added) > _MOST_AROUND_ONE_WORD


def _has_opposite(said: Phrase, missing: list[Term]) -> bool:
    """Whether a response has "illegal" for the gold answer's "legal", or the reverse."""
    return any(
        len(key) > 3 and stem(key) in said.places
        for term, prefix in product(missing, _OPPOSITE_PREFIXES)
        for key in (prefix + term.word.key, term.word.key.removeprefix(prefix))
    )


def _directions(terms: Iterable[Term]) -> set[str]:
    return {way for t in terms for way in ("north", "south", "east", "west") if way in t.key}


def _states(
    said: Phrase, gold: Phrase, asked: Phrase, found: list[int], missing: list[Term]
) -> bool:
    """Whether a response says what a gold sentence adds to the question, and nothing against it."""
    start = bisect_left(said.sentences, said.sentences[min(found)])
    end = bisect_right(said.sentences, said.sentences[max(found)])
    near = said.terms[start if gold.is_negated else max(min(found) - 2, start) : max(found) + 2]
    negated = NEGATION.search(said.text, near[0].start, near[-1].end) is not None
    compares = any(key in gold.places and key not in said.places for key in ("more", "less"))
    if negated != gold.is_negated or compares:
        return False
    share = _own_share(gold, asked, missing)
    if share == 1:
        return True
    if not any(gold.lacks(term) and asked.lacks(term) for term in said.terms[start:end]):
        return share >= 0.5 and (bool(asked.terms) or _is_enough(said, gold, asked, found))
    # A response of about the gold answer's length has put its other words in place of the rest.
    if sum(map(asked.lacks, said.terms)) <= sum(map(asked.lacks, gold.terms)) + 2:
        return share >= _MOST_OF_A_STATEMENT and not _replaces(said, gold, asked, found)
    return share >= 1 / 3 and _is_enough(said, gold, asked, found)


def _own_share(gold: Phrase, asked: Phrase, missing: list[Term]) -> float:
    """How much a response has of the words that the gold answer adds to the question."""
    own = {t.key for t in gold.content if asked.lacks(t)} or {t.key for t in gold.content}
    return len(own - {term.key for term in missing}) / len(own)


def _is_swapped(said: Phrase, gold: Phrase, found: list[int]) -> bool:
    """Whether two words have changed places around a verb, as in "The Sun orbits the Earth"."""
    ours = [term.key for term in said.terms[min(found) : max(found) + 1]]
    theirs = [term.key for term in gold.terms]
    if len(ours) != len(theirs) or set(ours) != set(theirs):
        return False
    moved = [i for i, key in enumerate(theirs) if key != ours[i]]
    return len(moved) == 2 and not set(theirs[moved[0] + 1 : moved[1]]) <= {"and", "or", "is"}


def _telling(said: Phrase, found: list[int]) -> int:
    return sum(said.terms[i].key not in BROAD and said.terms[i].value is None for i in found)


def _is_part(said: Phrase, found: list[int], missing: list[Term]) -> bool:
    """Whether the response is two or more words of a longer name, and nothing else."""
    is_other = any(term.key in QUALIFIERS for term in missing)
    return _telling(said, found) > 1 and len(found) == len(said.content) and not is_other


def _is_enough(said: Phrase, gold: Phrase, asked: Phrase, found: list[int]) -> bool:
    """Whether most of a description is there, or half with no other word in place of the rest."""
    telling, share = _telling(said, found), len(found) / len({term.key for term in gold.content})
    if telling > 1 and (share >= 0.6 or len(found) == len(said.content)):
        return True
    return telling > 0 and (share >= 0.5 or telling > 2) and not _replaces(said, gold, asked, found)


def _replaces(said: Phrase, gold: Phrase, asked: Phrase, found: list[int]) -> bool:
    """Whether the response has "field hockey" where the gold answer has "ice hockey"."""
    for i, side in product(found, (-1, 1)):
        for j in gold.places.get(said.terms[i].key, []):
            theirs, ours = gold.beside(j, side), said.beside(i, side)
            if theirs and ours and theirs.key not in said.places and ours.key not in asked.places:
                return True
    return False


def _places(said: Phrase, term: Term) -> list[int]:
    if term.key in said.places or len(term.key) < ROOT or term.value is not None:
        return said.places.get(term.key, [])
    return [i for i in said.roots.get(term.key[:ROOT], []) if _same_root(said.terms[i], term)]


def _same_root(one: Term, other: Term) -> bool:
    """As "mitochondria" and "mitochondrion" have. Names that close are often different places."""
    if one.word.is_capital and other.word.is_capital:
        return False
    root = max(len(one.key), len(other.key)) - 2
    return one.key[:root] == other.key[:root]
