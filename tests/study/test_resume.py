import errno
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import anchorlens as al
from anchorlens import AnchorlensError
from anchorlens.study import inputs, store
from anchorlens.study.folder import locked
from anchorlens.study.settings import EXPERIMENTS
from tests.study import toy

ACTIVATIONS = "shards/*/*.safetensors"


def test_a_finished_study_repeats_nothing(rerun, copied):
    before = toy.snapshot(copied)
    rerun()
    assert toy.snapshot(copied).items() - before.items() == set()


@pytest.mark.slow
def test_more_rows_and_experiments_reuse_the_shards_and_match_a_fresh_study(rerun, study, tmp_path):
    out = tmp_path / "grown"
    small = rerun(out=out, limit=32, skip=[name for name in EXPERIMENTS if name != "positions"])
    assert set(small.effects["experiment"]) == {"knockout"}
    assert small.detectors.empty
    before = toy.snapshot(out, ACTIVATIONS)
    grown = rerun(out=out)
    assert before.items() < toy.snapshot(out, ACTIVATIONS).items()
    toy.assert_same_tables(grown, study, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"max_new_tokens": 3}, "prompt.max_new_tokens was 2"),
        ({"prompt": "{question}"}, "prompt.template.text was"),
        ({"limit": 40}, "at least the same --limit"),
        ({"data": {"other": toy.with_responses(9)}}, "rows of toy that this study lacks"),
        ({"skip": "heads"}, "results of heads, which this study would drop"),
        ({"sample": {"heads": 2}}, "results of heads on more rows"),
    ],
)
def test_other_settings_are_refused_and_change_nothing(rerun, copied, change, message):
    before = toy.snapshot(copied)
    with pytest.raises(AnchorlensError, match=message):
        rerun(**change)
    assert toy.snapshot(copied) == before


def test_other_weights_and_edited_questions_are_refused(rerun, questions, tmp_path):
    with pytest.raises(AnchorlensError, match=r"model\.weights was"):
        rerun(model=toy.save_speaker(tmp_path / "other", seed=1))
    pd.read_csv(questions).assign(answer="Rome").to_csv(tmp_path / questions.name, index=False)
    with pytest.raises(AnchorlensError, match="that have changed"):
        rerun(data=tmp_path / questions.name)


def test_a_run_without_its_shards_opens_and_is_still_not_overwritten(rerun, copied, study):
    for name in ("shards", "analysis"):
        shutil.rmtree(copied / name)
    with pytest.raises(AnchorlensError, match="at least the same --limit"):
        rerun(limit=40)
    toy.assert_same_tables(al.load_study(copied), study)


def test_without_out_each_study_finds_a_folder_of_its_own(model, tmp_path, monkeypatch):
    def folder(**settings):
        return al.run_study(model, toy.with_responses(40), **toy.BARE | settings).folder

    monkeypatch.chdir(tmp_path)
    first = folder()
    assert first.parent == Path("runs")
    assert len({first, folder(seed=1), folder(limit=36)}) == 3
    assert folder() == first


def test_a_newer_format_is_refused_by_name_and_left_untouched(rerun, copied):
    (copied / "study.json").write_text(json.dumps({"format": 2, "all": "new"}))
    (copied / ".lock").unlink(missing_ok=True)
    before = toy.snapshot(copied)
    readers = [al.load_study, al.analyse_study, lambda folder: al.report_studies([folder])]
    for use in [*readers, lambda _: rerun()]:
        with pytest.raises(AnchorlensError, match="format 2, and this anchorlens reads format 1"):
            use(copied)
    assert toy.snapshot(copied) == before
    assert not (copied / ".lock").exists()


@pytest.mark.parametrize("name", ["report.html", "study.json"])
def test_somebody_elses_file_is_not_overwritten(rerun, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(AnchorlensError, match=name):
        rerun(out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_second_writer_is_turned_away(rerun, copied):
    with locked(copied), pytest.raises(AnchorlensError, match="Another process is writing"):
        rerun()


@pytest.mark.parametrize(
    "pattern",
    ["shards/*/knockout*", "shards/*/answer*", "analysis/*/probes/*.safetensors",
     "detectors/*/*.json"],
)  # fmt: skip
def test_a_truncated_file_is_redone_and_nothing_else(rerun, copied, study, pattern):
    victim = min(copied.glob(pattern))
    size = victim.stat().st_size
    os.truncate(victim, size // 2)
    others = toy.snapshot(copied, ACTIVATIONS)
    others.pop(victim.relative_to(copied), None)
    toy.assert_same_tables(rerun(), study)
    assert victim.stat().st_size == size
    assert others.items() <= toy.snapshot(copied, ACTIVATIONS).items()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_gives_a_message_and_costs_no_finished_shard(rerun, tmp_path, monkeypatch):
    def save_until_full(tensors, path):
        if len(list(out.glob("shards/*/done.json"))) == 2:
            path.write_bytes(b"half")
            Path("/dev/full").write_bytes(b"the rest")
        save_file(tensors, path)

    out, save_file = tmp_path / "full", store.save_file
    rerun = partial(rerun, **toy.BARE)
    with monkeypatch.context() as patch:
        patch.setattr(store, "save_file", save_until_full)
        with pytest.raises(AnchorlensError, match=f"{os.strerror(errno.ENOSPC)}.*work is kept"):
            rerun(out=out)
    with pytest.raises(AnchorlensError, match="has not finished"):
        al.load_study(out)
    finished = toy.snapshot(out, ACTIVATIONS)
    toy.assert_same_tables(rerun(out=out), rerun(out=tmp_path / "unbroken"))
    assert finished
    assert finished.items() < toy.snapshot(out, ACTIVATIONS).items()


def test_analysis_is_redone_without_the_model(copied, study, monkeypatch):
    monkeypatch.delattr(inputs, "load_model")
    before = toy.snapshot(copied, "analysis/*/probes/*.safetensors")
    toy.assert_same_tables(al.analyse_study(copied, ["probes"], progress=False), study)
    assert toy.snapshot(copied, "analysis/*/probes/*.safetensors") != before
    shutil.rmtree(copied / "analysis" / "toy" / "heads")
    with pytest.raises(AnchorlensError, match="only the model can give"):
        al.analyse_study(copied, [], progress=False)
