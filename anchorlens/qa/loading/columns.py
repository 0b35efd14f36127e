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
from anchorlens.qa.loading.choices import NOTATIONS, NotationCounts, read_options, split_options
from anchorlens.qa.loading.tables import RawTable, stripped
from anchorlens.qa.text.words import find_phrase

#: The `columns` argument of `load`.
NamedColumns = Mapping[str, str | Sequence[str] | None]
#: The columns that play each role.
Roles = dict[str, list[str]]

# The usual names of each role, in ranks that ">" separates. The first rank that a table has wins:
# beside "gold", a column "answer" is some model's answer. Two columns of one rank must agree, or
# the user is asked which to take.
_USUAL_NAMES = {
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
_MULTI_COLUMN_ROLES = ("answer", "options", "distractors")
_MORE_ALIASES = re.compile(r"(answer|gold)?alias(es)?\d*|gold\d+|(alt|alternative)answers?")
_DISTRACTOR = re.compile(r"(distractor|(incorrect|wrong)(answer|option)?)\d+")
_OPTION = re.compile(r"(|option|opt|op|choice|alternative|answer|ans|ending)([a-z]|\d+)")
_NAMES_AN_OPTION = re.compile(r"correct.*|right.*|answerkey|solution|truth|.*(index|idx|letter)")
_LINK = re.compile(r"https?://|www\.|doi[.:]")
# The end of a sentence, or more words than a title has. It is looked for near the start of a cell.
_PROSE, _PROSE_WITHIN = re.compile(r"\s\w+[.!?]|(\s\S+){12}"), 500
# A column "subject" holds topics unless this share of the questions contain their subject. Exams
# need a higher share, since many of an exam's questions on marketing have that word in them.
_SUBJECT_SHARE, _SUBJECT_SHARE_IN_EXAMS = 0.25, 0.75


def name_key(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


#: For each role, the keys of its usual names, rank by rank.
RANKS = {
    role: [[name_key(name) for name in rank.split()] for rank in names.split(">")]
    for role, names in _USUAL_NAMES.items()
}


def count_roles(row: Sequence[str], named: NamedColumns) -> int:
    """How many roles a row would name if it were the header."""
    keys = {name_key(cell) for cell in row}
    usual = {role: [name for rank in ranks for name in rank] for role, ranks in RANKS.items()}
    given = {role: [name_key(n)] for role, n in named.items() if n and isinstance(n, str)}
    return sum(not keys.isdisjoint(names) for names in (usual | given).values())


def header_position(rows: Sequence[list[Any]], named: NamedColumns) -> int:
    """The first of the rows that name the most roles, which passes over titles and notes."""
    filled = [list(filter(None, stripped(row))) for row in rows]
    scores = [count_roles(row, named) for row in filled]
    if not any(scores):  # The error will then list the first row that has several cells.
        scores = [len(row) > 1 for row in filled]
    return scores.index(max(scores)) if scores else 0


def match_columns(table: RawTable, named: NamedColumns, need_answers: bool) -> Roles:
    """The columns that play each role. A role that the user names is taken as it is given."""
    found = _given_roles(table, named)
    given = set(found)
    for role in RANKS:
        # Without responses to grade, a column "correct" or "label" may hold the gold answers.
        if role not in (*_MULTI_COLUMN_ROLES, *given) and (role != "correct" or found["response"]):
            found[role] = _usual_column(table, found, role)
    if not found["question"]:
        raise _missing_error(table, "question")
    if "options" not in given:
        found["options"] = _usual_column(table, found, "options") or _option_columns(table, found)
        if "answer" not in given and not found["options"]:
            found |= _answers_as_options(table, found)
    if "answer" not in found:
        found["answer"] = _gold_columns(table, found)
    if not given & {"options", "distractors"} and not found["options"]:
        found["distractors"] = _distractor_columns(table, found)
    if "subject" not in given and found["subject"] and _is_topic(table, found):
        del found["subject"]
    found = {role: found[role] for role in RANKS if found.get(role)}
    _check_labels(table, found, given)
    if "answer" in found and not (given | found.keys()) & {"options", "distractors"}:
        _check_letters(table, found)
    has_gold = "answer" in found or _has_marked_options(table, found.get("options", []))
    # Beside options, a column of 0 and 1 may as well give the position of the right one.
    has_labels = "correct" in found and ("correct" in given or "options" not in found)
    if need_answers and not has_gold and not has_labels:
        raise _missing_error(table, "answer")
    return found


def _given_roles(table: RawTable, named: NamedColumns) -> Roles:
    found: Roles = {}
    for role, given in named.items():
        role = "answer" if role == "aliases" or role in NOTATIONS else role
        if role not in RANKS:
            roles = ", ".join([*RANKS, *NOTATIONS])
            raise AnchorlensError(f"No column is for {role!r}. Choose from {roles}.")
        if role in found:
            raise AnchorlensError("The column of gold answers is named twice. Name it once.")
        if given is not None and not cells.is_list(given):
            # Commas separate several names, unless one column has that whole name.
            given = str(given)
            is_one = role not in _MULTI_COLUMN_ROLES or _with_key(table.names, name_key(given))
            given = [given] if is_one and given else list(filter(None, given.split(",")))
        found[role] = [_given_column(table, name) for name in given or []]
        if len(found[role]) > 1 and role not in _MULTI_COLUMN_ROLES:
            raise AnchorlensError(f"Name one column for {role!r}, not {len(found[role])}.")
    return found


def _given_column(table: RawTable, name: str) -> str:
    if name in table.names:
        return name
    if not (same := _with_key(table.names, name_key(name))):
        raise AnchorlensError(f"There is no column {name!r}. {_column_list(table)}")
    return same[0]


def unused_columns(table: RawTable, found: Roles) -> list[str]:
    """The columns that have no role."""
    taken = {name for names in found.values() for name in names}
    return [name for name in table.names if name not in taken]


def _with_key(names: Sequence[str], wanted: str) -> list[str]:
    same = [name for name in names if name_key(name) == wanted]
    if len(same) > 1:
        raise AnchorlensError(f"Both {same[0]!r} and {same[1]!r} name one column. Rename one.")
    return same


def _usual_column(table: RawTable, found: Roles, role: str) -> list[str]:
    """The unused column whose name has the first rank for a role, as a list of one or none."""
    free = unused_columns(table, found)
    for rank in RANKS[role]:
        names = [name for wanted in rank for name in _with_key(free, wanted)]
        if names := [name for name in names if _cells_fit(role, name, table, len(names) > 1)]:
            for other in names[1:]:
                if not all(_agree(role, row[names[0]], row[other]) for row in table.head):
                    raise _ambiguity_error(role, names[0], other)
            return names[:1]
    return []


def _cells_fit(role: str, name: str, table: RawTable, has_rival: bool) -> bool:
    """Whether a column's cells fit a role. Some names have other meanings too."""
    key, first = name_key(name), table.first_cells(name)
    if has_rival and not first:
        return False
    if role == "answer" and key.startswith("reference"):
        return not mostly([_LINK.search(str(cell)) for cell in first])
    if role == "answer" and key == "correct" and has_rival:
        return not all(map(cells.is_label, first))
    if role == "correct" and key == "label":
        return not first or any(map(cells.is_label, first))
    if role == "context" and key in RANKS[role][-1]:  # These may be titles or file names.
        return mostly([_PROSE.search(str(cell)[:_PROSE_WITHIN]) for cell in first])
    return True


def mostly(facts: Sequence[Any]) -> bool:
    """Whether more than half of the facts are true."""
    return sum(map(bool, facts)) > len(facts) / 2


def _agree(role: str, cell: Any, other: Any) -> bool:
    """Whether the other cell confirms the first, so that it cannot be wrong to take the first."""
    if role == "answer":
        with suppress(AnchorlensError):
            golds, others = set(cells.as_aliases(cell)), set(cells.as_aliases(other))
            return not others or (bool(golds) and golds <= others)
    return str(cell) == str(other)


def _column_series(names: Sequence[str]) -> dict[str, list[str]]:
    """Columns that are lettered or numbered in order, such as A, B, C, by their common stem."""
    by_stem = defaultdict[str, dict[str, str]](dict)
    for name in names:
        if match := _OPTION.fullmatch(name_key(name)):
            by_stem[match[1]][match[2]] = name
    found = {}
    for stem, columns in by_stem.items():
        numbers = map(str, count(0 if "0" in columns else 1))
        suffixes = takewhile(columns.__contains__, ascii_lowercase if "a" in columns else numbers)
        if len(series := [columns[suffix] for suffix in suffixes]) > 1:
            found[stem] = series
    return found


def _option_columns(table: RawTable, found: Roles) -> list[str]:
    """Columns that each hold one option. Those called "answer" may hold gold answers instead."""
    by_stem = _column_series(unused_columns(table, found))
    series = [names for stem, names in by_stem.items() if stem != "answer"]
    if len(series) > 1:
        raise _ambiguity_error("options", ",".join(series[0]), ",".join(series[1]))
    return series[0] if series else []


def _answers_as_options(table: RawTable, found: Roles) -> Roles:
    """The roles `options` and `answer`, if columns such as "answer_1" or "answers" hold options.

    They do if something singles out one of their entries. Otherwise they hold gold answers.
    """
    free = unused_columns(table, found)
    lists = [name for name in free if name_key(name) in ("answers", "possibleanswers")]
    if not (offered := _column_series(free).get("answer") or lists[:1]):
        return {}
    with suppress(AnchorlensError):
        if _has_marked_options(table, offered):
            return {"answer": [], "options": offered}
    found, is_series = found | {"options": offered}, len(offered) > 1
    others = unused_columns(table, found) if is_series else []
    for gold in _usual_column(table, found, "answer") or others:
        notations = _possible_notations(table, gold, offered)
        if notations and _NAMES_AN_OPTION.fullmatch(name_key(gold)):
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


def _possible_notations(table: RawTable, gold: str, offered: list[str]) -> list[str]:
    """The notations in which the first cells of `gold` could each name an entry of `offered`."""
    counts = NotationCounts()
    with suppress(AnchorlensError):
        for row in table.head:
            if len(options := read_options(row, offered)) > 1:
                counts.add(row[gold], options)
    return counts.possible() if counts.rows > len(table.head) / 2 else []


def _gold_columns(table: RawTable, found: Roles) -> list[str]:
    """The column of gold answers, and any columns that add aliases to it."""
    free, gold = unused_columns(table, found), _usual_column(table, found, "answer")
    key = name_key(gold[0]) if gold else ""
    extra = [name for name in free if _MORE_ALIASES.fullmatch(name_key(name))]
    numbered = [name for name in free if re.fullmatch(r"answer\d+", name_key(name))]
    if (extra or numbered) and key in RANKS["answer"][-1]:  # These outrank a name like "label".
        gold = []
    if found["options"] and gold:
        return gold
    if not gold or key in ("answer", "answers"):
        extra = [name for name in free if name in extra or name in numbered]
    best = _with_key(free, "bestanswer") if key == "correctanswers" else []  # As in TruthfulQA.
    return best + gold + extra


def _distractor_columns(table: RawTable, found: Roles) -> list[str]:
    """Wrong options for one right answer. TruthfulQA lists wrong ones beside several right ones."""
    if len(found["answer"]) != 1 or name_key(found["answer"][0]).endswith("s"):
        return []
    numbered = [n for n in unused_columns(table, found) if _DISTRACTOR.fullmatch(name_key(n))]
    return numbered or _usual_column(table, found, "distractors")


def _has_marked_options(table: RawTable, names: list[str]) -> bool:
    """Whether the options in these columns say themselves which of them is right."""
    return any(option.is_right for row in table.head for option in read_options(row, names))


def _is_topic(table: RawTable, found: Roles) -> bool:
    """Whether "subject" means a school subject here, rather than words of the question."""
    pairs = [(row[found["question"][0]], row[found["subject"][0]]) for row in table.head]
    pairs = [(q, s) for q, s in pairs if isinstance(s, str) and s]
    share = _SUBJECT_SHARE_IN_EXAMS if found["options"] else _SUBJECT_SHARE
    return not pairs or sum(bool(find_phrase(str(q), s)) for q, s in pairs) < share * len(pairs)


def _check_labels(table: RawTable, found: Roles, given: set[str]) -> None:
    """Refuse grades without responses: the column that was taken for golds may hold those."""
    grades = found.get("correct", [])
    if not given & {"answer", "correct"}:
        names = [n for n in unused_columns(table, found) if name_key(n) in RANKS["correct"][0]]
        grades = [name for name in names if all(map(cells.is_label, table.first_cells(name)))]
    if grades and "response" not in found:
        gold = found.get("answer", ["NAME"])[0]
        raise AnchorlensError(
            f"Column {grades[0]!r} judges responses, but no column of responses was found. "
            f"{_column_list(table)} Say with the columns option which holds responses "
            f"(response={gold}) or gold answers (answer={gold})."
        )


def _check_letters(table: RawTable, found: Roles) -> None:
    """Refuse golds that are all letters of options, if the options may be in unused columns."""
    gold, unused = found["answer"][0], unused_columns(table, found)
    golds = {str(cell).strip() for cell in table.first_cells(gold)}
    questions = (str(row[found["question"][0]]) for row in table.head)
    are_letters = len(golds) > 1 and golds <= set("ABCDE")
    if unused and are_letters and not any(split_options(question)[1] for question in questions):
        raise AnchorlensError(
            f"Column {gold!r} holds letters, but no options were found. {_column_list(table)} With "
            "the columns option, name them (options=NAME,NAME) or say there are none (options=)."
        )


def _ambiguity_error(role: str, one: str, other: str) -> AnchorlensError:
    return AnchorlensError(
        f"Both {one!r} and {other!r} could be the {role}, and they differ. "
        f"Say which with the columns option: {role}={one} or {role}={other}."
    )


def _missing_error(table: RawTable, role: str) -> AnchorlensError:
    return AnchorlensError(
        f"No {role} column was found. {_column_list(table)} "
        f"Rename one, or name it with the columns option: {role}=NAME."
    )


def _column_list(table: RawTable) -> str:
    return f"The columns are: {', '.join(name[:40] for name in table.names[:40])}."
