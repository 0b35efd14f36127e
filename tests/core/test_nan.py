"""A row whose activations are NaN leaves the results of the other rows as they were."""

import pytest
import torch

import anchorlens as al
from tests.circuits.cases import ANSWER, paired
from tests.core.oracle import close, ragged_batch
from tests.tiny import tiny_model

BATCH, DONOR = paired()
ABLATE = al.Ablate("span", "mlp_out")
CALLS = {
    "read": lambda model, _: al.read(model, BATCH, ANSWER),
    "patching": lambda model, _: al.sweep(model, BATCH, al.Patch("span", DONOR), ANSWER).effect,
    "gradient": lambda model, _: al.attribute(model, BATCH, ABLATE, ANSWER).effect,
    "integrated": lambda model, _: (
        al.attribute(model, BATCH, ABLATE, ANSWER, method="integrated", steps=2).effect
    ),
    "circuit": lambda model, circuit: circuit.evaluate(model, BATCH, DONOR, ANSWER),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("row", "column"), [(1, 1), (2, 5)])
def test_a_nan_stays_in_its_row(call, row, column):
    model = tiny_model(tie_word_embeddings=False, num_hidden_layers=2)
    circuit = al.attribute_edges(model, BATCH, DONOR, ANSWER).top(20)
    expected = CALLS[call](model, circuit)
    with torch.no_grad():
        model.W_E[BATCH.tokens[row, column]] = torch.nan
    found, others = CALLS[call](model, circuit), torch.arange(len(BATCH)) != row
    assert found[row].isnan().all()
    close(found[others], expected[others])


def spoiling(at, value, layer):
    """An edit that puts a value into one feature of the second row."""

    def spoil(x, where):
        return x.masked_fill((where.row == 1)[:, None] & (torch.arange(x.shape[-1]) == 5), value)

    return al.Transform(at, spoil, "mlp_out").at([layer])


def test_beside_a_hook_a_step_that_removes_an_overflow_is_finite():
    model, held = tiny_model(), spoiling("span", torch.inf, 0)
    with model.hooks([("hook_embed", lambda x, hook: None)]):
        found = al.sweep(model, ragged_batch(), ABLATE, al.LogProb("answer"), under=held)
    expected = al.sweep(model, ragged_batch(), ABLATE, al.LogProb("answer"))
    close(found.intervened[:, 0], expected.intervened[:, 0])
    assert found.intervened[1, 1:].isnan().all()


@pytest.mark.parametrize("method", [{}, {"method": "integrated", "steps": 2}])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_gradient_that_is_nan_stays_in_its_row(method, value):
    model, batch, others = tiny_model(), ragged_batch(), [0, 2, 3, 4]
    work = model, batch, ABLATE, al.LogProb("answer")
    found = al.attribute(*work, under=spoiling("all", value, 2), **method)
    close(found.effect[others], al.attribute(*work, **method).effect[others])


def test_a_loss_that_is_nan_for_one_row_leaves_the_gradients_of_the_others():
    model, batch, others = tiny_model(), ragged_batch(), [0, 2, 3, 4]

    def gradients(weights):
        shifts = torch.zeros(len(batch), model.cfg.d_model, requires_grad=True)
        edit = al.Transform("span", lambda x, where: x + shifts[where.row])
        al.backward(model, batch, edit, al.LogProb("answer"), lambda v, rows: v @ weights[rows])
        return shifts.grad

    found = gradients(torch.tensor([1, torch.nan, 1, 1, 1]))
    assert found[1].isnan().all()
    close(found[others], gradients(torch.ones(5))[others])
