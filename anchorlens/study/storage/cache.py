"""The results of stages on disk, with a manifest that says which are complete and up to date.

A result is stored under a key, which is a digest of the stage's inputs. A stage counts as done only
if the manifest lists that key, and the files have their recorded sizes and checksum. A result that
was interrupted, is damaged or came from other inputs is therefore computed again.
"""

import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import pandas as pd
import torch
from jaxtyping import Shaped
from pydantic import BaseModel, TypeAdapter
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from anchorlens.files import atomic, checksum, digest, scratch_target, write_json

Outputs = Mapping[str, Tensor | pd.DataFrame]
_MANIFEST = "done.json"
_HALF_DTYPES = (torch.bfloat16, torch.float16)
# `<stage>.<key>.<table>.parquet` or `<stage>.<key>.safetensors`
_STAGE_FILE = re.compile(r"\w+\.[0-9a-f]{16}\.(.+\.parquet|safetensors)")


class _ManifestEntry(BaseModel):
    """What the manifest records about one stage."""

    key: str
    seconds: float
    tables: dict[str, str]  # The file of each table.
    tensors: dict[str, str]  # The file of each tensor.
    files: dict[str, int]  # The size of each file.
    checksum: str | None = None  # Version 0.1.0 wrote none.


_MANIFEST_SCHEMA = TypeAdapter(dict[str, _ManifestEntry])


class StageCache:
    """One folder of stage results: those of a shard, or one stage of a whole data set."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = self._read_manifest()

    @property
    def seconds(self) -> dict[str, float]:
        """How long each finished stage took."""
        return {stage: entry.seconds for stage, entry in self._manifest.items()}

    def has(self, stage: str, key: str) -> bool:
        """Whether the stage is stored intact, and was computed from the inputs named by `key`."""
        entry = self._manifest.get(stage)
        if entry is None or entry.key != key:
            return False
        try:
            if entry.files != self._sizes(entry):
                return False
            if entry.checksum is None:
                return self._is_readable(stage)
            return entry.checksum == self._checksum(entry)
        except (OSError, ValueError, SafetensorError):
            return False

    def run(self, stage: str, key: str, compute: Callable[[], Outputs]) -> None:
        """Compute and write a stage unless it is stored. It counts as done after `commit`."""
        if self.has(stage, key):
            return
        start = time.perf_counter()
        entry = _ManifestEntry(key=key, seconds=0, tables={}, tensors={}, files={})
        tensors, tensor_file = {}, f"{stage}.{key}.safetensors"
        for name, value in compute().items():
            if isinstance(value, Tensor):
                entry.tensors[name], tensors[name] = tensor_file, _smallest_exact(value)
            else:
                entry.tables[name] = f"{stage}.{key}.{name}.parquet"
                with atomic(self.folder / entry.tables[name]) as scratch:
                    pd.DataFrame(value).to_parquet(scratch, index=False)
        if tensors:
            with atomic(self.folder / tensor_file) as scratch:
                save_file(tensors, scratch)
        entry.files = self._sizes(entry)
        entry.checksum = self._checksum(entry)
        entry.seconds = time.perf_counter() - start
        self._manifest[stage] = entry

    def forget(self, stage: str) -> None:
        """Make the next `run` compute the stage again."""
        self._manifest.pop(stage, None)

    def commit(self) -> None:
        """Mark all that was written as done, in one step, and delete the files that it replaces."""
        previous = self._read_manifest()
        if self._manifest == previous:
            return
        content = _MANIFEST_SCHEMA.dump_python(self._manifest, exclude_none=True)
        write_json(self.folder / _MANIFEST, content)
        listed, was_listed = _files_in(self._manifest), _files_in(previous)
        for path in self.folder.iterdir():
            ours = path.name in was_listed or _STAGE_FILE.fullmatch(path.name)
            if (ours or scratch_target(path)) and path.name not in listed and path.is_file():
                path.unlink()

    def tables(self, stage: str) -> dict[str, pd.DataFrame]:
        """A stage's tables, by name."""
        files = self._manifest[stage].tables
        return {name: pd.read_parquet(self.folder / file) for name, file in files.items()}

    def tensors(self, stage: str) -> dict[str, Tensor]:
        """A stage's tensors, by name. Those stored in half precision come back as fp32."""
        files = set(self.tensor_files(stage).values())
        stored = {name: t for file in files for name, t in load_file(file).items()}
        return {name: t.float() if t.dtype in _HALF_DTYPES else t for name, t in stored.items()}

    def tensor_files(self, stage: str) -> dict[str, Path]:
        """The file that holds each of a stage's tensors."""
        return {name: self.folder / file for name, file in self._manifest[stage].tensors.items()}

    def _read_manifest(self) -> dict[str, _ManifestEntry]:
        """The manifest on disk. A damaged one counts as empty."""
        try:
            return _MANIFEST_SCHEMA.validate_json((self.folder / _MANIFEST).read_bytes())
        except (OSError, ValueError):
            return {}

    def _sizes(self, entry: _ManifestEntry) -> dict[str, int]:
        files = sorted({*entry.tables.values(), *entry.tensors.values()})
        return {file: (self.folder / file).stat().st_size for file in files}

    def _checksum(self, entry: _ManifestEntry) -> str:
        """A digest of the files and of the names, so that damage to the manifest shows too."""
        sums = [checksum(self.folder / file) for file in sorted(entry.files)]
        return digest(entry.tables, entry.tensors, sums)

    def _is_readable(self, stage: str) -> bool:
        """The check for a stage with no checksum: its files parse, and activations are finite."""
        self.tables(stage)
        tensors = self.tensors(stage)
        # Activations are `[example, layer, d_model]`.
        finite = all(t.isfinite().all() for t in tensors.values() if t.ndim == 3)
        return finite and tensors.keys() == self._manifest[stage].tensors.keys()


def _smallest_exact(tensor: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
    """A copy to store, in half precision if that loses nothing, as with a bf16 model's values."""
    if tensor.dtype == torch.float32:
        for dtype in _HALF_DTYPES:
            if torch.equal((half := tensor.to(dtype)).float(), tensor):
                return half.contiguous()
    # safetensors refuses tensors that share memory.
    return tensor.clone(memory_format=torch.contiguous_format)


def _files_in(manifest: dict[str, _ManifestEntry]) -> set[str]:
    return {file for entry in manifest.values() for file in entry.files}
