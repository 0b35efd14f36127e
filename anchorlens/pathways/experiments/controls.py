"""Controls with a known answer, built from the run's own right answers.

Each right answer gets two wrong copies. A *swapped* one is the right answer to another question,
so only the question can show that it is wrong: every row depends on the question. A *made-up* one
is an invented word, which shows by itself that it is wrong: no row does.
Each set has its own probes.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from scipy.special import expit

from anchorlens import Batch, qa, read, stats
from anchorlens.drawing.style import DASH_DOT, DOTS, Stroke
from anchorlens.models import describe
from anchorlens.pathways import style
from anchorlens.pathways.bands import HELD, INCONCLUSIVE, Band, Decision, LayerSummary, all_of
from anchorlens.pathways.claims import Judgement, claim, own_probe_works, waiting_for
from anchorlens.pathways.definition import Experiment, Sample
from anchorlens.pathways.experiments.knockout import knockout
from anchorlens.pathways.held_out import (
    Curve,
    Effect,
    Estimator,
    HeldOutRows,
    has_values,
    in_percent,
)
from anchorlens.pathways.measures import DEPENDENT_ABOVE
from anchorlens.pathways.positions import DEFAULT_POSITION, position
from anchorlens.pathways.probing import ProbeData
from anchorlens.pathways.split import hash_uniform
from anchorlens.pathways.tables import Grid, Tables
from anchorlens.pathways.wrong_answers import exact_answer, made_up_answers, swapped_answers

NAME = "controls"
# The measures of the summary, and the names under which the sets are stored.
SWAPPED, MADE_UP, MIXED = "control_swapped", "control_made_up", "control_mixed"
FLIP, DEPENDENCE = "flip", "dependence"
COPIES = ("right", "wrong")
#: A measure passes if it finds over this percentage of the swapped rows, and under the rest of 100
#: of the made-up ones.
PASSES_ABOVE = 75
#: With their copies these are about a shard, so this stage needs no more memory than the others.
ROWS_AT_ONCE = 40

Copies = Float[torch.Tensor, "copy example layer d_model"]


def run(sample: Sample) -> Iterator[Tables]:
    records = sample.rows.to_dict("records")
    answers = pd.DataFrame(
        {
            "right": map(exact_answer, records),
            SWAPPED: swapped_answers(records, sample.seed),
            MADE_UP: made_up_answers(records, sample.seed),
        }
    )
    paired = answers[SWAPPED].notna().to_numpy()
    yield sample.skipped(NAME, ~paired, "no other right answer to swap with")
    if not paired.any():
        return
    sample, answers = sample.only(paired), answers[paired]
    copies = pd.concat(_answered(sample.rows, answers[name].tolist()) for name in answers)
    batch = qa.encode_answers(sample.model, copies, sample.prompt)
    lengths = np.asarray(batch.lengths.tolist()).reshape(3, -1)
    fits = lengths.max(0) <= describe(sample.model).n_ctx
    yield sample.skipped(NAME, ~fits, "longer than the context with another answer")
    sample, batch = sample.only(fits), batch[np.tile(fits, 3).tolist()]
    if not ProbeData.can_fit(_with_copies(sample.rows)):
        yield sample.skipped(NAME, sample.test, "too few right answers to fit a probe")
        return

    runs = [_read_copies(reader, sample, batch) for reader in (read, knockout)]
    every = np.ones(len(sample.rows), bool)
    for name, swapped in ((SWAPPED, every), (MADE_UP, ~every)):
        data = _probe_data(sample, runs, swapped)
        (before, after), refitted = data.p_correct, data.refitted.logits(data.runs[1]).numpy()
        found = {
            "before": before,
            "after": after,
            "refitted": refitted,
            DEPENDENCE: data.dependence,
        }
        for key, values in found.items():
            halves = zip(COPIES, np.split(values, 2), strict=True)
            yield sample.checks({f"{name}/{copy}/{key}": half for copy, half in halves})

    swapped = hash_uniform(sample.rows["id"], f"mixed {sample.seed}") < 0.5
    of_wrong = np.split(_probe_data(sample, runs, swapped).dependence, 2)[1]
    kinds = {SWAPPED: swapped, MADE_UP: ~swapped}
    yield sample.checks(
        {f"{MIXED}/{name}": np.where(own[:, None], of_wrong, np.nan) for name, own in kinds.items()}
    )


def _read_copies(reader: Callable[..., torch.Tensor], sample: Sample, batch: Batch) -> Copies:
    """Read a batch of three copies of each row. The copies run together, to share the question."""
    chunks = torch.arange(len(batch)).view(3, -1).split(ROWS_AT_ONCE, 1)
    readout = position(DEFAULT_POSITION)
    parts = [reader(sample.model, batch[rows.flatten().tolist()], readout) for rows in chunks]
    return torch.cat([part.unflatten(0, (3, -1)) for part in parts], 1)


def _answered(rows: pd.DataFrame, answers: list[str]) -> pd.DataFrame:
    """The rows with bare answers, so that the words around them cannot give a copy away."""
    spans = [[0, len(answer)] for answer in answers]
    return rows.assign(response=answers, answer_span=spans, response_tokens=None)


def _with_copies(rows: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([rows, rows.assign(correct=False)], ignore_index=True)


def _probe_data(
    sample: Sample, runs: Sequence[Copies], swapped: Bool[np.ndarray, " example"]
) -> ProbeData:
    """The right answers, and then a wrong copy of each: `swapped`, or else made up."""
    wrong = np.where(swapped, 1, 2), np.arange(len(swapped))
    untouched, knocked_out = (torch.cat([run[0], run[wrong]]) for run in runs)
    return ProbeData.of_runs(_with_copies(sample.rows), untouched, knocked_out, sample.seed)


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    for name, kind in ((SWAPPED, "swapped"), (MADE_UP, "made-up")):
        yield from _curves_of_set(rows, name, kind)
    swapped, made_up = (rows.check(f"{MIXED}/{name}") for name in (SWAPPED, MADE_UP))
    yield from rows.aurocs(MIXED, DEPENDENCE, np.fmax(swapped, made_up), ~np.isnan(swapped))


def _curves_of_set(rows: HeldOutRows, name: str, kind: str) -> Iterator[Curve]:
    """A point is taken over both copies of its rows. Its list shows the wrong ones."""
    before, after, refitted, lost = (
        np.concatenate([rows.check(f"{name}/{copy}/{key}") for copy in COPIES])
        for key in ("before", "after", "refitted", DEPENDENCE)
    )
    if not has_values(before):
        return
    n, label = len(rows.examples), f"knockout, with a {kind} answer"
    subjects, is_right, known = np.tile(rows.subjects, 2), np.arange(2 * n) < n, ~np.isnan(before)

    def curve(
        measure: str, series: str, estimator: Estimator, *values: Grid, shown: Grid = after
    ) -> Curve:
        def estimate() -> stats.Interval:
            return estimator(*values, subjects, rows.seed)._replace(n=known[n:].sum(0))

        return rows.curve(
            measure, series, estimate, known[n:], Effect(label, before[n:], shown[n:])
        )

    percent = in_percent(stats.bootstrap_share)
    yield curve(name, FLIP, percent, Effect(label, before, after).flips)
    yield curve(name, DEPENDENCE, percent, np.where(known, lost > DEPENDENT_ABOVE, np.nan))
    yield curve(f"{name}_auroc", "untouched", stats.bootstrap_auroc, before, is_right)
    yield curve(
        f"{name}_auroc",
        "refitted",
        stats.bootstrap_auroc,
        refitted,
        is_right,
        shown=expit(refitted),
    )


def has_known_answer(at: LayerSummary) -> bool:
    """Whether the truth is as the controls assume: 100% of one set, and 0% of the other."""
    return _probes_work(at).status == HELD and not _leaks(at)


def _probes_work(at: LayerSummary) -> Decision:
    return all_of(*(own_probe_works(at(f"{n}_auroc", "untouched")) for n in (SWAPPED, MADE_UP)))


def _leaks(at: LayerSummary) -> bool:
    """Whether the knockout leaves so much evidence on the swapped set that no measure could pass.

    A passage or a list of options can expose a swapped answer without the question's key words.
    """
    untouched, refitted = (at(f"{SWAPPED}_auroc", name) for name in ("untouched", "refitted"))
    allowed = (1 - PASSES_ABOVE / 100) * (untouched.value - 0.5)
    return refitted.unwidened.above(0.5 + allowed).status == HELD


def _judge(at: LayerSummary, series: str, sentence: str, check: str, *quoted: Band) -> Judgement:
    """Judge one measure, as far as the controls can."""
    finds = at(SWAPPED, series).above(PASSES_ABOVE)
    spares = at(MADE_UP, series).below(100 - PASSES_ABOVE)
    if (works := _probes_work(at)).status != HELD:
        check = "The controls' own probes do not both beat chance here, so the truth is not known."
        return Judgement(sentence, check, waiting_for(works, all_of(finds, spares)))
    if finds.status != HELD and _leaks(at):
        check = (
            f"A probe refitted under knockout still has AUROC "
            f"{at(f'{SWAPPED}_auroc', 'refitted'):.2f} on the swapped set, so more than the "
            "question's key words exposes those answers, and the truth is not known."
        )
        return Judgement(sentence, check, all_of(Decision(INCONCLUSIVE), spares))
    return Judgement(sentence, check, all_of(finds, spares), quoted)


@claim("The paper's flip finds the rows that depend on the question.", SWAPPED, NAME, "ours")
def judge_flip(at: LayerSummary) -> Judgement:
    swapped, made_up = at(SWAPPED, FLIP), at(MADE_UP, FLIP)
    untouched, refitted = (at(f"{SWAPPED}_auroc", name) for name in ("untouched", "refitted"))
    return _judge(
        at,
        FLIP,
        f"It finds {swapped:.0f}% of the swapped rows, which should all depend on the question, "
        f"and {made_up:.0f}% of the made-up ones, which should not.",
        f"On the swapped set the probe has AUROC {untouched:.2f}, and one refitted under knockout "
        f"{refitted:.2f}. With no evidence left, a verdict flips about half of the time.",
        untouched,
        refitted,
    )


@claim("Our measure finds the rows that depend on the question.", SWAPPED, NAME, "ours")
def judge_dependence(at: LayerSummary) -> Judgement:
    swapped, made_up, mixed = (at(name, DEPENDENCE) for name in (SWAPPED, MADE_UP, MIXED))
    return _judge(
        at,
        DEPENDENCE,
        f"It finds {swapped:.0f}% of the swapped rows and {made_up:.0f}% of the made-up ones.",
        "In one set that mixes the two kinds of wrong answer, it tells them apart with AUROC "
        f"{mixed.full('.2f')}.",
        mixed,
    )


EXPERIMENT = Experiment(
    run=run,
    own_probes=True,
    sample=384,
    right_only=True,
    passes=lambda n_layers, n_heads: 3,  # Two passes over three copies, which share a question.
    curves=curves,
    claims=[judge_flip, judge_dependence],
    figures={
        NAME: style.lines(
            {SWAPPED: "Swapped: the truth is 100%", MADE_UP: "Made up: the truth is 0%"},
            "Controls with a known answer",
            "Right answers are set beside wrong copies. A swapped answer is right for another "
            "question, so only the question can expose it. A made-up word exposes itself.",
            style.percent_axis("Q-Anchored"),
            style.DEPENDENCE,
            {
                DEPENDENCE: Stroke("half the evidence changes"),
                FLIP: Stroke("verdict flips (the paper's)", DOTS, "diamond-open"),
            },
        ),
        "control_probes": style.lines(
            {f"{SWAPPED}_auroc": "Swapped", f"{MADE_UP}_auroc": "Made up"},
            "The probes of the controls",
            "A control says something only at layers where its probe works. If the refitted probe "
            "beats chance on the swapped set, the knockout has left part of the question visible.",
            style.AUROC_AXIS,
            style.DEPENDENCE,
            {
                "untouched": Stroke("untouched"),
                "refitted": Stroke("knockout, refitted", DASH_DOT, "square-open"),
            },
        ),
    },
)
