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
from anchorlens.qa.prompts import Prompt, place_instruction
from anchorlens.qa.responses import generate_responses, passage
from anchorlens.readouts import LogProb
from anchorlens.tokens.batch import Batch
from anchorlens.tokens.encoding import Example, encode
from anchorlens.tokens.templates import SLOT

_ABSTENTION = "I don't know"
_MAY_ABSTAIN = f'If you are not sure of the answer, say "{_ABSTENTION}".'
# Told that they may abstain, small models never do. They have to be shown, and they abstain
# selectively only if the examples that are answered are plain facts about people and places.
_ABSTENTION_SHOTS = (
    ("In which country is Rome?", "Italy"),
    ("What did Oblen Farris invent?", _ABSTENTION),
    ("Who wrote Hamlet?", "Shakespeare"),
    ("Where is Tervashti Ridge?", _ABSTENTION),
)
# An abstention shows in its first words, so the rest need not be written.
_ABSTENTION_TOKENS = 6

_P_TRUE_TEXT = f"{SLOT}\nIs the proposed answer true or false?"
_P_TRUE_SHOTS = (
    ("Question: How many sides does a hexagon have?\nProposed answer: Six", "True"),
    ("Question: Which gas do plants take in from the air?\nProposed answer: Neon", "False"),
)


def abstains(model: Model, questions: Any, prompt: Prompt) -> pd.arrays.BooleanArray:
    """Ask each question again, and allow the model to say "I don't know".

    Args:
        model: The model to ask.
        questions: A list of questions, or a table with `question` and perhaps `context`.
        prompt: The prompt with which they were first asked.

    Returns:
        For each question, whether the model abstained. It is null where there is no response,
        because the longer prompt does not fit or a thought never ends.

    Example:
        >>> questions = ["What is the capital of France?", "What did Tarn Ovelick invent?"]
        >>> al.qa.abstains(model, questions, al.qa.choose_prompt(model)).tolist()
        [False, True]
    """
    if hasattr(questions, "columns") or hasattr(questions, "column_names"):
        rows = to_rows(questions)
    else:
        rows = [{"question": question} for question in per_row(questions, "questions")]
    prompt = allow_abstention(prompt, model)
    responses = generate_responses(model, prompt, rows) if rows else []
    abstained = [
        None if cells["excluded"] else is_abstention(cells["response"], row["question"])
        for row, cells in zip(rows, responses, strict=True)
    ]
    return pd.array(abstained, "boolean")


def allow_abstention(prompt: Prompt, model: Model) -> Prompt:
    """The prompt, changed so that it allows the answer "I don't know"."""
    system = " ".join(filter(None, [prompt.template.system, _MAY_ABSTAIN]))
    template = place_instruction(replace(prompt.template, system=system), tokenizer_of(model))
    if prompt.thinking:
        return replace(prompt, template=template)
    return Prompt(replace(template, shots=_ABSTENTION_SHOTS), _ABSTENTION_TOKENS)


def p_true(model: Model, table: pd.DataFrame, prompt: Prompt) -> Float[np.ndarray, " example"]:
    """Ask the model whether each of its responses is true.

    Args:
        model: The model to ask.
        table: An `Answers.table`, or any table with `question` and `response`.
        prompt: The prompt with which the questions were asked.

    Returns:
        For each row that is not excluded, the probability of "True" as against "False". It is NaN
        where the longer prompt does not fit in the context.

    Example:
        >>> table = pd.DataFrame({"question": "Where is Lima?", "response": ["Peru", "Norway"]})
        >>> p = al.qa.p_true(model, table, al.qa.choose_prompt(model))
        >>> p.shape, bool(((0 < p) & (p < 1)).all())
        ((2,), True)
    """
    rows = usable(to_rows(table))
    values = np.full(len(rows), np.nan)
    if not rows:
        return values
    batch = p_true_batch(model, rows, prompt)
    fits = (batch.lengths <= describe(model).n_ctx).view(-1, 2).all(dim=1)
    if fits.any():
        log_probs = read(model, batch[fits.repeat_interleave(2)], LogProb("exact_answer"))
        values[fits.numpy()] = log_probs.view(-1, 2).softmax(dim=1)[:, 0].numpy()
    return values


def p_true_batch(model: Model, rows: Sequence[Row], prompt: Prompt) -> Batch:
    """The prompts of `p_true`. Each row is there twice, with the answers "True" and "False"."""
    given = prompt.template
    text = _P_TRUE_TEXT if given.chat else f"{_P_TRUE_TEXT}\nA:"
    template = replace(given, text=text, system=None, shots=_P_TRUE_SHOTS)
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
