"""The tutorials run, and what they store is small and shows on GitHub."""

import json
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

# Run before a tutorial. Its code does the same on a sample of its rows, in a fraction of the time.
FEWER_ROWS = """
import anchorlens.qa

def load_fewer(*source, load=anchorlens.qa.load, limit=None, **options):
    return load(*source, limit=min(limit or 96, 96), **options)

anchorlens.qa.load = load_fewer
"""


def shown(notebook):
    """The MIME types of a notebook's outputs, and the names of its streams."""
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    return {kind for output in outputs for kind in output.get("data") or [output.get("name")]}


@each_notebook
def test_a_tutorial_stores_static_figures_and_stays_small(path):
    kinds = shown(json.loads(path.read_bytes()))
    assert "image/png" in kinds
    assert kinds <= {"image/png", "text/html", "text/plain", "stdout"}
    assert path.stat().st_size < 500_000


@pytest.mark.slow
@each_notebook
def test_a_tutorial_runs_and_draws(path, tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("PLOTLY_RENDERER", "plotly_mimetype")
    notebook = nbformat.read(path, as_version=4)
    if any("run_study(" in cell.source for cell in notebook.cells):
        notebook.cells.insert(0, nbformat.v4.new_code_cell(FEWER_ROWS))
    NotebookClient(notebook, timeout=1800).execute(cwd=tmp_path)
    assert "application/vnd.plotly.v1+json" in shown(notebook)
