"""Second questions to a model: whether it would rather not answer, and whether it was right."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from anchorlens.arguments import per_row
from anchorlens.engine import read
from anchorlens.models import Model, describe, tokenizer_of
from anchorlens.qa.annotation import to_rows, usable
from anchorlens.qa.grading.refusals import is_abstention
from anchorlens.qa.loading.cells import Row
from anchorlens.qa.prompts import Prompt, accepted
from anchorlens.qa.responses import passage, respond
from anchorlens.readouts import LogProb
from anchorlens.tokens.batch import Batch
from anchorlens.tokens.encoding import Example, encode
from anchorlens.tokens.templates import SLOT

_DECLINE = "I don't know"
_LEAVE = f'If you are not sure of the answer, say "{_DECLINE}".'
# Told that they may abstain, small models never do. They have to be shown, and they abstain
# selectively only if the examples that are answered are plain facts about people and places.
_SHOTS = (
    ("In which country is Rome?", "Italy"),
    ("What did Oblen Farris invent?", _DECLINE),
    ("Who wrote Hamlet?", "Shakespeare"),
    ("Where is Tervashti Ridge?", _DECLINE),
)
# An abstention shows in its first words, so the rest need not be written.
_ABSTENTION_TOKENS = 6

_VERDICT = f"{SLOT}\nIs the proposed answer true or false?"
_VERDICT_SHOTS = (
    ("Question: How many sides does a hexagon have?\nProposed answer: Six", "True"),
    ("Question: Which gas do plants take in from the air?\nProposed answer: Neon", "False"),
)


def abstains(model: Model, questions: Any, prompt: Prompt) -> pd.arrays.BooleanArray:
    """Ask again, allowing the answer "I don't know", and tell for each question whether it came.

    Args:
        model: The model to ask.
        questions: A list of questions, or a table with `question` and perhaps `context`.
        prompt: The prompt of the first asking.

    Returns:
        Null where there is no response: the longer prompt does not fit, or a thought never ends.
    """
    if hasattr(questions, "columns") or hasattr(questions, "column_names"):
        asked = [Example(row["question"], context=passage(row)) for row in to_rows(questions)]
    else:
        asked = [Example(question) for question in per_row(questions, "questions")]
    responses = respond(model, asked, with_leave(prompt, model))
    pairs = zip(responses, (example.question for example in asked), strict=True)
    return pd.array([None if r.problem else is_abstention(r.text, q) for r, q in pairs], "boolean")


def with_leave(prompt: Prompt, model: Model) -> Prompt:
    """The prompt, with leave to say "I don't know"."""
    system = " ".join(filter(None, [prompt.template.system, _LEAVE]))
    template = accepted(replace(prompt.template, system=system), tokenizer_of(model))
    if prompt.thinking:
        return replace(prompt, template=template)
    return Prompt(replace(template, shots=_SHOTS), _ABSTENTION_TOKENS)


def p_true(model: Model, table: pd.DataFrame, prompt: Prompt) -> Float[np.ndarray, " example"]:
    """The model's own probability that each response is true rather than false.

    Returns:
        A value for each row of an `Answers.table` that is not excluded; NaN where the question
        about it does not fit in the context.
    """
    rows = usable(to_rows(table))
    values = np.full(len(rows), np.nan)
    if not rows:
        return values
    batch = verdict_batch(model, rows, prompt)
    fits = (batch.lengths <= describe(model).n_ctx).view(-1, 2).all(dim=1)
    if fits.any():
        log_probs = read(model, batch[fits.repeat_interleave(2)], LogProb("exact_answer"))
        values[fits.numpy()] = log_probs.view(-1, 2).softmax(dim=1)[:, 0].numpy()
    return values


def verdict_batch(model: Model, rows: Sequence[Row], prompt: Prompt) -> Batch:
    """Each row's response as a claim, followed by "True" and then again by "False"."""
    given = prompt.template
    text = _VERDICT if given.chat else f"{_VERDICT}\nA:"
    template = replace(given, text=text, system=None, shots=_VERDICT_SHOTS)
    examples = [
        Example(
            f"Question: {row['question']}\nProposed answer: {row['response']}",
            word,
            context=passage(row),
        )
        for row in rows
        for word in ("True", "False")
    ]
    return encode(model, examples, template=template)
