"""Results of stages on disk, with a ledger that says which of them are whole and current.

A stage's result is filed under a key, the digest of what it was computed from. It counts as done
only while the ledger lists that key and its files have their recorded sizes and checksum. So
whatever was cut short, is damaged or belongs to other inputs is simply computed again.
"""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from pydantic import BaseModel, TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from anchorlens.files import atomic, checksum, digest, scratch_target, write_json

Outputs = Mapping[str, Tensor | pd.DataFrame]
LEDGER = "done.json"
_HALVES = (torch.bfloat16, torch.float16)
_STAGE_FILE = re.compile(r"\w+\.[0-9a-f]{16}\.(.+\.parquet|safetensors)")


class _Entry(BaseModel):
    """A stage in the ledger. `tables` and `tensors` map names to files, and `files` has sizes."""

    key: str
    seconds: float
    tables: dict[str, str]
    tensors: dict[str, str]
    files: dict[str, int]
    checksum: str | None = None


_LEDGER = TypeAdapter(dict[str, _Entry])


class StageCache:
    """One folder of stage results: those of a shard, or those of a whole data set."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ledger = _read_ledger(folder / LEDGER)

    @property
    def seconds(self) -> dict[str, float]:
        """How long each finished stage took."""
        return {stage: entry.seconds for stage, entry in self._ledger.items()}

    def has(self, stage: str, key: str) -> bool:
        """Whether the stage is stored whole, and was computed from the inputs named by `key`."""
        entry = self._ledger.get(stage)
        if entry is None or entry.key != key:
            return False
        try:
            if entry.files != self._sizes(entry.tables, entry.tensors):
                return False
            if entry.checksum is None:
                return self._is_readable(stage)
            return entry.checksum == self._checksum(entry.tables, entry.tensors)
        except (OSError, ValueError, SafetensorError):
            return False

    def run(self, stage: str, key: str, compute: Callable[[], Outputs]) -> None:
        """Compute and write a stage unless it is stored. It counts as done after `commit`."""
        if self.has(stage, key):
            return
        start = time.perf_counter()
        tables, tensors = self._write(f"{stage}.{key}", compute())
        self._ledger[stage] = _Entry(
            key=key,
            tables=tables,
            tensors=tensors,
            files=self._sizes(tables, tensors),
            checksum=self._checksum(tables, tensors),
            seconds=time.perf_counter() - start,
        )

    def forget(self, stage: str) -> None:
        """Have the next `run` compute the stage again."""
        self._ledger.pop(stage, None)

    def commit(self) -> None:
        """Record everything written so far as done, in one step, and drop what it replaces."""
        if self._ledger == (before := _read_ledger(self.folder / LEDGER)):
            return
        write_json(self.folder / LEDGER, _LEDGER.dump_python(self._ledger, exclude_none=True))
        listed, was_listed = _listed(self._ledger), _listed(before)
        for path in self.folder.iterdir():
            ours = path.name in was_listed or _STAGE_FILE.fullmatch(path.name)
            if (ours or scratch_target(path)) and path.name not in listed and path.is_file():
                path.unlink()

    def tables(self, stage: str) -> dict[str, pd.DataFrame]:
        """A stage's tables, by name."""
        files = self._ledger[stage].tables
        return {name: pd.read_parquet(self.folder / file) for name, file in files.items()}

    def tensors(self, stage: str) -> dict[str, Tensor]:
        """A stage's tensors, by name, read into memory."""
        files = set(self._ledger[stage].tensors.values())
        stored = {name: t for file in files for name, t in load_file(self.folder / file).items()}
        return {name: t.float() if t.dtype in _HALVES else t for name, t in stored.items()}

    def tensor_files(self, stage: str) -> dict[str, Path]:
        """The file that holds each of a stage's tensors."""
        return {name: self.folder / file for name, file in self._ledger[stage].tensors.items()}

    def _write(self, stem: str, outputs: Outputs) -> tuple[dict[str, str], dict[str, str]]:
        tensors = {name: _narrow(t) for name, t in outputs.items() if isinstance(t, Tensor)}
        tables = {name: f"{stem}.{name}.parquet" for name in outputs if name not in tensors}
        for name, file in tables.items():
            with atomic(self.folder / file) as scratch:
                pd.DataFrame(outputs[name]).to_parquet(scratch, index=False)
        packed = dict.fromkeys(tensors, f"{stem}.safetensors")
        if tensors:
            with atomic(self.folder / f"{stem}.safetensors") as scratch:
                save_file(tensors, scratch)
        return tables, packed

    def _sizes(self, tables: dict[str, str], tensors: dict[str, str]) -> dict[str, int]:
        files = sorted({*tables.values(), *tensors.values()})
        return {file: (self.folder / file).stat().st_size for file in files}

    def _checksum(self, tables: dict[str, str], tensors: dict[str, str]) -> str:
        """It covers the names too, so that damage to the ledger itself is noticed."""
        sums = [checksum(self.folder / file) for file in self._sizes(tables, tensors)]
        return digest(tables, tensors, sums)

    def _is_readable(self, stage: str) -> bool:
        """What can be checked without a checksum: the files parse, and activations are finite."""
        self.tables(stage)
        tensors = self.tensors(stage)
        finite = all(t.isfinite().all() for t in tensors.values() if t.ndim == 3)
        return finite and tensors.keys() == self._ledger[stage].tensors.keys()


class DiskArray:
    """Activations `[example, layer, d]` that stay in their shards until a part is asked for.

    Index it with `[rows]` or `[rows, layers]`. The result is an fp32 tensor.
    """

    def __init__(self, name: str, files: Sequence[Path]) -> None:
        self._name, self._files = name, files
        shapes = [self._shape_in(file) for file in files]
        self._starts = np.cumsum([0, *(shape[0] for shape in shapes)])
        self.shape = (int(self._starts[-1]), *shapes[0][1:])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Float[Tensor, "..."]:
        rows, layers = index if isinstance(index, tuple) else (index, slice(None))
        rows = np.arange(len(self))[rows if isinstance(rows, slice) else np.asarray(rows)]
        shape = torch.empty(self.shape[1:], device="meta")[layers].shape
        out = torch.empty(len(rows), *shape)
        shard_of = np.searchsorted(self._starts, rows, side="right") - 1
        for shard in np.unique(shard_of):
            here = np.flatnonzero(shard_of == shard)
            # Reopened for each read: mapped pages would otherwise pile up as resident memory.
            with safe_open(self._files[shard], "pt") as file:
                part = file.get_tensor(self._name)[:, layers]
                out[here] = part[rows[here] - self._starts[shard]].float()
        return out

    def _shape_in(self, path: Path) -> list[int]:
        with safe_open(path, "pt") as file:
            return file.get_slice(self._name).get_shape()


def _narrow(tensor: Tensor) -> Tensor:
    """A half-precision model's activations, stored in half the space with no loss."""
    if tensor.dtype == torch.float32:
        for dtype in _HALVES:
            if torch.equal((half := tensor.to(dtype)).float(), tensor):
                return half.contiguous()
    # A copy, because safetensors refuses tensors that share memory.
    return tensor.clone(memory_format=torch.contiguous_format)


def _listed(ledger: dict[str, _Entry]) -> set[str]:
    return {file for entry in ledger.values() for file in entry.files}


def _read_ledger(path: Path) -> dict[str, _Entry]:
    try:
        return _LEDGER.validate_json(path.read_bytes())
    except (OSError, ValueError):
        return {}
