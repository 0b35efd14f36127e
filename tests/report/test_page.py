import base64
import gzip
import json
import re
from dataclasses import replace
from html import unescape
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from anchorlens import AnchorlensError, load_study, pathways, plots
from anchorlens.study import report
from anchorlens.study.report import examples, facts, packing, page
from anchorlens.study.report.examples import collect, pieces
from anchorlens.study.report.packing import ABSENT, percent
from anchorlens.study.report.terms import TERMS, Glossary
from tests.report.made_up import ODD_DATASET, ODD_MODEL, made_up_study
from tests.study.make_fixture import FIXTURES


def unpacked(text):
    return json.loads(gzip.decompress(base64.b64decode(text)))


def data(html, name):
    return unpacked(re.search(f'id="data-{name}">([^<]*)<', html)[1])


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


def test_the_page_holds_every_figure_and_claim_after_the_conclusion(html, study):
    cards = re.findall('<figure class="card" id="(.*?)"', html)
    assert sorted(cards) == sorted(report.figure_names(study)) == sorted(plots.CHARTS)
    opening, _, rest = unescape(markup(html)).partition("<figure")
    assert all(sentence in opening for sentence in pathways.conclusion(study.summary))
    for finding in pathways.findings(study.summary):
        assert finding.sentence in rest
        assert finding.check in rest


def test_a_notebook_leads_with_the_conclusion(study):
    opening = unescape(report.notebook_html(study)).partition("<details")[0]
    assert all(sentence in opening for sentence in pathways.conclusion(study.summary))
    assert "<dt>AUROC</dt>" in opening


def test_each_term_is_explained_in_the_section_that_first_uses_it(html):
    glossary, explained = Glossary(), set()
    for section in markup(html).split("<section")[1:-1]:
        explained |= set(re.findall("<dt>(.*?)</dt>", section))
        words = re.sub("<[^>]*>", " ", section)
        assert {term.name for term in glossary.new_in(words)} <= explained
    assert len(explained) > len(TERMS) - 3


def test_a_meaning_brings_its_own_terms_and_a_fold_keeps_them_to_itself():
    glossary = Glossary()
    assert [term.name for term in glossary.folded().new_in("Verdicts")] == ["Probe", "Verdict"]
    assert [term.name for term in glossary.new_in("a probe")] == ["Probe"]
    assert glossary.new_in("two probes") == []


@pytest.mark.parametrize(
    ("lead", "words"),
    [((0.01, 0.1), "saved detector is ahead"), ((-0.1, -0.01), "it is ahead"), ((-1, 1), "within")],
)
def test_the_detectors_result_follows_the_paired_band(lead, words):
    table = pd.DataFrame({"method": ["default", "mine"], "auroc": [0.7, 0.6], "dataset": "nq"})
    table = table.assign(low=0.45, high=0.9, lead_low=lead[0], lead_high=lead[1])
    [record] = facts.detectors(SimpleNamespace(detectors=table))
    assert re.search(f"0.70.*cannot be told from chance.*“mine”.*{words}", record["result"])


def test_the_saved_detector_is_not_compared_with_its_own_one_pass_form():
    table = pd.DataFrame({"method": ["default", "one_pass", "mine"], "auroc": [0.9, 0.89, 0.6]})
    table = table.assign(dataset="nq", low=0.55, high=0.95)
    [record] = facts.detectors(SimpleNamespace(detectors=table))
    assert "best other method is “mine”" in record["result"]


def test_the_page_and_python_draw_the_same_figure(html, study):
    variants = json.loads(re.search("const INDEX = (.*);", html)[1])["cards"]["accuracy"]
    place = [(v["dataset"], v["position"]) for v in variants].index(("popqa", "attn_out/final"))
    shown = data(html, "figure-accuracy")[place]
    drawn = report.figure(study, "accuracy", dataset="popqa", position="attn_out/final")
    for ours, theirs in zip(shown["data"], drawn.data, strict=True):
        np.testing.assert_allclose(np.array(ours["y"], float), np.array(theirs.y, float), atol=1e-4)


def test_names_are_escaped_in_the_page_and_in_a_notebook(html, study):
    for text in (markup(html), report.notebook_html(study)):
        for name in (ODD_MODEL, ODD_DATASET):
            assert name not in text
            assert name in unescape(text)
    assert "<script" not in report.notebook_html(study)


def test_exclusions_skipped_rows_and_settings_are_shown(html):
    words = " ".join(re.sub("<[^>]*>", " ", markup(html)).split())
    assert "popqa no exact answer 6 " in words
    assert "popqa window outside the sample 28" in words
    assert "Q: {question}" in words


def test_anchors_cut_the_text_and_the_subject_wins_an_overlap():
    cut = pieces("🦊 of Peru?", {"s": [[5, 9]], "r": None, "q": np.array([[2, 9]])})
    assert cut == [" 🦊 ", "qof ", "sPeru", " ?"]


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
    assert ">Detectors<" not in markup(html)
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


def test_details_are_given_up_before_rows_and_curves_are_built_once(study, tmp_path, monkeypatch):
    datasets = list(collect("model", study, {("knockout", "Q-Anchored")}))
    monkeypatch.setattr(examples, "all_curves", None)
    room, steps = packing.pack(datasets, 10**9).size, []
    while not steps or steps[-1].rows == 1:
        packed = packing.pack(datasets, room := int(0.8 * room))
        assert packed.size <= room
        part = unpacked(packed.text)[0]
        steps.append(packing.Shares(**part["shares"]))
        assert (len(part["columns"]["id"]) == 120) == (steps[-1].rows == 1)
    assert any(0 < step.details < 1 for step in steps)
    assert all(step.other_positions == 0 for step in steps if step.details < 1)
    assert steps[-1].details == 0 < steps[-1].rows


def test_a_page_that_is_too_large_thins_its_examples_but_not_its_figures(
    deeper, tmp_path, monkeypatch
):
    monkeypatch.setattr(page, "MOST_BYTES", 0)
    monkeypatch.setattr(page, "FEWEST_EXAMPLE_BYTES", 9000)
    thin = report.write_report(deeper, tmp_path / "b.html").read_text("utf-8")
    [part] = data(thin, "examples")
    assert 1 < len(part["columns"]["id"]) < part["total"] == 120
    assert set(data(thin, "figure-share")[0]["layout"]["meta"]["table"]["n"]) == {60}


def test_a_run_of_format_1_is_reported_with_its_stored_numbers(tmp_path):
    study = load_study(FIXTURES / "format-1" / "run")
    html = report.write_report(study, tmp_path / "a.html").read_text("utf-8")
    stored = pd.read_parquet(study.folder / "summary.parquet")
    for name in ("knockout", "accuracy", "baselines", "dependence", "matched"):
        drawn = pd.concat(
            pd.DataFrame(v["layout"]["meta"]["table"]) for v in data(html, f"figure-{name}")
        )
        both = drawn.merge(stored, on=["position", "measure", "series", "layer"])
        assert len(both) == len(drawn) > 0
        for column in ("value", "low", "high", "n"):
            ours, theirs = (both[f"{column}_{side}"].astype(float) for side in "xy")
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
