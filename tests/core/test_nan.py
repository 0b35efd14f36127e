"""A row whose activations are NaN leaves the results of the other rows as they were."""

import pytest
import torch

import anchorlens as al
from tests.circuits.cases import ANSWER, paired
from tests.core.oracle import close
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
