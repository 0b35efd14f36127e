"""The site builds without a warning, and its reference has every public name."""

import subprocess
import sys
from inspect import ismodule
from pathlib import Path

import pytest

import anchorlens as al

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.slow
def test_the_site_builds_and_documents_every_export(tmp_path):
    build = [sys.executable, "-m", "sphinx", "-W", "-q", DOCS, tmp_path]
    result = subprocess.run(build, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    reference = (tmp_path / "api.html").read_text("utf-8")
    targets = [f"{'module-' * ismodule(getattr(al, name))}anchorlens.{name}" for name in al.__all__]
    assert [target for target in targets if f'id="{target}"' not in reference] == []
    assert "<img" in (tmp_path / "notebooks" / "1-anchors.html").read_text("utf-8")
