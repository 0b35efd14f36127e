"""The split shares nothing, and no seeded choice depends on the order or number of rows."""

import numpy as np
import pandas as pd
import pytest

from anchorlens import AnchorlensError, pathways


def questions(rows=600):
    rng = np.random.default_rng(0)
    subjects = [f"S{n:03}" for n in rng.integers(200, size=rows)]
    relations = rng.choice(["king", "flag", "song"], rows)
    return pd.DataFrame(
        {
            "id": np.arange(rows).astype(str),
            "dataset": "made",
            "question": [f"{r} of {s}?" for r, s in zip(relations, subjects, strict=True)],
            "subject": subjects,
            "subject_spans": [[(8, 12)]] * rows,
            "relation_spans": [[(0, 4)]] * rows,
            "correct": rng.random(rows) < 0.5,
        }
    )


def with_split(table):
    return table.join(pathways.split_by_subject(table))


def test_train_and_test_share_no_subject():
    table = with_split(questions())
    assert table.groupby("subject")["split"].nunique().max() == 1
    assert (table["split"] == "test").mean() == pytest.approx(0.5, abs=0.1)
    assert (pathways.split_by_subject(table, seed=1)["split"] != table["split"]).mean() > 0.3


def test_rows_are_linked_through_names_ids_and_questions():
    table = pd.DataFrame(
        [
            ("Where is NYC?", "NYC", "Q60"),
            ("Where is New York?", "New York", "Q60"),
            ("Who sang New York?", "new\N{NO-BREAK SPACE}york", "Q7"),
            ("who sang new york?", None, None),
            ("Where is Nan?", "Nan", None),
            ("Why?", None, None),
            ("How?", "", None),
        ],
        columns=["question", "subject", "subject_id"],
    )
    groups = pathways.split_by_subject(table)["group"]
    assert groups.tolist() == [*["new york"] * 4, "nan", "why?", "how?"]


def test_questions_on_one_passage_stay_on_one_side():
    table = pd.DataFrame({"question": [f"Why {n}?" for n in range(600)]})
    table["context"] = [f"Text {n // 6}." + " " * (n % 2) for n in range(600)]
    table["subject"] = ["shared" if n in (0, 6, 12) else None for n in range(600)]
    table = with_split(table)
    assert table.groupby(table.index // 6)["split"].nunique().max() == 1
    assert table["group"][:18].nunique() == 1
    assert table["group"].nunique() == 98


def test_subjects_do_not_chain_all_passages_onto_one_side():
    table = with_split(questions().assign(context=[f"Text {n // 6}." for n in range(600)]))
    assert table.groupby("context")["split"].nunique().max() == 1
    assert (table["split"] == "test").mean() == pytest.approx(0.5, abs=0.15)


def test_an_empty_passage_links_nothing():
    table = questions()
    blank = pathways.split_by_subject(table.assign(context=[None, "", np.nan] * 200))
    pd.testing.assert_frame_equal(blank, pathways.split_by_subject(table))


def test_spans_stand_in_for_a_missing_subject():
    table = questions()
    found = pathways.split_by_subject(table.drop(columns="subject"))
    pd.testing.assert_frame_equal(found, pathways.split_by_subject(table))


def test_more_rows_or_another_order_move_no_row():
    table = questions()
    some = table.sample(100, random_state=0)
    whole = pathways.split_by_subject(table).loc[some.index]
    pd.testing.assert_frame_equal(pathways.split_by_subject(some), whole)


def test_donors_differ_in_subject_and_relation_whatever_the_shard():
    table = with_split(questions())
    donors = pathways.choose_donors(table, table)
    assert (donors["subject"].to_numpy() != table["subject"]).all()
    assert (donors["question"].str[:4].to_numpy() != table["question"].str[:4]).all()
    assert donors["id"].nunique() > 200
    shard = pathways.choose_donors(table[50:60], table.sample(frac=1, random_state=0))
    assert shard["id"].tolist() == donors["id"][50:60].tolist()


def test_samples_nest_and_every_other_test_row_has_a_reason():
    table = with_split(questions())
    (small, _), (large, skipped) = (
        pathways.select_rows("token_patching", table, n) for n in (5, 20)
    )
    assert set(small["id"]) < set(large["id"])
    assert len(large) == 20
    assert large["correct"].all()
    assert sorted([*large["id"], *skipped["id"]]) == sorted(table["id"][table["split"] == "test"])
    assert set(skipped["reason"]) == {"wrong answer", "outside the sample"}


def test_bad_settings_are_refused():
    table = with_split(questions(20))
    with pytest.raises(AnchorlensError, match="between 0 and 1"):
        pathways.split_by_subject(table, test_share=50)
    with pytest.raises(AnchorlensError, match="Unknown experiment 'patch'"):
        pathways.select_rows("patch", table)
    with pytest.raises(AnchorlensError, match="at least 1 row"):
        pathways.select_rows("heads", table, sample=0)
