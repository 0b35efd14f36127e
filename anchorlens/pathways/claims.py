"""Claims about the curves, and how one is judged.

Every figure is read from the summary at the layer chosen inside train. A claim holds if its whole
95% band lies on the claimed side. It fails if the band rules out any effect that would matter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from anchorlens.pathways.bands import FEWEST_ROWS, HELD, INCONCLUSIVE, Band, LayerSummary, Status

# The smallest effects that would matter: in points of a share, points of ΔP, and AUROC.
SMALLEST_SHARE, SMALLEST_DELTA, SMALLEST_AUROC = 5, 2, 0.02

Source = Literal["paper", "ours"]


@dataclass(frozen=True)
class Finding:
    """One claim, judged on one data set.

    Attributes:
        dataset: The data set.
        claim: What is claimed.
        sentence: What the run measured.
        check: What should be known before believing it.
        status: `held`, `failed`, or `could not be told` if the data are inconclusive.
        measure: The summary's measure behind it.
        source: `paper` for the paper's claims, `ours` for those that test how to read them.
        figure: The name of the figure that shows it.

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


class Judgement(NamedTuple):
    """The parts of a `Finding` that depend on the data. `quoted` are the figures in the check."""

    sentence: str
    check: str
    status: Status
    quoted: Sequence[Band] = ()


@dataclass(frozen=True)
class Claim:
    """A statement, the measure and the figure that bear on it, and the rule that judges it."""

    text: str
    measure: str
    figure: str
    judge: Callable[[LayerSummary], Judgement]
    source: Source

    def finding(self, dataset: str, at: LayerSummary) -> Finding:
        """Judge the claim. A check that would quote a missing figure is left out."""
        unmeasured = Judgement("This was not measured here.", "", INCONCLUSIVE)
        sentence, check, status, quoted = self.judge(at) if at.has(self.measure) else unmeasured
        if not all(band.is_known for band in quoted):
            check = "Its check could not be made here."
        return Finding(
            dataset, self.text, sentence, check, status, self.measure, self.source, self.figure
        )


def claim(
    text: str, measure: str, figure: str | None = None, source: Source = "paper"
) -> Callable[[Callable[[LayerSummary], Judgement]], Claim]:
    """Makes a `Claim` of the function that judges it. `figure` defaults to the measure's name."""
    return lambda judge: Claim(text, measure, figure or measure, judge, source)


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
    """Judge a gap between the pathways, and say what is left of it at matched probe score.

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
    side = Band.above if larger else Band.below
    status = side(raw, 0, smallest)
    if min(band.n for band in at.pair(measure)) < FEWEST_ROWS:
        return Judgement(sentence, f"One pathway has fewer than {FEWEST_ROWS} rows.", INCONCLUSIVE)
    if raw.low == raw.high == 0:
        check = "Every row has the same value, so the pathways cannot differ."
        return Judgement(sentence, check, INCONCLUSIVE)
    if matched.n < FEWEST_ROWS:
        check = "The pathways hardly overlap in probe score, so it may explain any gap."
        return Judgement(sentence, check, status)
    remains = side(matched, 0, smallest) == HELD
    outcome = "the score does not explain it" if remains else "nothing is shown beyond the score"
    check = (
        f"{gap} is {raw.full(digits)}, and {matched.full(digits)} among rows of similar probe "
        f"score: {outcome}."
    )
    return Judgement(sentence, check, status, [raw, matched])
