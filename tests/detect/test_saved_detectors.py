"""Detectors that earlier releases wrote. `tests/study/test_saved.py` has those of format 1."""

import pandas as pd
import pytest

import anchorlens as al
from anchorlens.detect.storage import FORMAT
from tests.detect.make_fixture import FIXTURES, MODEL


@pytest.fixture(scope="module")
def speaker():
    return al.load_model(MODEL)


@pytest.mark.parametrize("number", range(2, FORMAT + 1))
def test_a_saved_detector_gives_the_scores_that_it_gave_then(speaker, number):
    detector = al.Detector.load(FIXTURES / f"format-{number}")
    then = pd.read_json(FIXTURES / f"format-{number}" / "scores.json")
    assert detector.scorer.familiarity
    for method, pathway in (("default", True), ("one_pass", False)):
        now = detector.score(speaker, then[["question", "subject"]], pathway=pathway)
        assert now["raw_score"].tolist() == pytest.approx(then[method].tolist(), abs=1e-4)


def test_format_1_can_be_saved_again_and_says_that_it_needs_the_knockout(speaker, tmp_path):
    old = al.load_study(MODEL.parent / "run").detector()
    old.save(tmp_path)
    again, question = al.Detector.load(tmp_path), "What is the capital of Peru?"
    assert again.score(speaker, question).equals(old.score(speaker, question))
    with pytest.raises(al.AnchorlensError, match="needs the knockout pass"):
        again.score(speaker, question, pathway=False)
