from html import unescape

import numpy as np
import pandas as pd
import pytest

import anchorlens as al
from anchorlens import AnchorlensError
from tests.report.made_up import MARKUP, ODD_DATASET, made_up_study
from tests.report.rows import PASSAGE, knocked_out
from tests.study.make_fixture import FIXTURES


@pytest.fixture(scope="module")
def saved():
    return al.load_study(FIXTURES / "format-1" / "run")


@pytest.mark.parametrize("split", ["train", "test"])
def test_an_example_holds_the_stored_probabilities(saved, split):
    name = saved.examples.query("split == @split and correct")["id"].iloc[0]
    example, stored = saved.example(name), saved.effects.query("id == @name")
    assert (stored["experiment"].nunique() > 3) == (split == "test")
    by_experiment = [tuple(rows["after"]) for _, rows in stored.groupby("experiment")]
    untouched, *edited = (tuple(column) for _, column in example.probabilities.items())
    assert sorted(edited) == sorted(by_experiment)
    assert untouched == tuple(stored.query("experiment == 'knockout'")["before"])
    assert example.layer == saved.info["datasets"]["toy"]["layer"]
    assert f"{example.pathway} at layer {example.layer}" in repr(example)


def test_an_example_follows_the_position_and_the_data_set(study):
    example = study.example("row 3", ODD_DATASET, position="attn_out/final")
    truth = knocked_out(study, ODD_DATASET, "attn_out/final", example.layer).loc["row 3"]
    assert example.probabilities["knockout"][example.layer] == truth["after"]
    assert example.pathway == ("Q-Anchored" if truth["flipped"] else "A-Anchored")


def test_an_experiment_with_its_own_probes_is_set_against_those(study):
    name = study.examples.query("dataset == 'popqa' and split == 'test' and correct")["id"].iloc[0]
    wanted = "id == @name and dataset == 'popqa' and check == 'control_swapped/wrong/before'"
    baselines = study.example(name, "popqa").baselines
    [swapped] = [label for label in baselines if "swapped answer" in label]
    np.testing.assert_array_equal(baselines[swapped], study.tables["checks"].query(wanted)["value"])


def test_the_view_colours_anchors_and_keeps_text_as_text(study):
    html = study.example("row 1", "popqa")._repr_html_()
    assert '<mark class="s">Łódź</mark>' in html
    assert not any(tag in html for tag in ("<script", "</script", "<img"))
    assert f'<mark class="p">{PASSAGE}</mark>' in unescape(
        study.example("row 3", "popqa")._repr_html_()
    )


def test_a_score_that_the_detector_would_withhold_is_marked(tmp_path):
    study = made_up_study(tmp_path, rows=40, layers=2, summary=pd.DataFrame())
    study.examples.loc[3, "response"] += " Or maybe not."
    assert "response denies or doubts" in study.example("row 3")._repr_html_()
    assert "withheld" not in study.example("row 5")._repr_html_()


def test_an_excluded_row_gives_its_reason_and_no_numbers(study):
    example = study.example("row 4", "popqa")
    assert (example.probabilities.empty, example.pathway) == (True, None)
    assert MARKUP in repr(example)
    assert "no exact answer" in example._repr_html_()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("row 999", {}, "no example 'row 999'.*'row 0'"),
        ("row 1", {}, "several data sets: popqa"),
        ("row 1", {"dataset": "nq"}, "dataset 'nq'.*popqa"),
        ("row 1", {"dataset": "popqa", "position": "mlp_out/final"}, "position.*attn_out/final"),
    ],
)
def test_an_example_that_cannot_be_opened_says_why(study, name, options, message):
    with pytest.raises(AnchorlensError, match=message):
        study.example(name, **options)
