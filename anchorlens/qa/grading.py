"""Whether a response gives one of the gold answers."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby, takewhile

from anchorlens.qa.matching import find
from anchorlens.qa.phrases import Phrase
from anchorlens.qa.refusals import is_abstention
from anchorlens.qa.words import BE, DO

_FEW_ALIASES = 4
_VERDICTS = {"yes": True, "true": True, "yeah": True, "no": False, "false": False, "nope": False}
_DENIAL = re.compile(r"\b(?:not|no|never|neither|different)\b|n['’]t\b", re.IGNORECASE)
_COMPARES = re.compile(r"\b(?:between|out of|which of|of the two)\b", re.IGNORECASE)


def grade(response: str, aliases: Iterable[str] | str, question: str = "") -> bool:
    """Whether a response gives any of the gold answers.

    Whole words are compared, without case, accents, articles or endings. Numbers match in digits
    or words, dates in any order, and names in shorter forms. An abstention is never right.

    Args:
        response: What the model said.
        aliases: The gold answers.
        question: If given, words that the response only repeats from it earn nothing.
    """
    aliases = [aliases] if isinstance(aliases, str) else list(aliases)
    said, asked = Phrase.of(response), Phrase.of(question)
    golds = [form for alias in aliases for form in _forms(alias)]
    if not said.terms or not golds:
        return False
    if is_abstention(response):
        return any(gold.places.keys() == said.places.keys() for gold in golds)
    if (expected := _expected_verdict(golds)) is not None:
        return _verdict(said, asked) == expected
    # A long list holds the short forms already, and parts of its odder entries mean other things.
    main = len(golds) if len(aliases) <= _FEW_ALIASES else len(_forms(aliases[0]))
    return any(
        _counts(said, found, asked, gold)
        for n, gold in enumerate(golds)
        for found in find(said, gold, partly=n < main)
    )


@lru_cache(maxsize=2**14)
def _forms(alias: str) -> tuple[Phrase, ...]:
    """An alias, and it without its asides: "Tucson, Arizona", "Poker (game)", "x or y"."""
    bare = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", " ", alias)
    forms = [alias, bare, *re.split(r",? or (?!more|less|older|younger|later|earlier|so\b)", bare)]
    forms += re.findall(r"^(\S+ \S+ \S+) (?:II|III|IV)$", bare)  # Not "King Henry IV".
    head, comma, tail = bare.partition(", ")
    if comma and not re.search(r"\d", head) and not re.search(r",.*,| and | & ", tail):
        forms.append(head)
    return tuple(form for form in map(Phrase.of, dict.fromkeys(forms)) if form.terms)


def _expected_verdict(golds: list[Phrase]) -> bool | None:
    """Yes or no, if that is all that the aliases say. Beside "Norway", "NO" is a country code."""
    verdicts = {_VERDICTS.get(g.terms[0].word.key) if len(g.terms) == 1 else None for g in golds}
    return verdicts.pop() if len(verdicts) == 1 else None


def _verdict(said: Phrase, asked: Phrase) -> bool | None:
    """Yes or no, said outright or by restating the question as a fact or its denial."""
    for i, term in enumerate(said.terms):
        if term.word.key in _VERDICTS and (not said.joined(i + 1) or i == 0):
            return _VERDICTS[term.word.key] != (i > 0 and said.terms[i - 1].key == "not")
    repeated = sum(term.key in said.places for term in asked.content)
    asks_again = "?" in said.text or said.terms[0].word.key in BE | DO
    if asks_again or not repeated or repeated < 0.75 * len(asked.content):
        return None
    return len(_DENIAL.findall(said.text)) == len(_DENIAL.findall(asked.text))


def _counts(said: Phrase, found: Sequence[int], asked: Phrase, gold: Phrase) -> bool:
    """Whether a match is the response's own contribution rather than an echo of the question."""
    if min(found) > 0 and said.terms[min(found) - 1].word.text == "not":
        return False
    keys = [said.terms[i].key for i in found if not said.terms[i].word.is_function]
    if not keys or not all(key in asked.places for key in keys):
        return True
    if rivals := _rivals(asked, gold):
        return _chooses(said, set(keys), rivals)
    if any(len(said.places[key]) > len(asked.places[key]) for key in keys):
        return True
    # "Singapore" does answer "What is the capital of Singapore?".
    return {t.key for t in said.content} == {t.key for t in gold.content}


def _rivals(asked: Phrase, gold: Phrase) -> set[str]:
    """In a question that offers a choice, the words that name the options other than the gold."""
    links = asked.places.get("or") or (
        asked.places.get("and", []) if _COMPARES.search(asked.text) else []
    )
    for link in links:
        sides = [_option(asked, link, step) for step in (-1, 1)]
        listed = {t.key for t in asked.terms[max(link - 8, 0) : link] if asked.text[t.end] == ","}
        if any(side & gold.places.keys() for side in [*sides, listed]):
            return set.union(*sides) - gold.places.keys()
    return set()


def _option(asked: Phrase, link: int, step: int) -> set[str]:
    """The name next to an "or" on one side, or failing that the one word."""
    side = asked.terms[:link][::-1] if step < 0 else asked.terms[link + 1 :]
    name = takewhile(lambda t: t.word.is_capital or t.value is not None or t.key == "of", side)
    return {t.key for t in list(name) or side[:1] if not t.word.is_function}


def _chooses(said: Phrase, keys: set[str], rivals: set[str]) -> bool:
    """Whether the gold option is named first, once any repetition of "A or B" is passed."""
    named = [(i, t.key in keys) for i, t in enumerate(said.terms) if t.key in keys | rivals]
    turns = [list(run) for _, run in groupby(named, key=lambda mention: mention[1])]
    if len(turns) > 1:
        gap = [t.key for t in said.terms[turns[0][-1][0] + 1 : turns[1][0][0]]]
        if len(gap) <= 3 and {"or", "and"} & set(gap):
            second = [said.terms[i].key for i, _ in turns[1]]
            turns = turns[1:] if len(set(second)) < len(second) else turns[2:]
    return bool(turns) and turns[0][0][1]
