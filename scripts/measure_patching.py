"""Measure the numbers of docs/patching.md on GPT-2, and redraw its figures.

    ANCHORLENS_DATA=FOLDER python scripts/measure_patching.py

The folder holds `known_facts.json`: facts of Meng et al. 2022 (MIT), each with a `prompt`, a
`subject` and an `attribute`. Needs `anchorlens[export]` and Chrome or Chromium. It runs on one
thread and reports CPU time, so that other work on the machine matters little.
"""

import json
import os
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import process_time

import numpy as np
import pandas as pd
import torch

import anchorlens as al
from anchorlens import plots
from anchorlens.models import Model

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
N_FACTS, N_PROMPTS, SEED = 100, 32, 0

FACT_TOKENS = {
    "first subject token": "subject.first",
    "last subject token": "subject.last",
    "next token": "subject.after.first",
    "last token": "answer.before.last",
}
# One block's output is a small part of the stream, so a few neighbours are restored together.
TRACES = {"resid_post": al.each_layer(), "mlp_out": al.window(3), "attn_out": al.window(3)}

NAMES = "Mary John Tom James Anna Paul Sarah David Kate Mark Laura Peter"
SCENES = (
    "When {} and {} went to the store, {} gave a drink to",
    "After {} and {} got to the park, {} handed a ball to",
    "While {} and {} were at the office, {} passed a note to",
    "Once {} and {} had left the station, {} offered a coat to",
)
NAME_MOVERS = [(9, 9), (9, 6), (10, 0)]


#: The ways to estimate a sweep, as arguments of `al.attribute`.
ESTIMATORS = {
    "gradient": {},
    "integrated": {"method": "integrated"},
    "checked": {"method": "integrated", "check": 4},
}
# The integrated estimator was designed on the sweeps above. Two others test it afresh.
OTHER_MODEL, N_OTHER_FACTS, N_ABLATED_FACTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 12


@dataclass(frozen=True)
class Case:
    """A sweep that was run exactly and by each estimator, with the CPU seconds of each."""

    exact: al.EffectCurve
    estimates: dict[str, al.EffectCurve]
    seconds: dict[str, float]


#: Takes `al.sweep` or `al.attribute`, which have the same arguments.
Experiment = Callable[[Callable[..., al.EffectCurve]], al.EffectCurve]


def main() -> None:
    torch.set_num_threads(1)
    cases = measure(al.load_model("gpt2", device="cpu"), Path(os.environ["ANCHORLENS_DATA"]))
    report(cases)
    draw(cases)


def measure(model: Model, data: Path) -> dict[str, Case]:
    path = data / "known_facts.json"
    experiments = fact_experiments(model, known_facts(model, path)) | name_experiments(model)
    experiments |= held_out_experiments(model, path)
    return {name: run_every_way(experiment) for name, experiment in experiments.items()}


def run_every_way(experiment: Experiment) -> Case:
    ways = {name: partial(al.attribute, **options) for name, options in ESTIMATORS.items()}
    curves, seconds = {}, {}
    for name, way in ({"sweep": al.sweep} | ways).items():
        start = process_time()
        curves[name] = experiment(way)
        seconds[name] = process_time() - start
    return Case(curves.pop("sweep"), curves, seconds)


def encode_facts(model: Model, facts: list[dict[str, str]]) -> al.Batch:
    examples = [al.Example(f["prompt"], f["attribute"], subject=f["subject"]) for f in facts]
    return al.encode(model, examples, template="{question}")


def known_facts(model: Model, path: Path) -> al.Batch:
    """A seeded sample of the facts that this model completes: they were chosen for GPT-2 XL."""
    facts = json.loads(path.read_bytes())
    batch = encode_facts(model, facts)
    answers, _ = batch.to_rows("answer")
    said = al.generate(
        model, batch.keep("answer.before"), max_new_tokens=max(map(len, answers))
    ).tokens
    known = [row for row, answer in enumerate(answers) if said[row][: len(answer)] == answer]
    print(f"GPT-2 completes {len(known)} of {len(facts)} facts.")
    batch = batch[random.Random(SEED).sample(known, N_FACTS)]
    print(
        f"Mean P(answer) untouched: {al.read(model, batch, al.LogProb('answer')).exp().mean():.3f}"
    )
    return batch


def fact_experiments(model: Model, facts: al.Batch) -> dict[str, Experiment]:
    def trace(site: str, run: Callable[..., al.EffectCurve]) -> al.EffectCurve:
        noise = al.Ablate("subject", mode="noise", reference=facts)
        restore = {name: al.Patch(at, facts, site) for name, at in FACT_TOKENS.items()}
        readout = al.LogProb("answer")
        return run(model, facts, restore, readout, TRACES[site], under=noise, under_layers=0)

    return {f"trace {site}": partial(trace, site) for site in TRACES}


def held_out_experiments(model: Model, path: Path) -> dict[str, Experiment]:
    """Another edit, and another model, on facts that the model need not know."""
    draw_facts = partial(random.Random(SEED + 1).sample, json.loads(path.read_bytes()))
    facts = encode_facts(model, draw_facts(N_ABLATED_FACTS))
    ablations = {
        name: al.Ablate(anchor, mode="mean", reference=facts)
        for name, anchor in FACT_TOKENS.items()
    }
    other = al.load_model(OTHER_MODEL, device="cpu", dtype=torch.float32)
    traces = fact_experiments(other, encode_facts(other, draw_facts(N_OTHER_FACTS)))
    return {
        "mean ablation of resid_pre": lambda run: run(
            model, facts, ablations, al.LogProb("answer")
        ),
        "trace mlp_out, other model": traces["trace mlp_out"],
    }


