"""Benchmarks in probes and scoring, and timings of work that has no peer."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

import anchorlens as al
from anchorlens import pathways, qa, stats
from anchorlens.probes.fit import TOLERANCE
from anchorlens.probes.folds import assign_folds
from anchorlens.probes.training import STRENGTHS
from benchmarks.bench import Bench
from benchmarks.by_hand import fits, generation
from benchmarks.table import Benchmark, uncompared

# These need right answers as well as wrong ones, which small models give on the built-in questions.
GRADED = qa.DEFAULT_SOURCE


def probes(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    answers = qa.answer(bench.model, qa.load(GRADED, limit=rows or 500, seed=bench.seed))
    values = al.read(bench.model, answers.batch, pathways.POSITIONS[pathways.DEFAULT_POSITION])
    labels = answers.table.correct[answers.table.excluded.isna()].to_numpy(bool)
    width, fold = values.shape[-1], assign_folds(labels, np.arange(len(labels)))
    grid = [width * strength for strength in STRENGTHS]

    def ours(l2: list[float], tolerance: float) -> np.ndarray:
        return al.fit_probes(values, labels, l2=l2, tolerance=tolerance)(values).numpy()

    # Strengths that lose are only solved to ten times the tolerance. One line allows for that.
    for work, l2, folds, tolerance in (
        ("probes", grid, fold, TOLERANCE),
        ("probes, ours at a tenth of the tolerance", grid, fold, TOLERANCE / 10),
        ("probes, one strength and no folds", [width / 4], None, TOLERANCE),
    ):
        peer = partial(fits.probes, values.numpy(), labels, l2, folds)
        peer()  # Starts its workers.
        forms = [peer, partial(peer, parallel=False)]
        yield Benchmark(work, len(labels), partial(ours, l2, tolerance), {"sklearn": forms})


def score(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    """Answering and scoring, beside answering alone."""
    # The cost of scoring does not depend on how many rows the detector was fitted on.
    detector = al.Detector.fit(bench.model, qa.load(GRADED, limit=96), built_in=0)
    questions, prompt = list(bench.questions(rows or 64).question), detector.prompt
    prompts = al.encode(bench.model, list(map(al.Example, questions)), template=prompt.template)
    ends = generation.line_ends(bench.model.tokenizer)
    forms = generation.forms(bench.module, prompts, prompt.max_new_tokens, ends)
    ours = uncompared(partial(detector.score, bench.model, questions))
    yield Benchmark("score, beside generate alone", len(questions), ours, {"transformers": forms})


def spans(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    table = qa.answer(bench.model, bench.questions(rows or 256)).table
    table = table[table.excluded.isna()]
    questions, responses = list(table.question), list(table.response)
    yield Benchmark("question spans", len(table), partial(qa.question_spans, questions))
    yield Benchmark("answer spans", len(table), partial(qa.answer_spans, questions, responses))


def bootstrap(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    rng, rows = np.random.default_rng(bench.seed), rows or 2000
    values, labels = rng.random((rows, bench.model.cfg.n_layers)), rng.random(rows) < 0.3
    yield Benchmark("bootstrap of a mean by layer", rows, partial(stats.bootstrap_mean, values))
    auroc = partial(stats.bootstrap_auroc, values, labels)
    yield Benchmark("bootstrap of an AUROC by layer", rows, auroc)


def startup(bench: Bench, rows: int | None) -> Iterator[Benchmark]:
    command = [sys.executable, "-m", "anchorlens", "--help"]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    yield Benchmark("anchorlens --help", 0, run)


BENCHMARKS = {work.__name__: work for work in (probes, score, spans, bootstrap, startup)}
