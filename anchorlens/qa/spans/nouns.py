"""The noun phrases of a question whose capitals do not show its names."""

from itertools import groupby

from anchorlens.qa.text.lexicon import GENERIC, RELATIONS, VERBS
from anchorlens.qa.text.words import ARTICLES, ASKING, BE, DO, PREPOSITIONS, Word, word_set

_AUXILIARIES = BE | DO
_LINKS = PREPOSITIONS | ARTICLES
_BREAKS = (PREPOSITIONS - {"of"}) | {"when", "where", "if", "or"}
_ADVERBS = word_set("first last originally ever currently now not most today")
_LEADING = _AUXILIARIES | word_set("i you we they he she it there and a an all")
_TRAILING = _AUXILIARIES | ARTICLES | _ADVERBS | {"of", "and", "it", "that"}
# What follows these is a title or a quotation, in which any word may stand.
_QUOTING = word_set("sang sings sing sung said")


def noun_phrases(words: list[Word]) -> list[Word]:
    """What is left without the asking words, the main verb, and the links between phrases."""
    keys = [word.key for word in words]
    start, auxiliary = _frame(keys)
    if 0 < start < len(keys) and keys[start - 1] in _QUOTING:
        return words[start:]
    dropped = {*_verb(keys, start, auxiliary), *_clauses(keys, start)}
    kept = [i >= start and i not in dropped and key not in _BREAKS for i, key in enumerate(keys)]
    runs = [
        _trim(keys, list(run)) for keep, run in groupby(range(len(keys)), kept.__getitem__) if keep
    ]
    specific = [run for run in runs if not {keys[i] for i in run} <= GENERIC | _TRAILING]
    return [words[i] for run in specific or runs for i in run]


def _frame(keys: list[str]) -> tuple[int, str | None]:
    """Where the opening words end, as in "in which year did", and their last verb if any."""
    asks = next((i for i, key in enumerate(keys[:2]) if key in ASKING), None)
    if asks is None:
        return (1, keys[0]) if keys and keys[0] in _AUXILIARIES else (0, None)
    end = (
        _asked_noun(keys, asks + 1) if keys[asks] in ("what", "which", "how", "whose") else asks + 1
    )
    while end < len(keys) and keys[end] in _ADVERBS:
        end += 1
    return (end + 1, keys[end]) if end < len(keys) and keys[end] not in _LINKS else (end, None)


def _asked_noun(keys: list[str], start: int) -> int:
    """Where the noun of "which film star" or "how many moons" ends."""
    for i in range(start, len(keys)):
        is_noun = not {"of", *_AUXILIARIES}.isdisjoint(keys[i + 1 : i + 2])
        if keys[i] in _AUXILIARIES or keys[i] in _LINKS or (_is_verb(keys[i]) and not is_noun):
            return i
    return len(keys)


def _is_verb(key: str) -> bool:
    return key in VERBS or (key.endswith("ed") and len(key) > 4)


def _verb(keys: list[str], start: int, opening: str | None) -> list[int]:
    """The main verb, if it comes after the opening words, with what belongs to it."""
    # After an article, "play" and "film" are nouns.
    places = [i for i in range(start + 1, len(keys)) if keys[i - 1] not in ("a", "an", "the", "of")]
    if opening is None:
        found = [i for i in places if keys[i] in _AUXILIARIES][:1]
        found += [i for i in places if _is_verb(keys[i]) and [i] > found][:1]
    elif opening in BE or opening in ("has", "have", "had"):
        found = [i for i in [start, *places] if _is_participle(keys, i, i == start)][:1]
    elif opening in DO:
        found = _infinitive(keys, places)
    else:
        return []
    with_it = [i + 1 for i in found if keys[i + 1 : i + 2] == ["place"]]
    return found + with_it + [i - 1 for i in found if keys[i - 1] in _ADVERBS]


def _is_participle(keys: list[str], i: int, is_first: bool) -> bool:
    if i >= len(keys) or not _is_verb(keys[i]):
        return False
    ends_phrase = is_first or _LINKS.issuperset(keys[i + 1 : i + 2])
    return ends_phrase and keys[i].endswith(("t", "n", "d", "ade", "ing"))


def _infinitive(keys: list[str], places: list[int]) -> list[int]:
    """The verb after "did": a known one, or else the word that ends the first phrase."""
    known = [i for i in places if keys[i] in VERBS or keys[i] in ("have", "do", "be")]
    bare = [i for i in known if not keys[i].endswith(("ed", "s"))]
    before_link = [i - 1 for i in places[1:] if keys[i] in _BREAKS | ARTICLES]
    return (bare or known or before_link or places[-1:])[:1]


def _clauses(keys: list[str], start: int) -> list[int]:
    """The start of a clause such as "who played", and a closing "which country"."""
    found: list[int] = []
    for i in range(start, len(keys)):
        if keys[i] in ("which", "what") and i + 3 >= len(keys):
            found += range(i, len(keys))
        elif keys[i] in ("who", "that", "which") and any(map(_is_verb, keys[i + 1 : i + 2])):
            found += [i, i + 1]
    return found


def _trim(keys: list[str], run: list[int]) -> list[int]:
    """A phrase without "the name of" before it and small words at its ends."""
    link = next((n for n, i in enumerate(run[:5]) if keys[i] == "of"), None)
    if link is not None and (link == 0 or keys[run[link - 1]] in RELATIONS):
        run = run[link + 1 :]
    first = next((n for n, i in enumerate(run) if keys[i] not in _LEADING), len(run))
    last = max((n for n, i in enumerate(run) if keys[i] not in _TRAILING), default=-1)
    return run[first : last + 1]
