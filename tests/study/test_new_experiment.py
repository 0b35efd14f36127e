"""An experiment is one new file and one new line. The study finds everything else from those."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import anchorlens as al
from anchorlens.study.settings import EXPERIMENTS
from tests.docs.test_pages import ROOT
from tests.study import toy

PAGE = (ROOT / "docs" / "contributing.md").read_text("utf-8")
OPENING = "```py\n# anchorlens/pathways/experiments/subject_knockout.py\n"


@pytest.fixture
def command(tmp_path, speaker_folder, questions):
    """Runs `anchorlens study` on a copy of the package that has the docs' example added."""
    package = shutil.copytree(Path(al.__file__).parent, tmp_path / "anchorlens")
    folder = package / "pathways" / "experiments"
    (folder / "subject_knockout.py").write_text(PAGE.split(OPENING)[1].split("```")[0], "utf-8")
    listed = (folder / "__init__.py").read_text("utf-8")
    added = listed.replace('    "heads",\n', '    "heads",\n    "subject_knockout",\n')
    (folder / "__init__.py").write_text(added, "utf-8")

    def run(*flags, skip=()):
        inputs = ["--model", speaker_folder, "--data", questions, *toy.FLAGS]
        line = [sys.executable, "-m", "anchorlens", "study", *inputs, *flags]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([*line, "--skip", *EXPERIMENTS, *skip], **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_it_reaches_the_tables_and_the_report(command, tmp_path):
    command("--out", "run", "--sample", "subject_knockout=20")
    study = al.load_study(tmp_path / "run")
    assert study.effects.query("experiment == 'subject_knockout'")["id"].nunique() == 20
    assert set(study.skipped.query("experiment == 'subject_knockout'")["reason"]) == {
        "outside the sample"
    }
    assert set(study.summary.query("measure == 'subject_knockout' and series == 'all'")["n"]) == {
        20
    }
    page = study.report.read_text("utf-8")
    assert '<figure class="card" id="subject_knockout">' in page
    assert '<a class="claim" href="#subject_knockout">' in page


@pytest.mark.slow
def test_it_can_be_skipped_and_a_dry_run_counts_its_work(command):
    assert "subject_knockout" in command("--help")
    work = [
        int(command("--dry-run", skip=skip).split(" rows, about ")[1].split()[0].replace(",", ""))
        for skip in ([], ["subject_knockout"])
    ]
    # Two passes over all rows are always needed, and the experiment adds one over half of them.
    assert work[0] / work[1] == pytest.approx(2.5 / 2, rel=0.01)
