"""Each statistic finds the effect planted for it, and finds nothing where there is none."""

import numpy as np
import pandas as pd
import pytest
import torch

from anchorlens import AnchorlensError, pathways, stats
from anchorlens.pathways.chance import permutation_test
from anchorlens.pathways.tables import where
from tests.pathways.worlds import world

Q, A = "Q-Anchored", "A-Anchored"


def covers(band, truth):
    return band.low <= truth <= band.high


def test_delta_p_follows_the_verdict_given_before():
    before, after = [0.9, 0.2, 0.2], [0.3, 0.7, 0.1]
    np.testing.assert_allclose(pathways.delta_p(before, after), [-60, -50, 10])
    assert pathways.flipped(before, after).tolist() == [True, True, False]


def test_knockout_finds_the_rows_whose_evidence_is_reversed():
    at = world(signal=3, dependent=0.3, lost=2).reading()
    assert covers(at("share", Q), 30)
    assert at("knockout", Q).value < -90
    assert abs(at("knockout", A).value) < 1
    assert at.has_two_peaks("knockout_distribution")


def test_a_knockout_that_does_nothing_leaves_a_gap_and_not_a_zero():
    at = world().reading()
    assert at("share", Q).value == at("knockout", A).value == 0
    assert not at.has_two_peaks("knockout_distribution")
    for measure in ("knockout", "accuracy", "verdict", "knockout_distribution"):
        assert np.isnan(at(measure, Q).value)
        assert at(measure, Q).n == 0


def test_the_distributions_of_the_pathways_add_up_to_the_whole():
    lines = where(world(dependent=0.5, shift=1).summary(), measure="knockout_distribution")
    bins = lines.pivot_table("value", "x", "series")
    np.testing.assert_allclose(bins[Q] + bins[A], bins["all"])
    assert bins["all"].sum() == pytest.approx(100)


def test_a_gap_that_is_only_the_verdict_vanishes_at_matched_score():
    at = world(rows=3000, signal=0.7, dependent=0.5, lost=0, shift=1).reading()
    assert at("verdict", Q).value > 99
    assert at("matched_accuracy", "raw").low > 10
    assert covers(at("matched_accuracy", "matched"), 0)


@pytest.mark.parametrize("planted", [True, False])
def test_idk_and_popularity_differ_only_if_they_follow_the_pathway(planted):
    made = world(signal=3, dependent=0.5, lost=2)
    rng = np.random.default_rng(1)
    known = made.examples["depends"] if planted else rng.random(len(made.examples)) < 0.5
    made.examples["idk"] = rng.random(len(known)) < np.where(known, 0.1, 0.6)
    made.examples["popularity"] = np.where(known, 9999, 99)
    at = made.reading()
    for series in ("raw", "matched"):
        assert at("matched_idk", series).value == pytest.approx(-50 * planted, abs=10)
        assert at("matched_popularity", series).value == pytest.approx(2 * planted, abs=0.2)
    assert at("popularity", Q).value == pytest.approx(9999 if planted else 999, rel=0.25)


def test_accuracy_that_follows_the_pathway_survives_matching():
    made = world(signal=0.5)
    push = np.where(made.examples["correct"], -3.0, -0.5)
    made.arrays["knockout/mlp_out/answer"][:, :, 0] += torch.tensor(push)[:, None]
    assert made.reading()("matched_accuracy", "matched").low > 20


@pytest.mark.parametrize("moved", [True, False])
def test_refitting_recovers_evidence_that_moved_but_not_evidence_that_is_gone(moved):
    at = world(dependent=1, moved=moved).reading(["refitted"])
    assert at("probe_auroc", "untouched").low > 0.95
    assert at("probe_auroc", "frozen").value == pytest.approx(0.5, abs=0.07)
    assert at("probe_auroc", "refitted").value == pytest.approx(0.98 if moved else 0.5, abs=0.07)


@pytest.mark.parametrize("planted", [True, False])
def test_baselines_see_a_label_only_if_it_is_in_the_question_or_the_length(planted):
    made = world()
    if planted:
        made.arrays["question_only"] = made.arrays["mlp_out/answer"]
        made.examples.loc[~made.examples["correct"], "response"] += " but I am not sure"
    at = made.reading(["baselines"])
    for series in ("question_only", "text_alone", "answer_length"):
        assert at("probe_auroc", series).value == pytest.approx(1 if planted else 0.5, abs=0.07)


def test_chance_is_the_spread_over_many_shuffles():
    at = world(rows=400).reading(["baselines"])
    permuted, shuffled = at("probe_auroc", "chance"), at("probe_auroc", "shuffled")
    assert (permuted.value, shuffled.value) == pytest.approx((0.5, 0.5), abs=0.07)
    # The Mann-Whitney variance. A probe of shuffled labels can also chance on the true direction.
    deviation = (1 / (12 * 0.4 * 0.6 * permuted.n)) ** 0.5
    assert permuted.high - permuted.low == pytest.approx(2 * 1.96 * deviation, rel=0.15)
    assert shuffled.high - shuffled.low > 2 * (permuted.high - permuted.low)
    assert at("permutation_p").value < 0.001


def test_the_permutation_test_allows_for_subjects_whose_rows_are_alike():
    rng, groups = np.random.default_rng(0), np.arange(200) // 10
    scores, labels = rng.normal(size=(20, 400))[groups], (np.arange(20) % 2 == 0)[groups]
    by_subject, by_row = (
        permutation_test(scores, labels, g, 0).p for g in (groups, np.arange(200))
    )
    assert (by_subject < 0.05).mean() == pytest.approx(0.05, abs=0.03)
    assert (by_row < 0.05).mean() > 0.2


