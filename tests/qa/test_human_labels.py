"""The quality that the docs report, against the labels in the ANCHORLENS_DATA folder."""

import os

import pytest

from anchorlens import qa
from anchorlens.qa.annotation import mark_questions, to_rows, usable
from scripts import score_qa

pytestmark = pytest.mark.skipif("ANCHORLENS_DATA" not in os.environ, reason="needs ANCHORLENS_DATA")


@pytest.mark.slow
def test_grades_agree_with_people():
    parts = score_qa.grades()
    scores = parts.xs("both", level=1)
    for suffix in ("", ", no question"):
        assert scores.loc["nq", f"agrees{suffix}"] >= 0.905
        assert scores.loc["tq", f"agrees{suffix}"] >= 0.945
        assert scores[f"accepts wrong{suffix}"].max() <= 0.08
    assert scores.loc["all", "agrees"] >= 0.934
    assert scores.loc["all", "accepts wrong"] <= 0.045
    assert parts.loc[("all", "development"), "accepts wrong"] <= 0.035
    # These guard the documented figures. The held-out quarter does not reach the aim of 5%.
    assert parts.loc[("all", "held out"), "agrees"] >= 0.924
    assert parts.loc[("all", "held out"), "accepts wrong"] <= 0.067


def test_answers_to_questions_on_a_passage_are_right_bare_and_in_their_sentence():
    table = score_qa.passages()
    for layout in ("passage apart", "passage in the question"):
        shares = table.loc[layout]
        assert min(shares["bare"], shares["in its sentence"]) >= 0.97, layout
        assert shares["another question's answer"] <= 0.02, layout


def test_question_spans_agree_with_people():
    scores = score_qa.questions().xs("both", level=1)
    assert (scores.loc["mintaka", ["subject F1", "covers"]] >= [0.93, 0.98]).all()
    assert (scores.loc["qed", ["subject F1", "covers"]] >= [0.78, 0.90]).all()
    assert scores["takes"].max() <= 0.70


@pytest.mark.parametrize("name", ["popqa.tsv", "triviaqa.jsonl", "hotpotqa.json", "nq_open.jsonl"])
def test_nearly_every_real_question_gets_anchors(name):
    rows = to_rows(qa.load(os.path.join(os.environ["ANCHORLENS_DATA"], name), limit=1000))
    rows = mark_questions(rows)
    assert len(usable(rows)) >= 995
    assert all(row["subject_spans"] and row["exact_question_spans"] for row in usable(rows))
