"""The options that a response picks, by letter or by text, and the options that are right."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from anchorlens.qa.grading.arithmetic import operands, results
from anchorlens.qa.grading.denials import is_denied
from anchorlens.qa.grading.matching import verbatim
from anchorlens.qa.text.phrases import ANNOUNCES, Phrase
from anchorlens.qa.text.question_parts import QuestionParts
from anchorlens.qa.text.terms import Term, to_terms
from anchorlens.qa.text.words import Span, has_words

_LETTER = re.compile(r"(?<![\w°'’.-])[A-Za-z](?![\w'’]|[.-]\w)")
_LABELLED = re.compile(r"[(\[]?([A-Za-z])(?:[.):\]]\s*(.*))?")
_BEFORE_LETTER = re.compile(
    r"(?i)(?:^|[^\w\s]|\n|\b(?:is|be|was|are|it['’]s|option|choice|letter|answer|choose|chose|pick"
    r"|select|with|say|guess|think|or|and|nor|not|but|both|either|neither|than|of|so|to|because"
    r"|therefore|maybe|perhaps|possibly|probably|definitely|actually|mean|options"
    r"|believe|that|in|leaves|eliminate|out)) *$"
)
_NAMES_LETTER = re.compile(r"(?i)\b(?:option|choice|choose|chose|pick|select|go with) $")
_RANKS = ("first", "second", "third", "fourth", "fifth")
_RANKED = re.compile(rf"(?i)\bthe ({'|'.join(_RANKS)}|last) (?:option|choice)\b")
_AFTER_LETTER = re.compile(
    r" *(?:$|[.,;:!?)\]}*\"”'/&\n(–—-])| (?:is|isn['’]t|was|are|would|seems|looks|or|and|nor|but"
    r"|because|since|as|for|rather|instead|makes|fits)\b"
)
# Mentions with only this between them are one pick, as in "B. Mercury", or a list of picks.
_LINK = re.compile(
    r"(?i)(?:[\W_]|\b(?:and|or|also|both|maybe|perhaps|possibly|option|choice"
    r"|the|an?|as well as)\b)*"
)
_ASIDE = re.compile(
    r"(?i)\b(?:because|since|while|whereas|although|though|unlike|than|except|between|out of"
    r"|eliminate|rul(?:e|ing) out)\b[^.;:,\n]*$"
)
_CHANGES_MIND = re.compile(r"(?i)\b(?:wait|actually|i meant?|sorry|correction|so|therefore|thus)\b")
_CLAUSE_END = re.compile(r"[.;:,!?\n]|\b(?:and|but|because|while|whereas)\b|$")
_ALTERNATIVE = re.compile(r"(?i)\b(?:or|also|too|maybe|perhaps|possibly|could|might|may)\b")
_SYMBOL = re.compile(r"[<>=≤≥+^√]")
# The few-shot prompts put "A:" before every answer, and small models repeat it.
_PROMPT_LABEL = re.compile(r"\s*A: *(?=\S)")


class Mention(NamedTuple):
    """A place where a response names an option."""

    start: int
    end: int
    option: int
    is_letter: bool


def right_options(aliases: Sequence[str], options: Sequence[str]) -> set[int]:
    """The options that the aliases name. An option's text goes before a letter."""
    found = [_only_mention(alias, options) for alias in aliases]
    return {mention.option for mention in found if mention}


def _only_mention(text: str, options: Sequence[str]) -> Mention | None:
    """The option that a text names with nothing else: "Mercury", "B" or "B. Mercury"."""
    start, end = len(text) - len(text.lstrip()), len(text.rstrip().removesuffix("."))
    texts = [_bare(option) for option in options]
    if _bare(text) in texts:
        return Mention(start, end, texts.index(_bare(text)), False)
    label = _LABELLED.fullmatch(text, start, end)
    if label and (option := _by_letter(label[1], options)) is not None:
        if not label[2]:
            return Mention(*label.span(1), option, True)
        if _bare(label[2]).casefold() == texts[option].casefold():
            return Mention(*label.span(2), option, False)
    folded, bare = [option.casefold() for option in texts], _bare(text).casefold()
    return Mention(start, end, folded.index(bare), False) if bare in folded else None


