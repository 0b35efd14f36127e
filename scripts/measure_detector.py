"""Measure the detector with few labels and on pooled data sets, from a study's stored activations.

    python scripts/measure_detector.py runs/360m --cache built-in

Every figure is the AUROC on a data set's test rows. The model runs only to answer the built-in
questions, which are then kept in the folder `--cache`.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from safetensors.torch import load_file, save_file

import anchorlens as al
from anchorlens import detect, qa, stats
from anchorlens.detect import baselines, features, scorer
from anchorlens.detect.answering import AnswersAndArrays, answer_in_chunks, concat_on_disk
from anchorlens.detect.fitting import BUILT_IN_ROWS, pooled
from anchorlens.detect.linear import LinearScore
from anchorlens.pathways import DEFAULT_POSITION
from anchorlens.pathways.probing import ProbeData
from anchorlens.pathways.tables import usable
from anchorlens.study.dataset import stored_datasets
from anchorlens.study.settings import Settings
from anchorlens.study.storage.folder import read_info
from anchorlens.study.storage.shards import read_plan

# For each number of labels, how many random draws of train rows are averaged.
DRAWS = {32: 10, 128: 5, 512: 2}
BUILT_IN = "built-in"
_OURS = {"default": features.VIEWS, "one_pass": features.ONE_PASS_VIEWS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--scores", type=Path, help="A Parquet file for each test row's scores.")
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        table, arrays = concat_on_disk(stored(given.run, given.cache), Path(folder))
        data = ProbeData(table.assign(group=pooled(table)["group"]), arrays, DEFAULT_POSITION, 0)
        parts = [*with_all_labels(data), *without_labels(data)]
        if given.scores:
            pd.concat(parts).to_parquet(given.scores, index=False)
        report(pd.concat([*parts, *with_few_labels(data)]))


def stored(run: Path, cache: Path) -> Iterator[AnswersAndArrays]:
    """The usable rows of each data set and of the built-in questions, with their activations."""
    info = read_info(run)
    names = [*features.UNTOUCHED, features.KNOCKED_OUT]
    for each in stored_datasets(run, read_plan(run), Settings(**info["settings"])):
        yield each.kept, {name: each.arrays[name][:] for name in names}
    if not cache.exists():
        model = al.load_model(info["settings"]["model"], dtype=info["model"]["dtype"])
        rows = qa.load(qa.DEFAULT_SOURCE, limit=BUILT_IN_ROWS).to_pandas()
        prompt = qa.Prompt.from_json(json.dumps(info["prompt"]))
        [(table, arrays)] = answer_in_chunks(model, rows, prompt, None)
        cache.mkdir(parents=True)
        usable(table).to_parquet(cache / "rows.parquet")
        save_file(dict(arrays), cache / "activations.safetensors")
    table = pd.read_parquet(cache / "rows.parquet").assign(dataset=BUILT_IN, split=BUILT_IN)
    yield table, load_file(cache / "activations.safetensors")


def with_all_labels(data: ProbeData) -> Iterator[pd.DataFrame]:
    """Our methods and the published probe, on each data set's train rows and on those of all."""
    table = data.examples
    # A pooled fit must not see a subject that some other data set tests on.
    shared = table["group"].isin(table["group"][table["split"] == "test"]).to_numpy()
    fits = [("", train, test) for train, test in splits(data)]
    for suffix, train, test in [*fits, ("_pooled", data.train & ~shared, rows_of(data, "test"))]:
        for name, views in _OURS.items():
            fit = scorer.from_labels(scorer.CONFIDENCE, data, train, views)
            yield lines(data, test, name + suffix, p_correct(fit, data, test))
        own = replace(data, examples=table.assign(split=np.where(train, "train", "test")))
        yield lines(data, test, "plain_probe" + suffix, baselines.plain_probe(own).scores[test])


def without_labels(data: ProbeData) -> Iterator[pd.DataFrame]:
    """The scores that need no label and no second prompt."""
    test = rows_of(data, "test")
    table = data.examples[test]
    sums = {"answer_log_prob": "token_log_probs", "response_log_prob": "response_log_probs"}
    scores = {name: table[column].map(np.sum) for name, column in sums.items()}
    for name, values in (baselines.token_scores(table) | scores).items():
        yield lines(data, test, name, values)


def with_few_labels(data: ProbeData) -> Iterator[pd.DataFrame]:
    """What `Detector.fit` gives for a random sample of a data set's train rows."""
    start = scorer.from_built_in(data, rows_of(data, BUILT_IN), features.VIEWS)
    rng = np.random.default_rng(0)
    for train, test in splits(data):
        yield lines(data, test, "0 labels", p_correct(start, data, test))
        for n, draws in DRAWS.items():
            prior = start if n < BUILT_IN_ROWS else scorer.CONFIDENCE
            for draw in range(draws):
                sample = rng.permutation(np.flatnonzero(train))[:n]
                chosen = np.isin(np.arange(len(train)), sample)
                fit = scorer.from_labels(prior, data, chosen, features.VIEWS)
                yield lines(data, test, f"{n} labels", p_correct(fit, data, test), draw)


def report(scores: pd.DataFrame) -> None:
    """Print the AUROC and the calibration error by method and data set, averaged over draws."""
    groups = scores.groupby(["method", "dataset", "draw"], sort=False)[["score", "correct"]]

    def calibration_error(values: pd.Series, correct: pd.Series) -> float:
        return detect.calibration_error(values, correct) if values.between(0, 1).all() else np.nan

    for measure in (stats.auroc, calibration_error):
        found = groups.apply(lambda rows, of=measure: float(of(rows["score"], rows["correct"])))
        table = found.groupby(["method", "dataset"], sort=False).mean().unstack(sort=False)
        print(measure.__name__, table.assign(mean=table.mean(axis=1)).dropna().round(4), sep="\n")


def splits(data: ProbeData) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The masks of each data set's train and test rows."""
    for name in data.examples["dataset"][data.train].unique():
        own = (data.examples["dataset"] == name).to_numpy()
        yield own & data.train, own & rows_of(data, "test")


def rows_of(data: ProbeData, split: str) -> np.ndarray:
    return (data.examples["split"] == split).to_numpy()


def p_correct(score: LinearScore, data: ProbeData, rows: np.ndarray) -> np.ndarray:
    return score.logits(data.examples[rows], data.arrays, rows).double().sigmoid().numpy()


def lines(
    data: ProbeData, rows: np.ndarray, method: str, scores: np.ndarray, draw: int = 0
) -> pd.DataFrame:
    table = data.examples[rows][["dataset", "id", "group", "correct"]].astype({"correct": bool})
    return table.assign(method=method, draw=draw, score=scores)


if __name__ == "__main__":
    main()
