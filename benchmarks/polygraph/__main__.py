"""Compare a study's detector with LM-Polygraph: `python -m benchmarks.polygraph RUN`."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import tyro

import anchorlens as al
from benchmarks.polygraph import comparison, greedy
from benchmarks.polygraph.rows import choose, take_in_turn, usable_rows
from benchmarks.polygraph.stages import Stages

# The two routes differ by rounding in fp32, which stays well below this.
TOLERANCE = 0.01


@dataclass(frozen=True)
class Options:
    """Compare the detector of a finished study with LM-Polygraph, on the same answers."""

    run: tyro.conf.Positional[Path]
    """A study in which a chat model wrote short answers itself, without thinking."""
    out: Path = Path("runs/polygraph")
    """Where scores are kept, so that a later call computes only those that are missing."""
    rauq_rows: int = 200
    """Test rows of each data set for the methods that need another pass over the answer."""
    sampled_rows: int = 60
    """Test rows of each data set for semantic entropy and SAR."""
    timed_rows: int = 8
    """Test rows, from each data set in turn, on which LM-Polygraph's own route is timed."""
    samples: int = 5
    entailment_model: str = "facebook/bart-large-mnli"
    cross_encoder: str = "cross-encoder/stsb-roberta-large"


def main(options: Options) -> None:
    study = al.load_study(options.run)
    study.detector_dataset()  # Raises if the study has no detector.
    ours = study.scores.query("method == 'default'").set_index(["dataset", "id"])["score"]
    rows = usable_rows(study.examples, study.info["identity"])
    rows = rows[rows["dataset"].isin(ours.index.unique("dataset"))]
    test = rows[rows["split"] == "test"].join(ours.rename("ours"), on=["dataset", "id"])
    # An answer that the detector would not score counts as its least certain.
    test["ours"] = test["ours"].fillna(0)
    stages = Stages(
        study.info, options.out, options.samples, options.entailment_model, options.cross_encoder
    )
    timed = take_in_turn(test, options.timed_rows)
    seconds, gap = stages.reference(timed)
    print(f"On {len(timed)} rows, our route and LM-Polygraph's own differ by at most {gap:.1e}.")
    if not gap < TOLERANCE:
        raise al.AnchorlensError("That is more than rounding, so the scores would not be its own.")
    sampled = choose(test, options.sampled_rows)
    found = [
        greedy.score_stored(test),
        stages.supervised(rows),
        stages.greedy(choose(test, options.rauq_rows)),
        stages.semantic_entropy(sampled),
        stages.sar(sampled),
    ]
    table = pd.concat(comparison.compare(test, comparison.best_forms(test, f)) for f in found)
    table["seconds"] = table["method"].map(seconds)
    table["our_seconds"] = stages.our_seconds(study, timed)
    table.to_csv(options.out / "comparison.csv", index=False)
    print(table.set_index("method").T.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    try:
        main(tyro.cli(Options))
    except al.AnchorlensError as error:
        raise SystemExit(str(error)) from None