def _bare(text: str) -> str:
    return " ".join(text.split()).removesuffix(".")


def _by_letter(letter: str, options: Sequence[str]) -> int | None:
    """The option that a letter stands for. Options with the same text are one."""
    n = ord(letter.lower()) - ord("a") if len(letter) == 1 and letter.isascii() else -1
    return options.index(options[n]) if 0 <= n < len(options) else None


def picks(response: str, question: QuestionParts) -> list[Mention]:
    """The mentions that make a response's choice. They name several options if it hedges."""
    if only := _only_mention(response, question.options):
        return [only]
    said = Phrase.as_typed(response)
    groups = _groups(said, _mentions(said, question.options))
    groups = [g for g in groups if not is_denied(said, (g[0].start, g[-1].end), question.asked)]
    if len({mention.option for group in groups for mention in group}) > 1 and len(groups) > 1:
        groups = _decisive(said, groups, question.asked)
    return [mention for group in groups for mention in group]


def names_an_option(response: str, options: Sequence[str]) -> bool:
    """Whether a response names any option, even if only to reject it."""
    return bool(_mentions(Phrase.as_typed(response), options))


def _mentions(said: Phrase, options: Sequence[str]) -> list[Mention]:
    """Every mention, in order. Of two that overlap the longer stays, or else the more exact."""
    found = [
        (Mention(*span, options.index(option), False), rank)
        for option in options
        for span, rank in _places(said, option)
    ]
    found += [(mention, 1) for mention in _letters(said.text, options)]
    steps = {said.terms[i].start for i in operands(said)}
    if steps:
        kept = set(results(said))
        steps |= {
            t.start for i, t in enumerate(said.terms) if t.value is not None and i not in kept
        }
    prefix = _PROMPT_LABEL.match(said.text)
    mentions: list[Mention] = []
    reach = prefix.end() if prefix else 0
    for mention, _ in sorted(found, key=lambda pair: (pair[0].start, -pair[0].end, pair[1])):
        if mention.start >= reach:
            reach = mention.end
            if mention.start not in steps or len(said.within(mention.start, mention.end)) > 2:
                mentions.append(mention)
    return mentions


def _places(said: Phrase, option: str) -> Iterator[tuple[Span, int]]:
    """Where an option's text stands, and how loosely: 0 as typed, 2 in any case, 3 in any form."""
    text, gold = _bare(option), Phrase.as_typed(option)
    if not text:
        return
    pattern = r"(?<!\w)" + r"\s+".join(map(re.escape, text.split())) + r"(?!\w|['’]t)"
    found = [
        (match.span(), 0 if match[0] == text else 2)
        for match in re.finditer(pattern, said.text, re.IGNORECASE)
        if _is_whole(said, match.span())
    ]
    if gold.terms and not _SYMBOL.search(text):
        found += [(said.span(run), 3) for run in verbatim(said, gold)]
    is_small = len(text) == 1 or all(term.word.is_function for term in gold.terms)
    for (start, end), rank in found:
        if is_small and not text.isdigit() and not _stands_alone(said.text, start, end):
            continue
        # The label of "B. A" is a letter, even if another option has the text "B".
        if not (
            len(text) == 1 and text.isalpha() and re.match(r"[.)] \S", said.text[end : end + 3])
        ):
            yield (start, end), rank


