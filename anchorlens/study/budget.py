"""What a study will need, worked out from the model's config before any weights load."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import torch

from anchorlens.errors import AnchorlensError
from anchorlens.models.checkpoints.files import Checkpoint
from anchorlens.models.checkpoints.placement import Placement
from anchorlens.models.checkpoints.sizes import count_parameters, quantisation, weight_bytes
from anchorlens.models.checkpoints.weights import choose_dtype, empty_module
from anchorlens.pathways.registry import DEFINITIONS
from anchorlens.study.collection import positions, sample_sizes
from anchorlens.study.resume import RUNS, default_folder_prefix
from anchorlens.study.settings import Settings, locate
from anchorlens.study.storage.shards import SHARD_CHARACTERS, text_lengths
from anchorlens.study.workers import worker_device

# The usual figure for English under a BPE vocabulary.
CHARACTERS_PER_TOKEN = 4
# The template's tokens after the question, and a short answer.
TOKENS_AFTER_QUESTION = 12
# Python, torch, the span finder and the probe solver's chunk.
RUNTIME_BYTES = 1.5e9
# Forward passes for each row: answering, the knockout, and the detectors' two that can be skipped.
PASSES, DETECTOR_PASSES = 2, {"detectors": 0.5, "p_true": 1}


@dataclass(frozen=True)
class Budget:
    """Estimates for one process of a study, and what this machine has. Sizes are in bytes.

    Example:
        >>> print(al.dry_run("gpt2", "atlas", limit=100))
        Model   gpt2: 0.12B parameters in ...
    """

    model: str
    parameters: int
    dtype: str
    place: str
    rows: int
    weights: float
    working_memory: float
    memory_at_hand: float
    disk: float
    disk_at_hand: float
    tokens: float
    quantised: bool = False
    #: What the study would ask, and whether the model can run it.
    verdict: str = ""

    @property
    def flops(self) -> float:
        """Floating-point operations in the model's matrix products."""
        return 2 * self.parameters * self.tokens

    def __str__(self) -> str:
        stored = f", quantised, run in {self.dtype}" if self.quantised else f" in {self.dtype}"
        return (
            f"Model   {self.model}: {self.parameters / 1e9:.2f}B parameters{stored}\n"
            f"Memory  {_size(self.weights)} of weights and about {_size(self.working_memory)} to "
            f"work in, of {_size(self.memory_at_hand)} on {self.place}\n"
            f"Disk    about {_size(self.disk)} more, of {_size(self.disk_at_hand)} free\n"
            f"Work    {self.rows:,} rows, about {self.tokens:,.0f} tokens through the model, "
            f"{self.flops / 1e12:,.0f} TFLOP"
        ) + (self.verdict and f"\n\n{self.verdict}")

    def check(self) -> None:
        """Refuse a run that cannot fit. Working memory is not counted, since batches shrink."""
        if self.weights > self.memory_at_hand:
            raise AnchorlensError(
                f"{self}\nThe weights do not fit in memory. Use --dtype bfloat16, spread them "
                "with --device-map auto (and --offload-folder), or choose a smaller model."
            )
        if self.disk > self.disk_at_hand:
            raise AnchorlensError(
                f"{self}\nThe activations do not fit on the disk. Put --out on a larger one, "
                "lower --limit, or add --skip positions."
            )


def estimate(settings: Settings, tables: Mapping[str, pd.DataFrame]) -> Budget:
    """The budget of a study of these rows. Only the model's config is read."""
    module = empty_module(Checkpoint.of(locate(settings.model), **settings.hub_options))
    placement = Placement.of(
        settings.device or (None if settings.device_map else worker_device()),
        settings.device_map,
        {place: int(size) for place, size in settings.max_memory.items()},
        settings.offload_folder,
    )
    text = module.config.get_text_config()
    dtype = getattr(torch, settings.dtype) if settings.dtype else choose_dtype(module, placement)
    lengths = pd.concat([text_lengths(table) for table in tables.values()])
    tokens = lengths.sum() / CHARACTERS_PER_TOKEN + len(lengths) * TOKENS_AFTER_QUESTION
    row_values = (2 * len(positions(settings)) + 2) * text.num_hidden_layers * text.hidden_size
    shard_rows = min(settings.shard_rows, len(lengths))
    shard_tokens = SHARD_CHARACTERS / CHARACTERS_PER_TOKEN + shard_rows * TOKENS_AFTER_QUESTION
    cache = min(tokens, shard_tokens) * _cached_values(text) * dtype.itemsize
    place, memory = _memory(placement)
    return Budget(
        model=settings.model,
        parameters=count_parameters(module),
        dtype=str(dtype).removeprefix("torch."),
        place=place,
        rows=len(lengths),
        weights=weight_bytes(module, dtype),
        working_memory=RUNTIME_BYTES + cache + shard_rows * row_values * 4,
        memory_at_hand=memory,
        disk=max(0, len(lengths) * row_values * dtype.itemsize - _stored(settings, tables)),
        disk_at_hand=_free(settings.out or RUNS),
        tokens=tokens
        / len(lengths)
        * sum(_passes(settings, len(t), text) for t in tables.values()),
        quantised=bool(quantisation(module.config)),
    )


def _cached_values(text: Any) -> int:
    """Keys and values that one token leaves behind, over all layers."""
    heads = text.num_attention_heads
    width = getattr(text, "head_dim", None) or text.hidden_size // heads
    return 2 * text.num_hidden_layers * getattr(text, "num_key_value_heads", heads) * width


def _passes(settings: Settings, rows: int, text: Any) -> float:
    """What one data set costs, in forward passes of one row. Half of its rows are test rows."""
    total = rows * (PASSES + sum(DETECTOR_PASSES.get(name, 0) for name in settings.experiments))
    for name, sample in sample_sizes(settings).items():
        if name in DEFINITIONS:
            each = DEFINITIONS[name].passes(text.num_hidden_layers, text.num_attention_heads)
            total += each * min(sample or rows, rows / 2)
    return total


def _memory(placement: Placement) -> tuple[str, float]:
    """Where the weights may go, and the room there."""
    gpus, host = placement.gpus(), psutil.virtual_memory().total
    if placement.device is not None:
        return str(placement.device), sum(gpus.values()) or host
    limits = placement.max_memory or {"cpu": host}
    rooms: dict[str, float] = {f"cuda:{index}": room for index, room in gpus.items()}
    rooms |= {place: room for place, room in limits.items() if isinstance(place, str)}
    if placement.offload_folder:
        rooms["disk"] = _free(Path(placement.offload_folder))
    return " + ".join(rooms), sum(rooms.values())


def _stored(settings: Settings, names: Iterable[str]) -> int:
    """What an earlier start of this study has already put on the disk."""
    folders = (
        [settings.out] if settings.out else RUNS.glob(f"{default_folder_prefix(settings, names)}-*")
    )
    return sum(f.stat().st_size for out in folders for f in out.glob("shards/*/*.safetensors"))


def _free(path: Path) -> int:
    path = path.resolve()
    return shutil.disk_usage(next(p for p in [path, *path.parents] if p.exists())).free


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e8 else f"{count / 1e6:,.1f} MB"
