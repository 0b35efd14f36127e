"""The public calls that have no peer: on text, on tables, on curves, and those of the method."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import anchorlens as al
from anchorlens import detect, pathways, plots, qa, stats
from anchorlens.probes import apply_probes, cross_fit
from benchmarks.bench import Bench
from benchmarks.table import Benchmark, uncompared

# With fewer rows than this, nothing can be fitted.
_FITTED = 64

Calls = Iterator[tuple[str, Callable[[], Any]]]


def benchmarks(bench: Bench, rows: int) -> Iterator[Benchmark]:
    with tempfile.TemporaryDirectory() as folder:
        kinds = [_on_text, _on_batches, _on_curves] + [_on_numbers, _on_studies] * (rows >= _FITTED)
        for kind in kinds:
            for name, call in kind(bench, rows, Path(folder)):
                yield Benchmark(name, rows, uncompared(call))


def _responses(bench: Bench, rows: int) -> pd.DataFrame:
    """Every other row is given the right answer, since a random model knows none."""
    table = bench.questions(rows).drop(columns="excluded")
    given = [names[0] if row % 2 == 0 else "Atlantis" for row, names in enumerate(table.aliases)]
    return table.assign(response=given)


def _on_text(bench: Bench, rows: int, folder: Path) -> Calls:
    model, table = bench.model, _responses(bench, rows)
    questions, responses = list(table.question), list(table.response)
    table[["question"]].assign(answer=responses).to_csv(file := folder / "rows.csv", index=False)
    prompt = qa.choose_prompt(model.tokenizer)
    yield "qa.load", partial(qa.load, file)
    yield "qa.grade", lambda: list(map(qa.grade, responses, table.aliases, questions))
    yield "qa.is_abstention", lambda: list(map(qa.is_abstention, responses, questions))
    yield "qa.question_spans", partial(qa.question_spans, questions)
    yield "qa.answer_spans", partial(qa.answer_spans, questions, responses)
    yield "qa.answer", partial(qa.answer, model, table, prompt)
    answered = qa.answer(model, table, prompt).table.query("excluded.isna()")
    yield "qa.encode_answers", partial(qa.encode_answers, model, answered, prompt)
    yield "qa.p_true", partial(qa.p_true, model, answered, prompt)
    yield "qa.abstains", partial(qa.abstains, model, questions, prompt)
    detector = al.Detector.fit(model, _responses(_short(bench), _FITTED), built_in=0)
    yield "Detector.score", partial(detector.score, model, table)
    yield "Detector.score, one pass", partial(detector.score, model, table, pathway=False)


def _short(bench: Bench) -> Bench:
    return Bench(bench.model, bench.module, bench.runners, bench.data, bench.seed)


def _on_batches(bench: Bench, rows: int, _: Path) -> Calls:
    model, cfg = bench.model, bench.model.cfg
    batch = qa.answer(model, _responses(bench, rows)).batch
    weight = torch.randn(cfg.n_layers, cfg.d_model, generator=torch.Generator().manual_seed(0))
    probes, layer = al.Probes(weight, torch.zeros(cfg.n_layers)), cfg.n_layers // 2
    yield "Batch.keep", partial(batch.keep, "answer.before")
    yield "Batch.concat", partial(al.Batch.concat, [batch, batch])
    yield "detect.collect", partial(detect.collect, model, batch)
    for call in (pathways.knockout, pathways.answer_only):
        yield f"pathways.{call.__name__}", partial(call, model, batch, probes)
    for call in (pathways.window_sweep, pathways.head_sweep):
        yield f"pathways.{call.__name__}", partial(call, model, batch, probes, layer)
    right = np.arange(len(batch)) % 2 == 0
    yield "pathways.saliency", partial(pathways.saliency, model, batch, probes, layer, right)


def _on_curves(bench: Bench, rows: int, folder: Path) -> Calls:
    batch = al.encode(bench.model, bench.examples(rows))
    curve = al.sweep(bench.model, batch, al.Knockout("subject"), al.LogProb("answer"))
    yield "EffectCurve.to_frame", curve.to_frame
    yield "EffectCurve.summary", curve.summary
    yield "EffectCurve.plot", lambda: plots.to_frame(curve.plot())
    yield "EffectCurve.save", partial(curve.save, file := folder / "curve.safetensors")
    yield "load_curve", partial(al.load_curve, file)


def _on_numbers(bench: Bench, rows: int, _: Path) -> Calls:
    cfg, rng = bench.model.cfg, np.random.default_rng(bench.seed)
    values = rng.standard_normal((rows, cfg.n_layers, cfg.d_model), dtype=np.float32)
    scores = rng.random((rows, cfg.n_layers))
    labels = scores[:, 0] > rng.random(rows)
    yield "cross_fit", partial(cross_fit, values, labels)
    yield "apply_probes", partial(apply_probes, al.fit_probes(values, labels), values)
    yield "stats.bootstrap_mean", partial(stats.bootstrap_mean, scores)
    yield "stats.bootstrap_share", partial(stats.bootstrap_share, (scores > 0.5) * 1.0)
    for call in (stats.auroc, stats.bootstrap_auroc):
        yield f"stats.{call.__name__}", partial(call, scores, labels)
    yield "detect.abstention", partial(detect.abstention, scores[:, 0], labels, 0.2)
    yield "detect.calibration_error", partial(detect.calibration_error, scores[:, 0], labels)


def _on_studies(bench: Bench, rows: int, folder: Path) -> Calls:
    """A study makes the other calls of `pathways`, `detect` and `plots`."""
    model, table, runs = bench.model, _responses(bench, rows), []

    def study() -> None:
        runs.append(out := tempfile.mkdtemp(dir=folder))
        al.run_study(model, table, limit=rows, out=out, progress=False)

    yield "Detector.fit", partial(al.Detector.fit, model, table, built_in=0)
    yield "run_study", study
    yield "load_study", lambda: al.load_study(runs[-1]).tables
    yield "analyse_study", lambda: al.analyse_study(runs[-1], progress=False)
    yield "report_studies", lambda: al.report_studies(runs[-1:], folder / "report.html")
