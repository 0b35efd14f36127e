"""How a study shows that it has read its data as meant, before it spends hours on them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import pandas as pd

from anchorlens.errors import AnchorlensError
from anchorlens.models import tokenizer_of
from anchorlens.qa.annotation import to_rows, usable
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.previews import prompt_text
from anchorlens.qa.printing import printable

if TYPE_CHECKING:
    from anchorlens.study.collection import Respondent
    from anchorlens.study.inputs import Inputs

# Among fewer rows, a model that is seldom right often has none right.
FEWEST_ROWS = 16
_SHOWN_ROWS, _SHOWN_GOLDS, _SHOWN_CHARACTERS = 5, 5, 200


def describe_inputs(
    request: "Inputs", tables: Mapping[str, pd.DataFrame], respondent: "Respondent"
) -> str:
    """For each data set, the columns that are used, and one whole prompt with its gold answer."""
    tokenizer, prompt, parts = tokenizer_of(respondent.model), respondent.prompt, []
    for name, table in tables.items():
        roles = (f"{role}={','.join(names)}" for role, names in table.attrs["columns"].items())
        lines = [f"{name}: {len(table):,} rows", f"  Columns  {'  '.join(roles)}"]
        for row in to_rows(table[table["excluded"].isna()][:1]):
            lines.append(f"  Prompt   {request.style(tokenizer)}")
            lines += [f"    | {line}" for line in prompt_text(row, tokenizer, prompt).split("\n")]
            lines.append(f"  Gold     {_golds(row)}")
        parts.append("\n".join(map(printable, lines)))
    return "\n\n".join(parts)


def check_accuracy(answers: Mapping[str, pd.DataFrame], least: float) -> None:
    """Stop if in every data set almost none of the first answers is graded right."""
    lines = []
    for name, table in answers.items():
        asked = table[table["response"].notna()]
        right = int(asked["correct"].sum())
        if len(asked) < FEWEST_ROWS or right >= least * len(asked):
            return
        lines.append(printable(f"{name}: {right} of the first {len(asked)} answers are right."))
        lines += beside_golds(to_rows(asked))
    lines.append(
        "The study has stopped, since a probe needs right answers too. If those gold answers are "
        "not the ones that you meant, name their column with --columns answer=NAME. If the "
        "responses have the wrong form, try another --prompt. Either needs another --out. To go on "
        "as it is, add --min-accuracy 0."
    )
    raise AnchorlensError("\n".join(lines))


def beside_golds(rows: Sequence[Row]) -> Iterator[str]:
    """A few responses that were not graded right, with their questions and gold answers."""
    wrong = [row for row in usable(rows) or rows if not row["correct"] and row["response"]]
    for row in wrong[:_SHOWN_ROWS]:
        cells = {"question": row["question"], "response": row["response"], "gold": _golds(row)}
        yield ""
        for label, text in cells.items():
            cut = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
            yield f"  {label:>8}  {printable(' '.join(cut.split()))}"
    yield ""


def _golds(row: Row) -> str:
    aliases = row.get("aliases") or []
    more = f" and {len(aliases) - _SHOWN_GOLDS} more" if aliases[_SHOWN_GOLDS:] else ""
    return " | ".join(aliases[:_SHOWN_GOLDS]) + more or "(none; the file brings its own grades)"
