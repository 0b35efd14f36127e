"""Measure grading and spans against public human labels, and time them.

    ANCHORLENS_DATA=DIR python scripts/score_qa.py [grades] [passages] [questions] [answers] [time]

DIR holds `answer_judgments.jsonl` (EVOUNA), `question_mentions.jsonl` (Mintaka, QED) and
`xquad.json` (XQuAD).

The grading rules were written against three quarters of EVOUNA's questions, and the span rules
against one half of the questions. The rest are held out: score them, but never read their rows.
"""

import hashlib
import json
import os
import re
import sys
import time
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import pandas as pd

from anchorlens import qa
from anchorlens.qa.spans.reader import read_responses
from anchorlens.qa.text.words import overlaps, sentence_starts
from anchorlens.tokens.spans import Span

TIMED_ROWS = 10_000
# Answer spans are scored on responses of this many words: longer than a bare answer, and short
# enough that the place of the alias is likely to be the answer.
SENTENCE_WORDS = (6, 40)
# A span may be this many words longer than the alias, as a full name is longer than a surname.
EXTRA_WORDS = 3


def in_held_out_half(question: str) -> bool:
    return zlib.crc32(question.encode()) % 2 == 1


def in_held_out_quarter(question: str) -> bool:
    return in_held_out_half(question) and hashlib.sha256(question.encode()).digest()[0] % 2 == 1


def read_data(name: str) -> str:
    return (Path(os.environ["ANCHORLENS_DATA"]) / name).read_text(encoding="utf-8")


def labelled(name: str, is_held_out: Callable[[str], bool] = in_held_out_half) -> pd.DataFrame:
    table = pd.DataFrame([json.loads(line) for line in read_data(name).split("\n") if line])
    held = map(is_held_out, table["question"])
    return table.assign(part=["held out" if is_held else "development" for is_held in held])


def by_part(
    table: pd.DataFrame, measure: Callable[[pd.DataFrame], dict[str, float]]
) -> pd.DataFrame:
    """A measure for each source and part, and for both together."""
    table = pd.concat([table, table.assign(part="both")])
    table = pd.concat([table, table.assign(source="all")])
    return pd.DataFrame({key: measure(rows) for key, rows in table.groupby(["source", "part"])}).T


def grades() -> pd.DataFrame:
    """Agreement with the human judgments, and the share of wrong responses accepted."""
    table = labelled("answer_judgments.jsonl", in_held_out_quarter)
    table["graded"] = list(map(qa.grade, table["response"], table["aliases"], table["question"]))
    table["bare"] = list(map(qa.grade, table["response"], table["aliases"]))
    return by_part(
        table,
        lambda rows: {
            "agrees": (rows["graded"] == rows["correct"]).mean(),
            "accepts wrong": rows["graded"][~rows["correct"]].mean(),
            "agrees, no question": (rows["bare"] == rows["correct"]).mean(),
            "accepts wrong, no question": rows["bare"][~rows["correct"]].mean(),
            "rows": len(rows),
            "wrong rows": (~rows["correct"]).sum(),
        },
    )


def passages() -> pd.DataFrame:
    """The share of XQuAD's answers that are graded right, and of wrong ones from the passage."""
    articles = json.loads(read_data("xquad.json"))["data"]
    rows = []
    for paragraph in (p for article in articles for p in article["paragraphs"]):
        passage = paragraph["context"]
        starts = [*sentence_starts(passage), len(passage)]
        answers = [item["answers"][0] for item in paragraph["qas"]]
        for item, answer in zip(paragraph["qas"], answers, strict=True):
            gold, at = answer["text"], answer["answer_start"]
            first, last = bisect_right(starts, at) - 1, bisect_left(starts, at + len(gold))
            responses = [("bare", gold), ("in its sentence", passage[starts[first] : starts[last]])]
            responses += [
                ("another question's answer", other)
                for other in {other["text"] for other in answers}
                if other.lower() not in gold.lower() and gold.lower() not in other.lower()
            ]
            layouts = {"passage apart": "", "passage in the question": f"{passage}\n"}
            rows += [
                (layout, kind, qa.grade(response, [gold], lead + item["question"]))
                for layout, lead in layouts.items()
                for kind, response in responses
            ]
    table = pd.DataFrame(rows, columns=["layout", "response", "right"])
    return table.pivot_table("right", "layout", "response")


