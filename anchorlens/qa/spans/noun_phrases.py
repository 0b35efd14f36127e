"""The noun phrases of a question whose capitals do not show its names.

They are what is left without the opening words ("in which year did"), the main verb, and the words
that link one phrase to the next. `keys` is always the list of the question's folded words.
"""

from itertools import groupby

from anchorlens.qa.text.lexicon import PLACEHOLDER_NOUNS, RELATION_NOUNS, VERBS
from anchorlens.qa.text.words import (
    ARTICLES,
    AUXILIARIES,
    BE,
    DO,
    PREPOSITIONS,
    WH_WORDS,
    Word,
    word_set,
)

_PHRASE_STARTS = PREPOSITIONS | ARTICLES
_PHRASE_BREAKS = (PREPOSITIONS - {"of"}) | {"when", "where", "if", "or"}
_ADVERBS = word_set("first last originally ever currently now not most today")
# These are trimmed from the start and from the end of a phrase.
_LEADING = AUXILIARIES | word_set("i you we they he she it there and a an all")
_TRAILING = AUXILIARIES | ARTICLES | _ADVERBS | {"of", "and", "it", "that"}
# What follows these is a title or a quotation, in which any word may stand.
_QUOTING_VERBS = word_set("sang sings sing sung said")
# The "of" of a relation, as in "the original purpose of", is among a phrase's first few words.
_RELATION_WORDS = 5
# A question that ends "in which African country" has at most this many words after the "which".
_CLOSING_WORDS = 2
# Shorter words that end in "ed", such as "bed" and "seed", are rarely past tenses.
_MIN_PAST_TENSE_LETTERS = 5


def noun_phrases(words: list[Word]) -> list[Word]:
    """The words of a question's noun phrases."""
    keys = [word.folded for word in words]
    start, auxiliary = _opening(keys)
    if 0 < start < len(keys) and keys[start - 1] in _QUOTING_VERBS:
        return words[start:]
    dropped = {*_main_verb(keys, start, auxiliary), *_relative_clauses(keys, start)}
    kept = [
        i >= start and i not in dropped and key not in _PHRASE_BREAKS for i, key in enumerate(keys)
    ]
    groups = groupby(range(len(keys)), key=lambda i: kept[i])
    runs = [_trim(keys, list(run)) for is_kept, run in groups if is_kept]
    specific = [run for run in runs if not {keys[i] for i in run} <= PLACEHOLDER_NOUNS | _TRAILING]
    return [words[i] for run in specific or runs for i in run]


def _opening(keys: list[str]) -> tuple[int, str | None]:
    """Where the opening words end, as in "in which year did", and their last verb if any."""
    asks = next((i for i, key in enumerate(keys[:2]) if key in WH_WORDS), None)
    if asks is None:
        return (1, keys[0]) if keys and keys[0] in AUXILIARIES else (0, None)
    end = asks + 1
    if keys[asks] in ("what", "which", "how", "whose"):
        end = _end_of_wh_phrase(keys, end)
    while end < len(keys) and keys[end] in _ADVERBS:
        end += 1
    return (
        (end + 1, keys[end]) if end < len(keys) and keys[end] not in _PHRASE_STARTS else (end, None)
    )


def _end_of_wh_phrase(keys: list[str], start: int) -> int:
    """Where the noun of "which film star" or "how many moons" ends."""
    for i in range(start, len(keys)):
        is_noun = not {"of", *AUXILIARIES}.isdisjoint(keys[i + 1 : i + 2])
        if (
            keys[i] in AUXILIARIES
            or keys[i] in _PHRASE_STARTS
            or (_is_verb(keys[i]) and not is_noun)
        ):
            return i
    return len(keys)


def _is_verb(key: str) -> bool:
    return key in VERBS or (key.endswith("ed") and len(key) >= _MIN_PAST_TENSE_LETTERS)


def _main_verb(keys: list[str], start: int, opening: str | None) -> list[int]:
    """The main verb, if it comes after the opening words, with what belongs to it."""
    # After an article, "play" and "film" are nouns.
    places = [i for i in range(start + 1, len(keys)) if keys[i - 1] not in ("a", "an", "the", "of")]
    if opening is None:
        found = [i for i in places if keys[i] in AUXILIARIES][:1]
        after = found[0] if found else -1
        found += [i for i in places if i > after and _is_verb(keys[i])][:1]
    elif opening in BE or opening in ("has", "have", "had"):
        found = [i for i in [start, *places] if _is_participle(keys, i, i == start)][:1]
    elif opening in DO:
        found = _infinitive(keys, places)
    else:
        return []
    take_place = [i + 1 for i in found if keys[i + 1 : i + 2] == ["place"]]
    return found + take_place + [i - 1 for i in found if keys[i - 1] in _ADVERBS]


def _is_participle(keys: list[str], i: int, is_first: bool) -> bool:
    if i >= len(keys) or not _is_verb(keys[i]):
        return False
    ends_phrase = is_first or _PHRASE_STARTS.issuperset(keys[i + 1 : i + 2])
    return ends_phrase and keys[i].endswith(("t", "n", "d", "ade", "ing"))


def _infinitive(keys: list[str], places: list[int]) -> list[int]:
    """The verb after "did": a known one, or else the word that ends the first phrase."""
    known = [i for i in places if keys[i] in VERBS or keys[i] in ("have", "do", "be")]
    bare = [i for i in known if not keys[i].endswith(("ed", "s"))]
    before_link = [i - 1 for i in places[1:] if keys[i] in _PHRASE_BREAKS | ARTICLES]
    return (bare or known or before_link or places[-1:])[:1]


def _relative_clauses(keys: list[str], start: int) -> list[int]:
    """The start of a clause such as "who played", and a closing "which country"."""
    found: list[int] = []
    for i in range(start, len(keys)):
        if keys[i] in ("which", "what") and len(keys) - i - 1 <= _CLOSING_WORDS:
            found += range(i, len(keys))
        elif keys[i] in ("who", "that", "which") and any(map(_is_verb, keys[i + 1 : i + 2])):
            found += [i, i + 1]
    return found


def _trim(keys: list[str], run: list[int]) -> list[int]:
    """A phrase without "the name of" before it and stopwords at its ends."""
    link = next((n for n, i in enumerate(run[:_RELATION_WORDS]) if keys[i] == "of"), None)
    if link is not None and (link == 0 or keys[run[link - 1]] in RELATION_NOUNS):
        run = run[link + 1 :]
    first = next((n for n, i in enumerate(run) if keys[i] not in _LEADING), len(run))
    last = max((n for n, i in enumerate(run) if keys[i] not in _TRAILING), default=-1)
    return run[first : last + 1]
