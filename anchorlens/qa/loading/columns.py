"""Which column of a table plays which role."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count, takewhile
from string import ascii_lowercase
from typing import Any

from anchorlens.errors import AnchorlensError
from anchorlens.qa.loading import cells
from anchorlens.qa.loading.choices import NOTATIONS, Notations, read_options, split_question
from anchorlens.qa.loading.tables import Table
from anchorlens.qa.text.words import find_phrase

Named = Mapping[str, str | Sequence[str] | None]
Roles = dict[str, list[str]]

# A name before ">" states its role more plainly than one after it: beside "gold", "answer" is some
# model's answer. Two columns of one rank must agree, or the user is asked which to take.
USUAL_NAMES = {
    "question": "question > questions question_text question_stem query prompt > input problem q",
    "answer": "gold gold_answer gold_answers golden_answer golden_answers ground_truth "
    "ground_truths correct_answer correct_answers right_answer correct_option correct_choice "
    "true_answer answer_key reference_answer expected expected_answer "
    "> best_answer final_answer "
    "> possible_answers answer answers answer_text reference references target targets correct "
    "> answer_index answer_idx correct_index correct_answer_index gold_index answer_letter "
    "> obj object a > ans accepted_answers acceptable_answers "
    "> solution truth attribute label is_correct correctness",
    "options": "options choices answer_options answer_choices endings > mc1_targets target_scores "
    "> mc2_targets",
    "distractors": "distractors incorrect_answers wrong_answers",
    "context": "context contexts passage passages paragraph paragraphs context_text passage_text "
    "reading_passage source_passage > article story document documents support background "
    "evidence text source_text",
    "id": "id > question_id > qid > uid",
    "subject": "subject > subj > entity",
    "relation": "relation > prop > property > predicate",
    "subject_id": "subject_id > subj_id > entity_id",
    "popularity": "popularity > s_pop",
    "response": "response > model_response model_answer model_output prediction predicted_answer "
    "generation generated_answer completion",
    "correct": "correct is_correct correctness > label",
    "subject_spans": "subject_spans > subject_span",
    "exact_question_spans": "exact_question_spans > exact_question",
    "answer_span": "answer_span > exact_answer",
    "excluded": "excluded",
}
_SEVERAL = ("answer", "options", "distractors")
_MORE_ALIASES = re.compile(r"(answer|gold)?alias(es)?\d*|gold\d+|(alt|alternative)answers?")
_DISTRACTOR = re.compile(r"(distractor|(incorrect|wrong)(answer|option)?)\d+")
_OPTION = re.compile(r"(|option|opt|op|choice|alternative|answer|ans|ending)([a-z]|\d+)")
_NAMES_AN_OPTION = re.compile(r"correct.*|right.*|answerkey|solution|truth|.*(index|idx|letter)")


def key(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


_RANKS = {
    role: [[key(name) for name in rank.split()] for rank in names.split(">")]
    for role, names in USUAL_NAMES.items()
}


def rate_header(row: Sequence[str], named: Named) -> int:
    """How many kinds of column a row would name, were it the header."""
    keys = {key(cell) for cell in row}
    usual = {role: [name for rank in ranks for name in rank] for role, ranks in _RANKS.items()}
    given = {role: [key(name)] for role, name in named.items() if name and isinstance(name, str)}
    return sum(not keys.isdisjoint(names) for names in (usual | given).values())


def match_columns(table: Table, named: Named, need_answers: bool) -> Roles:
    """The columns that fill each role. A role that the user names is taken as it is given."""
    found = _given(table, named)
    given = set(found)
    for role in [role for role in _RANKS if role not in (*_SEVERAL, *given)]:
        if role != "correct" or found["response"]:
            found[role] = _usual(table, unused_columns(table, found), role)
    if not found["question"]:
        raise _missing(table, "question")
    if "options" not in found:
        found["options"] = _usual(table, unused_columns(table, found), "options") or _lettered(
            table, found
        )
    if "answer" not in found:
        _find_answers(table, found, given)
    if "distractors" not in found and "options" not in given and not found["options"]:
        found["distractors"] = _distractors(table, found)
    if "subject" not in given and found["subject"] and _is_topic(table, found):
        del found["subject"]
    found = {role: found[role] for role in _RANKS if found.get(role)}
    _check_labels(table, found, given)
    if "answer" in found and not (given | found.keys()) & {"options", "distractors"}:
        _check_letters(table, found)
    has_gold = "answer" in found or _has_marked_options(table, found)
    # Beside options, a column of 0 and 1 may as well give the position of the right one.
    has_labels = "correct" in found and ("correct" in given or "options" not in found)
    if need_answers and not has_gold and not has_labels:
        raise _missing(table, "answer")
    return found


def _given(table: Table, named: Named) -> Roles:
    found: Roles = {}
    for role, given in named.items():
        role = "answer" if role == "aliases" or role in NOTATIONS else role
        if role not in _RANKS:
            roles = ", ".join([*_RANKS, *NOTATIONS])
            raise AnchorlensError(f"No column is for {role!r}. Choose from {roles}.")
        if role in found:
            raise AnchorlensError("The column of gold answers is named twice. Name it once.")
        if given is not None and not cells.is_list(given):
            given = str(given)
            is_one = role not in _SEVERAL or _spelled(table.names, key(given))
            given = [given] if is_one and given else list(filter(None, given.split(",")))
        found[role] = [_named(table, name) for name in given or []]
        if len(found[role]) > 1 and role not in _SEVERAL:
            raise AnchorlensError(f"Name one column for {role!r}, not {len(found[role])}.")
    return found


def _named(table: Table, name: str) -> str:
    if name in table.names:
        return name
    if not (same := _spelled(table.names, key(name))):
        raise AnchorlensError(f"There is no column {name!r}. {_listed(table)}")
    return same[0]


def unused_columns(table: Table, found: Roles) -> list[str]:
    """The columns that have no role."""
    taken = {name for names in found.values() for name in names}
    return [name for name in table.names if name not in taken]


def _spelled(names: Sequence[str], wanted: str) -> list[str]:
    same = [name for name in names if key(name) == wanted]
    if len(same) > 1:
        raise AnchorlensError(f"Both {same[0]!r} and {same[1]!r} name one column. Rename one.")
    return same


def _usual(table: Table, free: Sequence[str], role: str) -> list[str]:
    """The column whose name states a role most plainly."""
    for rank in _RANKS[role]:
        names = [name for wanted in rank for name in _spelled(free, wanted)]
        if names := [name for name in names if _can_be(role, name, table, len(names) > 1)]:
            for other in names[1:]:
                if not all(_agree(role, row[names[0]], row[other]) for row in table.head):
                    raise _either(role, names[0], other)
            return names[:1]
    return []


def _can_be(role: str, name: str, table: Table, has_rival: bool) -> bool:
    """Whether the cells bear out a name that has other meanings too."""
    first = table.first_cells(name)
    if has_rival and not first:
        return False
    if role == "answer" and key(name).startswith("reference"):
        return not _mostly([re.search(r"https?://|www\.|doi[.:]", str(cell)) for cell in first])
    if role == "answer" and key(name) == "correct" and has_rival:
        return not all(map(cells.is_label, first))
    if role == "correct" and key(name) == "label":
        return not first or any(map(cells.is_label, first))
    if role == "context" and key(name) in _RANKS[role][-1]:  # These may be titles or file names.
        return _mostly([re.search(r"\s\w+[.!?]|(\s\S+){12}", str(cell)[:500]) for cell in first])
    return True


def _mostly(facts: Sequence[Any]) -> bool:
    return 2 * sum(map(bool, facts)) > len(facts)


def _agree(role: str, cell: Any, other: Any) -> bool:
    """Whether the other cell confirms the first, so that it cannot be wrong to take the first."""
    if role == "answer":
        with suppress(AnchorlensError):
            golds, others = set(cells.as_aliases(cell)), set(cells.as_aliases(other))
            return not others or (bool(golds) and golds <= others)
    return str(cell) == str(other)


def _series(names: Sequence[str]) -> dict[str, list[str]]:
    """Columns that are lettered or numbered in order, such as A, B, C, by their common stem."""
    by_stem = defaultdict[str, dict[str, str]](dict)
    for name in names:
        if match := _OPTION.fullmatch(key(name)):
            by_stem[match[1]][match[2]] = name
    found = {}
    for stem, columns in by_stem.items():
        numbers = map(str, count(0 if "0" in columns else 1))
        suffixes = takewhile(columns.__contains__, ascii_lowercase if "a" in columns else numbers)
        if len(series := [columns[suffix] for suffix in suffixes]) > 1:
            found[stem] = series
    return found


def _lettered(table: Table, found: Roles) -> list[str]:
    """Columns of options. Those called "answer" may be golds, which `_find_answers` decides."""
    series = [
        names for stem, names in _series(unused_columns(table, found)).items() if stem != "answer"
    ]
    if len(series) > 1:
        raise _either("options", ",".join(series[0]), ",".join(series[1]))
    return series[0] if series else []


def _find_answers(table: Table, found: Roles, given: set[str]) -> None:
    """Find the gold, and whether columns such as "answer_1" or "answers" are golds or options."""
    free = unused_columns(table, found)
    series = _series(free).get("answer", [])
    listed = [name for name in free if key(name) in ("answers", "possibleanswers")]
    offered = [] if "options" in given or found["options"] else series or listed[:1]
    if offered and (roles := _as_options(table, free, offered)):
        found.update(roles)
        return
    gold = _usual(table, free, "answer")
    more = [name for name in free if _MORE_ALIASES.fullmatch(key(name))]
    numbered = [name for name in free if re.fullmatch(r"answer\d+", key(name))]
    if (more or numbered) and gold and key(gold[0]) in _RANKS["answer"][-1]:
        gold = []
    if not gold or key(gold[0]) in ("answer", "answers"):
        more = [name for name in free if name in more or name in numbered]
    best = _spelled(free, "bestanswer") if gold and key(gold[0]) == "correctanswers" else []
    found["answer"] = gold if found["options"] and gold else best + gold + more


def _as_options(table: Table, free: list[str], offered: list[str]) -> Roles:
    """The roles if `offered` are options, which they are if something singles out one of them."""
    with suppress(AnchorlensError):
        if _has_marked_options(table, {"options": offered}):
            return {"answer": [], "options": offered}
    others = [name for name in free if name not in offered]
    is_series = len(offered) > 1
    for gold in _usual(table, others, "answer") or (others if is_series else []):
        notations = _notations(table, gold, offered)
        if notations and _NAMES_AN_OPTION.fullmatch(key(gold)):
            return {"answer": [gold], "options": offered}
        # One answer beside a list that holds it, as in PopQA, is right in both readings.
        if notations and (is_series or "answer_text" not in notations):
            names = ",".join(offered)
            raise AnchorlensError(
                f"{names} may hold options, of which {gold!r} names the right one, or gold "
                f"answers. Say which with the columns option: options={names} answer={gold} "
                f"or answer={names}."
            )
    return {}


def _notations(table: Table, gold: str, offered: list[str]) -> list[str]:
    """The ways in which the first cells of `gold` could each name one of those `offered`."""
    notations = Notations()
    with suppress(AnchorlensError):
        for row in table.head:
            if len(options := read_options(row, offered)) > 1:
                notations.add(row[gold], options)
    return notations.possible() if 2 * notations.rows > len(table.head) else []


def _distractors(table: Table, found: Roles) -> list[str]:
    """Wrong options for one right answer. TruthfulQA lists wrong ones beside several right ones."""
    free = unused_columns(table, found)
    if len(found["answer"]) != 1 or key(found["answer"][0]).endswith("s"):
        return []
    numbered = [name for name in free if _DISTRACTOR.fullmatch(key(name))]
    return numbered or _usual(table, free, "distractors")


def _has_marked_options(table: Table, found: Roles) -> bool:
    options = (read_options(row, found["options"]) for row in table.head if "options" in found)
    return any(option.is_right for row in options for option in row)


def _is_topic(table: Table, found: Roles) -> bool:
    """Whether "subject" means a school subject here, rather than words of the question."""
    pairs = [(row[found["question"][0]], row[found["subject"][0]]) for row in table.head]
    pairs = [(q, s) for q, s in pairs if isinstance(s, str) and s]
    # Many of an exam's questions on marketing have that word in them.
    share = 0.75 if found["options"] else 0.25
    return not pairs or sum(bool(find_phrase(str(q), s)) for q, s in pairs) < share * len(pairs)


def _check_labels(table: Table, found: Roles, given: set[str]) -> None:
    """Refuse grades without responses: the column that was taken for golds may hold those."""
    grades = found.get("correct", [])
    if not given & {"answer", "correct"}:
        names = [name for name in unused_columns(table, found) if key(name) in _RANKS["correct"][0]]
        grades = [name for name in names if all(map(cells.is_label, table.first_cells(name)))]
    if grades and "response" not in found:
        gold = found.get("answer", ["NAME"])[0]
        raise AnchorlensError(
            f"Column {grades[0]!r} judges responses, but no column of responses was found. "
            f"{_listed(table)} Say with the columns option which holds responses "
            f"(response={gold}) or gold answers (answer={gold})."
        )


def _check_letters(table: Table, found: Roles) -> None:
    """Refuse golds that are all letters of options, if the options may be in unused columns."""
    gold, unused = found["answer"][0], unused_columns(table, found)
    golds = {str(cell).strip() for cell in table.first_cells(gold)}
    questions = (str(row[found["question"][0]]) for row in table.head)
    are_letters = len(golds) > 1 and golds <= set("ABCDE")
    if unused and are_letters and not any(split_question(question)[1] for question in questions):
        raise AnchorlensError(
            f"Column {gold!r} holds letters, but no options were found. {_listed(table)} With "
            "the columns option, name them (options=NAME,NAME) or say there are none (options=)."
        )


def _either(role: str, one: str, other: str) -> AnchorlensError:
    return AnchorlensError(
        f"Both {one!r} and {other!r} could be the {role}, and they differ. "
        f"Say which with the columns option: {role}={one} or {role}={other}."
    )


def _missing(table: Table, role: str) -> AnchorlensError:
    return AnchorlensError(
        f"No {role} column was found. {_listed(table)} "
        f"Rename one, or name it with the columns option: {role}=NAME."
    )


def _listed(table: Table) -> str:
    return f"The columns are: {', '.join(name[:40] for name in table.names[:40])}."
