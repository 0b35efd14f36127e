"""Which numbers of a response are its result, and which are only steps on the way to it."""

import re
from itertools import pairwise

from anchorlens.qa.text.numerals import DASHES
from anchorlens.qa.text.phrases import ANNOUNCES, Phrase

_OPERATOR = re.compile(
    rf"""(?ix) [%)]*(?:\ ?[a-z]+){{0,3}}?\ ?
    (?:[+×*÷^·]|\\times|\\cdot|\\div|\b(?:plus|minus|times|(?:divided|multiplied)\ by)\b
        |(?P<unclear>[{DASHES}/]|\bx\b))
    \ ?[(\\$£€]*"""
)
_EQUALS = re.compile(r"=|\b(?:equals|is equal to)\b")
_COMPLETES = re.compile(r"[^\n=a-z]{0,60}(?:[a-z]+ )?(?:=|equals\b|is \W?\d)")
_CONCLUDES = re.compile(
    r"(?i)(?:^|[,.;:\n] ?|\band )(?:so|therefore|thus|hence|leaving|for a total|in total(?=,)"
    r"|finally|we (?:get|obtain|end up with)|(?:total|answer)(?=:| - )"
    r"|(?:which|that|this) (?:means|leaves|makes|gives|leads to)|the result is)\b"
    r"(?! (?:more|less|fewer) than)"
)
_EXPLAINS = re.compile(r"(?i)\b(?:because|since|check|verify|explanation)\b| \((?=[\d$])")
_DATED = re.compile(r"\b(?:in|since|by|until|of) (?:1\d|20)\d\d$")
_PRONOUN = re.compile(r"(?i)\b(?:(?:no|this|that|which) one\b|one(?= of\b))")
_REJECTED = re.compile(r"\bnot [$£€]?(?=\d)")
_LIST_ITEM = re.compile(r"(?m)^ *(?:[Ss]tep )?(\d\d?)[.):] +\S")


def results(said: Phrase) -> list[int]:
    """The terms of the numbers that a response could be giving as its answer.

    Operands and the numbers of a list never are. If the response announces an answer, draws a
    conclusion or ends on an equation, only the numbers from there on are.
    """
    text, terms = said.text, said.terms
    items = {found.start(1) for found in _LIST_ITEM.finditer(text)}
    items = items if len(items) > 1 else set()
    items |= {found.end() - 3 for found in _PRONOUN.finditer(text)}
    items |= {found.end() for found in _REJECTED.finditer(text)}
    numbers = [i for i, t in enumerate(terms) if t.value is not None and t.start not in items]
    steps = operands(said)
    numbers = [i for i in numbers if i not in steps]
    if len(numbers) < 2:
        return numbers

    def since(pattern: re.Pattern[str]) -> list[int]:
        ends = [found.end() for found in pattern.finditer(text, 0, terms[numbers[-1]].start)]
        return [i for i in numbers if terms[i].start >= ends[-1]] if ends else []

    if announced := since(ANNOUNCES):
        numbers = [i for i in announced if said.sentences[i] == said.sentences[announced[0]]]
    elif steps and numbers[0] == 0 and said.sentences.count(1) < 3 and not since(_CONCLUDES):
        return numbers[:1]  # The answer comes first, and the working follows.
    elif not _DATED.search(text, terms[numbers[-1]].start - 8, terms[numbers[-1]].end):
        numbers = since(_CONCLUDES) or numbers
    if reason := _EXPLAINS.search(text, terms[numbers[0]].end):
        stated = [i for i in numbers if terms[i].start < reason.start()]
        numbers = stated if steps or announced or reason[0] == "because" else numbers
    if steps and (solved := since(_EQUALS)):
        # A number after the last equation counts unless it only repeats an operand.
        seen = {terms[i].key for i in steps}
        last = [i for i in solved if i == solved[0] or terms[i].key not in seen][-1]
        numbers = [i for i in solved if said.sentences[i] == said.sentences[last]]
    return numbers


def operands(said: Phrase) -> set[int]:
    """The terms of the numbers that stand beside an operator."""
    numbers = [i for i, term in enumerate(said.terms) if term.value is not None]
    found: set[int] = set()
    for i, j in pairwise(numbers):
        left, right = said.terms[i], said.terms[j]
        link = right.start - left.end < 40 and _OPERATOR.fullmatch(said.text, left.end, right.start)
        # A dash may also mark a range, so it subtracts only in an equation.
        if link and (not link["unclear"] or _COMPLETES.match(said.text, right.end)):
            found |= {i, j}
    return found
