"""Time the probe solver and the detector beside their peers: `python -m benchmarks.probes`."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
import transformers
import tyro
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit
from sklearn.preprocessing import StandardScaler

import anchorlens as al
from anchorlens import pathways, qa
from anchorlens.probes.fit import TOLERANCE
from anchorlens.probes.folds import assign_folds
from anchorlens.probes.task import STRENGTHS
from benchmarks import by_hand
from benchmarks.measure import Timing, timed


@dataclass(frozen=True)
class Options:
    """Time probes beside scikit-learn, and `Detector.score` beside transformers' `generate`."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data: str = "atlas"
    work: tuple[Literal["probes", "score"], ...] = ("probes", "score")
    probe_rows: int = 750
    score_rows: int = 128


def scikit_learn(values: np.ndarray, labels: np.ndarray, l2: list[float]) -> np.ndarray:
    """The same objective, folds and tolerance, warm-started along the strengths."""
    shared = {"tol": TOLERANCE, "max_iter": 1000}
    folds = PredefinedSplit(assign_folds(labels, np.arange(len(labels))))
    columns = []
    for layer in values.swapaxes(0, 1):
        standard = StandardScaler().fit_transform(layer)
        if len(l2) == 1:
            solver = LogisticRegression(C=1 / l2[0], **shared)
        else:
            path = sorted(1 / strength for strength in l2)
            solver = LogisticRegressionCV(Cs=path, cv=folds, scoring="neg_log_loss", **shared)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            columns.append(solver.fit(standard, labels).predict_proba(standard)[:, 1])
    return np.stack(columns, 1)


def time_probes(values: torch.Tensor, labels: np.ndarray) -> None:
    def ours(l2: list[float], tolerance: float) -> np.ndarray:
        return al.fit_probes(values, labels, l2=l2, tolerance=tolerance)(values).numpy()

    width, shape = values.shape[-1], " x ".join(map(str, values.shape))
    grid = [width * strength for strength in STRENGTHS]
    # Strengths that lose are only solved to ten times the tolerance. The last line allows for that.
    for work, l2, tolerance in (
        ("one strength", [width / 4], TOLERANCE),
        ("5 folds x 6 strengths", grid, TOLERANCE),
        ("the same, ours at a tenth of the tolerance", grid, TOLERANCE / 10),
    ):
        mine = timed(partial(ours, l2, tolerance))
        peer = timed(partial(scikit_learn, values.numpy(), labels, l2))
        gap = np.abs(mine.result - peer.result).max()
        show(f"Probes, {shape}, {work}", mine, peer, f"{gap:.0e}")


def time_score(name: str, model: Any, detector: al.Detector, questions: pd.Series) -> None:
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    examples = [al.Example(question) for question in questions]
    prompts = al.encode(model, examples, template=detector.prompt.template)
    # Like ours, the peer's rows stop at the end of their first line.
    ends = [model.tokenizer.eos_token_id, *model.tokenizer.encode("\n", add_special_tokens=False)]
    peer = timed(partial(by_hand.generate, module, prompts, detector.prompt.max_new_tokens, ends))
    ours = timed(partial(detector.score, model, list(questions)))
    show(f"Answer and score {len(questions)} questions, beside `generate` alone", ours, peer, "")


def show(work: str, ours: Timing, peer: Timing, difference: str) -> None:
    cells = f"{ours.seconds:.2f} s | {peer.seconds:.2f} s | {peer.seconds / ours.seconds:.1f}x"
    print(f"| {work} | {cells} | {difference} |", flush=True)


def main(options: Options) -> None:
    model = al.load_model(options.model, device="cpu")
    rows = qa.load(options.data, limit=options.score_rows + options.probe_rows).to_pandas()
    asked, graded = rows[: options.score_rows], rows[options.score_rows :]
    print("| work | ours | peer | ratio | difference |\n" + "|---" * 5 + "|")
    if "probes" in options.work:
        answers = qa.answer(model, graded)
        values = al.read(model, answers.batch, pathways.POSITIONS[pathways.DEFAULT_POSITION])
        time_probes(values, answers.table.correct[answers.table.excluded.isna()].to_numpy(bool))
    if "score" in options.work:
        # The cost of scoring does not depend on how many rows the detector was fitted on.
        time_score(options.model, model, al.Detector.fit(model, graded[:96]), asked.question)


if __name__ == "__main__":
    with al.options(progress=False):
        main(tyro.cli(Options))
