"""Whether a response asserts a gold answer that it mentions."""

from collections.abc import Container, Sequence

from anchorlens.qa.grading.bounds import is_bound
from anchorlens.qa.grading.denials import announces_another, is_corrected, is_denied
from anchorlens.qa.grading.hedges import is_hedged
from anchorlens.qa.text.phrases import Phrase
from anchorlens.qa.text.question_parts import QuestionParts
from anchorlens.qa.text.terms import MONTHS, is_year
from anchorlens.qa.text.words import Span


def is_asserted(
    said: Phrase, found: Sequence[int], gold: Phrase, question: QuestionParts, golds: Container[str]
) -> bool:
    """Whether a response stands by a match of a gold answer. `golds` has every alias's keys."""
    span, asked = _whole_mention(said, found, golds), question.asked
    return not (
        (not gold.is_negated and is_denied(said, span, asked))
        or is_corrected(said, span, asked, golds)
        or announces_another(said, asked, golds)
        or is_hedged(said, span, asked, golds)
        or is_bound(said, said.span(found), gold, question)
    )


def _whole_mention(said: Phrase, found: Sequence[int], golds: Container[str]) -> Span:
    """A match with the rest of its name or date. "Not Jane Austen" denies "Austen" too."""
    ends = [min(found), max(found)]
    matched = {said.terms[i].key for i in found}
    for n, side in enumerate((-1, +1)):
        edge = ends[n]
        for i in range(edge + side, edge + 9 * side, side):
            if not 0 <= i < len(said.terms) or said.sentences[i] != said.sentences[edge]:
                break
            term = said.terms[i]
            is_part = said.joined(i + (side < 0)) and said.is_name(i) and said.is_name(i - side)
            is_date = side < 0 and is_year(said.terms[edge]) and edge - i < 3
            is_date &= term.key in MONTHS or (term.value or 32) < 32
            is_gold = term.key in golds and term.key not in matched
            if term.word.key in ("or", "nor", "not", "neither") or not (
                is_gold or is_part or is_date
            ):
                break
            if not term.word.is_function:
                ends[n] = i
    return said.span(ends)
