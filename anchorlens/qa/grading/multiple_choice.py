"""The options that a response picks in a multiple-choice question.

1. Find every mention of an option, by its text, its letter or its place ("the second option").
2. Group the mentions that belong together, as in "B. Mercury" or "A or B".
3. Drop the groups that are negated.
4. If the groups that are left name different options, keep the one that gives the answer.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from anchorlens.qa.grading.calculations import operands, result_numbers
from anchorlens.qa.grading.matching import exact_matches
from anchorlens.qa.grading.negation import is_negated
from anchorlens.qa.text.normalization import ANSWER_MARKER, CONTEXT_CHARS, Text, normalize
from anchorlens.qa.text.questions import ParsedQuestion
from anchorlens.qa.text.words import has_words
from anchorlens.tokens.spans import Span

_LETTER = re.compile(r"(?<![\w°'’.-])[A-Za-z](?![\w'’]|[.-]\w)")
_LABELLED = re.compile(r"[(\[]?([A-Za-z])(?:[.):\]]\s*(.*))?")
# A lone letter names an option if one of these comes before it and one of `_AFTER_LETTER` after.
_BEFORE_LETTER = re.compile(
    r"(?i)(?:^|[^\w\s]|\n|\b(?:is|be|was|are|it['’]s|option|choice|letter|answer|choose|chose|pick"
    r"|select|with|say|guess|think|or|and|nor|not|but|both|either|neither|than|of|so|to|because"
    r"|therefore|maybe|perhaps|possibly|probably|definitely|actually|mean|options"
    r"|believe|that|in|leaves|eliminate|out)) *$"
)
_OPTION_WORD = re.compile(r"(?i)\b(?:option|choice|choose|chose|pick|select|go with) $")
_ORDINALS = ("first", "second", "third", "fourth", "fifth")
_NTH_OPTION = re.compile(rf"(?i)\bthe ({'|'.join(_ORDINALS)}|last) (?:option|choice)\b")
_AFTER_LETTER = re.compile(
    r" *(?:$|[.,;:!?)\]}*\"”'/&\n(–—-])| (?:is|isn['’]t|was|are|would|seems|looks|or|and|nor|but"
    r"|because|since|as|for|rather|instead|makes|fits)\b"
)
# Mentions with only this between them are one pick, as in "B. Mercury", or a list of picks.
_LINK = re.compile(
    r"(?i)(?:[\W_]|\b(?:and|or|also|both|maybe|perhaps|possibly|option|choice"
    r"|the|an?|as well as)\b)*"
)
# An option in such a clause is a reason or a contrast, as in "B, because iron is solid".
_SUBORDINATE_CLAUSE = re.compile(
    r"(?i)\b(?:because|since|while|whereas|although|though|unlike|than|except|between|out of"
    r"|eliminate|rul(?:e|ing) out)\b[^.;:,\n]*$"
)
_CHANGES_MIND = re.compile(r"(?i)\b(?:wait|actually|i meant?|sorry|correction|so|therefore|thus)\b")
_CLAUSE_END = re.compile(r"[.;:,!?\n]|\b(?:and|but|because|while|whereas)\b|$")
_ALTERNATIVE = re.compile(r"(?i)\b(?:or|also|too|maybe|perhaps|possibly|could|might|may)\b")
_IS_CORRECT = re.compile(r"\W* is (?:the )?(?:correct|right|best|answer)\b")
_AFTER_LABEL = re.compile(r"[.)] \S")
_CLAUSE_GOES_ON = re.compile(r" (?!or\b|and\b)\w")
_SYMBOL = re.compile(r"[<>=≤≥+^√]")
# The few-shot prompts put "A:" before every answer, and small models repeat it.
_PROMPT_LABEL = re.compile(r"\s*A: *(?=\S)")
# Enough characters before a letter to hold the word that introduces it, such as "definitely ".
_BEFORE_LETTER_CHARS = 16
# "Actually" and "is correct" bear on a mention only within this many characters: a few words.
_NEARBY_CHARS = 30
# An option's text is looked for this far after its letter, which bounds the work on long texts.
_OPTION_CHARS = 200
# Of two mentions in the same place, the more exact one wins.
_AS_TYPED, _BY_LETTER, _ANY_CASE, _ANY_FORM = range(4)


class OptionMention(NamedTuple):
    """The characters with which a response names an option, and the index of that option."""

    start: int
    end: int
    option: int
    is_letter: bool = False


_Group = list[OptionMention]


def find_picks(text: str, parsed: ParsedQuestion) -> list[OptionMention]:
    """The mentions that make a response's choice. They name several options if it hedges."""
    if sole := sole_mention(text, parsed.options):
        return [sole]
    response, question = normalize(text, keep_offsets=True), parsed.question
    groups: list[_Group] = []
    for mention in find_mentions(response, parsed.options):
        if groups and _belong_together(text, groups[-1][-1], mention):
            groups[-1].append(mention)
        else:
            groups.append([mention])
    groups = [g for g in groups if not is_negated(response, (g[0].start, g[-1].end), question)]
    if len(groups) > 1 and len({mention.option for group in groups for mention in group}) > 1:
        groups = _answering_groups(response, groups, question)
    return [mention for group in groups for mention in group]


