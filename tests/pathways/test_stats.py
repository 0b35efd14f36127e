"""Estimates equal their textbook definitions, and their bands cover the truth 95% of the time."""

import numpy as np
import pytest
from scipy.special import ndtr
from sklearn.metrics import roc_auc_score

from anchorlens import stats

RUNS = 2000


def clustered(rng, subjects, rows_each=3, runs=RUNS):
    """Standard normal rows, half of whose variance is their subject's. A column is one run."""
    groups = np.repeat(np.arange(subjects), rng.integers(1, 2 * rows_each, subjects))
    noise = rng.normal(size=(subjects, runs))[groups] + rng.normal(size=(len(groups), runs))
    return noise / np.sqrt(2), groups


def coverage(interval, truth):
    return np.mean((interval.low <= truth) & (truth <= interval.high))


@pytest.mark.parametrize("subjects", [20, 200])
def test_bands_of_a_mean_cover_the_truth(subjects):
    values, groups = clustered(np.random.default_rng(0), subjects)
    assert 0.93 <= coverage(stats.bootstrap_mean(values, groups), 0) <= 0.97


def test_resampling_rows_instead_of_subjects_does_not():
    values, _ = clustered(np.random.default_rng(0), 200)
    assert coverage(stats.bootstrap_mean(values), 0) < 0.85


@pytest.mark.parametrize(("subjects", "cut"), [(30, 0.0), (200, 0.5), (100, 1.6)])
def test_bands_of_a_share_cover_the_truth(subjects, cut):
    values, groups = clustered(np.random.default_rng(1), subjects)
    assert 0.93 <= coverage(stats.bootstrap_share(values > cut, groups), ndtr(-cut)) <= 0.97


def test_bands_of_an_auroc_and_of_a_paired_difference_cover_the_truth():
    rng = np.random.default_rng(2)
    noise, groups = clustered(rng, 100, rows_each=2, runs=1000)
    labels = rng.random(noise.shape) < 0.3
    strong, weak = ndtr(1 / np.sqrt(2)), ndtr(0.5 / np.sqrt(2))
    assert 0.93 <= coverage(stats.bootstrap_auroc(noise + labels, labels, groups), strong) <= 0.97
    paired = stats.bootstrap_auroc(noise + labels, labels, groups, baseline=noise + labels / 2)
    assert 0.93 <= coverage(paired, strong - weak) <= 0.97


def test_strata_remove_a_confounder_and_their_bands_cover_the_truth():
    rng = np.random.default_rng(3)
    noise, groups = clustered(rng, 100, runs=1000)
    strata = rng.integers(5, size=noise.shape)
    inside = rng.random(noise.shape) < (strata + 1) / 6
    values = noise + strata + 0.5 * inside
    assert 0.93 <= coverage(stats.bootstrap_gap(values, inside, groups, strata=strata), 0.5) <= 0.97
    assert coverage(stats.bootstrap_gap(values, inside, groups), 0.5) < 0.01


def test_a_gap_without_overlap_is_unknown():
    inside = np.arange(40) < 20
    gap = stats.bootstrap_gap(inside * 3.0, inside, strata=inside)
    assert np.isnan(gap.value)
    assert gap.n == 0
    assert stats.bootstrap_gap(inside * 3.0, inside).value == pytest.approx(3)


def test_auroc_equals_scikit_learn_with_ties_and_absent_rows():
    rng = np.random.default_rng(4)
    labels = rng.random(80) < 0.4
    scores = np.round(rng.normal(size=(80, 2, 3)) + labels[:, None, None])
    scores[:10, 1] = np.nan
    for index in np.ndindex(2, 3):
        column = scores[:, *index]
        known = ~np.isnan(column)
        expected = roc_auc_score(labels[known], column[known])
        assert stats.auroc(scores, labels)[index] == pytest.approx(expected)
        assert stats.bootstrap_auroc(scores, labels).value[index] == pytest.approx(expected)
    assert np.isnan(stats.auroc(scores, np.ones(80))).all()


@pytest.mark.parametrize("estimate", [stats.bootstrap_mean, stats.bootstrap_share])
def test_an_empty_column_is_a_gap_and_not_a_zero(estimate):
    found = estimate([[1, np.nan], [0, np.nan], [np.nan, np.nan]])
    assert found.n.tolist() == [2, 0]
    assert found.value[0] == 0.5
    assert np.isnan([found.value[1], found.low[1], found.high[1]]).all()
    assert np.isnan(estimate(np.empty((0, 2))).value).all()


def test_few_rows_never_claim_certainty():
    assert np.isnan(stats.bootstrap_mean([1.0, 2.0], groups=["a", "a"]).low)
    assert stats.bootstrap_share(np.ones(5)).low == pytest.approx(0.5655, abs=1e-3)


def test_the_order_of_rows_does_not_matter():
    rng = np.random.default_rng(5)
    values, groups = clustered(rng, 50, runs=4)
    order = rng.permutation(len(values))
    shuffled = stats.bootstrap_mean(values[order], groups[order])
    np.testing.assert_allclose(shuffled, stats.bootstrap_mean(values, groups), atol=1e-6)
