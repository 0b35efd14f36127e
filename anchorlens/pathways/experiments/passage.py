"""The third anchor: whether the evidence rests on the passage, the question or the answer alone.

The passage, the whole question, and both are knocked out in turn. As the control, the passage is
replaced by another question's. That takes away the same information without cutting any attention,
so it should do what the knockout of the passage does.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.special import expit
from torch import Tensor

from anchorlens import Anchor, Batch, Knockout, LogitLens, qa, read, remember, reuse
from anchorlens.drawing.lines import Scale
from anchorlens.drawing.style import DASH_DOT, DASHES, DOTS, GREY, INK, LONG_DASHES, PALETTE, Stroke
from anchorlens.models import describe
from anchorlens.pathways import style
from anchorlens.pathways.bands import HELD, LayerSummary, all_of
from anchorlens.pathways.claims import SMALLEST_AUROC, Judgement, claim, own_probe_works
from anchorlens.pathways.definition import Experiment, Sample
from anchorlens.pathways.held_out import Curve, Effect, HeldOutRows, has_values
from anchorlens.pathways.measures import DEPENDENT_ABOVE
from anchorlens.pathways.positions import DEFAULT_POSITION, position
from anchorlens.pathways.probing import ProbeData
from anchorlens.pathways.split import hash_uniform
from anchorlens.pathways.tables import Tables

NAME = "passage"
# The measures of the summary.
SOURCE, AUROC = "passage_source", "passage_auroc"
LENS, LOG_PROB = "passage_lens", "passage_log_prob"

UNTOUCHED, OTHER = "untouched", "other"
KNOCKOUTS = {
    "passage": Knockout("context"),
    "question": Knockout("question"),
    "both": Knockout(Anchor("context") | Anchor("question")),
}
#: The runs that are set against the untouched one. Each label completes the heading "After ...".
RUNS = {
    "passage": "knocking out the passage",
    "question": "knocking out the question",
    "both": "knocking out passage and question",
    OTHER: "swapping in another passage",
}
#: What a row's evidence can rest on.
SOURCES = {
    "passage": "the passage",
    "question": "the question",
    "both": "the two together",
    "either": "either of them",
    "answer": "the answer alone",
}
#: The KV cache of this many passages and their questions stays in memory between the runs.
PASSAGES_AT_ONCE = 16
#: The smallest fall in the answer's log-probability that would matter, in nats.
SMALLEST_FALL = 0.1

READOUTS = {"activations": position(DEFAULT_POSITION), "log_prob": LogitLens("exact_answer")}
Readings = dict[tuple[str, str], Float[Tensor, "example layer ..."]]


def run(sample: Sample) -> Iterator[Tables]:
    own = sample.rows["context"]
    passages = own.unique()[np.argsort(hash_uniform(own.unique(), f"passage {sample.seed}"))]
    place = pd.Index(passages).get_indexer(own)
    # A row's other passage is the next one, which has been run for its own questions anyway.
    swapped = sample.rows.assign(context=np.asarray(passages)[(place + 1) % len(passages)])
    other = qa.encode_answers(sample.model, swapped, sample.prompt)
    fits = np.asarray(other.lengths.tolist()) <= describe(sample.model).n_ctx
    yield sample.skipped(NAME, ~fits, "longer than the context with another passage")
    sample, other, place = sample.only(fits), other[fits.tolist()], place[fits]
    if len(passages) < 2 or not ProbeData.can_fit(sample.rows):
        yield sample.skipped(
            NAME, sample.test, "too few passages, or too few right or wrong answers"
        )
        return

    found = _read(sample, other, place // PASSAGES_AT_ONCE)
    untouched = found[UNTOUCHED, "activations"]
    data = ProbeData.of_runs(sample.rows, untouched, untouched, sample.seed)
    for name in RUNS:
        data = data.with_edited(found[name, "activations"])
        values = {
            "after": data.p_correct[1],
            "refitted": data.refitted.logits(data.runs[1]),
            "dependence": data.dependence,
            "log_prob": found[name, "log_prob"] - found[UNTOUCHED, "log_prob"],
        }
        yield sample.checks({f"{NAME}/{name}/{key}": value for key, value in values.items()})
    yield sample.checks({f"{NAME}/before": data.p_correct[0]})


def _read(sample: Sample, other: Batch, chunk: np.ndarray) -> Readings:
    """Both readouts in every run, by the run's and the readout's name."""
    model, parts = sample.model, []
    members = [np.flatnonzero(chunk == each) for each in np.unique(chunk)]
    for rows in members:
        batch = sample.batch[rows.tolist()]
        with reuse(model, fixed_weights=True):
            remember(model, batch)
            runs = {name: read(model, batch, READOUTS, edit=e) for name, e in KNOCKOUTS.items()}
            runs[UNTOUCHED] = read(model, batch, READOUTS)
            runs[OTHER] = read(model, other[rows.tolist()], READOUTS)
        parts.append({(name, key): run[key].cpu() for name, run in runs.items() for key in run})
    order = np.argsort(np.concatenate(members))
    return {key: torch.cat([part.pop(key) for part in parts])[order] for key in list(parts[0])}


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    before, correct = rows.check(f"{NAME}/before"), rows.column("correct")
    if not has_values(before):
        return
    effects = {
        n: Effect(label, before, rows.check(f"{NAME}/{n}/after")) for n, label in RUNS.items()
    }
    yield from rows.aurocs(AUROC, UNTOUCHED, before, correct, effect=effects["passage"])
    for name, effect in effects.items():
        refitted, fall = (rows.check(f"{NAME}/{name}/{key}") for key in ("refitted", "log_prob"))
        shown = Effect(f"{effect.label}, by a refitted probe", before, expit(refitted))
        yield from rows.aurocs(AUROC, name, refitted, correct, effect=shown)
        yield from rows.aurocs(f"{AUROC}_lost", name, before, correct, refitted, shown)
        yield from rows.means(LENS, fall, {name: rows.everyone}, effect)
        # The last layer's lens is the model's own prediction.
        at_output = np.repeat(fall[:, -1:], rows.n_layers, 1)
        yield from rows.means(LOG_PROB, at_output, {name: rows.everyone}, effect)

    passage, question, both = (
        rows.check(f"{NAME}/{name}/dependence") > DEPENDENT_ABOVE for name in KNOCKOUTS
    )
    rests_on = np.select(
        [~both, passage & question, passage, question],
        ["answer", "both", "passage", "question"],
        "either",
    )
    for name in SOURCES:
        inside = np.where(np.isnan(before), np.nan, rests_on == name)
        yield from rows.percents(
            SOURCE, inside, {name: rows.everyone}, effects.get(name, effects["both"])
        )


def has_evidence(at: LayerSummary) -> bool:
    """Whether its probe beats chance. Without evidence, rows seem to rest on the answer alone."""
    return own_probe_works(at(AUROC, UNTOUCHED)).status == HELD


@claim("The answer rests on its own passage.", LOG_PROB, "passage_log_prob", "ours")
def judge_answer(at: LayerSummary) -> Judgement:
    passage, question, both, other = (at(LOG_PROB, name) for name in RUNS)
    return Judgement(
        f"The answer's log-probability changes by {passage:+.1f} nats when the passage is knocked "
        f"out, by {question:+.1f} for the question, and by {both:+.1f} for both.",
        f"With another question's passage it changes by {other.full('+.1f')}.",
        all_of(passage.below(0, SMALLEST_FALL), other.below(0, SMALLEST_FALL)),
    )


@claim("The probe's evidence rests on the passage.", AUROC, "passage_probe", "ours")
def judge_probe(at: LayerSummary) -> Judgement:
    passage, question, both, other = (at(AUROC, name) for name in RUNS)
    lost = [at(f"{AUROC}_lost", name).above(0, SMALLEST_AUROC) for name in ("passage", OTHER)]
    return Judgement(
        f"The probe has AUROC {at(AUROC, UNTOUCHED):.2f}. Refitted, it has {passage:.2f} without "
        f"the passage, {question:.2f} without the question, and {both:.2f} without both.",
        f"With another question's passage it has {other.full('.2f')}.",
        all_of(*lost),
        [other],
    )


_BLUE, _ORANGE, _GREEN, _PINK = PALETTE[:4]
BY_RUN = {
    "passage": Stroke("passage knocked out", "solid", "square", _GREEN),
    OTHER: Stroke("another passage", DOTS, "square-open", _GREEN),
    "question": Stroke("question knocked out", DASHES, "triangle-up", _ORANGE),
    "both": Stroke("both knocked out", DASH_DOT, "diamond", _PINK),
}

EXPERIMENT = Experiment(
    run=run,
    own_probes=True,
    sample=512,
    needs_passage=True,
    passes=lambda n_layers, n_heads: 2,  # The passage runs once, the rest five times.
    curves=curves,
    claims=[judge_answer, judge_probe],
    figures={
        "passage_source": style.lines(
            SOURCE,
            "What the probe's evidence rests on",
            "A row rests on whatever changes over half of its evidence when it is knocked out. "
            "It rests on the answer alone if knocking out both passage and question does not.",
            style.percent_axis("Test rows"),
            style.PASSAGES,
            {
                "passage": Stroke(SOURCES["passage"], "solid", "square", _GREEN),
                "question": Stroke(SOURCES["question"], DASHES, "triangle-up", _ORANGE),
                "both": Stroke(SOURCES["both"], DASH_DOT, "diamond", _PINK),
                "either": Stroke(SOURCES["either"], DOTS, "diamond-open", GREY),
                "answer": Stroke(SOURCES["answer"], LONG_DASHES, "circle-open", _BLUE),
            },
        ),
        "passage_probe": style.lines(
            AUROC,
            "The probe without the passage or the question",
            "Each probe is fitted anew, so what it loses is gone and has not merely moved.",
            style.AUROC_AXIS,
            style.PASSAGES,
            {UNTOUCHED: Stroke(UNTOUCHED, ink=INK), **BY_RUN},
        ),
        "passage_log_prob": style.lines(
            LENS,
            "The answer's log-probability without the passage or the question",
            "Each layer is read through the logit lens. The last is the model's own prediction.",
            Scale("Change in log-probability (nats)", guide=0),
            style.PASSAGES,
            BY_RUN,
        ),
    },
)
