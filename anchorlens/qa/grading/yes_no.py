"""Yes or no, in a gold answer and in a response."""

import re
from collections.abc import Sequence

from anchorlens.qa.text.phrases import Phrase
from anchorlens.qa.text.words import BE, DO, Span

_VERDICTS = dict.fromkeys(("yes", "true", "yeah", "yep"), True) | dict.fromkeys(
    ("no", "false", "nope"), False
)
_JUDGMENTS = dict.fromkeys(
    ("correct", "right", "absolutely", "certainly", "definitely", "affirmative"), True
) | dict.fromkeys(("incorrect", "wrong"), False)
_DENIAL = re.compile(r"\b(?:not|no|never|neither|cannot|different)\b|n['’]t\b", re.IGNORECASE)
_CONTRAST = re.compile(r", (?:and )?not [^,.;]*")
_BOTH = re.compile(r"(?i)\b(?:yes|no|true|false)(?:,? (?:and|or|maybe) |/)(?:yes|no|true|false)\b")
_NO_AS_ARTICLE = re.compile(r"(?i)no (?:one|doubt|longer|matter|idea)\b")
_OPENS_SENTENCE = re.compile(r"(?i:(yes|no))[,.;:] (?=.*\b[a-z])")
_SHORT_REPLY = re.compile(
    r"""(?ix)\W*+(?:(?:indeed,?\ )?(?:it|he|she|they|there|you|we|i)
        (?:\ sure|\ \w+ly)?\ (?:is|are|was|were|do|does|did|can|could|has|have|will|wo|ca|think
            |believe|seems|appears)
        | \w+ly(?=\ not\b)
        | of\ course|sure|indeed|y|(?P<no>n|negative|never|not\ (?:at\ all|really|quite)))
    (?P<not>\ ?not|n['’]t)?(?:\ think|\ believe)?(?:\ so)?(?:\W*$|,\ (?:according|based|as)\b)"""
)


def expected_verdict(golds: Sequence[Phrase]) -> bool | None:
    """Yes or no, if that is all that the aliases say. Beside "Norway", "NO" is a country code."""
    verdicts = {_VERDICTS.get(g.terms[0].word.key) if len(g.terms) == 1 else None for g in golds}
    return verdicts.pop() if len(verdicts) == 1 else None


def opening_verdict(aliases: Sequence[str]) -> bool | None:
    """Yes or no, if some aliases are sentences that open with it and none with the other."""
    found = {match[1].lower() for match in map(_OPENS_SENTENCE.match, aliases) if match}
    return _VERDICTS[found.pop()] if len(found) == 1 else None


def stated_verdict(said: Phrase) -> tuple[bool, Span] | None:
    """The yes or no that a response says outright, and where. An announced one comes first."""
    hedges = {i for found in _BOTH.finditer(said.text) for i in range(*found.span())}
    announced = [] if said.announcement is None else [said.index(said.announcement)]
    for i in [*announced, *range(len(said.terms))]:
        if i == len(said.terms) or (term := said.terms[i]).start in hedges:
            continue
        verdict = (_VERDICTS | _JUDGMENTS if i < 4 else _VERDICTS).get(term.word.key)
        if verdict is None or _NO_AS_ARTICLE.match(said.text, term.start):
            continue
        follower = said.terms[i + 1].word.key if said.joined(i + 1) else None
        is_alone = follower in (None, "not", "because", "since", "as", "according", "based", "that")
        is_alone |= follower == "it" and term.word.key in _VERDICTS
        if is_alone or (term.word.key in _VERDICTS and i in (0, *announced)) or term.key == "yes":
            is_denied = i > 0 and said.terms[i - 1].word.key in ("not", "isnt")
            is_denied |= follower == "not" and term.word.key in _JUDGMENTS
            return verdict != is_denied, (term.start, term.end)
    return None


def verdict(said: Phrase, asked: Phrase) -> bool | None:
    """Yes or no, said outright or by restating the question as a fact or its denial."""
    if stated := stated_verdict(said):
        return stated[0]
    if reply := _SHORT_REPLY.match(said.text):
        return not (reply["not"] or reply["no"])
    repeated = sum(term.key in said.places for term in asked.content)
    asks_again = "?" in said.text or said.terms[0].word.key in BE | DO or _BOTH.search(said.text)
    if asks_again or not repeated or repeated < 0.75 * len(asked.content):
        return None
    # The ", not Zurich" of "Bern is the capital, not Zurich" denies something else.
    claim = _CONTRAST.sub("", said.text)
    kept = Phrase.of(claim).places
    if sum(term.key in kept for term in asked.content) < repeated:
        claim = said.text
    return len(_DENIAL.findall(claim)) == len(_DENIAL.findall(asked.text))
