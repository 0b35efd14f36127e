"""Answers that a response mentions only to negate them or to take them back."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import takewhile

from anchorlens.qa.text.lexicon import ENTITY_TYPES, VERBS
from anchorlens.qa.text.normalization import CONTEXT_CHARS, LEFT, RIGHT, Text, keys_of, same_kind
from anchorlens.qa.text.numbers import is_day
from anchorlens.qa.text.words import BE, CONJUNCTIONS, MONTHS, PREPOSITIONS, WH_WORDS, Word
from anchorlens.tokens.spans import Span

_WORDS = r"[\w\s'’\"“*$(-]*"
_NOT = r"(?: not| never| no longer|n['’]?t|not)"
# "It is not in X". Group 1 has the words between the negation and the answer.
_NEGATION_BEFORE = re.compile(
    rf"""(?s:.*)(?:\b(?:not|never|neither|nor|cannot|isnt|no\ longer|rather\ than|instead\ of
    |(?<!none\ )other\ than|as\ opposed\ to|unlike|i\ doubt|anything\ but)|n['’]t)\b({_WORDS})$""",
    re.I | re.X,
)
_MISTAKEN = re.compile(
    r"(?i)(?:\b(?:although|though|but) (?:many|some|most|people)(?: people| often)?|\bmistakenly"
    r"|\bwrongly) (?:think|believe|assume|say|guess)(?: that)?(?: it is| it['’]s)? (?:the )?$"
)
_BELIEF = re.compile(r"(?i)\b(?:think|believe|doubt)\b")
# A negation reaches past the first of these ("not in Peru"), but not the second ("not just Peru").
_WITHIN_NEGATION = {"in", "on", "at", "by", "of", "from", "to", "as", "for", "that"}
_ENDS_NEGATION = (PREPOSITIONS | CONJUNCTIONS | WH_WORDS | {"just", "only"}) - _WITHIN_NEGATION
# "X is not the capital" or "X is wrong". Group 1 has the words after the negation.
_NEGATION_AFTER = re.compile(
    r"[\"”'*)]* (?:(?:is|was|are|were|did|does|do|has|would|could|can)"
    rf"(?: \w+ly)?{_NOT}\b({_WORDS})"
    r"|(?:is|was|would be) (?:wrong|incorrect|false|a (?:common )?(?:mistake|misconception))\b)"
)
# What leads from an answer to its correction: ". No, wait, " or ", but ".
_CORRECTION = re.compile(
    r"""(?ix)[^.!?\n]{0,40}?(?:[.,;!?…—–(-][\s.]*|\ (?=but))
    (?:(?:(?:oh|no(?=[,.:!—–]|\ wait|\ it)|wait|sorry|oops|actually|i\ mean|i\ meant
            |correction|or\ rather|scratch\ that|make\ that|on\ second\ thoughts?)\b[\s,.:!—–-]+)+
        |(?P<but>but|however,?)\ )"""
)
# A name or date reaches at most this many words beyond a match on either side.
_MAX_NAME_WORDS = 8
# After "No, wait", a response may restate the question for this many words before its new answer.
_CORRECTION_WORDS = 12
# A few words: a short answer, or what can stand before it, as "it is" does.
_FEW_WORDS = 3


def whole_mention(response: Text, match: Sequence[int], gold_keys: set[str]) -> Span:
    """A match with the rest of its name or date. "Not Jane Austen" negates "Austen" too."""
    words, sentence_of = response.words, response.sentence_of
    other_gold_keys = gold_keys - keys_of(words[i] for i in match)
    indices = list(match)
    for edge, side in ((min(match), LEFT), (max(match), RIGHT)):
        for distance in range(1, _MAX_NAME_WORDS + 1):
            i = edge + side * distance
            if not 0 <= i < len(words) or sentence_of[i] != sentence_of[edge]:
                break
            word, is_joined = words[i], response.is_joined(max(i, i - side))
            is_name = is_joined and response.is_name(i) and response.is_name(i - side)
            precedes_year = side == LEFT and words[edge].is_year and distance <= 2
            is_date = precedes_year and (word.key in MONTHS or is_day(word))
            belongs = is_name or is_date or word.key in other_gold_keys
            if not belongs or word.folded in ("or", "nor", "not", "neither"):
                break
            if not word.is_stopword:
                indices.append(i)
    return response.span(indices)


def is_negated(response: Text, span: Span, question: Text) -> bool:
    """Whether the response says "It isn't X" or "X is not the capital" of the words in a span."""
    start, end = span
    return _negated_before(response, start, question) or _negated_after(response, end, question)


def _negated_before(response: Text, start: int, question: Text) -> bool:
    lead = response.before(start)
    if _MISTAKEN.search(lead):
        return True
    if (found := _NEGATION_BEFORE.match(lead)) is None or "not what" in question.text:
        return False
    between = response.words_in(start - len(found[1]), start)
    # "A country that is not in the EU is Norway" only repeats the question's own negation.
    if question.is_negated and not all(word.is_stopword for word in between):
        return False
    # An "is" starts a new claim, except in "I don't think it is X".
    ends = _ENDS_NEGATION if _BELIEF.search(found[0]) else _ENDS_NEGATION | (BE - {"be", "been"})
    return all(_adds_nothing(word, question) and word.folded not in ends for word in between)


def _negated_after(response: Text, end: int, question: Text) -> bool:
    if (found := _NEGATION_AFTER.match(response.text, end, end + CONTEXT_CHARS)) is None:
        return False
    if found[1] is None:  # "X is wrong" is the answer if the question asks what is wrong.
        return not re.search(r"(?i)\b(?:wrong|incorrect|false|mistaken)\b", question.text)
    rest = response.words_in(*found.span(1))
    if question.is_negated and any(w.key in question.positions for w in rest if not w.is_stopword):
        return False
    if not question.words and found[1].startswith(" the "):
        return True
    # "X is not on the coast" negates something that was not asked.
    return all(_adds_nothing(w, question) for w in takewhile(lambda w: w.folded != "but", rest))


def _adds_nothing(word: Word, question: Text) -> bool:
    """Whether a word could be part of a plain restatement of the question."""
    is_generic = word.folded in VERBS or word.key in ENTITY_TYPES or word.text == "A"
    return is_generic or not question.lacks(word)


def is_corrected(response: Text, span: Span, question: Text, gold_keys: set[str]) -> bool:
    """Whether another answer takes its place, as in "X. No, wait, Y" or "X, but it is Y"."""
    found = _CORRECTION.match(response.text, span[1], span[1] + CONTEXT_CHARS)
    if found is None or not (mention := response.words_in(*span)):
        return False
    first = response.index_at(found.end())
    later = response.words[first : first + _CORRECTION_WORDS]
    n = next((n for n, w in enumerate(later) if question.lacks(w) and w.key != "now"), None)
    if n is None or later[n].key in gold_keys:
        return False
    if response.sentence_of[first] != response.sentence_of[first + n]:
        return False
    is_same_kind = same_kind(mention[-1], later[n])
    if not found["but"]:
        return is_same_kind or (n < _FEW_WORDS and response.adjacent(first + n, RIGHT) is None)
    # A "but" corrects only with a claim, as in "but it is Y", and not in "but it is Y that ...".
    lead = [word.folded for word in later[:n] if word.folded not in ("actually", "really", "now")]
    is_claim = bool(lead) and (lead[-1] in BE or lead[-1] == "it")
    is_cleft = any(word.folded in ("that", "which", "who") for word in later[n : n + _FEW_WORDS])
    return is_same_kind and is_claim and not is_cleft


def announces_other_answer(response: Text, question: Text, gold_keys: set[str]) -> bool:
    """Whether the last "The answer is ..." names something else, in a few words."""
    first, sentence_of = response.announced_index, response.sentence_of
    if first is None or first == len(response.words):
        return False
    answer = response.words[first : bisect_right(sentence_of, sentence_of[first])]
    is_name = answer[0].has_capital and question.lacks(answer[0])
    return is_name and len(answer) <= _FEW_WORDS and gold_keys.isdisjoint(keys_of(answer))
