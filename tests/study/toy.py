"""A tiny model that answers in words, and questions of which it gets about half right."""

import pandas as pd
import torch

from anchorlens import qa
from anchorlens.study.settings import EXPERIMENTS
from anchorlens.study.storage.folder import TABLES
from tests.tiny import tiny_module, tiny_tokenizer

PROMPT = "Q: {question}\nA:"
WORDS = (" Lima", " Rome", " Paris", " Delhi", " York", " Rio", " Janeiro")
SETTINGS = {"prompt": PROMPT, "max_new_tokens": 2, "shard_rows": 16, "progress": False}
FLAGS = ["--prompt", PROMPT, "--max-new-tokens", "2", "--shard-rows", "16", "--quiet"]
BARE = {**SETTINGS, "skip": EXPERIMENTS}


def save_speaker(folder, seed=0, **overrides):
    """Random weights, except that only `WORDS` can come out: random bytes are no answer."""
    module, tokenizer = tiny_module(seed=seed, **overrides), tiny_tokenizer()
    words = [tokenizer.encode(word, add_special_tokens=False)[0] for word in WORDS]
    with torch.no_grad():
        spoken = module.lm_head.weight[words].clone()
        module.lm_head.weight.zero_()[words] = spoken - spoken.mean(0)
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def unanswered(count):
    subjects = [f"{'BCDFG'[i % 5]}{'aeiou'[i // 5 % 5]}n{i}" for i in range(count)]
    relations = [("capital", "producer", "country")[i % 3] for i in range(count)]
    asked = [f"What is the {r} of {s}?" for s, r in zip(subjects, relations, strict=True)]
    return pd.DataFrame({"question": asked, "subject": subjects, "relation": relations})


def with_responses(count):
    """Rows that bring their own graded responses, for any model."""
    responses = [WORDS[i % len(WORDS)].strip() for i in range(count)]
    return (
        unanswered(count)
        .assign(response=responses, answer="Lima")
        .pipe(lambda rows: rows.assign(answer=rows["response"].where(rows.index % 2 == 0, "Oslo")))
    )


def half_known(model, count):
    """Every other gold answer is what the model will say."""
    rows = unanswered(count)
    prompt = qa.Prompt(qa.choose_prompt(model.tokenizer, PROMPT).template, 2)
    said = qa.answer(model, rows, prompt).table["response"]
    return rows.assign(answer=said.where(rows.index % 2 == 0, "Oslo"))


def assert_same_tables(one, other, **tolerance):
    for name in TABLES:
        options = {"obj": name, "check_exact": not tolerance, **tolerance}
        pd.testing.assert_frame_equal(one.tables[name], other.tables[name], **options)


def snapshot(folder, pattern="**/*"):
    """What would change if a file were written again."""
    files = (path for path in folder.glob(pattern) if path.is_file() and path.name != ".lock")
    return {
        path.relative_to(folder): (path.stat().st_ino, path.stat().st_mtime_ns) for path in files
    }
