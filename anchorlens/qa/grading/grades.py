"""Whether a response gives one of the gold answers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice

from anchorlens.qa.grading.arithmetic import results
from anchorlens.qa.grading.assertions import is_asserted
from anchorlens.qa.grading.echoes import is_echo, own_numbers, without_question
from anchorlens.qa.grading.matching import find
from anchorlens.qa.grading.multiple_choice import names_an_option, picks, right_options
from anchorlens.qa.grading.refusals import is_abstention
from anchorlens.qa.grading.yes_no import expected_verdict, opening_verdict, stated_verdict, verdict
from anchorlens.qa.text.markup import without_markup
from anchorlens.qa.text.phrases import Phrase
from anchorlens.qa.text.question_parts import QuestionParts, split_question
from anchorlens.qa.text.terms import is_year

_FEW_ALIASES = 4
_DATE_WORDS = frozenset(["when", "year", "date"])
_SCENE = re.compile(r"(?i)(?:if|when|while|although|because|in|on|at|for|as|according|\w+ly)\b")
_ASIDE = re.compile(r"(?:who|which|as|or) ")
# A response that loops can repeat the gold answer thousands of times, and adds nothing by it.
_MOST_MENTIONS = 32


def grade(response: str, aliases: Iterable[str] | str, question: str = "") -> bool:
    """Whether a response gives any of the gold answers.

    Whole words are compared, without case, accents, articles or endings. Numbers match in digits
    or words, dates in any order, and names in shorter forms. An answer that is denied, corrected,
    one of several guesses or a step in a calculation does not count. An abstention is right only
    if a gold answer has the same words.

    Args:
        response: What the model said.
        aliases: The gold answers. For multiple choice, the right option's text or letter.
        question: If given, words that the response only repeats from it earn nothing. If it ends
            with options ("A. Iron B. Mercury"), the response must pick the right one and no other.
    """
    aliases = [aliases] if isinstance(aliases, str) else list(aliases)
    parts = split_question(question)
    if response.strip() not in (*aliases, *parts.options):  # An answer may be code: "__init__".
        response = without_markup(response)
    if parts.options and (right := _right_options(aliases, parts)):
        chosen = set() if is_abstention(response, question) else _chosen(response, parts)
        return bool(chosen) and chosen <= right
    return _gives(response, aliases, parts)


def _right_options(aliases: list[str], question: QuestionParts) -> set[int]:
    """The options that the aliases name, or else the only one that gives a gold answer."""
    options = question.options
    if named := right_options(aliases, options):
        return named
    alike = {options.index(option) for option in options if grade(option, aliases)}
    return alike if len(alike) == 1 else set()


def _chosen(response: str, question: QuestionParts) -> set[int]:
    """The options that a response picks. If it names none, those that it gives in other words."""
    options = question.options
    if (found := picks(response, question)) or names_an_option(response, options):
        return {mention.option for mention in found}
    return {options.index(option) for option in options if _gives(response, [option], question)}


def _gives(response: str, aliases: list[str], question: QuestionParts) -> bool:
    said = Phrase.of(response)
    golds = [form for alias in aliases for form in _forms(alias)]
    if not said.terms or not golds:
        return False
    if any(said.text.strip().rstrip(".") == gold.text.strip().rstrip(".") for gold in golds):
        return True
    if is_abstention(response):
        return any(is_abstention(gold.text) and _has_words_of(said, gold) for gold in golds)
    if (expected := expected_verdict(golds)) is not None:
        return verdict(said, question.asked) == expected
    if (expected := opening_verdict(aliases)) is not None and (stated := stated_verdict(said)):
        rest = said.within(stated[1][1], len(said.text))
        if stated[0] != expected or not any(map(question.asked.lacks, rest)):
            return stated[0] == expected
    said = without_question(said, question)
    # A long list holds the short forms already, and parts of its odder entries mean other things.
    main = len(golds) if len(aliases) <= _FEW_ALIASES else len(_forms(aliases[0]))
    keys = {key for gold in golds for key in gold.places}
    return any(
        is_asserted(said, found, gold, question, keys)
        for n, gold in enumerate(golds)
        for found in _answers(said, gold, question, partly=n < main)
    )


def _has_words_of(said: Phrase, gold: Phrase) -> bool:
    """Whether a response has a gold answer's words, as "No comment" has "I have no comment"."""
    return all(term.key in said.places for term in gold.content)


@lru_cache(maxsize=2**14)
def _forms(alias: str) -> tuple[Phrase, ...]:
    """An alias, and it without its asides: "Tucson, Arizona", "Poker (game)", "x or y"."""
    bare = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", " ", alias)
    forms = [alias, bare]
    if opening_verdict([alias]) is not None:
        forms.append(re.sub(r"(?i)^(?:yes|no)[,.;:] ", "", bare))
    elif not (whole := Phrase.of(bare)).is_negated or not whole.is_statement:
        forms += re.split(r",? or (?!more|less|older|younger|later|earlier|so\b)", bare)
        forms += re.findall(r"^(\S+ \S+ \S+) (?:II|III|IV)$", bare)  # Not "King Henry IV".
        head, comma, tail = bare.partition(", ")
        # The "In the US" of "In the US, it is legal" only sets the scene.
        is_scene = whole.is_statement and _SCENE.match(bare) and not _ASIDE.match(tail)
        if comma and not (is_scene or re.search(r"\d", head) or re.search(r",.*,| and | & ", tail)):
            forms.append(head)
    return tuple(form for form in map(Phrase.of, dict.fromkeys(forms)) if form.terms)


def _is_quantity(gold: Phrase, asked: Phrase) -> bool:
    """Whether a gold answer is a number, perhaps with a unit, and is not a year or a title."""
    number, *unit = gold.terms
    is_date = is_year(number) and not _DATE_WORDS.isdisjoint(asked.places)
    is_unit = len(unit) < 2 and not any(t.value is not None or t.word.is_capital for t in unit)
    return number.value is not None and is_unit and not is_date


def _answers(
    said: Phrase, gold: Phrase, question: QuestionParts, partly: bool
) -> Iterator[Sequence[int]]:
    """The matches of a gold answer that are neither an echo of the question nor a step in a sum."""
    matches = find(said, gold, question.asked, partly)
    if _is_quantity(gold, question.asked) and (every := list(matches)):
        own = set(own_numbers(said, results(said), question))
        steps = {i for i, term in enumerate(said.terms) if term.value is not None} - own
        matches = (found for found in every if own & set(found) or steps.isdisjoint(found))
    for found in islice(matches, _MOST_MENTIONS):
        if not is_echo(said, found, question, gold):
            yield found
