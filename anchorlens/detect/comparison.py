"""Every method on one split, and one detector on other data sets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from anchorlens import stats
from anchorlens.arguments import instance, integers
from anchorlens.arrays import as_numbers, as_probabilities, require_same_order
from anchorlens.detect import baselines, mixture
from anchorlens.detect.baselines import MethodScores
from anchorlens.detect.coverage import unfamiliar
from anchorlens.detect.evidence import Evidence
from anchorlens.detect.risk import calibration_error
from anchorlens.detect.scorer import Scorer
from anchorlens.errors import AnchorlensError
from anchorlens.pathways import split_by_subject
from anchorlens.pathways.probing import ProbeData

SEEDS: tuple[int, ...] = (0, 1, 2)
# A `Scorer` holds both of these.
OURS = ("one_pass", "default")
# The other methods that are fitted on train.
TRAINED: dict[str, Callable[[ProbeData], MethodScores]] = {
    "answer_length": baselines.answer_length,
    "question_only": baselines.question_only,
    "plain_probe": baselines.plain_probe,
    "probe": baselines.probe,
    "mixture_of_probes": mixture.mixture_of_probes,
    "mixture_random_gate": mixture.mixture_random_gate,
    "mixture_no_split": mixture.mixture_no_split,
}
# The methods whose score is a P(correct), and which therefore get a calibration error.
_PROBABILISTIC = {*TRAINED, "p_true", "pathway_reweighting", *OURS} - {"answer_length"}
_ONE_CLASS_NOTE = "the scored test rows are not both right and wrong"


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`: how each method did on the test rows.

    Attributes:
        detectors: A table with a row for each method. `auroc` is from the first seed, and `low` and
            `high` are its 95% band from a bootstrap over subjects. `seed_mean`, `seed_low` and
            `seed_high` are its mean and range over the seeds. `difference` is the method's AUROC
            minus `plain_probe`'s, and `lead` is `default`'s minus the method's. Both have paired
            bands. `ece` is the expected calibration error.
        scores: A table of each method's score for each test row, from the first seed.
            `unfamiliar` marks the rows that `default` finds unlike its train rows.
        scorer: The method `default`, as fitted with the first seed.

    Example:
        >>> rows = al.load_study("runs/example").examples.query("excluded.isna()")
        >>> answers = al.qa.answer(model, rows.groupby(["split", "correct"]).head(4))
        >>> arrays = al.detect.collect(model, answers.batch)
        >>> arrays |= al.pathways.read_untouched(model, answers.batch, [])  # question_only
        >>> evidence = al.detect.Evidence(answers.table, arrays)
        >>> list(al.detect.compare(evidence, seeds=[0]).scores)
        ['id', 'dataset', 'correct', 'group', 'unfamiliar', 'method', 'score']
    """

    detectors: pd.DataFrame
    scores: pd.DataFrame
    scorer: Scorer


