"""Every detector on one split, and one detector on other data sets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from anchorlens import stats
from anchorlens.arguments import instance, integers
from anchorlens.detect import baselines, mixture
from anchorlens.detect.baselines import Scored
from anchorlens.detect.evidence import Evidence
from anchorlens.detect.risk import calibration_error
from anchorlens.detect.scorer import Scorer
from anchorlens.errors import AnchorlensError
from anchorlens.pathways import split_by_subject
from anchorlens.pathways.analysis import Probed

SEEDS: tuple[int, ...] = (0, 1, 2)
TRAINED: dict[str, Callable[[Probed], Scored]] = {
    "answer_length": baselines.answer_length,
    "question_only": baselines.question_only,
    "plain_probe": baselines.plain_probe,
    "probe": baselines.probe,
    "mixture_of_probes": mixture.mixture_of_probes,
    "mixture_random_gate": mixture.mixture_random_gate,
    "mixture_no_split": mixture.mixture_no_split,
}
_PROBABILITIES = {*TRAINED, "p_true", "pathway_reweighting", "default"} - {"answer_length"}
_UNRANKED = "the scored test rows are not both right and wrong"

Scores = dict[str, Float[np.ndarray, "row seed"]]


@dataclass(frozen=True)
class Comparison:
    """How the methods did on the test rows.

    Attributes:
        detectors: A row for each method. `auroc` is the first seed's, with a 95% band (`low`,
            `high`) from a bootstrap over subjects. `difference` (the method's AUROC less
            `plain_probe`'s) and `lead` (`default`'s less the method's) have paired bands.
            `seed_mean`, `seed_low` and `seed_high` are the AUROC's mean and range over the seeds.
        scores: Each method's score for each test row, from the first seed.
        scorer: The first seed's `default`.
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
    """Fit every method on train and measure it on test. This needs no model.

    Args:
        evidence: The rows, their split and their activations.
        given: Further methods' scores, `[example]` or `[example, seed]`: `p_true` from
            `qa.p_true`, `pathway_reweighting` from `reweight`, or your own.
        seeds: Each deals the folds that choose layers and strengths, and draws the ablations.
            The split stays as it is.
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
    if taken := given.keys() & {*tokens, *TRAINED, "default"}:
        raise AnchorlensError(f"{min(taken)!r} is built in. Give your method a name of its own.")
    fixed = {**given, **tokens}
    scores = {name: _by_seed(name, values, evidence.table)[test] for name, values in fixed.items()}
    runs, scorers = zip(*(_fit_all(evidence.blind(seed)) for seed in seeds), strict=True)
    scores |= {name: np.stack([run[name].scores[test] for run in runs], 1) for name in runs[0]}
    rows = evidence.table[test].astype({"correct": bool})
    layers = pd.array(
        [runs[0][name].layer if name in runs[0] else None for name in scores], "Int64"
    )
    detectors = _measure(rows, scores).assign(layer=layers)
    return Comparison(detectors, _score_table(rows, scores), scorers[0])


def transfer(scorers: Mapping[str, Scorer], evidence: Mapping[str, Evidence]) -> pd.DataFrame:
    """The AUROC of each data set's `default` on the test rows of each data set.

    A test row that shares a subject or question with the rows fitted on is left out, and counted
    in `shared`.
    """
    lines = []
    for source, scorer in scorers.items():
        instance(scorer, f"scorers[{source!r}]", Scorer, "Pass its `.scorer`.")
        if source not in evidence:
            raise AnchorlensError(
                f"evidence needs {source!r} too, to tell which subjects its scorer was fitted on."
            )
        for target, data in evidence.items():
            seen = data.test & _shares_group(data.table, evidence[source])
            rows = data.table[fresh := data.test & ~seen]
            scores = scorer.p_correct(data.table, data.arrays)[fresh]
            interval = stats.bootstrap_auroc(scores, rows["correct"].astype(bool), rows["group"])
            lines.append((source, target, *(part.item() for part in interval), int(seen.sum())))
    columns = ["fitted_on", "tested_on", "auroc", "low", "high", "n", "shared"]
    return pd.DataFrame(lines, columns=columns)


def _fit_all(data: Probed) -> tuple[dict[str, Scored], Scorer]:
    scorer = Scorer.fit(data)
    run = {name: method(data) for name, method in TRAINED.items()}
    return run | {"default": Scored(scorer.p_correct(data.examples, data.arrays))}, scorer


def _by_seed(
    name: str, values: ArrayLike, table: pd.DataFrame
) -> Float[np.ndarray, "example seed"]:
    stats.require_same_order(table=table, scores=values)
    read = stats.as_probabilities if name in _PROBABILITIES else stats.as_numbers
    array = read(values, repr(name)).astype(float)
    if array.shape[:1] != (len(table),):
        raise AnchorlensError(f"{name!r} needs scores for all {len(table)} rows, train and test.")
    if array.shape[1:] == (2,) and np.allclose(array.sum(1), 1) and array.std() > 0:
        raise AnchorlensError(
            f"{name!r} has a column for each class, which would be read as two seeds. "
            "Pass the column of P(correct) alone."
        )
    return array.reshape(len(table), -1)


def _measure(rows: pd.DataFrame, scores: Scores) -> pd.DataFrame:
    first = np.stack([values[:, 0] for values in scores.values()], 1)
    truth = rows["correct"].to_numpy(), rows["group"].to_numpy()
    alone = stats.bootstrap_auroc(first, *truth)
    over = stats.bootstrap_auroc(first, *truth, baseline=scores["plain_probe"][:, 0])
    under = stats.bootstrap_auroc(first, *truth, baseline=scores["default"][:, 0])
    by_seed = [stats.auroc(values, truth[0]) for values in scores.values()]
    columns = {
        "dataset": rows["dataset"].iloc[0], "method": list(scores),
        "auroc": alone.value, "low": alone.low, "high": alone.high, "n": alone.n,
        "difference": over.value, "difference_low": over.low, "difference_high": over.high,
        "lead": 0 - under.value, "lead_low": 0 - under.high, "lead_high": 0 - under.low,
        "seeds": [len(aurocs) for aurocs in by_seed],
        "seed_mean": [aurocs.mean() for aurocs in by_seed],
        "seed_low": [aurocs.min() for aurocs in by_seed],
        "seed_high": [aurocs.max() for aurocs in by_seed],
        "ece": [_ece(name, values[:, 0], truth[0]) for name, values in scores.items()],
        "note": [_UNRANKED if np.isnan(auroc) else None for auroc in alone.value],
    }  # fmt: skip
    return pd.DataFrame(columns)


def _ece(name: str, scores: Float[np.ndarray, " row"], correct: np.ndarray) -> float:
    present = ~np.isnan(scores)
    if name not in _PROBABILITIES or not present.any():
        return np.nan
    return calibration_error(scores[present].clip(0, 1), correct[present])


def _score_table(rows: pd.DataFrame, scores: Scores) -> pd.DataFrame:
    keys = rows[["id", "dataset", "correct", "group"]]
    parts = [keys.assign(method=name, score=values[:, 0]) for name, values in scores.items()]
    return pd.concat(parts, ignore_index=True)


def _shares_group(table: pd.DataFrame, fitted: Evidence) -> np.ndarray:
    both = pd.concat([table, fitted.table[~fitted.test]], ignore_index=True)
    # Identifiers of subjects mean nothing outside their own data set.
    groups = split_by_subject(both.drop(columns="subject_id", errors="ignore"))["group"]
    return groups[: len(table)].isin(groups[len(table) :]).to_numpy()
