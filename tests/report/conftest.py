import pytest

from tests.report.made_up import ODD_DATASET, ODD_MODEL, made_up_study


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return made_up_study(folder, model=ODD_MODEL, datasets=("popqa", ODD_DATASET))


@pytest.fixture(scope="session")
def deeper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deeper")
    return made_up_study(
        folder, datasets=("popqa",), layers=6, positions=["mlp_out/answer"], seed=1
    )
