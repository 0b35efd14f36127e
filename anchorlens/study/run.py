"""A study from start to finish.

1. Load the rows, check that the model can run the study, load it, and lock a run folder.
2. Collect: for each shard, generate, grade and store the activations. Stop after the first if
   almost nothing is graded right.
3. Fit the probes of each data set, from the shards alone.
4. Run the experiments that need those probes, or the split.
5. Compare the detectors and summarise, again without the model.
6. Publish the tables and the report.

Every step before the last is stored as it finishes and shared out among the processes.
"""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

import anchorlens as al
from anchorlens import qa
from anchorlens.errors import AnchorlensError
from anchorlens.models import load_tokenizer, tokenizer_of
from anchorlens.study.budget import Budget
from anchorlens.study.collection import PromptedModel
from anchorlens.study.header import make_header
from anchorlens.study.inputs import Inputs
from anchorlens.study.progress import without_library_bars
from anchorlens.study.readiness import check_span_model, checked_budget, checked_model
from anchorlens.study.results import Study, load_study
from anchorlens.study.resume import open_run_folder
from anchorlens.study.runner import StudyRunner
from anchorlens.study.sanity_checks import describe_inputs
from anchorlens.study.settings import ANALYSES, Settings, locate, validated
from anchorlens.study.storage.folder import check_same_run, existing_run_info, locked, read_info
from anchorlens.study.terminal import describe_failure
from anchorlens.study.workers import Workers, join_workers


