"""Whole studies in processes of their own: killed, shared out, offloaded and ten times the size."""

import multiprocessing
import random
import socket
import subprocess
import sys
import time

import psutil
import pytest

import anchorlens as al
from anchorlens.cli import main
from tests.study import toy

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="forks")]

HEAVY = [
    "anchorlens.study.run",
    "anchorlens.qa.answers",
    "anchorlens.qa.followups",
    "transformer_lens.model_bridge.sources",
    "transformers.models.llama.modeling_llama",
]


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def flags(speaker_folder, questions):
    return ["--model", str(speaker_folder), "--data", str(questions), "--limit", "48", *toy.FLAGS]


def start(flags, out):
    """Fork a study from a process that has imported everything, so that it starts at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(HEAVY)
    process = context.Process(target=main, args=(["study", *flags, "--out", str(out)],))
    process.start()
    return process


def finish(flags, out):
    start(flags, out).join()
    return al.load_study(out)


def test_twenty_kills_change_no_table(flags, tmp_path):
    process, began = start(flags, tmp_path / "unbroken"), time.monotonic()
    process.join()
    duration, unbroken = time.monotonic() - began, al.load_study(tmp_path / "unbroken")
    moments, kills, finished = random.Random(0), 0, 0
    while kills < 20:
        out = tmp_path / f"killed-{finished}"
        process = start(flags, out)
        process.join(moments.uniform(0, 0.4 * duration))
        if process.is_alive():
            process.kill()
            process.join()
            kills += 1
        else:
            toy.assert_same_tables(al.load_study(out), unbroken)
            finished += 1
    toy.assert_same_tables(finish(flags, out), unbroken)
    assert not list(out.rglob("*.partial"))


def test_two_processes_give_the_tables_of_one(flags, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    aloud = [flag for flag in flags if flag != "--quiet"]
    command = [*torchrun, "-m", "anchorlens", "study", *aloud, "--out", tmp_path / "two"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert (done.returncode, done.stdout.count("Report:")) == (0, 1), done.stderr
    assert (done.stderr.count("] Fitting the probes"), done.stderr.count("%|")) == (1, 0)
    toy.assert_same_tables(al.load_study(tmp_path / "two"), finish(flags, tmp_path / "one"))


def test_eighty_layers_with_some_on_disk(tmp_path):
    scaling = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
    scaling |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    shape = {"num_hidden_layers": 80, "num_attention_heads": 8, "num_key_value_heads": 1}
    folder = toy.save_speaker(tmp_path / "model", rope_parameters=scaling, **shape)
    places = {f"model.layers.{layer}": "disk" if layer % 10 == 5 else "cpu" for layer in range(80)}
    ends = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    offloaded = {
        "device_map": places | dict.fromkeys(ends, "cpu"),
        "offload_folder": tmp_path / "o",
    }
    rows = toy.half_known(al.load_model(folder), 24)
    settings = toy.SETTINGS | {"sample": {"heads": 1, "window": 1}, "shard_rows": 24}
    spread = al.run_study(folder, rows, out=tmp_path / "spread", **settings, **offloaded)
    whole = al.run_study(folder, rows, out=tmp_path / "whole", **toy.BARE | {"shard_rows": 24})
    assert all(len(table) for table in spread.tables.values())
    knockout = spread.effects[spread.effects["experiment"] == "knockout"]
    assert knockout["layer"].max() == 79
    assert knockout["after"].tolist() == pytest.approx(whole.effects["after"].tolist(), abs=1e-3)


def cost(flags, out):
    """Processor seconds and peak resident bytes."""
    process, seconds, peak = start(flags, out), 0.0, 0
    watched = psutil.Process(process.pid)
    while process.is_alive():
        try:
            seconds, peak = sum(watched.cpu_times()[:2]), max(peak, watched.memory_info().rss)
        except psutil.NoSuchProcess:
            break
        time.sleep(0.02)
    process.join()
    return seconds, peak


def test_ten_times_the_rows_take_ten_times_as_long_and_little_more_memory(tmp_path):
    # Wide, so that the larger run's activations (0.4 GB) would show if they were kept in memory.
    wide = {"hidden_size": 1024, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    folder = toy.save_speaker(tmp_path / "model", **wide)
    toy.with_responses(1600).to_csv(tmp_path / "rows.csv", index=False)
    flags = ["--model", str(folder), "--data", str(tmp_path / "rows.csv"), *toy.FLAGS]
    flags += ["--shard-rows", "128"]
    small, large = (cost([*flags, "--limit", str(n)], tmp_path / str(n)) for n in (160, 1600))
    assert len(al.load_study(tmp_path / "1600").examples) == 1600
    print(f"seconds and bytes: {small}, then {large}")
    assert large[0] <= 11 * small[0], (small, large)
    assert large[1] <= 1.3 * small[1], (small, large)
