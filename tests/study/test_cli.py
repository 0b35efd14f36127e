import csv
import io
import json
import os
import subprocess
import sys

import pandas as pd
import pytest
from transformers import LlamaConfig, T5Config

from anchorlens import load_study
from anchorlens.cli import main
from anchorlens.cli.parser import parse_arguments
from anchorlens.study.settings import EXPERIMENTS
from tests.study import toy

FORMULAS = ["=1+1 is the capital of Peru?", "@Rome is in what country?", "-Lima, or +Paris?"]


def run(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return status, *capsys.readouterr()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "anchorlens", "study", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--dry-run" in done.stdout
    assert all(name in done.stdout for name in EXPERIMENTS)
    assert "pydantic" in imported
    assert not imported & {"torch", "numpy", "pandas", "transformers", "plotly"}


def test_lists_and_pairs_may_be_split_over_flags_and_other_settings_stay_absent():
    flags = "--skip heads idk --skip window --columns question=a=b answer=c --columns context="
    assert parse_arguments(["study", *flags.split(), "--data", "a,b.csv"]) == (
        "study",
        {
            "skip": ["heads", "idk", "window"],
            "columns": {"question": "a=b", "answer": "c", "context": ""},
            "data": ["a,b.csv"],
        },
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["study", "--columns", "Frage"], "takes KEY=VALUE, not 'Frage'"),
        (["preview", "--rows", "0"], "at least 1"),
        (["score", "run"], "--data --question is required"),
    ],
)
def test_a_malformed_flag_exits_with_status_2(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_study_ends_with_a_summary_and_the_reports_path(capsys, speaker_folder, questions, copied):
    config = copied.with_name("study.toml")
    config.write_text(f"model = '{speaker_folder}'\ndata = '{questions}'\nlimit = 5\n")
    flags = ["--config", config, "--limit", 48, "--out", copied, *toy.FLAGS]
    status, out, _ = run(capsys, "study", *flags)
    assert status == 0
    assert all(text in out for text in ("toy: 48 rows", "AUROC", "Q-Anchored", "I don't know"))
    assert out.endswith(f"Report: {copied / 'report.html'}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["study", "--data", "missing.csv"], "missing.csv: There is no such file"),
        (["study", "--model", "./no/such/model"], "Cannot load the model"),
        (["study", "--config", "missing.toml"], "Cannot read the settings file"),
        (["study", "--limit", "many"], "limit cannot be 'many'"),
        (["study", "--skip", "hedas"], "skip cannot be"),
        (["study", "--judge-url", "http://127.0.0.1:9"], "Name that with --judge"),
        (["study", "--max-memory", "0=lots"], "max_memory cannot be 'lots'"),
        (["report", "nowhere"], "not a run folder"),
        (["score", "nowhere", "--question", "Why?"], "not a run folder"),
        (["score", "nowhere", "--question", "Why?", "--out", "a.xlsx"], "End its name in .csv"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(
    capsys, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    status, _, err = run(capsys, *arguments)
    assert (status, err.count("\n")) == (1, 1)
    assert message in err
    assert not list(tmp_path.iterdir())


def test_preview_shows_the_prompt_and_anchors(capsys, speaker_folder, questions):
    flags = ["--model", speaker_folder, "--data", questions, "--prompt", r"Ask {question}\nSay"]
    _, out, _ = run(capsys, "preview", "--rows", 2, *flags)
    assert "| Ask What is the capital of Ban0?\n  | Say" in out
    assert out.count("question  What") == 2
    assert "<capital> of [Ban0]" in out
    assert "graded" in run(capsys, "preview", "--answers", *flags)[1]


@pytest.mark.parametrize(
    ("layers", "parameters", "weights", "gpu"),
    [
        (2, "3.81B", "7.6 GB", "6GB"),
        pytest.param(80, "70.55B", "141.1 GB", "80GB", marks=pytest.mark.slow),
    ],
)
def test_a_dry_run_needs_only_a_config_and_refuses_what_cannot_fit(
    capsys, questions, tmp_path, monkeypatch, layers, parameters, weights, gpu
):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(vocab_size=128256, **shape, **heads).save_pretrained(tmp_path)
    flags = ["study", "--dry-run", "--model", tmp_path, "--data", questions, "--dtype", "bfloat16"]
    flags += ["--out", tmp_path / "run", "--device-map", "auto", "--max-memory"]
    status, out, _ = run(capsys, *flags, f"0={gpu}", f"1={gpu}")
    assert status == 0
    assert f"{parameters} parameters" in out
    assert f"{weights} of weights" in out
    assert "weights do not fit" in run(capsys, *flags, f"0={gpu}")[2]
    monkeypatch.setattr("anchorlens.study.budget._free", lambda path: 10**9 * layers // 80)
    assert "do not fit on the disk" in run(capsys, *flags, "0=200GB")[2]
    assert not (tmp_path / "run").exists()


def test_a_model_or_device_that_cannot_run_is_named(capsys, speaker_folder, questions, tmp_path):
    T5Config().save_pretrained(tmp_path)
    flags = ["study", "--dry-run", "--data", questions, "--model"]
    assert "is a t5 model" in run(capsys, *flags, tmp_path)[2]
    assert (
        "Cannot use the device 'gpu'" in run(capsys, *flags, speaker_folder, "--device", "gpu")[2]
    )


def test_report_draws_several_runs_and_spares_their_own(capsys, study, copied, tmp_path):
    assert run(capsys, "report", study.folder, copied, "--out", tmp_path / "both.html")[0] == 0
    assert (tmp_path / "both.html").stat().st_size > study.report.stat().st_size
    assert "report of one run" in run(capsys, "report", study.folder, copied, "--out", copied)[2]


def test_report_replaces_no_file_that_was_not_named(capsys, study, copied, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (mine := tmp_path / "report.html").write_text("<title>Mine</title>")
    assert "not an anchorlens report" in run(capsys, "report", study.folder, copied)[2]
    assert mine.read_text() == "<title>Mine</title>"
    assert "report of one run" in run(capsys, "report", study.folder, "--out", copied)[2]
    mine.write_bytes(study.report.read_bytes())
    assert run(capsys, "report", study.folder, copied)[0] == 0


def test_a_study_leaves_other_files_in_its_folder_alone(rerun, copied):
    (copied / ".notes.partial").write_text("Mine")
    (copied / "mine.parquet").write_text("Mine")
    before = toy.snapshot(copied)
    rerun()
    assert toy.snapshot(copied) == before


def test_a_pipe_gets_utf8_and_may_close_early(capsys, study, monkeypatch):
    read_end, write_end = os.pipe()
    command = ["score", str(study.folder), "--question", "Where is Łódź?"]
    with open(write_end, "w", encoding="cp1252") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(command) == 0
        assert "Łódź" in os.read(read_end, 2**16).decode()
        os.close(read_end)
        assert main(command) == 141


def test_score_repeats_the_studys_own_test_scores(capsys, study, questions, tmp_path):
    out = tmp_path / "scores.parquet"
    flags = ["--data", questions, "--out", out, "--max-error", 0.5]
    _, _, err = run(capsys, "score", study.folder, *flags)
    expected = study.scores[study.scores["method"] == "default"].set_index("id")["score"]
    found = pd.read_parquet(out).set_index("id")
    assert len(found) == 64
    assert found["p_correct"][expected.index].tolist() == pytest.approx(expected.tolist(), abs=1e-3)
    assert "at most 50% wrong" in err
    assert "answered" in found


def test_score_keeps_formulas_inert_in_csv_and_as_typed_in_json(capsys, study, tmp_path):
    _, out, _ = run(capsys, "score", study.folder, *(f"--question={text}" for text in FORMULAS))
    rows = list(csv.DictReader(io.StringIO(out)))
    assert [row["question"] for row in rows] == [f"'{text}" for text in FORMULAS]
    assert not any(cell.startswith(("=", "@", "+")) for row in rows for cell in row.values())
    run(capsys, "score", study.folder, "--question", FORMULAS[0], "--out", tmp_path / "s.json")
    assert json.loads((tmp_path / "s.json").read_text())[0]["question"] == FORMULAS[0]


def test_score_will_not_write_over_its_input(capsys, study, questions):
    flags = ["--data", questions, "--out", questions]
    assert "holds the questions" in run(capsys, "score", study.folder, *flags)[2]


@pytest.mark.parametrize("name", ["study.json", "scores.parquet", "detectors/toy/detector.json"])
def test_score_will_not_write_over_the_run(capsys, copied, name):
    flags = ["--question", "Why?", "--out", copied / name]
    assert "is part of a run" in run(capsys, "score", copied, *flags)[2]


ESCAPE, SHOWN = "\x1b[2J\x9b\r", r"\x1b[2J\x9b\r"


def assert_shown_as_text(text):
    assert SHOWN in text
    assert not set(text) & {"\x1b", "\x9b"}


@pytest.mark.parametrize("answer", [None, "Oslo"], ids=["summary", "failure"])
def test_escape_codes_in_cells_and_names_are_shown_as_text(
    capsys, speaker_folder, tmp_path, answer
):
    rows = toy.with_responses(40).assign(excluded=[f"a{ESCAPE}b"] + [None] * 39)
    data, out = tmp_path / f"a{ESCAPE}.json", tmp_path / f"b{ESCAPE}"
    rows.assign(answer=answer or rows["answer"]).to_json(data, orient="records")
    flags = ["--model", speaker_folder, "--data", data, "--out", out, *toy.FLAGS]
    flags += ["--min-accuracy", 0, "--skip", *toy.BARE["skip"]]
    for command in (["study", *flags], ["preview", *flags[:4]], ["report", out]):
        assert_shown_as_text("".join(run(capsys, *command)[1:]))
    assert f"Excluded: a{SHOWN}b (1)" in str(load_study(out))
    assert_shown_as_text(str(load_study(out)))


def test_escape_codes_in_errors_and_scores_are_shown_as_text(capsys, study, tmp_path, monkeypatch):
    data = tmp_path / "data.json"
    data.write_text(json.dumps([{f"a{ESCAPE}b": "Why?", "other": "So."}]))
    assert_shown_as_text(run(capsys, "study", "--data", data)[2])
    assert_shown_as_text(run(capsys, "report", ESCAPE)[2])
    with pytest.raises(SystemExit):
        run(capsys, "analyse", study.folder, ESCAPE)
    assert_shown_as_text(capsys.readouterr().err)
    ask = ["score", study.folder, "--question", f"Why{ESCAPE}not?"]
    assert_shown_as_text(run(capsys, *ask, "--out", tmp_path / f"{ESCAPE}.csv")[1])
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert_shown_as_text(run(capsys, *ask)[1])


def test_score_fits_a_detector_for_a_model_and_keeps_it(
    capsys, speaker_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("anchorlens.detect.fitting.BUILT_IN_ROWS", 16)
    ask, kept = ["--question", "What is the capital of Peru?", "--no-pathway"], tmp_path / "kept"
    status, first, _ = run(capsys, "score", "--model", speaker_folder, "--save", kept, *ask)
    row = next(csv.DictReader(io.StringIO(first)))
    assert (status, row["pathway"]) == (0, "")
    assert 0 < float(row["raw_score"]) < 1
    assert run(capsys, "score", kept, *ask)[1] == first
    assert "is not empty" in run(capsys, "score", "--model", "none", "--save", kept, *ask)[2]
    assert "or a model with --model" in run(capsys, "score", *ask)[2]
    assert "whole run" in run(capsys, "score", "--model", "none", "--max-error", 0.1, *ask)[2]
