"""Whether a response gives the gold answer, or only repeats words that the question holds too."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby, takewhile

from anchorlens.qa.text.phrases import Phrase, stems
from anchorlens.qa.text.question_parts import QuestionParts
from anchorlens.qa.text.terms import is_year

_COMPARES = re.compile(r"\b(?:between|out of|which of|of the two)\b", re.IGNORECASE)
# These ask for a number that has to be worked out, and cannot be copied from a passage.
_WORKED_OUT = stems("left remain total altogether now still more each together")


def without_question(said: Phrase, question: QuestionParts) -> Phrase:
    """A response without any word-for-word copy of the question."""
    text = said.text
    for part in (question.stem, question.asked.text):
        if part.count(" ") > 2:
            text = text.replace(part.strip(), "\n")
    return said if text == said.text else Phrase.as_typed(text)


def is_echo(said: Phrase, found: Sequence[int], question: QuestionParts, gold: Phrase) -> bool:
    """Whether a match only repeats the sentence that asks. Repeating a passage is answering."""
    asked = question.asked
    keys = {said.terms[i].key for i in found if not said.terms[i].word.is_function}
    if not keys or not keys <= asked.places.keys():
        return False
    if len(found) == len(gold.terms) and (gold.is_statement or gold.is_negated > asked.is_negated):
        return False
    if rivals := _rivals(asked, gold):
        return not _chooses(said, keys, rivals)
    is_whole = all(term.key in keys for term in gold.content)
    if any(len(said.places[key]) > len(asked.places[key]) for key in keys):
        return not is_whole and not all(said.is_name(i) for i in found)
    if {t.key for t in said.content} == {t.key for t in gold.content}:
        return False
    # "The capital is Singapore" does answer "What is the capital of Singapore?".
    return not is_whole or _is_copied(said, found, asked) or any(map(asked.lacks, said.terms))


def _is_copied(said: Phrase, found: Sequence[int], source: Phrase) -> bool:
    """Whether a mention has the same word beside it as in the source, or is a possessive."""
    first, last = min(found), max(found)
    if said.terms[last].word.text.endswith(("'s", "’s")):
        return True
    for i, side in ((first, -1), (last, +1)):
        if not 0 <= i + side < len(said.terms) or (near := said.terms[i + side]).key in (
            "is",
            "was",
        ):
            continue
        places = [j + side for j in source.places.get(said.terms[i].key, [])[:8]]
        if any(0 <= j < len(source.terms) and source.terms[j].key == near.key for j in places):
            return True
    return False


def own_numbers(said: Phrase, numbers: list[int], question: QuestionParts) -> list[int]:
    """Of the numbers of a response, those that do not just restate what the question gives.

    In "Tia eats 4, and 3 are left" only 3 is the response's own, if the question has "eats 4".
    """
    whole, asked = question.whole, question.asked
    facts = [term for term in whole.terms if term.value is not None and not is_year(term)]
    if whole.text == asked.text or len(numbers) < 2 or len(facts) < 2:
        return numbers
    own = [i for i in numbers if not _is_given(said, i, whole)]
    last = [i for i in own if said.sentences[i] == said.sentences[-1]]
    closing = {t.key for t in said.terms[last[0] :]} if len(last) == 1 else set()
    if closing & _WORKED_OUT & asked.places.keys():  # "She has 5 left" asked how many are left.
        return last
    new = [i for i in own if said.terms[i].key not in whole.places and not is_year(said.terms[i])]
    if len({said.sentences[i] for i in new}) > 1:
        return _in_answering_sentence(said, new, asked)
    if _WORKED_OUT.isdisjoint(asked.places):
        return own if new and "(" not in said.text else numbers
    is_restated = not any(map(whole.lacks, said.terms)) and _WORKED_OUT.isdisjoint(said.places)
    return [] if is_restated and own != numbers else new or own


def _is_given(said: Phrase, i: int, whole: Phrase) -> bool:
    """Whether the question has a number after the same word, and counts nothing else with it."""
    unit = said.beside(i, +1)
    for j in whole.places.get(said.terms[i].key, [])[:8]:
        if i and j and (lead := whole.terms[j - 1]).key == said.terms[i - 1].key:
            theirs = whole.beside(j, +1)
            is_other = unit and theirs and unit.key != theirs.key and unit.key in whole.places
            if not is_other and not lead.word.is_function:
                return True
    return False


def _in_answering_sentence(said: Phrase, numbers: list[int], asked: Phrase) -> list[int]:
    """The numbers of the sentence that has most of the question's words, or the last such."""
    keys = {term.key for term in asked.content}
    shared = {(n, t.key) for n, t in zip(said.sentences, said.terms, strict=True) if t.key in keys}
    counts = Counter(n for n, _ in shared)
    best = max((said.sentences[i] for i in numbers), key=lambda n: (counts[n], n))
    return [i for i in numbers if said.sentences[i] == best]


def _rivals(asked: Phrase, gold: Phrase) -> set[str]:
    """In a question that offers a choice, the words that name the options other than the gold."""
    links = asked.places.get("or") or (
        asked.places.get("and", []) if _COMPARES.search(asked.text) else []
    )
    for link in links:
        sides = [_option(asked, link, step) for step in (-1, 1)]
        listed = {t.key for t in asked.terms[max(link - 8, 0) : link] if asked.text[t.end] == ","}
        if any(side & gold.places.keys() for side in [*sides, listed]):
            return set.union(*sides) - gold.places.keys()
    return set()


def _option(asked: Phrase, link: int, step: int) -> set[str]:
    """The name next to an "or" on one side, or failing that the one word."""
    side = asked.terms[:link][::-1] if step < 0 else asked.terms[link + 1 :]
    name = takewhile(lambda t: t.word.is_capital or t.value is not None or t.key == "of", side)
    return {t.key for t in list(name) or side[:1] if not t.word.is_function}


def _chooses(said: Phrase, keys: set[str], rivals: set[str]) -> bool:
    """Whether the gold option is named first, once any repetition of "A or B" is passed."""
    named = [(i, t.key in keys) for i, t in enumerate(said.terms) if t.key in keys | rivals]
    turns = [list(run) for _, run in groupby(named, key=lambda mention: mention[1])]
    if len(turns) > 1:
        gap = [t.key for t in said.terms[turns[0][-1][0] + 1 : turns[1][0][0]]]
        if len(gap) <= 3 and {"or", "and"} & set(gap):
            second = [said.terms[i].key for i, _ in turns[1]]
            turns = turns[1:] if len(set(second)) < len(second) else turns[2:]
    return bool(turns) and turns[0][0][1]
