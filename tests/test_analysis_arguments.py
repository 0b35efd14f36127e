"""An argument of the probes, statistics, figures or detectors is read as meant, or refused."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest
import torch

import anchorlens as al
from anchorlens import AnchorlensError, Detector, EffectCurve, detect, pathways, plots, qa, stats
from anchorlens.probes import apply_probes, cross_fit, fit_probes
from tests.detect.test_comparison import synthetic
from tests.pathways.worlds import world

RIGHT = np.arange(40) % 3 == 0
TRAIN = np.arange(40) < 30
X = torch.randn(40, 3, 4, generator=torch.Generator().manual_seed(0))
X = (X + torch.tensor(RIGHT)[:, None, None]).bfloat16().float()
LOGITS = X[..., 0].numpy()
SCORE = LOGITS[:, 0]
P = X[..., 0].sigmoid().numpy()
SUBJECT = np.arange(40) // 2
TABLE = pd.DataFrame({"score": SCORE, "correct": RIGHT, "subject": SUBJECT})
SHUFFLED = TABLE.sample(frac=1, random_state=0)
CURVE = EffectCurve(X[..., 0], X[..., 1])
WORLD = world(rows=120, dependent=0.5)
EVIDENCE = synthetic(80)
BAND = {"auroc": 0.7, "low": 0.6, "high": 0.8, "n": 9}
METHODS = pd.DataFrame({"dataset": ["a"], "method": "probe", **BAND})
TRANSFER = pd.DataFrame({"fitted_on": list("aabb"), "tested_on": list("abab"), **BAND})

probes = cache(lambda: fit_probes(X, RIGHT, l2=1.0))
scorer = cache(lambda: detect.Scorer.fit(EVIDENCE.blind()))
summary = cache(WORLD.summary)


def analyse(positions=(), checks=(), **columns):
    examples = WORLD.examples.assign(**columns)
    return pathways.analyse(examples, WORLD.arrays, positions=positions, checks=checks)


def summarize(examples):
    tables = replace(WORLD, examples=examples).analyse().tables
    return pathways.summarize({"examples": examples, **tables})


def evidence(**columns):
    return replace(EVIDENCE, table=EVIDENCE.table.assign(**columns))


def from_a_model(values):
    return torch.as_tensor(values).bfloat16().requires_grad_()


def table(rows):
    return pytest.mark.parametrize(("call", "expected"), rows.values(), ids=rows)


# fmt: off
REFUSED = {
    "rows as a mask of integers": (lambda: fit_probes(X, RIGHT, rows=TRAIN * 1), "rows == 1"),
    "the same when applying": (lambda: apply_probes(probes(), X, TRAIN * 1), "rows == 1"),
    "rows as a count": (lambda: fit_probes(X, RIGHT, rows=30), "mask or a list of indices"),
    "labels as text": (lambda: fit_probes(X, RIGHT.astype(str)), "not 'False'.*comparison"),
    "labels as a column's name": (lambda: fit_probes(X, "correct"), "the values themselves"),
    "groups in another order": (
        lambda: fit_probes(X, TABLE.correct, groups=SHUFFLED.subject), r"groups.loc\[labels.index"),
    "an array of l2": (lambda: fit_probes(X, RIGHT, l2=np.ones(3)), r"torch.tensor\(l2\).*list"),
    "l2 as text": (lambda: fit_probes(X, RIGHT, l2="auto"), "Leave it out"),
    "tolerance as text": (lambda: fit_probes(X, RIGHT, tolerance="1e-4"), "finite number"),
    "a fraction of folds": (lambda: cross_fit(X, RIGHT, folds=2.5), "folds must be an integer"),
    "no seed for folds": (lambda: cross_fit(X, RIGHT, seed=None), "seed must be an integer"),
    "a dict of activations": (lambda: fit_probes({"mlp": X}, RIGHT), "Take one from a dict"),
    "a CrossFit as probes": (lambda: apply_probes(cross_fit(X, RIGHT), X), r"`\.probes`"),

    "scikit-learn's order": (lambda: stats.auroc(RIGHT, SCORE), "scores come first"),
    "probabilities as labels": (lambda: stats.bootstrap_auroc(SCORE, P[:, 1]), "true or false"),
    "classes 1 and 2": (lambda: stats.auroc(SCORE, RIGHT + 1), "not 2"),
    "-1 for no label": (lambda: stats.auroc(SCORE, np.where(TRAIN, RIGHT, -1)), "not -1"),
    "text for classes": (lambda: stats.auroc(SCORE, RIGHT.astype(str)), "numbers or booleans"),
    "labels in another order": (lambda: stats.auroc(TABLE.score, SHUFFLED.correct), "orders"),
    "too few labels": (lambda: stats.auroc(LOGITS, RIGHT[:9]), r"\[40\] or \[40, 3\], not \[9\]"),
    "chance as baseline": (lambda: stats.bootstrap_auroc(SCORE, RIGHT, baseline=0.5), "each row"),
    "a share of percentages": (lambda: stats.bootstrap_share(100 * RIGHT), "bootstrap_mean"),
    "a share of probabilities": (lambda: stats.bootstrap_share(P), "bootstrap_mean"),
    "resamples as groups": (lambda: stats.bootstrap_mean(SCORE, 1000), "a label for each"),
    "missing groups": (
        lambda: stats.bootstrap_mean(SCORE, np.where(TRAIN, SUBJECT, np.nan)), "no label"),
    "a dict of values": (lambda: stats.bootstrap_mean({"a": SCORE}), "cannot be a dict"),
    "no seed for resamples": (lambda: stats.bootstrap_mean(SCORE, seed=None), "integer"),
    "probabilities as sides": (lambda: stats.bootstrap_gap(SCORE, P[:, 1]), "Pass a mask"),
    "scores as strata": (lambda: stats.bootstrap_gap(SCORE, RIGHT, strata=P[:, 1]), "pd.qcut"),

    "a flip of logits": (lambda: pathways.flipped(LOGITS, -LOGITS), "Convert logits"),
    "a change in percentages": (lambda: pathways.delta_p(100 * P, 90 * P), "percentages"),
    "a flip to NaN": (lambda: pathways.flipped([0.9], [np.nan]), "Leave them out"),
    "a spare axis": (lambda: pathways.delta_p(P[:, 0], P[:, :1]), r"\[40\] and \[40, 1\]"),
    "train as indices": (
        lambda: pathways.question_dependence(LOGITS, P, RIGHT, np.arange(40)), "train must be"),
    "grades as text": (
        lambda: analyse(correct=WORLD.examples.correct.map({True: True, False: "False"})),
        "not 'False'"),
    "ungraded rows": (
        lambda: analyse(correct=np.where(np.arange(120) < 9, np.nan, WORLD.examples.correct)),
        "must be graded"),
    "two data sets": (lambda: analyse(dataset=["a", "b"] * 60), "one at a time"),
    "repeated ids": (lambda: analyse(id="0"), "share an id"),
    "checks as a flag": (lambda: analyse(checks=False), "a name or a list of names"),
    "a table with no split": (
        lambda: pathways.analyse(WORLD.examples.drop(columns="split"), WORLD.arrays), "split"),
    "one dict to merge": (lambda: pathways.merge_tables(analyse().tables), "list of dicts"),
    "no examples": (lambda: pathways.summarize(analyse().tables), "examples"),
    "no layers": (
        lambda: pathways.summarize(
            {"examples": WORLD.examples, "effects": analyse().tables["effects"]}),
        "study.summary"),
    "a misspelt data set": (lambda: pathways.findings(summary(), "Made"), "Choose from 'made'"),
    "a misspelt position": (
        lambda: pathways.findings(summary(), position="mlp_out"), "'mlp_out/answer'"),
    "two runs": (lambda: pathways.findings(pd.concat([summary()] * 2)), "of one run"),

    "signed grades": (lambda: evidence(correct=2 * EVIDENCE.table.correct - 1), "not -1"),
    "a third split": (
        lambda: evidence(split=["train"] * 40 + ["val"] * 20 + ["test"] * 20), "not 'val'"),
    "a count of seeds": (lambda: detect.compare(EVIDENCE, seeds=3), r"range\(3\)"),
    "scores with no name": (lambda: detect.compare(EVIDENCE, np.ones(80)), "dict of scores"),
    "a name that is taken": (
        lambda: detect.compare(EVIDENCE, {"logit_mean": np.ones(80)}), "name of its own"),
    "both columns of predict_proba": (
        lambda: detect.compare(EVIDENCE, {"mine": np.tile([0.3, 0.7], (80, 1))}), "two seeds"),
    "log-probabilities as P(True)": (
        lambda: detect.compare(EVIDENCE, {"p_true": -np.ones(80)}), "from 0 to 1"),
    "scores in another order": (
        lambda: detect.compare(EVIDENCE, {"mine": EVIDENCE.table.group[::-1]}), "orders"),
    "evidence that is not blind": (lambda: detect.Scorer.fit(EVIDENCE), r"blind\(\)"),
    "one row of activations": (
        lambda: scorer().p_correct(EVIDENCE.table, {k: v[:1] for k, v in EVIDENCE.arrays.items()}),
        "80 rows"),
    "no evidence for a scorer": (
        lambda: detect.transfer({"a": scorer()}, {"b": EVIDENCE}), "needs 'a' too"),

    "text for depth": (lambda: plots.figure("knockout", summary(), depth="no"), "True or False"),
    "text for lines": (lambda: plots.plot_curve(CURVE, lines="false"), "True or False"),
    "lines by head": (
        lambda: plots.plot_curve(EffectCurve(X, -X, ("layer", "head")), lines=True), "heat map"),
    "a dict of curves": (lambda: plots.plot_curve({"a": CURVE}), "one result of sweep"),
    "a detector's position": (
        lambda: plots.figure("detectors", METHODS, position="attn_out/final"), "no choice"),
    "a named colour": (
        lambda: plots.figure("knockout", summary(), colours={"made": "red"}), "hex colours"),
    "a colour for no data set": (
        lambda: plots.figure("knockout", summary(), colours={"Made": "#332288"}), "sets: made"),
    "the table first": (lambda: plots.figure(summary(), "knockout"), "There is no figure"),
    "a curve as a figure": (lambda: plots.to_frame(CURVE), r"curve.plot\(\)"),
    "inches": (lambda: plots.save(go.Figure(), "figure.png", width=12), "in pixels"),
    "dots per inch": (lambda: plots.save(go.Figure(), "figure.png", scale=300), "multiple"),
}

# Each call gives what the plainer call beside it gives.
UNDERSTOOD = {
    "probes in double precision": (
        lambda: apply_probes(al.Probes(probes().weight.double(), probes().bias.double()), X),
        lambda: apply_probes(probes(), X)),
    "labels in bfloat16": (
        lambda: fit_probes(X, from_a_model(RIGHT), l2=1.0).weight, lambda: probes().weight),
    "a grid as an array": (
        lambda: cross_fit(X, RIGHT, l2=np.array([1, 9])).l2,
        lambda: cross_fit(X, RIGHT, l2=[1, 9]).l2),
    "scores from a model": (
        lambda: stats.auroc(from_a_model(SCORE), RIGHT), lambda: stats.auroc(SCORE, RIGHT)),
    "a list of tensors": (
        lambda: stats.bootstrap_mean(list(from_a_model(SCORE))),
        lambda: stats.bootstrap_mean(SCORE)),
    "signed labels": (lambda: stats.auroc(SCORE, 2 * RIGHT - 1), lambda: stats.auroc(SCORE, RIGHT)),
    "NaN labels": (
        lambda: stats.auroc(SCORE, np.where(TRAIN, RIGHT, np.nan)),
        lambda: stats.auroc(SCORE[TRAIN], RIGHT[TRAIN])),
    "pandas' missing labels": (
        lambda: stats.auroc(SCORE, TABLE.correct.astype("boolean").where(TRAIN)),
        lambda: stats.auroc(SCORE[TRAIN], RIGHT[TRAIN])),
    "columns of one shuffled table": (
        lambda: stats.auroc(SHUFFLED.score, SHUFFLED.correct), lambda: stats.auroc(SCORE, RIGHT)),
    "one side for each row": (
        lambda: stats.bootstrap_gap(LOGITS, RIGHT),
        lambda: stats.bootstrap_gap(LOGITS, np.tile(RIGHT[:, None], 3))),
    "signed sides": (
        lambda: stats.bootstrap_gap(SCORE, 2 * RIGHT - 1),
        lambda: stats.bootstrap_gap(SCORE, RIGHT)),
    "a negative factor": (
        lambda: stats.bootstrap_mean(SCORE).scaled(-1), lambda: stats.bootstrap_mean(-SCORE)),
    "masks of integers": (
        lambda: pathways.question_dependence(LOGITS, P, RIGHT * 1, TRAIN * 1),
        lambda: pathways.question_dependence(LOGITS, P, RIGHT, TRAIN)),
    "probabilities from a model": (
        lambda: pathways.delta_p(from_a_model([0.75]), from_a_model([0.25])), lambda: [-50]),
    "one name": (
        lambda: analyse("mlp_out/answer", "refitted").tables["checks"].value,
        lambda: analyse([], ["refitted"]).tables["checks"].value),
    "integer ids": (
        lambda: summarize(WORLD.examples.assign(id=range(120))).value, lambda: summary().value),
    "no column of exclusions": (
        lambda: summarize(WORLD.examples.drop(columns="excluded")).value, lambda: summary().value),
    "a curve from a model": (
        lambda: replace(CURVE, baseline=from_a_model(CURVE.baseline)).to_frame(), CURVE.to_frame),
    "its summary": (
        lambda: replace(CURVE, baseline=from_a_model(CURVE.baseline)).summary(), CURVE.summary),
    "one data set's transfer": (
        lambda: plots.to_frame(plots.figure("transfer", TRANSFER, dataset="b")).fitted_on == "b",
        lambda: [True, True]),
    "a table of scores, an array of seeds and activations from a model": (
        lambda: detect.compare(
            replace(EVIDENCE, arrays={
                name: values.clone().requires_grad_() for name, values in EVIDENCE.arrays.items()}),
            EVIDENCE.table[["id"]], seeds=np.array([0])).detectors.auroc,
        lambda: detect.compare(EVIDENCE, {"id": np.arange(80)}, seeds=[0]).detectors.auroc),
}
# fmt: on


@table(REFUSED)
def test_a_mistake_is_refused_with_what_to_write(call, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AnchorlensError, match=expected):
        call()


@table(UNDERSTOOD)
def test_another_way_to_write_it_gives_the_same_result(call, expected):
    np.testing.assert_allclose(call(), expected(), atol=1e-6)


QUESTIONS = [f"What is the capital of {name}a?" for name in "ABCDEFGHIJKL"]
RESPONSES = ["Lima", "Paris"] * 6


@pytest.fixture(scope="module")
def detector(model):
    rows = pd.DataFrame({"question": QUESTIONS, "response": RESPONSES, "correct": [1, 0] * 6})
    return Detector.fit(model, rows, prompt="Q: {question}\nA:", built_in=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"threshold": 80}, "between 0 and 1"),
        ({"threshold": np.nan}, "finite number"),
        ({"questions": set(QUESTIONS)}, "no order"),
        ({"questions": QUESTIONS[0], "responses": pd.DataFrame({"text": ["Lima"]})}, "columns"),
        ({"questions": pd.Series(QUESTIONS), "responses": pd.Series(RESPONSES)[::-1]}, "orders"),
        ({"questions": __file__, "responses": None}, "qa.load"),
    ],
)
def test_a_mistake_in_scoring_is_refused(model, detector, change, message):
    with pytest.raises(AnchorlensError, match=message):
        detector.score(model, **{"questions": QUESTIONS, "responses": RESPONSES} | change)


def test_the_infinite_threshold_of_an_abstention_answers_nothing(model, detector):
    scores = detector.score(model, QUESTIONS[:2], RESPONSES[:2], threshold=np.inf)
    assert scores.answered.tolist() == [False, False]


def test_a_new_response_takes_nothing_from_the_one_that_it_replaces(model, detector):
    rows = pd.DataFrame({"question": QUESTIONS[:3], "response": ["Lima", "I don't know.", "Rome"]})
    earlier = qa.answer(model, rows.assign(correct=True), detector.prompt).table
    responses = ["It is Santiago.", "Quito", "Rome"]
    scores = detector.score(model, earlier, responses)
    expected = detector.score(model, QUESTIONS[:3], responses)
    assert scores.exact_answer.tolist() == expected.exact_answer.tolist()
    np.testing.assert_allclose(scores.p_correct, expected.p_correct, atol=1e-5)
    assert scores.correct.isna().tolist() == [True, True, False]


def test_one_name_is_not_read_as_text_to_search(model, detector):
    rows = pd.DataFrame({"question": QUESTIONS[:1], "response": "Lima"})
    batch = qa.answer(model, rows, detector.prompt).batch
    assert list(pathways.read_knockout(model, batch, "mlp_out/final")) == ["knockout/mlp_out/final"]
    assert "mlp_out/final" in pathways.read_untouched(model, batch, "mlp_out/final")
    assert "mlp_out/answer" in detect.collect(model, batch, have="knockout/mlp_out/answer")


def test_a_tilde_is_the_home_folder(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    detector.save("~/detector")
    assert (tmp_path / "home/detector/detector.json").exists()
    assert Detector.load("~/detector").provenance == detector.provenance
