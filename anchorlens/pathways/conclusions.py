"""A run's findings in three or four plain sentences."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import median

import pandas as pd

from anchorlens.pathways.bands import EXPLAINED, FAILED, HELD, INCONCLUSIVE, LayerSummary
from anchorlens.pathways.claims import Finding, probe_beats_chance
from anchorlens.pathways.experiments import controls, knockout, passage, verdict
from anchorlens.pathways.measures import Q_ANCHORED
from anchorlens.pathways.positions import DEFAULT_POSITION
from anchorlens.pathways.registry import SAMPLED
from anchorlens.pathways.summary import chosen_layers, findings

Summaries = Mapping[str, LayerSummary]
#: A sentence names this many claims of one status, and only counts more.
MOST_NAMED = 3


def conclusion(
    summary: pd.DataFrame, position: str = DEFAULT_POSITION, *, datasets: Iterable[str] = ()
) -> list[str]:
    """Say what a run found, from its `findings`.

    Args:
        summary: One model's whole summary, such as `study.summary`.
        position: The probe position.
        datasets: The names of the run's data sets. The summary lacks those that have no probe.

    Returns:
        Three or four sentences: whether the model shows the two pathways, which claims survive
        their checks, how much depends on the question, and what would settle the rest.

    Raises:
        AnchorlensError: As `findings` does.

    Example:
        >>> sentences = al.pathways.conclusion(al.load_study("runs/example").summary)
        >>> len(sentences) in (3, 4), "probe" in sentences[0]
        (True, True)
    """
    summaries = chosen_layers(summary, position)
    if not _aurocs(summaries):
        untested = "The test rows are all right or all wrong, so no probe could be tested."
        return [
            untested if summaries else "No probe could be fitted.",
            "So nothing can be said about pathways.",
            "A study needs enough questions to give both right and wrong answers.",
        ]
    probed = {name: at for name, at in summaries.items() if probe_beats_chance(at).status == HELD}
    found = [finding for finding in findings(summary, position=position) if finding.measured]
    if probed:
        judged = [finding for finding in found if finding.dataset in probed]
        names = dict.fromkeys([*summaries, *datasets])
        sentences = [_pathways(names, probed), _survivors(judged), _dependence(probed)]
    else:
        sentences = [
            f"A probe is not shown to tell this model's right answers from its wrong ones better "
            f"than chance (AUROC {_aurocs(summaries)}).",
            "So the study cannot say whether the model has two pathways, and no claim holds.",
        ]
    return [*filter(None, sentences), _what_would_settle(found, summaries)]


def _pathways(datasets: Iterable[str], probed: Summaries) -> str:
    others = _listed(name for name in datasets if name not in probed)
    unshown = f", though this is not shown on {others}" if others else ""
    where = f" on {_listed(probed)}" if others else ""
    flips = _range((at("share", Q_ANCHORED).value for at in probed.values()), ".0f")
    shown = [name for name, at in probed.items() if knockout.judge.finding(name, at).status == HELD]
    mere = [name for name, at in probed.items() if verdict.beyond_verdict(at).status == FAILED]
    failed = all(knockout.judge.finding(*item).status == FAILED for item in probed.items())

    if shown:
        outcome = f"so the model shows the paper's two pathways{_on(shown, probed)}"
        if mere:
            outcome += f", while{_on(mere, probed)} the flips mostly follow the first verdict"
    elif mere:
        outcome = (
            f"but{_on(mere, probed)} the flips mostly follow the probe's first verdict, and do not "
            "show two pathways"
        )
    elif failed:
        outcome = "but not in the pattern of the paper's two pathways"
    else:
        outcome = "which does not settle whether the model has the paper's two pathways"
    return (
        f"A probe tells this model's right answers from its wrong ones{where} (AUROC "
        f"{_aurocs(probed)}{unshown}), and hiding the question's key words flips {flips}% of its "
        f"verdicts, {outcome}."
    )


def _survivors(found: Sequence[Finding]) -> str:
    papers = [finding for finding in found if finding.source == "paper"]
    datasets = len({finding.dataset for finding in papers})
    phrases = {
        HELD: ("survives its check", "survive their checks"),
        EXPLAINED: ("is explained away", "are explained away"),
        FAILED: ("fails", "fail"),
        INCONCLUSIVE: ("is inconclusive", "are inconclusive"),
    }
    parts = []
    for status, (one, several) in phrases.items():
        topics = [finding.topic for finding in papers if finding.status == status]
        if topics:
            few = len(set(topics)) <= MOST_NAMED and status != INCONCLUSIVE
            counted = (f"{topic} on {n}" for topic, n in Counter(topics).items())
            names = f" ({_listed(counted if datasets > 1 else topics)})" if few else ""
            parts.append(f"{len(topics)} {one if len(topics) == 1 else several}{names}")
        elif status == HELD:
            parts.append(f"none {one}")
    total = f"{len(papers)} claims of the paper that were tested"
    if datasets > 1:
        total = f"{len(papers)} tests of the paper's claims on {datasets} data sets"
    return f"Of the {total}, {_listed(parts)}."


def _dependence(probed: Summaries) -> str | None:
    def percent(names: Iterable[str], measure: str, series: str) -> str:
        return _range((probed[name](measure, series).value for name in names), ".0f")

    if passages := [name for name, at in probed.items() if passage.has_evidence(at)]:
        shares = (
            f"{words} for {percent(passages, passage.SOURCE, name)}%"
            for name, words in passage.SOURCES.items()
        )
        return (
            f"The probe's evidence rests on {_listed(shares)} of the answers that have a "
            f"passage{_on(passages, probed)}."
        )
    if not (share := percent(probed, "dependence_share", "all")):
        return None
    sentence = (
        f"By a measure that does not follow the verdict, {share}% of answers depend on the question"
    )
    if known := [name for name, at in probed.items() if controls.has_known_answer(at)]:
        ours = percent(known, controls.SWAPPED, controls.DEPENDENCE)
        flip = percent(known, controls.SWAPPED, controls.FLIP)
        sentence += (
            f"; on a control where all of them do, it finds {ours}% and the flip finds "
            f"{flip}%{_on(known, probed)}"
        )
    return f"{sentence}."


def _what_would_settle(found: Sequence[Finding], summaries: Summaries) -> str:
    unsettled = [finding for finding in found if finding.status == INCONCLUSIVE]
    if not unsettled:
        return "Every claim that was tested is settled, so more rows are not needed."
    if not (growths := [finding.growth for finding in unsettled if finding.growth]):
        return (
            "More rows like these are not likely to settle the rest, so try another model or other "
            "questions."
        )
    growth = math.ceil(median(growths))
    rows = _range((at("chosen_layer", "probe").n for at in summaries.values()), ",.0f")
    settled = [finding.claim for finding in unsettled if (finding.growth or math.inf) <= growth]
    which = f"{len(settled)} of the {len(unsettled)} open claims and checks"
    if len(settled) == len(unsettled):
        which = "the rest"
    capped = [
        n for n, e in SAMPLED.items() if e.sample and any(c.text in settled for c in e.claims)
    ]
    if capped:
        which += f", if the sample of {_listed(capped).replace('_', ' ')} grows too"
    return (
        f"About {growth} times as many rows (there are {rows} test rows now) would probably settle "
        f"{which}."
    )


def _aurocs(summaries: Summaries) -> str:
    values = (at("probe_auroc", "untouched").value for at in summaries.values())
    return _range(values, ".2f")


def _on(names: Collection[str], probed: Summaries) -> str:
    """Names the data sets that a statement is about, unless it is about all."""
    return "" if len(names) == len(probed) else f" on {_listed(names)}"


def _range(values: Iterable[float], spec: str) -> str:
    """The one value, or the least and the greatest. Empty if none is known."""
    known = sorted(filter(math.isfinite, values))
    return " to ".join(dict.fromkeys(format(value, spec) for value in known[:1] + known[-1:]))


def _listed(items: Iterable[str]) -> str:
    *others, last = [*items] or [""]
    return f"{', '.join(others)} and {last}" if others else last