def compare(
    evidence: Evidence,
    given: Mapping[str, ArrayLike] | None = None,
    *,
    seeds: Sequence[int] = SEEDS,
) -> Comparison:
    """Fit every method on the train rows, and measure it on the test rows. This needs no model.

    Args:
        evidence: The rows, their split and their activations. Besides those of `collect`, the
            activations must include `question_only`, from `pathways.read_untouched`.
        given: The scores of further methods by name, each `[example]` or `[example, seed]`. Pass
            `p_true` from `qa.p_true`, `pathway_reweighting` from `reweight`, or your own.
        seeds: Every method is fitted once for each. A seed chooses the cross-validation folds and
            the random parts of the ablations. It does not change the split.

    Returns:
        Each method's AUROC and calibration error, its scores, and the fitted `default`.

    Raises:
        AnchorlensError: If there are no test rows, train has too few right or wrong answers, or a
            given method has a built-in name or lacks a score for some row.

    Example:
        >>> rows = al.load_study("runs/example").examples.query("excluded.isna()")
        >>> answers = al.qa.answer(model, rows.groupby(["split", "correct"]).head(4))
        >>> arrays = al.detect.collect(model, answers.batch)
        >>> arrays |= al.pathways.read_untouched(model, answers.batch, [])  # question_only
        >>> evidence = al.detect.Evidence(answers.table, arrays)
        >>> oracle = answers.table.correct.astype(float)
        >>> table = al.detect.compare(evidence, {"oracle": oracle}, seeds=[0]).detectors
        >>> float(table.set_index("method").auroc["oracle"])
        1.0
    """
    test = instance(evidence, "evidence", Evidence, "Pass Evidence(table, arrays).").test
    if not np.iterable(seeds):
        raise AnchorlensError(f"seeds is a list, such as [0] or range(3), not {seeds!r}.")
    seeds = integers(seeds, "seeds")
    if not (seeds and test.any()):
        raise AnchorlensError("A comparison needs a seed and test rows. Use more rows.")
    if not isinstance(given, Mapping | pd.DataFrame | None):
        raise AnchorlensError('given is a dict of scores by method, such as {"mine": scores}.')
    given, tokens = {} if given is None else dict(given), baselines.token_scores(evidence.table)
    if taken := given.keys() & {*tokens, *TRAINED, *OURS}:
        raise AnchorlensError(f"{min(taken)!r} is built in. Give your method a name of its own.")

    untrained = {**given, **tokens}
    scores = {name: _by_seed(name, untrained[name], evidence.table)[test] for name in untrained}
    fits, scorers = zip(*(_fit_methods(evidence.blind(seed)) for seed in seeds), strict=True)
    scores |= {name: np.stack([fit[name].scores[test] for fit in fits], 1) for name in fits[0]}

    rows = evidence.table[test][["id", "dataset", "correct", "group"]].astype({"correct": bool})
    layers = [None] * len(untrained) + [method.layer for method in fits[0].values()]
    detectors = _metrics(rows, scores).assign(layer=pd.array(layers, "Int64"))
    rows = rows.assign(unfamiliar=unfamiliar(scorers[0], evidence.table, evidence.arrays)[test])
    by_method = [rows.assign(method=name, score=values[:, 0]) for name, values in scores.items()]
    return Comparison(detectors, pd.concat(by_method, ignore_index=True), scorers[0])


def transfer(scorers: Mapping[str, Scorer], evidence: Mapping[str, Evidence]) -> pd.DataFrame:
    """Measure each data set's detector on the test rows of every data set.

    Args:
        scorers: The fitted `default` of each data set, by name, such as a `Comparison.scorer`.
        evidence: The rows and activations of each data set, under the same names.

    Returns:
        A row for each pair of `fitted_on` and `tested_on`, with `auroc`, its 95% band (`low`,
        `high`) and the number of rows `n`. A test row that shares a subject or question with the
        rows fitted on is left out, and counted in `shared`.

    Raises:
        AnchorlensError: If `evidence` lacks a data set that `scorers` names.

    Example:
        >>> rows = al.load_study("runs/example").examples.query("excluded.isna()")
        >>> answers = al.qa.answer(model, rows.groupby(["split", "correct"]).head(4))
        >>> arrays = al.detect.collect(model, answers.batch)
        >>> evidence = al.detect.Evidence(answers.table, arrays)
        >>> scorer = al.detect.Scorer.fit(evidence.blind())
        >>> al.detect.transfer({"atlas": scorer}, {"atlas": evidence})[["tested_on", "shared"]]
          tested_on  shared
        0     atlas       0
    """
    results = []
    for source, scorer in scorers.items():
        instance(scorer, f"scorers[{source!r}]", Scorer, "Pass its `.scorer`.")
        if source not in evidence:
            raise AnchorlensError(
                f"evidence needs {source!r} too, to tell which subjects its scorer was fitted on."
            )
        for target, data in evidence.items():
            seen = data.test & overlaps(data.table, evidence[source].table[~evidence[source].test])
            rows = data.table[unseen := data.test & ~seen]
            scores = scorer.p_correct(data.table, data.arrays)[unseen]
            interval = stats.bootstrap_auroc(scores, rows["correct"].astype(bool), rows["group"])
            results.append((source, target, *(part.item() for part in interval), int(seen.sum())))
    columns = ["fitted_on", "tested_on", "auroc", "low", "high", "n", "shared"]
    return pd.DataFrame(results, columns=columns)


