from pathlib import Path

import pytest

from anchorlens import AnchorlensError, pathways, qa
from anchorlens.pathways.registry import FOLLOW_UPS, SAMPLED
from anchorlens.study import settings
from anchorlens.study.settings import Settings, make_settings
from anchorlens.study.storage.folder import TABLES

ROOT = Path(__file__).parents[2]


def test_arguments_override_the_file(tmp_path):
    (tmp_path / "s.toml").write_text('data = "nq"\nlimit = 10\nseed = 3\n[sample]\nheads = 2\n')
    found = make_settings(tmp_path / "s.toml", limit=20)
    assert (found.data, found.limit, found.seed, found.sample) == (("nq",), 20, 3, {"heads": 2})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("limt = 10", "Unknown setting 'limt'. Did you mean 'limit'"),
        ("[xyzzy]\na = 1", "Unknown setting 'xyzzy'. The settings are"),
        ("limit = 0", "limit cannot be 0"),
        ('skip = ["hedas"]', "skip cannot be 'hedas'.*heads"),
        ("[sample]\nhedas = 3", "sample cannot be 'hedas'"),
        ("limit = ", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(AnchorlensError, match=message):
        make_settings(tmp_path / "s.toml")


def test_only_the_default_data_is_sampled_by_default():
    assert (make_settings().data, make_settings().limit) == ((qa.DEFAULT_SOURCE,), 500)
    assert make_settings(data="atlas").limit is None


def test_the_papers_four_models_have_a_file_with_its_four_data_sets():
    found = [make_settings(path) for path in (ROOT / "configs").glob("*.toml")]
    assert len({each.model for each in found}) == len({each.out for each in found}) == 4
    assert {each.data for each in found} == {("popqa", "triviaqa", "hotpotqa", "nq")}


def test_the_names_kept_free_of_torch_match_those_of_the_experiments():
    costly = {*SAMPLED, *pathways.CHECKS, *FOLLOW_UPS}
    others = {"positions", "detectors", "p_true", "pathway_reweighting"}
    assert set(settings.EXPERIMENTS) == costly | others
    assert set(pathways.TABLES) <= set(TABLES)


def test_every_setting_and_experiment_is_in_the_manual():
    manual = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    names = [*Settings.model_fields, *settings.EXPERIMENTS]
    assert [name for name in names if f"`{name}`" not in manual] == []
