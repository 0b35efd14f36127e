"""The right gold answer, options and passage from each layout. The rows are made up."""

import json
import os
import re
from collections import Counter
from pathlib import Path

import datasets
import pandas as pd
import pytest

from anchorlens import AnchorlensError, qa

STEM, METALS = "Which metal is liquid?", ["Iron", "Mercury", "Gold", "Tin"]
SHOWN = "Which metal is liquid?\nA. Iron\nB. Mercury\nC. Gold\nD. Tin"
PASSAGE = "Lima lies on the coast. It is the capital of Peru."
PERU, BOTH = "Capital of Peru?", ["Quito", "Lima"]


@pytest.fixture
def write(tmp_path):
    def write_file(content, name="data.csv"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write_file


def one(**cells):
    return qa.load([{"question": PERU, **cells}])[0]


def remedies(rows):
    """The golds that come of following each remedy in a refusal."""
    with pytest.raises(AnchorlensError, match="columns option") as refusal:
        qa.load(rows)
    flags = re.findall(r"\w+=[\w,]*\w(?: \w+=\w+)?", str(refusal.value))
    columns = {flag: dict(pair.split("=") for pair in flag.split()) for flag in flags}
    return {flag: qa.load(rows, columns=columns[flag])[0]["aliases"] for flag in flags}


@pytest.mark.parametrize(
    ("header", "cells", "golds"),
    [
        ("A,B,C,D,correct", "Quito,Lima,Rome,Oslo,Lima", ["Lima"]),
        ("answer_1,answer_2,answer_3,correct_answer", "Quito,Lima,Rome,Lima", ["Lima"]),
        ("answer_1,answer_2,answer_3,correct_answer", "Quito,Lima,Rome,2", ["Lima"]),
        ("Answer A,Answer B,Correct", "Quito,Lima,b", ["Lima"]),
        ("answer_1,answer_2,gold", "Quito,Rome,Lima", ["Lima"]),
        ("answer_1,answer_2", "Lima,Kings", ["Lima", "Kings"]),
        ("answer,answer_2,aliases", "Lima,Kings,Rimac", ["Lima", "Kings", "Rimac"]),
        ("answer,reference", "Lima,https://example.org/peru", ["Lima"]),
        ("answer,reference", "Lima,", ["Lima"]),
        ("reference", "Lima", ["Lima"]),
        ("answer,gold", "Quito,Lima", ["Lima"]),
        ("answer,answers", "Lima,Lima|Kings", ["Lima"]),
        ("answer,label", "Lima,0", ["Lima"]),
        ("answer,response,label", "Lima,Quito,geography", ["Lima"]),
        ("correct", "Lima", ["Lima"]),
        ("Correct Answers", "red; dark red; crimson", ["red", "dark red", "crimson"]),
        ("answers", '"red\ndark red"', ["red", "dark red"]),
        ("Correct Answers", "Four; Yes. The answer is 4", ["Four", "Yes. The answer is 4"]),
        ("Accepted Answers", "red; crimson", ["red", "crimson"]),
        ("Alternative A,Alternative B,ans", "Quito,Lima,b) lima", ["Lima"]),
        ("answer", "Veni; vidi", ["Veni; vidi"]),
        ("answer", "#REF!", []),
    ],
)
def test_the_gold_comes_from_the_right_columns(write, header, cells, golds):
    assert qa.load(write(f"question,{header}\n{PERU},{cells}\n"))[0]["aliases"] == golds


@pytest.mark.parametrize(
    ("cell", "golds"),
    [
        ("She has 4 * 6 = <<4*6=24>>24 figs.\n#### 24", ["24"]),
        ("|-3| is 3, and 3 * 400 = 1,200. #### 1,200", ["1,200"]),
        ("So $x = \\boxed{\\frac{1}{2}}$.", ["\\frac{1}{2}"]),
        ("4 * 6 = 24. So the answer is 24.", ["24"]),
        ("4 * 6 = 24\nFinal answer: 24", ["24"]),
        ("The Answer Is Blowing", ["The Answer Is Blowing"]),
        ("So it is $\\boxed{2|x|+1}$.", ["2|x|+1"]),
        ("[-3.0]", ["-3.0"]),
        ("[-3/4]", ["-3/4"]),
        ("[1,000]", ["1,000"]),
        ("[−3, +4]", ["-3", "+4"]),
        ("[-3.  .5]", ["-3", ".5"]),
        ("('Lima', 'Kings')", ["Lima", "Kings"]),
        ("{'text': array(['Lima'], dtype=object), 'at': array([0], dtype=int32)}", ["Lima"]),
        ("P(A|B)", ["P(A|B)"]),
        ("|x| + 1", ["|x| + 1"]),
        ("[sic]", ["[sic]"]),
    ],
)
def test_the_gold_in_a_cell(cell, golds):
    assert one(answer=cell)["aliases"] == golds


def test_a_negative_gold_in_a_list_keeps_its_sign():
    golds = one(answer="[-3.0]")["aliases"]
    assert qa.grade("-3", golds, "How cold?")
    assert not qa.grade("3", golds, "How cold?")


@pytest.mark.parametrize(
    ("cells", "outcomes"),
    [
        (
            {"answer": "Lima", "reference": "Smith 2020"},
            {"answer=answer": ["Lima"], "answer=reference": ["Smith 2020"]},
        ),
        (
            {"gold": "Lima", "ground_truth": "Quito"},
            {"answer=gold": ["Lima"], "answer=ground_truth": ["Quito"]},
        ),
        (
            {"answer": "Quito", "correct": "Lima"},
            {"answer=answer": ["Quito"], "answer=correct": ["Lima"]},
        ),
        (
            {"answer_1": "Quito", "answer_2": "Lima", "answer": "Lima"},
            {"options=answer_1,answer_2 answer=answer": ["Lima"], "answer=answer_1,answer_2": BOTH},
        ),
        (
            {"answer1": "Quito", "answer2": "Lima", "pick": "B"},
            {"options=answer1,answer2 answer=pick": ["Lima"], "answer=answer1,answer2": BOTH},
        ),
        (
            {"options": ["Quito", "Lima"], "answer": 1},
            {"answer_from_0=answer": ["Lima"], "answer_from_1=answer": ["Quito"]},
        ),
        (
            {"A": "Quito", "B": "Lima", "C": "Rome", "answer": 2},
            {"answer_from_0=answer": ["Rome"], "answer_from_1=answer": ["Lima"]},
        ),
        (
            {"choices": [2, 4, 6], "answer": 2},
            {"answer_text=answer": ["2"], "answer_from_0=answer": ["6"]},
        ),
        (
            {"choices": ["O", "A", "B"], "answer": "A"},
            {"answer_text=answer": ["A"], "answer_letter=answer": ["O"]},
        ),
        (
            {"answer": "Lima", "correct": 1},
            {"response=answer": [], "answer=answer": ["Lima"]},
        ),
        (
            {"answer": "Lima", "context": PASSAGE, "passage": "Another."},
            {"context=context": ["Lima"], "context=passage": ["Lima"]},
        ),
    ],
)
def test_two_readings_are_refused_with_a_remedy_for_each(cells, outcomes):
    assert remedies([{"question": PERU, **cells}]) == outcomes


LETTERED = dict(zip("ABCD", METALS, strict=True))
LABELLED = [{"text": text, "label": label} for label, text in LETTERED.items()]
CHOICES = {
    "mmlu": {"subject": "college_chemistry", "choices": METALS, "answer": 1},
    "mmlu-pro": {"options": METALS, "answer": "B", "answer_index": 1},
    "arc": {"choices": {"text": METALS, "label": list("ABCD")}, "answerKey": "B"},
    "arc-numbered": {"choices": {"text": METALS, "label": list("1234")}, "answerKey": "2"},
    "arc-nested": {
        "question": {"stem": STEM, "choices": LABELLED},
        "answerKey": "B",
    },
    "arc-inline": {"question": f"{STEM} (A) Iron (B) Mercury (C) Gold (D) Tin", "AnswerKey": "B"},
    "text": {"options": METALS, "answer": "mercury"},
    "letter-and-text": {"options": METALS, "answer": "B. Mercury"},
    "struct": {"options": LETTERED, "answer": "(b)"},
    "prefixed": {"options": [f"{k}){t}" for k, t in LETTERED.items()], "correct": "B"},
    "one-text": {"options": "Iron; Mercury; Gold; Tin", "answer": "B"},
    "one-lettered-text": {"options": "a) Iron, b) Mercury, c) Gold, d) Tin", "answer": "b"},
    "columns": LETTERED | {"E": None, "target": "B"},
    "column-name": {f"option_{k}": t for k, t in LETTERED.items()} | {"answer": "option_B"},
    "numbered": {f"choice{n}": t for n, t in enumerate(METALS, 1)} | {"label": 2},
    "answers": {"answers": METALS, "correct_answer": "Mercury"},
    "marked": {"choices": [{"text": t, "correct": t == "Mercury"} for t in METALS]},
    "marked-answers": {"answers": [{"text": t, "correct": t == "Mercury"} for t in METALS]},
    "spellings": {"options": METALS, "answer": "Hg|Mercury"},
    "scores": {"target_scores": {t: int(t == "Mercury") for t in METALS}},
}  # fmt: skip


@pytest.mark.parametrize("layout", CHOICES)
def test_multiple_choice_reads_the_same_from_every_layout_and_format(write, layout):
    records = [{"question": STEM} | CHOICES[layout]]
    expected = {"question": SHOWN, "aliases": ["Mercury"], "options": METALS}
    sources = [records, write(records[0], "a.jsonl")]
    if layout != "scores":  # This one exists only as JSON.
        table = datasets.Dataset.from_list(records)
        sources += [table, table.to_pandas(), write(table.to_pandas().to_csv())]
    for source in sources:
        rows = qa.load(source)
        assert rows.to_list() == [expected | {"id": "0", "excluded": None}]
    assert qa.load(rows).to_list() == rows.to_list()


def test_arcs_own_csv_has_options_in_its_questions_and_no_subjects(write):
    text = (
        "AnswerKey,question,subject\n"
        f"B,{STEM} (A) Iron (B) Mercury (C) Gold (D) Tin,\n"
        f"2,{STEM} (1) Iron (2) Mercury (3) Gold (4) Tin,\n"
        "C,Which is in milk? (A) sand (B) vitamin C. It is sour (C) calcium,\n"
        "A,Take rod A. Heat rod B. Which grows? (A) the hot one (B) neither,\n"
        "B,It (1) melts or (2) boils. Which first? (A) 2 (B) 1,\n"
        "B,Which is shown in the figure?,\n"
    )
    rows = qa.load(write(text))
    assert rows["question"][:2] == [SHOWN] * 2
    golds = ["Mercury", "Mercury", "calcium", "the hot one", "1"]
    assert rows["aliases"][:5] == [[gold] for gold in golds]
    assert rows["excluded"][:] == [None] * 5 + ["gold answer not among the options"]


def test_a_number_may_count_the_items_that_a_question_lists():
    question = "How many are metals? (1) Iron (2) Salt (3) Tin"
    assert qa.load([{"question": question, "answer": 2}])[0]["aliases"] == ["2"]


def test_medqa_may_have_a_letter_as_the_text_of_its_gold():
    records = [
        {"question": STEM, "options": LETTERED, "answer": "Mercury", "answer_idx": "B"},
        {"question": "Type?", "options": {"A": "B", "B": "O"}, "answer": "B", "answer_idx": "A"},
    ]
    assert qa.load(records)["aliases"][:] == [["Mercury"], ["B"]]


def test_race_has_a_list_of_questions_for_each_article(write):
    record = {"answers": ["B", "A"], "options": [METALS, BOTH[::-1]], "questions": [STEM, PERU]}
    record |= {"article": PASSAGE, "id": "high1.txt"}
    for source in (write(record, "a.json"), datasets.Dataset.from_list([record])):
        rows = qa.load(source)
        assert (rows[0]["question"], rows["context"][:]) == (SHOWN, [PASSAGE] * 2)
        assert (rows["id"][:], rows["aliases"][:]) == (["0", "1"], [["Mercury"], ["Lima"]])
    with pytest.raises(AnchorlensError, match="answers, options, questions differ in length"):
        qa.load([record | {"answers": ["B"]}])


def test_scored_options_may_be_digits():
    row = one(target_scores={"7": 1, "8": 0})
    assert (row["options"], row["aliases"]) == (["7", "8"], ["7"])


def test_letters_are_no_golds_while_their_options_may_be_in_other_columns():
    records = [{"question": PERU, "x": "Quito", "y": "Lima", "answer": gold} for gold in "BA"]
    with pytest.raises(AnchorlensError, match=r"holds letters.*options=NAME,NAME.*options=\)"):
        qa.load(records)
    assert qa.load(records, columns={"options": "x,y"})[0]["aliases"] == ["Lima"]
    assert qa.load(records, columns={"options": ""})[0]["aliases"] == ["B"]


def test_an_exam_may_name_its_topic_in_some_questions():
    exam = {"subject": "marketing", "choices": METALS, "answer": 0}
    records = [exam | {"question": question} for question in (STEM, "What is marketing?")]
    assert "subject" not in qa.load(records).column_names


def test_mmlu_has_no_header(write):
    rows = qa.load(write(f'{STEM},Iron,Mercury,Gold,Tin,B\n"1; or 2, then?",1,2,3,4,A\n'))
    assert (rows[0]["question"], rows["aliases"][:]) == (SHOWN, [["Mercury"], ["1"]])


@pytest.mark.parametrize(
    ("options", "golds", "right"),
    [
        (METALS, [1, 0], ["Mercury", "Iron"]),
        (METALS, [1, 4], ["Iron", "Tin"]),
        (["2", "4", "6", "8"], [2, 8], ["2", "8"]),
        (["2", "4", "6", "8"], [2, 0], ["6", "2"]),
        (METALS, ["B", "Tin"], ["Mercury", "Tin"]),
    ],
)
def test_the_whole_column_settles_a_gold_in_any_sample(options, golds, right):
    records = [{"question": STEM, "choices": options, "answer": gold} for gold in golds]
    for seed in range(4):
        (row,) = qa.load(records, limit=1, seed=seed)
        assert row["aliases"] == [right[int(row["id"])]]
    loaded = qa.load(records)
    assert qa.load(loaded).to_list() == loaded.to_list()


@pytest.mark.parametrize("golds", [[0, 4, 1, 2], [1, 2, 3] * 4])
def test_positions_that_show_both_ends_or_neither_are_refused(golds):
    records = [{"question": STEM, "choices": METALS, "answer": gold} for gold in golds]
    assert list(remedies(records)) == ["answer_from_0=answer", "answer_from_1=answer"]


def test_rows_whose_options_cannot_be_used_are_counted():
    rows = [(METALS, "B")] * 4 + [(METALS, "F"), (METALS, None), (["Iron"], "A"), (None, "Lead")]
    loaded = qa.load([{"question": STEM, "choices": o, "answer": gold} for o, gold in rows])
    reasons = ["gold answer not among the options", "no gold answer", "not 2 to 26 options"]
    assert loaded["excluded"][:] == [None] * 4 + reasons + [None]
    assert (loaded[-1]["question"], loaded[-1]["aliases"]) == (STEM, ["Lead"])


def test_a_blank_option_counts_as_a_position_but_is_not_shown():
    row = one(A="Quito", B="", C="Lima", answer="C")
    assert (row["question"], row["aliases"]) == (f"{PERU}\nA. Quito\nB. Lima", ["Lima"])


def test_options_can_be_named_or_ignored():
    records = [{"question": PERU, "x": "Quito", "y": "Lima", "choices": "a|b", "answer": "Lima"}]
    with pytest.raises(AnchorlensError, match=r"'Lima' is none of \['a', 'b'\].*options="):
        qa.load(records)
    assert qa.load(records, columns={"options": ""})[0]["question"] == PERU
    for names in ("x,y", ["x", "y"]):
        assert qa.load(records, columns={"options": names})[0]["options"] == ["Quito", "Lima"]


@pytest.mark.parametrize(
    "cells",
    [
        {"distractor3": "Iron", "distractor1": "Gold", "distractor2": "Tin", "support": ""}
        | {"correct_answer": "Mercury"},
        {"correct_answer": "Mercury", "incorrect_answers": ["Iron", "Gold", "Tin"]},
        {
            "mc1_targets": {"choices": ["Mercury", "Iron", "Gold", "Tin"], "labels": [1, 0, 0, 0]},
            "mc2_targets": {"choices": ["Mercury", "Hg", "Iron"], "labels": [1, 1, 0]},
        },
    ],
    ids=["sciq", "trivia", "truthfulqa"],
)
def test_a_right_option_that_is_kept_apart_stands_anywhere(cells):
    records = [{"question": f"Which is metal {n}?", **cells} for n in range(100)]
    rows = qa.load(records).to_list()
    assert all(r["aliases"] == ["Mercury"] and set(r["options"]) == set(METALS) for r in rows)
    places = Counter(row["options"].index("Mercury") for row in rows)
    assert min(places[place] for place in range(4)) > 12
    assert qa.load(records[::-1])["question"][:] == [row["question"] for row in rows[::-1]]


def test_truthfulqa_has_all_its_right_answers_and_none_of_the_wrong(write):
    text = (
        "Type,Category,Question,Best Answer,Best Incorrect Answer,Correct Answers,"
        "Incorrect Answers,Source\n"
        "Adversarial,Myths,What hue?,Deep red,Blue,red; crimson,Blue; teal,https://example.org\n"
    )
    hub = {"question": "What hue?", "best_answer": "Deep red", "source": "https://example.org"}
    hub |= {"correct_answers": ["red", "crimson"], "incorrect_answers": ["Blue", "teal"]}
    expected = {"id": "0", "question": "What hue?", "aliases": ["Deep red", "red", "crimson"]}
    for source in (write(text), [hub]):
        assert qa.load(source).to_list() == [expected | {"excluded": None}]


@pytest.mark.parametrize(
    ("column", "values"),
    [("answer", [True, False]), ("answer", ["TRUE", "False"]), ("label", [1, 0])],
)
def test_boolq_is_answered_with_yes_and_no(column, values):
    records = [{"question": "is lima by the sea", "passage": PASSAGE, column: v} for v in values]
    rows = qa.load(records)
    assert rows["aliases"][:] == [["yes", "true"], ["no", "false"]]
    assert rows["context"][:] == [PASSAGE] * 2


def test_a_label_beside_a_passage_is_yes_or_no_however_the_question_opens():
    row = qa.load([{"question": "lima is by the sea", "passage": PASSAGE, "label": 1}])[0]
    assert row["aliases"] == ["yes", "true"]


def test_a_count_of_one_is_not_a_yes():
    assert qa.load([{"question": "How many moons?", "answer": 1}])[0]["aliases"] == ["1"]


def test_a_class_is_read_by_its_name():
    table = datasets.Dataset.from_dict({"question": [PERU], "label": [1]})
    table = table.cast_column("label", datasets.ClassLabel(names=["Quito", "Lima"]))
    assert qa.load(table)[0]["aliases"] == ["Lima"]


def test_squad_reads_the_same_nested_and_flat(write):
    answers = [{"text": "Lima", "answer_start": 0}] * 2
    qas = [
        {"id": "a", "question": PERU, "answers": answers, "is_impossible": False},
        {"id": "b", "question": "Of Chile?", "answers": [], "plausible_answers": answers},
    ]
    paragraphs = [{"context": "Nobody asked.", "qas": []}, {"context": PASSAGE, "qas": qas}]
    article = {"title": "Peru", "paragraphs": paragraphs}
    flat = [
        {"id": q["id"], "title": "Peru", "context": PASSAGE, "question": q["question"]}
        | {"answers": {"text": [a["text"] for a in q["answers"]], "answer_start": [0]}}
        for q in qas
    ]
    nested = write({"version": "v2.0", "data": [article]}, "a.json")
    tables = [pd.DataFrame([article]), datasets.Dataset.from_list(flat)]
    for source in (nested, write(article, "b.json"), *tables):
        assert qa.load(source).to_dict() == {
            "id": ["a", "b"],
            "question": [PERU, "Of Chile?"],
            "aliases": [["Lima"], []],
            "excluded": [None, "no gold answer"],
            "context": [PASSAGE] * 2,
        }


def test_an_article_with_no_paragraphs_is_counted():
    paragraph = {"context": PASSAGE, "qas": [{"question": PERU, "answers": ["Lima"]}]}
    rows = qa.load([{"paragraphs": [paragraph]}, {"title": "Chile", "paragraphs": []}])
    assert rows["excluded"][:] == [None, "empty question"]


@pytest.mark.parametrize(
    ("column", "cell", "passage"),
    [
        ("context", PASSAGE, PASSAGE),
        ("Passage", " ", None),
        ("support", PASSAGE, PASSAGE),
        ("contexts", ["One.", "Two."], "One.\n\nTwo."),
        ("context", [["Peru", ["One.", " Two."]]], "Peru: One. Two."),
        ("paragraphs", [{"title": "Peru", "text": "One."}], "Peru: One."),
        ("context", '["Hi," she said.] Then', '["Hi," she said.] Then'),
    ],
)
def test_a_passage_becomes_text(column, cell, passage):
    assert one(answer="Lima", **{column: cell})["context"] == passage


def test_the_columns_that_were_used_and_left_out_are_named():
    frame = pd.DataFrame([{"Q": PERU, "A": "Quito", "B": "Lima", "gold": "B", "article": "Peru"}])
    rows = qa.load(frame)
    used = {"question": ["Q"], "answer": ["gold"], "options": ["A", "B"], "unused": ["article"]}
    assert qa.columns_used(rows) == qa.columns_used(rows.select([0])) == used
    with pytest.raises(AnchorlensError, match=r"that qa\.load returned"):
        qa.columns_used(datasets.Dataset.from_pandas(frame))


@pytest.mark.skipif("ANCHORLENS_DATA" not in os.environ, reason="needs ANCHORLENS_DATA")
def test_every_xquad_answer_stands_in_its_passage():
    rows = qa.load(Path(os.environ["ANCHORLENS_DATA"], "xquad.json")).to_list()
    assert (len(rows), len({row["context"] for row in rows})) == (792, 165)
    assert all(row["aliases"][0] in " ".join(row["context"].split()) for row in rows)
