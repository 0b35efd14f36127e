"""Taking a question apart into its multiple-choice options and the sentence that asks."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

from anchorlens.qa.text.normalization import Text, normalize
from anchorlens.qa.text.words import AUXILIARIES, WH_WORDS, sentence_starts, split_words, word_set

_LINE_LABEL = re.compile(r"(?m)^[ \t]*+(?:[-*] )?[(\[]?([A-Za-z])[.):\]](?:[ \t]++|$)")
_INLINE_LABEL = re.compile(
    r"(?<![^\s?:,;])(?:[(\[]([A-Za-z])[)\]]\s*+|([A-Za-z])(?:\)\s*+|[.:]\s++))"
)
_SECOND_LABEL = re.compile(r"\b[Bb][.):\]]")
# Options come last, so only the last few labels "A" are tried as their start.
_MAX_FIRST_LABELS = 8
# A list of options starts the text or follows punctuation, with a few spaces between at most.
_BEFORE_OPTIONS, _BEFORE_OPTIONS_CHARS = re.compile(r"(?:^|[?:.!_\n=)\"”]) *$"), 8
_WH_WORD = re.compile(rf"(?i)\b(?:{'|'.join(sorted(WH_WORDS))})\b")
_QUESTION_OPENERS = WH_WORDS | AUXILIARIES | word_set("name give find calculate")
# Enough characters to hold any of those, so that a long sentence need not be split into words.
_OPENER_CHARS = 20
_QUESTION_LABEL = re.compile(r"(?:^|(?<=\s))(?:[Qq]uestion|QUESTION|Q): *")


@dataclass(frozen=True)
class ParsedQuestion:
    """A question's stem, which is all before its options, and the text of each option, if any."""

    stem: str
    options: tuple[str, ...] = ()

    @cached_property
    def full(self) -> Text:
        """The whole stem, with any passage or the premises of a word problem."""
        return normalize(self.stem)

    @cached_property
    def question(self) -> Text:
        """Only the sentence that asks."""
        return normalize(_asking_sentence(self.stem))

    @property
    def has_context(self) -> bool:
        """Whether the stem holds more than the sentence that asks."""
        return self.full.text != self.question.text


@lru_cache(maxsize=256)
def parse_question(text: str) -> ParsedQuestion:
    """Split the options off a question. They may stand one to a line or run on within a line."""
    if not _SECOND_LABEL.search(text):
        return ParsedQuestion(text)
    for pattern in (_LINE_LABEL, _INLINE_LABEL):
        labels = list(pattern.finditer(text))
        firsts = [i for i, label in enumerate(labels) if _letter(label) in "Aa"]
        runs = [_alphabetical_run(text, labels[i:]) for i in firsts[-_MAX_FIRST_LABELS:]]
        if runs := [run for run in runs if len(run) > 1 and not _is_prose(text, run)]:
            run = max(reversed(runs), key=lambda run: (len(run), _starts_list(text, run[0])))
            stem = re.sub(r"(?i)\b(?:options|choices):$", "", text[: run[0].start()].rstrip())
            return ParsedQuestion(stem.rstrip(), _options(text, run, pattern is _INLINE_LABEL))
    return ParsedQuestion(text)


def _letter(label: re.Match[str]) -> str:
    return label[label.lastindex or 0]


def _alphabetical_run(question: str, labels: list[re.Match[str]]) -> list[re.Match[str]]:
    """The first label, and those after it that go on through the alphabet with text between."""
    run = labels[:1]
    for label in labels[1:]:
        is_next = ord(_letter(label)) == ord(_letter(run[-1])) + 1
        if is_next and question[run[-1].end() : label.start()].strip():
            run.append(label)
    return run


def _starts_list(question: str, label: re.Match[str]) -> bool:
    return _BEFORE_OPTIONS.search(question[: label.start()][-_BEFORE_OPTIONS_CHARS:]) is not None


def _is_prose(question: str, run: list[re.Match[str]]) -> bool:
    """Whether the letters are initials, speakers or items that a later question is about."""
    last, _, later = question[run[-1].end() :].partition("\n")
    if "?" in later and "?" not in question[: run[0].start()]:
        return True
    is_bracketed = ")" in run[0][0] and len(sentence_starts(last)) == 1
    return "?" in last and not is_bracketed and not _starts_list(question, run[0])


def _options(question: str, run: list[re.Match[str]], inline: bool) -> tuple[str, ...]:
    texts = [question[label.end() : later.start()].strip() for label, later in pairwise(run)]
    texts.append(question[run[-1].end() :].partition("\n")[0].strip())
    if inline:
        texts = [re.sub(r"(?:,? or|[,;?]| Answer:)$", "", text) or text for text in texts]
    return tuple(texts)


def _asking_sentence(stem: str) -> str:
    starts = sentence_starts(stem)
    if len(starts) == 1:
        return stem
    if labels := list(_QUESTION_LABEL.finditer(stem)):
        return stem[labels[-1].end() :].partition("\n")[0]
    sentences = [stem[start:end] for start, end in pairwise([*starts, len(stem)])]
    last = len(sentences) - 1
    # A question usually comes after its passage or before it, so both ends are tried first.
    marked = [i for i, sentence in enumerate(sentences) if "?" in sentence]
    candidates = [i for i in (last, 0) if i in marked]
    candidates += [i for i in (last, 0) if _opens_question(sentences[i])]
    end = [*candidates, *marked[-1:], last][0]
    # In "What colour is snow? White or red?", the question starts a sentence earlier.
    for start in (end, max(end - 1, 0)):
        if _WH_WORD.search(sentences[start]) or _opens_question(sentences[start]):
            return "".join(sentences[start : end + 1])
    return sentences[end]


def _opens_question(sentence: str) -> bool:
    words = split_words(sentence[:_OPENER_CHARS])
    return bool(words) and words[0].folded in _QUESTION_OPENERS
