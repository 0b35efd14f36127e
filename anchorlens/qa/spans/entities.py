"""The words of a response that are its answer.

The gold answer is never used, because a span that depends on it would leak the label to a probe.

1. Rules settle the option that a response picks, the result of a calculation, a yes or no, a bare
   answer, and a sentence that adds one name or number to the question's words.
2. For the other responses an extractive model scores every span (`reader.py`). Penalties mark down
   the spans that repeat the question, split a name or run on, and the best span is the answer.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice, takewhile

import numpy as np
from jaxtyping import Float

from anchorlens.errors import AnchorlensError
from anchorlens.qa.grading.calculations import operands, result_numbers
from anchorlens.qa.grading.multiple_choice import find_picks
from anchorlens.qa.grading.refusals import is_abstention
from anchorlens.qa.text.lexicon import NAME_CONNECTORS, SPAN_FILLERS, VERBS
from anchorlens.qa.text.normalization import Text, normalize
from anchorlens.qa.text.numbers import sign_start
from anchorlens.qa.text.questions import parse_question
from anchorlens.qa.text.words import ARTICLES, AUXILIARIES, Word, has_words, split_words, stem
from anchorlens.tokens.spans import Span

_LIST_ITEM = re.compile(r"(?m)^ *(\d\d?)[.)] +\S")
_YES_OR_NO = re.compile(r"(?i)\W*(?:yes[,.;:!]|no[,;:!]|no\.\s+\D)")
_CURRENCY = re.compile(r"(?<!\w)[$£€#]")
# Few names are longer than this, so the rules leave a longer answer to the reader.
_MAX_RULE_WORDS = 5
# The reader's spans are searched up to the first length, and are penalised beyond the second.
_MAX_SPAN_WORDS, _FREE_WORDS = 12, 3
# What a span loses, in the reader's logits, for each way of being a poor answer.
_NOTHING_NEW_PENALTY = 4.0  # It has no word that the question lacks.
_EDGE_PENALTY = 3.0  # It starts or ends on a stopword, or on a word from the question.
_SPLIT_NAME_PENALTY = 3.0  # It starts or ends inside a name.
_LATER_ITEM_PENALTY = 3.0  # It starts after "and", so the first item of a list is passed over.
_CLAUSE_PENALTY = 3.0  # For each clause or line that it runs into.
_WORD_PENALTY = 1.5  # For each word beyond the free ones.


def answer_spans(questions: Sequence[str], responses: Sequence[str]) -> list[Span | None]:
    """Find the words of each response that are its answer.

    Rules settle a bare answer, the letter or text of an option, the result of a calculation, and a
    sentence that adds one name or number to the question's own words. The rest go to a small
    extractive model, which is downloaded and loaded when it is first needed.

    Args:
        questions: The questions that were asked.
        responses: What the model said to each.

    Returns:
        For each response a `(start, end)` span of characters, or None if it has no words or
        abstains.

    Raises:
        AnchorlensError: If the two lists differ in length, or the extractive model is needed and
            cannot be loaded.

    Example:
        >>> al.qa.answer_spans(["What is the capital of Peru?"] * 2, ["It is Lima.", "No idea."])
        [(6, 10), None]
    """
    if isinstance(responses, str) or len(questions) != len(responses):
        raise AnchorlensError("Give a list of questions and a list of as many responses.")
    pairs = list(zip(questions, responses, strict=True))
    spans = {
        (question, response): _span_by_rule(question, response)
        for question, response in dict.fromkeys(pairs)
        if has_words(response) and not is_abstention(response, question)
    }
    if unsettled := [pair for pair, span in spans.items() if span is None]:
        from anchorlens.qa.spans.reader import read_responses  # Only now is torch needed.

        inputs = [prepare(*pair) for pair in unsettled]
        outputs = read_responses([q for q, _ in inputs], [response.text for _, response in inputs])
        for pair, (question, response), logits in zip(unsettled, inputs, outputs, strict=True):
            spans[pair] = best_span(question, response, *logits)
    return [spans.get(pair) for pair in pairs]


def prepare(question: str, text: str) -> tuple[str, Text]:
    """The part of a question that does not hold the answer, and the words of the response.

    If the response has no name or number that a passage in the question lacks, the answer is taken
    to come from that passage, and only the sentence that asks is returned.
    """
    items = {found.start(1) for found in _LIST_ITEM.finditer(text)}
    words = split_words(text)
    response = Text(text, [word for word in words if word.start not in items] or words)
    parsed = parse_question(question)
    is_from_passage = parsed.has_context and not any(
        _is_new(word, parsed.stem) and _is_name_or_number(word) and not _starts_clause(response, i)
        for i, word in enumerate(response.words)
    )
    return parsed.question.text if is_from_passage else parsed.stem, response


def _span_by_rule(question: str, text: str) -> Span | None:
    """The answer, where it takes no model to find it."""
    parsed = parse_question(question)
    if parsed.options and (picks := find_picks(text, parsed)):
        mentions = [mention for mention in picks if mention.option == picks[0].option]
        best = min(mentions, key=lambda mention: mention.is_letter)  # Its text before its letter.
        return best.start, best.end
    if "=" in text:
        calculation = normalize(text, keep_offsets=True)
        if operands(calculation) and (results := result_numbers(calculation)):
            return calculation.span(results[:1])
    question, response = prepare(question, text)
    words = response.words
    if _YES_OR_NO.match(text):
        return _span(response, 0, 0)
    new = [i for i, word in enumerate(words) if _is_new(word, question)]
    name = _only_new_name(response, new)
    if not _is_bare_answer(question, response):
        return name
    # "Kanpur, India" repeats a name from the question and then places it.
    lead = text[: words[new[0]].start] if new else ""
    if name and words[0].has_capital and re.search(r"(?:,| in)(?: the)? $", lead):
        return name
    has_article = words[0].text in ARTICLES and len(words) > 1
    return _span(response, 1 if has_article else 0, len(words) - 1)


def _is_bare_answer(question: str, response: Text) -> bool:
    """Whether the response is an answer and nothing else."""
    words = response.words
    if not 1 < len(words) <= _MAX_RULE_WORDS:
        return len(words) == 1
    lower = [word.folded for word in words if not word.has_capital]
    has_verb = any(w in AUXILIARIES or (w in VERBS and stem(w) in _stems(question)) for w in lower)
    has_two_parts = re.search(r"(?:[:!?]\s|\n|\w{4}\. )\W*\w", response.text.strip())
    return not (has_verb or has_two_parts or words[0].text.lower() in ("it's", "it’s"))


def _only_new_name(response: Text, new: list[int]) -> Span | None:
    """The span of the new words of a response, if they make one name or number or end it."""
    if not new or not all(_continues_name(response, i) for i in range(new[0] + 1, new[-1] + 1)):
        return None
    words, first, last = response.words, new[0], new[-1]
    while _splits_name(response, first):
        first -= 1
    while _splits_name(response, last + 1):  # Mexico City, though the question holds "City".
        last += 1
    is_name = _is_name_or_number(words[first]) and _is_name_or_number(words[last])
    if (is_name and last - first < _MAX_RULE_WORDS) or first == len(words) - 1:
        return _span(response, first, last)
    return None


def best_span(
    question: str,
    response: Text,
    offsets: Sequence[Span],
    start_logits: Float[np.ndarray, " token"],
    end_logits: Float[np.ndarray, " token"],
) -> Span:
    """The span with the highest sum of the reader's start and end logits, less its penalties."""
    token_starts, token_ends = np.array(offsets).reshape(-1, 2).T
    # A quote or currency sign that touches a word counts as one of the word's tokens.
    masks = ((token_ends >= word.start) & (token_starts < word.end) for word in response.words)
    # The reader may not have read to the end.
    word_tokens = list(takewhile(np.any, islice(masks, len(offsets))))
    if not (n := len(word_tokens)):
        return _span(response, 0, len(response.words) - 1)
    words = response.words[:n]
    is_new = np.array([_is_new(word, question) for word in words])
    splits_name = np.array([_splits_name(response, i) for i in range(n + 1)])
    is_later_item = np.array([False] + [word.folded in ("and", "or") for word in words[:-1]])
    starts = np.array([start_logits[tokens].max() for tokens in word_tokens], dtype=float)
    ends = np.array([end_logits[tokens].max() for tokens in word_tokens], dtype=float)
    edge_penalties = _EDGE_PENALTY * ~is_new
    starts -= _SPLIT_NAME_PENALTY * splits_name[:-1] + edge_penalties
    starts -= _LATER_ITEM_PENALTY * is_later_item
    ends -= _SPLIT_NAME_PENALTY * splits_name[1:] + edge_penalties

    # The first and last word of every span that is short enough.
    first, last = np.nonzero(np.triu(np.tri(n, k=_MAX_SPAN_WORDS - 1, dtype=bool)))
    n_new = np.cumsum([0, *is_new])
    clause = np.cumsum([_starts_clause(response, i) for i in range(n)])
    penalties = (
        _NOTHING_NEW_PENALTY * (n_new[last + 1] == n_new[first])
        + _CLAUSE_PENALTY * (clause[last] - clause[first])
        + _WORD_PENALTY * np.maximum(last - first + 1 - _FREE_WORDS, 0)
    )
    best = np.argmax(starts[first] + ends[last] - penalties)
    return _span(response, int(first[best]), int(last[best]))


