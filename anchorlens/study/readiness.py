"""Whether a model's family, tokenizer and template can run a study. None of this needs weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens import Example, encode, pathways, qa
from anchorlens.errors import AnchorlensError
from anchorlens.models import (
    Model,
    adapt,
    check_causal,
    check_edges,
    describe,
    load_empty,
    token_site,
)
from anchorlens.pathways.registry import DEFINITIONS
from anchorlens.qa.annotation import to_rows
from anchorlens.qa.answers import require_passages
from anchorlens.qa.followups import p_true_batch
from anchorlens.qa.spans.reader import check_reader
from anchorlens.study.budget import Budget, estimate
from anchorlens.study.collection import PromptedModel, positions
from anchorlens.study.inputs import Inputs
from anchorlens.study.sanity_checks import describe_inputs
from anchorlens.study.settings import Settings, locate

# Its passage also suits a template that has a place for one.
_SAMPLE = {"question": "What is the capital of Peru?", "response": "Lima", "context": "In Peru."}


def checked_budget(inputs: Inputs, tables: Mapping[str, pd.DataFrame]) -> Budget:
    """The budget, after every refusal that the model's config and tokenizer are enough for."""
    settings, name = inputs.settings, locate(inputs.settings.model)
    files = [path.name for path in Path(name).iterdir()] if Path(name).is_dir() else []
    has_tokenizer = files != ["config.json"]
    model = load_empty(name, with_tokenizer=has_tokenizer, **settings.hub_options)
    _check_family(model, settings)
    budget = estimate(settings, tables)
    budget.check()
    if not has_tokenizer:
        verdict = "The architecture can run the study. The folder has no tokenizer to check."
        return replace(budget, verdict=verdict)
    prompted = checked_model(inputs, model, tables)
    verdict = "The model's architecture, tokenizer and template can run the study."
    return replace(budget, verdict=f"{describe_inputs(inputs, tables, prompted)}\n\n{verdict}")


def checked_model(inputs: Inputs, model: Any, tables: Mapping[str, pd.DataFrame]) -> PromptedModel:
    """A model, with or without its weights, and its prompt, if they can run the study."""
    _check_family(model, inputs.settings)
    prompted = inputs.with_prompt(model)
    _check_prompts(model, prompted.prompt, inputs.settings)
    for table in tables.values():
        require_passages(to_rows(table.filter(["question", "context"])), prompted.prompt)
    return prompted


def _check_family(model: Model, settings: Settings) -> None:
    """Refuse a model whose attention cannot be knocked out, or that lacks a site for the probes."""
    with _naming(model, "architecture"):
        adapter = adapt(model)
        check_causal(adapter)
        check_edges(adapter, "scores")
        for name in positions(settings):
            token_site(adapter, pathways.POSITIONS[name].site)


def _check_prompts(model: Model, prompt: qa.Prompt, settings: Settings) -> None:
    """Refuse a tokenizer or chat template under which any of the study's prompts would fail."""
    question, response, context = _SAMPLE.values()
    with _naming(model, "tokenizer or template"):
        example = Example(question, response, context=context, subject="Peru")
        batches = [encode(model, [example], template=prompt.template)]
        for name, experiment in DEFINITIONS.items():
            if experiment.prompt and name in settings.experiments:
                template = experiment.prompt(prompt, model).template
                batches.append(encode(model, [example], template=template))
        if "p_true" in settings.experiments:
            batches.append(p_true_batch(model, [_SAMPLE], prompt))
        vocabulary = describe(model).d_vocab
        if (largest := max(int(batch.tokens.max()) for batch in batches)) >= vocabulary:
            raise AnchorlensError(
                f"The prompt has token {largest}, but the model has only {vocabulary} embeddings. "
                "The tokenizer is another model's."
            )


def check_span_model(tables: Mapping[str, pd.DataFrame]) -> None:
    """Refuse a study that may need the model that finds answer spans, if that is out of reach."""
    given = (table.reindex(columns=["response", "answer_span"]) for table in tables.values())
    if any(columns.isna().any(axis=None) for columns in given):
        check_reader()


@contextmanager
def _naming(model: Model, part: str) -> Iterator[None]:
    try:
        yield
    except AnchorlensError as error:
        name = describe(model).name
        raise AnchorlensError(f"The {part} of {name} cannot run the study. {error}") from None
