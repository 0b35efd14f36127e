"""The probe solver, judged by scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

from anchorlens import AnchorlensError, fit_probes
from anchorlens.probes import apply_probes, cross_fit, stored
from anchorlens.probes.folds import assign_folds


def make(rows=120, layers=3, width=20, rate=0.35, seed=0):
    """Correlated, unevenly scaled, heavy-tailed features; the last layer tells most."""
    rng = np.random.default_rng(seed)
    labels = np.arange(rows) < rate * rows
    values = rng.standard_t(4, (rows, layers, width)) + 2 * rng.normal(size=(rows, layers, 1))
    values[..., :4] += labels[:, None, None] * np.linspace(0, 3, layers)[:, None]
    values = values * rng.lognormal(0, 2, (layers, width)) + rng.normal(size=(layers, width))
    return torch.tensor(values, dtype=torch.float32), labels


def reference(values, labels, l2, rows=slice(None)):
    standard = StandardScaler().fit_transform(values.double().numpy())
    fitted = LogisticRegression(C=1 / l2, solver="newton-cholesky", tol=1e-10)
    return fitted.fit(standard[rows], labels[rows]).predict_proba(standard)[:, 1]


@pytest.mark.parametrize("l2", [0.1, 1.0, 300.0])
@pytest.mark.parametrize(
    ("rows", "width", "rate"), [(200, 10, 0.5), (40, 150, 0.3), (300, 60, 0.02), (60, 1, 0.9)]
)
def test_probabilities_equal_scikit_learns(rows, width, rate, l2):
    values, labels = make(rows, 2, width, rate)
    ours = fit_probes(values, labels, l2=l2, tolerance=1e-6)(values)
    for layer in range(2):
        expected = reference(values[:, layer], labels, l2)
        np.testing.assert_allclose(ours[:, layer], expected, atol=5e-4)
    assert np.abs(ours[:, 1].numpy() - reference(values[:, 1], labels, 10 * l2)).max() > 2e-3


def test_strength_and_out_of_fold_scores_equal_a_loop_over_folds():
    values, labels = make()
    grid = [1.0, 30.0, 1000.0]
    fit = cross_fit(values, labels, l2=grid, tolerance=1e-6)
    fold = fit.fold.numpy()
    for layer in range(3):
        scores = {
            l2: sum(
                reference(values[:, layer], labels, l2, fold != k) * (fold == k) for k in range(5)
            )
            for l2 in grid
        }
        best = min(grid, key=lambda l2, scores=scores: log_loss(labels, scores[l2]))
        assert fit.l2[layer] == best
        np.testing.assert_allclose(fit.predict(values)[:, layer], scores[best], atol=5e-4)
    assert fit.best_layer == 2
    assert len(set(fit.l2.tolist())) > 1


def test_a_chosen_strength_can_be_reused():
    values, labels = make()
    fit = cross_fit(values, labels)
    again = fit_probes(values, labels, l2=fit.l2)
    torch.testing.assert_close(again(values), fit.probes(values), atol=3e-3, rtol=0)


def test_groups_stay_whole_and_classes_spread():
    groups = np.repeat(np.arange(40), 3)
    labels = groups < 5
    fold = assign_folds(labels, groups, seed=3)
    assert (fold.reshape(40, 3) == fold[::3, None]).all()
    assert sorted(fold[labels][::3]) == [0, 1, 2, 3, 4]
    assert (fold != assign_folds(labels, groups, seed=4)).any()


def test_groups_keep_near_copies_from_inflating_the_auroc():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(80), 4)
    values, labels = rng.normal(size=(80, 1, 100))[groups], (rng.random(80) < 0.5)[groups]
    assert cross_fit(values, labels).auroc > 0.95
    assert cross_fit(values, labels, groups=groups).auroc < 0.65


def test_other_rows_are_never_read():
    values, labels = make()
    train = np.arange(120) % 2 == 0
    fit = cross_fit(values, labels, rows=train)
    spoilt = values.masked_fill(torch.tensor(~train)[:, None, None], torch.nan)
    blind = cross_fit(spoilt, np.where(train, labels, None), rows=train)
    assert torch.equal(fit.probes.weight, blind.probes.weight)
    torch.testing.assert_close(fit.predict(values)[~train], fit.probes(values[~train]))


def test_a_store_is_read_in_chunks_that_shrink_as_rows_grow(monkeypatch):
    class Store:
        def __init__(self, values):
            self.values, self.shape, self.largest = values, values.shape, 0

        def __getitem__(self, index):
            self.largest = max(self.largest, self.values[index].numel())
            return self.values[index]

    for rows in (30, 300):
        values, labels = make(rows, layers=12)
        whole = fit_probes(values, labels, l2=5.0, tolerance=1e-6).logits(values)
        with monkeypatch.context() as patch:
            patch.setattr(stored, "CPU_CHUNK_FLOATS", 6000)
            store = Store(values)
            logits = apply_probes(fit_probes(store, labels, l2=5.0, tolerance=1e-6), store)
        assert store.largest == 6000
        torch.testing.assert_close(logits, whole, atol=2e-3, rtol=0)


def test_labels_by_layer_leave_a_gap_where_a_class_is_missing():
    values, labels = make()
    fit = cross_fit(values, np.stack([labels & False, labels, ~labels], 1))
    assert fit.predict(values)[:, 0].isnan().all()
    assert fit.auroc[0].isnan()
    assert fit.best_layer == 2
    assert fit.probes(values)[labels, 2].mean() < 0.3


def test_constant_features_half_precision_and_gradients_do_no_harm():
    values, labels = make()
    values[:, 0], values[:, 1, :5] = 0.1, 1234.567
    probes = fit_probes(values.bfloat16().requires_grad_(), labels)
    assert probes.weight.dtype == torch.float32
    assert not probes.weight.requires_grad
    assert not probes.weight[0].any()
    np.testing.assert_allclose(probes(values)[:, 0], labels.mean(), atol=1e-3)
    assert not fit_probes(values, labels).weight[1, :5].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.zeros(120)}, "all one class .0 right, 120 wrong.*easier"),
        ({"labels": np.arange(120) > 1}, "too few.*118 right, 2 wrong.*harder"),
        ({"groups": np.arange(120) < 42}, "2 subjects"),
        ({"rows": np.zeros(120, bool)}, "0 right, 0 wrong"),
        ({"rows": [500]}, "`rows`"),
        ({"labels": np.ones(7)}, "shape"),
        ({"labels": np.full(120, np.nan)}, "true or false"),
        ({"groups": [1, 2]}, "`groups`"),
        ({"activations": torch.ones(120, 4)}, r"\[example, layer, d\]"),
        ({"activations": torch.full((120, 2, 4), torch.inf)}, "layer 0 are not all finite"),
        ({"l2": 0}, "positive"),
        ({"l2": torch.ones(7)}, "each of 3 layers"),
        ({"folds": 1}, "2 folds"),
        ({"tolerance": 0}, "tolerance"),
    ],
)
def test_bad_input_is_named(change, message):
    values, labels = make()
    with pytest.raises(AnchorlensError, match=message):
        fit_probes(**{"activations": values, "labels": labels} | change)
