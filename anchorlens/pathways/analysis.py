"""Fit the probes on train, give each row its pathway, and run the checks that need no model."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from anchorlens.arguments import one_of
from anchorlens.errors import AnchorlensError
from anchorlens.pathways.positions import DEFAULT_POSITION, POSITIONS, names, position
from anchorlens.pathways.probing import Analysis, ProbeData
from anchorlens.pathways.registry import CHECKS
from anchorlens.pathways.tables import Tables, best_layer, by_layer, check_examples, merge_tables
from anchorlens.probes import Stored

VERDICTS = BALANCED, CALIBRATED = "balanced", "calibrated"


def analyse(
    examples: pd.DataFrame,
    arrays: Mapping[str, Stored],
    *,
    positions: Iterable[str] = POSITIONS,
    checks: Iterable[str] = CHECKS,
    seed: int = 0,
    verdict: str = BALANCED,
) -> Analysis:
    """Fit a probe per layer and position on train, and apply it before and after the knockout.

    Args:
        examples: One data set's rows that are not excluded, with `id`, `dataset`, `response`,
            `correct`, `group` and `split`.
        arrays: From `read_untouched` and `read_knockout`, row for row. They may stay on disk.
        positions: Where to probe, beside the default position.
        checks: Which of `CHECKS` to run. They use the default position.
        seed: For folds and shuffles.
        verdict: `balanced` gives right and wrong answers the same prior, so that the probes'
            verdicts do not depend on the model's accuracy. `calibrated` keeps the prior of the
            train rows. If few answers are right, such a probe hardly ever says "correct".

    Returns:
        The probes, the chosen layer, and the tables that `summarize` reads.

    Raises:
        AnchorlensError: If train has too few right or too few wrong answers.

    Example:
        >>> correct = np.arange(80) % 2 == 0
        >>> rows = pd.DataFrame({"id": range(80), "dataset": "toy", "correct": correct})
        >>> rows = rows.assign(group=rows["id"], split=["train"] * 60 + ["test"] * 20)
        >>> untouched = torch.randn(80, 3, 4) + 5 * torch.tensor(correct)[:, None, None]
        >>> arrays = {"mlp_out/answer": untouched, "knockout/mlp_out/answer": 0 * untouched}
        >>> effects = al.pathways.analyse(rows, arrays, positions=[], checks=[]).tables["effects"]
        >>> float(al.pathways.flipped(effects["before"], effects["after"]).mean())
        0.5
    """
    checks = names(checks, "checks")
    positions = dict.fromkeys([DEFAULT_POSITION, *names(positions, "positions")])
    _validate(examples, arrays, positions, checks)
    balanced = one_of(verdict, "verdict", VERDICTS) == BALANCED
    probed = {name: ProbeData(examples, arrays, name, seed, balanced) for name in positions}
    parts = [_knockout_tables(data) for data in probed.values()]
    default, layers = probed[DEFAULT_POSITION], parts[0]["layers"]
    test = ~default.train
    for name, value in (scores for check in checks for scores in CHECKS[check](default)):
        if (values := np.asarray(value)).ndim == 1:
            layers[name] = values
        else:
            parts.append({"checks": by_layer(examples[test], check=name, value=values[test])})
    tables = {name: table for name, table in merge_tables(parts).items() if len(table)}
    probes = {name: data.probe.probes for name, data in probed.items()}
    return Analysis(probes, best_layer(tables["layers"], DEFAULT_POSITION), tables)


def _knockout_tables(data: ProbeData) -> Tables:
    """Every position stores its test rows. Only the default one stores its train rows too."""
    before, after = data.p_correct
    lines = by_layer(data.examples, experiment="knockout", before=before, after=after)
    test = lines[np.repeat(~data.train, before.shape[1])].assign(position=data.position)
    layers = by_layer(data.examples[:1], position=data.position, cv_auroc=data.probe.auroc[None])
    effects = lines if data.position == DEFAULT_POSITION else lines[:0]
    return {"effects": effects, "positions": test, "layers": layers}


def _validate(
    examples: pd.DataFrame,
    arrays: Mapping[str, Stored],
    positions: Iterable[str],
    checks: list[str],
) -> None:
    if unknown := [check for check in checks if check not in CHECKS]:
        raise AnchorlensError(f"Unknown check {unknown[0]!r}. Choose from {', '.join(CHECKS)}.")
    baselines = "baselines" in checks
    check_examples(examples, *(["response"] if baselines else []))
    if set(examples["split"]) != {"train", "test"}:
        raise AnchorlensError(
            f"The {len(examples)} usable rows do not fill both train and test. "
            "Use more rows, about more subjects."
        )
    if examples["id"].duplicated().any():
        raise AnchorlensError("Some rows share an id. Give each row its own.")
    if not isinstance(arrays, Mapping):
        raise AnchorlensError("arrays is a dict: read_untouched(...) | read_knockout(...).")
    needed = [f"{run}{name}" for name in positions if position(name) for run in ("", "knockout/")]
    for name in [*needed, "question_only"] if baselines else needed:
        if name not in arrays or arrays[name].shape[0] != len(examples):
            raise AnchorlensError(
                f"The activations {name!r} are needed for each of the {len(examples)} examples. "
                "Collect them with read_untouched and read_knockout."
            )
