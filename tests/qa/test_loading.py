import csv
import io
import json
import tracemalloc
import unicodedata
from collections import Counter
from datetime import datetime

import datasets
import pandas as pd
import pytest

from anchorlens import AnchorlensError, qa
from anchorlens.qa.text.words import find_phrase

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


def workbook(**sheets):
    file = io.BytesIO()
    with pd.ExcelWriter(file, engine="openpyxl") as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False)
            for row in writer.sheets[name].iter_rows():
                for cell in row:
                    cell.data_type = cell.data_type.replace("f", "s")  # "=1+1" is text here.
    return file.getvalue()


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
    "comma-in-name.csv": FRAME.assign(**{"notes, if any": ""}).to_csv(sep=";", index=False),
    "quote-all.csv": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "indented.jsonl": json.dumps(RECORDS, indent=2),
    "row-on-each-line.json": '{"data": [\n' + LINES.replace("\n", ",\n") + "]}",
    "quoted.tsv": FRAME.to_csv(sep="\t", index=False),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "old-mac.csv": CSV.replace("\n", "\r"),
    "book.xlsx": workbook(Questions=FRAME),
    "notes-first.xlsx": workbook(Notes=pd.DataFrame({"Questions": ["By me"]}), Data=FRAME),
    "offset.xlsx": workbook(
        Data=pd.DataFrame([["Quiz", ""], ["", ""], list(FRAME), *FRAME.values])
    ),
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
    frame = FRAME.set_index(pd.Index([7, 7, 1]))
    for source in (frame, datasets.Dataset.from_list(RECORDS), RECORDS):
        assert qa.load(source).to_dict() == load(CSV)


def test_a_tsv_question_may_open_with_a_quote(load):
    rows = load('question\tanswer\n"Jaws" is by whom?\tSpielberg\n', "data.tsv")
    assert rows["question"] == ['"Jaws" is by whom?']


@pytest.mark.parametrize("last", ['Is it 12"\tno', 'Is it 12"\tno\t', 'How long?\t12"'])
def test_two_stray_quotes_in_a_tsv_join_no_rows(load, last):
    text = f'question\tanswer\n"Jaws is by whom?\tSpielberg\nWho?\tMe\n{last}\nWhy?\tSo\n'
    questions = load(text, "data.tsv")["question"]
    assert questions == ['"Jaws is by whom?', "Who?", last.split("\t")[0], "Why?"]


def test_stray_quotes_join_no_rows_whose_first_cell_is_empty(load):
    text = 'id\tquestion\tanswer\n\t"Jaws?\tYes\n\tWho?\tMe\n\tIs it 12"\tNo\n'
    assert load(text, "data.tsv")["aliases"] == [["Yes"], ["Me"], ["No"]]


@pytest.mark.parametrize("separator", "\t,")
def test_a_quoted_cell_may_span_lines(load, separator):
    frame = pd.DataFrame({"question": ["Hello, you.\nWho?", "def f():\n\tpass"], "answer": "Me"})
    for text in (frame.to_csv(sep=separator, index=index) for index in (True, False)):
        assert load(text)["question"] == frame["question"].tolist()


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1252", "Who wrote Les Misérables?"),
        ("cp1252", "What’s £5 in €?"),
        ("cp1252", "Où est la crème brûlée de Muñoz?"),
        ("cp1250", "Jaka jest stolica województwa łódzkiego?"),
        ("cp1251", "Кто написал Войну и мир?"),
        ("cp932", "日本の首都はどこですか?"),
        ("utf-8", "Who wrote Les Misérables?"),
    ],
)
def test_a_csv_from_excel_keeps_its_letters_however_late_they_come(load, encoding, question):
    text = f"question,answer,notes\r\nWho?,Me,{'x' * 300_000}\r\n{question},Hugo,\r\n"
    assert load(text.encode(encoding))["question"] == ["Who?", question]


def test_numbers_and_dates_in_a_workbook_read_as_they_were_typed(load):
    frame = pd.DataFrame({"q": "What?", "a": [1984, 0.5, datetime(1969, 7, 20), "007", 0.1 + 0.2]})
    aliases = load(workbook(Data=frame), "a.xlsx")["aliases"]
    assert aliases == [["1984"], ["0.5"], ["1969-07-20"], ["007"], ["0.3"]]


def test_a_merged_passage_belongs_to_each_of_its_rows(tmp_path):
    frame = FRAME.assign(passage=["One.", "One.", "Two."]).set_index(["passage", "answer"])
    frame.to_excel(tmp_path / "a.xlsx", merge_cells=True, engine="openpyxl")
    assert qa.load(tmp_path / "a.xlsx")["context"][:] == ["One.", "One.", "Two."]


