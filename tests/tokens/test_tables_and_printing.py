"""Batches from tables, and batches in a terminal."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import anchorlens as al

EXAMPLES = [
    al.Example("Who wrote 1984?", "Orwell", subject="1984"),
    al.Example("When?", "1949"),
    al.Example("Is Rome old?", subject="Rome", context="It is."),
]
CSV = """id,Question, ANSWER,Subject,context,Exact Answer
7,Who wrote 1984?,Orwell,1984,,
3,When?,1949,,,
3,Is Rome old?,,Rome,It is.,
"""


@pytest.mark.parametrize(
    "options", [{}, {"keep_default_na": False}, {"dtype": "string"}, {"dtype": "category"}]
)
def test_a_table_gives_the_batch_of_its_examples(model, options):
    table = pd.read_csv(io.StringIO(CSV), index_col="id", **options)
    batch = al.encode(model, table)
    assert batch.to_rows() == al.encode(model, EXAMPLES).to_rows()
    assert batch.rows.tolist() == [0, 1, 2]


def test_years_spans_and_arrow_tables(model):
    table = pd.DataFrame({"question": ["When?", "Is Rome old?"], "answer": [1949, np.nan]})
    arrow = pa.Table.from_pandas(table.assign(subject=[None, [[3, 7]]]))
    expected = al.encode(model, [EXAMPLES[1], al.Example("Is Rome old?", subject="Rome")])
    for given in (arrow, arrow.to_pandas()):
        assert al.encode(model, given).to_rows() == expected.to_rows()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["Why?"]}, r"no column 'question', only \['text'\]"),
        ({"question": ["Why?"], "Question": ["How?"]}, "could each be the question"),
        ({"question": ["Why?", None]}, "In row 1: The question is empty"),
        ({"question": ["Why?"], "answer": [1.5]}, "must be text"),
        ({"question": ["Why?"], "subject": [1.5]}, "In row 0"),
        ({"question": []}, "no rows"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(model, columns, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.encode(model, pd.DataFrame(columns))


@pytest.mark.slow
def test_those_who_pass_no_table_do_not_import_pandas():
    code = "import sys, anchorlens as al; al.encode, al.sweep, al.load_curve; "
    code += "assert not {'pandas', 'plotly'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_anchors_are_marked_under_their_tokens():
    batch = al.Batch.from_rows([[5], [10, 200, 3]], {"a": [[0], [0, 2]], "b\x1b": [[], [1, 2]]})
    assert str(batch[1]).splitlines() == [
        r"Batch(1 rows, 3 positions, anchors: a, b\x1b)",
        "",
        "row 1 |10|200|3|",
        "a      ^^     ^",
        r"b\x1b     ^^^ ^",
    ]
    assert str(batch[[False, False]]).startswith("Batch(0 rows")


def test_control_characters_are_escaped(model):
    shown = str(al.encode_text(model, ["\x1b[31m\r\n\t\x07 Rome"], {"city": "Rome"}))
    assert all(line.isprintable() for line in shown.split("\n"))
    assert all(piece in shown for piece in (r"|\x1b|", r"|\r|\n|\t|\x07|", "| Rome|"))


def test_long_batches_and_rows_are_cut_short_but_keep_their_anchors(monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    row = [1] * 250 + [77777] + [1] * 250
    lines = str(al.Batch.from_rows([row] * 500, {"needle": [[250]] * 500})).splitlines()
    assert len(lines) < 50
    assert max(map(len, lines)) <= 60
    assert "242 tokens" in lines[2]
    assert lines[3].index("^^^^^") == lines[2].index("77777")
    assert lines[-1] == f"… and {500 - sum(line.startswith('row') for line in lines)} more rows"
