"""The report's terms, each of which is explained beside the text in which it first appears."""

import re
import tomllib
from dataclasses import dataclass, field
from typing import NamedTuple

from anchorlens.study.report.markup import assets


class Term(NamedTuple):
    """A name, its meaning, and a pattern that finds it in a text if its name alone would not."""

    name: str
    meaning: str
    pattern: str = ""


TERMS = [Term(name, **entry) for name, entry in tomllib.loads(assets("terms.toml")).items()]

#: What the data sets that have a short name hold.
DATASETS = {
    "atlas": "geography questions that come with anchorlens",
    "popqa": "facts from Wikidata",
    "triviaqa": "quiz questions",
    "hotpotqa": "questions that join two facts",
    "nq": "questions from web searches",
}


@dataclass
class Glossary:
    """Remembers which terms a page has explained so far."""

    explained: set[Term] = field(default_factory=set)

    def new_in(self, text: str) -> list[Term]:
        """The terms that a text needs and that are not yet explained. They count as such now."""
        found = []
        for term in reversed(TERMS):
            used = re.search(rf"(?<!\w)({term.pattern or term.name})", text, re.IGNORECASE)
            if used and term not in self.explained:
                found.append(term)
                text += f" {term.meaning}"
        self.explained.update(found)
        return found[::-1]

    def folded(self) -> "Glossary":
        """For a part that is folded away. Later parts cannot rely on what it explains."""
        return Glossary(set(self.explained))
