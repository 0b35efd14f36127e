"""Choosing the rows of a study that an experiment takes, and running it on them."""

import numpy as np
import pandas as pd

from anchorlens import qa
from anchorlens.arguments import integer
from anchorlens.arrays import as_booleans
from anchorlens.errors import AnchorlensError
from anchorlens.models import Model
from anchorlens.pathways.definition import Experiment, Sample
from anchorlens.pathways.probing import Analysis
from anchorlens.pathways.registry import SAMPLED
from anchorlens.pathways.split import hash_uniform
from anchorlens.pathways.tables import Tables, merge_tables, skip, where
from anchorlens.qa.annotation import to_rows
from anchorlens.qa.responses import passage


def select_rows(
    name: str, examples: pd.DataFrame, sample: int | None = None, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Choose the rows that an experiment runs on.

    Args:
        name: One of `EXPERIMENTS`, which take test rows. `controls` and `passage` fit probes of
            their own, so they take train rows too.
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
    experiment = _experiment(name)
    if sample is not None and integer(sample, "sample") < 1:
        raise AnchorlensError(f"The sample for {name} must be at least 1 row, not {sample}.")
    rows = examples if experiment.own_probes else where(examples, split="test")
    reasons = pd.Series(None, rows.index, object)
    if experiment.right_only:
        reasons[~as_booleans(rows["correct"], "correct")] = "wrong answer"
    order = hash_uniform(rows["id"], f"sample {seed}")
    if experiment.needs_passage:
        passages = [passage(row) for row in to_rows(rows)]
        if not any(passages):
            return rows[:0], merge_tables([])["skipped"]
        reasons[[text is None for text in passages]] = "no passage"
        # Questions that share a passage are drawn together, so that it is run only once.
        order = hash_uniform(map(str, passages), f"sample {seed}")
    rank = np.where(reasons.isna(), order, np.inf).argsort(kind="stable").argsort()
    outside = rank >= (sample or experiment.sample or len(rows))
    reasons[reasons.isna() & outside] = "outside the sample"
    left = rows.groupby(reasons.where(rows["split"] == "test"), sort=False)
    skipped = merge_tables(skip(part, name, str(reason)) for reason, part in left)["skipped"]
    return rows[reasons.isna()], skipped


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
    """Run an experiment on rows of a study.

    Args:
        name: As for `select_rows`.
        model: The model.
        rows: The rows from `select_rows`. One of `EXPERIMENTS` may take them a few at a time, and
            gives the same result however they are divided.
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
    if name not in SAMPLED:
        raise AnchorlensError(f"Unknown experiment {name!r}. Choose from {', '.join(SAMPLED)}.")
    return SAMPLED[name]
