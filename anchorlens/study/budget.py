"""What a study will need, worked out from the model's config before any weights load."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import pandas as pd
import psutil
import torch

from anchorlens.detect.comparison import SEEDS
from anchorlens.detect.reweighting import MAX_EPOCHS, MINIBATCH_ROWS, STEPS
from anchorlens.errors import AnchorlensError
from anchorlens.models.checkpoints.files import Checkpoint
from anchorlens.models.checkpoints.placement import Placement
from anchorlens.models.checkpoints.sizes import count_parameters, quantisation, weight_bytes
from anchorlens.models.checkpoints.weights import choose_dtype, empty_module
from anchorlens.pathways.definition import Experiment
from anchorlens.pathways.registry import DEFINITIONS
from anchorlens.qa.responses import passage
from anchorlens.study.collection import positions, sample_sizes
from anchorlens.study.resume import RUNS, default_folder_prefix
from anchorlens.study.settings import EXPERIMENTS, Settings, locate
from anchorlens.study.stages import STAGES
from anchorlens.study.storage.shards import SHARD_CHARACTERS, text_lengths
from anchorlens.study.workers import worker_device

# The usual figure for English under a BPE vocabulary.
CHARACTERS_PER_TOKEN = 4
# The template's tokens after the question, and a short answer.
TOKENS_AFTER_QUESTION = 12
# Python, torch, the span finder and the probe solver's chunk.
RUNTIME_BYTES = 1.5e9
#: The units of a stage's cost. One that runs the model costs tokens, and any other costs seconds.
TOKENS, SECONDS = "tokens", "seconds"
# Forward passes for each row of a shard: answering and the knockout, and the detectors' inputs.
SHARD_PASSES, DETECTOR_PASSES = 2, 0.5
_P_TRUE = Experiment(passes=lambda n_layers, n_heads: 1)
# Each of Pathway Reweighting's seeds runs only the end of a row, from its exact answer on.
REWEIGHTING_PASSES = len(SEEDS) / 4
# The seconds of an analysis on two cores: a fixed part, and more for each million numbers in one
# array of activations. Measured on GPT-2 and SmolLM2-135M. A study corrects them as it runs.
ANALYSIS_SECONDS = 1.5
SECONDS_PER_MILLION = {"probes": 0.5, "detectors": 1.2, "summary": 0.1, "report": 0.02}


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


@dataclass(frozen=True)
class StageCosts:
    """What each stage should cost for one data set, in the stage's `unit`."""

    settings: Settings
    rows: int
    row_tokens: float
    has_passages: bool
    n_layers: int
    n_heads: int
    d_model: int

    @property
    def tokens(self) -> float:
        """The tokens that go through the model in the whole study."""
        return self.answering(self.rows) + sum(self.of(s) for s in STAGES if unit(s) == TOKENS)

    def answering(self, rows: int) -> float:
        """The tokens for answering some of the rows, and storing their activations."""
        passes = SHARD_PASSES + DETECTOR_PASSES * ("detectors" in self.settings.experiments)
        return passes * rows * self.row_tokens

    def of(self, stage: str) -> float:
        """The cost of one of `STAGES`, or of the `report`."""
        return sum(self.parts(stage))

    def parts(self, stage: str) -> list[float]:
        """That cost, divided among the tasks that the stage should have: none if it is skipped."""
        if stage in EXPERIMENTS and stage not in self.settings.experiments:
            return []
        if unit(stage) == SECONDS:
            millions = self.rows * self.n_layers * self.d_model / 1e6
            return [ANALYSIS_SECONDS + SECONDS_PER_MILLION.get(stage, 0) * millions]
        if stage == "pathway_reweighting":
            trained = min(STEPS * MINIBATCH_ROWS, MAX_EPOCHS * self.rows / 2)
            return [REWEIGHTING_PASSES * (trained + self.rows) * self.row_tokens]
        experiment = _P_TRUE if stage == "p_true" else DEFINITIONS[stage]
        if experiment.needs_passage and not self.has_passages:
            return []
        # Half of the rows are test rows.
        rows = self.rows if experiment.own_probes else self.rows / 2
        rows = min(sample_sizes(self.settings).get(stage) or rows, rows)
        tasks = 1 if experiment.own_probes else ceil(rows / self.settings.shard_rows)
        passes = experiment.passes(self.n_layers, self.n_heads)
        return [passes * rows * self.row_tokens / tasks] * tasks


def unit(stage: str) -> str:
    """`TOKENS` for a stage that runs the model, and `SECONDS` for one that does not."""
    runs_model = stage in DEFINITIONS or stage in ("p_true", "pathway_reweighting")
    return TOKENS if runs_model else SECONDS


def row_tokens(table: pd.DataFrame) -> float:
    """The tokens in an average row, with its answer."""
    return text_lengths(table).mean() / CHARACTERS_PER_TOKEN + TOKENS_AFTER_QUESTION


def has_passages(table: pd.DataFrame) -> bool:
    """Whether any row has a passage."""
    return any(map(passage, table.filter(["context"]).dropna().to_dict("records")))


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
    shape = text.num_hidden_layers, text.num_attention_heads, text.hidden_size
    costs = [
        StageCosts(settings, len(t), row_tokens(t), has_passages(t), *shape)
        for t in tables.values()
    ]
    rows, tokens = sum(c.rows for c in costs), sum(c.rows * c.row_tokens for c in costs)
    row_values = (2 * len(positions(settings)) + 2) * text.num_hidden_layers * text.hidden_size
    shard_rows = min(settings.shard_rows, rows)
    shard_tokens = SHARD_CHARACTERS / CHARACTERS_PER_TOKEN + shard_rows * TOKENS_AFTER_QUESTION
    cache = min(tokens, shard_tokens) * _cached_values(text) * dtype.itemsize
    place, memory = _memory(placement)
    return Budget(
        model=settings.model,
        parameters=count_parameters(module),
        dtype=str(dtype).removeprefix("torch."),
        place=place,
        rows=rows,
        weights=weight_bytes(module, dtype),
        working_memory=RUNTIME_BYTES + cache + shard_rows * row_values * 4,
        memory_at_hand=memory,
        disk=max(0, rows * row_values * dtype.itemsize - _stored(settings, tables)),
        disk_at_hand=_free(settings.out or RUNS),
        tokens=sum(cost.tokens for cost in costs),
        quantised=bool(quantisation(module.config)),
    )


def _cached_values(text: Any) -> int:
    """Keys and values that one token leaves behind, over all layers."""
    heads = text.num_attention_heads
    width = getattr(text, "head_dim", None) or text.hidden_size // heads
    return 2 * text.num_hidden_layers * getattr(text, "num_key_value_heads", heads) * width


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
