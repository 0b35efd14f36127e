"""The same numbers on a CUDA device as on the CPU."""

import os
import subprocess
import sys

import pytest
import torch

import anchorlens as al
from tests.core.oracle import close, ragged_batch, random_probes
from tests.core.test_families import rows
from tests.devices.test_accelerator import TESTS
from tests.families import decoder_classes, family_module
from tests.tiny import HOOKED, save_tiny, tiny_tokenizer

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


def test_all_that_runs_on_the_simulated_accelerator_runs_on_cuda():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", TESTS]
    env = os.environ | {"TEST_DEVICE": "cuda"}
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.mark.skipif(HOOKED, reason="Most families need version 4.")
@pytest.mark.parametrize("name", decoder_classes())
def test_each_family_takes_the_same_route_and_gives_the_same_numbers(name):
    def outcome(device, dtype=torch.float32):
        module = family_module(name, dtype).to(device)
        model, batch = al.load_model(module, tokenizer=tiny_tokenizer()), rows()
        route = al.route(model, int(batch.lengths.max()))
        edit = al.Knockout("span") if route.name == "engine" else None
        found = [al.read(model, batch, al.LogProb("answer"), edit=edit)]
        found += [
            torch.cat(al.generate(model, b, max_new_tokens=4).logits) for b in (batch, batch[:1])
        ]
        return (route.name, route.fused), found

    try:
        route, expected = outcome("cpu")
    except (ImportError, al.AnchorlensError) as error:
        pytest.skip(str(error))
    same_route, found = outcome("cuda")
    assert same_route == route
    close(torch.cat(found), torch.cat(expected), 1e-3)
    assert outcome("cuda", torch.bfloat16)[0] == outcome("cpu", torch.bfloat16)[0]
