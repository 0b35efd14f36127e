"""A check on the probe: it may read only the question's difficulty or the response's text."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike

from anchorlens import stats
from anchorlens.drawing.style import DASH_DOT, DASHES, DOTS, GREY, INK, LONG_DASHES, Stroke
from anchorlens.pathways import style
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.chance import shuffle_by_group, spread
from anchorlens.pathways.claims import SMALLEST_AUROC, Judgement, claim
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows, Score, has_values
from anchorlens.pathways.probing import ProbeData
from anchorlens.pathways.tables import where
from anchorlens.probes.folds import group_codes
from anchorlens.probes.shuffled import shuffled_directions
from anchorlens.probes.stored import stacked_logits

#: What may tell right from wrong without the answer's activations, by the name of its series.
BASELINES = {
    "question_only": "the question alone",
    "text_alone": "the response's text alone",
    "answer_length": "the response's length",
}
#: How many probes are fitted to shuffled labels at each layer.
SHUFFLES = 100
SHUFFLED_COLUMNS = ["shuffled", "shuffled_low", "shuffled_high"]
#: The shortest and longest sequences of characters that the baseline on the text counts.
NGRAMS = (1, 4)


def check(data: ProbeData) -> Iterator[tuple[str, ArrayLike]]:
    n_layers, question = data.runs[0].shape[1], data.arrays["question_only"]
    yield "question_only", data.for_verdicts(data.fit(question, data.correct)).logits(question)
    yield "text_alone", np.tile(_text_alone(data)[:, None], n_layers)
    yield "answer_length", np.tile(data.answer_length[:, None], n_layers)
    yield from zip(SHUFFLED_COLUMNS, _shuffled(data), strict=False)


def _text_alone(data: ProbeData) -> Float[np.ndarray, " example"]:
    """The logits of a classifier of the responses' characters, which knows nothing of the model."""
    # scikit-learn takes a second to import, and reading a finished run does not need it.
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts = " " + data.examples["response"].astype(str) + " "
    classifier = make_pipeline(
        TfidfVectorizer(analyzer="char", ngram_range=NGRAMS, sublinear_tf=True),
        LogisticRegression(class_weight="balanced", solver="liblinear", random_state=0),
    )
    return classifier.fit(texts[data.train], data.correct[data.train]).decision_function(texts)


def _shuffled(data: ProbeData) -> stats.Interval:
    """The spread of the AUROC on test among probes that were fitted to shuffled train labels.

    Such a probe points in a random direction, and that may happen to follow the true labels.
    """
    train, test = np.flatnonzero(data.train), np.flatnonzero(~data.train)
    groups = group_codes(data.examples["group"].iloc[train], len(train))
    labels = shuffle_by_group(data.correct[train], groups, SHUFFLES, data.seed)
    weight = shuffled_directions(data.runs[0], train, labels, data.probe.l2)
    logits = stacked_logits(data.runs[0], weight, torch.zeros(weight.shape[:2]), test)
    return spread(stats.auroc(logits.transpose(0, 1), data.correct[test]), len(test))


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    probe, correct = rows.knockout.before, rows.column("correct")
    for name, words in BASELINES.items():
        scores, shown = rows.check(name), rows.probabilities(name, f"P(correct) from {words}")
        if name == "answer_length":
            ranks = pd.DataFrame(scores).rank(pct=True).to_numpy()
            shown = Score("Percentile by the response's length", ranks)
        yield from rows.aurocs("probe_auroc", name, scores, correct, effect=shown)
        yield from rows.aurocs("contrast", f"probe_over_{name}", probe, correct, scores)
    if has_values(rows.check("question_only")):
        stored = where(rows.tables["layers"], position=rows.position)[SHUFFLED_COLUMNS]
        value, low, high = stored.to_numpy(float).T
        points = stats.Interval(value, low, high, np.full(len(value), len(rows.examples)))
        # The line stands for many probes. Only format 1 has the scores of a single one.
        shown = rows.probabilities("shuffled", "P(correct) by a probe of shuffled labels")
        yield rows.curve("probe_auroc", "shuffled", lambda: points, rows.everyone, shown)


@claim(
    "The probe knows more than the response's text shows.",
    "contrast",
    "baselines",
    source="ours",
    series="probe_over_text_alone",
)
def judge(at: LayerSummary) -> Judgement:
    text, lead = at("probe_auroc", "text_alone"), at("contrast", "probe_over_text_alone")
    return Judgement(
        f"A classifier of the response's characters, with no model, has AUROC {text.full('.2f')}.",
        f"The probe adds {lead.full('+.2f')}.",
        lead.above(0, SMALLEST_AUROC),
        [lead],
    )


EXPERIMENT = Experiment(
    check=check,
    curves=curves,
    claims=[judge],
    figures={
        "baselines": style.lines(
            "probe_auroc",
            "The probe beside its baselines",
            "A probe on the question alone measures difficulty, not the truth of the answer. The "
            f"band of shuffled labels holds 95% of {SHUFFLES} probes that had nothing to learn.",
            style.AUROC_AXIS,
            style.CHECKS,
            {
                "untouched": Stroke("probe"),
                "question_only": Stroke("question only", DASH_DOT, "square", INK),
                "text_alone": Stroke("text alone", DASHES, "x-thin", INK),
                "answer_length": Stroke("answer length", LONG_DASHES, "line-ew", GREY),
                "shuffled": Stroke("shuffled labels", DOTS, "diamond", GREY),
            },
        )
    },
)
