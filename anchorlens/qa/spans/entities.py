"""The key entity of a response, found without the gold answer, which would leak the label."""

from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from anchorlens.errors import AnchorlensError
from anchorlens.qa.grading.arithmetic import operands, results
from anchorlens.qa.grading.multiple_choice import picks
from anchorlens.qa.grading.refusals import is_abstention
from anchorlens.qa.spans.sentences import Sentence
from anchorlens.qa.text.phrases import Phrase
from anchorlens.qa.text.question_parts import split_question
from anchorlens.qa.text.words import has_words
from anchorlens.tokens.tokenizing import Span

if TYPE_CHECKING:
    from anchorlens.qa.spans.reader import Reading

_LONGEST = 12

# What a span loses, in the reader's logits, for each way of being a poor answer.
_ECHO = 4.0  # It has no word that the question lacks.
_WEAK_EDGE = 3.0  # It starts or ends on a small word, or one from the question.
_SPLIT_NAME = 3.0
_LATER_ITEM = 3.0  # It starts after "and", so the first item of a list is passed over.
_BREAK = 3.0  # For each clause or line that it runs into.
_PER_WORD = 1.5  # For each word after the third.


def answer_spans(questions: Sequence[str], responses: Sequence[str]) -> list[Span | None]:
    """Find the words of each response that are its answer.

    Rules settle a bare answer, the letter or text of an option, the result of a calculation, and a
    sentence that adds one name or number to the question's own words. The rest go to a small
    extractive model, which is loaded on first need.

    Returns:
        For each response a `(start, end)` span of characters; None if it has no words or abstains.
    """
    if isinstance(responses, str) or len(questions) != len(responses):
        raise AnchorlensError("Give a list of questions and a list of as many responses.")
    pairs = list(zip(questions, responses, strict=True))
    answered = [pair for pair in pairs if has_words(pair[1]) and not is_abstention(*pair[::-1])]
    spans = {pair: _span_by_rule(*pair) for pair in dict.fromkeys(answered)}
    if hard := [pair for pair, span in spans.items() if span is None]:
        from anchorlens.qa.spans.reader import read_responses  # Only now is torch needed.

        sentences = [_sentence(*pair) for pair in hard]
        readings = read_responses([s.question for s in sentences], [s.text for s in sentences])
        spans.update(zip(hard, map(best_span, sentences, readings), strict=True))
    return [spans.get(pair) for pair in pairs]


def _sentence(question: str, response: str) -> Sentence:
    """A response beside its question. If the answer comes from a passage, the passage is left out.

    That is taken to be so when the response has no name or number that the passage lacks.
    """
    parts = split_question(question)
    whole = Sentence(parts.stem, response)
    if parts.asked.text == parts.whole.text or any(
        is_new and whole.is_name(i) for i, is_new in enumerate(whole.new) if not whole.breaks(i)
    ):
        return whole
    return Sentence(parts.asked.text, response)


def _span_by_rule(question: str, response: str) -> Span | None:
    """The option that a response picks, the result of its calculation, or its plain answer."""
    parts, sentence = split_question(question), _sentence(question, response)
    if parts.options and (found := picks(response, parts)):
        same = [mention for mention in found if mention.option == found[0].option]
        return min(same, key=lambda mention: mention.is_letter)[:2]
    if (
        "=" in response
        and operands(said := Phrase.as_typed(response))
        and (numbers := results(said))
    ):
        return said.span(numbers[:1])
    return sentence.plain_answer()


def best_span(sentence: Sentence, reading: "Reading") -> Span:
    """The span that the reader rates highest, once echoes and run-ons are marked down."""
    starts, ends = _by_word(sentence, reading)
    if not (n := len(starts)):
        return sentence.span(0, len(sentence.words) - 1)
    first, last = np.nonzero(np.tri(n, k=_LONGEST - 1, dtype=bool) & ~np.tri(n, k=-1, dtype=bool))
    new = np.array(sentence.new[:n])
    splits = np.array([sentence.splits(i) for i in range(n + 1)])
    breaks = np.cumsum([sentence.breaks(i) for i in range(n)])
    later = np.array([False] + [word.key in ("and", "or") for word in sentence.words[: n - 1]])
    news = np.cumsum([0, *new])
    starts -= _SPLIT_NAME * splits[:-1] + _WEAK_EDGE * ~new + _LATER_ITEM * later
    ends -= _SPLIT_NAME * splits[1:] + _WEAK_EDGE * ~new
    costs = (
        _ECHO * (news[last + 1] == news[first])
        + _BREAK * (breaks[last] - breaks[first])
        + _PER_WORD * np.maximum(last - first - 2, 0)
    )
    best = np.argmax(starts[first] + ends[last] - costs)
    return sentence.span(first[best], last[best])


def _by_word(
    sentence: Sentence, reading: "Reading"
) -> tuple[Float[np.ndarray, " word"], Float[np.ndarray, " word"]]:
    """The best start and end score among the tokens of each word that the reader saw."""
    starts, ends = np.array(reading.spans).reshape(-1, 2).T
    # A quote or currency sign that touches a word carries the score for starting there.
    tokens = [(ends >= word.start) & (starts < word.end) for word in sentence.words[: len(ends)]]
    seen = list(takewhile(np.any, tokens))
    return (
        np.array([reading.starts[mask].max() for mask in seen], dtype=float),
        np.array([reading.ends[mask].max() for mask in seen], dtype=float),
    )
