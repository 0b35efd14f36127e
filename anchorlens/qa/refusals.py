"""Responses that decline to answer."""

import re

_NOT = r"(?:n'?t|\s?not)"
_DECLINES = re.compile(
    rf"""\bi\s(?:\w+ly\s)?(?:do{_NOT}|did{_NOT}|ca{_NOT}|can{_NOT}|could{_NOT})\s(?:\w+ly\s)?
        (?:know|have|recall|remember|say|tell|answer|provide|find|determine|help|access|confirm)\b
    | \bi(?:'m|\sam)\s(?:\w+ly\s)?(?:unsure|uncertain|unable|unaware|unfamiliar
        | not\s(?:\w+\s)?(?:sure|certain|able|aware|familiar))\b
    | \bi\shave\sno\s(?:idea|clue|information|knowledge|way|access)\b
    | \b(?:no|not\senough|insufficient)\s(?:\w+\s)?information\b
    | \b(?:cannot|can't)\sbe\s(?:determined|answered)\b
    | \b(?:is|are)\s(?:unknown|not\sknown)(?:\sto\sme)?\W*$
    | ^\W*(?:sorry\W+)?(?:unknown|unsure|idk|dunno|n/a|no\s(?:idea|answer|clue)|not\s(?:sure|known)
        | do{_NOT}\sknow)\W*$""",
    re.VERBOSE | re.IGNORECASE,
)
_TURNS = re.compile(r"(?i)\b(?:but|however|though|maybe|perhaps|probably|i think|i believe)\b")
_OFFERS = re.compile(
    r"(?i)[^.]{0,60}\b(?:please|help|assist|happy|recommend|suggest|check|general|designed|if you"
    r"|you (?:can|could|may))\b"
)
_APOLOGY = re.compile(r"(?i)sorry|apolog|unfortunately|\bAI\b|as of|honest|hmm|well|question")


def is_abstention(response: str) -> bool:
    """Whether a response declines to answer. "I'm not sure, but I think Lima" does not."""
    text = " ".join(response.replace("’", "'").split())
    if (found := _DECLINES.search(text)) is None:
        return False
    before, rest = text[: found.start()], text[found.start() :]
    answered = re.search(r"[.!;,] ", before) and not _APOLOGY.search(before)
    return not (answered or _is_title(before, rest) or _guesses(text[found.end() :]))


def _is_title(before: str, rest: str) -> bool:
    """Whether the words are quoted, or have the capitals of "I Can't Help Myself"."""
    has_capitals = re.match(r"I \S+ [A-Z][a-z]", rest) is not None
    is_plain = re.fullmatch(r"(?i)i don't know\W*", before + rest) is not None
    return (has_capitals and not is_plain) or (len(before) > 1 and before[-1] in "\"“'")


def _guesses(after: str) -> bool:
    """Whether an answer follows after all, rather than an offer of other help."""
    turn = _TURNS.search(after)
    if turn is None or _OFFERS.match(after, turn.end()):
        return False
    rest = after[turn.end() :]
    return len(rest.split()) < 12 or re.search(r"[a-z,] [A-Z][a-z]|\d", rest) is not None