def _span(response: Text, first: int, last: int) -> Span:
    """The characters from one word to another, with the sign or unit of a number."""
    text, (start, end) = response.text, response.span([first, last])
    if text[start].isdigit():
        has_currency = start > 0 and _CURRENCY.match(text, start - 1)
        start = min(sign_start(text, start), start - 1 if has_currency else start)
    return start, end + 1 if text.startswith(("%", "°"), end) else end


@lru_cache(maxsize=256)
def _stems(question: str) -> frozenset[str]:
    return frozenset(stem(word.folded) for word in split_words(question))


def _is_new(word: Word, question: str) -> bool:
    """Whether a word says something that the question did not."""
    is_filler = word.is_stopword or word.folded == "answer" or word.text in SPAN_FILLERS
    return not is_filler and stem(word.folded) not in _stems(question)


def _is_name_or_number(word: Word) -> bool:
    return (word.has_capital and not word.is_stopword) or word.folded[:1].isdigit()


def _starts_clause(response: Text, i: int) -> bool:
    """Whether a new clause, line or bracket starts at word `i`."""
    has_break = re.search(r"[.:;!?]\S*\s|\n|\(", response.gap(i)) is not None
    return has_break and not _follows_initial(response, i)


def _splits_name(response: Text, i: int) -> bool:
    """Whether a cut before word `i` would split a name or a hyphenated word."""
    if response.gap(i) != " " and not _follows_initial(response, i):
        return response.gap(i) == "-"
    pair = response.words[i - 1 : i + 1]
    return not pair[0].is_possessive and all(w.has_capital and not w.is_stopword for w in pair)


def _continues_name(response: Text, i: int) -> bool:
    """Whether word `i` could go on with the name, number or date before it."""
    gap, (previous, word) = response.gap(i), response.words[i - 1 : i + 1]
    is_date = gap == ", " and word.folded.isdigit() and previous.folded[:1].isdigit()
    is_joined = gap in (" ", "-") or is_date or _follows_initial(response, i)
    return is_joined and (_is_name_or_number(word) or word.folded in NAME_CONNECTORS)


def _follows_initial(response: Text, i: int) -> bool:
    """Whether word `i` follows an initial or a two-letter title, such as "J." or "St."."""
    previous = response.words[i - 1]
    return response.gap(i) == ". " and previous.has_capital and len(previous.text) <= 2