def run_study(
    model: Any = None,
    data: Any = None,
    *,
    config: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Study:
    """Run a study, or resume or extend the one in `out`.

    Args:
        model: A model's name or folder, or a `HookedTransformer` or `TransformerBridge` you hold.
        data: Anything that `qa.load` takes, a list of such, or a dict of them by name.
        config: A TOML file of settings. Arguments take precedence.
        progress: Whether to show the stages and the time left, on stderr.
        **settings: Any of `Settings`, such as `limit`, `out`, `columns`, `skip` and `seed`.
            `prompt` may also be a `qa.Prompt` or a `Template`.

    Returns:
        The finished study, as `load_study` gives it.

    Raises:
        AnchorlensError: For bad input, for a model that cannot run the study, for a folder that
            holds another run, and if no data set has enough right and wrong answers.

    Example:
        >>> skip = ["heads", "pathway_reweighting"]
        >>> study = al.run_study("gpt2", "atlas", limit=160, skip=skip, out="runs/example")
        >>> study.report.as_posix()
        'runs/example/report.html'
    """
    inputs = Inputs.from_arguments(config, {"model": model, "data": data, **settings})
    with ExitStack() as stack:
        stack.enter_context(without_library_bars(keep_downloads=progress))
        tables = _checked_tables(inputs)
        if inputs.held_model is None:
            checked_budget(inputs, tables)
        workers = join_workers()
        if progress and workers.is_main and inputs.held_model is None:
            print("Loading the model", file=sys.stderr)
        prompted = checked_model(inputs, inputs.model(), tables)
        if workers.is_main:
            print(describe_inputs(inputs, tables, prompted), end="\n\n", file=sys.stderr)
        header = make_header(inputs.settings, prompted)
        device = al.models.input_device(prompted.model)
        stack.enter_context(al.options(**inputs.settings.engine_options, probe_device=device))
        hold = partial(stack.enter_context, open_run_folder(inputs.settings, header, tables))
        folder = Path(workers.broadcast_path(lambda: str(hold())))
        # Each process has loaded a model of its own, perhaps on another kind of device.
        check_same_run(folder, header)
        runner = StudyRunner(folder, header, inputs.settings, lambda: prompted, tables, workers)
        runner.run(progress)
    return _require_probes(load_study(folder))


def analyse_study(
    folder: str | Path, redo: Iterable[str] = ANALYSES, *, progress: bool = True
) -> Study:
    """Redo a run's analysis from its shards, and rewrite its tables and report. Loads no model.

    Args:
        folder: The run folder.
        redo: Which of `probes`, `detectors` and `summary` to compute again.
        progress: Whether to show the stages and the time left, on stderr.

    Returns:
        The study, read anew.

    Raises:
        AnchorlensError: If the folder lacks results that only the model can give.

    Example:
        >>> study = al.analyse_study("runs/example", redo="summary", progress=False)
        >>> study.info["complete"]
        True
    """
    folder, redo = Path(folder).expanduser(), (redo,) if isinstance(redo, str) else tuple(redo)
    info = read_info(folder)
    if unknown := [name for name in redo if name not in ANALYSES]:
        raise AnchorlensError(f"Cannot redo {unknown[0]!r}. Choose from {', '.join(ANALYSES)}.")
    settings, no_model = validated(Settings, info["settings"]), partial(_needs_model, folder)
    with locked(folder):
        runner = StudyRunner(folder, info, settings, no_model, {}, Workers(), redo)
        if runner.missing or not runner.plan:
            no_model()
        runner.run(progress, publish_again=True)
    return _require_probes(load_study(folder))


def dry_run(
    model: str | Path | None = None,
    data: Any = None,
    *,
    config: str | Path | None = None,
    **settings: Any,
) -> Budget:
    """Check that `run_study` can run, and estimate its needs. No weights load; nothing is written.

    Args:
        model: A model's name or folder.
        data: As in `run_study`.
        config: A TOML file of settings.
        **settings: Any of `Settings`.

    Returns:
        The memory, disk and work that the study would need. Print it.

    Raises:
        AnchorlensError: If the model's family, tokenizer or template cannot run the study, or if
            the study cannot fit on this machine.

    Example:
        >>> budget = al.dry_run("gpt2", "atlas", limit=100)
        >>> budget.rows, round(budget.parameters / 1e6)
        (100, 124)
    """
    inputs = Inputs.from_arguments(config, {"model": model, "data": data, **settings})
    if inputs.held_model is not None:
        raise AnchorlensError(
            "A dry run takes a model's name or folder, since it loads no weights."
        )
    return checked_budget(inputs, _checked_tables(inputs))


def preview_study(
    model: Any = None,
    data: Any = None,
    *,
    rows: int = 5,
    answers: bool = False,
    config: str | Path | None = None,
    **settings: Any,
) -> dict[str, "qa.Preview"]:
    """Show the prompts and anchors that a study would use, before it runs.

    Args:
        model: As in `run_study`.
        data: As in `run_study`.
        rows: How many rows of each data set to show.
        answers: Load the model and have it answer them. Otherwise only its tokenizer is loaded.
        config: A TOML file of settings.
        **settings: Any of `Settings`.

    Returns:
        A preview of each data set, by name. Print it, or show it in Jupyter.

    Example:
        >>> "Q:" in str(al.preview_study("gpt2", "atlas", rows=1)["atlas"])
        True
    """
    inputs = Inputs.from_arguments(config, {"model": model, "data": data, **settings})
    tables = inputs.tables()
    if answers:
        reader = inputs.model()
    elif inputs.held_model is not None:
        reader = tokenizer_of(inputs.held_model)
    else:
        reader = load_tokenizer(locate(inputs.settings.model), **inputs.settings.hub_options)
    prompted = inputs.with_prompt(reader)
    show = partial(qa.preview, reader, prompt=prompted.prompt, judge=prompted.judge, limit=rows)
    return {name: show(table.reset_index(drop=True)) for name, table in tables.items()}


def _checked_tables(inputs: Inputs) -> dict[str, pd.DataFrame]:
    """The rows, after the refusals that need no model and so need not wait for one to load."""
    if inputs.settings.out:
        existing_run_info(inputs.settings.out)
    check_span_model(tables := inputs.tables())
    return tables


def _needs_model(folder: Path) -> PromptedModel:
    raise AnchorlensError(
        f"{folder} lacks results that only the model can give. Run its study command again."
    )


def _require_probes(study: Study) -> Study:
    if all(facts["problem"] for facts in study.info["datasets"].values()):
        raise AnchorlensError(describe_failure(study))
    return study