@pytest.mark.parametrize("right", [0.05, 0.5, 0.95])
def test_the_verdict_does_not_depend_on_how_often_the_model_is_right(right):
    made = world(rows=6000, right=right, signal=0.5)
    lines = where(made.analyse().tables["effects"], layer=1).merge(made.examples)
    recalls = ((lines["before"] > 0.5) == lines["correct"]).groupby(lines["correct"]).mean()
    assert recalls.tolist() == pytest.approx([0.69, 0.69], abs=0.06)


def test_a_calibrated_verdict_keeps_the_prior_of_the_train_rows():
    made = world(rows=6000, right=0.05, signal=0.5)
    p_correct = made.analyse(verdict="calibrated").tables["effects"]["before"]
    assert p_correct.mean() == pytest.approx(0.05, abs=0.01)
    assert (p_correct > 0.5).mean() < 0.005


@pytest.mark.parametrize("mark", [4, 0])
def test_self_awareness_needs_the_pathway_to_show_in_the_activations(mark):
    at = world(signal=3, dependent=0.5, lost=2, mark=mark).reading(["self_awareness"])
    assert at("self_awareness", "probe").value == pytest.approx(1 if mark else 0.5, abs=0.07)
    assert at("self_awareness", "score_alone").value < 0.75


def test_the_score_alone_exposes_a_self_awareness_that_is_only_the_verdict():
    at = world(shift=10).reading(["self_awareness"])
    assert at("self_awareness", "probe").value > 0.95
    assert at("self_awareness", "score_alone").value > 0.99


def test_our_measure_recovers_the_true_dependence_where_the_flip_gives_the_verdict():
    made = world(rows=4000, signal=2, dependent=0.5, shift=4)
    tables = made.analyse(["dependence"]).tables
    lines = where(tables["checks"], layer=1).merge(tables["positions"]).merge(made.examples)
    ours, paper = lines["value"] > 0.5, pathways.flipped(lines["before"], lines["after"])
    truth, judged = lines["depends"], lines["before"] > 0.5
    found = [(a == b).mean() for a in (ours, paper) for b in (truth, judged)]
    print("ours with truth, verdict; flip with truth, verdict:", np.round(found, 3))
    assert found[0] > 0.95
    assert found[3] > 0.95
    assert found[1:3] == pytest.approx([0.5, 0.5], abs=0.05)


@pytest.mark.parametrize(("moved", "truth"), [(False, 100), (True, 0)])
def test_our_measure_finds_evidence_that_is_gone_but_not_evidence_that_moved(moved, truth):
    at = world(signal=4, dependent=1, moved=moved).reading(["dependence"])
    assert at("share", Q).value == pytest.approx(50, abs=10)
    assert at("dependence_share").value == pytest.approx(truth, abs=10)


def test_our_measure_ignores_a_shift_that_flips_every_correct_verdict():
    at = world(shift=10).reading(["dependence"])
    assert at("share_by_verdict", "judged correct").value == 100
    assert at("dependence_share").value < 5


def test_pathways_are_stable_only_if_they_are_a_property_of_the_row():
    real = world(signal=3, dependent=0.5, lost=2).reading(["stability"])
    assert real("stability_seeds", Q).low > 95
    assert real("stability_layers").low > 95
    made = world(rows=400, signal=0)
    made.examples["correct"] = np.arange(400) % 2 == 0
    noise = torch.randn(2, 400, 2, 200, generator=torch.Generator().manual_seed(0))
    made.arrays = dict(zip(made.arrays, noise, strict=False))
    luck = made.reading(["stability"])
    assert luck("stability_seeds", Q).value < 70
    assert luck("stability_layers").value < 60


def test_no_test_label_reaches_a_probe_or_the_choice_of_layer():
    made = world(rows=300, dependent=0.5, shift=1)
    checks = [check for check in pathways.CHECKS if check != "stability"]
    first = made.analyse(checks)
    made.examples["correct"] ^= made.examples["split"] == "test"
    for name, table in made.analyse(checks).tables.items():
        # The AUROCs of the shuffled probes are results on the test rows.
        fitted = table.columns.difference(["shuffled", "shuffled_low", "shuffled_high"])
        pd.testing.assert_frame_equal(table[fitted], first.tables[name][fitted])


def test_a_training_row_is_scored_by_a_probe_that_did_not_see_it():
    made = world(rows=200, signal=0)
    noise = torch.randn(200, 2, 400, generator=torch.Generator().manual_seed(0))
    made.arrays = dict.fromkeys(made.arrays, noise)
    analysis, train = made.analyse(), (made.examples["split"] == "train").to_numpy()
    stored = where(analysis.tables["effects"], layer=0)["before"].to_numpy()
    seen = analysis.probes["mlp_out/answer"](noise)[:, 0].numpy()
    right = made.examples["correct"].to_numpy()
    assert stats.auroc(seen[train], right[train]) > 0.95
    assert stats.auroc(stored[train], right[train]) < 0.7
    np.testing.assert_allclose(stored[~train], seen[~train], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"correct": False}, "all one class"), ({"split": "train"}, "both train and test")],
)
def test_rows_that_cannot_be_analysed_name_the_cause(change, message):
    made = world(rows=60)
    made.examples = made.examples.assign(**change)
    with pytest.raises(AnchorlensError, match=message):
        made.analyse()


def test_unknown_names_and_missing_activations_are_refused():
    made = world(rows=60)
    with pytest.raises(AnchorlensError, match="Unknown check 'refit'"):
        made.analyse(["refit"])
    with pytest.raises(AnchorlensError, match="Unknown position 'mlp'"):
        pathways.analyse(made.examples, made.arrays, positions=["mlp"])
    with pytest.raises(AnchorlensError, match="'mlp_out/before' are needed"):
        pathways.analyse(made.examples, made.arrays)
