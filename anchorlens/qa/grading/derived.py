"""Adjectives that stand for a place or a belief: "African" for Africa, "Hindu" for Hinduism."""

from collections.abc import Iterator
from functools import lru_cache

from anchorlens.qa.text.phrases import KINDS, Phrase, stems
from anchorlens.qa.text.terms import Term

_IRREGULAR = """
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
_PAIRS = [tuple(pair.split(":")) for pair in _IRREGULAR.split()]
_ADJECTIVES = {noun: {other for one, other in _PAIRS if one == noun} for noun, _ in _PAIRS}
_SHORT_NAMES = dict.fromkeys(("uk", "united kingdom", "great britain"), "britain") | dict.fromkeys(
    ("usa", "united states", "united states of america"), "america"
)
# What the adjective may describe, beside the question's own nouns, and still place the subject.
_PLACES = KINDS | stems(
    "continent country nation mainland peninsula village territory capital faith origin"
)
_LANGUAGE = stems("language speak spoken tongue word adjective demonym")
# In a longer response an adjective is more likely to be said in passing.
_LONGEST = 40


@lru_cache(maxsize=2**14)
def _adjectives(noun: str) -> frozenset[str]:
    """The adjectives that could be made from a name. Most are not words, and never occur."""
    if noun.endswith("istry"):
        return frozenset([noun[:-2]])
    if noun.endswith("ism"):
        return frozenset([noun[:-3], noun[:-3] + "ist"])
    if len(noun) < 4:
        return frozenset(_ADJECTIVES.get(noun, ()))
    endings = [noun + ending for ending in ("an", "ian", "ese", "i")]
    if noun[-1] in "aeoy":
        endings += [noun + "n" * (noun[-1] == "a"), *(noun[:-1] + e for e in ("an", "ian", "ese"))]
    # These belong to Nigeria and India, though they could be made from Niger and Indy.
    others = {"niger": "nigerian", "indy": "indian"}.get(noun)
    return frozenset(endings).union(_ADJECTIVES.get(noun, ())) - {noun, others}


def derived(said: Phrase, gold: Phrase, asked: Phrase) -> Iterator[range]:
    """Where a response has the adjective of a gold name, or the name of a gold adjective."""
    *others, last = gold.terms
    noun = _SHORT_NAMES.get(" ".join(term.word.key for term in gold.terms[:5]))
    others = [] if noun else others
    if len(others) > 1 or last.value is not None or len(said.terms) > _LONGEST:
        return
    gold_word, either_way = noun or last.word.key, _LANGUAGE.isdisjoint(asked.places)
    is_calling = gold_word.endswith(("ism", "ist", "istry"))
    for i, term in enumerate(said.terms[len(others) :], len(others)):
        is_name = term.word.is_capital or last.word.is_capital
        is_kindred = term.word.key == noun or _is_pair(gold_word, term.word.key, either_way)
        if (is_name or is_calling) and is_kindred:
            found = range(i - len(others), i + 1)
            is_same = [t.key for t in said.terms[found.start : i]] == [t.key for t in others]
            if is_same and _is_the_answer(said, found, asked):
                yield found


def derived_places(said: Phrase, term: Term) -> list[int]:
    """Where a response has "India" for the "Indian" of a longer gold answer, or the reverse."""
    if not term.word.is_capital:
        return []
    words = [(i, t.word.key) for i, t in enumerate(said.terms) if t.word.is_capital]
    return [i for i, word in words if _is_pair(term.word.key, word, either_way=True)]


def _is_pair(gold: str, word: str, either_way: bool) -> bool:
    return word in _adjectives(gold) or (either_way and gold in _adjectives(word))


def _is_the_answer(said: Phrase, found: range, asked: Phrase) -> bool:
    """Whether the adjective describes a place, or else is the only new name in its sentence.

    It is not in "the Indian Ocean", or in "a French painter who was born in Belgium".
    """
    noun = said.beside(found[-1], +1)
    if noun and noun.key not in asked.places and (noun.word.is_capital or noun.key not in _PLACES):
        return False
    if said.is_qualified(found[0]):
        return False
    if not asked.terms or (noun and noun.key in _PLACES):
        return True
    return not any(
        said.is_name(i) and asked.lacks(term) and i not in range(found[0] - 1, found.stop) and i > 0
        for i, term in enumerate(said.terms)
        if said.sentences[i] == said.sentences[found[0]]
    )
