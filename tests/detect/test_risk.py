"""Calibration error, and the abstention guarantee in simulation."""

from itertools import product

import numpy as np
import pytest
from scipy.stats import binom

from anchorlens import AnchorlensError
from anchorlens.detect import abstention, calibration_error, gaffke
from anchorlens.detect.risk import THRESHOLDS

GRID = (np.arange(10_000) + 0.5) / 10_000
WORLDS = {
    "calibrated": lambda score: score,
    "overconfident": lambda score: 0.2 + 0.7 * score,
    "just too risky everywhere": lambda score: np.full_like(score, 0.795),
    "worst at the top": lambda score: np.where(score > 0.9, 0.5, 0.83),
}


def true_risk(world, threshold):
    return 1 - world(GRID[threshold <= GRID]).mean() if threshold < 1 else 0.0


def draw(world, rows, rng):
    scores = rng.random(rows)
    return scores, rng.random(rows) < world(scores)


def simulations(*axes, quick):
    """Every combination of arguments. Each takes seconds, so all but one are marked slow."""
    return [
        pytest.param(*case, marks=() if case == quick else pytest.mark.slow)
        for case in product(*axes)
    ]


@pytest.mark.parametrize(
    ("name", "rows"), simulations(WORLDS, [60, 1000], quick=("just too risky everywhere", 60))
)
def test_the_error_rate_is_kept_as_often_as_promised(name, rows):
    rng, world = np.random.default_rng(0), WORLDS[name]
    rules = [abstention(*draw(world, rows, rng), 0.2) for _ in range(400)]
    assert np.mean([true_risk(world, rule.threshold) > 0.2 for rule in rules]) <= 0.1


def test_the_rule_answers_much_of_what_it_could_where_a_plain_cut_breaks_the_promise():
    rng, world, broken, coverage = np.random.default_rng(0), WORLDS["calibrated"], [], []
    for _ in range(200):
        scores, right = draw(world, 1000, rng)
        plain = min(t for t in THRESHOLDS if right[scores >= t].mean() >= 0.8)
        broken.append(true_risk(world, plain) > 0.2001)
        coverage.append(abstention(scores, right, 0.2).coverage)
    assert np.mean(broken) > 0.2
    assert np.mean(coverage) > 0.3  # Knowing the truth, one could answer 0.4.


def subjects(sizes, rng, hard=0.0, shared=False):
    """Scores, grades and groups. Subjects with several questions are wrong `hard` more often.

    With `shared`, a subject's questions have one score and are all right or all wrong.
    """
    group = np.repeat(np.arange(len(sizes)), sizes)
    scores, luck = rng.random((2, len(sizes)))[:, group] if shared else rng.random((2, len(group)))
    return scores, luck < 0.6 + 0.4 * scores - hard * (sizes[group] > 1), group


def mixed(count, share, size):
    return lambda rng: np.where(rng.random(count) < share, size, 1)


# How many questions each subject has, and the arguments of `subjects`.
SUBJECTS = {
    "even": (lambda _: np.full(200, 4), {"hard": 0.15}),
    "even, errors shared": (lambda _: np.full(200, 4), {"hard": 0.15, "shared": True}),
    "a tenth hold ten harder questions": (mixed(500, 0.1, 10), {"hard": 0.28}),
    "the same, errors shared": (mixed(500, 0.1, 10), {"hard": 0.28, "shared": True}),
    "three very large": (lambda _: np.repeat([1, 150], [400, 3]), {"hard": 0.28, "shared": True}),
    "a few very large by chance": (mixed(400, 0.01, 100), {"hard": 0.3, "shared": True}),
}


def simulate(name, error_rate, draws):
    """For each draw, the true share of wrong answers under its rule, and the share answered."""
    rng, (sizes, how) = np.random.default_rng(0), SUBJECTS[name]
    population = np.concatenate([sizes(rng) for _ in range(2000)])
    penalty = how["hard"] * population[population > 1].sum() / population.sum()
    samples = (subjects(sizes(rng), rng, **how) for _ in range(draws))
    cuts = np.array([abstention(s, c, error_rate, groups=g).threshold for s, c, g in samples])
    return np.where(cuts < 1, 0.2 * (1 - cuts) + penalty, 0), np.maximum(1 - cuts, 0)


