"""Responses that decline to answer."""

import re

from anchorlens.qa.grading.multiple_choice import find_picks
from anchorlens.qa.text.normalization import without_markup
from anchorlens.qa.text.questions import parse_question

_NOT = r"(?:n'?t|\s?not)"
_SOURCE = (
    r"(?:passage|text|context|article|paragraph|document|excerpt|question|information|source"
    r"|author)s?"
)
_STATED = (
    r"(?:mentioned|stated|specified|provided|given|available|found|recorded|included|covered"
    r"|addressed|discussed)"
)
# The speaker does not know, or will not say.
_SPEAKER = rf"""
    \s(?:\w+ly\s|just\s)?(?:do|did|ca|can|could|wo|will|would){_NOT}\s(?:\w+ly\s)?
        (?:know|have(?!\spersonal\s(?!info|know)|\s(?:any|a)\sdoubt)|possess
        |provide(?!\s\w+\sadvice)
        |recall|remember|say|tell|answer|find|determine|help|access|confirm
        |name|identify|give|share|disclose|reveal|comment|assist|verify|recogni[sz]e|speculate
        |guess|discuss|respond|understand|specify|locate|see\s(?:any|the\sanswer)|do\sthat
        |think\s(?:of|i\s(?:know|can))|be\s(?:sure|certain|able))
    | (?:'m|\sam|\swas)\s(?:\w+ly\s)?(?:unsure|uncertain|unable|unaware|unfamiliar|stumped
        |drawing\sa\sblank
        |not\s(?:[\w%]+\s)?(?:sure|certain|able|aware|familiar|confident|allowed|permitted|going\sto
        |in\sa\sposition))
    | (?:\shave|'ve)(?:\sgot)?\s(?:\w+ly\s)?(?:(?:never|not)\sheard
        |no\s(?:idea|clue|information|knowledge|way|access|comment|answer|record|data|memory))
    | \s(?:haven't\s(?:heard|a\sclue|the\s\w+est)|lack|forg[eo]t|wish\si\sknew)
    | \s(?:would\s)?need\smore\s(?:context|information|details) | (?:'ll|\swill)\spass(?=\W*$|\son)
    | \s(?:can\s|could\s)?(?:find|found|see)\sno
    | (?:'ll|'d)?\s(?:(?:must|have\sto|will|would|\w+ly)\s){{0,3}}(?:abstain|(?:rather|prefer)\snot
        |(?:decline|refuse)(?!\sto\s(?!answer|say|comment|name|respond|guess)))
"""
# The passage does not hold the answer.
_PASSAGE = rf"""
    the\s(?:\w+\s)?{_SOURCE}(?:\s(?:provided|given|above))?\s
        (?:(?:do|does|did){_NOT}\s(?:\w+ly\s)?
            (?:say|mention|state|specify|tell|answer|indicate|provide|give|contain|include|name
            |address|cover|discuss)
        |never\s(?:says|mentions|states)|(?:says|gives|provides|has|makes)\sno(?:thing)?)
    | (?:is|are|was|it's|that's){_NOT}\s(?:\w+ly\s)?
        (?:{_STATED}\s(?:in|by)|in)\sthe\s(?:\w+\s)?{_SOURCE}
    | (?:answer|information|it|that|this)(?:\sis|'s){_NOT}\s(?:\w+ly\s)?{_STATED}(?=\W*$|\sto\sme)
"""
# The answer cannot be known.
_UNKNOWABLE = rf"""
    (?:(?:^|(?<=is\s)|(?<='s\s)|(?<=,\s)|(?<=:\s))no|insufficient
        |(?:isn't|not)\s(?:\w+\s)?(?:enough|sufficient))\s(?:\w+\s)?
        (?:information|info|context|data|knowledge)
    | (?:ca|can|could){_NOT}\sbe\s(?:determined|answered|known|inferred)(?!(?:\s\w+ly)?\swhen)
    | answer\s(?:ca|can|could){_NOT}\sbe\s{_STATED} | not\ssomething\s(?:that\s)?i\s(?:know|can)
    | my\s(?:training\sdata|knowledge)\sdoes{_NOT} | your\sguess\sis\sas\sgood
    | (?:is|are|remains|it's)\s(?:unknown|not\sknown|unclear)(?:\sto\sme)?(?=\W*$)
    | (?:beyond|outside)\s(?:of\s)?my\s(?:knowledge|expertise) | (?<!\ban\s)unanswerable
"""
# These open a response, or follow "There is" or "It is".
_OPENING = rf"""
    no\s(?:\w+\s)?(?:records?\sof(?!.{{0,80}},\sso\s)|mention\sof|such\s(?:person|record)
        |known\sperson|way\s(?:to|of)\s(?:know|tell|say|determin)\w*|answer(?=\W*$|\sin\s|\scan\s))
    | (?:impossible|not\spossible|hard|difficult|unable)\sto\s(?:say|tell|know|determine|answer)
    | (?:unclear|not\sclear|not\sknown|unknown)\s(?:from|wh\w+)
    | not\s{_STATED}(?=\W*$)|(?:not\s(?:{_STATED}\s)?|nothing\s)in\sthe\s{_SOURCE}
    | it\sdoes{_NOT}\s(?:say|specify)
    | (?:not\ssure|no\sidea)(?:\s(?:who|what|which|when|where|about)|,\ssorry)
    | (?:could|can)\syou\s(?:please\s)?(?:clarify|specify|be\smore\sspecific)
"""
# These are the whole response.
_ALONE = rf"""
    unknown|unsure|uncertain|unclear|undetermined|idk|(?:i\s)?dunno|n/a|beats\sme
    | no\s(?:idea|answer|clue|comment)|not\s(?:sure|known|certain|answerable|applicable)
    | do{_NOT}\sknow|(?:i\s)?(?:ca|can){_NOT}(?:\s(?:say|tell|answer|determine)(?:\sfor\ssure)?)?
    | (?:information|data)\s(?:not\s|un)available|(?:who|nobody|no\sone)\sknows
"""
_ABSTENTION = re.compile(
    rf"""\b(?:i(?:{_SPEAKER})|{_PASSAGE}|{_UNKNOWABLE})\b
    | (?:^\W*+|\b(?:there|it)(?:\sis|\sare|'s)\s)(?:{_OPENING})\b
    | ^\W*+(?:(?:sorry|answer|a)\W+)?(?:{_ALONE})(?:,\ssorry)?\W*$""",
    re.VERBOSE | re.IGNORECASE,
)
# After declining, these lead on to a guess or to an offer of other help.
_BEFORE_GUESS = re.compile(
    r"(?i)\b(?:but|however|though|maybe|perhaps|probably|i think|i believe|my (?:best )?guess"
    r"|assuming|if you (?:mean|are referring)|(?<=\. )(?:it (?:could|might|may) be|as of))\b"
)
_OFFER_OF_HELP = re.compile(
    r"(?i)(?![^.]{0,9}(?:if you (?:mean|are referring)|I can tell you that))"
    r"[^.]{0,60}\b(?:please|help|assist|happy"
    r"|recommend|suggest|check|general|designed|if you|you (?:can|could|may))\b"
)
# An answer in a later sentence: "I don't have live data. The capital is Lima."
_LATER_CLAIM = re.compile(r"[.;] (?:The|It)(?: [\w'-]+){0,8} (?:is|was) (?:[A-Z][a-z]|\d)")
# A clause with one of these can come before an abstention without being an answer.
_PREAMBLE = re.compile(
    r"(?i)sorry|apolog|unfortunately|\bAI\b|as of|honest|hmm|well|question|afraid"
    r"|based on|according to"
)
# A longer remark after "but" counts as a guess only if it has a name or a number.
_MAX_GUESS_WORDS = 11


