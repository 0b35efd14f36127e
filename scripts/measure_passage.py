"""Measure how well `passage_dependence` tells an answer given the right passage from another.

    ANCHORLENS_DATA=DIR python scripts/measure_passage.py [MODEL]

The model answers XQuAD's questions twice: with their own passage, and with the next one
of the sample. The measure was chosen on one half of the passages, so the sample is from the other.
"""

import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from score_qa import in_held_out_half

import anchorlens as al
from anchorlens import qa, stats
from anchorlens.detect.passage import passage_dependence

PASSAGES, QUESTIONS_EACH = 25, 5


def sample() -> pd.DataFrame:
    """Each question twice. `group` is its own passage, and `right` says if it is shown that one."""
    rows = qa.load(Path(os.environ["ANCHORLENS_DATA"]) / "xquad.json").to_pandas()
    held_out = pd.Series(list(filter(in_held_out_half, rows.context.unique())))
    passages = held_out.sample(PASSAGES, random_state=0).tolist()
    rows = rows[rows.context.isin(passages)].groupby("context").head(QUESTIONS_EACH)
    rows = rows.assign(group=rows.context.map(passages.index))
    others = [passages[(group + 1) % PASSAGES] for group in rows.group]
    both = [rows.assign(right=True), rows.assign(right=False, context=others)]
    return pd.concat(both, ignore_index=True)


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    model = al.load_model(name)
    prompt = qa.choose_prompt(model)
    table = qa.answer(model, sample(), prompt).table
    print(table.groupby("right").agg(rows=("id", "size"), excluded=("excluded", "count")))
    table = table[table.excluded.isna()]
    print(table.groupby("right").correct.mean())
    dependence = passage_dependence(model, table, prompt)
    print(pd.Series(dependence).groupby(table.right.to_numpy()).median())
    scores = {"passage_dependence": dependence}
    for part, column in (("exact answer", "token_log_probs"), ("response", "response_log_probs")):
        for summary in (np.sum, np.mean):
            scores[f"{part}, {summary.__name__} log P"] = table[column].map(summary).to_numpy(float)
    for method, values in scores.items():
        own = stats.bootstrap_auroc(values, table.right, table.group)
        lead = stats.bootstrap_auroc(dependence, table.right, table.group, baseline=values)
        bands = (f"{band.value:.3f} ({band.low:.3f} to {band.high:.3f})" for band in (own, lead))
        print("{:28} AUROC {}, lead of passage_dependence {}".format(method, *bands))


if __name__ == "__main__":
    main(*sys.argv[1:])
