"""What a study works on: its questions, its model and its prompt, named or already in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens import qa
from anchorlens.errors import AnchorlensError
from anchorlens.models import describe, input_device, load_model
from anchorlens.qa.prompts import STYLES, auto_style
from anchorlens.study.collection import Respondent
from anchorlens.study.settings import ModelOptions, Settings, locate, make_settings
from anchorlens.study.storage.shards import index_rows
from anchorlens.study.workers import local_device
from anchorlens.tokens.templates import Template


@dataclass(frozen=True)
class Inputs:
    """Settings, with the objects that a caller handed over in place of their names."""

    settings: Settings
    sources: Mapping[str, Any]
    held_model: Any = None
    held_prompt: qa.Prompt | Template | None = None

    @classmethod
    def of(cls, config: str | Path | None, given: Mapping[str, Any]) -> "Inputs":
        """Sort a call's arguments. One that is None falls back on the file, or the default."""
        values = {key: value for key, value in given.items() if value is not None}
        model = prompt = sources = None
        if isinstance(values.get("model"), Path):
            values["model"] = str(values["model"])
        if not isinstance(values.get("model", ""), str):
            model, values["model"] = values["model"], describe(values["model"]).name
            _check_placement(model, values)
        if isinstance(values.get("prompt"), qa.Prompt | Template):
            prompt, values["prompt"] = values["prompt"], "custom"
        if "data" in values:
            sources = _named(values["data"])
            values["data"] = [
                str(s) if isinstance(s, str | Path) else n for n, s in sources.items()
            ]
        settings = make_settings(config, **values)
        return cls(settings, sources or _named(settings.data), model, prompt)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Each data set's sample, indexed by the digests of its rows, with its columns' roles."""
        options = self.settings.model_dump(include={"columns", "limit", "seed"})
        loaded = {name: qa.load(source, **options) for name, source in self.sources.items()}
        tables = {name: index_rows(rows.to_pandas()) for name, rows in loaded.items()}
        for name, table in tables.items():
            table.attrs["columns"] = qa.columns_used(loaded[name])
        return tables

    def model(self) -> Any:
        """The held model, or else the named one, loaded now."""
        if self.held_model is not None:
            return self.held_model
        return open_model(self.settings.model, self.settings)

    def style(self, tokenizer: Any) -> str:
        """The name of the prompt that was chosen."""
        arguments = self.settings.template_arguments
        if self.settings.prompt == "auto":
            return f"{auto_style(tokenizer, arguments)} (chosen for this model)"
        return self.settings.prompt if self.settings.prompt in STYLES else "your own"

    def respondent(self, model: Any) -> Respondent:
        """The model, or just its tokenizer, with the prompt and judge that the settings ask for."""
        settings, judge = self.settings, None
        style = self.held_prompt or settings.prompt
        prompt = qa.choose_prompt(model, style, settings.template_arguments)
        prompt = replace(prompt, max_new_tokens=settings.max_new_tokens or prompt.max_new_tokens)
        if settings.judge:
            judge = qa.Judge(settings.judge, settings.judge_url, api_key_env=settings.judge_key_env)
        return Respondent(model, prompt, judge)


def open_model(name: str, options: ModelOptions) -> Any:
    """Load a model onto this process's device, or devices."""
    memory = {int(k) if k.isdigit() else k: int(size) for k, size in options.max_memory.items()}
    return load_model(
        locate(name),
        device=options.device or (None if options.device_map else local_device()),
        max_memory=memory or None,
        **options.model_dump(include={"dtype", "device_map", "offload_folder"}),
        **options.hub_options,
    )


def _check_placement(model: Any, values: Mapping[str, Any]) -> None:
    """A model that the user holds runs as it is, so a setting must not say otherwise."""
    actual = {"dtype": describe(model).dtype, "device": str(input_device(model))}
    for name, value in actual.items():
        if not value.startswith(str(values.get(name, ""))) and values[name] != f"{value}:0":
            raise AnchorlensError(
                f"The model that you hold has {name} {value}, not {values[name]}. Leave {name} "
                "out, or call model.to(...) first."
            )


def _named(data: Any) -> dict[str, Any]:
    """One source, several, or a mapping from names to sources, as that mapping."""
    # A DatasetDict is a mapping too, but of the splits of one source.
    if type(data) is dict:
        return {str(name): source for name, source in data.items()}
    named: dict[str, Any] = {}
    # A list of dicts is the rows of one source.
    several = isinstance(data, list | tuple) and not any(type(row) is dict for row in data)
    for source in data if several else [data]:
        if isinstance(source, str) and source in [s for s in named.values() if isinstance(s, str)]:
            raise AnchorlensError(f"{source} is given twice as data. Give it once.")
        stem = qa.dataset_name(source)
        names = (stem if n == 1 else f"{stem}-{n}" for n in count(1))
        named[next(name for name in names if name not in named)] = source
    return named
