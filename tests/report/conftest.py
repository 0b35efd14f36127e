import pandas as pd
import pytest

from tests.report.made_up import ODD_DATASET, ODD_MODEL, made_up_study
from tests.report.rows import PASSAGE, QUESTIONS


def rewrite(study, name, change):
    path = study.folder / f"{name}.parquet"
    change(pd.read_parquet(path)).to_parquet(path)


def with_real_words(rows):
    """Row 9 of one data set is a test row that the other has in train, as its row 0."""
    rows["question"] = rows["id"].map(QUESTIONS).fillna(rows["question"])
    twin = (rows["id"] == "row 9") & (rows["dataset"] == ODD_DATASET)
    rows.loc[twin, "question"] = rows["question"][0]
    return rows.assign(context=rows["id"].map({"row 3": PASSAGE}))


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    study = made_up_study(folder, model=ODD_MODEL, datasets=("popqa", ODD_DATASET))
    rewrite(study, "examples", with_real_words)
    rewrite(study, "transfer", lambda cells: cells.assign(n=[60, 59, 60, 60]))
    return study


@pytest.fixture(scope="session")
def deeper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deeper")
    study = made_up_study(
        folder, datasets=("popqa",), layers=6, positions=["mlp_out/answer"], seed=1
    )
    rewrite(study, "transfer", lambda cells: cells.assign(n=60))
    rewrite(study, "detectors", lambda rows: rows.replace("p_true", "my_own"))
    rewrite(study, "scores", lambda rows: rows.replace("p_true", "my_own"))
    return study
