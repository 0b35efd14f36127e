"""Claims about the curves, and how one is judged.

Every figure is read from the summary at the layer chosen inside train.

1. Nothing holds or fails unless the probe beats a permutation test.
2. A claim holds if its effect is large enough to matter, and its band lies on the claimed side
   even when widened for the number of claims. It fails if the band rules out such an effect.
3. A claim that would hold is explained away if most of its effect is gone under its own check.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from anchorlens.pathways.bands import (
    EXPLAINED,
    FAILED,
    FEWEST_ROWS,
    HELD,
    INCONCLUSIVE,
    Band,
    Decision,
    LayerSummary,
    Status,
)
from anchorlens.pathways.chance import PERMUTATIONS

# The smallest effects that would matter: in points of a share, points of ΔP, and AUROC.
SMALLEST_SHARE, SMALLEST_DELTA, SMALLEST_AUROC = 5, 2, 0.02
#: The chance that a probe of noise passes the permutation test on any data set of a study.
FALSE_PROBE_RATE = 0.01
#: Rows that would just settle a claim do so half of the time. Twice as many do in four of five.
POWER_FACTOR = 2
#: An effect that needs more than this many times the rows is too near its limit to plan for.
MOST_GROWTH = 100

Source = Literal["paper", "ours"]


@dataclass(frozen=True)
class Finding:
    """One claim, judged on one data set.

    Attributes:
        dataset: The data set.
        claim: What is claimed.
        sentence: What the run measured.
        check: What should be known before believing it.
        status: `held`, `failed`, `explained away` if the check accounts for the effect, or
            `could not be told` if the data are inconclusive.
        measure: The summary's measure behind it.
        source: `paper` for the paper's claims, `ours` for those that test how to read them.
        figure: The name of the figure that shows it.
        measured: Whether the run has the experiment that tests the claim.
        topic: A few words that name the claim in a sentence.
        growth: For an inconclusive claim, about how many times the rows would settle it if its
            estimate stayed as it is. None if more rows are not likely to.

    Example:
        >>> first = al.pathways.findings(al.load_study("runs/example").summary)[0]
        >>> first.claim, first.source, first.figure
        ('A linear probe tells right answers from wrong ones.', 'paper', 'probe_auroc')
    """

    dataset: str
    claim: str
    sentence: str
    check: str
    status: Status
    measure: str
    source: Source
    figure: str = ""
    measured: bool = True
    topic: str = ""
    growth: float | None = None


class Judgement(NamedTuple):
    """The parts of a `Finding` that depend on the data. `quoted` are the figures in the check."""

    sentence: str
    check: str
    decision: Decision
    quoted: Sequence[Band] = ()


@dataclass(frozen=True)
class Claim:
    """A statement, the measure and the figure that bear on it, and the rule that judges it."""

    text: str
    measure: str
    figure: str
    judge: Callable[[LayerSummary], Judgement]
    source: Source
    topic: str
    needs_probe: bool
    series: str | None

    def is_measured(self, at: LayerSummary) -> bool:
        """Whether the run has the curve that the claim is about."""
        return at.has(self.measure, self.series)

    def finding(self, dataset: str, at: LayerSummary) -> Finding:
        """Judge the claim. A check that would quote a missing figure is left out."""
        judged = Judgement("This was not measured here.", "", Decision(INCONCLUSIVE))
        if measured := self.is_measured(at):
            judged = self.judge(at)
            if not all(band.is_known for band in judged.quoted):
                judged = judged._replace(check="Its check could not be made here.")
            if self.needs_probe and (probe := probe_beats_chance(at)).status != HELD:
                check = "The probe does not beat chance here, so this says nothing of the model."
                judged = Judgement(judged.sentence, check, waiting_for(probe, judged.decision))
        sentence, check, (status, growth), _ = judged
        needed = POWER_FACTOR * growth if growth < MOST_GROWTH else None
        named = (self.measure, self.source, self.figure, measured, self.topic)
        return Finding(dataset, self.text, sentence, check, status, *named, needed)


def claim(
    text: str,
    measure: str,
    figure: str | None = None,
    source: Source = "paper",
    *,
    topic: str | None = None,
    needs_probe: bool = True,
    series: str | None = None,
) -> Callable[[Callable[[LayerSummary], Judgement]], Claim]:
    """Makes a `Claim` of the function that judges it.

    `figure` and `topic` default to `measure`. Name a `series` if the measure is shared.
    """
    figure, topic = figure or measure, topic or measure.replace("_", " ")
    return lambda judge: Claim(text, measure, figure, judge, source, topic, needs_probe, series)


def probe_beats_chance(at: LayerSummary) -> Decision:
    """Whether the probe passes the permutation test, by a margin that matters.

    A summary without that test, as in a run of format 1, is judged by the probe's band.
    """
    auroc, p = at("probe_auroc", "untouched"), at("permutation_p")
    by_band = auroc.above(0.5, SMALLEST_AUROC)
    if not p.is_known or by_band.status == FAILED:
        return by_band
    level = max(FALSE_PROBE_RATE / at.datasets, 1 / PERMUTATIONS)
    if p.value <= level and auroc.value >= 0.5 + SMALLEST_AUROC:
        return Decision(HELD)
    return Decision(INCONCLUSIVE, by_band.growth if by_band.status == INCONCLUSIVE else 1)


def own_probe_works(auroc: Band) -> Decision:
    """Whether the probe that an experiment fits for itself beats chance."""
    return auroc.unwidened.above(0.5, SMALLEST_AUROC)


def waiting_for(premise: Decision, decision: Decision) -> Decision:
    """The decision on a claim whose `premise` has not held. More rows would have to settle both."""
    own = decision.growth if decision.status == INCONCLUSIVE else 0
    return Decision(INCONCLUSIVE, max(premise.growth, own))


def after_check(decision: Decision, effect: float, left: Band, smallest: float) -> Decision:
    """The decision on a claim, given the part of its `effect` that is `left` under its check."""
    if decision.status != HELD or not left.is_known:
        return decision
    side = Band.above if effect > 0 else Band.below
    remains = side(left.unwidened, 0, smallest)
    if remains.status == HELD:
        return decision
    return Decision(EXPLAINED) if remains.status == FAILED or left.value / effect < 0.5 else remains


def judge_gap(
    at: LayerSummary,
    measure: str,
    sentence: str,
    *,
    larger: bool,
    smallest: float = SMALLEST_SHARE,
    digits: str = "+.0f",
    gap: str = "The gap",
) -> Judgement:
    """Judge a gap between the pathways, and what is left of it at matched probe score.

    Args:
        at: The summary. It must hold the curves that `HeldOutRows.gaps` gives for the measure.
        measure: What the pathways are compared on.
        sentence: What the run measured.
        larger: Whether the claim is that Q-Anchored rows have the larger value.
        smallest: The smallest gap that would matter.
        digits: The format of the gap.
        gap: What the check calls the gap.
    """
    raw, matched = at(f"matched_{measure}", "raw"), at(f"matched_{measure}", "matched")
    decision = (Band.above if larger else Band.below)(raw, 0, smallest)
    if (fewest := min(band.n for band in at.pair(measure))) < FEWEST_ROWS:
        check = f"One pathway has fewer than {FEWEST_ROWS} rows."
        return Judgement(sentence, check, too_few_rows(fewest))
    if raw.low == raw.high == 0:
        check = "Every row has the same value, so the pathways cannot differ."
        return Judgement(sentence, check, Decision(INCONCLUSIVE))
    if matched.n < FEWEST_ROWS:
        check = "The probe's score alone tells the pathways apart, so it accounts for any gap."
        return Judgement(sentence, check, explained_if(True, decision))
    checked = after_check(decision, raw.value, matched, smallest)
    outcomes = {
        HELD: ": the score does not explain it",
        EXPLAINED: ": the score explains most of it",
        INCONCLUSIVE: ", which does not settle whether the score explains it",
    }
    check = (
        f"{gap} is {raw.full(digits)}, and {matched.full(digits)} among rows of similar probe "
        f"score{outcomes[checked.status] if decision.status == HELD else ''}."
    )
    return Judgement(sentence, check, checked, [raw, matched])


def explained_if(explained: bool, decision: Decision) -> Decision:
    """A claim that would hold is explained away instead, if `explained`."""
    return Decision(EXPLAINED) if explained and decision.status == HELD else decision


def too_few_rows(rows: int) -> Decision:
    """The decision when a group has fewer than `FEWEST_ROWS` rows."""
    return Decision(INCONCLUSIVE, FEWEST_ROWS / rows if rows else math.inf)
