import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from anchorlens import AnchorlensError
from anchorlens.files import atomic, folder_name
from anchorlens.study.storage.cache import StageCache
from anchorlens.study.storage.disk_array import DiskArray
from anchorlens.study.storage.folder import locked

VALUES = torch.randn(11, 4, 3, generator=torch.Generator().manual_seed(0))


def stored(folder, outputs, key="key"):
    store = StageCache(folder)
    store.run("stage", key, lambda: outputs)
    store.commit()
    return StageCache(folder)


@pytest.fixture(scope="module")
def array(tmp_path_factory):
    stores = [stored(tmp_path_factory.mktemp("shard"), {"x": x}) for x in VALUES.split([5, 1, 5])]
    return DiskArray("x", [store.tensor_files("stage")["x"] for store in stores])


@given(st.lists(st.integers(0, 10), max_size=15), st.slices(4) | st.integers(0, 3))
def test_a_disk_array_reads_like_the_tensor_that_was_cut_up(array, rows, layers):
    if isinstance(layers, slice):
        layers = slice(layers.start, layers.stop)
    assert torch.equal(array[np.array(rows, int), layers], VALUES[rows][:, layers])


def test_a_disk_array_takes_masks_and_slices(array):
    mask = np.arange(11) % 3 == 0
    assert array.shape == (11, 4, 3)
    assert torch.equal(array[mask], VALUES[mask])
    assert torch.equal(array[4:7], VALUES[4:7])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_takes_half_the_space_and_loses_nothing(tmp_path, dtype):
    full = VALUES.repeat(100, 1, 1)
    sizes = []
    for name, values in {"full": full, "half": full.to(dtype).float()}.items():
        store = stored(tmp_path / name, {"x": values})
        assert torch.equal(store.tensors("stage")["x"], values)
        sizes.append(store.tensor_files("stage")["x"].stat().st_size)
    assert sizes[1] < 0.51 * sizes[0]


def test_a_stage_is_done_only_once_committed_and_only_for_its_key(tmp_path):
    store = StageCache(tmp_path)
    store.run("stage", "old", lambda: {"table": pd.DataFrame({"a": [1]})})
    assert not StageCache(tmp_path).has("stage", "old")
    store.commit()
    assert StageCache(tmp_path).has("stage", "old")
    assert not StageCache(tmp_path).has("stage", "new")
    stored(tmp_path, {"x": VALUES}, "new")
    assert {path.name for path in tmp_path.iterdir()} == {"done.json", "stage.new.safetensors"}


def test_a_change_to_any_byte_of_a_stages_files_is_noticed(tmp_path):
    store = stored(tmp_path, {"x": VALUES[:2], "table": pd.DataFrame({"a": [1]})})
    for path in tmp_path.glob("stage.*"):
        whole = path.read_bytes()
        for at in range(len(whole)):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            assert not store.has("stage", "key")
        path.write_bytes(whole)
    assert store.has("stage", "key")


@pytest.mark.parametrize(
    "change",
    [
        *(
            lambda _, text=text: text
            for text in ["", "null", "[]", '{"stage": 1}', '{"stage": {}}']
        ),
        lambda text: text.replace('"x"', '"y"'),
        lambda text: text.replace('"files"', '"filez"'),
    ],
)
def test_a_damaged_manifest_has_its_stage_computed_again(tmp_path, change):
    stored(tmp_path, {"x": VALUES})
    (tmp_path / "done.json").write_text(change((tmp_path / "done.json").read_text()))
    assert not StageCache(tmp_path).has("stage", "key")
    assert torch.equal(stored(tmp_path, {"x": VALUES}).tensors("stage")["x"], VALUES)


@pytest.mark.parametrize("part", [slice(0, 16), slice(-16, None)], ids=["header", "values"])
def test_without_a_checksum_a_broken_header_or_nan_activations_are_noticed(tmp_path, part):
    path = stored(tmp_path, {"x": VALUES}).tensor_files("stage")["x"]
    manifest = json.loads((tmp_path / "done.json").read_text())
    del manifest["stage"]["checksum"]
    (tmp_path / "done.json").write_text(json.dumps(manifest))
    assert StageCache(tmp_path).has("stage", "key")
    content = bytearray(path.read_bytes())
    content[part] = b"\xff" * 16
    path.write_bytes(content)
    assert not StageCache(tmp_path).has("stage", "key")


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def write():
        with atomic(tmp_path / "file") as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_threads_can_write_one_file_at_once(tmp_path):
    texts, all_written = ["a" * 100, "b" * 10, "c"], Barrier(3, timeout=30)

    def write(text):
        with atomic(tmp_path / "file") as scratch:
            scratch.write_text(text)
            all_written.wait()
            assert scratch.read_text() == text

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, texts))
    (path,) = tmp_path.iterdir()
    assert path.read_text() in texts


def test_a_name_of_the_greatest_length_can_be_written(tmp_path):
    with atomic(path := tmp_path / ("😀" * 63)) as scratch:
        scratch.write_text("whole")
    assert path.read_text() == "whole"


def test_a_failed_write_names_the_file_and_keeps_its_cause(tmp_path):
    (tmp_path / "file").touch()
    failure = pytest.raises(AnchorlensError, match=r"Could not write .*inside")
    with failure as caught, atomic(tmp_path / "file" / "inside"):
        pass
    assert isinstance(caught.value.__cause__, OSError)


def test_locking_a_run_deletes_its_scratch_files_and_no_others(tmp_path):
    """Version 0.1.0 numbered a scratch file with its process id."""
    with atomic(tmp_path / "detectors" / "toy" / "detector.json") as of_detector:
        of_detector.touch()
    left = [of_detector, tmp_path / ".study.json.4711.partial"]
    mine = [of_detector.with_name(".notes.1.partial"), tmp_path / ".notes.1.partial"]
    for path in left + mine:
        path.touch()
    with locked(tmp_path):
        assert set(tmp_path.rglob("*.partial")) == set(mine)


def test_data_set_names_make_distinct_folders_inside_the_run():
    folders = [folder_name(name) for name in ["nq", "NQ", "../nq", "n/q", "n q", "..", ""]]
    assert folders[0] == "nq"
    assert len({folder.lower() for folder in folders}) == len(folders)
    assert not any("/" in folder or folder.startswith(".") for folder in folders)
