"""A conclusion, and a claim about the controls, say no more than their numbers support."""

import pandas as pd
import pytest

from anchorlens import pathways
from tests.pathways.worlds import world

PROBE = {("probe_auroc", "untouched"): 0.9, ("dependence_share", "all"): 60}
CONTROLS = {
    ("control_swapped_auroc", "untouched"): 0.9,
    ("control_swapped_auroc", "refitted"): 0.5,
    ("control_made_up_auroc", "untouched"): 0.95,
    **{("control_swapped", measure): 40 for measure in ("flip", "dependence")},
    **{("control_made_up", measure): 5 for measure in ("flip", "dependence")},
}


def summary(points, dataset="nq"):
    """One layer, where each band reaches a tenth of its value to either side."""
    points = {("chosen_layer", "probe"): 0, ("share", "Q-Anchored"): 30, **points}
    lines = [
        (*name, value, min(0.9 * value, 1.1 * value), max(0.9 * value, 1.1 * value))
        for name, value in points.items()
    ]
    table = pd.DataFrame(lines, columns=["measure", "series", "value", "low", "high"]).assign(x=0)
    return table.assign(dataset=dataset, position=pathways.DEFAULT_POSITION, layer=0, n=200)


@pytest.mark.parametrize(
    ("changed", "status"),
    [
        ({}, "failed"),
        ({("control_swapped_auroc", "untouched"): 0.52}, "could not be told"),
        ({("control_swapped_auroc", "refitted"): 0.85}, "could not be told"),
    ],
    ids=["sound", "probe at chance", "a passage exposes the swap"],
)
def test_a_measure_fails_only_a_control_whose_answer_is_known(changed, status):
    lines = summary(PROBE | CONTROLS | changed)
    assert [f.status for f in pathways.findings(lines) if f.figure == "controls"] == [status] * 2
    assert ("where all of them do" in pathways.conclusion(lines)[2]) == (not changed)


@pytest.mark.parametrize(("auroc", "says"), [(0.8, "have a passage on xquad."), (0.5, "60% of")])
def test_the_passages_are_quoted_for_their_own_data_set_if_their_probe_works(auroc, says):
    passages = {("passage_auroc", "untouched"): auroc, ("passage_source", "answer"): 90}
    lines = pd.concat([summary(PROBE), summary(PROBE | passages, "xquad")])
    assert says in pathways.conclusion(lines)[2]


def test_a_data_set_without_a_probe_is_named():
    first = pathways.conclusion(summary(PROBE), datasets=["nq", "hard"])[0]
    assert "on nq (AUROC 0.90, though this is not shown on hard)" in first


def test_test_rows_of_one_class_are_not_a_probe_at_chance():
    made = world(rows=120)
    made.examples["correct"] &= made.examples["split"] == "train"
    assert "all right or all wrong" in pathways.conclusion(made.summary())[0]


def test_rows_that_settle_the_probe_do_not_settle_a_claim_with_no_effect_to_judge():
    lines = summary({("probe_auroc", "untouched"): 0.55, ("knockout", "all"): 0})
    assert pathways.conclusion(lines)[-1].endswith("settle 1 of the 2 open claims and checks.")


def test_more_rows_settle_a_sampled_experiment_only_with_a_larger_sample():
    lines = summary(PROBE | CONTROLS | {("control_swapped", "flip"): 78})
    assert pathways.conclusion(lines)[-1].endswith("if the sample of controls grows too.")
