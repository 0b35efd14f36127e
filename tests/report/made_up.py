"""Run folders of made-up probe outputs, summarised by the real statistics."""

import json

import numpy as np
import pandas as pd
from scipy.special import expit

from anchorlens import pathways, stats
from anchorlens.pathways.tables import by_layer, skip
from anchorlens.study.results import Study

MARKUP = '=🦊 Is </script><b>{x}</b> <img src=x onerror="alert(1)"> &amp; $5 %{y} in Łódź?'
ODD_MODEL, ODD_DATASET = "<i>my</i> $model$", "<b>1984</b> & %{x}"
POSITIONS = ("mlp_out/answer", "attn_out/final")
METHODS = {"default": 1.8, "probe": 1.4, "plain_probe": 1.1, "probability_min": 0.7, "p_true": 0.1}
CHECKS = (
    "refitted",
    "question_only",
    "text_alone",
    "answer_length",
    "self_awareness",
    "score_alone",
)


def made_up_study(
    folder,
    *,
    model="lab/tiny",
    datasets=("atlas",),
    rows=120,
    layers=4,
    positions=POSITIONS,
    seed=0,
    summary=None,
):
    """No verdict flips at layer 0, so Q-Anchored has a gap there. Row 1 holds `MARKUP`."""
    rng = np.random.default_rng(seed)
    examples = [_examples(name, rows, rng) for name in datasets]
    tests = [table[(table["split"] == "test") & table["excluded"].isna()] for table in examples]
    tables = pathways.merge_tables(
        part for test in tests for part in _probed(test, layers, positions, rng)
    )
    tables["examples"] = pd.concat(examples, ignore_index=True)
    summary = pathways.summarize(tables) if summary is None else summary
    tables["summary"] = summary.assign(model=model, n_layers=layers)
    tables |= _detected(tests, rng)
    info = {
        "settings": {"model": model, "data": list(datasets), "seed": seed, "limit": None},
        "model": {"name": model, "n_layers": layers},
        "prompt": {"template": {"text": "Q: {question}\nA:"}},
        "versions": {"anchorlens": "0.1.0"},
        "datasets": {t["dataset"][0]: _facts(t, layers) for t in examples},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "study.json").write_text(json.dumps(info))
    for name, table in tables.items():
        table.to_parquet(folder / f"{name}.parquet")
    return Study(folder, info)


def _examples(dataset, rows, rng):
    places = ["".join(rng.choice(list("aeioulmnrst"), 9)).title() for _ in range(rows)]
    table = pd.DataFrame(
        {
            "id": [f"row {row}" for row in range(rows)],
            "dataset": dataset,
            "question": [f"What is the capital of {place}?" for place in places],
            "response": [f"It is {place[::-1]}." for place in places],
            "aliases": [[place[::-1], "another name"] for place in places],
            "subject_spans": [[[23, 32]]] * rows,
            "relation_spans": [[[12, 19]]] * rows,
            "exact_question_spans": [[[12, 19], [23, 32]]] * rows,
            "answer_span": [[6, 15]] * rows,
            "correct": rng.random(rows) < 0.4,
            "idk": pd.array(np.where(np.arange(rows) % 7, rng.random(rows) < 0.3, None), "boolean"),
            "popularity": 10 ** rng.normal(3, 1, rows),
            "group": places,
            "split": np.where(np.arange(rows) % 2, "test", "train"),
            "excluded": np.where(np.arange(rows) % 20 == 4, "no exact answer", None),
        }
    )
    table.loc[[1, 4], "question"] = MARKUP
    table.at[1, "subject_spans"] = [[MARKUP.index("Łódź"), len(MARKUP) - 1]]
    return table


