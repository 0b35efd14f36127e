"""Fitting, saving, loading and using a detector."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import anchorlens as al
from anchorlens import AnchorlensError, Detector, detect, pathways, qa
from anchorlens.detect import answering
from tests.tiny import CHAT, HOOKED, tiny_model

QUESTIONS = ["What is the capital of Peru?", "In what country is Łódź?"]
RESPONSES = ["Lima", "Paris"]


@pytest.fixture
def saved(detector, tmp_path):
    detector.save(tmp_path / "detector")
    return tmp_path / "detector"


def test_it_learns_and_counts_what_it_left_out(model, detector):
    questions = [f"What is the capital of {name}?" for name in ("Abgde", "Hacfb", "Gheed")]
    scores = detector.score(model, questions * 2, ["Lima"] * 3 + ["Paris"] * 3, threshold=0.5)
    assert scores.answered.tolist() == [True] * 3 + [False] * 3
    assert detector.excluded == {"abstained": 1}


def test_it_gives_the_anchors(model, detector):
    scores = detector.score(model, QUESTIONS, RESPONSES)
    assert scores.exact_answer.tolist() == RESPONSES
    assert scores.subject_spans.tolist() == [[[23, 27]], [[19, 23]]]


def test_scores_and_pathways_are_the_studys(model, rows, prompt, evidence):
    comparison = detect.compare(evidence, seeds=[0])
    fitted = Detector.fit(model, rows[~evidence.test], prompt=prompt, built_in=0)
    scores = fitted.score(model, rows[evidence.test])
    expected = comparison.scores.query("method == 'default'").score
    np.testing.assert_allclose(scores.p_correct, expected, atol=5e-3)
    analysis = pathways.analyse(evidence.table, evidence.arrays, positions=[], checks=[])
    lines = analysis.tables["positions"].query(f"layer == {analysis.layer}")
    assert (scores.pathway == "Q-Anchored").tolist() == list(
        pathways.flipped(lines.before, lines.after)
    )


def test_a_generated_answer_scores_as_it_does_when_read_afresh(model, detector, rows):
    scores = detector.score(model, rows.question[:24])
    answers = qa.answer(model, rows[["question"]][:24], detector.prompt)
    with al.options(route="plain"):
        arrays = detect.collect(model, answers.batch)
    expected = detector.scorer.p_correct(answers.table[answers.table.excluded.isna()], arrays)
    np.testing.assert_allclose(scores.raw_score.dropna(), expected, atol=1e-4)


def test_rows_keep_their_order_and_columns_whatever_the_chunks(model, detector, rows, monkeypatch):
    given = rows[:7].assign(note="mine").set_axis([5, 5, 4, 3, 2, 1, 0])
    given.iloc[2:4, given.columns.get_loc("response")] = ["", "I don't know"]
    whole = detector.score(model, given, threshold=0)
    monkeypatch.setattr(answering, "CHUNK_ROWS", 2)
    pd.testing.assert_frame_equal(detector.score(model, given, threshold=0), whole, atol=1e-4)
    assert whole.note.equals(given.note)
    assert whole.excluded.dropna().tolist() == ["empty response", "abstained"]
    assert (whole.answered == whole.excluded.isna()).all()
    assert (whole.p_correct.notna() == whole.pathway.notna()).all()


def test_a_reloaded_detector_gives_the_same_scores(model, detector, saved):
    again = Detector.load(saved).score(model, QUESTIONS, RESPONSES)
    assert again.equals(detector.score(model, QUESTIONS, RESPONSES))
    assert {path.name for path in saved.iterdir()} == {"detector.json", "detector.safetensors"}


@pytest.mark.slow
def test_also_in_a_new_process(model, detector, saved, pytestconfig):
    program = (
        "import sys, anchorlens, tests.tiny\n"
        "detector = anchorlens.Detector.load(sys.argv[1])\n"
        f"scores = detector.score(tests.tiny.tiny_model(), {QUESTIONS}, {RESPONSES})\n"
        "print(scores.p_correct.tolist())"
    )
    command = [sys.executable, "-c", program, str(saved)]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    expected = detector.score(model, QUESTIONS, RESPONSES).p_correct.tolist()
    assert json.loads(output.splitlines()[-1]) == pytest.approx(expected, abs=1e-6)


def test_another_model_is_refused(detector):
    with pytest.raises(AnchorlensError, match="other weights"):
        detector.score(tiny_model(seed=1), QUESTIONS)


def test_other_weight_processing_is_refused(detector):
    same = tiny_model()
    assert detector.score(same, QUESTIONS, RESPONSES).raw_score.notna().all()
    if HOOKED:
        same.process_weights_()
    else:
        same.enable_compatibility_mode(disable_warnings=True)
    with pytest.raises(AnchorlensError, match="processes them otherwise"):
        detector.score(same, QUESTIONS)


def test_another_template_is_refused(model, detector):
    with pytest.raises(AnchorlensError, match="another template"):
        detector.score(model, QUESTIONS, prompt="Question: {question}")
    chat, prompt = tiny_model(chat=True), qa.Prompt(al.Template(chat=True))
    fitted = replace(detector, prompt=prompt, provenance=detect.Provenance.of(chat, prompt))
    assert len(fitted.score(chat, QUESTIONS, RESPONSES, prompt=prompt)) == 2
    chat.tokenizer.chat_template = f"Be brief.{CHAT}"
    with pytest.raises(AnchorlensError, match="another template"):
        fitted.score(chat, QUESTIONS)


def test_a_newer_format_is_refused_by_name_and_left_untouched(detector, saved):
    (saved / "detector.json").write_text('{"format": 3}')
    for use in (Detector.load, detector.save):
        with pytest.raises(AnchorlensError, match=r"has format 3.*formats up to 2"):
            use(saved)
    assert (saved / "detector.json").read_text() == '{"format": 3}'


@pytest.mark.parametrize(
    ("name", "message"),
    [("detector.safetensors", "damaged"), ("detector.json", "does not describe")],
)
def test_damaged_and_missing_files_are_named(saved, name, message):
    (saved / name).write_bytes((saved / name).read_bytes()[:-9])
    with pytest.raises(AnchorlensError, match=message):
        Detector.load(saved)
    (saved / name).unlink()
    with pytest.raises(AnchorlensError, match=f"No detector.*{name}"):
        Detector.load(saved)


@pytest.mark.parametrize("name", ["detector.safetensors", "detector.json"])
def test_a_failed_save_leaves_the_old_detector_or_is_noticed(detector, saved, name, monkeypatch):
    replace_file = Path.replace

    def fail(scratch, target):
        if target.name == name:
            raise OSError("No space left")
        return replace_file(scratch, target)

    monkeypatch.setattr(Path, "replace", fail)
    other = replace(detector, scorer=replace(detector.scorer, bias=detector.scorer.bias + 1))
    with pytest.raises(AnchorlensError, match=f"Could not write.*{name}"):
        other.save(saved)
    assert len(list(saved.iterdir())) == 2
    if name == "detector.safetensors":
        assert Detector.load(saved).scorer.bias == detector.scorer.bias
    else:
        with pytest.raises(AnchorlensError, match="belongs to another detector"):
            Detector.load(saved)


def test_parameters_survive_their_round_trip(detector, saved):
    before, after = detector.scorer.tensors(), Detector.load(saved).scorer.tensors()
    torch.testing.assert_close(after, before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("questions", "responses", "message"),
    [([], None, "no questions"), (QUESTIONS, "Lima", "2 questions but 1"), ([3], None, "text")],
)
def test_bad_questions_are_named(model, detector, questions, responses, message):
    with pytest.raises(AnchorlensError, match=message):
        detector.score(model, questions, responses)


def test_too_few_right_answers_are_named(model, rows, prompt):
    with pytest.raises(AnchorlensError, match="0 right, 8 wrong"):
        Detector.fit(model, rows[:8].assign(correct=False), prompt=prompt, built_in=0)


def test_the_notebook_view_shows_text_as_text(detector):
    html = replace(detector, prompt=qa.Prompt(al.Template("<b>{question}</script>")))._repr_html_()
    assert "&lt;b&gt;{question}&lt;/script&gt;" in html
