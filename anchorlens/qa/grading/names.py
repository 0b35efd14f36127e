"""Other forms of a name: a surname, initials, a misspelling, or "African" for Africa."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import lru_cache

from anchorlens.qa.text.lexicon import BROAD_NOUNS, ENTITY_TYPES, NAME_QUALIFIERS, TITLES
from anchorlens.qa.text.normalization import LEFT, RIGHT, Text
from anchorlens.qa.text.words import Word, stem_set

#: Shorter words must match exactly, because one letter makes Iran into Iraq.
MIN_FUZZY_LETTERS = 5
# How similar two spellings must be. A name of one word has no other word to confirm it.
_MIN_SIMILARITY, _MIN_SIMILARITY_ALONE = 0.8, 0.9
# A shorter last word is an initial or a suffix, and not a surname.
_MIN_SURNAME_LETTERS = 3
# Capitalised words further before a surname than this are not taken for given names.
_MAX_GIVEN_NAMES = 4
# In a longer response an adjective is more likely to be said in passing.
_MAX_ADJECTIVE_RESPONSE_WORDS = 40
# Endings on a shorter noun make unrelated words, as "Ind" would make "Indian".
_MIN_NOUN_LETTERS = 4

_NOUN_AND_ADJECTIVE = """
afghanistan:afghan argentina:argentine belgium:belgian britain:british cyprus:cypriot
czechia:czech denmark:danish england:english finland:finnish flanders:flemish france:french
germany:german greece:greek holland:dutch iceland:icelandic ireland:irish kazakhstan:kazakh
kyrgyzstan:kyrgyz laos:lao laos:laotian lebanon:lebanese madagascar:malagasy monaco:monegasque
netherlands:dutch niger:nigerien norway:norwegian panama:panamanian peru:peruvian
philippines:filipino philippines:philippine poland:polish portugal:portuguese scotland:scottish
slovakia:slovak slovenia:slovene somalia:somali spain:spanish sweden:swedish switzerland:swiss
tajikistan:tajik thailand:thai turkey:turkish turkmenistan:turkmen uzbekistan:uzbek wales:welsh
congo:congolese togo:togolese honduras:honduran barbados:barbadian bahamas:bahamian texas:texan
maldives:maldivian antarctica:antarctic athens:athenian venice:venetian naples:neapolitan
islam:islamic islam:muslim judaism:jewish christianity:christian mars:martian moon:lunar
"""
_PAIRS = [tuple(pair.split(":")) for pair in _NOUN_AND_ADJECTIVE.split()]
_IRREGULAR_ADJECTIVES = {
    noun: {other for one, other in _PAIRS if one == noun} for noun, _ in _PAIRS
}
_SHORT_NAMES = dict.fromkeys(("uk", "united kingdom", "great britain"), "britain")
_SHORT_NAMES |= dict.fromkeys(("usa", "united states", "united states of america"), "america")
# An adjective before one of these still says where something is, as in "an Indian city".
_PLACE_NOUNS = ENTITY_TYPES | stem_set(
    "continent country nation mainland peninsula village territory capital faith origin"
)
_CONTINENTS = stem_set("africa asia europe african asian european")
# A question with one of these asks for the adjective itself, so "Portugal" is not "Portuguese".
_LANGUAGE_WORDS = stem_set("language speak spoken tongue word adjective demonym")


def has_qualifier(response: Text, i: int) -> bool:
    """Whether the word before word `i` makes it another name. East Africa is still Africa."""
    if not (response.is_joined(i) and response.is_name(i - 1) and response.is_name(i)):
        return False
    qualifier, name = response.words[i - 1].key, response.words[i].key
    is_part_of_continent = name in _CONTINENTS and (qualifier, name) != ("south", "africa")
    return qualifier in NAME_QUALIFIERS and not is_part_of_continent


def is_in_other_name(response: Text, i: int, side: int, gold: Text) -> bool:
    """Whether the neighbour of word `i` on one side puts it in a name other than `gold`."""
    if (other := response.adjacent(i, side)) is None or other.key in gold.positions:
        return False
    is_type = side == RIGHT and other.key in ENTITY_TYPES and other.has_capital  # "Jackson Lake"
    return is_type or response.is_name(i + side)


def name_matches(response: Text, gold: Text, partial: bool) -> Iterator[range]:
    """A shorter or longer form of a name: its last word, beside nothing that contradicts it."""
    if len(gold.words) == 1 and partial:
        yield from _misspellings(response, gold.words[0].key)
    name = [word for word in gold.content if word.key not in TITLES]
    if not name or len(gold.content) < 2 or not name[-1].has_capital or "," in gold.text:
        return
    *given, surname = keys = [word.key for word in name]
    if len(surname) < _MIN_SURNAME_LETTERS or not NAME_QUALIFIERS.isdisjoint(keys):
        return
    for last, word in enumerate(response.words):
        if not _similar(word.key, surname) or is_in_other_name(response, last, RIGHT, gold):
            continue
        first, earliest = last, last - _MAX_GIVEN_NAMES
        while first > earliest and response.is_joined(first) and response.is_name(first - 1):
            first -= 1
        if first < last:
            is_match = _same_given_names([w.key for w in response.words[first:last]], given)
        else:
            is_match = partial and word.key == surname and _surname_suffices(response, last, gold)
        if is_match:
            yield range(first, last + 1)


def _misspellings(response: Text, key: str) -> Iterator[range]:
    """Where one long word has a letter more or less inside it, as "Colman" and "Coleman" do."""
    for i, word in enumerate(response.words):
        is_close = word.key[-1] == key[-1] and _similar(word.key, key, _MIN_SIMILARITY_ALONE)
        if is_close and word.key != key and not has_qualifier(response, i):
            yield range(i, i + 1)


def _surname_suffices(response: Text, i: int, gold: Text) -> bool:
    """Whether a bare surname at word `i`, or a name without its title, is enough."""
    word = response.words[i]
    if word.key in BROAD_NOUNS or is_in_other_name(response, i, LEFT, gold):
        return False
    if response.is_joined(i + 1) and response.words[i + 1].key == "of":
        return False
    # "The Earth orbits the Sun" ends in a name, but after a verb that is no surname.
    if re.fullmatch(r"[a-z]{2,}(?:s|ed)", gold.content[-2].text):
        return False
    is_plain_name = len(gold.content) == len(gold.words) or gold.content[0].key in TITLES
    return is_plain_name and (len(response.content) == 1 or word.has_capital)


def _same_given_names(names: Sequence[str], gold: Sequence[str]) -> bool:
    """Whether two lists of given names share one, counting initials and short forms."""
    if not gold:
        return False
    initials, gold_initials = ("".join(name[0] for name in side) for side in (names, gold))
    if names[0] == gold_initials or gold[0] == initials:  # "A.K." and "Ashok Kumar"
        return True
    # A bare initial counts only as the first name.
    pairs = [(names[0], gold[0]), *((a, b) for a in names if len(a) > 1 for b in gold)]
    return any(a.startswith(b) or b.startswith(a) or _similar(a, b) for a, b in pairs)


def _similar(one: str, other: str, threshold: float = _MIN_SIMILARITY) -> bool:
    if one == other or one[0] != other[0] or min(len(one), len(other)) < MIN_FUZZY_LETTERS:
        return one == other
    return SequenceMatcher(None, one, other).ratio() >= threshold


def adjective_matches(response: Text, gold: Text, question: Text) -> Iterator[range]:
    """Where a response has the adjective of a gold name, or the name of a gold adjective."""
    if len(response.words) > _MAX_ADJECTIVE_RESPONSE_WORDS:
        return
    *modifiers, last = gold.words  # One modifier may stay, as in "South American".
    short_name = _SHORT_NAMES.get(" ".join(word.folded for word in gold.words))
    prefix = [] if short_name else [word.key for word in modifiers]
    if len(prefix) > 1 or last.is_number:
        return
    target, both_ways = short_name or last.folded, _LANGUAGE_WORDS.isdisjoint(question.positions)
    is_belief_or_field = target.endswith(("ism", "ist", "istry"))  # These need no capital.
    for i, word in enumerate(response.words[len(prefix) :], len(prefix)):
        if not (word.has_capital or last.has_capital or is_belief_or_field):
            continue
        if word.folded == short_name or _is_derived(target, word.folded, both_ways):
            match = range(i - len(prefix), i + 1)
            has_prefix = [w.key for w in response.words[match.start : i]] == prefix
            if has_prefix and _adjective_answers(response, match, question):
                yield match


def derived_positions(response: Text, gold_word: Word) -> list[int]:
    """Where a response has "India" for the "Indian" of a longer gold answer, or the reverse."""
    if not gold_word.has_capital:
        return []
    names = [(i, word.folded) for i, word in enumerate(response.words) if word.has_capital]
    return [i for i, name in names if _is_derived(gold_word.folded, name, both_ways=True)]


def _is_derived(gold: str, word: str, both_ways: bool) -> bool:
    return word in _adjectives(gold) or (both_ways and gold in _adjectives(word))


@lru_cache(maxsize=2**14)
def _adjectives(noun: str) -> frozenset[str]:
    """The adjectives that could be made from a name. Most are not words, and never occur."""
    if noun.endswith("istry"):
        return frozenset([noun.removesuffix("ry")])
    if noun.endswith("ism"):
        return frozenset(noun.removesuffix("ism") + ending for ending in ("", "ist"))
    irregular = frozenset(_IRREGULAR_ADJECTIVES.get(noun, ()))
    if len(noun) < _MIN_NOUN_LETTERS:
        return irregular
    regular = {noun + ending for ending in ("an", "ian", "ese", "i")}
    if noun[-1] in "aeoy":
        regular |= {noun[:-1] + ending for ending in ("an", "ian", "ese")}
    # These belong to Nigeria and India, though they could be made from Niger and Indy.
    taken = {"niger": "nigerian", "indy": "indian"}.get(noun)
    return (irregular | regular) - {taken}


def _adjective_answers(response: Text, match: range, question: Text) -> bool:
    """Whether an adjective describes a place, or else is the only new name in its sentence.

    It does not answer in "the Indian Ocean", or in "a French painter who was born in Belgium".
    """
    noun = response.adjacent(match[-1], RIGHT)
    is_place = noun is not None and noun.key in _PLACE_NOUNS
    if noun and noun.key not in question.positions and (noun.has_capital or not is_place):
        return False
    if has_qualifier(response, match[0]):
        return False
    if is_place or not question.words:
        return True
    sentence, own = response.sentence_of[match[0]], range(match[0] - 1, match.stop)
    # The first word is passed over, since it has a capital in any case.
    others = (i for i in range(1, len(response.words)) if response.sentence_of[i] == sentence)
    return not question.lacks_any(
        response.words[i] for i in others if i not in own and response.is_name(i)
    )
