import shutil

import pytest

import anchorlens as al
from tests.study import toy


@pytest.fixture(scope="session")
def speaker_folder(tmp_path_factory):
    return toy.save_speaker(tmp_path_factory.mktemp("speaker"))


@pytest.fixture(scope="session")
def speaker(speaker_folder):
    return al.load_model(speaker_folder)


@pytest.fixture(scope="session")
def questions(speaker, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "toy.csv"
    toy.half_known(speaker, 64).to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def study(speaker_folder, questions, tmp_path_factory):
    """A whole study, with every experiment. Tests that write use `copied`."""
    out = tmp_path_factory.mktemp("study")
    return al.run_study(speaker_folder, questions, limit=48, out=out, **toy.SETTINGS)


@pytest.fixture
def copied(study, tmp_path):
    return shutil.copytree(study.folder, tmp_path / "run")


@pytest.fixture
def rerun(speaker, questions, copied):
    """Run the study again in its copy, with some settings changed."""
    settings = {"model": speaker, "data": questions, "limit": 48, "out": copied, **toy.SETTINGS}
    return lambda **changed: al.run_study(**settings | changed)
