"""Calibration error, and the abstention guarantee in simulation."""

import numpy as np
import pytest

from anchorlens import AnchorlensError
from anchorlens.detect import abstention, calibration_error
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


@pytest.mark.parametrize("rows", [60, 1000])
@pytest.mark.parametrize("world", WORLDS.values(), ids=WORLDS)
def test_the_error_rate_is_kept_as_often_as_promised(world, rows):
    rng = np.random.default_rng(0)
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


def test_copies_of_a_row_do_not_count_as_evidence():
    scores, right = np.full(200, 0.9), np.ones(200, bool)
    assert abstention(scores, right, 0.1).coverage == 1
    rule = abstention(scores, right, 0.1, groups=np.arange(200) % 4)
    assert (rule.threshold, rule.coverage, rule.n) == (np.inf, 0, 4)
    assert "No threshold" in str(rule)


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
