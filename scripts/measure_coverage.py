"""Measure which rows a detector withholds its score from.

    python scripts/measure_coverage.py misleading DETECTOR
    python scripts/measure_coverage.py unfamiliar DETECTOR
    python scripts/measure_coverage.py runs RUN...
    ANCHORLENS_DATA=DIR python scripts/measure_coverage.py systems

DETECTOR is the folder of a detector that was fitted on `atlas`. The rules were written against one
half of the questions in the runs and in `answer_judgments.jsonl`, so only the other half is scored.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from score_qa import in_held_out_half, labelled

import anchorlens as al
from anchorlens import qa
from anchorlens.detect.coverage import UNFAMILIAR, withheld

DATA = Path(__file__).parents[1] / "tests" / "detect" / "data"
THRESHOLD = 0.6
# The span model must read most sentences, so only so many of a chat system's responses are taken.
CHAT_ROWS = 120


def scored(folder: str, name: str) -> pd.DataFrame:
    detector = al.Detector.load(folder)
    rows = pd.read_json(DATA / f"{name}.jsonl", lines=True)
    return detector.score(al.load_model(detector.provenance.model), rows, threshold=THRESHOLD)


def misleading(folder: str) -> None:
    table = scored(folder, "misleading")
    table = table.assign(
        rows=1, raw_score_passes=table.raw_score >= THRESHOLD, withheld=table.excluded.notna()
    )
    print(table.groupby("part")[["rows", "raw_score_passes", "withheld", "answered"]].sum())
    print(table.loc[table.answered, ["part", "response", "p_correct"]].to_string())


def unfamiliar(folder: str) -> None:
    table = scored(folder, "unfamiliar")
    table = table.assign(rows=1, far=table.excluded == UNFAMILIAR, no_score=table.p_correct.isna())
    print(table.groupby(["kind", "part"])[["rows", "far", "no_score", "answered"]].sum())


def fails_rules(rows: pd.DataFrame) -> pd.Series:
    """Whether each response would be withheld if its score were high."""
    return withheld(rows, np.ones(len(rows)), None).notna()


def runs(*folders: str) -> None:
    for folder in map(Path, folders):
        rows = pd.concat(map(pd.read_parquet, folder.glob("shards/*/answer.*.parquet")))
        rows = rows[rows.excluded.isna() & rows.question.map(in_held_out_half)]
        print(f"{folder}: {fails_rules(rows).mean():.1%} of {len(rows)} responses fail the rules")
        if (folder / "scores.parquet").exists():
            scores = al.load_study(folder).scores.query("method == 'default'")
            rows = rows.merge(scores.filter(["id", "score", "unfamiliar"]), on="id")
            share = withheld(rows, rows.score, rows.get("unfamiliar")).notna().mean()
            print(f"  {share:.1%} of the {len(rows)} test rows among them are withheld")


def system_rows() -> pd.DataFrame:
    table = labelled("answer_judgments.jsonl").query("part == 'held out'")
    is_short = table.system == "fid"
    chat = table[~is_short].groupby("system").sample(CHAT_ROWS, random_state=0)
    table = pd.concat([table[is_short], chat])
    spans = qa.answer_spans(table.question.tolist(), table.response.tolist())
    return table.assign(answer_span=spans).dropna(subset="answer_span")


def systems() -> None:
    table = system_rows()
    print(fails_rules(table).groupby(table.system).agg(["size", "mean"]))


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (misleading, unfamiliar, runs, systems)}
    measures[sys.argv[1]](*sys.argv[2:])