def _fit_methods(data: ProbeData) -> tuple[dict[str, MethodScores], Scorer]:
    scorer = Scorer.fit(data)
    fits = {name: method(data) for name, method in TRAINED.items()}
    for name, score in zip(OURS, (scorer.for_one_pass(), scorer), strict=True):
        fits[name] = MethodScores(score.p_correct(data.examples, data.arrays))
    return fits, scorer


def _by_seed(
    name: str, values: ArrayLike, table: pd.DataFrame
) -> Float[np.ndarray, "example seed"]:
    """Check the scores of a method that is not fitted here, and give them an axis of seeds."""
    require_same_order(table=table, scores=values)
    convert = as_probabilities if name in _PROBABILISTIC else as_numbers
    array = convert(values, repr(name)).astype(float)
    if array.shape[:1] != (len(table),):
        raise AnchorlensError(f"{name!r} needs scores for all {len(table)} rows, train and test.")
    if array.shape[1:] == (2,) and np.allclose(array.sum(1), 1) and array.std() > 0:
        raise AnchorlensError(
            f"{name!r} has a column for each class, which would be read as two seeds. "
            "Pass the column of P(correct) alone."
        )
    return array.reshape(len(table), -1)


def _metrics(
    rows: pd.DataFrame, scores: Mapping[str, Float[np.ndarray, "row _seed"]]
) -> pd.DataFrame:
    """`Comparison.detectors`, without its column `layer`."""
    correct, groups = rows["correct"].to_numpy(), rows["group"].to_numpy()
    first = {name: values[:, 0] for name, values in scores.items()}
    auroc, over_plain, over_default = (
        stats.bootstrap_auroc(np.column_stack([*first.values()]), correct, groups, baseline=other)
        for other in (None, first["plain_probe"], first["default"])
    )
    by_seed = [stats.auroc(values, correct) for values in scores.values()]
    columns = {
        "dataset": rows["dataset"].iloc[0], "method": list(scores),
        "auroc": auroc.value, "low": auroc.low, "high": auroc.high, "n": auroc.n,
        "difference": over_plain.value,
        "difference_low": over_plain.low, "difference_high": over_plain.high,
        # `0 - x`, because `-x` would show a tie as -0.0.
        "lead": 0 - over_default.value,
        "lead_low": 0 - over_default.high, "lead_high": 0 - over_default.low,
        "seeds": [len(aurocs) for aurocs in by_seed],
        "seed_mean": [aurocs.mean() for aurocs in by_seed],
        "seed_low": [aurocs.min() for aurocs in by_seed],
        "seed_high": [aurocs.max() for aurocs in by_seed],
        "ece": [_ece(name, values, correct) for name, values in first.items()],
        "note": [_ONE_CLASS_NOTE if np.isnan(value) else None for value in auroc.value],
    }  # fmt: skip
    return pd.DataFrame(columns)


def _ece(name: str, scores: Float[np.ndarray, " row"], correct: Bool[np.ndarray, " row"]) -> float:
    present = ~np.isnan(scores)
    if name not in _PROBABILISTIC or not present.any():
        return np.nan
    return calibration_error(scores[present].clip(0, 1), correct[present])


def overlaps(table: pd.DataFrame, train: pd.DataFrame) -> Bool[np.ndarray, " example"]:
    """Whether each row shares a subject or question with a row of `train`."""
    both = pd.concat([table, train], ignore_index=True)
    # Identifiers of subjects mean nothing outside their own data set.
    groups = split_by_subject(both.drop(columns="subject_id", errors="ignore"))["group"]
    return groups[: len(table)].isin(groups[len(table) :]).to_numpy()