@pytest.mark.parametrize(
    ("name", "error_rate"),
    simulations(SUBJECTS, [0.14, 0.25, 0.33], quick=("the same, errors shared", 0.25)),
)
def test_the_rate_is_kept_for_answers_however_they_fall_among_subjects(name, error_rate):
    risks, _ = simulate(name, error_rate, 200)
    assert np.mean(risks > error_rate) <= 0.1


@pytest.mark.slow
def test_counting_each_subject_once_or_each_row_as_independent_breaks_the_promise():
    rng, once, independent = np.random.default_rng(0), [], []
    for _ in range(100):
        scores, right, group = subjects(mixed(500, 0.1, 10)(rng), rng, hard=0.28, shared=True)
        first = np.unique(group, return_index=True)[1]
        once.append(abstention(scores[first], right[first], 0.25).threshold)
        independent.append(abstention(scores, right, 0.25).threshold)
    risks = 0.2 * (1 - np.array([once, independent])) + 0.28 * 10 / 19
    assert ((risks > 0.25).mean(axis=1) > 0.1).all()


def test_further_questions_about_a_subject_add_coverage():
    rng, every, one = np.random.default_rng(0), [], []
    for _ in range(50):
        scores, right, group = subjects(np.full(100, 5), rng)
        every.append(abstention(scores, right, 0.2, groups=group).coverage)
        one.append(abstention(scores[::5], right[::5], 0.2).coverage)
    assert np.mean(every) > 1.5 * np.mean(one) > 0


def test_a_subject_larger_than_any_held_out_can_be_allowed_for():
    scores, right = np.full(200, 0.95), np.ones(200, bool)
    assert abstention(scores, right, 0.1, max_group_size=3).coverage == 1
    assert abstention(scores, right, 0.1, max_group_size=100).coverage == 0


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("rows", [1, 3, 30, 1000, 100_000])
def test_single_questions_get_the_exact_binomial_test(rows, rate):
    for wrong in np.unique(binom.ppf([1e-8, 1e-4, 0.01, 0.1, 0.3], rows, rate)):
        found = gaffke.p_value((np.arange(rows) < wrong) - rate, 1 - rate)
        exact = binom.cdf(wrong, rows, rate)
        assert found == pytest.approx(exact, rel=1e-5) or (found == 1 and exact > 0.4)


def test_the_p_value_is_that_of_sampled_weights():
    rng = np.random.default_rng(0)
    values = rng.uniform(-3, 1.5, 20)
    sums = rng.exponential(size=(200_000, 21)) @ np.append(values, 4.0)
    assert gaffke.p_value(values, 4.0) == pytest.approx(np.mean(sums >= 0), abs=0.003)


def test_copies_of_a_row_do_not_count_as_evidence():
    scores, right = np.full(200, 0.9), np.ones(200, bool)
    assert abstention(scores, right, 0.1).coverage == 1
    rule = abstention(scores, right, 0.1, groups=np.arange(200) % 4)
    assert (rule.threshold, rule.coverage, rule.n) == (np.inf, 0, 4)
    assert "No threshold" in str(rule)
    assert "200 held-out questions about 4 subjects" in str(rule)


def test_calibration_error_of_known_cases():
    assert calibration_error([0.25] * 4 + [1.0], [1, 0, 0, 0, 1]) == 0
    assert calibration_error([0.9, 0.9, 0.1, 0.1], [1, 0, 0, 1]) == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("scores", "right", "rate", "message"),
    [
        ([0.5], [1], 5, "between 0 and 1"),
        ([0.5, np.nan], [1, 0], 0.1, "probabilities"),
        ([0.5], [None], 0.1, "true or false"),
        ([], [], 0.1, "at least one row"),
    ],
)
def test_bad_input_is_named(scores, right, rate, message):
    with pytest.raises(AnchorlensError, match=message):
        abstention(scores, right, rate)
