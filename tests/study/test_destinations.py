"""`score` and `report` replace none of a user's files, by whatever path those are named."""

import os
from pathlib import Path

import pytest

from tests.study import toy
from tests.study.test_cli import run

QUESTIONS = "question\nWhat is the capital of Peru?\n"
ASK = ["--question", "Why?"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "q.csv").write_text(QUESTIONS)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(home)
    return home


@pytest.mark.parametrize(
    ("data", "out"),
    [
        ("~/q.csv", "q.csv"),
        ("q.csv", "~/q.csv"),
        ("q.csv", "absent/../q.csv"),
        ("q.csv", "soft.csv"),
        ("soft.csv", "q.csv"),
        ("q.csv", "hard.csv"),
        ("q.csv", "here/q.csv"),
        ("~", "q.csv"),
    ],
)
def test_score_spares_its_questions_under_any_name(capsys, study, home, data, out):
    Path("soft.csv").symlink_to("q.csv")
    Path("hard.csv").hardlink_to("q.csv")
    Path("here").symlink_to(home)
    status, _, err = run(capsys, "score", study.folder, f"--data={data}", f"--out={out}")
    assert (status, Path("q.csv").read_text()) == (1, QUESTIONS)
    assert "holds the questions" in err


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".jsonl", ".parquet"])
def test_score_replaces_earlier_scores_and_no_other_file(capsys, study, home, suffix):
    for _ in range(2):
        assert run(capsys, "score", study.folder, *ASK, f"--out=~/scores{suffix}")[0] == 0
    assert (home / f"scores{suffix}").is_file()
    Path(f"mine{suffix}").write_text(QUESTIONS)
    assert "left as it is" in run(capsys, "score", study.folder, *ASK, f"--out=mine{suffix}")[2]
    assert Path(f"mine{suffix}").read_text() == QUESTIONS


@pytest.mark.parametrize("name", ["shards/plan.json", "analysis/new.csv", "effects.parquet"])
def test_score_stays_out_of_a_run_also_through_a_link(capsys, copied, home, name):
    (link := home / Path(name).name).symlink_to(copied / name)
    for out in (copied / name, link):
        assert "is part of a run" in run(capsys, "score", copied, *ASK, "--out", out)[2]


@pytest.mark.parametrize("out", ["q.csv/s.csv", "folder.csv", "loop.csv", "s" * 300 + ".csv"])
def test_an_unwritable_out_is_found_before_the_run_is_opened(capsys, home, out):
    Path("folder.csv").mkdir()
    Path("loop.csv").symlink_to("loop.csv")
    assert "Name another file with --out" in run(capsys, "score", "absent", *ASK, "--out", out)[2]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_folder_is_found_before_the_run_is_opened(capsys, home):
    Path("closed").mkdir(mode=0o500)
    assert "Permission denied" in run(capsys, "score", "absent", *ASK, "--out=closed/s.csv")[2]


@pytest.mark.parametrize("out", ["mine.html", "~/mine.html", "link.html", "q.csv"])
def test_report_spares_a_file_that_is_not_a_report(capsys, study, home, out):
    Path("mine.html").write_text("<title>Mine</title>")
    Path("link.html").symlink_to("mine.html")
    before = toy.snapshot(home)
    assert "Name another file" in run(capsys, "report", study.folder, f"--out={out}")[2]
    assert toy.snapshot(home) == before


def test_report_spares_another_runs_report_behind_a_link(capsys, study, copied, home):
    Path("link.html").symlink_to(copied / "report.html")
    assert "report of one run" in run(capsys, "report", study.folder, "--out=link.html")[2]


def test_a_link_is_written_through_and_stays_a_link(capsys, study, home):
    Path("latest.csv").symlink_to("kept/scores.csv")
    assert run(capsys, "score", study.folder, *ASK, "--out=latest.csv")[0] == 0
    assert Path("latest.csv").is_symlink()
    assert "p_correct" in Path("kept/scores.csv").read_text()
