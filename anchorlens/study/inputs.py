"""A study's data, model and prompt. Each may be given by name, or as an object in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens import qa
from anchorlens.errors import AnchorlensError
from anchorlens.models import describe, input_device, load_model
from anchorlens.qa.loading.sources import name_sources
from anchorlens.study.collection import PromptedModel
from anchorlens.study.settings import ModelOptions, Settings, locate, make_settings
from anchorlens.study.storage.shards import index_rows
from anchorlens.study.workers import worker_device
from anchorlens.tokens.templates import Template


@dataclass(frozen=True)
class Inputs:
    """A study's settings, and the objects that were passed in place of names.

    Attributes:
        settings: The settings. They hold a name for each object, so that they can be saved.
        sources: What `qa.load` reads for each data set, by the data set's name.
        held_model: The model, if the caller passed one that is already loaded.
        held_prompt: The prompt, if the caller passed an object.
    """

    settings: Settings
    sources: Mapping[str, Any]
    held_model: Any = None
    held_prompt: qa.Prompt | Template | None = None

    @classmethod
    def from_arguments(cls, config: str | Path | None, given: Mapping[str, Any]) -> "Inputs":
        """Inputs from a settings file and a call's arguments. An argument of None is ignored."""
        values = {key: value for key, value in given.items() if value is not None}
        model = prompt = sources = None
        if isinstance(values.get("model"), str | Path):
            values["model"] = str(values["model"])
        elif "model" in values:
            model, values["model"] = values["model"], describe(values["model"]).name
            _check_dtype_and_device(model, values)
        if isinstance(values.get("prompt"), qa.Prompt | Template):
            prompt, values["prompt"] = values["prompt"], "custom"
        if "data" in values:
            sources = name_sources(values["data"])
            values["data"] = [
                str(source) if isinstance(source, str | Path) else name
                for name, source in sources.items()
            ]
        settings = make_settings(config, **values)
        return cls(settings, sources or name_sources(settings.data), model, prompt)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Each data set's sampled rows, indexed by their digests.

        A table's `attrs["columns"]` says which of the source's columns were used for what.
        """
        options = self.settings.model_dump(include={"columns", "limit", "seed"})
        tables = {}
        for name, source in self.sources.items():
            rows = qa.load(source, **options)
            tables[name] = index_rows(rows.to_pandas())
            tables[name].attrs["columns"] = qa.columns_used(rows)
        return tables

    def model(self) -> Any:
        """The model that the caller passed. If that was a name, the model is loaded now."""
        if self.held_model is not None:
            return self.held_model
        return open_model(self.settings.model, self.settings)

    def with_prompt(self, model: Any) -> PromptedModel:
        """The model, or just its tokenizer, with the prompt and judge that the settings ask for."""
        settings, judge = self.settings, None
        style = self.held_prompt or settings.prompt
        prompt = qa.choose_prompt(model, style, settings.template_arguments)
        prompt = replace(prompt, max_new_tokens=settings.max_new_tokens or prompt.max_new_tokens)
        if settings.judge:
            judge = qa.Judge(settings.judge, settings.judge_url, api_key_env=settings.judge_key_env)
        return PromptedModel(model, prompt, judge)


def open_model(name: str, options: ModelOptions) -> Any:
    """Load a model as `options` say. Without a device or device map, each worker uses its GPU."""
    memory = {int(k) if k.isdigit() else k: int(size) for k, size in options.max_memory.items()}
    return load_model(
        locate(name),
        device=options.device or (None if options.device_map else worker_device()),
        max_memory=memory or None,
        **options.model_dump(include={"dtype", "device_map", "offload_folder"}),
        **options.hub_options,
    )


def _check_dtype_and_device(model: Any, values: Mapping[str, Any]) -> None:
    """Refuse settings that contradict a loaded model, because a study never casts or moves it."""
    actual = {"dtype": describe(model).dtype, "device": str(input_device(model))}
    for name, value in actual.items():
        asked = str(values.get(name, ""))
        # "cuda" matches "cuda:1", and "cpu:0" matches "cpu".
        if not value.startswith(asked) and asked != f"{value}:0":
            raise AnchorlensError(
                f"The model that you hold has {name} {value}, not {asked}. Leave {name} "
                "out, or call model.to(...) first."
            )
