"""The parts of the benchmark beside LM-Polygraph that do not import it."""

import pandas as pd
import pytest

from benchmarks.polygraph.rows import Store, choose, take_in_turn, usable_rows


@pytest.fixture
def examples():
    """Two data sets of 40 rows. One has 20 right answers, and the other has 3."""
    correct = [i < 20 for i in range(40)] + [i < 3 for i in range(40)]
    table = {"dataset": ["easy"] * 40 + ["hard"] * 40, "id": [*range(40)] * 2, "correct": correct}
    return pd.DataFrame(table).assign(question="Q", response="A", excluded=None)


def test_a_sample_has_as_many_right_answers_as_wrong_ones_where_it_can(examples):
    rows = usable_rows(examples, "model")
    sample = choose(rows, 10)
    counts = sample.groupby("dataset")["correct"].agg(["size", "sum"])
    assert counts.to_numpy().tolist() == [[10, 5], [10, 3]]
    assert sample.index.isin(choose(rows.iloc[::-1], 16).index).all()


def test_timed_rows_come_from_each_data_set_in_turn(examples):
    timed = take_in_turn(usable_rows(examples, "model"), 3)
    assert timed["dataset"].tolist() == ["easy", "hard", "easy"]


def test_a_store_computes_each_answer_of_each_model_once(examples, tmp_path):
    computed = []

    def compute(rows):
        computed.append(len(rows))
        return rows[["id"]]

    def get(examples, model):
        return Store(tmp_path).get("ids", usable_rows(examples, model), compute, 4)["id"].tolist()

    assert get(examples[:6], "model") == [0, 1, 2, 3, 4, 5]
    assert get(examples.iloc[[7, 2, 0]], "model") == [7, 2, 0]
    assert computed == [4, 2, 1]
    get(examples[:2].assign(response="B"), "model")
    get(examples[:3], "another model")
    assert computed[3:] == [2, 3]
