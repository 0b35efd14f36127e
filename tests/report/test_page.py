import base64
import gzip
import json
import re
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from anchorlens import AnchorlensError, pathways, plots
from anchorlens.study import report
from anchorlens.study.report import page
from anchorlens.study.report.examples import ABSENT, percent, pieces
from tests.report.made_up import ODD_DATASET, ODD_MODEL, made_up_study


def data(html, name):
    packed = re.search(f'id="data-{name}">([^<]*)<', html)[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def markup(html):
    return html[: html.index("<script")]


def without(study, folder, *names):
    """A copy of a study in which some tables are empty."""
    folder.mkdir()
    for name, table in study.tables.items():
        (pd.DataFrame() if name in names else table).to_parquet(folder / f"{name}.parquet")
    return replace(study, folder=folder)


@pytest.fixture(scope="module")
def html(study, tmp_path_factory):
    return report.write_report(study, tmp_path_factory.mktemp("page") / "a.html").read_text("utf-8")


def test_the_page_holds_every_figure_after_the_findings(html, study):
    assert list(data(html, "figures")["cards"]) == report.figure_names(study) == list(plots.CHARTS)
    opening = unescape(html[: html.index("<figure")])
    for finding in pathways.findings(study.summary):
        assert finding.sentence in opening
        assert finding.check in opening


def test_the_page_and_python_draw_the_same_figure(html, study):
    variants = data(html, "figures")["cards"]["accuracy"]
    [shown] = [v for v in variants if (v["dataset"], v["position"]) == ("popqa", "attn_out/final")]
    drawn = report.figure(study, "accuracy", dataset="popqa", position="attn_out/final")
    for ours, theirs in zip(shown["figure"]["data"], drawn.data, strict=True):
        np.testing.assert_allclose(np.array(ours["y"], float), np.array(theirs.y, float), atol=1e-4)


def test_names_are_escaped_in_the_page_and_in_a_notebook(html, study):
    for text in (markup(html), report.notebook_html(study)):
        for name in (ODD_MODEL, ODD_DATASET):
            assert name not in text
            assert name in unescape(text)
    assert "<script" not in report.notebook_html(study)


def test_exclusions_skipped_rows_and_settings_are_shown(html):
    words = " ".join(re.sub("<[^>]*>", " ", markup(html)).split())
    assert re.search("popqa no exact answer .*? 6 ", words)
    assert "popqa window outside the sample 28" in words
    assert "Q: {question}" in words


def test_anchors_cut_the_text_and_the_subject_wins_an_overlap():
    cut = pieces("🦊 of Peru?", {"s": [[5, 9]], "r": None, "q": np.array([[2, 9]])})
    assert cut == [" 🦊 ", "qof ", "sPeru", " ?"]
    long = pieces("a" * 5000 + "Peru", {"s": [[5000, 5004]]})
    assert len(long[0]) < 700
    assert long[1] == "sPeru"


def test_rounding_never_changes_a_verdict():
    assert percent(np.array([0, 0.496, 0.5, 0.5001, 1, np.nan])).tolist() == [
        0,
        50,
        50,
        51,
        101,
        ABSENT,
    ]


def test_detector_curves_match_their_definitions(study):
    rows = study.scores.query("dataset == 'popqa' and method == 'default'")

    def curve(name):
        table = plots.to_frame(report.figure(study, name, dataset="popqa"))
        return table[table["series"] == "default"]

    roc, risk, bins = map(curve, ("roc", "risk_coverage", "calibration"))
    area = np.trapezoid(roc["value"], roc["x"])
    assert area == pytest.approx(roc_auc_score(rows["correct"], rows["score"]))
    trusted = rows.nlargest(20, "score")["correct"]
    assert risk.loc[risk["n"] == 20, "value"].item() == pytest.approx(1 - trusted.mean())
    top = rows[rows["score"] >= 0.9]
    expected = [top["score"].mean(), top["correct"].mean(), len(top)]
    assert list(bins.iloc[-1][["x", "value", "n"]]) == pytest.approx(expected)


def test_runs_share_a_panel_unless_they_would_mix(deeper, tmp_path):
    def panels(*studies):
        return [note.text for note in report.figure(studies, "knockout").layout.annotations]

    small = {"rows": 60, "layers": 2, "positions": ["mlp_out/answer"]}
    other_data = made_up_study(tmp_path / "nq", datasets=["nq"], **small)
    other_seed = made_up_study(tmp_path / "again", datasets=["popqa"], **small)
    assert panels(deeper, other_data) == panels(deeper, deeper) == ["tiny"]
    assert panels(deeper, other_seed) == [f"tiny ({deeper.folder.name})", "tiny (again)"]
    with pytest.raises(AnchorlensError, match="at least one study"):
        panels()


def test_stages_that_were_left_out_have_no_figure(deeper, tmp_path):
    study = without(deeper, tmp_path / "run", "scores", "detectors", "transfer", "skipped")
    html = report.write_report(study, tmp_path / "a.html").read_text("utf-8")
    assert "Detectors" not in markup(html)
    assert "knockout" in report.figure_names(study)
    with pytest.raises(AnchorlensError, match="Nothing was measured"):
        report.figure(study, "roc")


def test_a_run_without_probes_still_says_why(deeper, tmp_path):
    study = without(deeper, tmp_path / "run", *set(deeper.tables) - {"examples"})
    facts = {"rows": 120, "accuracy": None, "layer": None, "problem": "Too few right answers."}
    study = replace(study, info={**study.info, "datasets": {"popqa": facts}})
    html = report.write_report(study, tmp_path / "a.html").read_text("utf-8")
    assert "Too few right answers." in markup(html)
    assert "no exact answer" in markup(html)
    assert report.figure_names(study) == []


def test_examples_are_thinned_to_fit_but_figures_are_not(deeper, tmp_path, monkeypatch):
    whole = report.write_report(deeper, tmp_path / "a.html").read_text("utf-8")
    monkeypatch.setattr(page, "MOST_BYTES", 0)
    monkeypatch.setattr(page, "FEWEST_EXAMPLE_BYTES", 6000)
    thin = report.write_report(deeper, tmp_path / "b.html").read_text("utf-8")
    [part] = data(thin, "examples")
    assert 1 < len(part["rows"]) < part["total"] == len(data(whole, "examples")[0]["rows"])
    assert data(thin, "figures") == data(whole, "figures")


@pytest.mark.slow
def test_ten_thousand_rows_are_all_listed_in_under_15_mb(tmp_path):
    positions = sorted(pathways.POSITIONS, key=lambda name: name != pathways.DEFAULT_POSITION)
    # A summary's size does not depend on the number of rows, and its bootstrap is the slow part.
    summary = made_up_study(tmp_path / "few", layers=32, positions=positions).summary
    study = made_up_study(tmp_path, rows=10_000, layers=32, positions=positions, summary=summary)
    path = report.write_report(study, tmp_path / "report.html")
    assert path.stat().st_size < 15e6
    assert len(data(path.read_text("utf-8"), "examples")[0]["rows"]) == 5000
