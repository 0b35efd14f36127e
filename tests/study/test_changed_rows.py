"""A finished run whose shards were deleted is replaced only by a study of the same rows."""

import shutil

import pandas as pd
import pytest

import anchorlens as al
from anchorlens import AnchorlensError
from anchorlens.study.storage.input_rows import DIGEST_COLUMN
from tests.study import toy
from tests.study.make_fixture import FIXTURES


def rich_rows():
    """Rows with every kind of input column, and some that the study excludes or rewrites."""
    rows = toy.with_responses(40).astype(object)
    rows = rows.assign(id=[f"q{i}" for i in rows.index], subject_id=rows["subject"], popularity=7)
    rows = rows.assign(correct=None, excluded=None, answer_span=None, subject_spans=None)
    rows.loc[1, "excluded"], rows.loc[2, "correct"] = "a duplicate", False
    rows.loc[3:6, "response"] = ["<think>Hm.</think> Rio", "I don't know.", "", "Rio Janeiro"]
    rows.loc[7, "subject"], rows.loc[8, "question"] = "Absent", "???"
    return rows


def cell(row, column, value):
    return lambda rows: rows.assign(**{column: rows[column].mask(rows.index == row, value)})


def without(column):
    return lambda rows: rows.drop(columns=column)


CHANGES = {
    "gold": cell(0, "answer", "Quito"),
    "a further alias": cell(0, "answer", "Lima|Quito"),
    "question": cell(0, "question", "What was the capital of Ban0?"),
    "id": cell(0, "id", "other"),
    "subject": cell(0, "subject", "capital"),
    "subject id": cell(0, "subject_id", "Q1"),
    "subject spans": cell(0, "subject_spans", "[[0, 4]]"),
    "relation": cell(0, "relation", "What"),
    "popularity": cell(0, "popularity", 8),
    "response": cell(0, "response", "Not Lima"),
    "response after a thought": cell(3, "response", "<think>Hm.</think> Rome"),
    "answer span": cell(6, "answer_span", "[0, 2]"),
    "label": cell(2, "correct", True),
    "a new label": cell(0, "correct", False),
    "a new exclusion": cell(0, "excluded", "unclear"),
    "an exclusion lifted": cell(1, "excluded", None),
    "a row dropped": lambda rows: rows[1:],
    **{f"no {name}": without(name) for name in ("subject", "relation", "correct")},
    "no responses": without(["response", "correct", "answer_span"]),
}


def archive(folder, digests=True):
    """Delete the stored work, as the docs advise. The first release wrote no digests."""
    for name in ("shards", "analysis"):
        shutil.rmtree(folder / name)
    if not digests:
        examples = folder / "examples.parquet"
        pd.read_parquet(examples).drop(columns=DIGEST_COLUMN).to_parquet(examples)
    return folder


@pytest.fixture(scope="module", params=[True, False], ids=["digests", "no digests"])
def archived(request, speaker, tmp_path_factory):
    data = {"rich": rich_rows(), "plain": toy.half_known(speaker, 24)[["question", "answer"]]}
    study = al.run_study(speaker, data, out=tmp_path_factory.mktemp("run"), **toy.BARE)
    return archive(study.folder, request.param), data


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_row_is_refused(speaker, archived, change):
    folder, data = archived
    before = toy.snapshot(folder)
    with pytest.raises(AnchorlensError, match="rows of rich that this study lacks, or that have"):
        al.run_study(speaker, data | {"rich": change(rich_rows())}, out=folder, **toy.BARE)
    assert toy.snapshot(folder) == before


def test_the_same_rows_in_another_order_and_with_more_are_accepted(speaker, archived, tmp_path):
    folder, data = archived
    more = pd.concat([rich_rows()[::-1], rich_rows()[:1].assign(id="new")], ignore_index=True)
    out = shutil.copytree(folder, tmp_path / "run")
    study = al.run_study(speaker, data | {"rich": more}, out=out, **toy.BARE)
    assert len(study.examples) == 41 + 24


@pytest.mark.slow
def test_the_released_run_refuses_new_golds_and_accepts_its_own_rows(tmp_path):
    model = al.load_model(FIXTURES / "format-1" / "model")
    out = shutil.copytree(FIXTURES / "format-1" / "run", tmp_path / "run")
    then = al.load_study(out).examples
    rows = then[["question", "subject", "relation", "aliases"]]
    with pytest.raises(AnchorlensError, match="that have changed"):
        al.run_study(model, {"toy": rows.assign(aliases="Rome")}, out=out, **toy.SETTINGS)
    now = al.run_study(model, {"toy": rows}, out=out, **toy.SETTINGS).examples
    assert now["correct"].tolist() == then["correct"].tolist()


def test_a_run_with_nothing_to_compare_the_rows_with_is_refused(rerun, copied):
    (archive(copied) / "examples.parquet").write_bytes(b"damaged")
    with pytest.raises(AnchorlensError, match=r"no shards and no readable examples\.parquet"):
        rerun()
