"""Whether a response gives the gold answer, or only repeats words that the question holds too."""

import re
from collections.abc import Sequence
from itertools import groupby, takewhile

from anchorlens.qa.text.normalization import LEFT, RIGHT, Text, keys_of, normalize
from anchorlens.qa.text.questions import ParsedQuestion

_COMPARISON = re.compile(r"\b(?:between|out of|which of|of the two)\b", re.IGNORECASE)
# A shorter question could be a phrase of an ordinary answer, so its copies are kept.
_MIN_COPIED_SPACES = 3
# How many words before the "or" of "A, B, C or D" are searched for the earlier alternatives.
_LIST_WORDS = 8
# Two alternatives with at most this many words between them repeat the question's "A or B".
_MAX_LINK_WORDS = 3


def without_question(response: Text, parsed: ParsedQuestion) -> Text:
    """A response without any word-for-word copy of the question."""
    text = response.text
    for question in (parsed.stem, parsed.question.text):
        if question.count(" ") >= _MIN_COPIED_SPACES:
            text = text.replace(question.strip(), "\n")
    return response if text == response.text else normalize(text, keep_offsets=True)


def repeats_question(response: Text, match: Sequence[int], gold: Text, question: Text) -> bool:
    """Whether a match only repeats the sentence that asks. Repeating a passage is answering."""
    keys = {response.words[i].key for i in match if not response.words[i].is_stopword}
    if not keys or not keys <= question.positions.keys():
        return False
    adds_negation = gold.is_negated and not question.is_negated
    if len(match) == len(gold.words) and (gold.is_sentence or adds_negation):
        return False
    if others := _other_alternatives(question, gold):
        return not _names_gold_first(response, keys, others)
    is_whole = keys_of(gold.content) <= keys
    # In "The capital of Djibouti is Djibouti", the name occurs once more than in the question.
    if any(len(response.positions[key]) > len(question.positions[key]) for key in keys):
        return not is_whole and not all(map(response.is_name, match))
    if keys_of(response.content) == keys_of(gold.content):
        return False
    # "The capital is Singapore" does answer "What is the capital of Singapore?".
    is_answer = is_whole and not question.lacks_any(response.words)
    return not is_answer or _is_used_as_in_question(response, match, question)


def _is_used_as_in_question(response: Text, match: Sequence[int], question: Text) -> bool:
    """Whether a match has the same word beside it as in the question, or is a possessive."""
    words = response.words
    for i, side in ((min(match), LEFT), (max(match), RIGHT)):
        if 0 <= i + side < len(words) and words[i + side].key not in ("is", "was"):
            beside = {j + side for j in question.occurrences(words[i].key)}
            if beside.intersection(question.positions.get(words[i + side].key, [])):
                return True
    return words[max(match)].is_possessive


def _other_alternatives(question: Text, gold: Text) -> set[str]:
    """If a question offers a choice that includes the gold answer, the keys of the others."""
    links = question.positions.get("or", [])
    if not links and _COMPARISON.search(question.text):
        links = question.positions.get("and", [])
    for link in links:
        offered = _alternative(question, link, LEFT) | _alternative(question, link, RIGHT)
        earlier = question.words[max(link - _LIST_WORDS, 0) : link]
        listed = keys_of(word for word in earlier if question.text[word.end] == ",")
        if (offered | listed) & gold.positions.keys():
            return offered - gold.positions.keys()
    return set()


def _alternative(question: Text, link: int, side: int) -> set[str]:
    """The keys of the name on one side of an "or", or else of the one word there."""
    words = question.words[:link][::-1] if side == LEFT else question.words[link + 1 :]
    name = list(takewhile(lambda w: w.has_capital or w.is_number or w.key == "of", words))
    return keys_of(word for word in name or words[:1] if not word.is_stopword)


def _names_gold_first(response: Text, gold_keys: set[str], other_keys: set[str]) -> bool:
    """Whether the gold alternative is named first, after any repetition of "A or B"."""
    keys, offered = [word.key for word in response.words], gold_keys | other_keys
    named = [i for i, key in enumerate(keys) if key in offered]
    runs = [list(run) for _, run in groupby(named, key=lambda i: keys[i] in gold_keys)]
    if len(runs) > 1:
        link = keys[runs[0][-1] + 1 : runs[1][0]]
        if len(link) <= _MAX_LINK_WORDS and ("or" in link or "and" in link):
            # In "Of A and B, B is older", the second run holds the choice as well.
            is_named_again = len({keys[i] for i in runs[1]}) < len(runs[1])
            runs = runs[1:] if is_named_again else runs[2:]
    return bool(runs) and keys[runs[0][0]] in gold_keys