def is_abstention(response: str, question: str = "") -> bool:
    """Decide whether a response declines to answer.

    Args:
        response: What the model said.
        question: If it has options, a response that picks one has answered, even if the option is
            "Unknown".

    Returns:
        True if the response declines, and gives no answer or guess before or after that.

    Example:
        >>> al.qa.is_abstention("The passage does not say.")
        True
        >>> al.qa.is_abstention("I'm not sure, but I think Lima.")
        False
    """
    text = " ".join(without_markup(response).replace("’", "'").split())
    if (found := _ABSTENTION.search(text)) is None:
        return False
    parsed = parse_question(question)
    picks = find_picks(response, parsed) if parsed.options else []
    if picks and not is_abstention(response[: picks[0].start]):
        return False
    before, rest = text[: found.start()], text[found.start() :]
    has_answered = re.search(r"[.!;,] |\w (?:\($|[-–—] )", before) and not _PREAMBLE.search(before)
    return not (has_answered or _is_title(before, rest) or _has_guess(text[found.end() :]))


def _is_title(before: str, rest: str) -> bool:
    """Whether the words are quoted, or have the capitals of "I Can't Help Myself"."""
    has_capitals = re.match(r"I \S+ [A-Z][a-z]", rest) is not None
    is_plain = re.fullmatch(r"(?i)i don't know\W*", before + rest) is not None
    return (has_capitals and not is_plain) or (len(before) > 1 and before[-1] in "\"“'")


def _has_guess(after: str) -> bool:
    """Whether an answer follows after all, rather than an offer of other help."""
    turn = _BEFORE_GUESS.search(after)
    if turn is None:
        return _LATER_CLAIM.search(after) is not None
    if _OFFER_OF_HELP.match(after, turn.end()):
        return False
    rest = after[turn.end() :]
    is_short = len(rest.split()) <= _MAX_GUESS_WORDS
    return is_short or re.search(r"[a-z,] [A-Z][a-z]|\d", rest) is not None
