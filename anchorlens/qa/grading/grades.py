"""Grading a response against the gold answers, by rules for English.

The first of steps 2 to 4 that applies decides the grade. Otherwise steps 5 to 7 do.

1. Strip markup from the response, and split any options off the question. Normalise the response,
   the question and each gold answer into a `Text` (`text/normalization.py`).
2. If there are options, the response must pick the right one and no other (`multiple_choice.py`).
3. A response that equals a gold answer is right. One that abstains is wrong, unless a gold answer
   abstains in the same words (`refusals.py`).
4. If the gold answer is yes or no, the response must say the same (`yes_no.py`).
5. Find the matches of each gold answer in the response. A match is a sequence of word indices. It
   can be exact or the same number or date (`matching.py`), another form of a name (`names.py`), or
   enough of the gold answer's words (`overlap.py`).
6. Drop each match that the response does not give as its answer. It may be a step in a calculation
   (`calculations.py`), repeat the question (`repetition.py`), be negated or corrected
   (`negation.py`), or be one of several guesses or the limit of a range (`hedges.py`).
7. The response is right if a match is left, and it announces no other final answer.

In all these files `response`, `gold` and `question` are `Text`s, and `question` is only the
sentence that asks. `gold_keys` has the keys of the words of all gold answers together.

The thresholds are heuristics. After changing one, run `scripts/score_qa.py`, which measures the
agreement with human labels.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice

from anchorlens.qa.grading import multiple_choice, negation, yes_no
from anchorlens.qa.grading.calculations import without_steps
from anchorlens.qa.grading.hedges import is_bound, is_one_of_several
from anchorlens.qa.grading.matching import find_matches
from anchorlens.qa.grading.refusals import is_abstention
from anchorlens.qa.grading.repetition import repeats_question, without_question
from anchorlens.qa.text.normalization import Text, normalize, without_markup
from anchorlens.qa.text.questions import ParsedQuestion, parse_question

# With more aliases than this, only the first may match in part. A long list already holds the
# short forms, and parts of its odder entries mean other things.
_MAX_PARTIAL_ALIASES = 4
# A response that loops can repeat the gold answer thousands of times, and adds nothing by it.
_MAX_MATCHES = 32
_INTRODUCTORY_CLAUSE = re.compile(
    r"(?i)(?:if|when|while|although|because|in|on|at|for|as|according|\w+ly)\b"
)
_RELATIVE_CLAUSE = re.compile(r"(?:who|which|as|or) ")


def grade(response: str, aliases: Iterable[str] | str, question: str = "") -> bool:
    """Decide whether a response gives any of the gold answers.

    Whole words are compared, without case, accents, articles or endings. Numbers match in digits
    or words, dates in any order, and names in shorter forms. An answer does not count if it is
    negated, corrected, one of several guesses or a step in a calculation. An abstention is right
    only if a gold answer has the same words.

    Args:
        response: What the model said.
        aliases: The gold answers, or one of them. For multiple choice, the right option's text or
            letter.
        question: If given, words that the response only repeats from it do not count. If it ends
            with options ("A. Iron B. Mercury"), the response must pick the right one and no other.

    Returns:
        True if the response is right.

    Example:
        >>> al.qa.grade("It was Wilhelm Rontgen.", ["Wilhelm Conrad Röntgen"])
        True
        >>> al.qa.grade("It isn't Nairobi.", ["Nairobi"], "What is the capital of Kenya?")
        False
    """
    aliases = [aliases] if isinstance(aliases, str) else list(aliases)
    parsed = parse_question(question)
    if response.strip() not in (*aliases, *parsed.options):  # An answer may be code: "__init__".
        response = without_markup(response)
    if parsed.options and (right := _right_options(aliases, parsed.options)):
        picked = set() if is_abstention(response, question) else _picked_options(response, parsed)
        return bool(picked) and picked <= right
    return _grade_free_form(response, aliases, parsed)


def _right_options(aliases: list[str], options: Sequence[str]) -> set[int]:
    """The options that the aliases name, or else the only one that gives a gold answer."""
    mentions = [multiple_choice.sole_mention(alias, options) for alias in aliases]
    if named := {mention.option for mention in mentions if mention}:
        return named
    similar = {options.index(option) for option in options if grade(option, aliases)}
    return similar if len(similar) == 1 else set()


def _picked_options(response: str, parsed: ParsedQuestion) -> set[int]:
    """The options that a response picks. If it names none, those that it gives in other words."""
    options = parsed.options
    picks = multiple_choice.find_picks(response, parsed)
    if picks or multiple_choice.find_mentions(normalize(response, keep_offsets=True), options):
        return {mention.option for mention in picks}
    return {options.index(text) for text in options if _grade_free_form(response, [text], parsed)}


def _grade_free_form(text: str, aliases: list[str], parsed: ParsedQuestion) -> bool:
    """Steps 3 to 7."""
    response = normalize(text)
    golds = [gold for alias in aliases for gold in _gold_forms(alias)]
    if not response.words or not golds:
        return False
    if response.text.strip().rstrip(".") in (gold.text.strip().rstrip(".") for gold in golds):
        return True
    if is_abstention(text):  # "No comment" is right for "I have no comment".
        abstaining = (gold for gold in golds if is_abstention(gold.text))
        return any(all(w.key in response.positions for w in gold.content) for gold in abstaining)
    if (is_right := yes_no.grade_yes_no(response, aliases, golds, parsed.question)) is not None:
        return is_right

    response = without_question(response, parsed)
    gold_keys = {key for gold in golds for key in gold.positions}
    n_partial = len(golds) if len(aliases) <= _MAX_PARTIAL_ALIASES else len(_gold_forms(aliases[0]))
    for n, gold in enumerate(golds):
        matches = find_matches(response, gold, parsed.question, partial=n < n_partial)
        for match in islice(without_steps(matches, response, gold, parsed), _MAX_MATCHES):
            if _is_asserted(response, match, gold, parsed, gold_keys):
                return not negation.announces_other_answer(response, parsed.question, gold_keys)
    return False


def _is_asserted(
    response: Text, match: Sequence[int], gold: Text, parsed: ParsedQuestion, gold_keys: set[str]
) -> bool:
    """Whether a response gives a match as its answer, and does not only mention it."""
    question = parsed.question
    span = negation.whole_mention(response, match, gold_keys)
    return not (
        repeats_question(response, match, gold, question)
        or (not gold.is_negated and negation.is_negated(response, span, question))
        or negation.is_corrected(response, span, question, gold_keys)
        or is_one_of_several(response, span, question, gold_keys)
        or is_bound(response, response.span(match), gold, parsed)
    )


@lru_cache(maxsize=2**14)
def _gold_forms(alias: str) -> tuple[Text, ...]:
    """An alias, then the parts that can stand for it: "Poker" for "Poker (game)", and so on."""
    bare = re.sub(r"\([^()]*\)|\[[^\[\]]*\]", " ", alias)
    forms = [alias, bare]
    if opening := yes_no.OPENS_SENTENCE.match(alias):  # "No, bats are not blind"
        forms.append(bare[opening.end() :])
    elif not (whole := normalize(bare)).is_negated or not whole.is_sentence:
        forms += re.split(r",? or (?!more|less|older|younger|later|earlier|so\b)", bare)
        # "Henry Ford Jones II" needs no numeral, but "Henry IV" does.
        forms += re.findall(r"^(\S+ \S+ \S+) (?:II|III|IV)$", bare)
        # "Tucson" stands for "Tucson, Arizona", but "In the US" not for "In the US, it is legal".
        head, comma, tail = bare.partition(", ")
        is_introduction = _INTRODUCTORY_CLAUSE.match(bare) and not _RELATIVE_CLAUSE.match(tail)
        is_date_or_list = re.search(r"\d", head) or re.search(r",.*,| and | & ", tail)
        if comma and not (is_date_or_list or (is_introduction and whole.is_sentence)):
            forms.append(head)
    return tuple(form for form in map(normalize, dict.fromkeys(forms)) if form.words)
