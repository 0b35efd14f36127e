import json
import unicodedata
from collections import Counter

import datasets
import pandas as pd
import pytest

from anchorlens import AnchorlensError, qa
from anchorlens.qa.words import find_phrase

QUESTIONS = ["What is sodium, in short?", 'Who is "Bond"?', "=1+1 in Łódź; <b>{x}</b>?"]
ANSWERS = ["NA", "007", "1.10"]
CSV = (
    'question,answer\n"What is sodium, in short?",NA\n"Who is ""Bond""?",007\n'
    "=1+1 in Łódź; <b>{x}</b>?,1.10\n"
)
FRAME = pd.DataFrame({"question": QUESTIONS, "answer": ANSWERS})
RECORDS = FRAME.to_dict("records")
LINES = "\n".join(map(json.dumps, RECORDS))
TSV = "question\tanswer\n" + "".join(f"{q}\t{a}\n" for q, a in zip(QUESTIONS, ANSWERS, strict=True))


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return qa.load(path, **options).to_dict()

    return write_and_load


SAME_ROWS = {
    "clean.csv": CSV,
    "semicolons.csv": FRAME.to_csv(sep=";", index=False),
    "pipes.txt": FRAME.to_csv(sep="|", index=False),
    "index.csv": FRAME.to_csv(),
    "header-case.CSV": CSV.replace("question,answer", "QUESTION,Answer "),
    "title.csv": "Questions\nExported today, by me\n\n" + CSV,
    "empty-rows.csv": CSV.replace("\n", "\n\n,\n"),
    "repeated-header.csv": CSV.replace("NA\n", "NA\nquestion,answer\n"),
    "padded.csv": CSV.replace("n,a", "n, a").replace(",0", ", 0"),
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "decomposed.csv": unicodedata.normalize("NFD", CSV),
    "excel.tsv": TSV.encode("utf-16"),
    "list.json": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": FRAME.to_json(),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "split.json": FRAME.to_json(orient="split"),
    "lines.json": LINES,
    "gaps.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "number.jsonl": LINES.replace('"1.10"', "1.10"),
    "mixed-case.jsonl": LINES.replace('"question"', '"Question"', 1),
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_files_as_people_save_them_read_the_same(load, name):
    assert load(SAME_ROWS[name], name) == {
        "id": ["0", "1", "2"],
        "question": QUESTIONS,
        "aliases": [[answer] for answer in ANSWERS],
        "excluded": [None] * 3,
    }


def test_tables_in_memory_read_like_files(load):
    for source in (FRAME.set_index(pd.Index([7, 7, 1])), datasets.Dataset.from_list(RECORDS)):
        assert qa.load(source).to_dict() == load(CSV)


def test_a_tsv_question_may_open_with_a_quote(load):
    rows = load('question\tanswer\n"Jaws" is by whom?\tSpielberg\n', "data.tsv")
    assert rows["question"] == ['"Jaws" is by whom?']


@pytest.mark.parametrize("cell", ['["a b", "c"]', "['a b', 'c']", "['a b' 'c']", "a\xa0b | c"])
def test_lists_of_aliases(cell):
    assert qa.load(pd.DataFrame({"q": ["Who?"], "answers": [cell]}))[0]["aliases"] == ["a b", "c"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("frage,antwort\nWer?,Ich\n", "a.csv", "No question column.*frage, antwort"),
        ("question,truth_value\nWho?,Me\n", "a.csv", "No answer column.*question, truth_value"),
        ("question,answer\nWho, then?,Me\n", "a.csv", "Line 2 has more cells"),
        ('question,answer\n"Who?,Me\nWhy?,So\n', "a.csv", "quotes in line 2"),
        ("question,answer,Answer\nWho?,Me,You\n", "a.csv", "name one column"),
        ("question,answer,correct\nWho?,Me,0\n", "a.csv", "no column of responses"),
        ("question,response,correct\nWho?,Me,perhaps\n", "a.csv", "Row 1, column 'correct'"),
        ("question,answer\nQui?,Moi é\n".encode("cp1252"), "a.csv", "Save it as UTF-8"),
        ("question,answer\n", "a.csv", "no rows"),
        ("q;a;popularity\nWho?;Me;88\nWhy?;So;1.200\n", "a.csv", "1.200 is ambiguous"),
        ("", "a.json", "no rows"),
        (LINES + "\n{oops", "a.jsonl", "Line 4 is not valid JSON"),
        ("[1, [2]]", "a.json", "must be an object"),
        ("text", "a.parquet", "cannot be read"),
        ("text", "a.xlsx", "Save it as CSV"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(load, content, name, message):
    with pytest.raises(AnchorlensError, match=f"{name}: .*{message}"):
        load(content, name)


@pytest.mark.parametrize("name", ["missing.csv", "folder/missing.csv", "popq"])
def test_a_missing_file_lists_the_choices(name):
    with pytest.raises(AnchorlensError, match=r"no such file.*popqa"):
        qa.load(name)


def test_columns_can_be_named_or_ignored(load):
    columns = {"question": "frage", "answer": "Antwort", "response": None}
    rows = load("Titel\nFrage;Antwort;response\nWer?;Ich;Du\n", columns=columns)
    assert rows == {"id": ["0"], "question": ["Wer?"], "aliases": [["Ich"]], "excluded": [None]}


def test_questions_alone_load_on_request(load):
    rows = load("question\nWho, then?\n", need_answers=False)
    assert (rows["question"], rows["aliases"], rows["excluded"]) == (["Who, then?"], [[]], [None])


def test_subjects_stay_text_and_unusable_rows_are_counted(load):
    lines = [f"{s}\tWho wrote {s}?\tMe" for s in ("Nan", "None", "1984", "")]
    rows = load("\n".join(["subj\tquestion\tobj", *lines, "X\t\tMe", "X\tIs X?\t---"]), "a.tsv")
    assert rows["subject"][:4] == ["Nan", "None", "1984", ""]
    assert rows["excluded"] == [None] * 3 + ["empty subject", "empty question", "no gold answer"]


def test_an_excluded_column_may_hold_reasons_or_yes_and_no(load):
    lines = [f"Who?,Me,{cell}" for cell in ("", "FALSE", "0", "NA", "yes", "off topic")]
    rows = load("\n".join(["question,answer,excluded", *lines]))
    assert rows["excluded"] == [None] * 4 + ["marked as excluded", "off topic"]


def test_a_school_subject_is_not_the_subject_of_a_question():
    assert "subject" not in qa.load(FRAME.assign(subject="history")).column_names


def test_own_responses_labels_and_spans_are_kept(load):
    rows = load(
        "question,response,label,subject_spans,answer_span\n"
        'Where is Lima?, In Peru,TRUE,"[[9, 13]]","[4, 8]"\n'
        "Where is Oslo?,In Chile,0,Oslo,Chile\n"
        'Where is Rome?,Italy,1,"[9, 99]",\n'
    )
    assert rows["response"] == ["In Peru", "In Chile", "Italy"]
    assert rows["correct"] == [True, False, True]
    assert rows["subject_spans"][:2] == [[[9, 13]]] * 2
    assert rows["answer_span"] == [[3, 7], [3, 8], None]
    assert rows["excluded"] == [None, None, "subject_spans not in the question"]


def test_spans_move_with_composed_accents():
    question = unicodedata.normalize("NFD", " Café in Łódź?")
    frame = pd.DataFrame({"q": [question], "a": ["x"], "subject_spans": [[[10, 16]]]})
    row = qa.load(frame)[0]
    assert row["question"][slice(*row["subject_spans"][0])] == "Łódź"


def test_ids_are_made_unique(load):
    ids = load("id,question,answer\n" + "".join(f"{i},Q?,A\n" for i in ["1", "", "1", "1#2"]))["id"]
    assert len(set(ids)) == 4
    assert (ids[0], ids[3]) == ("1", "1#2")


def test_a_limit_takes_a_seeded_sample_that_grows_at_its_end():
    def ids(**options):
        return qa.load("atlas", **options)["id"][:]

    assert ids(limit=50)[:20] == ids(limit=20) != ids(limit=20, seed=1)
    assert ids(limit=20) != ids()[:20]


def test_loading_twice_changes_nothing():
    once = qa.load("atlas", limit=20)
    assert qa.load(once).to_dict() == once.to_dict()


def test_atlas_is_varied_and_never_gives_its_answers_away():
    rows = qa.load("atlas").to_list()
    assert 1900 < len(rows) == len({row["question"] for row in rows}) < 2100
    assert min(Counter(row["relation"] for row in rows).values()) > 100
    assert (
        min(row["popularity"] for row in rows) < 2e4 < 1e9 < max(row["popularity"] for row in rows)
    )
    for row in rows:
        assert find_phrase(row["question"], row["subject"])
        assert not qa.grade(row["subject"], row["aliases"], row["question"])


HUB = {
    "popqa": (
        ("akariasai/PopQA", None, "test"),
        {
            "id": 5, "subj": "Peru", "prop": "capital", "obj": "Lima", "subj_id": 9, "prop_id": 1,
            "s_aliases": '["PE"]', "o_aliases": "[]", "s_pop": 40, "o_pop": 3,
            "possible_answers": '["Lima", "City of Kings"]',
        },
        {"id": "5", "aliases": ["Lima", "City of Kings"], "subject": "Peru", "relation": "capital",
         "subject_id": "9", "popularity": 40.0},
    ),
    "triviaqa": (
        ("mandarjoshi/trivia_qa", "unfiltered.nocontext", "validation"),
        {
            "question_id": "tc_1", "question_source": "web", "entity_pages": {"title": ["x"]},
            "answer": {"aliases": ["Kings"], "normalized_aliases": ["kings"], "value": "Lima"},
        },
        {"id": "tc_1", "aliases": ["Lima", "Kings"]},
    ),
    "hotpotqa": (
        ("hotpotqa/hotpot_qa", "distractor", "validation"),
        {"id": "5a", "answer": "Lima", "type": "bridge", "context": {"sentences": [["x"]]}},
        {"id": "5a", "aliases": ["Lima"]},
    ),
    "nq": (
        ("google-research-datasets/nq_open", None, "validation"),
        {"answer": ["Lima", "Kings"]},
        {"id": "0", "aliases": ["Lima", "Kings"]},
    ),
    "me/mine:small:dev": (
        ("me/mine", "small", "dev"), {"target": "Lima"}, {"id": "0", "aliases": ["Lima"]}
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", HUB)
def test_hub_schemas(monkeypatch, name):
    request, stored, expected = HUB[name]
    question = {"question": "What is the capital of Peru?"}
    hub = {request: datasets.Dataset.from_list([stored | question])}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda path, config, split: hub[path, config, split]
    )
    assert qa.load(name).to_list() == [expected | question | {"excluded": None}]


def test_an_unreachable_hub_suggests_a_local_copy(monkeypatch):
    def fail(*args, **options):
        raise ConnectionError("offline")

    monkeypatch.setattr(datasets, "load_dataset", fail)
    with pytest.raises(AnchorlensError, match=r"akariasai/PopQA.*offline.*local copy"):
        qa.load("popqa")


def test_dataset_names():
    sources = ["nq", "data/popqa_easy.tsv", "me/mine:small", FRAME]
    assert [qa.dataset_name(source) for source in sources] == [
        "nq",
        "popqa_easy",
        "mine-small",
        "data",
    ]
