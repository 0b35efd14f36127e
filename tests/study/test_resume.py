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
from anchorlens.study import inputs, runner
from anchorlens.study.settings import EXPERIMENTS
from anchorlens.study.storage import cache as store
from anchorlens.study.storage.folder import locked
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
    (copied / "study.json").write_text(json.dumps({"format": 3, "all": "new"}))
    (copied / ".lock").unlink(missing_ok=True)
    before = toy.snapshot(copied)
    readers = [al.load_study, al.analyse_study, lambda folder: al.report_studies([folder])]
    for use in [*readers, lambda _: rerun()]:
        with pytest.raises(AnchorlensError, match="format 3, and this anchorlens reads format 2"):
            use(copied)
    assert toy.snapshot(copied) == before
    assert not (copied / ".lock").exists()


@pytest.mark.parametrize("name", ["report.html", "study.json", ".lock"])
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


def flip_a_bit(content):
    return content[:-20] + bytes([content[-20] ^ 1]) + content[-19:]


def blank(content):
    return bytes(len(content))


def damage(folder, pattern, change):
    victim = min(folder.glob(pattern))
    victim.write_bytes(change(victim.read_bytes()))


def test_files_of_the_right_size_with_damaged_content_are_redone(rerun, copied, study):
    damage(copied, "shards/*/answer*", blank)
    for pattern in ["shards/*/untouched*", "shards/*/idk*", "analysis/*/probes/*.safetensors"]:
        damage(copied, pattern, flip_a_bit)
    damage(copied, "analysis/*/summary/*.parquet", blank)
    toy.assert_same_tables(rerun(), study)
    for path in study.folder.glob("**/*.safetensors"):
        assert (copied / path.relative_to(study.folder)).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("name", ["examples.parquet", "detectors/toy/detector.json"])
def test_a_damaged_public_file_is_written_again(rerun, copied, study, name):
    damage(copied, name, blank)
    rerun()
    assert (copied / name).read_bytes() == (study.folder / name).read_bytes()


@pytest.mark.parametrize("content", [b"\0\xff", b'{"rows": 1}', b"[7]"])
def test_a_damaged_plan_costs_no_shard(rerun, copied, study, content):
    (copied / "shards" / "plan.json").write_bytes(content)
    before = toy.snapshot(copied, ACTIVATIONS)
    toy.assert_same_tables(rerun(), study)
    assert toy.snapshot(copied, ACTIVATIONS) == before


@pytest.mark.parametrize("key", ["complete", "experiments", "settings", "datasets"])
def test_a_study_json_that_lacks_a_part_is_named(rerun, copied, key):
    damage(copied, "study.json", lambda text: text.replace(f'"{key}"'.encode(), b'"other"'))
    with pytest.raises(AnchorlensError, match=r"study\.json that is damaged"):
        rerun()


def test_a_run_without_checksums_resumes_and_redoes_what_cannot_be_read(rerun, copied, study):
    for path in copied.glob("**/done.json"):
        manifest = json.loads(path.read_text())
        for entry in manifest.values():
            del entry["checksum"]
        path.write_text(json.dumps(manifest))
    damage(copied, "shards/*/answer*", blank)
    damage(copied, "analysis/*/summary/*.parquet", blank)
    before = toy.snapshot(copied, "[as]*/**/*.safetensors")
    toy.assert_same_tables(rerun(), study)
    assert toy.snapshot(copied, "[as]*/**/*.safetensors") == before


def test_a_users_files_survive_wherever_they_are_in_the_run(rerun, copied):
    shard = min(copied.glob("shards/*/done.json")).parent
    places = ["detectors/toy", "detectors/mine", shard, "analysis/toy", "analysis/toy/summary"]
    mine = [copied / place / "notes.parquet" for place in places] + [copied / ".a.2024.partial"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("Mine")
    (shard / "done.json").unlink()
    rerun()
    al.analyse_study(copied, ["summary"], progress=False)
    assert [path.read_text() for path in mine] == ["Mine"] * len(mine)


def test_a_users_detector_is_not_replaced_when_the_run_gains_its_own(rerun, study, tmp_path):
    place = rerun(out=tmp_path / "bare", **toy.BARE).folder / "detectors" / "toy"
    study.detector().save(place)
    with pytest.raises(AnchorlensError, match="a detector in detectors/toy that this run did not"):
        rerun(out=tmp_path / "bare")


def test_a_users_file_in_an_unfinished_run_is_not_replaced(rerun, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(store, "save_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rerun(out=tmp_path / "stopped")
    (tmp_path / "stopped" / "scores.parquet").write_text("Mine")
    with pytest.raises(AnchorlensError, match=r"scores\.parquet, which no study wrote"):
        rerun(out=tmp_path / "stopped")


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


def test_a_run_of_format_1_keeps_no_old_check_when_it_is_written_again(copied, monkeypatch):
    info = json.loads((copied / "study.json").read_text())
    (copied / "study.json").write_text(json.dumps(info | {"format": 1}))
    begun = []
    monkeypatch.setattr(runner.StudyRunner, "_run_stage", lambda self, *_: begun.append(self.redo))
    monkeypatch.setattr(runner, "publish", lambda *_, again: None)
    al.analyse_study(copied, "detectors", progress=False)
    assert begun[0] == {"probes", "detectors", "summary"}


def test_the_stored_work_of_format_1_is_analysed_without_a_model_and_then_extended(rerun, tmp_path):
    old = {"verdict": "calibrated", "skip": ["controls", "passage"], "out": tmp_path / "old"}
    then = rerun(**old)
    effects, info = then.effects, json.loads((then.folder / "study.json").read_text())
    del info["settings"]["verdict"]
    info["settings"]["skip"], info["format"] = [], 1
    (then.folder / "study.json").write_text(json.dumps(info))
    analysed = al.analyse_study(then.folder, progress=False)
    pd.testing.assert_frame_equal(analysed.effects, effects)
    assert analysed.info["format"] == 2
    toy.assert_same_tables(rerun(out=then.folder), rerun(), atol=1e-4)
