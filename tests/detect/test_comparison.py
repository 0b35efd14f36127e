"""The comparison: its figures, and that labels reach only what they should."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from anchorlens import AnchorlensError, detect
from anchorlens.detect import baselines, features, mixture, reweighting
from anchorlens.detect.comparison import TRAINED


def synthetic(rows=600, seed=0, dataset="made"):
    """Two pathways, which knockout tells apart and which hold the truth in different features."""
    rng = np.random.default_rng(seed)
    correct, second = rng.random(rows) < 0.4, rng.random(rows) < 0.5
    names = [*features.UNTOUCHED, features.KNOCKED_OUT, "question_only"]
    arrays = {name: rng.normal(size=(rows, 3, 12)) for name in names}
    truth, answer = 2.0 * correct - 1, arrays["mlp_out/answer"]
    answer[:, 1, 0] += 2 * (2 * second - 1)
    answer[:, 1, 1] += 0.6 * truth
    answer[:, 1, 2] += truth * (2 * second - 1)
    arrays[features.KNOCKED_OUT] = answer * np.where(second, -1, 1)[:, None, None]
    arrays["mlp_out/subject"][..., 0] += 0.4 * truth[:, None]
    log_probs = [-np.exp(rng.normal(-0.4 * sign, 1, rng.integers(1, 4))) for sign in truth]
    table = pd.DataFrame({"id": np.arange(rows), "dataset": dataset, "correct": correct}).assign(
        question=[f"{dataset} {row}?" for row in range(rows)],
        response=["x" * n for n in rng.integers(1, 9, rows)],
        token_log_probs=log_probs,
        token_logits=[values + 10 for values in log_probs],
        response_log_probs=log_probs,
        group=np.arange(rows) // 2,
        split=np.where(np.arange(rows) < rows / 2, "train", "test"),
    )
    return detect.Evidence(table, {k: torch.tensor(v).float() for k, v in arrays.items()})


def relabelled(evidence, labels):
    return replace(evidence, table=evidence.table.assign(correct=labels))


@pytest.fixture(scope="module")
def made():
    return synthetic(1600)


@pytest.fixture(scope="module")
def comparison(made):
    return detect.compare(made, {"p_true": np.where(np.arange(1600) % 9, 0.5, np.nan)})


def test_the_table_follows_from_the_scores(made, comparison):
    table = comparison.detectors.set_index("method")
    for method, rows in comparison.scores.dropna().groupby("method"):
        assert table.auroc[method] == pytest.approx(roc_auc_score(rows.correct, rows.score))
        assert table.n[method] == len(rows)
    assert set(comparison.scores.id) == set(made.table.id[made.test])
    assert table.eval("low <= auroc <= high and seed_low <= auroc <= seed_high").all()
    whole = table.drop("p_true")
    np.testing.assert_allclose(whole.difference, whole.auroc - table.auroc.plain_probe, atol=1e-6)
    np.testing.assert_allclose(whole.lead, table.auroc.default - whole.auroc, atol=1e-6)
    assert (table.seeds[[*TRAINED, "default"]] == 3).all()
    assert table.seed_low.mixture_random_gate < table.seed_high.mixture_random_gate


def test_paired_bands_are_narrower_than_separate_ones(comparison):
    probe = comparison.detectors.set_index("method").loc["probe"]
    assert probe.difference_high - probe.difference_low < (probe.high - probe.low) / 2


def test_the_mixture_wins_where_pathways_differ_and_its_ablations_do_not(comparison):
    auroc = comparison.detectors.set_index("method").auroc
    others = auroc[["probe", "mixture_random_gate", "mixture_no_split"]]
    assert auroc.mixture_of_probes > others.max() + 0.03


def test_default_joins_its_sources_and_is_calibrated(comparison):
    table = comparison.detectors.set_index("method")
    assert (table.lead_low[["plain_probe", "probe", "probability_mean"]] > 0).all()
    assert table.ece.default < 0.05


def test_plain_probe_is_the_published_recipe(made):
    scores, layer = baselines.plain_probe(made.blind())
    values, train = made.arrays["mlp_out/answer"][:, 1].numpy(), ~made.test
    expected = LogisticRegression().fit(values[train], made.table.correct[train])
    assert layer == 1
    np.testing.assert_allclose(scores, expected.predict_proba(values)[:, 1], atol=1e-6)


def test_token_scores_summarise_the_exact_answer():
    table = pd.DataFrame({"token_logits": [[1.0, 5.0]], "token_log_probs": [np.log([0.2, 0.6])]})
    scores = {name: values.item() for name, values in baselines.token_scores(table).items()}
    expected = {"logit_mean": 3, "logit_min": 1, "logit_max": 5}
    expected |= {"probability_mean": 0.4, "probability_min": 0.2, "probability_max": 0.6}
    assert scores == pytest.approx(expected)


def test_with_shuffled_labels_every_trained_method_is_at_chance(made):
    labels = np.random.default_rng(0).permutation(made.table.correct)
    table = detect.compare(relabelled(made, labels), seeds=[0]).detectors
    assert (table.auroc - 0.5).abs().max() < 0.0625  # Three standard errors.


def test_with_shuffled_labels_reweighting_is_at_chance(model, answers, evidence):
    aurocs, test = [], evidence.test
    for seed in range(6):
        labels = np.random.default_rng(seed).permutation(evidence.table.correct.astype(bool))
        shuffled = relabelled(evidence, labels)
        scores = detect.reweight(model, answers.batch, shuffled, seeds=[0], steps=2)
        aurocs.append(roc_auc_score(labels[test], scores[test, 0]))
    assert abs(np.mean(aurocs) - 0.5) < 0.1


def test_no_test_label_reaches_a_parameter_or_a_score(model, answers, evidence):
    def fitted(labels):
        data = relabelled(evidence, labels)
        given = detect.reweight(model, answers.batch, data, seeds=[0], steps=2)
        result = detect.compare(data, {"pathway_reweighting": given}, seeds=[0])
        return result.scores.groupby("method").score.agg(tuple), result.scorer.tensors()

    labels = evidence.table.correct.to_numpy(bool)
    scores, parameters = fitted(labels)
    flipped_scores, flipped_parameters = fitted(labels ^ evidence.test)
    assert scores.equals(flipped_scores)
    assert all(torch.equal(parameters[name], flipped_parameters[name]) for name in parameters)
    changed = fitted(labels ^ ~evidence.test)[0] != scores
    assert changed[[*TRAINED, "pathway_reweighting", "default"]].all()


def test_reweighting_trains_its_strengths_through_the_frozen_model(model, answers, evidence):
    data, batch = evidence.blind(), answers.batch
    start, net, alone = (reweighting.ReweightedProbe(data) for _ in range(3))
    before = [(p.clone(), p.requires_grad) for p in model.parameters()]
    with torch.no_grad():
        reweighting.train(
            model, batch, [net, reweighting.ReweightedProbe(evidence.blind(1))], steps=4
        )
        reweighting.train(model, batch, [alone], steps=4)
    torch.testing.assert_close(net.raw_alpha, alone.raw_alpha, atol=1e-3, rtol=0)
    moved = (net.raw_alpha != start.raw_alpha).all(0)
    assert moved.tolist() == [layer <= data.probe.best_layer for layer in range(3)]
    assert not torch.equal(net.weight, start.weight)
    net.pi = torch.tensor([1.0, 0.0])
    alpha_q, alpha_a = (net.factor(torch.arange(2)) - 1) * torch.tensor([[1], [-1]])
    assert (alpha_q > 0).all() and (alpha_a > 0).all()  # noqa: PT018
    for parameter, (value, wanted) in zip(model.parameters(), before, strict=True):
        assert torch.equal(parameter, value)
        assert (parameter.grad, parameter.requires_grad) == (None, wanted)


def test_a_pathway_without_members_leaves_the_common_probe():
    made = synthetic(200)
    same = {features.KNOCKED_OUT: made.arrays["mlp_out/answer"]}
    data = replace(made, arrays={**made.arrays, **same}).blind()
    mixed, alone = mixture.mixture_of_probes(data), baselines.probe(data)
    np.testing.assert_allclose(mixed.scores, alone.scores, atol=2e-3)


def test_one_class_in_test_gives_a_note_and_no_figure():
    made = synthetic(100)
    table = detect.compare(relabelled(made, made.table.correct & ~made.test), seeds=[0]).detectors
    assert table.auroc.isna().all()
    assert table.note.notna().all()


def test_transfer_leaves_out_questions_that_the_fit_saw(made, comparison):
    other = synthetic(200, seed=1, dataset="other")
    other.table.loc[190:, "question"] = made.table.question[:10].to_numpy()
    inverse = relabelled(other, ~other.table.correct)
    table = detect.transfer({"a": comparison.scorer}, {"a": made, "b": other, "c": inverse})
    assert table[["n", "shared"]].to_numpy().tolist() == [[800, 0], [90, 10], [90, 10]]
    assert table.auroc[0] == comparison.detectors.set_index("method").auroc.default
    assert table.auroc[1] == pytest.approx(1 - table.auroc[2])
    assert table.auroc[1] > 0.8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group": 0}, "share a group"),
        ({"correct": None}, "must be graded"),
        ({"correct": False}, "all one class"),
        ({"split": "train"}, "test rows"),
    ],
)
def test_bad_tables_are_named(made, change, message):
    with pytest.raises(AnchorlensError, match=message):
        detect.compare(replace(made, table=made.table.assign(**change)))
