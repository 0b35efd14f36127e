"""A claim holds where it was planted, fails where it is absent, and is untold without data."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

from anchorlens import pathways
from anchorlens.pathways.bands import Band, LayerSummary
from anchorlens.pathways.tables import by_layer
from tests.pathways.worlds import LAYERS, world

HELD, FAILED, EXPLAINED, UNTOLD = "held", "failed", "explained away", "could not be told"


def test_real_pathways_pass_our_checks():
    made = world(signal=3, dependent=0.5, lost=2, mark=4)
    found = made.statuses(pathways.CHECKS)
    for claim in ("probe_auroc", "knockout", "self_awareness"):
        assert found["paper", claim] == HELD
    assert {status for (source, _), status in found.items() if source == "ours"} == {HELD}
    sentences = pathways.conclusion(made.summary(pathways.CHECKS))
    assert len(sentences) == 4
    assert "shows the paper's two pathways" in sentences[0]


def test_a_mere_shift_gives_the_papers_curves_and_is_explained_away():
    made = world(shift=10)
    found = made.statuses(pathways.CHECKS)
    for claim in ("knockout", "accuracy", "self_awareness"):
        assert found["paper", claim] == EXPLAINED
    assert found["ours", "verdict"] == found["ours", "refitted"] == FAILED
    first, second, *_ = pathways.conclusion(made.summary(pathways.CHECKS))
    assert "do not show two pathways" in first
    assert "3 are explained away (the knockout, accuracy and self-awareness)" in second


def test_a_gap_of_the_wrong_sign_fails():
    assert world(shift=-10).statuses()["paper", "accuracy"] == FAILED


def test_without_q_anchored_rows_only_the_probe_can_be_judged():
    found = pathways.findings(world().summary(pathways.CHECKS))
    judged = [each.figure for each in found if each.status != UNTOLD]
    assert judged == ["probe_auroc", "refitted", "baselines"]
    assert not any("nan" in f"{each.sentence} {each.check}".split() for each in found)


def test_a_probe_that_reads_only_what_the_text_shows_is_explained_away():
    made = world()
    made.examples["response"] = np.where(made.examples["correct"], "Lima", "Rome")
    found = made.statuses(["baselines"])
    assert (found["paper", "probe_auroc"], found["ours", "baselines"]) == (EXPLAINED, FAILED)


@pytest.mark.parametrize(("by_error", "status"), [(0.3, HELD), (0, UNTOLD)])
def test_abstention_speaks_of_pathways_only_if_it_follows_errors(by_error, status):
    made = world(rows=4000, signal=3, dependent=0.5, lost=2)
    rate = 0.3 * ~made.examples["depends"] + by_error * ~made.examples["correct"]
    made.examples["idk"] = np.random.default_rng(1).random(len(rate)) < rate
    found = made.statuses()
    assert found["paper", "idk"] == status
    assert (found["ours", "idk"] == HELD) == bool(by_error)


def test_a_model_that_never_abstains_says_nothing_about_abstaining():
    made = world(shift=10)
    made.examples["idk"] = False
    assert made.statuses()["paper", "idk"] == UNTOLD


def test_an_effect_that_is_certain_but_too_small_does_not_hold():
    assert Band(1.0, 0.9, 1.1, 10_000).above(0, smallest=2).status == FAILED
    assert Band(1.9, 1.5, 2.3, 10_000).above(0, smallest=2).status == UNTOLD
    assert Band(2.1, 1.7, 2.5, 10_000).above(0, smallest=2).status == HELD


def test_a_band_that_just_clears_its_limit_holds_alone_but_not_among_many_claims():
    point = {"measure": "gap", "series": "all", "value": 10, "low": 1, "high": 19, "n": 100}
    alone, among = (LayerSummary(pd.DataFrame([point]), 0, claims)("gap") for claims in (1, 15))
    assert alone.above(0).status == HELD
    assert among.above(0) == (UNTOLD, pytest.approx((0.9 * 2.713 / 1.96) ** 2, rel=0.01))


def noise_study(seed):
    """Coin-flip grades, and a knockout that moves the activations far, as in a random model."""
    made, rng = world(rows=160, signal=0, seed=seed), np.random.default_rng([seed, 1])
    untouched = made.arrays["mlp_out/answer"]
    moved = 5 * rng.normal(size=untouched.shape) * (rng.random((160, 1, 1)) < 0.5)
    made.arrays["knockout/mlp_out/answer"] = untouched + torch.tensor(moved).float()
    made.examples["idk"], made.examples["popularity"] = rng.random(160) < 0.5, rng.random(160)
    analysis = made.analyse(pathways.CHECKS)
    knocked = analysis.tables["effects"]
    control = knocked.assign(experiment="random_knockout", after=knocked["before"])
    extra = {"effects": pd.concat([control, knocked.assign(experiment="answer_only")])}
    tables = pathways.merge_tables([analysis.tables, extra])
    return pathways.summarize({"examples": made.examples, **tables})


@pytest.mark.slow
def test_of_100_studies_of_noise_at_most_5_report_any_claim_as_held():
    studies = [pathways.findings(noise_study(seed)) for seed in range(100)]
    assert all(sum(finding.measured for finding in found) >= 13 for found in studies)
    assert sum(any(finding.status == HELD for finding in found) for found in studies) <= 5


def test_the_conclusion_on_noise_says_that_nothing_can_be_told():
    summary = noise_study(0)
    assert HELD not in {finding.status for finding in pathways.findings(summary)}
    sentences = pathways.conclusion(summary)
    assert len(sentences) == 3
    assert "is not shown to tell" in sentences[0]
    assert "no claim holds" in sentences[1]


def test_the_rows_that_a_conclusion_asks_for_settle_a_weak_effect():
    def probe(rows):
        summary = world(rows=rows, signal=0.2, seed=2).summary()
        return pathways.findings(summary)[0], pathways.conclusion(summary)[-1]

    weak, advice = probe(200)
    assert weak.status == UNTOLD
    assert f"About {math.ceil(weak.growth)} times as many rows" in advice
    assert probe(200 * math.ceil(weak.growth))[0].status == HELD


def with_experiments(planted):
    """Experiments that act on the rows that depend on the question, or else on rows at random."""
    made, rng = world(rows=8000, signal=3, dependent=0.5, lost=2), np.random.default_rng(1)
    rows, analysis = made.examples, made.analyse()
    before = analysis.tables["effects"]["before"].to_numpy().reshape(-1, LAYERS)
    lucky = rng.random((len(rows), 1)) < 0.5
    hit = rows[["depends"]].to_numpy() if planted else lucky
    changed = {"answer_only": hit, "patch_both": hit, "random_knockout": lucky & (not planted)}
    lines = [
        by_layer(rows, experiment=name, before=before, after=np.where(flip, 1 - before, before))
        for name, flip in changed.items()
    ]
    value = 10 ** (rng.normal(size=before.shape) / 3 + 3 * hit * planted)
    extra = {"effects": pd.concat(lines), "saliency": by_layer(rows, target="answer", value=value)}
    summary = pathways.summarize(
        {"examples": rows, **pathways.merge_tables([analysis.tables, extra])}
    )
    return {each.measure: each.status for each in pathways.findings(summary)}


def test_experiments_hold_only_when_planted():
    planted, null = with_experiments(True), with_experiments(False)
    for claim in ("answer_only", "patch_both", "random_knockout", "saliency_answer"):
        assert planted[claim] == HELD != null[claim], claim
    assert null["patch_both"] == null["saliency_answer"] == FAILED


def test_data_sets_are_summarized_apart_and_an_empty_run_has_no_findings():
    first, second = world(rows=200, shift=2), world(rows=300, seed=1)
    second.examples["dataset"] = "other"
    tables = pathways.merge_tables([first.analyse().tables, second.analyse().tables])
    examples = pd.concat([first.examples, second.examples])
    summary = pathways.summarize({"examples": examples, **tables})
    apart = pd.concat([first.summary(), second.summary()], ignore_index=True)
    pd.testing.assert_frame_equal(summary, apart)
    assert {each.dataset for each in pathways.findings(summary, "other")} == {"other"}
    assert pathways.findings(pathways.summarize({"examples": examples})) == []
    assert len(pathways.conclusion(pathways.summarize({"examples": examples}))) == 3