def sole_mention(text: str, options: Sequence[str]) -> OptionMention | None:
    """The option that a text names with nothing else: "Mercury", "B" or "B. Mercury".

    If an option's text is itself a letter, that goes before the option with that label.
    """
    start, end = len(text) - len(text.lstrip()), len(text.rstrip().removesuffix("."))
    bare, texts = _bare(text), [_bare(option) for option in options]
    if bare in texts:
        return OptionMention(start, end, texts.index(bare))
    folded = [option.casefold() for option in texts]
    label = _LABELLED.fullmatch(text, start, end)
    if label and (option := _option_of_letter(label[1], options)) is not None:
        if not label[2]:
            return OptionMention(*label.span(1), option, is_letter=True)
        if _bare(label[2]).casefold() == folded[option]:
            return OptionMention(*label.span(2), option)
    if bare.casefold() in folded:
        return OptionMention(start, end, folded.index(bare.casefold()))
    return None


def _bare(text: str) -> str:
    return " ".join(text.split()).removesuffix(".")


def _option_of_letter(letter: str, options: Sequence[str]) -> int | None:
    """The index of the option with a label from A to Z. Options with the same text are one."""
    n = ord(letter.lower()) - ord("a")
    return options.index(options[n]) if n < len(options) else None


def find_mentions(response: Text, options: Sequence[str]) -> list[OptionMention]:
    """Every mention, in order. Of two that overlap the longer stays, or else the more exact."""
    found = [
        (OptionMention(*span, options.index(option)), exactness)
        for option in options
        for span, exactness in _text_mentions(response, option)
    ]
    found += [(mention, _BY_LETTER) for mention in _letter_mentions(response, options)]
    steps = set(response.numbers) - set(result_numbers(response)) if operands(response) else set()
    step_starts = {response.words[i].start for i in steps}
    label = _PROMPT_LABEL.match(response.text)
    mentions, covered = [], label.end() if label else 0
    for mention, _ in sorted(found, key=lambda pair: (pair[0].start, -pair[0].end, pair[1])):
        if mention.start >= covered:
            covered = mention.end
            # A step of a calculation is no mention, unless it starts more than a number and unit.
            is_long = len(response.words_in(mention.start, mention.end)) > 2
            if is_long or mention.start not in step_starts:
                mentions.append(mention)
    return mentions


def _text_mentions(response: Text, option: str) -> Iterator[tuple[Span, int]]:
    """Where an option's text stands, and how exactly."""
    if not (text := _bare(option)):
        return
    pattern = r"(?<!\w)" + r"\s+".join(map(re.escape, text.split())) + r"(?!\w|['’]t)"
    spans = [
        (found.span(), _AS_TYPED if found[0] == text else _ANY_CASE)
        for found in re.finditer(pattern, response.text, re.IGNORECASE)
        if not _cuts_word(response, found.span())
    ]
    normalized = normalize(option, keep_offsets=True)
    if normalized.words and not _SYMBOL.search(text):  # Normalising makes "x > 5" equal "x < 5".
        spans += [(response.span(m), _ANY_FORM) for m in exact_matches(response, normalized)]
    is_letter = len(text) == 1 and text.isalpha()
    is_common = len(text) == 1 or all(word.is_stopword for word in normalized.words)
    for (start, end), exactness in spans:
        if is_common and not text.isdigit() and not _stands_alone(response, start, end):
            continue
        # The "B" of "B. A" is a label, even if another option has the text "B".
        if not (is_letter and _AFTER_LABEL.match(response.text, end)):
            yield (start, end), exactness


def _cuts_word(response: Text, span: Span) -> bool:
    """Whether a span starts or ends inside a word, as "5" does in "-5" and "5.5"."""
    return any((i := response.index_at(edge)) and response.words[i - 1].end > edge for edge in span)


