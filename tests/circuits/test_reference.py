"""Agreement with TransformerLens's own tools, with the EAP-IG package, and with Wang et al."""

import os
from pathlib import Path

import pandas as pd
import pytest
import torch

import anchorlens as al
from benchmarks import circuits
from benchmarks.greater_than import GreaterThan
from benchmarks.table import difference
from tests.test_benchmarks import bench
from tests.tiny import HOOKED

pytestmark = pytest.mark.slow
DATA = Path(os.environ.get("ANCHORLENS_DATA", "no data"))


@pytest.mark.skipif(HOOKED, reason="TransformerLens 3.9 has neither tool")
@pytest.mark.parametrize("work", ["edges", "paths"])
@torch.no_grad()
def test_transformer_lens_gives_our_numbers(work):
    (benchmark,) = circuits.BENCHMARKS[work](bench("gpt2"), 2)
    ours = torch.as_tensor(benchmark.ours().tolist())
    assert float(difference(ours, [benchmark.peers["lens"][0]()])) < 1e-3 * ours.std()


@pytest.mark.skipif(not (DATA / "greater_than.csv").exists(), reason="needs ANCHORLENS_DATA")
def test_the_greater_than_circuit_is_the_references():
    model, rows = al.load_model("gpt2"), pd.read_csv(DATA / "greater_than.csv")
    task = GreaterThan.of(model, rows.clean, rows.corrupted, rows.year)
    work = model, task.clean, task.corrupted, task.readout
    reference = pd.read_csv(DATA / "greater_than_edges.csv").groupby("method")
    for method, steps, size, value in [("eap", 1, 173, 0.713), ("eap_ig", 5, 154, 0.767)]:
        edges = al.attribute_edges(*work, steps=steps)
        both = reference.get_group(method).merge(edges.to_frame(), on=["sender", "receiver"])
        assert len(both) == 200
        assert (both.score_x + both.score_y).abs().max() < 1e-4  # Theirs is the fall.
        assert len(circuit := edges.top(200).prune()) == size
        assert circuit.evaluate(*work).mean() == pytest.approx(value, abs=1e-3)
    assert edges.top(154, connected=True, supporting=True).evaluate(*work).mean() > 0.77
