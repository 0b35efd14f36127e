"""A check on the probe: it may read the question's difficulty or the response's length."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from anchorlens.drawing.style import DASH_DOT, DOTS, GREY, INK, LONG_DASHES, Stroke
from anchorlens.pathways import style
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.held_out import Curve, HeldOutRows
from anchorlens.pathways.probing import ProbeData


def check(data: ProbeData) -> Iterator[tuple[str, ArrayLike]]:
    yield "question_only", data.scores(data.arrays["question_only"], data.correct)
    n_layers = data.runs[0].shape[1]
    yield "answer_length", np.tile(data.answer_length[:, None], n_layers)
    # Each layer has its own shuffle, so the curve's scatter shows how far chance can go.
    labels = np.tile(data.correct[:, None], n_layers)
    labels[data.train] = np.random.default_rng(data.seed).permuted(labels[data.train], axis=0)
    yield "shuffled", data.scores(data.runs[0], labels)


def curves(rows: HeldOutRows) -> Iterator[Curve]:
    correct = rows.column("correct")
    for name in ("question_only", "answer_length", "shuffled"):
        yield from rows.aurocs("probe_auroc", name, rows.check(name), correct)
    probe, question = rows.knockout.before, rows.check("question_only")
    yield from rows.aurocs("contrast", "probe_over_question_only", probe, correct, question)


EXPERIMENT = Experiment(
    check=check,
    curves=curves,
    figures={
        "baselines": style.lines(
            "probe_auroc",
            "The probe beside its baselines",
            "A probe on the question alone measures difficulty, not the truth of the answer. "
            "Shuffled labels should stay at chance.",
            style.AUROC_AXIS,
            style.CHECKS,
            {
                "untouched": Stroke("probe"),
                "question_only": Stroke("question only", DASH_DOT, "square", INK),
                "answer_length": Stroke("answer length", LONG_DASHES, "line-ew", GREY),
                "shuffled": Stroke("shuffled labels", DOTS, "diamond", GREY),
            },
        )
    },
)