def name_prompts(model: Model) -> tuple[al.Batch, dict[str, al.Batch], al.LogitDiff]:
    """Indirect-object prompts, two ways to corrupt them, and the readout."""
    draw_names = partial(random.Random(SEED).sample, NAMES.split(), 5)
    rows = [(SCENES[i // 2 % len(SCENES)], i % 2, *draw_names()) for i in range(N_PROMPTS)]

    def encode(choose: Callable[..., tuple[str, str, str]]) -> al.Batch:
        texts, anchors = [], {"object": [], "subject": [], "repeat": []}
        for scene, subject_first, *names in rows:
            taker, giver, repeat = choose(*names)
            text = scene.format(*((giver, taker) if subject_first else (taker, giver)), repeat)
            start = text.rindex(repeat)
            texts.append(text)
            for name, part in zip(
                anchors, (taker, giver, (start, start + len(repeat))), strict=True
            ):
                anchors[name].append(part)
        return al.encode_text(model, texts, anchors)

    corrupted = {
        "three new names": encode(lambda a, b, c, d, e: (c, d, e)),
        "the other name repeated": encode(lambda a, b, *_: (a, b, a)),
    }
    readout = al.LogitDiff([f" {row[2]}" for row in rows], [f" {row[3]}" for row in rows])
    return encode(lambda a, b, *_: (a, b, b)), corrupted, readout


def name_experiments(model: Model) -> dict[str, Experiment]:
    clean, corrupted, readout = name_prompts(model)

    def case(
        batch: al.Batch, edit: object, *schedule: al.Schedule, **options: object
    ) -> Experiment:
        return lambda run: run(model, batch, edit, readout, *schedule, normalize="mean", **options)

    heads = {
        f"heads, {how}, {direction}": case(batch, al.Patch("all.last", donor, "z"), al.each_head())
        for how, other in corrupted.items()
        for direction, batch, donor in [("restore", other, clean), ("damage", clean, other)]
    }
    other = corrupted["three new names"]
    # Later heads make up for a damaged one, unless they are held at their clean outputs.
    damage, hold = (al.Patch("all.last", donor, "z") for donor in (other, clean))
    heads["heads, three new names, damage, later heads held"] = case(
        clean, damage, al.each_head(), under=hold, under_layers=[10, 11]
    )
    stream = {at: al.Patch(at, clean) for at in ("object", "subject", "repeat", "all.last")}
    return heads | {
        "layers, attn_out": case(other, al.Patch("all", clean, "attn_out")),
        "anchors, resid_pre": case(other, stream),
    }


def in_points(curve: al.EffectCurve) -> al.EffectCurve:
    """A curve of log-probabilities as one of probabilities, which is what Meng et al. draw."""
    baseline, intervened = 100 * curve.baseline.exp(), 100 * curve.intervened.exp()
    return replace(curve, baseline=baseline, intervened=intervened, label="P(answer), points")


def report(cases: dict[str, Case]) -> None:
    for site in TRACES:
        trace = cases[f"trace {site}"].exact
        for curve in (trace, in_points(trace)):
            table = curve.summary()
            peaks = table.loc[table.groupby("anchor", sort=False)["value"].idxmax()]
            print(f"\n{site}, {curve.label}. Under noise: {curve.baseline.mean():.2f}. Peaks:")
            print(peaks.round(2).to_string(index=False))
    for name, case in cases.items():
        if "head" in case.exact.axes:
            print(f"\n{name}: {head_ranks(case.exact)}")
    table = pd.DataFrame({name: agreement(case) for name, case in cases.items()})
    print(table.T.round(4).to_string())


def head_ranks(curve: al.EffectCurve) -> str:
    table = curve.summary().sort_values("value", ascending=False)
    heads = list(zip(table["layer"], table["head"], strict=True))
    named = [f"{a}.{b} {value:+.2f}" for (a, b), value in zip(heads, table["value"], strict=True)]
    ranks = {named[place]: place + 1 for place in map(heads.index, NAME_MOVERS)}
    return f"ranks {ranks}\n  highest {named[:6]}\n  lowest {named[-2:]}"


def agreement(case: Case) -> dict[str, float]:
    exact, found = case.exact.effect, {"sweep s": case.seconds["sweep"]}
    for name, curve in case.estimates.items():
        means = curve.effect.mean(0).flatten()
        found[f"{name}: r of means"] = np.corrcoef(exact.mean(0).flatten(), means)[0, 1]
        found[f"{name}: r of examples"] = np.corrcoef(exact.flatten(), curve.effect.flatten())[0, 1]
        found[f"{name}: speed-up"] = case.seconds["sweep"] / case.seconds[name]
    checked = case.estimates["checked"]
    missed = (checked.effect - exact).mean(0)[~checked.checked]
    return found | {
        "reported error": checked.error,
        "true error": float(missed.square().mean().sqrt()),
        "reported relative error": checked.relative_error,
        "true relative error": float(missed.norm() / exact.mean(0).norm()),
    }


def draw(cases: dict[str, Case]) -> None:
    curves = {f"tracing-{site}": cases[f"trace {site}"].exact for site in TRACES}
    curves["name-movers"] = cases["heads, three new names, restore"].exact
    for name, curve in curves.items():
        print(plots.save(curve.plot(), FIGURES / f"{name}.png", scale=1.25))


if __name__ == "__main__":
    main()
