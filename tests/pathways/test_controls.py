"""The experiments that fit probes of their own: the controls, and the passage."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import anchorlens as al
from anchorlens import pathways, qa
from anchorlens.pathways.bands import LayerSummary
from anchorlens.pathways.experiments import controls, passage
from anchorlens.pathways.held_out import held_out_rows
from anchorlens.pathways.tables import by_layer, to_array, where
from anchorlens.pathways.wrong_answers import made_up_answers, swapped_answers
from tests.pathways.test_stages import questions


def answered(model, rows, template="auto"):
    prompt = qa.choose_prompt(model.tokenizer, template)
    table = qa.answer(model, rows, prompt).table.query("excluded.isna()")
    return table.join(pathways.split_by_subject(table)), prompt


def run(name, model, examples, prompt, sample=None):
    rows, skipped = pathways.select_rows(name, examples, sample)
    found = pathways.run_experiment(
        name, model, rows, examples=examples, prompt=prompt, analysis=None
    )
    return pathways.merge_tables([found, {"skipped": skipped}])


def at_layer(experiment, examples, tables, layer):
    n_layers = tables["checks"]["layer"].max() + 1
    layers = by_layer(examples[:1], position=pathways.DEFAULT_POSITION, cv_auroc=[[0.5] * n_layers])
    _, rows = next(held_out_rows({**tables, "examples": examples, "layers": layers}))
    lines = pd.concat(curve.table() for curve in experiment.curves(rows))
    return LayerSummary(where(lines, layer=layer), layer)


def assert_no_test_row_vanishes(tables, examples):
    seen = [*tables["checks"]["id"].unique(), *tables["skipped"]["id"]]
    assert sorted(seen) == sorted(where(examples, split="test")["id"])


def test_a_swapped_answer_is_wrong_of_the_same_kind_and_as_common_as_a_right_one():
    rows = qa.load("atlas", limit=300).to_pandas().assign(response=lambda t: t["aliases"].str[0])
    rows = rows.assign(answer_span=[[0, len(text)] for text in rows["response"]])
    rows["relation_spans"] = [
        [[max(q.find(r), 0), q.find(r) + len(r)]]
        for q, r in zip(rows["question"], rows["relation"], strict=True)
    ]
    rows = rows.join(pathways.split_by_subject(rows))
    rows["swapped"] = swapped_answers(rows.to_dict("records"), seed=0)
    paired = rows.dropna(subset="swapped")
    assert len(paired) >= 296
    assert not any(map(qa.grade, paired["swapped"], paired["aliases"], paired["question"]))
    for _, side in paired.groupby("split"):
        assert Counter(side["swapped"]) == Counter(side["response"])
    kinds = set(zip(rows["relation"], rows["response"], strict=True))
    assert (
        np.mean([pair in kinds for pair in zip(paired["relation"], paired["swapped"], strict=True)])
        > 0.9
    )
    words = made_up_answers(rows.to_dict("records"), seed=0)
    assert len(set(words)) == len(rows)
    assert words[::-1] == made_up_answers(rows[::-1].to_dict("records"), seed=0)


def test_the_controls_measure_each_right_test_row_or_say_why_not(model):
    examples, prompt = answered(model, questions(), "Q: {question}\nA:")
    tables = run("controls", model, examples, prompt)
    assert_no_test_row_vanishes(tables, examples)
    measured = examples[examples["id"].isin(tables["checks"]["id"])]
    assert measured["correct"].all()
    assert at_layer(controls, examples, tables, 2)(controls.SWAPPED, "flip").n == len(measured) > 5


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda rows: rows.assign(response="Lima"), "no other right answer to swap with"),
        (lambda rows: rows.assign(correct=rows.index.isin([1, 2, 4, 5])), "too few right answers"),
    ],
    ids=["one answer", "few right"],
)
def test_controls_that_cannot_be_built_give_the_reason(model, change, reason):
    examples, prompt = answered(model, change(questions()), "Q: {question}\nA:")
    examples["split"] = np.where(examples.index < 24, "test", "train")
    tables = run("controls", model, examples, prompt)
    assert tables["checks"].empty
    assert_no_test_row_vanishes(tables, examples)
    assert any(reason in given for given in tables["skipped"]["reason"])


@pytest.fixture(scope="module")
def with_passages(model):
    rows = questions()
    rows["context"] = [f"Rome{n // 2} is in Italy." if n < 46 else None for n in range(len(rows))]
    return answered(model, rows, "Q: {question}\nA:")


def test_the_passage_experiment_stores_what_the_primitives_give(model, with_passages, monkeypatch):
    monkeypatch.setattr(passage, "PASSAGES_AT_ONCE", 5)
    examples, prompt = with_passages
    tables = run("passage", model, examples, prompt)
    assert_no_test_row_vanishes(tables, examples)
    rows = examples[examples["id"].isin(tables["checks"]["id"])]
    batch, answer = qa.encode_answers(model, rows, prompt), al.LogProb("exact_answer")
    untouched = al.read(model, batch, answer)

    def stored(name):
        lines = where(tables["checks"], check=f"passage/{name}/log_prob")
        return to_array(lines, "value", rows["id"], 3)[:, -1]

    keys = {"passage": "context", "question": "question", "both": al.Anchor("context") | "question"}
    for name, anchor in keys.items():
        effect = al.read(model, batch, answer, edit=al.Knockout(anchor)) - untouched
        np.testing.assert_allclose(stored(name), effect, atol=1e-4)
    first, others = rows[:1], examples["context"].dropna().unique()
    swapped = pd.concat(
        first.assign(context=text) for text in others if text != first["context"].item()
    )
    effects = al.read(model, qa.encode_answers(model, swapped, prompt), answer) - untouched[0]
    assert (effects - stored("other")[0]).abs().min() < 1e-5
    at = at_layer(passage, examples, tables, 2)
    assert sum(at(passage.SOURCE, name).value for name in passage.SOURCES) == pytest.approx(100)


def test_questions_on_one_passage_are_sampled_together(with_passages):
    examples, _ = with_passages
    rows, skipped = pathways.select_rows("passage", examples, 10)
    assert (len(rows), rows["context"].nunique()) == (10, 5)
    assert "outside the sample" in set(skipped["reason"])
    rows, skipped = pathways.select_rows("passage", examples.drop(columns="context"))
    assert rows.empty
    assert skipped.empty


@pytest.mark.parametrize(
    ("lost", "source"),
    [
        ({"passage", "both"}, "passage"),
        ({"question", "both"}, "question"),
        ({"passage", "question", "both"}, "both"),
        ({"both"}, "either"),
        (set(), "answer"),
    ],
    ids=list(passage.SOURCES),
)
def test_a_row_rests_on_what_takes_its_evidence_away(with_passages, lost, source):
    examples, _ = with_passages
    test = where(examples, split="test")
    values = {"passage/before": 0.9} | {f"passage/{n}/dependence": n in lost for n in passage.RUNS}
    lines = [
        by_layer(test, check=k, value=np.full((len(test), 1), v, float)) for k, v in values.items()
    ]
    assert (
        at_layer(passage, examples, {"checks": pd.concat(lines)}, 0)(passage.SOURCE, source).value
        == 100
    )


@pytest.mark.slow
def test_our_measure_passes_the_controls_on_real_activations():
    """The rows are SmolLM2-135M's right answers about the most populous places of the atlas."""
    model = al.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    rows = qa.load("atlas").to_pandas().nlargest(260, "popularity")
    examples, prompt = answered(model, rows.assign(dataset="atlas"))
    at = at_layer(controls, examples, run("controls", model, examples, prompt), layer=17)
    print(
        {
            name: at(name, "dependence")
            for name in (controls.SWAPPED, controls.MADE_UP, controls.MIXED)
        }
    )
    assert at(controls.SWAPPED, "dependence").value >= 90
    assert at(controls.MADE_UP, "dependence").value <= 10
    assert at(controls.MIXED, "dependence").value >= 0.9
    assert 30 < at(controls.SWAPPED, "flip").value < 70
