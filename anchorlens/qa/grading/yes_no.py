"""Grading against a gold answer that is yes or no, or a sentence that opens with one of them."""

import re
from collections.abc import Sequence

from anchorlens.qa.text.normalization import Text, normalize
from anchorlens.qa.text.words import AUXILIARIES, word_set

_YES = word_set("yes true yeah yep")
_YES_OR_NO = _YES | word_set("no false nope")
# These mean yes or no only among a response's first words, as in "That is correct".
_AGREEING = word_set("correct right absolutely certainly definitely affirmative")
_JUDGMENTS = _AGREEING | word_set("incorrect wrong")
_OPENING_WORDS = 4
# A yes or no is still a reply when one of these follows it. In "no salt" it is not.
_AFTER_REPLY = word_set("not because since as according based that")
# A response restates the question if it has this share of its content words. Some are reworded.
_MIN_RESTATED = 0.75
_NEGATION = re.compile(r"\b(?:not|no|never|neither|cannot|different)\b|n['’]t\b", re.IGNORECASE)
_CONTRAST = re.compile(r", (?:and )?not [^,.;]*")
_BOTH = re.compile(r"(?i)\b(?:yes|no|true|false)(?:,? (?:and|or|maybe) |/)(?:yes|no|true|false)\b")
_NO_AS_DETERMINER = re.compile(r"(?i)no (?:one|doubt|longer|matter|idea)\b")
OPENS_SENTENCE = re.compile(r"(?i:(yes|no))[,.;:] (?=.*\b[a-z])")
# A reply without a yes or no: "It is.", "Of course.", "Probably not."
_SHORT_REPLY = re.compile(
    r"""(?ix)\W*+(?:(?:indeed,?\ )?(?:it|he|she|they|there|you|we|i)
        (?:\ sure|\ \w+ly)?\ (?:is|are|was|were|do|does|did|can|could|has|have|will|wo|ca|think
            |believe|seems|appears)
        | \w+ly(?=\ not\b)
        | of\ course|sure|indeed|y|(?P<no>n|negative|never|not\ (?:at\ all|really|quite)))
    (?P<not>\ ?not|n['’]t)?(?:\ think|\ believe)?(?:\ so)?(?:\W*$|,\ (?:according|based|as)\b)"""
)


def grade_yes_no(
    response: Text, aliases: Sequence[str], golds: Sequence[Text], question: Text
) -> bool | None:
    """Whether a response has the gold answer's yes or no. None if that does not settle it."""
    # Every gold answer must be a yes or no. Beside "Norway", "NO" is a country code.
    if all(len(gold.words) == 1 and gold.words[0].folded in _YES_OR_NO for gold in golds):
        expected = {gold.words[0].folded in _YES for gold in golds}
        if len(expected) == 1:
            stated = _stated_reply(response)
            return (stated[0] if stated else _implied_reply(response, question)) in expected
    # Against "No, bats are not blind", a "No" that goes on to say more is graded on those words.
    expected = {found[1].lower() == "yes" for found in map(OPENS_SENTENCE.match, aliases) if found}
    if len(expected) == 1 and (stated := _stated_reply(response)):
        reply, end = stated
        if reply not in expected or not question.lacks_any(response.words[end:]):
            return reply in expected
    return None


def _stated_reply(response: Text) -> tuple[bool, int] | None:
    """The yes (True) or no that a response says outright, and the index of the word after it."""
    words, announced = response.words, response.announced_index
    hedged = {offset for found in _BOTH.finditer(response.text) for offset in range(*found.span())}
    first = [announced] if announced is not None and announced < len(words) else []
    for i in [*first, *range(len(words))]:
        word = words[i]
        is_judgment = i < _OPENING_WORDS and word.folded in _JUDGMENTS
        if not (is_judgment or word.folded in _YES_OR_NO) or word.start in hedged:
            continue
        if _NO_AS_DETERMINER.match(response.text, word.start):
            continue
        following = words[i + 1].folded if response.is_joined(i + 1) else None
        stands_alone = following is None or following in _AFTER_REPLY or word.key == "yes"
        opens_reply = not is_judgment and (i in (0, announced) or following == "it")
        if stands_alone or opens_reply:
            follows_not = i > 0 and words[i - 1].folded in ("not", "isnt")
            is_negated = follows_not or (is_judgment and following == "not")  # "Certainly not"
            return (word.folded in _YES | _AGREEING) != is_negated, i + 1
    return None


def _implied_reply(response: Text, question: Text) -> bool | None:
    """The yes or no of "It is.", or of a response that restates the question or its negation."""
    if reply := _SHORT_REPLY.match(response.text):
        return not (reply["not"] or reply["no"])
    if "?" in response.text or response.words[0].folded in AUXILIARIES:  # It only asks again.
        return None

    def count_restated(text: Text) -> int:
        return sum(word.key in text.positions for word in question.content)

    restated = count_restated(response)
    if _BOTH.search(response.text) or restated < max(_MIN_RESTATED * len(question.content), 1):
        return None
    # The ", not Zurich" of "Bern is the capital, not Zurich" negates something else.
    claim = _CONTRAST.sub("", response.text)
    if count_restated(normalize(claim)) < restated:
        claim = response.text
    return len(_NEGATION.findall(claim)) == len(_NEGATION.findall(question.text))
