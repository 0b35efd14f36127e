"""Choosing the rows of a study that an experiment takes, and running it on them."""

import pandas as pd

from anchorlens import qa
from anchorlens.arguments import integer
from anchorlens.arrays import as_booleans
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model
from anchorlens.pathways.definition import Experiment, Sample
from anchorlens.pathways.probing import Analysis
from anchorlens.pathways.registry import EXPERIMENTS
from anchorlens.pathways.split import hash_uniform
from anchorlens.pathways.tables import Tables, merge_tables, skip, where


def select_rows(
    name: str, examples: pd.DataFrame, sample: int | None = None, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Choose the test rows that an experiment runs on.

    Args:
        name: One of `EXPERIMENTS`.
        examples: One data set's rows that are not excluded.
        sample: The most rows to take; by default the experiment's own cap. A larger sample holds
            a smaller one.
        seed: Chooses the sample.

    Returns:
        Those rows, and a `skipped` table that gives a reason for each of the other test rows.

    Raises:
        AnchorlensError: If there is no such experiment, or if `sample` is below 1.

    Example:
        >>> table = al.load_study("runs/example").examples.query("excluded.isna()")
        >>> rows, skipped = al.pathways.select_rows("saliency", table, sample=4)
        >>> len(rows), set(skipped["reason"])
        (4, {'outside the sample'})
    """
    experiment, test = _experiment(name), where(examples, split="test")
    if sample is not None and integer(sample, "sample") < 1:
        raise AnchorlensError(f"The sample for {name} must be at least 1 row, not {sample}.")
    wrong = ~as_booleans(test["correct"], "correct") & experiment.right_only
    rows = test[~wrong]
    rank = hash_uniform(rows["id"], f"sample {seed}").argsort().argsort()
    drawn = rank < (sample or experiment.sample or len(rows))
    left = [skip(test[wrong], name, "wrong answer"), skip(rows[~drawn], name, "outside the sample")]
    return rows[drawn], merge_tables(left)["skipped"]


def run_experiment(
    name: str,
    model: Model,
    rows: pd.DataFrame,
    *,
    examples: pd.DataFrame,
    prompt: qa.Prompt,
    analysis: Analysis,
    seed: int = 0,
) -> Tables:
    """Run an experiment on rows of a study. The result does not depend on how they are divided.

    Args:
        name: One of `EXPERIMENTS`.
        model: The model.
        rows: Some or all of the rows from `select_rows`.
        examples: The whole data set, from which donors come.
        prompt: How the model was asked.
        analysis: From `analyse`.
        seed: For the experiment's random choices.

    Returns:
        The tables that the experiment fills. A row that cannot take part is in `skipped`, with
        the reason.

    Raises:
        AnchorlensError: If there is no such experiment.

    Example:
        >>> study = al.load_study("runs/example")
        >>> table = study.examples.query("excluded.isna()")
        >>> probes = al.pathways.probes_at("mlp_out/answer", torch.randn(12, 768), torch.zeros(12))
        >>> analysis = al.pathways.Analysis({"mlp_out/answer": probes}, 6, dict(study.tables))
        >>> rows, _ = al.pathways.select_rows("answer_only", table, sample=4)
        >>> known = dict(examples=table, prompt=al.qa.choose_prompt(model), analysis=analysis)
        >>> len(al.pathways.run_experiment("answer_only", model, rows, **known)["effects"])
        48
    """
    run = _experiment(name).run
    if run is None or rows.empty:
        return {}
    batch = qa.encode_answers(model, rows, prompt)
    tables = merge_tables(run(Sample(model, rows, batch, examples, prompt, analysis, seed)))
    return {key: table for key, table in tables.items() if len(table)}


def _experiment(name: str) -> Experiment:
    if name not in EXPERIMENTS:
        raise AnchorlensError(f"Unknown experiment {name!r}. Choose from {', '.join(EXPERIMENTS)}.")
    return EXPERIMENTS[name]