def questions() -> pd.DataFrame:
    """The subject's F1, and the exact question's share of marked words (covers) and all (takes)."""
    table = labelled("question_mentions.jsonl")
    words = []
    for row, found in zip(table.itertuples(), qa.question_spans(table["question"]), strict=True):
        kinds = found | {"marked": row.spans}
        for word in re.finditer(r"\w+", row.question):
            inside = {kind: overlaps(word.span(), spans) for kind, spans in kinds.items()}
            words.append({"source": row.source, "part": row.part} | inside)

    def measure(words: pd.DataFrame) -> dict[str, float]:
        subject, exact, marked = words["subject"], words["exact_question"], words["marked"]
        f1 = 2 * (subject & marked).sum() / (subject.sum() + marked.sum())
        return {"subject F1": f1, "covers": exact[marked].mean(), "takes": exact.mean()}

    return by_part(pd.DataFrame(words), measure)


def answers() -> pd.DataFrame:
    """The share of right responses whose span overlaps an alias and is at most 3 words longer."""
    table = labelled("answer_judgments.jsonl")
    table["places"] = list(map(alias_places, table["response"], table["aliases"]))
    length = table["response"].str.split().map(len)
    table = table[table["correct"] & length.between(*SENTENCE_WORDS) & table["places"].map(bool)]
    spans = qa.answer_spans(list(table["question"]), list(table["response"]))
    hits = list(map(is_hit, table["response"], spans, table["places"]))
    return by_part(
        table.assign(hit=hits), lambda rows: {"found": rows["hit"].mean(), "rows": len(rows)}
    )


def alias_places(response: str, aliases: list[str]) -> list[Span]:
    patterns = [
        rf"(?i)(?<!\w){re.escape(alias.strip())}(?!\w)" for alias in aliases if alias.strip()
    ]
    return [found.span() for pattern in patterns for found in re.finditer(pattern, response)]


def is_hit(response: str, span: Span | None, places: list[Span]) -> bool:
    if span is None:
        return False
    shortest = len(response[slice(*span)].split()) - EXTRA_WORDS
    return overlaps(span, [p for p in places if len(response[slice(*p)].split()) >= shortest])


def timings() -> pd.DataFrame:
    """Seconds for 10,000 rows. One system's responses are short; the others' run to paragraphs."""
    table = labelled("answer_judgments.jsonl")
    mixed = table.sample(TIMED_ROWS, random_state=0)
    short = table.loc[list(islice(cycle(table.index[table["system"] == "fid"]), TIMED_ROWS))]
    # Repeated rows would be answered once, so each copy gets a question of its own.
    numbered = [f"{question} {n}" for n, question in enumerate(short["question"])]
    read_responses(["Who?"], ["Me."])  # Imports and loading are paid once, whatever the rows.
    questions, responses = list(mixed["question"]), list(mixed["response"])
    jobs = {
        "grade": lambda: list(map(qa.grade, responses, mixed["aliases"], questions)),
        "question_spans": lambda: qa.question_spans(questions),
        "answer_spans, short": lambda: qa.answer_spans(numbered, list(short["response"])),
        "answer_spans, mixed": lambda: qa.answer_spans(questions, responses),
    }
    return pd.DataFrame({name: seconds(job) for name, job in jobs.items()}).T


def seconds(job: Callable[[], object]) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    job()
    return {"wall": time.perf_counter() - wall, "CPU": time.process_time() - cpu}


if __name__ == "__main__":
    parts = {"time": timings, "grades": grades, "passages": passages}
    parts |= {"questions": questions, "answers": answers}
    for name in sys.argv[1:] or parts:
        print(f"\n{parts[name].__doc__}\n{parts[name]().round(4).to_string()}", flush=True)