def test_indented_json_objects_may_follow_each_other(load):
    text = "".join(json.dumps(row, indent=2) + "\n" for row in FRAME.to_dict("records"))
    assert load(text, "a.json")["question"] == FRAME["question"].tolist()


def test_one_of_two_sheets_of_questions_must_be_named(load, tmp_path):
    with pytest.raises(AnchorlensError, match=r"'Easy' and 'Hard'.*a\.xlsx:Easy"):
        load(workbook(Easy=FRAME[:1], Hard=FRAME[1:]), "a.xlsx")
    assert qa.load(f"{tmp_path}/a.xlsx:Hard")["question"][:] == QUESTIONS[1:]
    with pytest.raises(AnchorlensError, match="sheets are: Easy, Hard"):
        qa.load(f"{tmp_path}/a.xlsx:Medium")


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        (["45000,5", "88", "1,200"], [45000.5, 88, 1.2]),
        (["45.000,5", "1.200", "1\xa0200,5"], [45000.5, 1200, 1200.5]),
        (["1,200", "88", "1,234,567.5"], [1200, 88, 1234567.5]),
        (["0.125", "1.200", "88"], [0.125, 1.2, 88]),
        (["4.5e3", "n/a", "#DIV/0!"], [4500, None, None]),
    ],
)
def test_popularity_is_read_by_the_decimal_mark_of_its_column(load, typed, values):
    text = "question;answer;popularity\n" + "".join(f"Who?;Me;{cell}\n" for cell in typed)
    assert load(text)["popularity"] == values
    sample = load(text, limit=1)
    assert sample["popularity"] == [values[int(sample["id"][0])]]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_sample_of_a_large_file_takes_little_memory(tmp_path, suffix):
    frame = pd.DataFrame({"id": range(3000), "question": "Why? " * 700, "answer": "So"})
    path = tmp_path / f"large{suffix}"
    path.write_text(
        frame.to_csv() if suffix == ".csv" else frame.to_json(orient="records", lines=True)
    )
    qa.load("atlas", limit=1)  # Imports and caches are not what is measured.
    tracemalloc.start()
    rows = qa.load(path, limit=10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(rows) == 10
    assert peak < path.stat().st_size / 5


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
        (CSV.encode() + "Qui?,Moi é\n".encode("cp1252"), "a.csv", "Save it as UTF-8"),
        ("question,answer\n", "a.csv", "no rows"),
        ("q;a;popularity\nWho?;Me;88\nWhy?;So;1.200\n", "a.csv", "1.200 is ambiguous"),
        ("", "a.json", "no rows"),
        (LINES + "\n{oops", "a.jsonl", "Line 4 is not valid JSON"),
        ("[1, [2]]", "a.json", "must be an object"),
        ("text", "a.parquet", "cannot be read"),
        ("text", "a.xlsx", "cannot be read"),
        ("text", "a.docx", "Save it as CSV"),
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


def test_json_lines_may_be_bare_questions(load):
    assert load('"Who?"\n"Why?"\n', "a.jsonl", need_answers=False)["question"] == ["Who?", "Why?"]


def test_subjects_stay_text_and_unusable_rows_are_counted(load):
    lines = [f"{s}\tWho wrote {s}?\tMe" for s in ("Nan", "None", "1984", "")]
    rows = load("\n".join(["subj\tquestion\tobj", *lines, "X\t\tMe", "X\tIs X?\t---"]), "a.tsv")
    assert rows["subject"][:4] == ["Nan", "None", "1984", ""]
    assert rows["excluded"] == [None] * 3 + ["empty subject", "empty question", "no gold answer"]


def test_a_row_of_totals_is_no_question(load):
    assert load("question,answer\nHow many?,4\nTotal,4\n")["excluded"] == [None, "row of totals"]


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


def test_a_row_has_one_id_in_every_sample(load):
    text = "id,question,answer\n" + "".join(
        f"{i},Q{n}?,A\n" for n, i in enumerate(["1", "1", "", "1#2", "2", "x", "x", "1"])
    )
    whole = load(text)
    ids = dict(zip(whole["question"], whole["id"], strict=True))
    for seed in range(12):
        sample = load(text, limit=2, seed=seed)
        assert sample["id"] == [ids[question] for question in sample["question"]]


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


def test_hotpotqa_has_its_passages_only_on_request(monkeypatch):
    context = {"title": ["Peru", "Lima"], "sentences": [["It is big.", " It is old."], ["A city."]]}
    stored = datasets.Dataset.from_list([{"question": "Q?", "answer": "A", "context": context}])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: stored)
    assert qa.columns_used(qa.load("hotpotqa"))["unused"] == ["context"]
    rows = qa.load("hotpotqa", columns={"context": "context"})
    assert rows[0]["context"] == "Peru: It is big. It is old.\n\nLima: A city."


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
