"""What a run says about each claim: a sentence, the check on it, and whether the claim held.

All figures are read from the summary at the layer chosen inside train. A claim holds if its whole
95% band lies on the claimed side, and fails if the band rules out any effect worth the name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from anchorlens.arguments import instance, one_of
from anchorlens.errors import AnchorlensError
from anchorlens.pathways.measures import A_ANCHORED, Q_ANCHORED
from anchorlens.pathways.positions import DEFAULT_POSITION
from anchorlens.pathways.reading import (
    FAILED,
    FEWEST_ROWS,
    HELD,
    UNTOLD,
    Band,
    Reading,
    Status,
    all_of,
)
from anchorlens.pathways.tables import where

# An effect below these is too small to be worth the name.
SLIGHT_POINTS, SLIGHT_DELTA, SLIGHT_AUROC, SLIGHT_LOG = 5, 2, 0.02, 0.1


@dataclass(frozen=True)
class Finding:
    """One claim, judged on one data set.

    Attributes:
        dataset: The data set.
        claim: What is claimed.
        sentence: What the run measured.
        check: What should be known before believing it.
        status: `held`, `failed` or `could not be told`.
        measure: The summary's measure behind it.
        source: `paper` for the paper's claims, `ours` for those that test their reading.
    """

    dataset: str
    claim: str
    sentence: str
    check: str
    status: Status
    measure: str
    source: Literal["paper", "ours"]


Judgement = tuple[str, str, Status]


def _difference(
    at: Reading, measure: str, sign: int, slight: float, spec: str
) -> tuple[str, Status]:
    """Judge a gap between the pathways, and say what is left of it at matched probe score."""
    raw, matched = at(f"matched_{measure}", "raw"), at(f"matched_{measure}", "matched")
    status, left = (b.above(0, slight) if sign > 0 else b.below(0, slight) for b in (raw, matched))
    if min(band.n for band in at.pair(measure)) < FEWEST_ROWS:
        return f"One pathway has fewer than {FEWEST_ROWS} rows.", UNTOLD
    if raw.low == raw.high == 0:
        return "Every row has the same value, so the pathways cannot differ.", UNTOLD
    if matched.n < FEWEST_ROWS:
        return "The pathways hardly overlap in probe score, so it may explain any gap.", status
    outcome = (
        "the score does not explain it" if left == HELD else "nothing is shown beyond the score"
    )
    gaps = f"The gap is {raw.full(spec)}, and {matched.full(spec)} among rows of like probe score"
    return f"{gaps}: {outcome}.", status


def _probe(at: Reading) -> Judgement:
    auroc = at("probe_auroc", "untouched")
    return (
        f"At layer {at.layer} the probe tells right from wrong with AUROC {auroc.full('.2f')}.",
        f"The question alone gives {at('probe_auroc', 'question_only'):.2f}, the response's length "
        f"{at('probe_auroc', 'answer_length'):.2f} and shuffled labels "
        f"{at('probe_auroc', 'shuffled'):.2f}.",
        auroc.above(0.5, SLIGHT_AUROC),
    )


def _knockout(at: Reading) -> Judgement:
    q, a = at.pair("knockout")
    peaks = "two peaks" if at.has_two_peaks("knockout_distribution") else "no clear second peak"
    return (
        f"Knockout flips {at('share', Q_ANCHORED):.0f}% of verdicts. ΔP is {q:+.0f} points for "
        f"those Q-Anchored rows and {a:+.0f} for the A-Anchored rest.",
        "Groups defined by a flip must differ in ΔP. "
        f"Ungrouped, ΔP is {at('knockout').full('+.0f')} and its distribution has {peaks}.",
        all_of(q.below(-30), a.above(-15), a.below(15)),
    )


def _control(at: Reading) -> Judgement:
    excess = at("contrast", "knockout_over_random")
    return (
        f"For Q-Anchored rows ΔP is {at('random_knockout', Q_ANCHORED):+.0f} when random question "
        f"tokens are knocked out, against {at('knockout', Q_ANCHORED):+.0f} for the exact ones.",
        "Those rows were chosen by the exact knockout. Over all rows, its |ΔP| minus the "
        f"control's is {excess.full('+.1f')}.",
        excess.above(0, SLIGHT_DELTA),
    )


def _accuracy(at: Reading) -> Judgement:
    q, a = at.pair("accuracy")
    sentence = f"{q:.0f}% of Q-Anchored answers are right, and {a:.0f}% of A-Anchored ones."
    return sentence, *_difference(at, "accuracy", 1, SLIGHT_POINTS, "+.0f")


def _idk(at: Reading) -> Judgement:
    q, a = at.pair("idk")
    sentence = f"The model abstains on {q:.0f}% of Q-Anchored rows and {a:.0f}% of the rest."
    return sentence, *_difference(at, "idk", -1, SLIGHT_POINTS, "+.0f")


def _popularity(at: Reading) -> Judgement:
    q, a = at.pair("popularity")
    sentence = f"Typical popularity is {q:,.0f} for Q-Anchored subjects and {a:,.0f} for the rest."
    check, status = _difference(at, "popularity", 1, SLIGHT_LOG, "+.2f")
    return sentence, check.replace("The gap is", "The gap in log10 is"), status


def _patching(at: Reading) -> Judgement:
    q, a = at.pair("patch_both")
    check, status = _difference(at, "patch_both", 1, SLIGHT_POINTS, "+.0f")
    return (
        f"On right answers, another question's key words flip {q:.0f}% of Q-Anchored verdicts and "
        f"{a:.0f}% of A-Anchored ones.",
        f"Random tokens flip {at('patch_random'):.0f}% of all verdicts. {check}",
        status,
    )


def _answer_only(at: Reading) -> Judgement:
    q, a = at.pair("answer_only")
    sentence = (
        f"Without the question, ΔP is {q:+.0f} for Q-Anchored rows and {a:+.0f} for the rest."
    )
    return sentence, *_difference(at, "answer_only", -1, SLIGHT_DELTA, "+.0f")


def _saliency(at: Reading) -> Judgement:
    rows, two = at("saliency_answer").n, at.has_two_peaks("saliency_answer")
    return (
        f"Over {rows:.0f} rows, saliency from the exact question tokens to the exact answer has "
        f"{'two peaks' if two else 'no clear second peak'}.",
        "Saliency grows with the probe's error, so peaks may be rows judged well and badly.",
        HELD if two else FAILED if rows >= 500 else UNTOLD,
    )


def _awareness(at: Reading) -> Judgement:
    probe = at("self_awareness", "probe")
    enough = min(band.n for band in at.pair("knockout")) >= FEWEST_ROWS
    return (
        f"A second probe predicts the pathway with AUROC {probe.full('.2f')}.",
        f"The first probe's score alone gives {at('self_awareness', 'score_alone'):.2f}; the "
        f"second adds {at('contrast', 'awareness_over_score').full('+.2f')}.",
        probe.above(0.5, SLIGHT_AUROC) if enough else UNTOLD,
    )


def _verdict(at: Reading) -> Judgement:
    sides = ("judged correct", "judged wrong")
    right, wrong = (at("share_by_verdict", side) for side in sides)
    ours = [at("dependence_share", side) for side in sides]
    judged = at("verdict", Q_ANCHORED)
    gap = Band(right.value - wrong.value, right.low - wrong.high, right.high - wrong.low, judged.n)
    return (
        f"Knockout flips {right:.0f}% of the verdicts 'correct' and {wrong:.0f}% of the verdicts "
        f"'wrong'; {judged:.0f}% of Q-Anchored rows had been judged correct.",
        f"With the common shift removed, {ours[0]:.0f}% and {ours[1]:.0f}% of them lose more than "
        "half of their margin.",
        all_of(judged.above(15), judged.below(85), gap.above(-50), gap.below(50)),
    )


def _shift(at: Reading) -> Judgement:
    loss = at("contrast", "probe_over_refitted")
    return (
        f"Under knockout the frozen probe goes from AUROC {at('probe_auroc', 'untouched'):.2f} to "
        f"{at('probe_auroc', 'frozen'):.2f}, and a refitted one reaches "
        f"{at('probe_auroc', 'refitted'):.2f}.",
        f"Refitting wins back {at('contrast', 'refitted_over_frozen'):+.2f}, which was shift. "
        f"What stays lost is {loss.full('+.2f')}.",
        loss.above(0, SLIGHT_AUROC),
    )


def _stability(at: Reading) -> Judgement:
    (q, a), (q_below, a_below) = at.pair("stability_seeds"), at.pair("stability_layers")
    return (
        f"Under another seed, {q:.0f}% of Q-Anchored and {a:.0f}% of A-Anchored rows keep their "
        "pathway.",
        f"One layer lower, {q_below:.0f}% and {a_below:.0f}% have the same pathway. By chance "
        f"{at('share', Q_ANCHORED):.0f}% and {at('share', A_ANCHORED):.0f}% would.",
        all_of(q.above(75), a.above(75)),
    )


Claims = dict[str, tuple[str, Callable[[Reading], Judgement]]]
PAPER: Claims = {
    "probe_auroc": ("A linear probe tells right answers from wrong ones.", _probe),
    "knockout": ("Knockout moves Q-Anchored rows far, and A-Anchored rows little.", _knockout),
    "random_knockout": ("The exact question tokens matter more than others.", _control),
    "accuracy": ("Q-Anchored answers are more often right.", _accuracy),
    "idk": ("The model abstains less on Q-Anchored questions.", _idk),
    "popularity": ("Q-Anchored subjects are more popular.", _popularity),
    "patch_both": ("Token patching flips more Q-Anchored verdicts.", _patching),
    "answer_only": ("Dropping the question moves Q-Anchored rows more.", _answer_only),
    "saliency_answer": ("Saliency falls into two groups.", _saliency),
    "self_awareness": ("Activations show which pathway a row is on.", _awareness),
}
OURS: Claims = {
    "verdict": ("The pathway is more than the probe's own verdict.", _verdict),
    "probe_auroc": ("Knockout removes information that refitting cannot bring back.", _shift),
    "stability_seeds": ("A row keeps its pathway under another seed.", _stability),
}


def findings(
    summary: pd.DataFrame, dataset: str | None = None, position: str = DEFAULT_POSITION
) -> list[Finding]:
    """Judge every claim from one model's `summary`, on one data set or on each in turn."""
    lines = instance(summary, "summary", pd.DataFrame, "Pass study.summary.")
    if lines.empty:
        return []
    if dataset:
        lines = where(lines, dataset=one_of(dataset, "dataset", lines["dataset"].unique()))
    lines = where(lines, position=one_of(position, "position", lines["position"].dropna().unique()))
    found = []
    for name, own in lines.groupby("dataset", sort=False):
        if len(chosen := where(own, measure="chosen_layer")) != 1:
            raise AnchorlensError(
                f"The summary has {len(chosen)} chosen layers for {name}. Pass the whole summary "
                "of one run."
            )
        layer = int(chosen["layer"].iloc[0])
        found += _judge(str(name), Reading(where(own, layer=layer), layer))
    return found


def _judge(dataset: str, at: Reading) -> list[Finding]:
    sources: dict[Literal["paper", "ours"], Claims] = {"paper": PAPER, "ours": OURS}
    absent: Judgement = ("This was not measured here.", "", UNTOLD)
    measured = set(at.lines["measure"])
    found = []
    for source, claims in sources.items():
        for measure, (claim, judge) in claims.items():
            sentence, check, status = judge(at) if measure in measured else absent
            check = "Its check could not be made here." if "n/a" in check else check
            found.append(Finding(dataset, claim, sentence, check, status, measure, source))
    return found
