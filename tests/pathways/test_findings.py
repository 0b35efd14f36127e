"""A claim holds where it was planted, fails where it is absent, and is untold without data."""

import numpy as np
import pandas as pd

from anchorlens import pathways
from anchorlens.pathways.tables import by_layer
from tests.pathways.worlds import LAYERS, world

HELD, FAILED, UNTOLD = "held", "failed", "could not be told"


def test_real_pathways_pass_our_checks():
    found = world(signal=3, dependent=0.5, lost=2, mark=4).statuses(pathways.CHECKS)
    for claim in ("probe_auroc", "knockout", "self_awareness"):
        assert found["paper", claim] == HELD
    assert {status for (source, _), status in found.items() if source == "ours"} == {HELD}


def test_a_mere_shift_passes_the_papers_claims_and_fails_our_checks():
    found = world(shift=10).statuses(pathways.CHECKS)
    assert found["paper", "knockout"] == found["paper", "accuracy"] == HELD
    assert found["ours", "verdict"] == found["ours", "probe_auroc"] == FAILED


def test_a_gap_of_the_wrong_sign_fails():
    assert world(shift=-10).statuses()["paper", "accuracy"] == FAILED


def test_without_q_anchored_rows_only_the_probe_can_be_judged():
    found = pathways.findings(world().summary(pathways.CHECKS))
    assert [each.measure for each in found if each.status != UNTOLD] == ["probe_auroc"] * 2
    assert not any("nan" in f"{each.sentence} {each.check}".split() for each in found)


def test_a_model_that_never_abstains_says_nothing_about_abstaining():
    made = world(shift=10)
    made.examples["idk"] = False
    assert made.statuses()["paper", "idk"] == UNTOLD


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
