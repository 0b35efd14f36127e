"""Measure what scoring costs beside answering alone, in CPU time.

    python scripts/measure_one_pass.py "$ANCHORLENS_DATA/triviaqa.jsonl"

The forms take turns on the same questions, and each call counts with its least time of the repeats.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import anchorlens as al
from anchorlens import qa


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--detector", help="A saved detector. By default one is fitted.")
    parser.add_argument("--batch", type=int, default=48)
    parser.add_argument("--singles", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    if given.detector:
        detector = al.Detector.load(given.detector)
    else:
        detector = al.Detector.fit(model, qa.load("atlas", limit=64), built_in=0)
    rows = qa.load(given.data, limit=given.batch).to_pandas()[["question"]]
    singles = [rows[at : at + 1] for at in range(given.singles)]

    def own_generate(row: Any) -> Any:
        examples = [al.Example(row["question"].item())]
        tokens = al.encode(model, examples, template=detector.prompt.template).tokens
        limit = detector.prompt.max_new_tokens
        return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=limit)

    ours = {
        "qa.answer": lambda rows: qa.answer(model, rows, detector.prompt),
        "score(pathway=False)": lambda rows: detector.score(model, rows, pathway=False),
    }
    theirs = {
        "model.generate": own_generate,
        "score(pathway=False, generate=model.generate)": lambda row: detector.score(
            model, row, pathway=False, generate=model.generate
        ),
    }
    with al.options(progress=False):
        for form in (*ours.values(), *theirs.values()):
            form(singles[0])
        both_passes = {"score()": lambda rows: detector.score(model, rows)}
        compare(f"{len(rows)} questions at once", ours | both_passes, [rows], given.repeats)
        compare("One question at a time", ours, singles, given.repeats)
        compare("One question at a time", theirs, singles, given.repeats)


def compare(title: str, forms: dict[str, Callable], calls: list[Any], repeats: int) -> None:
    seconds = np.empty((repeats, len(calls), len(forms)))
    for repeat, call, form in np.ndindex(seconds.shape):
        start = time.process_time()
        list(forms.values())[form](calls[call])
        seconds[repeat, call, form] = time.process_time() - start
    least = seconds.min(0).mean(0)
    for name, value in zip(forms, least, strict=True):
        print(f"{title}: {name}: {value:.3f} s, {value / least[0] - 1:+.1%}", flush=True)


if __name__ == "__main__":
    main()
