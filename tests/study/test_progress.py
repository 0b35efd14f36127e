"""One bar or one line for each stage, and a time left that can be believed."""

import io
import re
import sys
import time
from itertools import count

import datasets
import huggingface_hub.utils as hub
import pytest
from transformers.utils import logging

import anchorlens as al
from anchorlens.study import progress
from anchorlens.study.budget import SECONDS, TOKENS
from anchorlens.study.progress import Progress, describe_time_left, without_library_bars
from anchorlens.study.runner import StudyRunner
from anchorlens.study.settings import EXPERIMENTS, Settings
from anchorlens.study.stages import STAGES
from anchorlens.study.time_left import TimeLeft, Work
from anchorlens.study.workers import Workers
from tests.study import toy


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


def titles(log):
    return re.findall(r"^\[\d+:\d\d:\d\d\] ([^(\n]*\w)", log, re.MULTILINE)


@pytest.fixture
def expected(monkeypatch):
    """For each stage that begins, the work that it has and the work that was first expected."""
    found, first = {}, {}
    expect, begin = Progress.expect, Progress.begin

    def record_expect(self, stages):
        first.update(stages | first)
        expect(self, stages)

    def record_begin(self, stage, work):
        found[stage] = work, first.get(stage, work)
        begin(self, stage, work)

    monkeypatch.setattr(Progress, "expect", record_expect)
    monkeypatch.setattr(Progress, "begin", record_begin)
    return found


def test_a_log_gets_a_line_for_each_stage_and_no_bar(
    speaker_folder, questions, tmp_path, capfd, expected
):
    skip = [name for name in EXPERIMENTS if name != "answer_only"]
    settings = toy.SETTINGS | {"limit": 40, "skip": skip}
    al.run_study(speaker_folder, questions, out=tmp_path, **settings | {"progress": True})
    log = capfd.readouterr().err
    assert not re.search(r"\r|\x1b|%\|", log)
    assert titles(log) == [
        "Answering the first questions",
        "Answering the other questions",
        "Fitting the probes",
        "Reading the answers alone",
        "Summarising the results",
        "Writing the tables and report",
        "Finished",
    ]
    assert log.count("not yet known") == 1
    # The work that was expected before any row was answered is the work that was done.
    for stage, (work, first) in expected.items():
        assert sum(work.parts) == pytest.approx(sum(first.parts)), stage
    tokens = sum(sum(work.parts) for work, _ in expected.values() if work.unit == TOKENS)
    del settings["progress"]
    assert al.dry_run(speaker_folder, questions, **settings).tokens == pytest.approx(tokens)


def test_a_resumed_study_counts_only_what_is_left(rerun, copied, capfd, expected):
    next(copied.glob("analysis/*/answer_only/done.json")).unlink()
    rerun(progress=True)
    log = capfd.readouterr().err
    assert titles(log) == ["Reading the answers alone", "Writing the tables and report", "Finished"]
    # The stored shards say how fast the model is.
    assert "not yet known" not in log
    assert {stage for stage, (_, first) in expected.items() if first.parts} == {
        "answer_only",
        "report",
    }


def test_a_stage_lasts_as_long_as_its_busiest_worker(study):
    def work(workers, costs):
        settings = Settings(**study.info["settings"])
        runner = StudyRunner(study.folder, study.info, settings, None, {}, workers)
        return runner._work(TOKENS, costs).parts

    assert work(Workers(), [1, 5, 2]) == [1, 5, 2, 0]
    assert work(Workers(0, 2), [1, 5, 2]) == [1, 2, 2]
    assert work(Workers(0, 4), [3]) == [3, 0]


def test_the_time_left_follows_the_pace_of_each_kind_of_work():
    left = TimeLeft({SECONDS: 1})
    left.expect({"a": Work(TOKENS, [10, 10]), "b": Work(SECONDS, [4]), "c": Work(SECONDS, [6])})
    left.expect({"d": Work(TOKENS, [50, 50])})
    left.begin("a", 0)
    assert left.seconds(1) is None
    left.finish_part(20)
    assert (left.seconds(20), left.seconds(25)) == (20 + 10 + 200, 15 + 10 + 200)
    left.finish_part(40)
    left.begin("b", 40)
    left.finish_part(52)  # Three times the guess, which says nothing about the model's pace.
    assert left.seconds(52) == 18 + 200
    left.begin("c", 52)
    left.finish_part(70)
    left.begin("d", 70)
    left.finish_part(370)  # This stage is slower than its cost said, and so its rest will be.
    assert left.seconds(370) == 300
    assert 0 < left.seconds(1000) < left.seconds(2000)


@pytest.mark.parametrize("stream", [Terminal, Cell])
def test_a_terminal_or_notebook_gets_one_bar_that_never_goes_back(monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", screen := stream())
    monkeypatch.setattr(progress, "monotonic", count(step=100).__next__)
    with Progress(True, {TOKENS: 1}) as shown:
        for stage, cost in [("probes", 10), ("a_new_one", 1e4)]:
            shown.begin(stage, Work(TOKENS, [cost]))
            shown.finish_part()
    drawn = screen.getvalue()
    assert drawn.count("\n") == 1
    assert re.search(r"Fitting the probes.*Experiment: a new one.* h left.*Finished +100%", drawn)
    shares = [int(share) for share in re.findall(r"(\d+)%", drawn)]
    assert shares == sorted(shares)


def test_a_long_stage_repeats_its_line_and_a_stopped_one_is_not_finished(monkeypatch):
    monkeypatch.setattr(sys, "stderr", log := io.StringIO())
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.001)

    def interrupted():
        with Progress(True, {}) as shown:
            shown.begin("probes", Work(SECONDS, [1]))
            time.sleep(0.02)
            assert len(titles(log.getvalue())) == 1
            monkeypatch.setattr(progress, "monotonic", lambda: time.monotonic() + 400)
            while len(titles(log.getvalue())) < 2:
                time.sleep(0.001)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert titles(log.getvalue()) == ["Fitting the probes"] * 2


def test_no_library_draws_in_a_log_and_each_does_again_afterwards(capfd):
    for bar in (logging.tqdm, hub.tqdm, datasets.utils.tqdm):
        with without_library_bars(keep_downloads=True):
            assert list(bar(range(2))) == [0, 1]
        assert capfd.readouterr().err == ""
        list(bar(range(2)))
        assert "2/2" in capfd.readouterr().err


def test_every_stage_has_a_title_that_leaves_room_for_the_bar():
    assert [stage for stage in STAGES if not 0 < len(progress._TITLES.get(stage, "")) <= 30] == []


def test_the_time_left_in_words():
    assert [describe_time_left(seconds) for seconds in (59, 89, 3590, 90_000)] == [
        "under a minute left",
        "about 1 min left",
        "about 1.0 h left",
        "about 25.0 h left",
    ]
