"""Which column of a table holds what."""

import re
from collections.abc import Mapping, Sequence

from anchorlens.errors import AnchorlensError
from anchorlens.qa.cells import is_label
from anchorlens.qa.files import Table

Named = Mapping[str, str | None]

# In order of preference. Beside a column that is called gold, "answer" is some model's answer.
USUAL_NAMES = {
    "question": "question questions question_text query prompt input problem q",
    "aliases": "gold gold_answer gold_answers golden_answers ground_truth ground_truths "
    "correct_answer correct_answers right_answer best_answer reference references "
    "reference_answer expected expected_answer possible_answers answer answers answer_text "
    "target targets obj object a",
    "id": "id question_id qid uid",
    "subject": "subject subj entity",
    "relation": "relation prop property predicate",
    "subject_id": "subject_id subj_id entity_id",
    "popularity": "popularity s_pop",
    "response": "response model_response model_answer model_output prediction predicted_answer "
    "generation generated_answer completion",
    "correct": "correct is_correct correctness label",
    "subject_spans": "subject_spans subject_span",
    "exact_question_spans": "exact_question_spans exact_question",
    "answer_span": "answer_span exact_answer",
    "excluded": "excluded",
}
_MORE_ALIASES = re.compile(
    r"(answer|gold)?alias(es)?\d*|(gold|answer)\d+|(alt|alternative)answers?"
)


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", str(name).casefold())


_USUAL = {role: [_key(name) for name in names.split()] for role, names in USUAL_NAMES.items()}


def rate_header(cells: Sequence[str], named: Named) -> int:
    """How many kinds of column a row would name, were it the header."""
    keys = {_key(cell) for cell in cells}
    roles = {**_USUAL, **{role: [_key(name)] for role, name in named.items() if name}}
    return sum(not keys.isdisjoint(names) for names in roles.values())


def match_columns(table: Table, named: Named, need_answers: bool) -> dict[str, list[str]]:
    """The columns that fill each role. Only `aliases` may draw on more than one."""
    named = {{"answer": "aliases"}.get(role, role): name for role, name in named.items()}
    if unknown := named.keys() - _USUAL.keys():
        raise AnchorlensError(
            f"No column is for {min(unknown)!r}. Choose from {', '.join(_USUAL)}."
        )
    found = {role: [_named(table, name)] for role, name in named.items() if name}
    free = [name for name in table if [name] not in found.values()]
    found |= {role: _usual(free, role) for role in _USUAL if role not in named}
    if "aliases" not in named:
        found["aliases"] += [name for name in free if _MORE_ALIASES.fullmatch(_key(name))]
    found = {role: names for role, names in found.items() if names}
    if "correct" in found and "response" not in found:
        _reread_labels(table, found, named)
    if "question" not in found:
        raise _missing(table, "question")
    if need_answers and not found.keys() & {"aliases", "correct"}:
        raise _missing(table, "answer")
    return found


def _named(table: Table, name: str) -> str:
    if name in table:
        return name
    if not (same := _spelled(list(table), _key(name))):
        raise AnchorlensError(f"There is no column {name!r}. {_found(table)}")
    return same[0]


def _usual(names: list[str], role: str) -> list[str]:
    return next(filter(None, (_spelled(names, key) for key in _USUAL[role])), [])


def _spelled(names: list[str], key: str) -> list[str]:
    same = [name for name in names if _key(name) == key]
    if len(same) > 1:
        raise AnchorlensError(f"Both {same[0]!r} and {same[1]!r} name one column. Rename one.")
    return same


def _reread_labels(table: Table, found: dict[str, list[str]], named: Named) -> None:
    """With no responses to judge, a "label" is the gold answer or else a sign of a misreading."""
    (name,) = found.pop("correct")
    if "aliases" not in found and "correct" not in named:
        found["aliases"] = [name]
    elif "correct" in named or ("aliases" not in named and all(map(is_label, table[name][:100]))):
        raise AnchorlensError(
            f"Column {name!r} judges responses, but no column of responses was found. "
            f"{_found(table)} Name the column for 'response', or that for 'answer' if it is gold."
        )


def _missing(table: Table, role: str) -> AnchorlensError:
    return AnchorlensError(
        f"No {role} column was found. {_found(table)} "
        f"Rename one, or name it with the columns option: {role}=NAME."
    )


def _found(table: Table) -> str:
    return f"The columns are: {', '.join(str(name)[:40] for name in list(table)[:40])}."