def _probed(test, layers, positions, rng):
    depth = np.linspace(0, 1, layers)
    side = np.where(test["correct"], 1, -1)[:, None]

    def noise(scale):
        return rng.normal(0, scale, (len(test), layers))

    def changed(name, rows, logits, strength):
        after = expit(logits - strength * depth * (np.maximum(logits, 0) + 0.5 + noise(0.6)))
        return by_layer(test[rows], experiment=name, before=expit(logits)[rows], after=after[rows])

    order, common = np.arange(len(test)), noise(1.3)[:, :1]
    for position in reversed(positions):
        logits = side * (0.5 + depth) + common + noise(0.5) - 0.5
        effects = [changed("knockout", order >= 0, logits, 1.3)]
        effects += [changed("random_knockout", order % 9 > 0, logits, 0.3)]
        cv_auroc = 1 - np.abs(depth - 0.7)[None]
        yield {"positions": pd.concat(effects).assign(position=position)}
        shuffled = {"shuffled": 0.5, "shuffled_low": 0.35, "shuffled_high": 0.65}
        yield {
            "layers": by_layer(test[:1], position=position, cv_auroc=cv_auroc).assign(**shuffled)
        }
    effects += [changed("answer_only", order >= 0, logits, 1.5)]
    for part, strength in {"subject": 1, "relation": 0.5, "both": 1.4, "random": 0.2}.items():
        effects += [changed(f"patch_{part}", side[:, 0] > 0, logits, strength)]
    yield {"effects": pd.concat(effects), "sweeps": changed("window", order < 32, logits, 0.4)}
    yield skip(test[order >= 32], "window", "outside the sample")
    for head in range(3):
        yield {"sweeps": changed("heads", order < 16, logits, 0.1 * head - 0.05).assign(head=head)}
    for i, name in enumerate(CHECKS):
        yield {"checks": by_layer(test, check=name, value=logits + noise(1 + 2 * i))}
    for name in ("dependence", "same_pathway"):
        yield {"checks": by_layer(test, check=name, value=expit(noise(2)))}
    yield from _controls(test[test["correct"]], depth, rng)
    yield from _passages(test, logits, noise, depth)
    for target in ("answer", "later"):
        yield {"saliency": by_layer(test[:40], target=target, value=np.exp(common + noise(1))[:40])}


def _controls(right, depth, rng):
    def checks(name, rows, values):
        noise = rng.normal(size=(len(rows), len(depth)))
        return {"checks": by_layer(rows, check=name, value=values(noise))}

    for name, kept in {"control_swapped": 0, "control_made_up": 1}.items():
        for copy, side in {"right": 3, "wrong": -3}.items():
            yield checks(f"{name}/{copy}/before", right, lambda e, s=side: expit(s + e))
            yield checks(f"{name}/{copy}/after", right, lambda e, s=side * kept: expit(s + e))
            yield checks(f"{name}/{copy}/refitted", right, lambda e, s=side * kept: s + e)
            yield checks(f"{name}/{copy}/dependence", right, lambda e, k=kept: expit(2 - 4 * k + e))
        yield checks(f"control_mixed/{name}", right[kept::2], lambda e, k=kept: expit(e - 2 * k))


def _passages(test, logits, noise, depth):
    yield {"checks": by_layer(test, check="passage/before", value=expit(logits))}
    for run, lost in {"passage": 0.6, "question": 0.4, "both": 0.9, "other": 0.55}.items():
        left = (1 - lost * depth) * logits + noise(1)
        values = {
            "after": expit(left - 1),
            "refitted": left,
            "log_prob": -8 * lost * depth + noise(1),
        }
        for key, value in {**values, "dependence": expit(6 * lost * depth - 2 + noise(2))}.items():
            yield {"checks": by_layer(test, check=f"passage/{run}/{key}", value=value)}


def _detected(tests, rng):
    scores, detectors = [], []
    for test in tests:
        for method, skill in METHODS.items():
            score = expit(skill * np.where(test["correct"], 1, -1) + rng.normal(0, 1.8, len(test)))
            band = stats.bootstrap_auroc(score, test["correct"], test["group"])
            rows = test[["id", "dataset", "correct", "group"]]
            scores.append(rows.assign(method=method, score=score))
            detectors.append([test["dataset"].iat[0], method, *map(float, band[:3]), len(test)])
    measured = ["auroc", "low", "high", "n"]
    names = [test["dataset"].iat[0] for test in tests]
    transfer = [[a, b, 0.7 + 0.2 * (a == b), 0.6, 0.95, 50] for a in names for b in names]
    return {
        "scores": pd.concat(scores),
        "detectors": pd.DataFrame(detectors, columns=["dataset", "method", *measured]),
        "transfer": pd.DataFrame(transfer, columns=["fitted_on", "tested_on", *measured]),
    }


def _facts(table, layers):
    kept = table[table["excluded"].isna()]
    return {
        "rows": len(table),
        **{side: int((kept["split"] == side).sum()) for side in ("train", "test")},
        "accuracy": float(kept["correct"].mean()),
        "excluded": {"no exact answer": len(table) - len(kept)},
        "problem": None,
        "layer": round(0.7 * (layers - 1)),
    }