def _stands_alone(response: Text, start: int, end: int) -> bool:
    """Whether a letter or stopword names an option, unlike those of "vitamin A" and "a metal"."""
    lead = response.before(start, _BEFORE_LETTER_CHARS)
    return bool(_BEFORE_LETTER.search(lead) and _AFTER_LETTER.match(response.text, end))


def _letter_mentions(response: Text, options: Sequence[str]) -> Iterator[OptionMention]:
    """Where an option is named by its letter or by its place in the list."""
    for found in _LETTER.finditer(response.text):
        letter, (start, end) = found[0], found.span()
        if (option := _option_of_letter(letter, options)) is None:
            continue
        following = response.text[end : end + _OPTION_CHARS].lstrip()
        labels_text = letter not in "Aa" and following.startswith(_bare(options[option]))
        lead = response.before(start, _BEFORE_LETTER_CHARS)
        is_introduced = letter.isupper() and _OPTION_WORD.search(lead)
        if labels_text or is_introduced or _stands_alone(response, start, end):
            yield OptionMention(start, end, option, is_letter=True)
    for found in _NTH_OPTION.finditer(response.text):
        place = found[1].lower()
        if (n := _ORDINALS.index(place) if place in _ORDINALS else len(options) - 1) < len(options):
            yield OptionMention(*found.span(1), options.index(options[n]), is_letter=True)


def _belong_together(text: str, previous: OptionMention, mention: OptionMention) -> bool:
    """Whether two mentions in a row make one pick or one list of picks."""
    link = text[previous.end : mention.start]
    if not _LINK.fullmatch(link):
        return False
    if previous.option == mention.option or re.search(r"(?i)\b(?:or|and)\b|/", link):
        return True
    if not previous.is_letter and re.search(r"[.!?]\s|\n\nOption", link):
        return False
    # In "B, iron is solid" the second mention starts a clause of its own.
    return not _CLAUSE_GOES_ON.match(text, mention.end)


def _answering_groups(response: Text, groups: list[_Group], question: Text) -> list[_Group]:
    """Among groups that name different options, the one that answers. All, if none stands out."""
    text = response.text
    for group in reversed(groups):
        changes_mind = group is not groups[0] and _changes_mind(response, group, question)
        if changes_mind or _is_announced(response, group):
            return [group]
    if _is_heading(text, *groups[:2]):
        return groups[:1]
    main = [g for g in groups if not _SUBORDINATE_CLAUSE.search(response.before(g[0].start))]
    groups = main or groups
    plain = [group for group in groups if not _describes_option(response, group, question)]
    # In "They take in nitrogen and release oxygen", the first option follows the question's words
    # and a new verb brings in the second.
    if len(plain) > 1 and not _ALTERNATIVE.search(text):
        lead = response.words_in(0, plain[0][0].start)
        restates = any(w.key in question.positions for w in lead) and not question.lacks_any(lead)
        links = (response.words_in(a[-1].end, b[0].start) for a, b in pairwise(plain))
        if restates and all(map(question.lacks_any, links)):
            return plain[:1]
    return plain or groups


def _is_announced(response: Text, group: _Group) -> bool:
    """Whether a group follows "The answer is", or is followed by "is correct"."""
    lead, end = response.before(group[0].start), group[-1].end
    has_marker = any(_LINK.fullmatch(lead, found.end()) for found in ANSWER_MARKER.finditer(lead))
    return has_marker or _IS_CORRECT.match(response.text, end, end + _NEARBY_CHARS) is not None


def _changes_mind(response: Text, group: _Group, question: Text) -> bool:
    """Whether a group follows "wait" or "so", in a clause that says nothing else."""
    lead = response.before(group[0].start, _NEARBY_CHARS)
    if (found := _CHANGES_MIND.search(lead)) is None:
        return False
    between = normalize(lead[found.end() :], keep_offsets=True).words
    return not question.lacks_any(between) and not _describes_option(response, group, question)


def _describes_option(response: Text, group: _Group, question: Text) -> bool:
    """Whether the rest of a group's clause has words that the question lacks: "iron is solid"."""
    end = group[-1].end
    stop = _CLAUSE_END.search(response.text, end, end + CONTEXT_CHARS)
    return question.lacks_any(response.words_in(end, stop.start() if stop else end))


def _is_heading(text: str, first: _Group, second: _Group) -> bool:
    """Whether the first group is a paragraph of its own, and does not start a list of options."""
    is_alone = not has_words(text[: first[0].start]) and re.match(r"\W*\n\n", text[first[-1].end :])
    is_list = re.search(r"\n[(\[]?$", text[: second[0].start]) is not None
    return bool(is_alone) and not is_list and not _ALTERNATIVE.search(text, 0, second[0].start)
