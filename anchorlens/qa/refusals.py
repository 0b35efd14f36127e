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
_GUESSES = re.compile(
    r"\b(?:but|however|though)\b"
    r"(?![^.]{0,60}\b(?:please|help|happy|recommend|suggest|check|if you|you (?:can|could|may))\b)"
    r"|\b(?:maybe|perhaps|probably|i think|i believe|my guess)\b",
    re.IGNORECASE,
)


def is_abstention(response: str) -> bool:
    """Whether a response declines to answer. "I'm not sure, but I think Lima" does not."""
    text = " ".join(response.replace("’", "'").split())
    found = _DECLINES.search(text)
    if found is None or _GUESSES.search(text, found.end()):
        return False
    before, rest = text[: found.start()], text[found.start() :]
    # In 'She sang "I Have No Idea"' and "I Can't Help Myself" the words are a title.
    is_title = re.match(r"I \S+ [A-Z][a-z]", rest) and not re.fullmatch(
        r"(?i)i don't know\W*", text
    )
    answered = re.search(r"[.!;,] ", before) and not re.search(
        r"(?i)sorry|apolog|unfortunately|\bAI\b|as of|honest|hmm|well|question", before
    )
    return not (is_title or answered or (before.strip() and before[-1] in "\"“'"))
