"""Sanity checks at the start of a study, which show a misread column before hours are spent."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from anchorlens.errors import AnchorlensError
from anchorlens.models import tokenizer_of
from anchorlens.qa.annotation import to_rows, usable
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.previews import prompt_text
from anchorlens.qa.printing import printable
from anchorlens.qa.prompts import STYLES, auto_style
from anchorlens.study.settings import Settings

if TYPE_CHECKING:
    from anchorlens.study.collection import PromptedModel
    from anchorlens.study.inputs import Inputs

# Accuracy is checked on at least this many rows. In fewer, a weak model often has none right.
FEWEST_CHECKED_ROWS = 16
# These keep a message to about one screen.
_SHOWN_ROWS, _SHOWN_GOLDS, _SHOWN_CHARACTERS = 5, 5, 200


def describe_inputs(
    inputs: "Inputs", tables: Mapping[str, pd.DataFrame], prompted: "PromptedModel"
) -> str:
    """For each data set, the columns that are used, and one whole prompt with its gold answer."""
    tokenizer, prompt, parts = tokenizer_of(prompted.model), prompted.prompt, []
    for name, table in tables.items():
        roles = (f"{role}={','.join(names)}" for role, names in table.attrs["columns"].items())
        lines = [f"{name}: {len(table):,} rows", f"  Columns  {'  '.join(roles)}"]
        for row in to_rows(table[table["excluded"].isna()][:1]):
            lines.append(f"  Prompt   {_prompt_name(inputs.settings, tokenizer)}")
            lines += [f"    | {line}" for line in prompt_text(row, tokenizer, prompt).split("\n")]
            lines.append(f"  Gold     {_golds(row)}")
        parts.append("\n".join(map(printable, lines)))
    return "\n\n".join(parts)


def check_accuracy(answers: Mapping[str, pd.DataFrame], least: float) -> None:
    """Stop the study if, in every data set, a share below `least` of `answers` is right."""
    lines = []
    for name, table in answers.items():
        asked = table[table["response"].notna()]
        right = int(asked["correct"].sum())
        if len(asked) < FEWEST_CHECKED_ROWS or right >= least * len(asked):
            return
        lines.append(printable(f"{name}: {right} of the first {len(asked)} answers are right."))
        lines += show_wrong_answers(to_rows(asked))
    lines.append(
        "The study has stopped, since a probe needs right answers too. If those gold answers are "
        "not the ones that you meant, name their column with --columns answer=NAME. If the "
        "responses have the wrong form, try another --prompt. Either needs another --out. To go on "
        "as it is, add --min-accuracy 0."
    )
    raise AnchorlensError("\n".join(lines))


def show_wrong_answers(rows: Sequence[Row]) -> Iterator[str]:
    """Lines that show a few wrong responses, each with its question and its gold answers."""
    wrong = [row for row in usable(rows) or rows if not row["correct"] and row["response"]]
    for row in wrong[:_SHOWN_ROWS]:
        cells = {"question": row["question"], "response": row["response"], "gold": _golds(row)}
        yield ""
        for label, text in cells.items():
            cut = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
            yield f"  {label:>8}  {printable(' '.join(cut.split()))}"
    yield ""


def _prompt_name(settings: Settings, tokenizer: Any) -> str:
    if settings.prompt == "auto":
        return f"{auto_style(tokenizer, settings.template_arguments)} (chosen for this model)"
    return settings.prompt if settings.prompt in STYLES else "your own"


def _golds(row: Row) -> str:
    aliases = row.get("aliases") or []
    shown = " | ".join(aliases[:_SHOWN_GOLDS])
    if len(aliases) > _SHOWN_GOLDS:
        shown += f" and {len(aliases) - _SHOWN_GOLDS} more"
    return shown or "(none; the file brings its own grades)"
