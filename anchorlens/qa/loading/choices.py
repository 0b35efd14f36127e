"""Multiple choice: the options of a row, and which of them its gold cell means."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from itertools import combinations
from string import ascii_uppercase as LETTERS
from typing import Any, NamedTuple

from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading import cells
from anchorlens.qa.loading.cells import Row, as_line, is_blank, is_list

#: The ways in which a gold cell can name an option. Each is a key of the `columns` option.
NOTATIONS = {
    "answer_text": "the option's text",
    "answer_letter": "the option's label",
    "answer_from_0": "a position counted from 0",
    "answer_from_1": "a position counted from 1",
}
_FIRST_POSITION = {"answer_from_0": 0, "answer_from_1": 1}
# Among this many rows whose positions count from 0, some row is expected to have a 0.
_ROWS_TO_SEE_ZERO = 10
# The label that opens an option, as in "(A)", "b)", "C." or "1:".
_LABEL = re.compile(r"(?:^|(?<=\s))\(?([A-Za-z1-9])(?:\)\s*|[.:]\s+)")
# The keys under which a struct keeps an option's text, its label, and whether it is right.
_TEXT_KEYS = ("text", "choices", "options", "option", "choice", "answer", "content", "value")
_LABEL_KEYS = ("label", "key", "letter", "labels")
_MARK_KEYS = ("correct", "is_correct", "iscorrect", "labels")


class Option(NamedTuple):
    """An option, with the label that the source gives it and whether that marks it as right."""

    text: str
    label: str = ""
    is_right: bool = False


def read_options(row: Row, names: Sequence[str]) -> list[Option]:
    """The options in one column or several. Blank ones are kept, since positions count them."""
    if len(names) == 1:
        options = _from_cell(row[names[0]])
    else:
        options = [Option(as_line(row[name]), name) for name in names]
    # Options that each open with their own letter, as in "A) Iron", must not show it twice.
    opening = [_LABEL.match(option.text) for option in options if option.text]
    letters = "".join(match[1].upper() if match else "?" for match in opening)
    if len(letters) > 1 and LETTERS.startswith(letters):
        return [o._replace(text=_LABEL.sub("", o.text, count=1)) for o in options]
    return options


def _from_cell(cell: Any) -> list[Option]:
    if is_blank(cell := cells.unpack(cell)):
        return []
    if isinstance(cell, Mapping):
        return _from_struct(cell)
    if is_list(cell):
        return [_from_item(item) for item in cell]
    stem, options = split_options(text := cells.as_clean_text(cell))
    if options and not stem:
        return [option._replace(text=option.text.rstrip(" ,;|")) for option in options]
    separator = next((s for s in ("\n", "|", ";", ", ") if s in text), ",")
    return [Option(as_line(part)) for part in text.split(separator)]


def _from_struct(struct: Mapping[Any, Any]) -> list[Option]:
    """Options from parallel lists, from {label: text}, or from {text: whether it is right}."""
    parts = cells.lower_keys(struct)
    if any(is_list(parts.get(key)) for key in _TEXT_KEYS):
        lists = {key: part for key, part in parts.items() if is_list(part)}
        return [_from_item(item) for item in cells.transposed(lists)]
    are_labels = all(re.fullmatch(r"[a-z]|\d|(option|choice|answer)[_ ]?\w", key) for key in parts)
    if are_labels and min(parts, default="")[-1:] in "a01":
        return [Option(as_line(struct[key]), str(key)) for key in sorted(struct, key=str)]
    filled = {text: mark for text, mark in struct.items() if not is_blank(mark)}
    return [Option(as_line(text), "", bool(cells.as_label(mark))) for text, mark in filled.items()]


def _from_item(item: Any) -> Option:
    if not isinstance(item, Mapping):
        return Option(as_line(item))
    parts = cells.lower_keys(item)
    if not parts.keys() & _TEXT_KEYS:
        raise AnchorlensError(f"an option needs one of the keys {', '.join(_TEXT_KEYS)}")
    text, label, mark = (
        next((parts[key] for key in keys if key in parts), None)
        for keys in (_TEXT_KEYS, _LABEL_KEYS, _MARK_KEYS)
    )
    # "labels" holds either letters or marks of 0 and 1.
    is_marked = mark is not None and cells.is_label(mark) and not re.fullmatch("[A-Z]", str(mark))
    is_right = is_marked and bool(cells.as_label(mark))
    return Option(as_line(text), "" if is_marked and label is mark else as_line(label), is_right)


def split_options(question: str) -> tuple[str, list[Option]]:
    """The stem of a question, and the options that are written after it, as "(A) ... (B) ..."."""
    # A run is a series of labels in one style and in order. The style tells "(C)" from the end of
    # "vitamin C."
    runs: dict[str, list[re.Match[str]]] = {}
    for match in _LABEL.finditer(question):
        first = "1" if match[1].isdigit() else "A" if match[1].isupper() else "a"
        run = runs.setdefault(match[0].strip().replace(match[1], first), [])
        if ord(match[1]) - ord(first) == len(run):
            run.append(match)
        elif match[1] == first and (len(run) < 2 or question[match.start() - 1] == "\n"):
            run[:] = [match]
    # A stem may list statements of its own, so the options are the run that ends last.
    run = max((r for r in runs.values() if len(r) > 1), key=lambda r: r[-1].start(), default=[])
    if not run:
        return question, []
    ends = [match.start() for match in run[1:]] + [len(question)]
    options = [
        Option(as_line(question[match.end() : end]), match[1])
        for match, end in zip(run, ends, strict=True)
    ]
    return question[: run[0].start()].rstrip(), options


def with_options(question: str, options: Sequence[str]) -> str:
    """The question with a line for each option, in place of the same options written otherwise."""
    lines = "".join(f"\n{letter}. {text}" for letter, text in zip(LETTERS, options, strict=False))
    stem, written = split_options(question)
    if [option.text for option in written] != list(options):
        stem = question.rstrip().removesuffix(lines)
    return stem + lines


def shuffled(options: Iterable[str], question: str) -> list[str]:
    """Options in an order that depends only on them and their question."""
    return sorted(options, key=lambda text: blake2b(f"{question}\n{text}".encode()).digest())


def right_options(gold: Any, options: Sequence[Option], notation: str) -> list[str]:
    """The texts of the options that a gold cell names. Empty if it is not in this notation."""
    is_single = not is_list(gold) and not isinstance(gold, Mapping)
    if is_single and (text := _named_option(as_line(gold), options, notation)):
        return [text]
    texts = [
        _named_option(alias, options, notation) for alias in cells.as_aliases(gold, several=True)
    ]
    # Of several spellings of one answer, such as "Mercury|Hg", only one need be an option.
    is_named = all(texts) or notation == "answer_text"
    return list(dict.fromkeys(filter(None, texts))) if is_named else []


def could_be_label(gold: Any) -> bool:
    """Whether a gold cell is only a letter or a small number."""
    return bool(re.fullmatch(r"\(?([A-Za-z]|\d\d?(\.0)?)[.)]?", str(gold).strip()))


def _named_option(gold: str, options: Sequence[Option], notation: str) -> str:
    """The text of the option that one gold answer names, or "" if it names none."""
    number = re.fullmatch(r"(\d{1,3})(?:\.0+)?(?:[eE]\+?0+)?", gold)
    if notation in _FIRST_POSITION:
        position = int(number[1]) - _FIRST_POSITION[notation] if number else -1
        return options[position].text if 0 <= position < len(options) else ""
    if notation == "answer_letter":
        # A column of letters may have an option's text here and there.
        text = _by_label(number[1] if number else gold, options)
        return text if text or number else _named_option(gold, options, "answer_text")
    texts = [option.text for option in options]
    if gold in texts:
        return gold
    alike = [text for text in texts if _simplified(text) == _simplified(gold)]
    return alike[0] if len(alike) == 1 else ""


def _by_label(gold: str, options: Sequence[Option]) -> str:
    """The option that "B", "(b)", "option_b" or "B. Mercury" names."""
    wanted = _label_key(gold)
    opening = _LABEL.match(gold)
    with_text = (opening[1].lower(), _simplified(gold[opening.end() :])) if opening else None
    for labels in ([_label_key(option.label) for option in options], LETTERS.lower()):
        for label, option in zip(labels, options, strict=False):
            if label and (label == wanted or with_text == (label, _simplified(option.text))):
                return option.text
    return ""


def _label_key(label: str) -> str:
    """A label without a word before it or punctuation, so that "Option_B" and "(b)" are equal."""
    word = r"^[a-z]{2,}[\s_]*(?=\d)|^(?:option|choice|answer)[\s_]*"
    return re.sub(rf"{word}|[\s().:]", "", label.lower())


def _simplified(text: str) -> str:
    return re.sub(r"(?<=\d)\.0$|\.$", "", text.casefold())


class NotationCounts:
    """Counts the rows that each notation fits, to find out how a gold column names options."""

    def __init__(self) -> None:
        self.rows = 0
        self.fits = Counter[str]()
        # For error messages: a row that two notations read differently, and one that none fits.
        self._conflicts: dict[tuple[str, str], str] = {}
        self._misfit = ""
        self._has_words = False

    def add(self, gold: Any, options: Sequence[Option]) -> None:
        """Take one row into account."""
        if is_blank(gold) or not any(option.text for option in options):
            return
        self.rows += 1
        found = {n: texts for n in NOTATIONS if (texts := right_options(gold, options, n))}
        self.fits.update(found.keys())
        self._has_words |= "answer_text" in found and not could_be_label(gold)
        if not found and not self._misfit:
            self._misfit = f" The gold {gold!r:.60} is none of {[o.text for o in options]!r:.200}."
        for one, other in combinations(found, 2):
            if found[one] != found[other] and (one, other) not in self._conflicts:
                self._conflicts[one, other] = (
                    f"{gold!r:.60} can be {NOTATIONS[one]} ({found[one][0]!r:.60}) "
                    f"or {NOTATIONS[other]} ({found[other][0]!r:.60})"
                )

    def possible(self) -> list[str]:
        """The notations that fit all rows, or else most rows, with the best first."""
        ranked = sorted(NOTATIONS, key=lambda notation: -self.fits[notation])
        perfect = [notation for notation in ranked if self.fits[notation] == self.rows]
        return perfect or [notation for notation in ranked if self.fits[notation] > self.rows / 2]

    def choose(self, column: str, usually_from_0: bool) -> str:
        """The one notation that fits. Two that fit and give different golds are refused."""
        possible = self.possible()
        if not possible:
            ways = " or ".join(f"{notation}={column}" for notation in NOTATIONS)
            raise AnchorlensError(
                f"Column {column!r} does not name the options in one way.{self._misfit} With the "
                f"columns option, say which way ({ways}) or ignore the options (options=)."
            )
        if self._has_words and self.fits["answer_text"] == max(self.fits.values()):
            return "answer_text"  # Among golds that are words, "A" is a word too.
        if self.fits["answer_letter"] == self.rows:  # The source's own labels may be numbers.
            possible = [notation for notation in possible if notation not in _FIRST_POSITION]
        if usually_from_0 and self.fits["answer_from_0"] == self.rows < _ROWS_TO_SEE_ZERO:
            possible = [notation for notation in possible if notation != "answer_from_1"]
        for (one, other), conflict in self._conflicts.items():
            if one in possible and other in possible:
                raise AnchorlensError(
                    f"In column {column!r}, {conflict}. "
                    f"Say which with the columns option: {one}={column} or {other}={column}."
                )
        return possible[0]
