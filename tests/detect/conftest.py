import numpy as np
import pandas as pd
import pytest

from anchorlens import Detector, Template, detect, pathways, qa

PROMPT = qa.Prompt(Template("Q: {question}\nA:"), max_new_tokens=4)


@pytest.fixture(scope="session")
def prompt():
    return PROMPT


@pytest.fixture(scope="session")
def rows():
    """Graded responses that even a random model's activations tell apart, if not perfectly."""
    rng = np.random.default_rng(0)
    subjects = ["".join(rng.choice(list("abcdefgh"), 5)).title() for _ in range(96)]
    correct = rng.random(96) < 0.45
    telling = correct ^ (rng.random(96) < 0.1)
    responses = np.where(
        telling, *(rng.choice(names, 96) for names in (["Lima", "Rome"], ["Paris", "Delhi"]))
    )
    return pd.DataFrame(
        {
            "question": [f"What is the capital of {subject}?" for subject in subjects],
            "subject": subjects,
            "relation": "capital",
            "response": responses,
            "correct": correct,
        }
    )


@pytest.fixture(scope="session")
def answers(model, rows, prompt):
    return qa.answer(model, qa.load(rows), prompt)


@pytest.fixture(scope="session")
def evidence(model, answers):
    table = answers.table.assign(dataset="toy").join(pathways.split_by_subject(answers.table))
    arrays = pathways.read_untouched(model, answers.batch, [pathways.DEFAULT_POSITION])
    return detect.Evidence(table, arrays | detect.collect(model, answers.batch, have=arrays))


@pytest.fixture(scope="session")
def detector(model, rows, prompt):
    unusable = rows[:1].assign(
        question="What is the capital of Peru?", subject="Peru", response="I don't know."
    )
    return Detector.fit(model, pd.concat([rows, unusable]), prompt=prompt, built_in=0)
