"""The gold answers of a row, and its options if it is a multiple-choice question."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading import cells, choices
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.loading.choices import Notations, Option
from anchorlens.qa.loading.columns import Roles, key
from anchorlens.qa.loading.tables import Table
from anchorlens.qa.text.words import BE, DO, fold


@contextmanager
def in_column(*names: str) -> Iterator[None]:
    """Add the column to the message of an error in one of its cells."""
    try:
        yield
    except AnchorlensError as error:
        raise AnchorlensError(f"column {','.join(names)!r}: {error}") from None


class Golds:
    """Reads the golds of one table.

    A gold such as "2" has a meaning only beside the rest of its column. So pass every row to
    `survey` and call `settle` before the first `read`.
    """

    def __init__(self, table: Table, roles: Roles, notation: str | None) -> None:
        self._names, self._question = roles.get("answer", []), roles["question"][0]
        self._options, self._distractors = roles.get("options", []), roles.get("distractors", [])
        self._classes = {} if self._options else table.class_names
        # `load` returns the right option's text as "aliases", so its result loads again.
        is_loaded = [key(name) for name in self._names] == ["aliases"]
        self._notation = notation or ("answer_text" if is_loaded else None)
        self._notations = Notations()
        self._inline = not self._options and not is_loaded and self._has_inline_options(table)
        if self._inline and not notation:
            self._notation = "answer_letter"
        self._yes_no = self._is_yes_no(table, "context" in roles)

    @property
    def has_options(self) -> bool:
        """Whether the table holds multiple-choice questions."""
        return bool(self._options or self._distractors or self._inline)

    def survey(self, row: Row) -> None:
        """Note the ways in which this row's gold could name one of its options."""
        if self._options and self._names and not self._notation:
            options = self._offered(row)
            with in_column(self._names[0]):
                self._notations.add(row[self._names[0]], options)

    def settle(self) -> None:
        """Decide how the golds name options, or refuse them as ambiguous."""
        if self._options and self._names and not self._notation:
            # A list called "choices" with a number beside it is MMLU's layout, which counts from 0.
            from_0 = key(self._options[0]) == "choices"
            self._notation = self._notations.choose(self._names[0], from_0)

    def read(self, row: Row) -> tuple[list[str], list[str], str | None]:
        """A row's gold answers, its options, and any reason why those cannot be used."""
        offered = self._offered(row) if self.has_options else []
        options = [option.text for option in offered if option.text]
        notation = self._notation or "answer_text"
        has_labels = self.has_options and notation != "answer_text"
        aliases = [] if self._names else [option.text for option in offered if option.is_right]
        for name in self._names:
            with in_column(name):
                # A row without options is an open question, unless its gold can only name one.
                if options or (has_labels and choices.could_be_label(row[name])):
                    aliases += choices.right_options(row[name], offered, notation)
                else:
                    aliases += self._aliases(row[name], name)
        aliases = list(dict.fromkeys(aliases))
        if aliases and self._distractors and (wrong := self._wrong(row)):
            options = list(dict.fromkeys([aliases[0], *wrong]))
        # These layouts always put the right option first.
        if self._distractors or any(re.fullmatch(r"mc\dtargets", key(n)) for n in self._options):
            options = choices.shuffled(options, cells.as_name(row[self._question]))
        problem = None
        if options and not 2 <= len(options) <= len(choices.LETTERS):
            options, problem = [], "not 2 to 26 options"
        elif self.has_options and not aliases and any(cells.is_filled(row[n]) for n in self._names):
            problem = "gold answer not among the options"
        return aliases, options, problem

    def _offered(self, row: Row) -> list[Option]:
        if self._inline:
            return choices.split_question(cells.as_name(row[self._question]))[1]
        with in_column(*self._options):
            return choices.read_options(row, self._options)

    def _wrong(self, row: Row) -> list[str]:
        with in_column(*self._distractors):
            return [o.text for o in choices.read_options(row, self._distractors) if o.text]

    def _aliases(self, cell: Any, name: str) -> list[str]:
        if name in self._classes and cell is not None:
            cell = self._classes[name][cell] if cell >= 0 else None
        if self._yes_no and _truth(cell):
            cell = cells.as_label(cell)
        return cells.as_aliases(cell, several=key(name).endswith("s"))

    def _has_inline_options(self, table: Table) -> bool:
        """Whether the golds are letters of options that stand in the questions themselves."""
        if len(self._names) != 1:
            return False
        pairs = [(str(row[self._question]), str(row[self._names[0]])) for row in table.head]
        golds = [g for q, g in pairs if choices.could_be_label(g) and choices.split_question(q)[1]]
        # Numbers alone may as well count the items that a question lists.
        return 2 * len(golds) > len(pairs) and any(map(str.isalpha, "".join(golds)))

    def _is_yes_no(self, table: Table, has_passages: bool) -> bool:
        """Whether true and false, or 1 and 0, stand for yes and no, as they do in BoolQ."""
        if len(self._names) != 1:
            return False
        golds = {_truth(cell) for cell in table.first_cells(self._names[0])}
        words = [re.sub(r"(?s)\s.*", "", str(row[self._question]).strip()) for row in table.head]
        asks_whether = 2 * sum(fold(word) in BE | DO for word in words) > len(words)
        if golds <= {"true", "false"}:
            return asks_whether or has_passages
        is_class = has_passages and key(self._names[0]) == "label"
        return golds <= {"0", "1"} and (asks_whether or is_class)


def _truth(cell: Any) -> str | None:
    text = str(cell).strip().lower().removesuffix(".0")
    return text if text in ("true", "false", "0", "1") else None
