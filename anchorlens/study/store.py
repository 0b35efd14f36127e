"""Results of stages on disk, with a ledger that says which of them are whole and current.

A stage's result is filed under a key, the digest of what it was computed from. It counts as done
only while the ledger lists that key and its files have their recorded sizes, so anything that was
cut short, or that belongs to other inputs, is simply computed again.
"""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from anchorlens.study.files import atomic, write_json

Outputs = Mapping[str, Tensor | pd.DataFrame]
LEDGER = "done.json"
_HALVES = (torch.bfloat16, torch.float16)


class Store:
    """One folder of stage results: those of a shard, or those of a whole data set."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._ledger = _read_ledger(folder / LEDGER)

    @property
    def seconds(self) -> dict[str, float]:
        """How long each finished stage took."""
        return {stage: entry["seconds"] for stage, entry in self._ledger.items()}

    def has(self, stage: str, key: str) -> bool:
        """Whether the stage is stored whole, and was computed from the inputs named by `key`."""
        entry = self._ledger.get(stage)
        if entry is None or entry["key"] != key:
            return False
        sizes = {self.folder / name: size for name, size in entry["files"].items()}
        return all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())

    def run(self, stage: str, key: str, compute: Callable[[], Outputs]) -> None:
        """Compute and write a stage unless it is stored. It counts as done after `commit`."""
        if self.has(stage, key):
            return
        start = time.perf_counter()
        entry = self._write(f"{stage}.{key}", compute())
        self._ledger[stage] = {"key": key, "seconds": time.perf_counter() - start, **entry}

    def forget(self, stage: str) -> None:
        """Have the next `run` compute the stage again."""
        self._ledger.pop(stage, None)

    def commit(self) -> None:
        """Record everything written so far as done, in one step, and drop what it replaces."""
        if self._ledger == _read_ledger(self.folder / LEDGER):
            return
        write_json(self.folder / LEDGER, self._ledger)
        listed = {LEDGER}.union(*(entry["files"] for entry in self._ledger.values()))
        for path in self.folder.iterdir():
            if path.is_file() and path.name not in listed:
                path.unlink()

    def tables(self, stage: str) -> dict[str, pd.DataFrame]:
        """A stage's tables, by name."""
        files = self._ledger[stage]["tables"]
        return {name: pd.read_parquet(self.folder / file) for name, file in files.items()}

    def tensors(self, stage: str) -> dict[str, Tensor]:
        """A stage's tensors, by name, read into memory."""
        files = set(self._ledger[stage]["tensors"].values())
        stored = {name: t for file in files for name, t in load_file(self.folder / file).items()}
        return {name: t.float() if t.dtype in _HALVES else t for name, t in stored.items()}

    def tensor_files(self, stage: str) -> dict[str, Path]:
        """The file that holds each of a stage's tensors."""
        return {name: self.folder / file for name, file in self._ledger[stage]["tensors"].items()}

    def _write(self, stem: str, outputs: Outputs) -> dict[str, Any]:
        tensors = {name: _narrow(t) for name, t in outputs.items() if isinstance(t, Tensor)}
        tables = {name: f"{stem}.{name}.parquet" for name in outputs if name not in tensors}
        for name, file in tables.items():
            with atomic(self.folder / file) as scratch:
                pd.DataFrame(outputs[name]).to_parquet(scratch, index=False)
        packed = dict.fromkeys(tensors, f"{stem}.safetensors")
        if tensors:
            with atomic(self.folder / f"{stem}.safetensors") as scratch:
                save_file(tensors, scratch)
        files = sorted({*tables.values(), *packed.values()})
        sizes = {file: (self.folder / file).stat().st_size for file in files}
        return {"tables": tables, "tensors": packed, "files": sizes}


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


def _read_ledger(path: Path) -> dict[str, dict[str, Any]]:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
