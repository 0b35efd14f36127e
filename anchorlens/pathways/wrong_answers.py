"""Wrong answers of two known kinds, to set beside a model's right ones."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from anchorlens import qa
from anchorlens.pathways.split import hash_uniform, words_at
from anchorlens.qa.text.words import WH_WORDS, split_words

_ONSETS = "b br d dr f g gl k kr l m n p pl r s sk t tr v z".split()  # noqa: SIM905
_VOWELS = list("aeiou")
_ENDINGS = "ck ft lm lt nd nt p rb rn sk th x".split()  # noqa: SIM905
# Two syllables would now and then spell a real word.
SYLLABLES = 3

Row = dict[str, Any]


def exact_answer(row: Row) -> str:
    """The text of a row's exact answer."""
    start, end = row["answer_span"]
    return str(row["response"][start:end])


def swapped_answers(rows: Sequence[Row], seed: int) -> list[str | None]:
    """For each rightly answered row, the right answer to another question of the same kind.

    Rows exchange answers in pairs, on one side of the split. Each text is then right as often as it
    is wrong, so the text alone tells nothing. A row that finds no partner gets None.
    """
    answers: list[str | None] = [None] * len(rows)
    order = np.argsort(hash_uniform((row["id"] for row in rows), f"swap {seed}"))
    kinds = [_kinds(row) for row in rows]
    for precision in range(max(map(len, kinds), default=0)):
        waiting = defaultdict(list)
        for index in (index for index in order if answers[index] is None):
            row = rows[index]
            candidates = waiting[row["split"], kinds[index][precision]]
            partner = next((other for other in candidates if _can_swap(row, rows[other])), None)
            if partner is None:
                candidates.append(index)
            else:
                candidates.remove(partner)
                answers[index], answers[partner] = exact_answer(rows[partner]), exact_answer(row)
    return answers


def made_up_answers(rows: Sequence[Row], seed: int) -> list[str]:
    """For each row, an invented word, with a capital unless the row's own answer starts small."""
    words = []
    for row, draw in zip(rows, hash_uniform((r["id"] for r in rows), f"word {seed}"), strict=True):
        rng = np.random.default_rng(int(draw * 2**48))
        parts = [*(_ONSETS, _VOWELS) * SYLLABLES, _ENDINGS]
        word = "".join(rng.choice(choices) for choices in parts)
        words.append(word if exact_answer(row)[:1].islower() else word.capitalize())
    return words


def _kinds(row: Row) -> list[tuple[object, ...]]:
    """What a question has in common with others of its kind, from the most exact to the least."""
    answer = exact_answer(row).casefold()
    form = any(map(str.isdigit, answer)), answer in ("yes", "no")
    asks = next((word.key for word in split_words(row["question"]) if word.key in WH_WORDS), "")
    return [(form, asks, words_at(row, "relation_spans")), (form, asks), (form,)]


def _can_swap(one: Row, other: Row) -> bool:
    return _is_wrong(exact_answer(one), other) and _is_wrong(exact_answer(other), one)


def _is_wrong(answer: str, row: Row) -> bool:
    aliases = row.get("aliases")
    right = [exact_answer(row), *(aliases if np.iterable(aliases) else ())]
    return answer not in right and not qa.grade(answer, right, row["question"])
