"""The stages that run the model on a shard and need no probe."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import pandas as pd

import anchorlens as al
from anchorlens import detect, pathways, qa
from anchorlens.files import digest
from anchorlens.pathways.registry import SAMPLED
from anchorlens.pathways.tables import usable
from anchorlens.study.settings import Settings
from anchorlens.study.storage.cache import Outputs, StageCache


@dataclass(frozen=True)
class PromptedModel:
    """The model under study, and how it is asked and graded."""

    model: Any
    prompt: "qa.Prompt"
    judge: "qa.Judge | None" = None


def collect(
    prompted: PromptedModel, store: StageCache, rows: pd.DataFrame, settings: Settings
) -> None:
    """Answer a shard's questions and store their activations, as far as that is still to do."""
    model, key = prompted.model, store.folder.name
    with al.reuse(model, fixed_weights=True):
        store.run("answer", key, partial(_answer, prompted, rows))
        kept = usable(store.tables("answer")["answers"])
        batch = cache(partial(qa.encode_answers, model, kept, prompted.prompt))
        for stage, stage_key in array_stages(kept, settings).items():
            store.run(stage, stage_key, partial(_read, stage, model, batch, store, settings))
    # One commit for all: these passes share keys and values with the generation, so a shard
    # resumed halfway would differ in its last digits from one that ran unbroken.
    store.commit()


def array_stages(kept: pd.DataFrame, settings: Settings) -> dict[str, str]:
    """The stages that store activations for a shard's usable rows, each with its key."""
    if kept.empty:
        return {}
    stages = ["untouched", "knockout"]
    if "detectors" in settings.experiments:
        stages.append("detector_inputs")
    return dict.fromkeys(stages, digest(answers_key(kept), positions(settings)))


def is_collected(store: StageCache, settings: Settings) -> bool:
    """Whether `collect` has nothing left to do for a shard."""
    if not store.has("answer", store.folder.name):
        return False
    stages = array_stages(usable(store.tables("answer")["answers"]), settings)
    return all(store.has(stage, key) for stage, key in stages.items())


def positions(settings: Settings) -> list[str]:
    """Where the study's probes read."""
    every = "positions" in settings.experiments
    return list(pathways.POSITIONS) if every else [pathways.DEFAULT_POSITION]


def sample_sizes(settings: Settings) -> dict[str, int | None]:
    """The experiments that run, each with the most rows that it takes, or None for all."""
    caps = {name: experiment.sample for name, experiment in SAMPLED.items()}
    caps |= settings.model_dump()["sample"]
    return {name: caps.get(name) for name in settings.experiments}


def answers_key(rows: pd.DataFrame) -> str:
    """A digest of all that later stages take from these rows' answers."""
    columns = ["id", "question", "response", "response_tokens", "answer_span", "correct"]
    return digest(rows.filter([*columns, "exact_question_spans"]).to_json(orient="values"))


def _answer(prompted: PromptedModel, rows: pd.DataFrame) -> Outputs:
    rows = rows.reset_index(drop=True)
    return {"answers": qa.answer(prompted.model, rows, prompted.prompt, prompted.judge).table}


def _read(
    stage: str, model: Any, encode: Callable[[], al.Batch], store: StageCache, settings: Settings
) -> Outputs:
    batch = encode()
    if stage == "untouched":
        return pathways.read_untouched(model, batch, positions(settings))
    if stage == "knockout":
        return pathways.read_knockout(model, batch, positions(settings))
    have = store.tensor_files("untouched") | store.tensor_files("knockout")
    return detect.collect(model, batch, have)
