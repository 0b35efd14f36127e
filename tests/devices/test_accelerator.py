"""The primitives, a study and the docs' recipes run on a device that is not the CPU."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import save_tiny

TESTS = Path(__file__).with_name("on_accelerator.py")


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_the_simulated_accelerator(marks):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, "-p", "no:cacheprovider", TESTS]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.mark.slow
def test_each_worker_fits_its_probes_on_its_models_device(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += ["-m", "tests.devices.study_worker", save_tiny(tmp_path / "model"), tmp_path]
    done = subprocess.run(
        command, cwd=TESTS.parents[2], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-8000:]
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)] == ["simulated:0"] * 2
