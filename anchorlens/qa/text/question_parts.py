"""The parts of a question's text: the stem, its options, and the sentence that asks."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

from anchorlens.qa.text.phrases import Phrase
from anchorlens.qa.text.words import ASKING, BE, DO, sentence_starts, split_words, word_set

_LINE_LABEL = re.compile(r"(?m)^[ \t]*+(?:[-*] )?[(\[]?([A-Za-z])[.):\]](?:[ \t]++|$)")
_INLINE_LABEL = re.compile(
    r"(?<![^\s?:,;])(?:[(\[]([A-Za-z])[)\]]\s*+|([A-Za-z])(?:\)\s*+|[.:]\s++))"
)
_SECOND_LABEL = re.compile(r"\b[Bb][.):\]]")
# Options come last, so only the last few places where they could start are tried.
_FIRST_LABELS = 8
_ASKS = re.compile(rf"(?i)\b(?:{'|'.join(sorted(ASKING))})\b")
_OPENS = ASKING | BE | DO | word_set("name give find calculate")
_QUESTION_LABEL = re.compile(r"(?:^|(?<=\s))(?:[Qq]uestion|QUESTION|Q): *")


@dataclass(frozen=True)
class QuestionParts:
    """A question without its options, and the text of options A, B and so on if it has any."""

    stem: str
    options: tuple[str, ...] = ()

    @cached_property
    def asked(self) -> Phrase:
        """The sentence that asks, without a passage or the premises of a word problem."""
        return Phrase.of(_asking_sentence(self.stem))

    @cached_property
    def whole(self) -> Phrase:
        """The whole stem."""
        return Phrase.of(self.stem)


@lru_cache(maxsize=256)
def split_question(question: str) -> QuestionParts:
    """Take the options off a question. They may stand one to a line or run on within a line."""
    for pattern in (_LINE_LABEL, _INLINE_LABEL) if _SECOND_LABEL.search(question) else ():
        labels = list(pattern.finditer(question))
        firsts = [i for i, label in enumerate(labels) if _letter(label) in "Aa"]
        runs = [_run(question, labels[i:]) for i in firsts[-_FIRST_LABELS:]]
        if runs := [run for run in runs if len(run) > 1 and not _is_prose(question, run)]:
            run = max(reversed(runs), key=lambda run: (len(run), _is_set_off(question, run[0])))
            stem = re.sub(r"(?i)\b(?:options|choices):$", "", question[: run[0].start()].rstrip())
            return QuestionParts(stem.rstrip(), _options(question, run, pattern is _INLINE_LABEL))
    return QuestionParts(question)


def _letter(label: re.Match[str]) -> str:
    return label[label.lastindex or 0]


def _run(question: str, labels: list[re.Match[str]]) -> list[re.Match[str]]:
    """The first label, and those after it that go on through the alphabet with text between."""
    run = labels[:1]
    for label in labels[1:]:
        is_next = ord(_letter(label)) == ord(_letter(run[-1])) + 1
        if is_next and question[run[-1].end() : label.start()].strip():
            run.append(label)
    return run


def _is_set_off(question: str, label: re.Match[str]) -> bool:
    return re.search(r"(?:^|[?:.!_\n=)\"”]) *$", question[: label.start()][-8:]) is not None


def _is_prose(question: str, run: list[re.Match[str]]) -> bool:
    """Whether the letters are initials, speakers or items that a later question is about."""
    last, _, later = question[run[-1].end() :].partition("\n")
    if "?" in later and "?" not in question[: run[0].start()]:
        return True
    is_bracketed = ")" in run[0][0] and len(sentence_starts(last)) == 1
    return "?" in last and not is_bracketed and not _is_set_off(question, run[0])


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
    marked = [i for i, sentence in enumerate(sentences) if "?" in sentence]
    ends = [i for i in (last, 0) if i in marked] or [i for i in (last, 0) if _opens(sentences[i])]
    end = (ends or marked[-1:] or [last])[0]
    # In "What colour is snow? White or red?", the question starts a sentence earlier.
    asking = [
        i for i in (end, max(end - 1, 0)) if _ASKS.search(sentences[i]) or _opens(sentences[i])
    ]
    return "".join(sentences[(asking or [end])[0] : end + 1])


def _opens(sentence: str) -> bool:
    return any(word.key in _OPENS for word in split_words(sentence[:20])[:1])
