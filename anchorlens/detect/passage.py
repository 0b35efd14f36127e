"""How far an answer depends on the passage that came with its question."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from anchorlens import TokenScores, qa, read
from anchorlens.qa.annotation import to_rows
from anchorlens.qa.responses import passage
from anchorlens.tokens.templates import without_context

_WITHOUT_PASSAGE = [
    "question", "subject_spans", "relation_spans", "exact_question_spans",
    "response", "response_tokens", "answer_span",
]  # fmt: skip


def passage_dependence(
    model: Any, table: pd.DataFrame, prompt: qa.Prompt
) -> Float[np.ndarray, " example"]:
    """The mean probability of the exact answer's tokens, less that without the passage.

    The passage is taken out of the prompt. That costs less than a knockout of it, and it tells the
    right passage from another one a little better.

    Args:
        model: The model that answered.
        table: Rows of `qa.Answers.table`. Those without a passage or token scores get NaN.
        prompt: The prompt with which they were answered.
    """
    rows = to_rows(table)
    able = np.array([bool(passage(row) and row["token_log_probs"]) for row in rows])
    dependence = np.full(len(table), np.nan)
    if able.any():
        template = replace(prompt.template, text=without_context(prompt.template.text))
        bare = replace(prompt, template=template)
        batch = qa.encode_answers(model, table[able][_WITHOUT_PASSAGE], bare)
        without = read(model, batch, TokenScores("exact_answer"))[..., 1].exp().nanmean(1)
        given = [np.exp(log_probs).mean() for log_probs in table["token_log_probs"][able]]
        dependence[able] = given - without.numpy()
    return dependence
