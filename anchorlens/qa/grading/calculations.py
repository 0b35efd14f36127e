"""Which numbers of a response are its result, and which are only steps on the way to it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from anchorlens.qa.text.normalization import ANSWER_MARKER, RIGHT, Text, keys_of
from anchorlens.qa.text.numbers import DASHES
from anchorlens.qa.text.questions import ParsedQuestion
from anchorlens.qa.text.words import stem_set

# What stands between two operands, with any unit of the first: "16 eggs - 3".
_OPERATOR = re.compile(
    rf"""(?ix) [%)]*(?:\ ?[a-z]+){{0,3}}?\ ?
    (?:[+×*÷^·]|\\times|\\cdot|\\div|\b(?:plus|minus|times|(?:divided|multiplied)\ by)\b
        |(?P<unclear>[{DASHES}/]|\bx\b))
    \ ?[(\\$£€]*"""
)
# Numbers further apart than this are not joined by an operator and a unit.
_MAX_OPERATOR_CHARS = 40
_EQUALS = re.compile(r"=|\b(?:equals|is equal to)\b")
_REST_OF_EQUATION = re.compile(r"[^\n=a-z]{0,60}(?:[a-z]+ )?(?:=|equals\b|is \W?\d)")
_CONCLUSION = re.compile(
    r"(?i)(?:^|[,.;:\n] ?|\band )(?:so|therefore|thus|hence|leaving|for a total|in total(?=,)"
    r"|finally|we (?:get|obtain|end up with)|(?:total|answer)(?=:| - )"
    r"|(?:which|that|this) (?:means|leaves|makes|gives|leads to)|the result is)\b"
    r"(?! (?:more|less|fewer) than)"
)
_EXPLANATION = re.compile(r"(?i)\b(?:because|since|check|verify|explanation)\b| \((?=[\d$])")
_ENDS_IN_YEAR = re.compile(r"\b(?:in|since|by|until|of) (?:1\d|20)\d\d$")
_ONE_AS_PRONOUN = re.compile(r"(?i)\b(?:(?:no|this|that|which) one\b|one(?= of\b))")
_NOT_BEFORE_NUMBER = re.compile(r"\bnot [$£€]?(?=\d)")
_LIST_ITEM = re.compile(r"(?m)^ *(?:[Ss]tep )?(\d\d?)[.):] +\S")
# A first sentence this short, as in "5 pens.", states the answer before the working.
_MAX_OPENING_WORDS = 2
# These ask for a number that has to be worked out, and cannot be copied from a passage.
_CALCULATION_WORDS = stem_set("left remain total altogether now still more each together")


def without_steps(
    matches: Iterator[Sequence[int]], response: Text, gold: Text, parsed: ParsedQuestion
) -> Iterator[Sequence[int]]:
    """Drop the matches of a gold quantity that are operands, premises or intermediate results."""
    if not _is_quantity(gold, parsed.question) or not (found := list(matches)):
        return matches
    results = set(_without_premises(response, result_numbers(response), parsed))
    steps = set(response.numbers) - results
    return (match for match in found if results.intersection(match) or steps.isdisjoint(match))


def _is_quantity(gold: Text, question: Text) -> bool:
    """Whether a gold answer is a number, perhaps with a unit, and is not a year or a title."""
    number, *unit = gold.words
    if not number.is_number or len(unit) > 1 or any(w.is_number or w.has_capital for w in unit):
        return False
    return not (number.is_year and question.positions.keys() & {"when", "year", "date"})


def operands(response: Text) -> set[int]:
    """The indices of the numbers that stand beside an operator."""
    found: set[int] = set()
    for i, j in pairwise(response.numbers):
        left, right = response.words[i], response.words[j]
        if right.start - left.end >= _MAX_OPERATOR_CHARS:
            continue
        link = _OPERATOR.fullmatch(response.text, left.end, right.start)
        # A dash may also mark a range, so it subtracts only in an equation.
        if link and (not link["unclear"] or _REST_OF_EQUATION.match(response.text, right.end)):
            found |= {i, j}
    return found


def result_numbers(response: Text) -> list[int]:
    """The indices of the numbers that a response could be giving as its answer.

    Operands and the numbers of a list never are. If the response announces an answer, draws a
    conclusion or ends on an equation, only the numbers from there on are.
    """
    text, words, sentence_of = response.text, response.words, response.sentence_of
    steps, ignored = operands(response), _offsets_of_non_answers(text)
    numbers = [i for i in response.numbers if i not in steps and words[i].start not in ignored]
    if len(numbers) < 2:
        return numbers

    def after_last(pattern: re.Pattern[str]) -> list[int]:
        ends = [found.end() for found in pattern.finditer(text, 0, words[numbers[-1]].start)]
        return [i for i in numbers if words[i].start >= ends[-1]] if ends else []

    if announced := after_last(ANSWER_MARKER):
        numbers = [i for i in announced if sentence_of[i] == sentence_of[announced[0]]]
    elif concluded := after_last(_CONCLUSION):
        if not _ENDS_IN_YEAR.search(response.before(words[numbers[-1]].end)):
            numbers = concluded
    elif steps and numbers[0] == 0 and sentence_of.count(1) <= _MAX_OPENING_WORDS:
        return numbers[:1]
    reason = _EXPLANATION.search(text, words[numbers[0]].end)
    if reason and (steps or announced or reason[0] == "because"):
        numbers = [i for i in numbers if words[i].start < reason.start()]
    if steps and (solved := after_last(_EQUALS)):
        # A number after the last equation counts unless it only repeats an operand.
        operand_keys = keys_of(words[i] for i in steps)
        last = [i for i in solved if i == solved[0] or words[i].key not in operand_keys][-1]
        numbers = [i for i in solved if sentence_of[i] == sentence_of[last]]
    return numbers


def _offsets_of_non_answers(text: str) -> set[int]:
    """Where the numbers of a list start, the "one" of "no one", and the 20 of "not 20"."""
    items = {found.start(1) for found in _LIST_ITEM.finditer(text)}
    offsets = {found.end() - len("one") for found in _ONE_AS_PRONOUN.finditer(text)}
    offsets |= {found.end() for found in _NOT_BEFORE_NUMBER.finditer(text)}
    return offsets | items if len(items) > 1 else offsets


def _without_premises(response: Text, numbers: list[int], parsed: ParsedQuestion) -> list[int]:
    """Of some numbers of a response, those that do not just restate a word problem's premises.

    In "Tia eats 4, and 3 are left" only 3 is kept, if the problem has "eats 4".
    """
    problem, words, sentence_of = parsed.full, response.words, response.sentence_of
    n_premises = sum(not problem.words[i].is_year for i in problem.numbers)
    if not parsed.has_context or len(numbers) < 2 or n_premises < 2:
        return numbers
    kept = [i for i in numbers if not _is_premise(response, i, problem)]
    asked_for = _CALCULATION_WORDS & parsed.question.positions.keys()
    closing = [i for i in kept if sentence_of[i] == sentence_of[-1]]
    if len(closing) == 1 and asked_for & keys_of(words[closing[0] :]):
        return closing  # "She has 5 left" ends a response to "How many are left?".
    new = [i for i in kept if words[i].key not in problem.positions and not words[i].is_year]
    if len({sentence_of[i] for i in new}) > 1:
        return _in_answering_sentence(response, new, parsed.question)
    if not asked_for:
        return kept if new and "(" not in response.text else numbers
    only_restates = _CALCULATION_WORDS.isdisjoint(response.positions) and kept != numbers
    return [] if only_restates and not problem.lacks_any(words) else new or kept


def _is_premise(response: Text, i: int, problem: Text) -> bool:
    """Whether the problem has number `i` after the same word, and not with another unit."""
    unit = response.adjacent(i, RIGHT)
    for j in problem.occurrences(response.words[i].key):
        lead, given_unit = problem.words[j - 1], problem.adjacent(j, RIGHT)
        if i == 0 or j == 0 or lead.is_stopword or lead.key != response.words[i - 1].key:
            continue
        if not (unit and given_unit) or unit.key == given_unit.key:
            return True
        if unit.key not in problem.positions:  # It is another word for the same unit.
            return True
    return False


def _in_answering_sentence(response: Text, numbers: list[int], question: Text) -> list[int]:
    """The numbers of the sentence that has most of the question's words, or the last such."""
    counts: Counter[int] = Counter()
    for key in keys_of(question.content):
        counts.update({response.sentence_of[i] for i in response.positions.get(key, [])})
    best = max((response.sentence_of[i] for i in numbers), key=lambda n: (counts[n], n))
    return [i for i in numbers if response.sentence_of[i] == best]
