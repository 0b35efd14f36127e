"""The gold answers of a row, and its options if it is a multiple-choice question."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading import cells, choices
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.loading.choices import NotationCounts, Option
from anchorlens.qa.loading.columns import Roles, mostly, name_key
from anchorlens.qa.loading.tables import RawTable
from anchorlens.qa.text.words import BE, DO, fold

# The keys of the columns in which TruthfulQA keeps its options.
_TRUTHFUL_QA = re.compile(r"mc\dtargets")


@contextmanager
def in_column(*names: str) -> Iterator[None]:
    """Add the column to the message of an error in one of its cells."""
    try:
        yield
    except AnchorlensError as error:
        raise AnchorlensError(f"column {','.join(names)!r}: {error}") from None


class GoldReader:
    """Reads the gold answers and options of one table.

    A gold such as "2" has a meaning only beside the rest of its column. So pass every row to
    `count`, and call `choose_notation` before the first `read`.
    """

    def __init__(self, table: RawTable, roles: Roles, notation: str | None) -> None:
        self._question, self._golds = roles["question"][0], roles.get("answer", [])
        self._options, self._distractors = roles.get("options", []), roles.get("distractors", [])
        self._classes = {} if self._options else table.class_names
        # `load` returns the right option's text as "aliases", so that its result can load again.
        was_loaded = [name_key(name) for name in self._golds] == ["aliases"]
        has_one_gold = len(self._golds) == 1
        may_be_inline = has_one_gold and not self._options and not was_loaded
        self._inline = may_be_inline and self._has_inline_options(table)
        self._yes_no = has_one_gold and self._is_yes_no(table, "context" in roles)
        self.has_options = bool(self._options or self._distractors or self._inline)
        self._notation = notation or ("answer_letter" if self._inline else "answer_text")
        self._must_choose = bool(self._options and self._golds) and not (notation or was_loaded)
        self._counts = NotationCounts()

    def count(self, row: Row) -> None:
        """Count the notations in which this row's gold could name one of its options."""
        if self._must_choose:
            options = _read_options(row, self._options)
            with in_column(self._golds[0]):
                self._counts.add(row[self._golds[0]], options)

    def choose_notation(self) -> None:
        """Decide how the golds name options, or refuse them as ambiguous."""
        if self._must_choose:
            # A list called "choices" with a number beside it is MMLU's layout, which counts from 0.
            usually_from_0 = name_key(self._options[0]) == "choices"
            self._notation = self._counts.choose(self._golds[0], usually_from_0)

    def read(self, row: Row) -> tuple[list[str], list[str], str | None]:
        """A row's gold answers, its options, and any reason why those cannot be used."""
        if self._inline:
            offered = choices.split_options(cells.as_clean_text(row[self._question]))[1]
        else:
            offered = _read_options(row, self._options)
        aliases, options = self._gold_answers(row, offered), _texts(offered)
        if aliases and (wrong := _texts(_read_options(row, self._distractors))):
            options = list(dict.fromkeys([aliases[0], *wrong]))
        # These layouts always put the right option first.
        if self._distractors or any(_TRUTHFUL_QA.fullmatch(name_key(n)) for n in self._options):
            options = choices.shuffled(options, cells.as_clean_text(row[self._question]))
        if options and not 2 <= len(options) <= len(choices.LETTERS):
            return aliases, [], "not 2 to 26 options"
        if self.has_options and not aliases and any(cells.is_filled(row[n]) for n in self._golds):
            return aliases, options, "gold answer not among the options"
        return aliases, options, None

    def _gold_answers(self, row: Row, offered: list[Option]) -> list[str]:
        has_labels = self.has_options and self._notation != "answer_text"
        aliases = [] if self._golds else [option.text for option in offered if option.is_right]
        for name in self._golds:
            with in_column(name):
                # A row without options is an open question, unless its gold can only name one.
                if _texts(offered) or (has_labels and choices.could_be_label(row[name])):
                    aliases += choices.right_options(row[name], offered, self._notation)
                else:
                    aliases += self._aliases(row[name], name)
        return list(dict.fromkeys(aliases))

    def _aliases(self, cell: Any, name: str) -> list[str]:
        if name in self._classes and cell is not None:
            cell = self._classes[name][cell] if cell >= 0 else None
        if self._yes_no and _truth_value(cell):
            cell = cells.as_label(cell)
        return cells.as_aliases(cell, several=name_key(name).endswith("s"))

    def _has_inline_options(self, table: RawTable) -> bool:
        """Whether the golds are letters of options that stand in the questions themselves."""
        pairs = [(str(row[self._question]), str(row[self._golds[0]])) for row in table.head]
        golds = [g for q, g in pairs if choices.could_be_label(g) and choices.split_options(q)[1]]
        # Numbers alone may as well count the items that a question lists.
        return len(golds) > len(pairs) / 2 and any(map(str.isalpha, "".join(golds)))

    def _is_yes_no(self, table: RawTable, has_passages: bool) -> bool:
        """Whether true and false, or 1 and 0, stand for yes and no, as they do in BoolQ."""
        golds = {_truth_value(cell) for cell in table.first_cells(self._golds[0])}
        words = [re.sub(r"(?s)\s.*", "", str(row[self._question]).strip()) for row in table.head]
        asks_whether = mostly([fold(word) in BE | DO for word in words])
        if golds <= {"true", "false"}:
            return asks_whether or has_passages
        is_class = has_passages and name_key(self._golds[0]) == "label"
        return golds <= {"0", "1"} and (asks_whether or is_class)


def _read_options(row: Row, names: list[str]) -> list[Option]:
    if not names:
        return []
    with in_column(*names):
        return choices.read_options(row, names)


def _texts(options: list[Option]) -> list[str]:
    return [option.text for option in options if option.text]


def _truth_value(cell: Any) -> str | None:
    text = str(cell).strip().lower().removesuffix(".0")
    return text if text in ("true", "false", "0", "1") else None
