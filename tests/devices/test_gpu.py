"""The same numbers on a CUDA device as on the CPU."""

import pytest
import torch

import anchorlens as al
from tests.core.oracle import close, ragged_batch, random_probes
from tests.tiny import save_tiny

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
PLACES = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"]
SPREAD = dict.fromkeys(PLACES, 0) | dict.fromkeys(["model.layers.2", "model.norm", "lm_head"], 1)


@pytest.mark.parametrize(
    ("placement", "dtype", "tolerance"),
    [
        ({}, "float32", 1e-3),
        ({}, "bfloat16", 0.5),
        ({}, "float16", 0.1),
        ({"device_map": SPREAD}, "float32", 1e-3),
    ],
)
def test_cuda_equals_the_cpu(tmp_path, placement, dtype, tolerance):
    if placement and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    folder, batch = save_tiny(tmp_path), ragged_batch("left")
    cpu, gpu = al.load_model(folder, device="cpu"), al.load_model(folder, dtype=dtype, **placement)
    edit = al.Knockout("span") + al.Patch("span", ragged_batch(seed=1), "v")
    for run, readout in [
        (al.sweep, al.LogProb("answer")),
        (al.sweep, random_probes(cpu)),
        (al.attribute, al.LogitDiff(5, 9)),
    ]:
        found = run(gpu, batch, edit, readout)
        assert found.route == "engine"
        close(found.intervened, run(cpu, batch, edit, readout).intervened, tolerance)
    first = [torch.cat(al.generate(m, batch, max_new_tokens=1).logits) for m in (gpu, cpu)]
    close(*first, tolerance)