def _is_whole(said: Phrase, span: Span) -> bool:
    """Whether a place cuts no term in two, as "5" would cut "-5" or "5.5"."""
    edges = [(said.index(position) - 1, position) for position in span]
    return not any(i >= 0 and said.terms[i].end > position for i, position in edges)


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Whether a letter or small word is named, and is not just part of "vitamin A" or "a metal"."""
    is_led = _BEFORE_LETTER.search(text[max(start - 16, 0) : start]) is not None
    return is_led and _AFTER_LETTER.match(text, end) is not None


def _letters(text: str, options: Sequence[str]) -> Iterator[Mention]:
    for found in _LETTER.finditer(text):
        if (option := _by_letter(found[0], options)) is None:
            continue
        start, end = found.span()
        has_text = text[end : end + 200].lstrip().startswith(_bare(options[option]))
        is_named = found[0].isupper() and _NAMES_LETTER.search(text, max(start - 9, 0), start)
        if is_named or _stands_alone(text, start, end) or (has_text and found[0] not in "Aa"):
            yield Mention(start, end, option, True)
    for found in _RANKED.finditer(text):
        rank = found[1].lower()
        if (n := _RANKS.index(rank) if rank in _RANKS else len(options) - 1) < len(options):
            yield Mention(*found.span(1), options.index(options[n]), True)


def _groups(said: Phrase, mentions: list[Mention]) -> list[list[Mention]]:
    """The mentions in runs that make one pick or one list."""
    groups: list[list[Mention]] = []
    for mention in mentions:
        if groups and _goes_on(said, groups[-1][-1], mention):
            groups[-1].append(mention)
        else:
            groups.append([mention])
    return groups


def _goes_on(said: Phrase, last: Mention, mention: Mention) -> bool:
    link = said.text[last.end : mention.start]
    if not _LINK.fullmatch(link):
        return False
    if last.option == mention.option or re.search(r"(?i)\b(?:or|and)\b|/", link):
        return True
    if not last.is_letter and re.search(r"[.!?]\s|\n\nOption", link):
        return False
    # In "B, iron is solid" the second name starts a clause of its own.
    return not re.match(r" (?!or\b|and\b)\w", said.text[mention.end : mention.end + 5])


def _decisive(said: Phrase, groups: list[list[Mention]], asked: Phrase) -> list[list[Mention]]:
    """Among groups that name different options, the one that answers. All, if none stands out."""
    text = said.text
    leads = [said.before(group[0].start) for group in groups]
    announced = [
        group
        for group, lead in zip(groups, leads, strict=True)
        if any(_LINK.fullmatch(lead, found.end()) for found in ANNOUNCES.finditer(lead))
        or re.match(r"\W* is (?:the )?(?:correct|right|best|answer)\b", text[group[-1].end :][:30])
    ]
    changed = [
        group
        for group, lead in zip(groups[1:], leads[1:], strict=True)
        if (turn := _CHANGES_MIND.search(lead[-30:]))
        and not any(map(asked.lacks, to_terms(lead[-30:][turn.end() :])))
        and not any(map(asked.lacks, _rest_of_clause(said, group)))
    ]
    if final := sorted(announced + changed):
        return final[-1:]
    if _is_heading(text, groups):
        return groups[:1]
    groups = [g for g, lead in zip(groups, leads, strict=True) if not _ASIDE.search(lead)] or groups
    # A clause that adds nothing to the question's words answers it; the others describe options.
    plain = [g for g in groups if not any(map(asked.lacks, _rest_of_clause(said, g)))]
    # In "They take in nitrogen and release oxygen", a new verb brings in the second option.
    if len(plain) > 1 and not _ALTERNATIVE.search(text):
        first = said.within(0, plain[0][0].start)
        links = (said.within(a[-1].end, b[0].start) for a, b in pairwise(plain))
        if not any(map(asked.lacks, first)) and all(any(map(asked.lacks, x)) for x in links):
            return plain[:1] if any(t.key in asked.places for t in first) else plain
    return plain or groups


def _is_heading(text: str, groups: list[list[Mention]]) -> bool:
    """Whether the first pick is a paragraph of its own, and does not start a list of options."""
    first, second = groups[:2]
    is_alone = not has_words(text[: first[0].start]) and re.match(r"\W*\n\n", text[first[-1].end :])
    is_list = re.search(r"\n[(\[]?$", text[: second[0].start]) is not None
    return bool(is_alone) and not is_list and not _ALTERNATIVE.search(text, 0, second[0].start)


def _rest_of_clause(said: Phrase, group: list[Mention]) -> Sequence[Term]:
    end = group[-1].end
    stop = _CLAUSE_END.search(said.text, end, end + 80)
    return said.within(end, stop.start() if stop else end)
