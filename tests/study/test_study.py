import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import anchorlens as al
from anchorlens import AnchorlensError, pathways, qa
from anchorlens.study.settings import EXPERIMENTS
from tests.study import toy


def test_the_folder_holds_the_documented_files(study):
    def columns(name):
        return set(pd.read_parquet(study.folder / f"{name}.parquet"))

    assert {"id", "dataset", "question", "response", "correct", "split", "excluded"} <= columns(
        "examples"
    )
    assert columns("effects") == {"id", "dataset", "experiment", "layer", "before", "after"}
    assert {"dataset", "method", "auroc", "low", "high"} <= columns("detectors")
    assert study.report.stat().st_size > 0
    suffixes = {path.suffix for path in study.folder.rglob("*") if path.is_file()}
    assert suffixes <= {".json", ".parquet", ".safetensors", ".html", ""}


def test_every_experiment_runs_by_default_and_is_timed(study):
    assert list(study.info["experiments"]) == list(EXPERIMENTS)
    assert {"answer", "probes", "idk", *pathways.EXPERIMENTS} <= set(study.info["seconds"])
    assert all(len(table) for table in study.tables.values())
    methods = {"plain_probe", "probe", "mixture_of_probes", "pathway_reweighting", "p_true"}
    assert methods | {"default"} <= set(study.detectors["method"])
    assert study.figure("knockout").data
    assert "knockout" in study.figures


def test_shards_give_what_the_primitives_give_on_all_rows_at_once(study, speaker):
    kept = study.examples[study.examples["excluded"].isna()].reset_index(drop=True)
    batch = qa.encode_answers(speaker, kept, qa.Prompt.from_json(json.dumps(study.info["prompt"])))
    train = (kept["split"] == "train").to_numpy()
    activations = al.read(speaker, batch, pathways.POSITIONS[pathways.DEFAULT_POSITION])
    labels = kept["correct"].to_numpy(bool)
    probes = al.fit_probes(activations, labels, rows=train, groups=kept["group"])
    probes = replace(probes, bias=probes.bias - logit(labels[train].mean()))  # Equal priors.
    curve = al.sweep(speaker, batch, al.Knockout("exact_question"), probes, al.cumulative())
    lines = study.effects[study.effects["experiment"] == "knockout"]
    for column, expected in {"before": curve.baseline, "after": curve.intervened}.items():
        found = lines.pivot(index="id", columns="layer", values=column).loc[kept["id"]]
        np.testing.assert_allclose(found[~train], expected.numpy()[~train], atol=1e-3)
    assert curve.effect.abs().max() > 0.01


def test_a_held_model_with_several_tables_and_named_columns(model, tmp_path):
    good = toy.with_responses(40).rename(columns={"question": "Frage"})
    data = {"good": good, "all wrong": good.assign(answer="Oslo")}
    settings = toy.SETTINGS | {"skip": ["positions", "heads", "pathway_reweighting", "idk"]}
    study = al.run_study(model, data, columns={"question": "Frage"}, out=tmp_path, **settings)
    facts = study.info["datasets"]
    assert facts["good"]["problem"] is None
    assert facts["all wrong"]["problem"] in str(study)
    assert study.examples["dataset"].value_counts().to_dict() == {"good": 40, "all wrong": 40}
    assert set(study.effects["dataset"]) == set(study.detectors["dataset"]) == {"good"}
    assert set(study.positions["position"]) == {pathways.DEFAULT_POSITION}
    assert not {"heads", "idk"} & {*study.summary["measure"], *study.info["seconds"]}
    assert (
        study.detector()
        .score(model, ["What is the capital of Peru?"], ["Lima"])["p_correct"]
        .notna()
        .all()
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"answer": "Oslo"}, "0 right"), ({"response": ""}, r"empty response \(20\)")],
    ids=["none right", "none usable"],
)
def test_a_study_that_can_fit_no_probe_says_so_and_keeps_the_answers(
    model, tmp_path, change, cause
):
    rows = toy.with_responses(20).assign(**change)
    with pytest.raises(AnchorlensError, match=rf"(?s){cause}.*The answers are in"):
        al.run_study(model, rows, out=tmp_path, **toy.SETTINGS)
    assert len(al.load_study(tmp_path).examples) == 20


def test_prompts_of_2000_tokens_run_and_longer_ones_are_excluded(tmp_path):
    folder = toy.save_speaker(tmp_path / "model", max_position_embeddings=2200)
    rows = toy.half_known(al.load_model(folder), 24)
    for row, repeats in enumerate([2000, 2000, 2300]):
        rows.loc[row, "question"] = " is" * repeats + " " + rows.loc[row, "question"]
    study = al.run_study(folder, rows, out=tmp_path / "run", **toy.BARE)
    assert study.examples["excluded"].dropna().to_dict() == {2: "longer than the context"}
    assert study.info["excluded"] == {"longer than the context": 1}
    assert set(study.examples["id"][:2]) <= set(study.effects.dropna()["id"])


def test_test_rows_of_one_class_are_named_as_the_cause_of_a_missing_auroc(model, tmp_path):
    rows = toy.with_responses(40)
    rows.loc[pathways.split_by_subject(rows)["split"] == "test", "answer"] = "Oslo"
    assert "all right or all wrong" in str(al.run_study(model, rows, out=tmp_path, **toy.BARE))
