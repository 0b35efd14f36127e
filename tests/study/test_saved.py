"""Runs and detectors that earlier releases wrote. These fixtures are never made again."""

import pandas as pd
import pytest

import anchorlens as al
from anchorlens.study.storage.folder import FORMAT
from tests.study.make_fixture import FIXTURES

SAVED = [FIXTURES / f"format-{number}" for number in range(1, FORMAT + 1)]
each_format = pytest.mark.parametrize("saved", SAVED, ids=lambda path: path.name)


@each_format
def test_a_saved_run_opens_and_draws(saved, tmp_path):
    study = al.load_study(saved / "run")
    assert all(len(table) for table in study.tables.values())
    assert "toy: 48 rows" in str(study)
    assert "Q-Anchored" in al.report_studies([study.folder], tmp_path).read_text(encoding="utf-8")


@each_format
def test_a_saved_detector_gives_the_scores_that_it_gave_then(saved):
    study = al.load_study(saved / "run")
    then = study.scores[study.scores["method"] == "default"].merge(
        study.examples[["id", "question", "subject", "relation"]]
    )
    now = study.detector().score(
        al.load_model(saved / "model"), then[["question", "subject", "relation"]]
    )
    assert now["p_correct"].tolist() == pytest.approx(then["score"].tolist(), abs=1e-3)


@pytest.mark.slow
def test_a_detector_for_smollm2_gives_the_scores_that_it_gave_then():
    """It is the default study's, in format 1. Half of the rows bring a response of their own."""
    saved = SAVED[0]
    then = pd.read_json(saved / "smollm2-scores.json")
    model = al.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    now = al.Detector.load(saved / "smollm2-detector").score(model, then[["question", "response"]])
    assert now["response"].tolist() == then["said"].tolist()
    assert now["pathway"].tolist() == then["pathway"].tolist()
    assert now["p_correct"].tolist() == pytest.approx(then["p_correct"].tolist(), abs=1e-4)
