"""Words that a response mentions only to deny them or to take them back."""

import re
from collections.abc import Container

from anchorlens.qa.text.lexicon import VERBS
from anchorlens.qa.text.phrases import KINDS, REACH, Phrase
from anchorlens.qa.text.terms import Term, same_kind
from anchorlens.qa.text.words import ASKING, BE, CONJUNCTIONS, PREPOSITIONS, Span, word_set

_WORDS = r"[\w\s'’\"“*$(-]*"
_NOT = r"(?: not| never| no longer|n['’]?t|not)"
_DENIES = re.compile(
    rf"""(?s:.*)(?:\b(?:not|never|neither|nor|cannot|isnt|no\ longer|rather\ than|instead\ of
    |(?<!none\ )other\ than|as\ opposed\ to|unlike|i\ doubt|anything\ but)|n['’]t)\b({_WORDS})$""",
    re.I | re.X,
)
_MISTAKEN = re.compile(
    r"(?i)(?:\b(?:although|though|but) (?:many|some|most|people)(?: people| often)?|\bmistakenly"
    r"|\bwrongly) (?:think|believe|assume|say|guess)(?: that)?(?: it is| it['’]s)? (?:the )?$"
)
_DOUBTS = re.compile(r"(?i)\b(?:think|believe|doubt)\b")
_ENDS_DENIAL = (PREPOSITIONS | CONJUNCTIONS | ASKING | {"just", "only"}) - word_set(
    "in on at by of from to as for that"
)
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


def is_denied(said: Phrase, span: Span, asked: Phrase) -> bool:
    """Whether the response says "It isn't X" or "X is not the capital"."""
    start, end = span
    if _MISTAKEN.search(said.before(start)):
        return True
    if found := _DENIES.match(said.before(start)):
        between = said.within(start - len(found[1]), start)
        # "A country that is not in the EU is Norway" only repeats the question's own negation.
        is_repeated = asked.is_negated and any(not t.word.is_function for t in between)
        is_repeated |= "not what" in asked.text
        ends = _ENDS_DENIAL if _DOUBTS.search(found[0]) else _ENDS_DENIAL | BE - {"be", "been"}
        if not is_repeated and all(_is_link(t, asked) and t.word.key not in ends for t in between):
            return True
    if (found := _DENIED.match(said.text, end, end + REACH)) is None:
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


def is_corrected(said: Phrase, span: Span, asked: Phrase, golds: Container[str]) -> bool:
    """Whether another answer takes its place, as in "X. No, wait, Y" or "X, but it is Y"."""
    if (found := _CORRECTS.match(said.text, span[1], span[1] + REACH)) is None:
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
        return is_claim and bool(mention) and same_kind(mention[-1], later[n])
    is_last = said.beside(first + n, +1) is None
    return bool(mention) and (same_kind(mention[-1], later[n]) or (is_last and n < 3))


def announces_another(said: Phrase, asked: Phrase, golds: Container[str]) -> bool:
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
