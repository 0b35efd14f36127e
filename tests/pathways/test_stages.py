"""From questions to findings on a tiny model: no row vanishes, and sharding changes nothing."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import anchorlens as al
from anchorlens import pathways, qa
from anchorlens.pathways.registry import DEFINITIONS
from anchorlens.pathways.tables import where

SWAPS = ["patch_subject", "patch_relation", "patch_both", "patch_random"]


def questions():
    rows = []
    for n in range(48):
        subject, relation = f"Peru{n // 2}", ["capital", "producer"][n % 2]
        question = f"What is the {relation} of {subject}?" if n % 8 else subject
        response = ["Lima", "It is Rome.", "New York"][n % 3]
        rows.append((str(n), question, subject, relation if n % 8 else None, response, n % 3 > 0))
    columns = ["id", "question", "subject", "relation", "response", "correct"]
    return pd.DataFrame(rows, columns=columns).assign(dataset="made")


@pytest.fixture(scope="module")
def study(model):
    prompt = qa.choose_prompt(model.tokenizer, "Q: {question}\nA:")
    answers = qa.answer(model, questions(), prompt)
    examples = answers.table.join(pathways.split_by_subject(answers.table))
    assert examples["excluded"].isna().all()
    passes = (pathways.read_untouched, pathways.read_knockout)
    arrays = {name: array for run in passes for name, array in run(model, answers.batch).items()}
    analysis = pathways.analyse(examples, arrays)
    known = {"examples": examples, "prompt": prompt, "analysis": analysis}
    return SimpleNamespace(batch=answers.batch, known=known, **known)


def run(name, model, study, shard_rows=100):
    rows, skipped = pathways.select_rows(name, study.examples, 4 if name == "heads" else None)
    shards = (rows[start : start + shard_rows] for start in range(0, len(rows), shard_rows))
    parts = [pathways.run_experiment(name, model, shard, **study.known) for shard in shards]
    return pathways.merge_tables([{"skipped": skipped}, *parts])


@pytest.fixture(scope="module")
def results(model, study):
    return {name: run(name, model, study) for name in pathways.EXPERIMENTS}


def in_order(table):
    return table.sort_values(list(table.columns[:-1].drop("before", errors="ignore")))


@pytest.mark.parametrize("name", pathways.EXPERIMENTS)
def test_sharding_changes_nothing(name, model, study, results):
    for key, table in run(name, model, study, shard_rows=3).items():
        both = (in_order(t).reset_index(drop=True) for t in (table, results[name][key]))
        pd.testing.assert_frame_equal(*both, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", pathways.EXPERIMENTS)
def test_every_test_row_is_measured_or_skipped_with_a_reason(name, study, results):
    tables = results[name]
    measured = pd.concat([tables["effects"], tables["sweeps"], tables["saliency"]])
    measured = measured.fillna({"experiment": name})
    for part in SWAPS if name == "token_patching" else [name]:
        skipped = tables["skipped"][tables["skipped"]["experiment"].isin([name, part])]
        ran = where(measured, experiment=part)["id"].unique()
        assert len(ran)
        assert sorted([*ran, *skipped["id"]]) == sorted(where(study.examples, split="test")["id"])


def test_a_question_with_no_other_words_has_no_control(results):
    skipped = results["random_knockout"]["skipped"]
    assert set(skipped["reason"]) == {"no other tokens in the question"}
    assert (skipped["id"].astype(int) % 8 == 0).all()


def test_stored_values_are_what_the_primitives_give(model, study, results):
    test = (study.examples["split"] == "test").tolist()
    batch, probes = study.batch[test], study.analysis.probes["resid_post/final"]
    lines = where(study.analysis.tables["positions"], position="resid_post/final")
    np.testing.assert_allclose(lines["before"], al.read(model, batch, probes).ravel(), atol=1e-4)
    after = pathways.knockout(model, batch, probes)
    np.testing.assert_allclose(lines["after"], after.ravel(), atol=1e-4)
    before = al.read(model, batch, study.analysis.probes[pathways.DEFAULT_POSITION])
    lines = results["answer_only"]["effects"]
    np.testing.assert_allclose(lines["before"], before.ravel(), atol=1e-4)


def test_the_summary_has_every_experiment_and_the_main_curves_at_nine_positions(study, results):
    tables = pathways.merge_tables([study.analysis.tables, *results.values()])
    summary = pathways.summarize({"examples": study.examples, **tables})
    places = summary.groupby("measure")["position"].nunique()
    assert (places[["knockout", "random_knockout", "accuracy", "probe_auroc"]] == 9).all()
    assert (places[[*SWAPS, "answer_only", "saliency_later", "window", "heads"]] == 1).all()
    assert not summary.duplicated(list(summary.columns[:6])).any()
    assert set(where(summary, measure="heads")["x"]) == {0, 1, 2, 3}
    assert summary["n"].max() == (study.examples["split"] == "test").sum()
    claims = sum(len(experiment.claims) for experiment in DEFINITIONS.values())
    assert len(pathways.findings(summary, position="attn_out/before")) == claims >= 13
