"""Fitting with no labels, with a few, and on several data sets."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import anchorlens as al
from anchorlens import AnchorlensError, Detector, detect, qa, stats
from anchorlens.detect import fitting, regression, scorer
from anchorlens.detect.features import ONE_PASS_VIEWS
from tests.detect.test_comparison import synthetic

QUESTIONS = ["What is the capital of Peru?", "In what country is Łódź?"]
RESPONSES = ["Lima", "Paris"]


@pytest.fixture(scope="module")
def made():
    return synthetic(1200)


def on_test(score, made):
    return score.p_correct(made.table, made.arrays)[made.test], made.table.correct[made.test]


def with_labels(made, rows):
    chosen = np.isin(np.arange(len(made.table)), rows)
    return scorer.from_labels(scorer.CONFIDENCE, made.blind(), chosen, ONE_PASS_VIEWS)


def test_the_dual_solution_is_scikit_learns_and_held_out_logits_are_close_to_refits():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(120, 200)) / 10
    labels, fold = inputs[:, :20].sum(1) > 0, np.arange(120) % 10

    def weights(rows):
        peer = LogisticRegression(C=2, fit_intercept=False, tol=1e-8)
        return peer.fit(inputs[rows], labels[rows]).coef_[0]

    gram = torch.tensor(2 * inputs @ inputs.T)
    dual = regression._most_probable(gram, torch.zeros(120).double(), torch.tensor(labels).double())
    np.testing.assert_allclose(2 * dual.numpy() @ inputs, weights(fold >= 0), atol=1e-4)
    held_out = regression._held_out(gram, gram @ dual, dual, fold)
    np.testing.assert_allclose(
        held_out[fold == 0], inputs[fold == 0] @ weights(fold > 0), atol=0.02
    )


def test_labels_help_from_the_first_few_dozen(made):
    rng = np.random.default_rng(0)
    aurocs = [stats.auroc(*on_test(scorer.CONFIDENCE, made))]
    for n in (32, 128):
        fits = (with_labels(made, rng.choice(600, n, replace=False)) for _ in range(8))
        aurocs.append(np.mean([stats.auroc(*on_test(fit, made)) for fit in fits]))
    assert aurocs[0] < aurocs[1] < aurocs[2]


@pytest.mark.parametrize("n", [1, 2, 5])
def test_a_handful_of_wrong_answers_leaves_the_ranking_nearly_as_it_was(made, n):
    before = stats.auroc(*on_test(scorer.CONFIDENCE, made))
    fit = with_labels(made, np.flatnonzero(~made.table.correct)[:n])
    assert stats.auroc(*on_test(fit, made)) > before - 0.02


def test_many_rows_are_fitted_in_parts_to_the_same_effect(made, monkeypatch):
    whole, labels = on_test(with_labels(made, range(600)), made)
    monkeypatch.setattr(regression, "MAX_ROWS", 300)
    parts, _ = on_test(with_labels(made, range(600)), made)
    assert 0 < np.abs(whole - parts).mean() < 0.05
    assert detect.calibration_error(parts, labels) < 0.07


def test_activations_that_are_not_finite_are_named(made):
    broken = {**made.arrays, "mlp_out/final": made.arrays["mlp_out/final"] / 0}
    with pytest.raises(AnchorlensError, match="not finite"):
        detect.Scorer.fit(replace(made, arrays=broken).blind())


@pytest.fixture
def asked(monkeypatch):
    """The limit of each request for built-in questions. They come answered, and all wrongly."""
    limits, load = [], qa.load

    def answered(source, **options):
        if source is not qa.DEFAULT_SOURCE or not options:
            return load(source, **options)
        limits.append(options["limit"])
        return load(load(source, **options).to_pandas().assign(response="Qux"))

    monkeypatch.setattr(qa, "load", answered)
    monkeypatch.setattr(fitting, "BUILT_IN_ROWS", 60)
    return limits


def test_no_data_gives_a_detector_even_if_every_answer_is_wrong(model, prompt, asked, tmp_path):
    Detector.fit(model, prompt=prompt).save(tmp_path)
    detector = Detector.load(tmp_path)
    scores = detector.score(model, QUESTIONS, RESPONSES)
    assert asked == [60]
    assert scores.p_correct.between(0, 0.5).all()
    assert scores.pathway.isna().all()
    assert detector.scorer.familiarity is None


def test_built_in_questions_that_a_user_holds_out_are_not_trained_on(model, prompt, asked):
    atlas = qa.load(qa.DEFAULT_SOURCE).to_pandas()[:32]
    Detector.fit(model, atlas.assign(response="Lima", correct=atlas.index % 2 == 0), prompt=prompt)
    assert asked == []


def test_built_in_questions_are_asked_only_beside_few_labels(model, prompt, rows, asked):
    assert Detector.fit(model, rows, prompt=prompt).scorer.familiarity
    assert asked == []
    few = Detector.fit(model, rows[:32], prompt=prompt)
    assert asked == [60]
    assert stats.auroc(few.score(model, rows[32:]).p_correct, rows.correct[32:]) > 0.75


def test_several_data_sets_are_fitted_as_their_rows_together(model, prompt, rows, detector):
    # The same identifiers in two data sets must not join their subjects.
    halves = [half.assign(subject_id=range(48)) for half in (rows[:48], rows[48:])]
    wanted = detector.score(model, QUESTIONS, RESPONSES).p_correct
    for data in (halves, dict(zip("ab", halves, strict=True))):
        fitted = Detector.fit(model, data, prompt=prompt, built_in=0)
        np.testing.assert_allclose(
            fitted.score(model, QUESTIONS, RESPONSES).p_correct, wanted, atol=1e-3
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": {}}, "no data sets"),
        ({"data": []}, "no data sets"),
        ({"built_in": 0}, "needs built-in questions"),
        ({"built_in": -1}, "built_in"),
        ({"data": pd.DataFrame({"question": ["?"], "answer": "Lima"})}, "No row.*empty question"),
        ({"prompt": al.Template("{context} {question}")}, "no row has a passage"),
    ],
)
def test_a_fit_with_nothing_to_learn_from_is_refused(model, arguments, message):
    with pytest.raises(AnchorlensError, match=message):
        Detector.fit(model, **arguments)
